"""What gs:// and s3:// have in common, beyond the methods of every filesystem."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn, Self

from warmfs._core.write.file import WriteFile
from warmfs.errors import UnsupportedError
from warmfs.front._async import run_on_pool
from warmfs.front._compat.common import CommonMethods
from warmfs.front._compat.signatures import also_called_as
from warmfs.front._fsspec.attributes import Computed, Option
from warmfs.plugins import WriteRequest
from warmfs.plugins._registry import registry


class Session:
    """What `await fs.set_session()` returns, for programs that go on to close it."""

    async def close(self) -> None:
        """Does nothing: connections belong to the process, and not to an event loop."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"warmfs's session has no attribute {name!r}: use fs.client")


@also_called_as(
    cat_ranges="paths starts ends max_gap batch_size on_error",
    copy="path1 path2 recursive on_error maxdepth batch_size",
    pipe="path value batch_size",
    put="lpath rpath recursive callback batch_size maxdepth",
)
class CloudMethods(CommonMethods):
    _has_buckets = True

    requester_pays = Option(False)
    # Programs may read and set these, and they have no effect.
    batch_size = None
    disable_throttling = False

    def __init__(self, *args: Any, **options: Any) -> None:
        self._other_payers: tuple[object, dict[bool | str, Self]] = (None, {})
        super().__init__(*args, **options)

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, Any]:
        if "#" not in path and "?" not in path:
            return {}
        backend = registry.lookup(cls._scheme).backend
        revision = backend.split_revision(cls._strip_protocol(path))[1]
        return {"version_in_url": True} if revision else {}

    @Computed
    def client(self) -> Any:
        """The store's official client, with the same credentials and endpoint.

        What it changes shows here after `invalidate_cache`, or once the cached stats expire.
        """
        return self._backend_extra("official_client")()

    def connect(self, refresh: bool = False, *args: Any, **kwargs: Any) -> None:
        """With `refresh`, look for credentials again. Otherwise there is nothing to do."""
        self._apply_options(reconnect=bool(refresh))

    async def _set_session(self, *args: Any, **kwargs: Any) -> Session:
        """Await `connect`. Programs written for gcsfs or s3fs call this, though none needs to."""
        await run_on_pool(partial(self.connect, *args, **kwargs))
        return Session()

    _connect = _set_session

    @staticmethod
    def close_session(*args: Any, **kwargs: Any) -> None:
        """Does nothing: connections belong to the process."""

    def _add_attributes(
        self, file: WriteFile, request: WriteRequest, keywords: Mapping[str, Any]
    ) -> None:
        super()._add_attributes(file, request, keywords)
        bucket, key = self._split_bucket(request.path)
        url = partial(self.url, request.path)
        file.__dict__.update(bucket=bucket, key=key, url=url, blocksize=self.default_block_size)

    def _paying(self, requester_pays: Any) -> Self | None:
        storage, own = self._apply_options(), self.requester_pays
        if requester_pays in (None, own) or (requester_pays is True and own):
            return None
        if self._other_payers[0] is not storage:  # The options have changed.
            self._other_payers = (storage, {})
        known = self._other_payers[1]
        if requester_pays not in known:
            # Who pays is part of the identity under which bytes are cached.
            options = self._options | {"requester_pays": requester_pays}
            known[requester_pays] = type(self)(**options, skip_instance_cache=True)
        return known[requester_pays]

    def _backend_extra(self, name: str) -> Callable[..., Any]:
        """A method of the built-in backend, which a plugin that replaces it may lack."""
        backend = self._apply_options().store.backend
        method: Callable[..., Any] | None = getattr(backend, name, None)
        if method is None:
            raise UnsupportedError(f"{name} is unsupported by {type(backend).__name__}")
        return method
