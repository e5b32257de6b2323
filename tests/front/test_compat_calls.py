"""The calls, keywords and info keys that gcsfs and s3fs add to fsspec's."""

import asyncio
import pickle

import fsspec
import pytest

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from warmfs.errors import UnsupportedError
from warmfs.testing import GCSServer


def aware(store):
    return warmfs.filesystem(store.scheme, version_aware=True, **store.options)


def versioned(store, name, revision):
    return f"{name}#{revision}" if store.scheme == "gs" else f"{name}?versionId={revision}"


def test_a_directory_has_no_invented_time(store):
    store.put("d/f", b"")
    for ask in (store.fs.modified, store.fs.created):
        if store.scheme == "file":
            assert ask(store / "d").year > 2000
        else:
            with pytest.raises(IsADirectoryError):
                ask(store / "d")


@pytest.mark.slow
def test_a_move_that_is_not_recursive_refuses_a_directory(object_store):
    store, fs = object_store, object_store.fs
    files = store.fill({"d/a": b"1", "d/s/b": b"2", "f": b"3"})
    for move in (
        lambda: fs.mv(store / "d", store / "e", recursive=False),
        lambda: fs.mv(store / "d/", store / "e", False),
        lambda: fs.mv(store.bucket, "elsewhere", recursive=False),
        lambda: fs.mv([store / "f", store / "d"], store / "e/", recursive=False),
        lambda: fs.mv_file(store / "d", store / "e"),
    ):
        with pytest.raises(IsADirectoryError):
            move()
    assert store.files() == files
    fs.mv(store / "f", store / "g", recursive=False)
    fs.mv(store / "d/*", store / "e/", recursive=False)
    fs.mv(store / "d", store / "whole")
    assert store.names() == ["e/a", "g", "whole/s/b"]


def test_touch_makes_a_folder(object_store):
    for _ in range(2):
        object_store.fs.touch(object_store / "folder/")
    assert object_store.names() == ["folder/"]
    assert object_store.fs.isdir(object_store / "folder")


def test_max_results_asks_for_no_more_than_that():
    with GCSServer(page_size=4) as server:
        server.create_bucket("b")
        names = [f"d/{number:02}" for number in range(20)]
        for name in ["d/", *names]:
            server.put("b", name, b"")
        fs = warmfs.filesystem("gs", token="anon", endpoint_url=server.url)
        paths = [f"b/{name}" for name in names]
        assert fs.ls("b/d", max_results=6) == paths[:6]
        assert len(server.requests) == 2
        assert fs.ls("b/d", prefix="1", max_results=2) == paths[10:12]
        assert fs.ls("b/d/00", max_results=2) == paths[:1]
        assert fs.ls("b/d") == fs.ls("b/d", max_results=99) == paths
        assert fs.find("b", max_items=3) == paths[:3]
        with pytest.raises(FileNotFoundError):
            fs.ls("b/missing", max_results=2)
        with pytest.raises(ValueError, match="-1"):
            fs.ls("b/d", max_results=-1)


def test_an_empty_delimiter_lists_flat(object_store):
    object_store.fill({"a": b"", "d/b": b""})
    assert object_store.relative(object_store.fs.ls(object_store.top, delimiter="")) == ["a", "d/b"]


def test_what_cannot_be_honoured_is_reported(stores, tmp_path):
    store = stores("s3")
    store.put("f", b"1")
    fs, path = store.fs, store / "f"
    for word, call in {
        "delimiter": lambda: fs.ls(store.top, delimiter="-"),
        "preserve_etag": lambda: fs.cp_file(path, store / "g", preserve_etag=True),
        "headers": lambda: fs.get_file(path, tmp_path / "f", headers={"Range": "bytes=1-"}),
        "IfMatch": lambda: fs.open(path, IfMatch="other").close(),
        "RequestPayer": lambda: fs.info(path, s3_additional_kwargs={"RequestPayer": "requester"}),
        "requester_pays": lambda: fs.cat(path, requester_pays=True),
        "if_metageneration_match": lambda: fs.rm(store / "g", if_metageneration_match=1),
        "mean 'version_id'": lambda: fs.cat_file(path, verison_id="1"),
        "mean 'maxdepth'": lambda: fs.find(store.top, max_depth=1),
    }.items():
        with pytest.warns(UserWarning, match=word):
            call()


@pytest.mark.filterwarnings("error::UserWarning")
def test_keywords_that_libraries_pass_on_are_ignored_in_silence(object_store):
    object_store.put("f", b"1")
    given = {"cache_type": "none", "version_aware": True, "max_prefetch_size": 1, "ACL": "private"}
    assert object_store.fs.cat_file(object_store / "f", requester_pays=False, **given) == b"1"


def test_details_do_not_depend_on_an_earlier_read(object_store):
    fs, path = object_store.fs, object_store / "f"
    object_store.put("f", b"abc")
    fs.cat_file(path)
    assert fs.find(path, detail=True) == {path: fs.info(path, refresh=True)}


def test_info_keys(object_store):
    store, fs = object_store, object_store.fs
    store.fill({"d/f": b"abc", "g": b"abc"})
    infos = [
        *fs.ls(store.top, detail=True),
        *fs.find(store.top, withdirs=True, detail=True).values(),
        *fs.glob(store / "*", detail=True).values(),
        fs.info(store / "d"),
        fs.info(store / "g"),
    ]
    for info in infos:
        kind = "DIRECTORY" if info["type"] == "directory" else "STANDARD"
        if store.scheme == "gs":
            assert (info["bucket"], info["storageClass"]) == (store.bucket, kind)
        else:
            assert (info["Key"], info["Size"]) == (info["name"], info["size"])
            assert info["StorageClass"] == kind


@pytest.fixture
def history(object_store):
    """The content of each version, by its name."""
    store = object_store
    store.keep_versions()
    writes = [("f", b"1"), ("f", b"22"), ("f2", b"333"), ("d/g", b"4444"), ("d/g", b"55555")]
    found = {store / versioned(store, name, store.put(name, data)): data for name, data in writes}
    store.fs.rm(store / "f2")
    return found


def test_versions_are_listed_under_names_that_read_them(object_store, history):
    store, fs = object_store, aware(object_store)
    inner = sorted(name for name in history if "/d/" in name)
    outer = sorted(history.keys() - set(inner))
    assert fs.find(store.top, versions=True) == sorted(history)
    assert fs.cat(list(history)) == history
    assert fs.ls(store.top, versions=True) == [store / "d", *outer]
    assert fs.find(store.top, maxdepth=1, versions=True) == outer
    assert fs.find(store.top, prefix="d", withdirs=True, versions=True)[-3:] == [
        store / "d",
        *inner,
    ]
    assert fs.ls(store / "d/g", versions=True) == fs.glob(store / "*/g", versions=True) == inner
    assert fs.du(store.top, versions=True) == 15
    walked = [f"{top}/{n}" for top, _, names in fs.walk(store.top, versions=True) for n in names]
    assert walked == outer + inner
    for info in fs.ls(store / "d", detail=True, versions=True):
        revision = info["generation" if store.scheme == "gs" else "VersionId"]
        assert info["name"] == store / versioned(store, "d/g", revision)
        assert info["size"] == len(history[info["name"]])
        assert info["IsLatest"] == (info["size"] == 5)
    assert fs.find(store / "missing", versions=True) == []
    with pytest.raises(FileNotFoundError):
        fs.ls(store / "missing", versions=True)


def test_local_files_have_no_versions_to_list(stores):
    store = stores("file")
    for call in (store.fs.ls, store.fs.find, lambda *a, **k: list(store.fs.walk(*a, **k))):
        with pytest.raises(UnsupportedError):
            call(store.top, versions=True)


def test_s3_version_ids(stores):
    store = stores("s3")
    fs = aware(store)
    store.put("f", b"0")
    store.keep_versions()
    old, new, _ = store.put("f", b"1"), store.put("f", b"22"), store.put("f2", b"")
    found = fs.object_version_info(store / "f")
    assert [(v["Key"], v["VersionId"], v["Size"], v["IsLatest"]) for v in found[:2]] == [
        ("top/f", new, 2, True),
        ("top/f", old, 1, False),
    ]
    assert {version["Key"] for version in found} == {"top/f"}
    assert asyncio.run(fs._object_version_info(store / "f")) == found
    assert fs.ls(store.top, detail=True)[0]["VersionId"] == new
    assert fs.find(store.top, detail=True)[store / "f"]["VersionId"] == new
    assert fs.glob(store / "*", detail=True)[store / "f"]["VersionId"] == new
    store.server.fail(when=lambda s: "versions" in s.query, status=403, code="AccessDenied")
    assert fs.ls(store.top, detail=True)[0]["size"] == 2
    for call in (store.fs.object_version_info, lambda path: store.fs.ls(path, versions=True)):
        with pytest.raises(ValueError, match="version_aware"):
            call(store / "f")


def test_a_url_may_name_a_version(object_store):
    store = object_store
    store.keep_versions()
    name = versioned(store, "f", store.put("f", b"old"))
    store.put("f", b"new")
    with fsspec.open(store.url(name), **store.options) as file:
        assert file.read() == b"old"
        file.seek(0)
        assert pickle.loads(pickle.dumps(file)).read() == b"old"
    fs, path = fsspec.url_to_fs(store.url(name), **store.options)
    assert (fs.isfile(path), fs.size(path), fs.glob(path)) == (True, 3, [path])
    with pytest.raises(ValueError, match="kept version"):
        fs.pipe_file(path, b"")
    with pytest.raises(FileNotFoundError):
        fsspec.open(store.url(name), version_aware=False, **store.options).open()


def test_a_name_that_only_looks_like_a_version_stays_a_name(stores):
    store = stores("gs")
    generation = store.put("take", b"a version")
    store.put(f"take#{generation}", b"a name")
    with fsspec.open(store.url(f"take#{generation}"), **store.options) as file:
        assert file.read() == b"a name"
    with fsspec.open(store.url("take#2"), "wb", **store.options) as file:
        file.write(b"another")
    assert store.get("take#2") == b"another"


def test_gcsfs_argument_orders(stores, tmp_path):
    store = stores("gs")
    store.keep_versions()
    fs, path = store.fs, store / "d/f"
    old = store.put("d/f", b"old!")
    fs.pipe_file(path, b"new", {"a": "1"}, None, "text/x")
    (tmp_path / "f").write_bytes(b"put")
    fs.put_file(tmp_path / "f", store / "g", {"a": "1"}, None, "text/x")
    for info in (fs.info(path), fs.info(store / "g")):
        assert (info["metadata"], info["contentType"]) == ({"a": "1"}, "text/x")
    assert [fs.info(path, each)["size"] for each in (old, int(old), True, None)] == [4, 4, 3, 3]
    assert fs.url(path, old) == fs.url(path, generation=old) != fs.url(path, 60) == fs.url(path)
    assert fs.find(store.top, True) == [store.top, store / "d", path, store / "g"]
    assert fs.find(store.top, 1) == [store / "g"]
    assert len(fs.ls(store / "d", False, "", True, False)) == 2
    fs.setxattrs(path, "text/y")
    assert fs.setxattrs(path=path, b="2") == {"a": "1", "b": "2"}
    assert fs.info(path)["contentType"] == "text/y"
    for call in (
        lambda: fs.cp_file(path, store / "h", "publicRead"),
        lambda: fs.merge(store / "h", [path], "publicRead"),
    ):
        store.server.clear_log()
        call()
        assert any("publicRead" in request.query.values() for request in store.server.requests)
    fs.pipe_file(path=path, data=b"named")
    assert store.get("d/f") == b"named"
    with pytest.raises(TypeError, match="not both"):
        fs.pipe_file(path, data=b"1", value=b"2")
    fs.rm(store.top, True, None, 20)
    assert store.names() == []


def test_s3fs_argument_orders(stores, tmp_path):
    store = stores("s3")
    store.keep_versions()
    fs, path = store.fs, store / "f"
    old = store.put("f", b"old!")
    fs.pipe_file(path, data=b"new", Metadata={"a-b": "1"})
    assert fs.getxattr(path, attr_name="a_b") == "1"
    assert fs.cat_file(path, old) == asyncio.run(fs._cat_file(path, old)) == b"old!"
    assert (fs.cat_file(path, old, 1, 3), fs.cat_file(path, None, 1, 2)) == (b"ld", b"e")
    assert fs.info(path, None, None, False, old)["size"] == 4
    assert fs.modified(path, old) == fs.modified(path, version_id=old, refresh=True)
    fs.get_file(path, tmp_path / "f", fsspec.callbacks.NoOpCallback(), old)
    assert (tmp_path / "f").read_bytes() == b"old!"
    with pytest.raises(FileExistsError):
        fs.pipe_file(path, b"", 5 * 2**20, 1, "create")
    assert fs.ls(store.top) == [path]
    store.put("g", b"")
    assert fs.ls(store.top, False, True) == [path, store / "g"]
    fs.mkdir(f"{store.bucket}-2", "public-read")
    assert store.server.log[-1].headers["x-amz-acl"] == "public-read"


def test_the_argument_orders_that_both_share(object_store):
    store, fs = object_store, object_store.fs
    fs.pipe(store / "a1", b"123", 8)
    fs.copy([store / "a1", store / "missing"], store / "d/", False, "ignore")
    assert fs.cat([store / "d/a1"], False, "raise", 8) == {store / "d/a1": b"123"}
    assert fs.cat_ranges([store / "a1"], [1], [2], None, 8, "raise") == [b"2"]
    assert fs.sizes([store / "a1"], batch_size=8) == [3]
    assert fs.expand_path(store / "a[12]") == [store / "a1"]
    assert fs.expand_path(store / "a[12]", assume_literal=True) == [store / "a[12]"]
    with pytest.raises(FileNotFoundError):
        fs.expand_path(store / "a[12]", recursive=True, assume_literal=True)


def test_an_access_point_is_a_bucket(stores):
    arn = "arn:aws:s3:us-east-1:123456789012:accesspoint/name"
    assert stores("s3").fs.split_path(f"s3://{arn}/d/key") == (arn, "d/key", None)


def test_tags(stores):
    store = stores("s3")
    store.put("f", b"")
    fs, path = store.fs, store / "f"
    fs.put_tags(path, {"a": "1", "b": "2"})
    fs.put_tags(path, {"b": "3"}, mode="m")
    assert fs.get_tags(path) == {"a": "1", "b": "3"}
    fs.put_tags(path, {"c": "4"})
    assert fs.get_tags(path) == {"c": "4"}
    with pytest.raises(ValueError, match="mode"):
        fs.put_tags(path, {}, mode="x")
    with pytest.raises(FileNotFoundError):
        fs.get_tags(store / "missing")


def test_call_s3_sends_the_filesystems_parameters_and_outdates_the_cache(stores):
    store = stores("s3")
    params = {"StorageClass": "STANDARD_IA"}
    fs = warmfs.filesystem("s3", s3_additional_kwargs=params, cache_timeout=600, **store.options)
    store.put("f", b"old")
    assert fs.cat_file(store / "f") == b"old"
    place = {"Bucket": store.bucket, "Key": "top/f"}
    fs.call_s3("put_object", {"ContentType": "a/b", "Unrelated": 1}, Body=b"new!", **place)
    assert fs.cat_file(store / "f") == b"new!"
    head = asyncio.run(fs._call_s3("head_object", **place))
    assert (head["StorageClass"], head["ContentType"]) == ("STANDARD_IA", "a/b")
    with pytest.raises(FileNotFoundError):
        fs.call_s3("get_object", Bucket=store.bucket, Key="missing")
    with pytest.raises(ValueError, match="Misspelt"):
        fs.call_s3("head_object", Misspelt=1, **place)
    with pytest.raises(ValueError, match="no operation"):
        fs.call_s3("close")


def test_administering_a_bucket_on_s3(stores):
    store = stores("s3")
    fs, client = store.fs, store.server.client
    store.fill({"d/a": b"", "d/b": b"", "c": b""})
    fs.chmod(store / "d", "public-read", recursive=True)
    grants = [client.get_object_acl(Bucket=store.bucket, Key=f"top/{n}") for n in store.names()]
    assert [len(each["Grants"]) for each in grants] == [1, 2, 2]
    with pytest.raises(ValueError, match="public-read"):
        fs.chmod(store / "c", "everyone")
    assert not fs.is_bucket_versioned(store.bucket)
    fs.make_bucket_versioned(store.bucket)
    assert fs.is_bucket_versioned(store.bucket)
    client.create_multipart_upload(Bucket=store.bucket, Key="unfinished")
    assert [upload["Key"] for upload in fs.list_multipart_uploads(store.bucket)] == ["unfinished"]
    fs.clear_multipart_uploads(store.bucket)
    assert store.unfinished() == []


def test_making_a_bucket_requester_pays_asks_the_store(stores):
    """The local server cannot change a bucket, so this shows only the request and its error."""
    store = stores("gs")
    with pytest.raises(FileNotFoundError):
        store.fs.make_bucket_requester_pays(store.bucket)
    request = store.server.requests[-1]
    assert (request.method, request.path) == ("PATCH", f"/storage/v1/b/{store.bucket}")
