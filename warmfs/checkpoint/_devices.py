"""Copies torch tensors from the host to a device, while later ones download."""

import weakref
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from warmfs.checkpoint._torch import import_torch

# torch reuses a pinned buffer once its copy has ended, so a few of this size serve a whole model.
_PINNED_BYTES = 32 << 20


def parse(device: Any) -> Any:
    """Raises at once, as torch does, for a device that this machine lacks."""
    return import_torch().empty(0, device=device).device


def copy_into(target: Any, source: Any) -> None:
    """As `target.copy_(source)`. A copy to a GPU is only queued, on its current stream."""
    if not (target.is_cuda and target.is_contiguous() and source.is_contiguous()):
        target.copy_(source)
        return
    # Only from pinned memory does a copy run beside the download, and at the speed of the bus.
    step = _PINNED_BYTES // source.element_size()
    for into, part in zip(target.view(-1).split(step), source.view(-1).split(step), strict=True):
        into.copy_(part.pin_memory(), non_blocking=True)


def moving(
    tensors: Generator[tuple[str, Any], None, None], device: Any
) -> Generator[tuple[str, Any], None, None]:
    """The same tensors on `device`, or as they are for None. Tied ones stay tied."""
    with closing(tensors):
        if device is None or device.type == "cpu":
            yield from tensors
            return
        torch, last, moved = import_torch(), None, None
        for name, tensor in tensors:
            if not torch.is_tensor(tensor):  # TensorFlow's strings.
                yield name, tensor
                continue
            if last is None or last() is not tensor:  # A tensor's other names follow it.
                last = weakref.ref(tensor)
                if tensor.layout == torch.strided and not tensor.is_quantized:
                    copy_into(moved := torch.empty_like(tensor, device=device), tensor)
                else:
                    moved = tensor.to(device)
            del tensor
            yield name, moved


def synchronize(devices: Iterable[Any]) -> None:
    """Wait for the queued copies."""
    for device in set(devices):
        if device is not None and device.type == "cuda":
            import_torch().cuda.current_stream(device).synchronize()
