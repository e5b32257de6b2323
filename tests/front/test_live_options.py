"""Options can be read back from a filesystem, and a change to one is honoured."""

import asyncio
import json
import pickle
import warnings

import fsspec
import pytest
from google.oauth2.credentials import Credentials

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from warmfs import gfile, plugins
from warmfs.cli._main import run
from warmfs.errors import UnsupportedError
from warmfs.filesystems.gcs._backend import GCSBackend
from warmfs.plugins import Plugin, PluginMetadata
from warmfs.testing import GCSServer

ENCRYPTED = {"ServerSideEncryption": "AES256"}


def own(store, **options):
    """A filesystem that no other test will be handed."""
    return warmfs.filesystem(store.scheme, skip_instance_cache=True, **store.options | options)


def encryption(store, name):
    head = store.server.client.head_object(Bucket=store.bucket, Key=f"top/{name}")
    return head.get("ServerSideEncryption")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["assign", "update", "held", "assigned_and_held"])
def test_s3_additional_kwargs_reach_every_kind_of_write(stores, tmp_path, way):
    store = stores("s3")
    fs, held = own(store), {}
    if way == "held":
        held = fs.s3_additional_kwargs
    elif way == "assigned_and_held":
        fs.s3_additional_kwargs = held
    fs.pipe(store / "before", b"1")
    (tmp_path / "f").write_bytes(b"1")
    writes = {
        "pipe": lambda path: fs.pipe(path, b"1"),
        "open": lambda path: fs.write_text(path, "1"),
        "put": lambda path: fs.put(tmp_path / "f", path),
        "copy": lambda path: fs.copy(store / "before", path),
        "touch": fs.touch,
    }
    for name, write in writes.items():
        if way == "assign":
            fs.s3_additional_kwargs = dict(ENCRYPTED)
        else:
            (fs.s3_additional_kwargs if way == "update" else held).update(ENCRYPTED)
        write(store / name)
        assert encryption(store, name) == "AES256", name
        (fs.s3_additional_kwargs if way in ("assign", "update") else held).clear()
        fs.pipe(store / "after", b"1")
    assert encryption(store, "before") is encryption(store, "after") is None


def test_a_nested_change_is_seen_and_the_constructors_dict_is_not_shared(stores):
    store, given = stores("s3"), {"Metadata": {"run": "1"}}
    fs = own(store, s3_additional_kwargs=given)
    given["Metadata"]["other"] = "x"
    fs.s3_additional_kwargs["Metadata"]["run"] = "2"
    fs.pipe(store / "f", b"")
    assert fs.metadata(store / "f") == {"run": "2"}


def test_pickles_carry_a_change(stores):
    store = stores("s3")
    fs = type(store.fs)(False, store.server.url, "testing", "testing", skip_instance_cache=True)
    fs.s3_additional_kwargs.update(ENCRYPTED)
    for copy in (pickle.loads(pickle.dumps(fs)), fsspec.AbstractFileSystem.from_json(fs.to_json())):
        copy.pipe(store / "f", b"1")
        assert encryption(store, "f") == "AES256"
    assert "testing" not in fs.to_json(include_password=False)


def test_reading_options_changes_nothing(stores):
    store = stores("s3")
    fs = store.fs
    backend = fs._store.backend
    assert (fs.client_kwargs, fs.config_kwargs, fs.s3_additional_kwargs) == ({}, {}, {})
    assert (fs.key, fs.secret, fs.token, fs.anon) == ("testing", "testing", None, False)
    assert (fs.endpoint_url, fs.req_kw, fs.kwargs) == (store.server.url, {}, {})
    assert fs._store.backend is backend
    assert pickle.loads(pickle.dumps(fs)) is fs


def test_an_invalid_change_stops_every_call_until_it_is_mended(stores):
    store = stores("s3")
    fs = own(store)
    fs.s3_additional_kwargs["encryption"] = "please"
    for _ in range(2):
        with pytest.raises(ValueError, match="encryption"):
            fs.pipe(store / "f", b"secret")
    assert store.names() == []
    del fs.s3_additional_kwargs["encryption"]
    fs.pipe(store / "f", b"1")


@pytest.mark.slow
def test_new_keys_do_not_get_the_old_keys_cached_bytes(stores):
    store = stores("s3")
    store.put("f", b"data")
    fs = own(store, key=None, secret=None, username="testing", password="testing")
    assert (fs.key, fs.cat_file(store / "f")) == ("testing", b"data")
    fs.key, fs.secret = "other", "wrong"
    with pytest.raises(PermissionError):
        fs.cat_file(store / "f")
    fs.secret = "other"
    assert fs.cat_file(store / "f") == b"data"
    assert store.server.log[-1].key == "other"


def test_a_change_does_not_end_a_transaction(stores):
    store = stores("s3")
    fs = own(store)
    with fs.transaction:
        fs.s3_additional_kwargs = ENCRYPTED
        fs.pipe(store / "f", b"1")
        assert store.names() == []
    assert encryption(store, "f") == "AES256"


def test_req_kw_can_be_replaced_but_not_changed(stores):
    store = stores("s3")
    fs = own(store)
    with pytest.raises(TypeError):
        fs.req_kw["RequestPayer"] = "requester"
    fs.req_kw = {"RequestPayer": "requester"}
    fs.exists(store / "f")
    assert fs.requester_pays and store.server.log[-1].headers["x-amz-request-payer"] == "requester"


def test_version_aware_can_be_turned_on(object_store):
    store = object_store
    store.keep_versions()
    old, _ = store.put("f", b"old"), store.put("f", b"new")
    fs, path = own(store), store / (f"f#{old}" if store.scheme == "gs" else f"f?versionId={old}")
    assert not fs.exists(path)
    fs.version_aware = True
    assert fs.cat_file(path) == b"old"


def test_one_open_can_pay_on_s3(stores, monkeypatch):
    store = stores("s3")
    store.put("f", b"data")
    monkeypatch.setattr(store.server, "allow", lambda seen: "x-amz-request-payer" in seen.headers)
    with store.fs.open(store / "f", requester_pays=True) as file:
        assert file.read() == b"data"
    with store.fs.open(store / "g", "wb", requester_pays=True) as file:
        file.write(b"data")
    for fs, option in (
        (store.fs, {}),
        (own(store, requester_pays=True), {"requester_pays": False}),
    ):
        with pytest.raises(PermissionError):
            fs.open(store / "f", **option).read()


def test_one_open_or_all_can_pay_on_gcs(stores):
    store = stores("gs")
    store.put("f", b"data")
    store.server.create_bucket(store.bucket, requester_pays=True)
    fs = own(store, project="p")
    assert fs.open(store / "f", requester_pays=True).read() == b"data"
    with pytest.raises((OSError, ValueError), match=r"(?i)requester"):
        fs.cat_file(store / "f")
    fs.requester_pays = True
    assert fs.cat_file(store / "f") == b"data"


@pytest.mark.parametrize("asynchronous", [False, True])
def test_refresh_looks_for_credentials_again(stores, monkeypatch, asynchronous):
    store = stores("s3")
    fs = own(store, key=None, secret=None)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "other")
    fs.connect()
    fs.touch(store / "f")
    assert store.server.log[-1].key == "testing"
    asyncio.run(fs.set_session(refresh=True)) if asynchronous else fs.connect(refresh=True)
    fs.touch(store / "f")
    assert store.server.log[-1].key == "other"


def test_the_documented_way_to_use_a_session(object_store):
    object_store.put("f", b"data")

    async def main():
        fs = own(object_store, asynchronous=True)
        session = await (fs.set_session() if object_store.scheme == "s3" else fs._set_session())
        data = await fs._cat_file(object_store / "f")
        await session.close()
        with pytest.raises(AttributeError, match=r"fs\.client"):
            session.get_object  # noqa: B018
        return data

    assert asyncio.run(main()) == b"data"


def test_gcs_credentials_can_be_read_and_replaced(stores):
    store = stores("gs")
    fs = type(store.fs)("p", "read_write", "first", endpoint_url=store.server.url)
    assert (fs.project, fs.credentials.project, fs.credentials.access) == ("p", "p", "read_write")
    assert fs.credentials.token == fs.credentials.credentials.token == "first"
    assert json.loads(fs.to_json(include_password=False))["project"] == "p"
    assert store.fs.credentials.credentials is None
    fs.credentials.apply(headers := {})
    assert headers["authorization"] == "Bearer first"
    for change, token in (
        (lambda: setattr(fs, "credentials", Credentials("second")), "second"),
        (lambda: setattr(fs.credentials, "token", "third"), "third"),
        (lambda: fs.credentials.connect("fourth"), "fourth"),
        (lambda: fs.connect(method="fifth"), "fifth"),
    ):
        change()
        fs.exists(store / "f")
        assert store.server.requests[-1].headers["authorization"] == f"Bearer {token}"
    with pytest.raises(AttributeError):
        fs.credentials.heads = {}


def test_the_official_client_reaches_the_same_store(object_store):
    store = object_store
    store.put("f", b"data")
    client = own(store).client
    if store.scheme == "gs":
        assert client.bucket(store.bucket).blob("top/f").download_as_bytes() == b"data"
    else:
        assert client.get_object(Bucket=store.bucket, Key="top/f")["Body"].read() == b"data"
        assert store.server.log[-1].key == "testing"


@pytest.mark.parametrize(
    "forget",
    [
        lambda fs, top: fs.dircache.clear(),
        lambda fs, top: fs.dircache.pop(top, None),
        lambda fs, top: fs.dircache.__delitem__(top),
        lambda fs, top: setattr(fs, "dircache", {}),
        lambda fs, top: setattr(fs.dircache, "use_listings_cache", False),
        lambda fs, top: setattr(fs.dircache, "listings_expiry_time", 0),
    ],
)
def test_dircache_controls_the_listings(stores, forget):
    store = stores("gs")
    fs = own(store, cache_timeout=600)
    for name in "ab":
        store.put(name, b"")
        assert store.relative(fs.ls(store.top)) == ["a"]
    forget(fs, store.top)
    assert store.relative(fs.ls(store.top)) == ["a", "b"]


class OtherBackend(GCSBackend):
    """As a plugin from elsewhere, which knows nothing of the built-in backends' extras."""

    capabilities = GCSBackend.capabilities & ~plugins.Capability.BUCKETS
    official_client = list_versions = None


@pytest.fixture(params=["gs", "s3"])
def taken_over(request, monkeypatch):
    """A scheme that `OtherBackend` serves, and its server, which holds "bucket/d/f"."""
    plugin = Plugin(PluginMetadata("other", "1"), {request.param: OtherBackend})
    plugins.register(plugin, replace=True)
    try:
        with GCSServer() as server:
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
            server.put("bucket", "d/f", b"data")
            yield request.param, server
    finally:
        plugins.unregister(plugin)


@pytest.mark.parametrize("way", ["rmtree", "rm", "mv"])
def test_a_bucket_is_emptied_and_stays_whichever_plugin_serves_it(taken_over, way):
    scheme, server = taken_over
    url = f"{scheme}://bucket"
    server.create_bucket("other")
    if way == "rmtree":
        gfile.rmtree(url)
    else:
        assert run([way, "-r", url, *[f"{scheme}://other/new"] * (way == "mv")]) == 0
    assert server.names("bucket") == []  # This raises if the bucket has gone.
    assert server.names("other") == ["new/d/f"] * (way == "mv")


def test_no_bucket_is_made_or_renamed_by_mistake_whichever_plugin_serves_it(taken_over):
    scheme, server = taken_over
    with pytest.raises(gfile.errors.InvalidArgumentError):
        gfile.rename(f"{scheme}://bucket", f"{scheme}://bucket2")
    with pytest.raises(gfile.errors.NotFoundError):
        gfile.makedirs(f"{scheme}://typo")
    fs = warmfs.filesystem(scheme)
    fs.makedirs("typo/d")
    assert not fs.isdir("typo")
    assert server.names("bucket") == ["d/f"]


def test_a_plugin_may_lack_the_official_client(taken_over):
    with pytest.raises(UnsupportedError, match="OtherBackend"):
        warmfs.filesystem(taken_over[0]).client  # noqa: B018


def test_open_takes_storage_options_as_the_other_functions_do(server, gcs_options):
    server.put("bucket", "a", b"data")
    options = {"storage_options": {"token": "anon"}, "endpoint_url": server.url}
    with warnings.catch_warnings(action="error"), warmfs.open("gs://bucket/a", **options) as file:
        assert (file.read(), file.fs.storage_options) == (b"data", gcs_options)
