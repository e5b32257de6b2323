"""`warmfs sync`, against real stores. Its decisions alone are in test_sync_plan.py."""

# ruff: noqa: F811

import itertools
import os
import shutil
import time

import pytest

from tests.cli.test_files import url
from tests.stores import fresh_warmfs, object_store, store, stores  # noqa: F401
from tests.support import MIB, ROOT, content
from warmfs.testing import Fault

TREE = {"a": b"aaaa", "d/b": b"bb", "d/s/c": b"c" * 2048, "empty": b"", "odd #%41?[é]": b"odd"}


@pytest.fixture
def sync(cli):
    def run(source, target, *words):
        ends = url(source, ""), url(target, "")
        return cli("sync", *ends, *words, stores=[source, target])

    return run


@pytest.fixture
def forget(tmp_path):
    """As on another machine, which has no journal."""
    return lambda: shutil.rmtree(tmp_path / "cache", ignore_errors=True)


def copied(result, target):
    return [name.removeprefix(url(target, "")) for name in result.json["copied"]]


def next_tick():
    """Local timestamps move in steps, and sync has only just written the files."""
    time.sleep(0.02)


@pytest.mark.parametrize("journal", [True, False], ids=["journal", "fresh"])
@pytest.mark.parametrize(("first", "second"), [*itertools.product(["file", "gs", "s3"], repeat=2)])
def test_only_changes_are_sent(sync, stores, forget, first, second, journal):
    source, target = stores(first), stores(second)
    source.fill(TREE)

    def again(*words):
        if not journal:
            forget()
        return copied(sync(source, target, "--json", *words), target)

    assert again() == sorted(TREE)
    assert again() == []
    next_tick()
    source.fill({"a": b"AAAA", "new": b"n", "d/s/c": TREE["d/s/c"]})
    target.fill({"d/b": b"XX", "extra/file": b"x"})
    assert again() == ["a", "d/b", "new"]
    assert target.files() == source.files() | {"extra/file": b"x"}
    assert again("--delete") == []
    assert target.files() == source.files()
    assert not target.fs.exists(target / "extra")


@pytest.mark.parametrize("age", [-(10**8), 0, 10**8], ids=["older", "same", "newer"])
def test_times_do_not_count(sync, stores, store, age):
    source = stores("file")
    source.fill({"replaced": b"old", "touched": b"same"})
    before = os.stat(source / "replaced").st_mtime_ns
    sync(source, store)
    source.put("replaced", b"new")
    for name in source.names():
        os.utime(source / name, ns=(0, before + age * 10**9))
    assert copied(sync(source, store, "--json"), store) == ["replaced"]
    assert store.get("replaced") == b"new"


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_file_in_parts(sync, stores, forget, scheme):
    """Such an object has no MD5."""
    local, bucket, back, data = stores("file"), stores(scheme), stores("file"), content(17 * MIB)
    local.put("big", data)
    for source, target in ((local, bucket), (bucket, back)):
        assert sync(source, target, "--json").json["files"] == 1
        bucket.requests()
        assert sync(source, target, "--json").json["files"] == 0
        assert bucket.requests() == ["list"]
        forget()
        assert sync(source, target, "--json").json["files"] == 0
    local.put("big", data[:-1] + b"?")
    for source, target in ((local, bucket), (bucket, back)):
        assert sync(source, target, "--json").json["files"] == 1
    assert back.get("big") == data[:-1] + b"?"


@pytest.mark.slow
def test_an_unchanged_tree_costs_only_its_listings(sync, stores, monkeypatch):
    local, first, second = stores("file"), stores("gs"), stores("gs")
    files = {f"{n % 10}/{n}": b"%d" % n for n in range(10_000)}
    for each in (local, first, second):
        each.fill(files)

    def assert_only_listings(count):
        """Each has ten pages, and a request for each range that it lists in parallel."""
        requests = first.requests()
        assert set(requests) == {"list"}
        assert 10 * count <= len(requests) <= (10 + 8 + 10 // 4) * count

    for source, target, listings in ((first, second, 2), (local, first, 1)):
        assert sync(source, target, "--delete").lines == ["0 files copied (0 B), 10,000 unchanged"]
        assert_only_listings(listings)
    # The second time, not even a local file is read.
    monkeypatch.delattr("warmfs._core.tree.sync.compare.read_for_copy")
    assert sync(local, first, "--json").json["unchanged"] == 10_000
    assert_only_listings(1)


@pytest.mark.parametrize("other", ["file", "gs", "s3"])
def test_s3_listings_suffice_without_a_journal(sync, stores, forget, other):
    s3, other = stores("s3"), stores(other)
    s3.fill(TREE)
    other.fill(TREE)
    for ends in ((s3, other), (other, s3)):
        s3.requests()
        assert sync(*ends, "--json").json["unchanged"] == len(TREE)
        assert set(s3.requests()) == {"list"}


def test_a_plugin_without_checksums_or_times(cli, stores, tmp_path, forget):
    from warmfs import plugins

    local, back = stores("file"), stores("file")
    local.fill(TREE)
    start = ["--plugin", ROOT / "examples/warmfs-sqlite/warmfs_sqlite.py", "sync", "--json"]

    def both_ways():
        ends = (local.top, "sqlite://x"), ("sqlite://x", back.top)
        option = f"-odatabase={tmp_path / 'db'}"
        return [cli(*start, *each, "--delete", option).json["files"] for each in ends]

    try:
        assert both_ways() == [5, 5]
        assert both_ways() == [0, 0]
        forget()
        local.put("a", b"AAAA")
        os.unlink(local / "d/s/c")
        assert both_ways() == [1, 1]
        assert back.files() == local.files()
    finally:
        plugins.unregister("sqlite")


def test_a_dry_run_changes_nothing(sync, stores, tmp_path):
    local, gcs = stores("file"), stores("gs")
    local.fill({"a": b"1", "b\x1b[2J": b"2", "same": b"s"})
    before = gcs.fill({"a": b"0", "gone": b"g", "same": b"s"})
    assert sync(local, gcs, "--delete", "--dry-run").lines == [
        f"changed {url(gcs, 'a')}",
        f"new     {url(gcs, 'b')}\\x1b[2J",
        f"delete  {url(gcs, 'gone')}",
        "2 files to copy (2 B), 1 to delete, 1 unchanged",
    ]
    assert (gcs.files(), gcs.requests()) == (before, ["list"])
    assert not (tmp_path / "cache").exists()
    assert sync(local, gcs, "--size-only", "--json").json["files"] == 1
    assert gcs.get("a") == b"0"


def test_excluded_files_are_neither_copied_nor_deleted(sync, stores, store):
    source = stores("file")
    source.fill({"keep": b"k", "a.tmp": b"new", "d/logs/x": b"x"})
    kept = store.fill({"a.tmp": b"old", "only/b.tmp": b"b", "logs/y": b"y"})
    store.put("only/stale", b"s")
    assert sync(source, store, "--delete", "--exclude", "*.tmp", "--exclude", "logs/").lines
    assert store.files() == kept | {"keep": b"k"}


def test_a_missing_or_empty_source_deletes_nothing(cli, stores, store):
    target = stores("gs")
    target.fill(TREE)
    store.put("file", b"x")
    store.fs.makedirs(store / "empty", exist_ok=True)
    problems = {"missing": "No such file", "file": "Not a directory"}
    problems["empty"] = "is empty" if store.scheme == "file" else "No such file"
    for name, problem in problems.items():
        result = cli("sync", "--delete", url(store, name), url(target, ""), stores=[store, target])
        assert problem in result.failure()
    assert target.files() == TREE


def test_a_listing_that_fails_halfway_deletes_nothing(sync, stores):
    gcs, local = stores("gs"), stores("file")
    gcs.fill({f"{n:04}": b"" for n in range(1001)})
    local.put("1000", b"")
    gcs.server.inject(Fault(when=lambda request: "pageToken" in request.query, status=403))
    assert sync(gcs, local, "--delete").status == 1
    assert local.names() == ["1000"]


def test_an_unreadable_directory_deletes_nothing(sync, stores, monkeypatch):
    local, gcs, scandir = stores("file"), stores("gs"), os.scandir
    local.fill(TREE)
    gcs.fill({"d/s/c": b"c", "stale": b"s"})

    def refusing(path):
        if path == local / "d/s":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        result = sync(local, gcs, "--delete")
    assert (result.status, result.err.splitlines()) == (
        1,
        [
            f"warmfs: {local / 'd/s'} was not listed: Permission denied",
            "warmfs: --delete was not carried out: a listing is incomplete",
        ],
    )
    assert gcs.files() == TREE | {"d/s/c": b"c", "stale": b"s"}


def test_a_failed_file_holds_back_deletes_and_the_next_run_resumes(sync, stores):
    local, gcs = stores("file"), stores("gs")
    local.fill(TREE)
    gcs.put("stale", b"s")
    gcs.refuse(lambda method, name: name == "top/a")
    result = sync(local, gcs, "--delete")
    assert result.status == 1
    assert f"{local / 'a'} was not copied" in result.err
    assert set(gcs.names()) == TREE.keys() - {"a"} | {"stale"}
    gcs.server.clear_faults()
    assert copied(sync(local, gcs, "--delete", "--json"), gcs) == ["a"]
    assert gcs.files() == TREE


def test_it_gives_up_when_every_file_fails(sync, stores):
    local, gcs = stores("file"), stores("gs")
    local.fill({str(n): b"x" for n in range(200)})
    gcs.refuse(lambda method, name: method != "GET")
    result = sync(local, gcs)
    assert result.status == 1
    assert "gave up" in result.err
    assert gcs.requests().count("upload") < 100


def test_files_and_directories_change_places(sync, stores, store):
    source = stores("file")
    source.fill({"p": b"file", "q/r": b"inside"})
    before = store.fill({"p/old": b"o", "q": b"q"})
    if store.scheme == "file":
        assert sync(source, store).err.count("which --delete would replace") == 2
        assert store.files() == before
    assert sync(source, store, "--delete").lines
    assert store.files() == source.files()


def test_no_name_leaves_the_target(cli, stores):
    gcs, local = stores("gs"), stores("file")
    bad = ["../../out\x1b[2J", "/abs", "a//b", "./c", "p", "nul\0"]
    gcs.fill(dict.fromkeys([*bad, "p/q", "link/x", "alias"], b"new"))
    local.fill({"outside/kept": b"old", "in/stale": b"s"})
    os.symlink("../outside", local / "in/link")
    os.symlink("../outside/kept", local / "in/alias")
    result = cli("sync", url(gcs, ""), local / "in", stores=[gcs])
    assert (result.status, result.err.count("was not copied")) == (1, len(bad) + 2)
    assert "\x1b" not in result.err
    assert local.names() == ["in/alias", "in/p/q", "in/stale", "outside/kept"]
    assert cli("sync", "--delete", url(gcs, ""), local / "in", stores=[gcs]).status == 1
    assert local.files() == dict.fromkeys(["in/alias", "in/link/x", "in/p/q"], b"new") | {
        "in/stale": b"s",
        "outside/kept": b"old",
    }


def test_skipped_links_keep_their_copies(sync, stores):
    local, other, gcs = stores("file"), stores("file"), stores("gs")
    other.put("0.jpg", b"0")
    os.symlink(other.top, local / "train")
    os.symlink(local.top, other / "back")
    result = sync(local, gcs, "-L")
    assert result.err == f"warmfs: skipped {local / 'train/back'}: a link that forms a loop\n"
    result = sync(local, gcs, "--delete")
    assert (result.status, result.data) == (0, b"0 files copied (0 B), 1 skipped\n")
    assert "which -L follows" in result.err
    shutil.rmtree(other.top)
    assert "a broken link" in sync(local, gcs, "--delete", "-L").err
    assert gcs.names() == ["train/0.jpg"]


def test_sides_that_overlap_are_refused(cli, store):
    store.fill(TREE)
    for ends in (("d", "d"), ("d", "d/s"), ("d/s", "d")):
        words = (url(store, name) for name in ends)
        assert "overlap" in cli("sync", "--delete", *words, stores=[store]).failure()
    assert cli("sync", url(store, "d"), url(store, "d-2"), stores=[store]).lines
    assert store.files() == TREE | {"d-2/b": b"bb", "d-2/s/c": TREE["d/s/c"]}


def test_hidden_overlaps_are_refused(cli, sync, stores):
    source, target, gcs = stores("file"), stores("file"), stores("gs")
    target.put("only", b"copy")
    os.symlink(target / "only", source / "link")
    assert "leads into the target" in sync(source, target, "--delete").failure()
    gcs.fill(TREE)
    alias = ["-Otoken=anon", f"-Oendpoint_url={gcs.server.url.replace('127.0.0.1', 'localhost')}"]
    result = cli("sync", "--delete", url(gcs, "d"), url(gcs, ""), *alias, stores=[gcs])
    assert "the very file" in result.failure()
    assert gcs.files() == TREE


def test_a_journal_that_is_damaged_or_unwritable_only_costs_time(sync, stores, tmp_path, forget):
    source, target = stores("file"), stores("file")
    source.fill(TREE)
    sync(source, target)
    [journal] = (tmp_path / "cache/warmfs/sync").iterdir()
    journal.write_bytes(b"\xff\0junk\n" + b"".join(b"%d\n" % n for n in range(100)))
    assert sync(source, target, "--json").json["files"] == 0
    assert len(journal.read_text().split()) == len(TREE) - 1  # An empty file needs no entry.
    forget()
    (tmp_path / "cache").write_text("in the way")
    result = sync(source, target)
    assert (result.status, result.data) == (0, b"0 files copied (0 B), 5 unchanged\n")
    assert "will compare again" in result.err
