"""gcsfs's and s3fs's options are honoured or refused. None about identity is ignored."""

import base64
import json
import pickle

import fsspec
import pytest

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from tests.support import MIB, content
from warmfs.errors import UnsupportedError


def having(store, **options):
    return warmfs.filesystem(store.scheme, **store.options | options)


TUNING = {"block_size": MIB, "default_block_size": MIB, "default_cache_type": "none"}
HARMLESS = {
    "file": {},
    "gs": {"project": "p", "access": "read_write", "consistency": "md5", "session_kwargs": {}},
    "s3": {"default_fill_cache": False, "cache_regions": True, "max_concurrency": 4},
}


def test_tuning_options_are_accepted(store):
    fs = having(store, **TUNING, **HARMLESS[store.scheme])
    hints = {"block_size": 5 * MIB, "cache_type": "readahead", "cache_options": {}}
    with fs.open(store / "f", "wb", finalize_on_close=True, consistency="md5", **hints) as file:
        file.write(b"data")
    with fs.open(store / "f", size=4, fill_cache=False, **hints) as file:
        assert file.read() == b"data"
    assert fs.ls(store.top, max_depth=1) == [store / "f"]


@pytest.mark.parametrize(
    "name", ["credentials", "encryption_key", "impersonate_service_account", "role_arn_token"]
)
def test_an_unknown_identity_option_is_refused(store, name):
    with pytest.raises(ValueError, match=name) as raised:
        having(store, **{name: "hunter2"})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", ["encryption_key", "token", "credentials"])
def test_an_identity_option_on_one_call_is_refused(store, tmp_path, name):
    files, fs, option = store.fill({"f": b"old"}), store.fs, {name: "hunter2"}
    (tmp_path / "f").write_bytes(b"new")
    for call in (
        lambda: fs.open(store / "f", **option),
        lambda: fs.cat(store / "f", **option),
        lambda: fs.cat_ranges([store / "f"], 0, 1, **option),
        lambda: fs.get(store / "f", tmp_path / "g", **option),
        lambda: fs.open(store / "f", "wb", **option),
        lambda: fs.pipe(store / "f", b"new", **option),
        lambda: fs.put(tmp_path / "f", store / "f", **option),
        lambda: fs.copy(store / "f", store / "g", **option),
        lambda: fs.mv(store / "f", store / "g", **option),
        lambda: fs.rm(store / "f", **option),
        lambda: fs.info(store / "f", **option),
        lambda: fs.ls(store.top, **option),
    ):
        with pytest.raises(ValueError, match=name):
            call()
    assert store.files() == files


@pytest.mark.parametrize(
    "option", [{"SSECustomerKey": "k"}, {"s3_additional_kwargs": {"SSECustomerKey": "k"}}]
)
def test_a_key_for_one_read_is_refused(object_store, option):
    object_store.put("f", b"data")
    with pytest.raises(ValueError, match="give it to the filesystem"):
        object_store.fs.open(object_store / "f", **option)


@pytest.mark.parametrize(
    "option", [{"timeout": 0}, {"cache_timeout": "soon"}, {"version_aware": "perhaps"}]
)
def test_a_bad_value_is_named(store, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        having(store, **option)


@pytest.mark.parametrize(
    "option",
    [
        {"cache_timeout": 0},
        {"cache_timeout": -1},
        {"use_listings_cache": False},
        {"listings_expiry_time": 0},
        {"cache": False},
    ],
)
def test_the_listing_cache_can_be_turned_off(object_store, option):
    store, fs = object_store, having(object_store, **option)
    for names in (["a"], ["a", "b"]):
        store.put(names[-1], b"")
        assert store.relative(fs.ls(store.top)) == names


@pytest.fixture
def versions(object_store):
    object_store.keep_versions()
    return [object_store.put("f", data) for data in (b"first", b"second!")]


def test_a_kept_version_by_keyword(object_store, versions, tmp_path):
    store, fs = object_store, object_store.fs
    old = {"generation" if store.scheme == "gs" else "version_id": versions[0]}
    assert fs.cat_file(store / "f") == b"second!"
    assert fs.cat_file(store / "f", **old) == fs.open(store / "f", **old).read() == b"first"
    assert fs.info(store / "f", **old)["size"] == 5
    fs.get(store / "f", tmp_path, **old)
    assert (tmp_path / "f").read_bytes() == b"first"
    fs.copy(store / "f", store / "restored", **old)
    assert store.get("restored") == b"first"
    with pytest.raises(ValueError, match="kept version"):
        fs.mv(store / "f", store / "moved", **old)
    fs.rm(store / "f", **old)
    with pytest.raises(FileNotFoundError):
        fs.cat_file(store / "f", **old)
    assert fs.cat_file(store / "f") == b"second!"


def test_a_kept_version_in_the_path(object_store, versions, tmp_path):
    store, fs = object_store, having(object_store, version_aware=True)
    name = f"f#{versions[0]}" if store.scheme == "gs" else f"f?versionId={versions[0]}"
    path = store / name
    assert (fs.cat(path), fs.size(path), fs.cat(store / "f")) == (b"first", 5, b"second!")
    assert fs.split_path(path) == (store.bucket, "top/f", versions[0])
    with fsspec.open(store.url(name), version_aware=True, **store.options) as file:
        assert pickle.loads(pickle.dumps(file)).read() == b"first"
    assert not store.fs.exists(path)  # Without `version_aware` it is a name.
    fs.get(path, tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == b"first"
    for refused in (lambda: fs.pipe_file(path, b""), lambda: fs.mv(path, store / "g")):
        with pytest.raises(ValueError, match="kept version"):
            refused()
    assert path in fs.ls(store.top, versions=True)
    fs.copy(path, [store / "f"])
    assert store.get("f") == fs.cat(store / "f") == b"first"


@pytest.mark.parametrize("name", ["generation", "version_id", "if_version", "if_generation_match"])
def test_a_version_is_not_taken_for_a_storage_option(store, name):
    with pytest.raises(ValueError, match="not a storage option"):
        fsspec.open(store.url("f"), "wb", **{name: "1"}, **store.options)


def test_local_files_have_no_kept_versions():
    with pytest.raises(UnsupportedError, match="version_aware"):
        warmfs.filesystem("file", version_aware=True)


def test_if_generation_match(stores):
    store = stores("gs")
    fs, path = store.fs, store / "f"
    fs.pipe_file(path, b"1", if_generation_match=0)
    generation = fs.info(path)["generation"]
    with pytest.raises(FileExistsError):
        fs.pipe_file(path, b"2", if_generation_match=0)
    fs.pipe_file(path, b"3", if_generation_match=int(generation))
    for stale in (
        lambda: fs.pipe_file(path, b"4", if_generation_match=generation),
        lambda: fs.open(path, if_generation_match=generation),
        lambda: fs.cat_file(path, if_generation_match=generation),
        lambda: fs.rm(path, if_generation_match=generation),
    ):
        with pytest.raises((warmfs.FileChangedError, UnsupportedError)):
            stale()
    assert store.get("f") == b"3"


def test_gcsfs_info_keys_and_write_options(stores):
    store = stores("gs")
    fixed = {"cache_control": "no-store"}
    store.fs.pipe(store / "f", b"1", content_type="a/b", fixed_key_metadata=fixed, kms_key_name="k")
    assert any("k" in request.query.values() for request in store.server.requests)
    info = store.fs.info(store / "f")
    assert info.keys() >= {"etag", "generation", "mtime", "ctime", "updated", "md5Hash", "crc32c"}
    assert (info["contentType"], info["cacheControl"]) == ("a/b", "no-store")


def test_requester_pays_on_gcs(stores):
    store = stores("gs")
    store.put("f", b"data")
    store.server.create_bucket(store.bucket, requester_pays=True)
    for options in ({"requester_pays": "p"}, {"requester_pays": True, "project": "p"}):
        assert having(store, **options).cat_file(store / "f") == b"data"
    with pytest.raises((OSError, ValueError), match=r"(?i)requester"):
        store.fs.cat_file(store / "f")


def test_the_emulator_variable(stores, monkeypatch):
    store = stores("gs")
    store.put("f", b"data")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", store.server.url)
    assert warmfs.filesystem("gs", skip_instance_cache=True).cat_file(store / "f") == b"data"


def test_s3fs_spellings_info_keys_and_write_options(stores):
    store = stores("s3")
    fs = warmfs.filesystem(
        "s3",
        username="testing",
        password="testing",
        client_kwargs={"endpoint_url": store.server.url},
        config_kwargs={"s3": {"addressing_style": "path"}},
        s3_additional_kwargs={"StorageClass": "STANDARD_IA"},
        requester_pays=True,
        acl="private",
    )
    fs.pipe(store / "f", b"1", ContentType="a/b")
    sent = store.server.log[-1].headers
    assert (sent["x-amz-acl"], sent["x-amz-request-payer"]) == ("private", "requester")
    info = fs.info(store / "f")
    assert info.keys() >= {"ETag", "LastModified", "mtime"}
    assert (info["StorageClass"], info["ContentType"]) == ("STANDARD_IA", "a/b")
    with pytest.raises(AttributeError, match="boto3"):
        fs.s3  # noqa: B018


@pytest.mark.parametrize("shared", [False, True])
def test_cached_bytes_go_only_to_keys_that_may_read_them(stores, monkeypatch, tmp_path, shared):
    store = stores("s3")
    store.put("f", data := content(MIB))
    warmfs.configure(shared=shared, shared_dir=tmp_path / "shared")
    monkeypatch.setattr(
        store.server, "allow", lambda seen: seen.key == "testing" or "list-type" in seen.query
    )
    try:
        assert store.fs.cat_file(store / "f") == data
        lister = warmfs.filesystem("s3", **store.other_options)
        assert lister.ls(store.top) == [store / "f"]  # It now knows the version.
        for fs in (
            lister,
            having(store, secret="wrong"),
            having(store, key=None, secret=None, anon=True),
        ):
            with pytest.raises(PermissionError):
                fs.cat_file(store / "f", 0, 10)
            with pytest.raises(PermissionError):
                fs.get(store / "f", tmp_path / "f")
    finally:
        warmfs.configure(shared=False)


def test_a_customer_key_is_part_of_the_identity(stores):
    store = stores("s3")
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": base64.b32encode(bytes(20)).decode()}
    holder = having(store, s3_additional_kwargs=key)
    holder.pipe_file(store / "f", b"data")
    assert holder.cat_file(store / "f") == b"data"
    with pytest.raises(OSError):
        store.fs.cat_file(store / "f")


def test_json_can_leave_the_secrets_out(stores):
    fs = having(stores("s3"), secret="hunter2", client_kwargs={"aws_session_token": "hunter2"})
    assert "hunter2" not in fs.to_json(include_password=False)
    assert json.loads(fs.to_json(include_password=False))["endpoint_url"]
    assert fsspec.AbstractFileSystem.from_json(fs.to_json()).storage_options == fs.storage_options
