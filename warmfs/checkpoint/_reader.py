"""An open checkpoint, and its tensors before they are read."""

import posixpath
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from types import MappingProxyType
from typing import Any, Literal, Self

import numpy as np

from warmfs.checkpoint import _fetch, _torch
from warmfs.checkpoint._errors import bad, brief, describe
from warmfs.checkpoint._fetch import Want
from warmfs.checkpoint._files import Files
from warmfs.checkpoint._group import Ranks
from warmfs.checkpoint._layout import Entry, Layout, Shape, check_within
from warmfs.checkpoint._ranges import Index, select
from warmfs.checkpoint._stream import Pacing, stream
from warmfs.checkpoint._types import DTYPES, OBJECT_TYPES, Array

Framework = Literal["numpy", "torch"]
Names = str | Iterable[str] | Mapping[str, Index] | Callable[[str], bool] | None

# A lone tensor up to this size comes with the request that opens its shard.
_SMALL_BYTES = 256 << 10
# Views of one storage become separate arrays, and an expanded view repeats its elements. So a read
# of a torch file is limited to a base plus a multiple of its size.
_BASE_VIEW_BYTES, _VIEW_BYTES_PER_BYTE = 256 << 20, 16


class Tensor:
    """A tensor that has not been read. Index it as you would an array to read that much."""

    __module__ = "warmfs.checkpoint"

    def __init__(self, checkpoint: "Checkpoint", name: str, entry: Entry) -> None:
        self._checkpoint = checkpoint
        self.name = name
        """Its name in the checkpoint."""
        self.shape: Shape = entry.shape
        """The length of each axis."""
        self.dtype: np.dtype[Any] = DTYPES.get(entry.type_name, np.dtype("V"))
        """The NumPy dtype that it is read as: `object` for strings, and void if unreadable."""
        self.type_name = entry.type_name
        """As stored: the dtype's name, or one such as "string" or "qint8"."""
        self.nbytes = entry.nbytes
        """The size of its elements in bytes."""

    def read(self) -> Any:
        """Read the whole tensor, as an array of the checkpoint's `framework`."""
        return self._checkpoint._read({self.name: ...}, False)[self.name]

    def __getitem__(self, index: Index) -> Any:
        """Read a slice. The result is an array even if it has no axes."""
        return self._checkpoint._read({self.name: index}, False)[self.name]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(
            self._checkpoint._read({self.name: ...}, False, "numpy")[self.name], dtype
        )

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.type_name} {list(self.shape)}>"


class Checkpoint(Mapping[str, Tensor]):
    """Maps names to `Tensor`s. Made by `open`.

    Threads may share one, and it pickles. It reads the version that was opened, or raises
    `FileChangedError`. It holds nothing that must be closed.
    """

    __module__ = "warmfs.checkpoint"

    def __init__(
        self, files: Files, url: str, layout: Layout, framework: Framework, cache: bool
    ) -> None:
        self._files = files
        self._layout = layout
        self._framework = framework
        self._cache = cache
        self._same_save: frozenset[str] = frozenset()  # Shards known to be no newer than the index.
        self.url = url
        """The file that lists the tensors."""

    @property
    def format(self) -> str:
        """One of "safetensors", "tensorflow" and "torch"."""
        return self._layout.format

    @property
    def metadata(self) -> Mapping[str, Any]:
        """A safetensors file's metadata, or the values in a torch file that are not tensors."""
        return MappingProxyType(self._layout.metadata)

    def __getitem__(self, name: str) -> Tensor:
        return Tensor(self, name, self._entry(name))

    def __contains__(self, name: object) -> bool:
        return name in self._layout.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.entries)

    def __len__(self) -> int:
        return len(self._layout.entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<Checkpoint {self.url!r}: {self.format}, {len(self)} tensors>"

    def load(self, names: Names = None, *, progress: bool = False) -> dict[str, Any]:
        """Read many tensors together, by name. The arguments are as in `warmfs.checkpoint.load`."""
        result = self._read(self._indices(names), progress)
        self._check_unchanged()
        return result

    def verify(self, *, progress: bool = False) -> None:
        """Read every file through a small buffer and check every checksum that there is.

        Raises what a `load` would. A safetensors file has only the store's checksum.
        """
        entries = self._layout.entries
        with self._files.reporting_changes():
            self._open_shards(entries.items())
            total = sum(self._files.open(url).size for url in self._files.opened())
            with self._progress(progress, total) as advance:
                _fetch.verify(self._files, entries, advance)
        self._files.check_unchanged()

    # TensorFlow's CheckpointReader.

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """Each tensor's shape by name, as from TensorFlow's `CheckpointReader`."""
        return {name: list(entry.shape) for name, entry in self._layout.entries.items()}

    def get_variable_to_dtype_map(self) -> dict[str, np.dtype[Any]]:
        """Each tensor's dtype by name, as from TensorFlow's `CheckpointReader`, but NumPy's."""
        return {name: tensor.dtype for name, tensor in self.items()}

    def has_tensor(self, name: str) -> bool:
        """The same as `name in checkpoint`."""
        return name in self

    def get_tensor(self, name: str) -> Any:
        """Read a whole tensor. As in TensorFlow, one with no axes comes as a scalar or `bytes`."""
        value = self[name].read()
        return value[()] if isinstance(value, np.ndarray) and not value.ndim else value

    def _entry(self, name: str) -> Entry:
        entries = self._layout.entries
        if name not in entries:
            raise unknown_name(name, entries, self.url)
        return entries[name]

    def _indices(self, names: Names) -> Mapping[str, Index]:
        if names is None or callable(names):
            return dict.fromkeys(filter(names, self) if names else self, ...)
        return listed(names)

    def _check_unchanged(self) -> None:
        # A writer may have replaced one shard before we opened it, and another after we read it.
        # Only a check of every version at the end shows that. TensorFlow's index has checksums that
        # show it instead.
        if self.format != "tensorflow" and len(self._files.opened()) > 1:
            self._files.check_unchanged()

    def _read(
        self, indices: Mapping[str, Index], progress: bool, framework: Framework | None = None
    ) -> dict[str, Any]:
        to_torch = (framework or self._framework) == "torch"
        wants = [self._want(name, index, to_torch) for name, index in indices.items()]
        values = dict(self._stream(wants, to_torch, Pacing(), progress, copy_resident=True))
        return {name: values[name] for name in indices}

    def _stream(
        self, wants: list[Want], to_torch: bool, pacing: Pacing, progress: bool, copy_resident: bool
    ) -> Generator[tuple[str, Any], None, None]:
        stored = [want for want in wants if want.entry.resident is None]
        resident = [want for want in wants if want.entry.resident is not None]
        tied: dict[str, list[str]] = {}
        if self.format == "torch":
            stored, tied = _without_ties(stored)
            copied = (w for w in resident if w.entry.type_name in DTYPES)
            self._check_views([*stored, *(w for w in copied if copy_resident or w.selection)])
        total = sum(want.nbytes for want in stored) if progress else 0
        with self._files.reporting_changes():
            shards = self._open_shards(want[:2] for want in stored)
            if self.format == "tensorflow" and any(want.selection for want in stored):
                self._check_same_save(shards)
            if pacing.ranks:
                pacing = pacing._replace(
                    max_bytes=self._agree_with_ranks(pacing.ranks, shards, pacing)
                )
            with self._progress(progress, total) as advance:
                arrays = stream(self._files, self._layout, stored, pacing, self._cache, advance)
                with closing(arrays):
                    for (name, entry, _, _), value in arrays:
                        if to_torch and not value.dtype.hasobject:
                            value = _torch.from_array(value, entry.type_name)
                        for each in (name, *tied.get(name, ())):
                            yield each, value
                        del value  # The next may be large too.
        for want in resident:
            yield want.name, _from_memory(want, to_torch, copy_resident)

    def _agree_with_ranks(self, ranks: Ranks, shards: frozenset[str], pacing: Pacing) -> float:
        """Check that all ranks have opened the same files, and return the smallest budget."""
        files = self._files
        for url in shards:
            # Other ranks may download all of it. This read proves that this rank is allowed to.
            files.open(url).pread(0, 1)
        stats = [files.version(url).stat for url in (self.url, *files.opened())]
        return ranks.agree(stats, pacing.max_bytes)

    def _check_views(self, wants: list[Want]) -> None:
        total = sum(want.nbytes for want in wants)
        if total > _BASE_VIEW_BYTES:
            size = sum(self._files.open(url).size for url in self._files.opened())
            if total > _BASE_VIEW_BYTES + _VIEW_BYTES_PER_BYTE * size:
                problem = (
                    f"views unfold its {size:,} bytes into {total:,}; "
                    "read fewer tensors or slices of them, or use torch.load on a handle"
                )
                raise bad(self.url, problem, max(wants, key=lambda want: want.nbytes).name)

    def _want(self, name: str, index: Index, to_torch: bool) -> Want:
        """Refuses, before any download, what could not be returned."""
        entry = self._entry(name)
        try:
            selection = None if index is ... else select(index, entry.shape)
        except (IndexError, TypeError, ValueError) as error:
            raise type(error)(describe(self.url, str(error), name)) from None
        kind = entry.type_name
        if kind not in DTYPES:
            if entry.resident is None:
                raise bad(self.url, f"the type {kind} cannot be read", name)
            if selection or not to_torch:
                raise bad(self.url, f"{kind} can only be read whole, with framework='torch'", name)
        elif to_torch and kind not in OBJECT_TYPES and _torch.torch_dtype(kind) is None:
            raise bad(self.url, f"torch has no type {kind}; load it as NumPy", name)
        return Want(name, entry, selection)

    def _open_shards(self, entries: Iterable[tuple[str, Entry]]) -> frozenset[str]:
        """Open the files of these tensors, and check that they are long enough."""
        parts = [(name, part) for name, entry in entries for part in entry.parts]
        needed = {part.file: name for name, part in reversed(parts)}
        only = parts[0][1] if len(parts) == 1 and 0 < parts[0][1].size <= _SMALL_BYTES else None
        sizes = self._files.open_shards(
            needed,
            lambda url: self._files.open(url).size,
            first_read=only and (only.offset, only.offset + only.size),
        )
        for name, part in parts:
            check_within(part, sizes[part.file], name)
        return frozenset(needed)

    def _check_same_save(self, shards: frozenset[str]) -> None:
        """Check that these shards and the index are current, and so belong to the same save.

        A whole tensor's checksum would show that, but a slice has none.
        """
        if not shards <= self._same_save:
            self._files.check_unchanged([self.url, *(shards - self._same_save)])
            self._same_save |= shards

    @contextmanager
    def _progress(self, shown: bool, total: int) -> Iterator[_fetch.Advance | None]:
        if not shown:
            yield None
            return
        from tqdm.auto import tqdm

        label = posixpath.basename(self.url)
        label = label if label.isprintable() else ascii(label)
        with tqdm(total=total, desc=label, unit="B", unit_scale=True) as bar:
            yield bar.update


def wants_of(checkpoint: Checkpoint, names: Names) -> list[Want]:
    """What `names` selects. Refuses, before any download, what could not be returned."""
    to_torch = checkpoint._framework == "torch"
    indices = checkpoint._indices(names)
    return [checkpoint._want(name, index, to_torch) for name, index in indices.items()]


def read_once(
    checkpoint: Checkpoint, wants: list[Want], pacing: Pacing, progress: bool = False
) -> Generator[tuple[str, Any], None, None]:
    """Yield each want's name and value, from a checkpoint that nobody else reads.

    Tensors that were loaded when it was opened are handed over, and not copied.
    """
    to_torch = checkpoint._framework == "torch"
    yield from checkpoint._stream(wants, to_torch, pacing, progress, copy_resident=False)
    checkpoint._check_unchanged()


def has_checksums(checkpoint: Checkpoint) -> bool:
    """Whether a changed bit in any tensor would fail `Checkpoint.verify`."""
    files, unchecked = checkpoint._files, set()
    for entry in checkpoint._layout.entries.values():
        if entry.resident is not None:
            unchecked.update(files.opened())
        unchecked.update(part.file for part in entry.parts if part.size and not part.checksum)
    return all(map(files.has_checksum, unchecked))


def listed(names: str | Iterable[str] | Mapping[str, Index]) -> Mapping[str, Index]:
    """Each name, and the index to read."""
    if isinstance(names, Mapping):
        return names
    return dict.fromkeys([names] if isinstance(names, str) else names, ...)


def unknown_name(name: object, known: Iterable[str], url: str) -> KeyError:
    # Object-based checkpoints add a long suffix to the name that a user has in mind.
    close = next((other for other in known if str(name) in other), None)
    hint = "" if close is None else f"; there is {brief(close)}"
    return KeyError(f"{url!r} has no tensor {brief(name)}{hint}")


def _without_ties(wants: list[Want]) -> tuple[list[Want], dict[str, list[str]]]:
    """Tied weights are one tensor under several names. They stay one, as with torch.load.

    Returns the wants to read, and the further names of each.
    """
    first: dict[object, Want] = {}
    tied: dict[str, list[str]] = {}
    for want in wants:
        key = want.name if want.out is not None else (want.entry, want.selection)
        if (kept := first.setdefault(key, want)) is not want:
            tied.setdefault(kept.name, []).append(want.name)
    return list(first.values()), tied


def _from_memory(want: Want, to_torch: bool, copy: bool) -> Any:
    _, entry, selection, _ = want
    if selection is None:
        tensor = entry.resident.clone() if copy else entry.resident
        return tensor if to_torch else _torch.to_array(tensor, entry.type_name)
    array = selection.take(_torch.to_array(entry.resident, entry.type_name))
    return _torch.from_array(array, entry.type_name) if to_torch else array
