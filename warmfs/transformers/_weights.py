"""A state dict whose tensors download while transformers takes them, one by one.

With an ordinary state dict, the whole checkpoint would stay in memory beside whatever transformers
casts, merges or moves to a GPU. So each value is a tensor subclass without data, which is read at
its first use and belongs to transformers from then on.
"""

import math
import re
import threading
from collections import defaultdict, deque
from itertools import islice
from typing import Any

import torch

from warmfs.checkpoint import _devices, _torch
from warmfs.checkpoint._fetch import Want
from warmfs.checkpoint._group import Ranks
from warmfs.checkpoint._reader import Checkpoint, read_once, wants_of
from warmfs.checkpoint._stream import Pacing

# If tensors are cast or moved, the download runs this share of the model ahead, within bounds.
_SHARE_AHEAD, _MIN_BYTES_AHEAD, _MAX_BYTES_AHEAD = 1 / 16, 16 << 20, 2 << 30
# A tensor that was used in some other way than `to` may be used again, as for a second slice.
_KEPT_FOR_REUSE = 4

_NEEDS_NO_DATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("dtype", "shape", "ndim", "layout")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.element_size),
    *(torch.Tensor.is_floating_point, torch.is_floating_point),
}


class Weights:
    """Threads may share it. Call `finish` once the model is loaded, and `close` in any case."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: Any, moved: bool, ranks: Ranks | None
    ) -> None:
        """`dtype` is the model's, if known. `moved` says that it will not stay on the CPU."""
        self._checkpoint = checkpoint
        wants = wants_of(checkpoint, None)
        self._types = {want.name: _torch.torch_dtype(want.entry.type_name) for want in wants}
        cast = {
            name
            for name, stored in self._types.items()
            if dtype and stored and stored.is_floating_point and stored != dtype
        }
        total, ahead = sum(want.nbytes for want in wants), _MAX_BYTES_AHEAD
        if cast or moved:
            ahead = min(max(int(total * _SHARE_AHEAD), _MIN_BYTES_AHEAD), ahead)
        self._slices = {
            want.name: self._sliced(want, ahead // 4) if want.name in cast else [want]
            for want in wants
        }
        # transformers asks for them in this order. One that comes too early waits in `_arrived`.
        pacing = Pacing(ahead, ranks, sorted(checkpoint, key=_natural_order))
        every = [want for slices in self._slices.values() for want in slices]
        self._stream = read_once(checkpoint, every, pacing)
        self._arrived: dict[str, deque[Any]] = defaultdict(deque)
        self._taken: set[str] = set()
        self._recent: dict[str, Any] = {}
        self._error: BaseException | None = None
        self._lock = threading.RLock()

    def start(self) -> None:
        """Begin the download, so that it runs while the model is built."""
        for name, tensor in islice(self._stream, 1):
            self._arrived[name].append(tensor)

    def state_dict(self) -> dict[str, Any]:
        return {
            name: _Unread.of(self, name, self._checkpoint[name].shape, dtype)
            if dtype
            else self.use(name)
            for name, dtype in self._types.items()
        }

    def take(self, name: str, device: Any, dtype: Any) -> Any:
        """The tensor on that device, with that type."""
        with self._lock:
            if name in self._taken or len(self._slices[name]) == 1:
                parts = [self._whole(name)]
            else:
                self._taken.add(name)
                result = torch.empty(self._checkpoint[name].shape, dtype=dtype, device=device)
                at = 0
                for _ in self._slices[name]:
                    rows = self._next(name)
                    _devices.copy_into(result[at : (at := at + len(rows))], rows)
                    del rows
                return result
        if device.type == "cpu" or parts[0].layout != torch.strided:
            return parts.pop().to(device, dtype)
        _devices.copy_into(
            result := torch.empty_like(parts[0], dtype=dtype, device=device), parts[0]
        )
        return result

    def use(self, name: str) -> Any:
        """The tensor as it is stored."""
        with self._lock:
            if name not in self._recent:
                self._recent[name] = self.take(name, torch.device("cpu"), self._types[name])
                if len(self._recent) > _KEPT_FOR_REUSE:
                    del self._recent[next(iter(self._recent))]
            return self._recent[name]

    def raise_error(self) -> None:
        """transformers may catch the error of a download, and report only a failed conversion."""
        if self._error:
            raise self._error

    def finish(self) -> None:
        """Read what the model did not need, since a checksum covers its whole file."""
        with self._lock:
            self.raise_error()
            self._arrived.clear()
            deque(self._stream, maxlen=0)

    def close(self) -> None:
        with self._lock:
            self._error = ValueError("the load has ended")
            self._arrived.clear()
            self._recent.clear()
            self._stream.close()

    def _sliced(self, want: Want, size: int) -> list[Want]:
        """A large tensor comes in slices, so that it is never there whole in both types."""
        entry = want.entry
        if want.nbytes <= size or self._checkpoint.format != "safetensors":
            return [want]  # In other formats only a whole tensor has a checksum.
        step = math.ceil(entry.shape[0] * size / want.nbytes)
        indices = ({want.name: slice(at, at + step)} for at in range(0, entry.shape[0], step))
        return [wants_of(self._checkpoint, index)[0] for index in indices]

    def _whole(self, name: str) -> Any:
        if name in self._recent:
            return self._recent[name]
        if name in self._taken:
            self.raise_error()
            return self._checkpoint[name].read()
        self._taken.add(name)
        return self._next(name)

    def _next(self, name: str) -> Any:
        self.raise_error()
        try:
            while not self._arrived[name]:
                found, tensor = next(self._stream)
                self._arrived[found].append(tensor)
        except BaseException as error:
            self._error = error
            raise
        return self._arrived[name].popleft()


class _Unread(torch.Tensor):
    """A tensor without data, which reads itself from `weights` when torch needs its values."""

    weights: Weights
    key: str

    @classmethod
    def of(cls, weights: Weights, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        unread = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        unread.weights, unread.key = weights, name
        return unread

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _NEEDS_NO_DATA:
            return super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.__getitem__ and args[1] is ...:
            return args[0]
        if function is torch.Tensor.to and isinstance(tensor := args[0], cls):
            sample = torch.empty(0, dtype=tensor.dtype, device="cpu").to(*args[1:], **kwargs)
            return tensor.weights.take(tensor.key, sample.device, sample.dtype)
        return function(*_read(args), **{name: _read(value) for name, value in kwargs.items()})


def _read(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_read, value))
    return value.weights.use(value.key) if isinstance(value, _Unread) else value


def _natural_order(name: str) -> list[tuple[int, int, str]]:
    """Puts "layers.2" before "layers.10"."""
    return [
        (0, int(part), "") if re.fullmatch("[0-9]+", part) else (1, 0, part)
        for part in name.split(".")
    ]
