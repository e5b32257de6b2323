"""What s3fs adds to fsspec's filesystem."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from warmfs._core.write.file import WriteFile
from warmfs._core.write.upload import denial_as_error
from warmfs.errors import UnsupportedError
from warmfs.front._async import awaitable
from warmfs.front._compat.cloud import CloudMethods
from warmfs.front._compat.read_files import S3ReadFile
from warmfs.front._compat.s3_calls import OfficialClientCalls
from warmfs.front._compat.signatures import also_called_as
from warmfs.front._compat.write_files import S3UploadAttributes
from warmfs.front._fsspec.attributes import Missing, Option
from warmfs.front._fsspec.keywords import check_call_options
from warmfs.front._fsspec.listing import Info, describe
from warmfs.front._fsspec.versions import KeptVersions
from warmfs.plugins import FileStat, WriteRequest

_USE_CLIENT = "use fs.client, which is boto3's"


def _name_version(stat: FileStat) -> FileStat:
    revision = stat.details["VersionId"]
    if revision == "null" and stat.details["IsLatest"]:  # It was written while versioning was off.
        return stat
    details = {**stat.details, "Key": stat.path}
    return replace(stat, path=f"{stat.path}?versionId={revision}", details=details)


@also_called_as(
    cp_file="path1 path2 preserve_etag",
    get_file="rpath lpath callback version_id chunksize max_concurrency",
    getxattr="path attr_name=attr",
    info="path bucket key refresh version_id",
    ls="path detail refresh versions",
    mkdir="path acl create_parents",
    modified="path version_id refresh",
    pipe_file="path data=value chunksize max_concurrency mode",
    put_file="lpath rpath callback chunksize max_concurrency mode",
    touch="path truncate data",
    url="path expires client_method",
)
class S3fsMethods(OfficialClientCalls, CloudMethods):
    _positional_options = (
        "anon", "endpoint_url", "key", "secret", "token", "use_ssl", "client_kwargs",
        "requester_pays", "default_block_size", "default_fill_cache", "default_cache_type",
        "version_aware", "config_kwargs", "s3_additional_kwargs", "session", "username", "password",
        "cache_regions", "asynchronous", "loop", "max_concurrency", "fixed_upload_size",
        "local_expiry_check",
    )  # fmt: skip
    _reader_class = S3ReadFile
    _revision_parameter = "VersionId"

    anon = Option(False)
    client_kwargs = Option({})
    config_kwargs = Option({})
    endpoint_url = Option()
    fixed_upload_size = Option(False)
    key = Option(alias="username")
    local_expiry_check = Option(False)
    s3_additional_kwargs = Option({})
    secret = Option(alias="password")
    session = Option()
    token = Option()
    use_ssl = Option(True)
    # Programs may read and set these, and they have no effect.
    cache_regions = Option(False)
    default_block_size = Option(50 * 2**20)
    default_cache_type = Option("readahead")
    default_fill_cache = Option(True)
    max_concurrency = Option(10)
    connect_timeout, read_timeout, retries = 5, 15, 5

    s3, get_s3 = Missing(_USE_CLIENT), Missing(_USE_CLIENT)
    get_delegated_s3pars = Missing("use boto3's STS client")

    set_session = CloudMethods._set_session

    @property
    def req_kw(self) -> Mapping[str, Any]:
        """`requester_pays`, as a parameter of S3's. It can be replaced, but not changed."""
        return MappingProxyType({"RequestPayer": "requester"} if self.requester_pays else {})

    @req_kw.setter
    def req_kw(self, value: Mapping[str, Any]) -> None:
        others = dict(value)
        self.requester_pays = bool(others.pop("RequestPayer", None))
        self.s3_additional_kwargs = {**self.s3_additional_kwargs, **others}

    @property
    def kwargs(self) -> Mapping[str, Any]:
        """The options of the botocore session. They can be replaced, but not changed."""
        profile = self._options.get("profile")
        return MappingProxyType({"profile": profile} if profile else {})

    @kwargs.setter
    def kwargs(self, value: Mapping[str, Any]) -> None:
        self._change_options({"profile": None, **value})

    def _split_bucket(self, path: str) -> tuple[str, str]:
        split = getattr(self._store.backend, "split_bucket", super()._split_bucket)
        bucket, key = split(path)
        return bucket, key

    @staticmethod
    def _describe(stat: FileStat) -> Info:
        info = describe(stat)
        info.setdefault("Key", stat.path)
        info["Size"] = stat.size
        return info

    def _add_attributes(
        self, file: WriteFile, request: WriteRequest, keywords: Mapping[str, Any]
    ) -> None:
        super()._add_attributes(file, request, keywords)
        file.__dict__.update(s3=self, getxattr=partial(self.getxattr, request.path))
        params = {
            **(self._options.get("s3_additional_kwargs") or {}),
            **(keywords.get("s3_additional_kwargs") or {}),
            **{name: value for name, value in keywords.items() if name[:1].isupper()},
        }
        initial = {
            "acl": keywords.get("acl") or params.get("ACL") or params.get("acl") or False,
            "content_type": keywords.get("content_type") or params.get("ContentType"),
            "kwargs": {},
            "metadata": partial(self.metadata, request.path),  # A dict may take its place.
            "s3_additional_kwargs": params,
        }
        S3UploadAttributes(file, self._storage, request, keywords, initial)

    def _kept_versions(self) -> KeptVersions:
        if not self.version_aware:  # No other call would understand their names.
            raise UnsupportedError("listing versions needs a filesystem with version_aware=True")
        return KeptVersions(self._names, self._backend_extra("list_versions"), _name_version)

    def _in_detail(self, path: str, entries: list[FileStat], recursive: bool) -> list[FileStat]:
        """Only a listing of versions tells each file's `VersionId`."""
        if self.version_aware and hasattr(self._store.backend, "list_versions"):
            return self._kept_versions().latest(path, entries, recursive)
        return entries

    def object_version_info(self, path: Any, **kwargs: Any) -> list[Info]:
        """The kept versions of a file, newest first, or those of all files below a directory."""
        check_call_options(kwargs)
        found = self._kept_versions().list_versions(self._locate(path)[0], True)
        return [
            {**stat.details, "Key": self._split_bucket(stat.path)[1], "Size": stat.size}
            for stat in found
            if not stat.is_dir
        ]

    def getxattr(self, path: Any, attr: str, **kwargs: Any) -> str | None:
        """One value of the user metadata, or None. "_" in `attr` also stands for "-"."""
        metadata = self.metadata(path, **kwargs)
        return metadata.get(attr.replace("_", "-"), metadata.get(attr))

    def get_tags(self, path: Any, **kwargs: Any) -> dict[str, str]:
        """The tags of a file, or of a kept version."""
        return dict(self._store.call(self._backend_extra("get_tags"), *self._locate(path, kwargs)))

    def put_tags(self, path: Any, tags: Mapping[str, str], mode: str = "o", **kwargs: Any) -> None:
        """The mode "o" overwrites all of a file's tags, and "m" merges with them."""
        if mode not in ("o", "m"):
            raise ValueError(f"mode must be 'o' or 'm', not {mode!r}")
        wanted = {**(self.get_tags(path, **kwargs) if mode == "m" else {}), **tags}
        name, revision = self._locate(path, kwargs)
        with denial_as_error(name):
            self._store.call(self._backend_extra("set_tags"), name, wanted, revision)

    def invalidate_region_cache(self) -> None:
        """Ask again which region each bucket is in."""
        self._apply_options(reconnect=True)

    _invalidate_region_cache = awaitable("invalidate_region_cache")
    _object_version_info = awaitable("object_version_info")
