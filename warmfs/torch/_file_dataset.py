"""A map-style dataset with one sample in each file."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from warmfs._core.read.batch import Batcher
from warmfs._core.read.slices import read_slice
from warmfs._util.fork import reset_after_fork
from warmfs._util.pool import Pool, Task
from warmfs.torch._files import File, FileList, Options, Url, shown

# With a few workers, this is about what one machine's network and cores can take.
_IN_FLIGHT = 128

_readers = Pool("warmfs-dataset", _IN_FLIGHT)


class Sample(NamedTuple):
    """One file. `DataLoader` collates a batch of these into one, with a tuple in each field."""

    url: str
    data: bytes


class FileDataset(Dataset[Any]):
    """A map-style dataset with one sample in each file, sorted by URL.

    `source` is a folder, whose files count at any depth, a glob pattern, or a list of URLs. It is
    listed once, when the dataset is made. An item is a named tuple with `.url` and `.data`, or what
    `transform` makes of that.

    The files of a `DataLoader`'s batch are fetched in parallel. An error from the store or from
    `transform` keeps its type, and gets a note that names the file.
    """

    def __init__(
        self,
        source: Url | Iterable[Url],
        transform: Callable[[Sample], Any] | None = None,
        *,
        storage_options: Options = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {type(transform).__name__}")
        self.transform = transform
        self._files = FileList(source, storage_options)
        self._reader = _BatchReader()

    @property
    def urls(self) -> Sequence[str]:
        """The URL of each item."""
        return self._files.urls

    def __len__(self) -> int:
        return len(self._files.urls)

    def __getitem__(self, index: int) -> Any:
        url = self._files.urls[index]
        try:
            return self._item(url, _read(self._files.locate(url)))
        except Exception as error:
            _name_file(error, url)
            raise

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """`DataLoader` calls this with each batch."""
        urls = [self._files.urls[index] for index in indices]
        # A subclass's own `__getitem__` must still be called. It finds its file in the cache.
        overridden = type(self).__getitem__ is not FileDataset.__getitem__
        items = []
        with closing(self._reader.read(map(self._files.locate, urls))) as contents:
            for index, url in zip(indices, urls, strict=True):
                try:
                    data = next(contents)
                    items.append(self[index] if overridden else self._item(url, data))
                except Exception as error:
                    _name_file(error, url)
                    raise
        return items

    def _item(self, url: str, data: bytes) -> Any:
        sample = Sample(url, data)
        return sample if self.transform is None else self.transform(sample)


class _BatchReader:
    """Remembers from batch to batch whether the files are small enough to fetch on one thread."""

    def __init__(self) -> None:
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._batcher: Batcher[bytes] = Batcher(_readers, _IN_FLIGHT)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def read(self, files: Iterable[File]) -> Generator[bytes, None, None]:
        """The contents in order. Later files arrive while the caller works on earlier ones."""
        batcher = self._batcher

        def offer(file: File, task: Task[bytes]) -> bool:
            return file.revision is None and batcher.offer(file.store, file.path, task)

        return _readers.map(lambda file: batcher.note(_read(file)), files, _IN_FLIGHT, offer)


def _read(file: File) -> bytes:
    return read_slice(file.store, file.path, file.revision, (None, None))


def _name_file(error: Exception, url: str) -> None:
    note = f"while loading {shown(url)!r}"
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)
