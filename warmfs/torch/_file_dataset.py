"""A map-style dataset with one sample in each file."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from warmfs._core.read.slices import read_slice
from warmfs._util.pool import Pool
from warmfs.torch._files import File, Files, Options, Url

# With a few workers, this is about what one machine's link and cores can take.
_IN_FLIGHT = 128

_readers = Pool("warmfs-dataset", _IN_FLIGHT)


class Sample(NamedTuple):
    """One file. `DataLoader` collates a batch of these into one, with a tuple in each field."""

    url: str
    data: bytes


class FileDataset(Dataset[Any]):
    """The files of a folder (at any depth), a pattern or a list of URLs, sorted by URL.

    An item is a sample with `.url` and `.data`, or what `transform` makes of that. The source is
    listed once, here. The files of a `DataLoader`'s batch are fetched in parallel. An error from
    the store or from `transform` keeps its type, and gets a note that names the file.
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
        self._files = Files(source, storage_options)
        self._all_cached = False
        """Whether the latest files needed no request."""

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
            error.add_note(f"while loading {url!r}")
            raise

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """`DataLoader` calls this with each batch."""
        urls = [self._files.urls[index] for index in indices]
        # A subclass's own `__getitem__` must not be passed by. It finds its file in the cache.
        overridden = type(self).__getitem__ is not FileDataset.__getitem__
        items = []
        with closing(self._read_all([self._files.locate(url) for url in urls])) as contents:
            for index, url in zip(indices, urls, strict=True):
                try:
                    data = next(contents)
                    items.append(self[index] if overridden else self._item(url, data))
                except Exception as error:
                    if (note := f"while loading {url!r}") not in getattr(error, "__notes__", ()):
                        error.add_note(note)
                    raise
        return items

    def _item(self, url: str, data: bytes) -> Any:
        sample = Sample(url, data)
        return sample if self.transform is None else self.transform(sample)

    def _read_all(self, files: list[File]) -> Generator[bytes, None, None]:
        """The contents in order. Later files arrive while the caller works on earlier ones."""
        stores = {file.store for file in files}

        def requests() -> int:
            return sum(store.counters.requests for store in stores)

        # Handing a cached file to a thread takes longer than reading it. So files are read here
        # until one needs a request, and on threads until a whole batch has needed none.
        before, done = requests(), 0
        while self._all_cached and done < len(files):
            data = _read(files[done])
            self._all_cached, done = requests() == before, done + 1
            yield data
        with closing(_readers.map(_read, files[done:], _IN_FLIGHT)) as rest:
            for count, data in enumerate(rest, done + 1):
                self._all_cached = count == len(files) and requests() == before
                yield data


def _read(file: File) -> bytes:
    return read_slice(file.store, file.path, file.revision, (None, None))
