"""The three built-in stores behind one face, for tests that hold on all of them.

A conftest imports the fixtures. A module that imports `fresh_warmfs` too keeps its filesystems.
"""

import json
import os
import uuid
from contextlib import ExitStack
from functools import cache

import pytest

import warmfs
from tests.support import reset_warmfs
from warmfs.testing import Fault, GCSServer


class Store:
    """A new directory in one store. `put`, `get` and `names` go around warmfs."""

    def __truediv__(self, name):
        return f"{self.top}/{name}"

    @property
    def fs(self):
        return warmfs.filesystem(self.scheme, **self.options)

    def url(self, name):
        return f"warm{self.scheme}://{self / name}"

    def arguments(self, name):
        """For a script: the URL and the storage options."""
        return self.url(name), json.dumps(self.options)

    def fill(self, files):
        for name, data in files.items():
            self.put(name, data)
        return files

    def files(self):
        return {name: self.get(name) for name in self.names()}

    def relative(self, paths):
        return [path.removeprefix(f"{self.top}/") for path in paths]


class Local(Store):
    scheme, options, other_options = "file", {}, {"auto_mkdir": True, "cache_timeout": 60}

    def __init__(self, folder):
        self.folder, self.top = folder, str(folder)

    def put(self, name, data):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)

    def get(self, name):
        return (self.folder / name).read_bytes()

    def names(self):
        walked = [f"{top}/{name}" for top, _, names in os.walk(self.top) for name in names]
        return sorted(self.relative(walked))

    def unfinished(self):
        """Temporary files without a name show only among the open descriptors."""
        links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
        return [link for link in links if os.path.realpath(link).startswith(self.top)]


class GCS(Store):
    scheme = "gs"

    def __init__(self, server):
        self.server, self.bucket = server, f"b{uuid.uuid4().hex}"
        self.top = f"{self.bucket}/top"
        self.options = {"token": "anon", "endpoint_url": server.url}
        self.other_options = {"token": "another-caller", "endpoint_url": server.url + "/"}
        server.clear_faults()
        server.create_bucket(self.bucket)
        server.clear_log()

    def put(self, name, data, encoding=None):
        fields = {"content_encoding": encoding} if encoding else {}
        return str(self.server.put(self.bucket, f"top/{name}", data, **fields))

    def get(self, name):
        return self.server.get(self.bucket, f"top/{name}")

    def names(self):
        return [name.removeprefix("top/") for name in self.server.names(self.bucket)]

    def unfinished(self):
        return [upload for upload in self.server.open_uploads if upload[0] == self.bucket]

    def keep_versions(self):
        self.server.create_bucket(self.bucket, versioning=True)

    def requests(self):
        """The kinds of request since the last call."""
        kinds = [request.kind for request in self.server.requests]
        self.server.clear_log()
        return kinds

    def prefixes(self):
        return [r.query.get("prefix") for r in self.server.requests if r.kind == "list"]

    def refuse(self, when):
        """Answer 403 wherever `when(method, object name)` holds."""
        self.server.inject(Fault(when=lambda r: when(r.method, r.name), status=403))


class S3(Store):
    scheme = "s3"

    def __init__(self, server):
        self.server, self.bucket = server, f"b{uuid.uuid4().hex}"
        self.top = f"{self.bucket}/top"
        self.options = server.options
        self.other_options = server.options | {"key": "other", "secret": "other"}
        server.secrets["other"] = "other"
        server.faults.clear()
        server.client.create_bucket(Bucket=self.bucket)
        server.log.clear()

    def put(self, name, data, encoding=None):
        fields = {"ContentEncoding": encoding} if encoding else {}
        return self.server.put(self / name, data, **fields).get("VersionId")

    def get(self, name):
        return self.server.get(self / name)

    def names(self):
        listing = self.server.client.list_objects_v2(Bucket=self.bucket)
        return sorted(each["Key"].removeprefix("top/") for each in listing.get("Contents", ()))

    def unfinished(self):
        return self.server.uploads(self.bucket)

    def keep_versions(self):
        enabled = {"Status": "Enabled"}
        self.server.client.put_bucket_versioning(
            Bucket=self.bucket, VersioningConfiguration=enabled
        )

    def requests(self):
        kinds = [_kind(seen) for seen in self.server.log]
        self.server.log.clear()
        return kinds

    def prefixes(self):
        return [seen.query.get("prefix") for seen in self.server.log if _kind(seen) == "list"]

    def refuse(self, when):
        self.server.fail(
            when=lambda seen: when(seen.method, seen.path.partition("/")[2]),
            status=403,
            code="AccessDenied",
            times=float("inf"),
        )


def _kind(seen):
    """As the GCS server would name it."""
    marks = {"list-type": "list", "delete": "batch", "x-amz-copy-source": "rewrite"}
    marks["partNumber"] = "multipart_part"
    for mark, kind in marks.items():
        if mark in seen.query or mark in seen.headers:
            return kind
    kinds = {"GET": "download", "HEAD": "stat", "PUT": "upload", "DELETE": "delete"}
    return kinds.get(seen.method, seen.method)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Makes a `Store` for a scheme. A module shares its servers and their clients."""
    with ExitStack() as stack:

        @cache
        def server(scheme):
            if scheme == "gs":
                return stack.enter_context(GCSServer())
            from tests.s3_server import S3Server

            return stack.enter_context(S3Server())

        def make(scheme):
            if scheme == "file":
                return Local(tmp_path_factory.mktemp("store"))
            return (GCS if scheme == "gs" else S3)(server(scheme))

        yield make
    reset_warmfs()


@pytest.fixture(autouse=True)
def fresh_warmfs():
    """Keeps the filesystems, since building an S3 client takes longer than most tests."""
    yield
    warmfs.clear_cache()


@pytest.fixture(params=["file", "gs", "s3"])
def store(request, stores):
    return stores(request.param)


@pytest.fixture(params=["gs", "s3"])
def object_store(request, stores):
    return stores(request.param)
