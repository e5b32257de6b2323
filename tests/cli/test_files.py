"""ls, stat, cat, cp and rm."""

# ruff: noqa: F811

import itertools
import json
import os

import pytest

from tests.stores import fresh_warmfs, object_store, store, stores  # noqa: F401
from tests.support import MIB, ROOT, content

TREE = {"d/a.txt": b"a", "d/b.csv": b"bb", "d/s/c.txt": b"c" * 2048, "e/a.txt": b"e", "top": b""}


def url(store, name):
    return store / name if store.scheme == "file" else f"{store.scheme}://{store / name}"


@pytest.fixture
def on(cli, store):
    """Runs a command on TREE. An argument that begins with "@" is a name in the store."""
    store.fill(TREE)
    return lambda *words: cli(
        *(url(store, word[1:]) if word[:1] == "@" else word for word in words), stores=[store]
    )


def test_ls(on, store):
    def urls(*names):
        return [url(store, name) for name in names]

    assert on("ls", "@d").lines == urls("d/a.txt", "d/b.csv", "d/s/")
    assert on("ls", "-r", "@d/").lines == urls("d/a.txt", "d/b.csv", "d/s/c.txt")
    assert on("ls", "@*/a.txt", "@top").lines == urls("d/a.txt", "e/a.txt", "top")
    long = on("ls", "-lr", "@d").lines
    assert long[2].startswith("2.0 KiB  20")
    assert long[3] == "3 files, 2.0 KiB"
    rows = on("ls", "--json", "@d").json
    assert [(row["type"], row["size"]) for row in rows] == [
        ("file", 1),
        ("file", 2),
        ("directory", None),
    ]


def test_a_missing_url_is_named_and_the_others_go_on(on, store):
    for command in ("ls", "cat", "rm"):
        result = on(command, "@missing", "@d/a.txt")
        assert result.failure() == f"{url(store, 'missing')}: No such file or directory"
        assert bool(result.data) == (command != "rm")
    assert "d/a.txt" not in store.names()
    for command in ("ls", "stat", "cat", "rm", "warm", "bench"):
        assert url(store, "no*") in on(command, "@no*").failure()


def test_stat(on, store):
    found = on("stat", "--json", "@d/b.csv").json
    assert (found["url"], found["size"]) == (url(store, "d/b.csv"), 2)
    assert found["version"]
    assert found["details"]
    assert ["size", "2048", "(2.0", "KiB)"] in map(str.split, on("stat", "@d/s/c.txt").lines)
    assert on("stat", "--json", "@d").json["type"] == "directory"


def test_control_characters_are_escaped(cli, stores):
    gcs, name = stores("gs"), "a\x1b[2J\x07\t\x9b\u202eé"
    gcs.put(name, b"x")
    shown = url(gcs, r"a\x1b[2J\x07\t\x9b\u202eé")
    assert cli("ls", url(gcs, ""), stores=[gcs]).lines == [shown]
    assert cli("stat", url(gcs, name), stores=[gcs]).lines[0].endswith(shown)
    assert cli("stat", url(gcs, name + "2"), stores=[gcs]).failure().startswith(shown)
    assert cli("ls", "--json", url(gcs, ""), stores=[gcs]).json[0]["url"] == url(gcs, name)


def test_local_names_with_newlines_and_bad_bytes(cli, stores):
    local = stores("file")
    local.fill({"a\nb": b"", os.fsdecode(b"\xff"): b""})
    assert cli("ls", local.top).lines == [local / r"a\nb", local / r"\xff"]


def test_cat(on, store):
    data = content(9 * MIB)
    store.put("big", data)
    assert on("cat", "@d/*", "@big", "@top").data == b"abb" + data
    slices = {
        "10:20": data[10:20],
        ":1KiB": data[:1024],
        "-8:": data[-8:],
        "-8:-2": data[-8:-2],
        "1:-1": data[1:-1],
        "-5M:8M": data[-5 * MIB : 8 * MIB],
        "8M:1G": data[8 * MIB :],
        "1G:": b"",
        "5:5": b"",
    }
    for text, expected in slices.items():
        assert on("cat", "--range", text, "@big") == (0, expected, ""), text
    assert "Is a directory" in on("cat", "@d").failure()
    assert "No such file" in on("cat", "--range", "5:5", "@missing").failure()


def test_a_short_range_costs_one_small_request(cli, stores):
    gcs = stores("gs")
    gcs.put("big", content(9 * MIB))
    assert len(cli("cat", "--range", "5M:5121K", url(gcs, "big"), stores=[gcs]).data) == 1024
    assert gcs.server.bytes_sent <= MIB // 4
    assert gcs.requests() == ["download"]


@pytest.mark.parametrize("text", ["5", "1:2:3", "a:b", "9:3", "1.5:"])
def test_a_bad_range(cli, text):
    assert "--range" in cli("cat", "--range", text, "anything").failure(2)


@pytest.mark.parametrize(("first", "second"), [*itertools.product(["file", "gs", "s3"], repeat=2)])
def test_cp_between_any_two_stores(cli, stores, first, second):
    source, target = stores(first), stores(second)
    files = source.fill(TREE | {"odd #%41?[é]": b"odd", "big": content(5 * MIB)})
    ends = url(source, ""), url(target, "copy")
    done = cli("cp", "-r", "--json", *ends, stores=[source, target]).json
    assert (done["files"], done["bytes"]) == (len(files), sum(map(len, files.values())))
    assert target.files() == {f"copy/{name}": data for name, data in files.items()}


@pytest.mark.parametrize(
    ("words", "added"),
    [
        ("@top @new", ["new"]),
        ("@top @e", ["e/top"]),
        ("@top @new/", ["new/top"]),
        ("-r @d/s @new", ["new/c.txt"]),
        ("-r @d/s @e", ["e/s/c.txt"]),
        ("-r @d/s/ @e", ["e/c.txt"]),
        ("-r @d/s @top @top @new", ["new/s/c.txt", "new/top"]),
        ("@d/* @new", ["new/a.txt", "new/b.csv"]),
        ("@d/*.csv @new", ["new/b.csv"]),
        ("-r @d/* @new", ["new/a.txt", "new/b.csv", "new/s/c.txt"]),
    ],
)
def test_where_cp_puts_things(on, store, words, added):
    assert on("cp", *words.split()).lines == []
    assert sorted(set(store.names()) - set(TREE)) == added


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("@d @new", "copy it with -r"),
        ("@top @missing @new", "No such file"),
        ("@d/a.txt @e/a.txt @new", "would both be"),
        ("@*/a.txt @new", "would both be"),
        ("@top @top", "onto itself"),
        ("-r @d @d/s", "into itself"),
        ("@d/s* @new", "only directories"),
    ],
)
def test_cp_refuses_before_it_copies(on, store, words, problem):
    assert problem in on("cp", *words.split()).failure()
    assert store.files() == TREE


def test_cp_without_clobbering(on, store):
    done = on("cp", "-rn", "--json", "@d/", "@e").json
    assert (done["files"], done["skipped"]) == (2, 1)
    assert (store.get("e/a.txt"), store.get("e/b.csv")) == (b"e", b"bb")


def test_cp_of_dot_copies_the_contents(cli, stores, monkeypatch):
    source, target = stores("file"), stores("file")
    source.fill(TREE)
    monkeypatch.chdir(source.top)
    assert cli("cp", "-r", ".", target.top).lines == []
    assert target.files() == TREE


def test_cp_keeps_a_download_inside_its_target(cli, stores):
    gcs, local = stores("gs"), stores("file")
    gcs.put("d/../../outside", b"x")
    assert "'..'" in cli("cp", "-r", url(gcs, "d"), local / "a/b", stores=[gcs]).failure()
    assert local.names() == []


def test_cp_between_two_endpoints(cli, stores, server):
    gcs = stores("gs")
    gcs.put("file", b"data")
    target = ["-Otoken=anon", f"-Oendpoint_url={server.url}"]
    assert cli("cp", url(gcs, "file"), "gs://bucket/", *target, stores=[gcs]).lines == []
    assert server.get("bucket", "file") == b"data"


def test_cp_to_and_from_a_plugin(cli, stores, tmp_path):
    from warmfs import plugins

    local = stores("file")
    local.fill(TREE)
    start = ["--plugin", ROOT / "examples/warmfs-sqlite/warmfs_sqlite.py"]
    option = f"-odatabase={tmp_path / 'db'}"
    try:
        assert cli(*start, "cp", "-r", local / "d", "sqlite://x", option).lines == []
        assert cli(*start, "cat", "sqlite://x/b.csv", option).data == b"bb"
        assert cli(*start, "rm", "-r", "sqlite://x/s", option).lines == []
        assert cli(*start, "ls", "sqlite://x", option).lines[1:] == ["sqlite://x/b.csv"]
    finally:
        plugins.unregister("sqlite")


def test_rm(on, store):
    assert "remove it with -r" in on("rm", "@d").failure()
    assert on("rm", "--dry-run", "@*/a.txt").lines == [url(store, f"{d}/a.txt") for d in "de"]
    assert on("rm", "-f", "@missing", "@no*").lines == []
    assert store.files() == TREE
    assert on("rm", "--json", "@top").json == [url(store, "top")]
    assert on("rm", "-r", "@d", "@d/s").lines == []
    assert store.names() == ["e/a.txt"]
    assert on("ls", "@").lines == [url(store, "e/")]


def test_rm_takes_a_name_that_exists_literally(on, store):
    store.put("d/*", b"star")
    assert on("rm", "@d/*").lines == []
    assert store.files() == TREE


def test_rm_names_what_it_could_not_remove(cli, stores):
    gcs = stores("gs")
    gcs.fill(TREE)
    gcs.refuse(lambda method, name: method == "DELETE" and name.endswith("c.txt"))
    problem = cli("rm", "-r", url(gcs, "d"), stores=[gcs]).failure()
    assert problem.startswith(url(gcs, "d/s/c.txt was not removed"))
    assert gcs.names() == ["d/s/c.txt", "e/a.txt", "top"]


def test_rm_spares_the_bucket(cli, object_store):
    object_store.fill(TREE)
    bucket = f"{object_store.scheme}://{object_store.bucket}"
    assert cli("rm", "-r", bucket, stores=[object_store]).lines == []
    assert cli("ls", bucket, stores=[object_store]).lines == []


def test_rm_does_not_follow_links_or_take_the_working_directory(cli, stores, monkeypatch):
    local = stores("file")
    local.fill(TREE)
    monkeypatch.chdir(local / "d/s")
    for word in ("", ".", "./", ".."):
        assert cli("rm", "-rf", word).status
    os.symlink(local / "e", "link")
    os.symlink("nowhere", "dangling")
    assert cli("rm", "-r", "link", "dangling").lines == []
    assert (os.listdir(), local.files()) == (["c.txt"], TREE)


def test_kept_versions(cli, stores):
    gcs = stores("gs")
    gcs.keep_versions()
    old = url(gcs, "file#") + gcs.put("file", b"old")
    gcs.put("file", b"new")

    def run(*words):
        return cli(*words, "-oversion_aware=true", stores=[gcs])

    assert run("cat", old).data == b"old"
    assert run("cp", old, url(gcs, "copy")).lines == run("rm", old).lines == []
    assert gcs.files() == {"copy": b"old", "file": b"new"}
    assert run("cat", old).status == 1


def test_h_is_for_sizes_beside_a_url_and_for_help_alone(on, cli):
    assert on("ls", "-lh", "@d").lines == on("ls", "-l", "@d").lines
    assert on("du", "-sh", "@d").lines == on("du", "@d").lines
    assert cli("ls", "-h").lines[0].startswith("Usage:")


def test_du(on, store):
    def rows(*words):
        found = on("du", "--json", *words).json
        return [(r["url"].removeprefix(url(store, "")), r["bytes"], r["files"]) for r in found]

    assert on("du", "@d").lines == [f"2.0 KiB  3 files  {url(store, 'd/')}"]
    assert rows("-d1", "@") == [("d/", 2051, 3), ("e/", 1, 1), ("", 2052, 5)]
    assert rows("@d/*") == [("d/a.txt", 1, 1), ("d/b.csv", 2, 1), ("d/s/", 2048, 1)]
    assert "No such file" in on("du", "@missing", "@d").failure()


def test_cp_says_what_it_skips(cli, stores):
    local, gcs = stores("file"), stores("gs")
    local.fill(TREE)
    os.symlink("../e", local / "d/link")
    os.symlink("nowhere", local / "d/broken")
    os.mkfifo(local / "d/pipe\x1b")
    result = cli("cp", "-r", "--json", local / "d", url(gcs, "one"), stores=[gcs])
    assert (result.status, json.loads(result.data)["skipped"]) == (0, 3)
    assert result.err.splitlines() == [
        f"warmfs: skipped {local / 'd/broken'}: a broken link",
        f"warmfs: skipped {local / 'd/link'}: a link to a directory, which -L follows",
        f"warmfs: skipped {local / 'd/pipe'}\\x1b: a named pipe",
    ]
    assert cli("cp", "-rL", local / "d", url(gcs, "two"), stores=[gcs]).err.count("skipped") == 2
    assert cli("cp", local / "d/*", url(gcs, "three"), stores=[gcs]).err.count("skipped") == 2
    assert [name for name in gcs.names() if "link" in name] == ["two/link/a.txt"]


def test_a_disk_that_ignores_case_fails_a_move_and_keeps_the_sources(cli, stores, monkeypatch):
    gcs, local, lstat = stores("gs"), stores("file"), os.lstat
    files = gcs.fill({"d/A": b"1", "d/a": b"2"})
    monkeypatch.setattr(os, "lstat", lambda path: lstat(path.replace("/A", "/a")))
    problem = cli("mv", url(gcs, "d"), local / "d", stores=[gcs]).failure()
    monkeypatch.undo()
    assert "one name on this disk" in problem
    assert gcs.files() == files


def test_cp_with_standard_input_and_output(on, store, tmp_path, monkeypatch):
    data = content(9 * MIB)
    (tmp_path / "input").write_bytes(data)
    monkeypatch.chdir(tmp_path)
    with open("input") as file:
        monkeypatch.setattr("sys.stdin", file)
        assert on("cp", "-n", "--json", "-", "@top").json["skipped"] == 1
        for directory in ("@d", "@new/"):
            assert "Is a directory" in on("cp", "-", directory).failure()
        assert on("cp", "--json", "-", "@new/big").json["bytes"] == len(data)
    assert store.files() == TREE | {"new/big": data}
    assert on("cp", "@d/b.csv", "@new/big", "-") == (0, b"bb" + data, "")
    assert not os.path.exists("-")
    for words in ("cp - -", "cp - @top @new", "cp --json @top -", "cp -r @d -", "mv @top -"):
        assert "standard" in on(*words.split()).failure(2)


@pytest.mark.parametrize(("first", "second"), [*itertools.product(["file", "gs", "s3"], repeat=2)])
def test_mv_between_any_two_stores(cli, stores, first, second):
    source, target = stores(first), stores(second)
    source.fill(TREE)
    words = url(source, "d"), url(source, "top"), url(target, "new")
    assert cli("mv", "--json", *words, stores=[source, target]).json["files"] == 4
    assert target.files() == {f"new/{name}": TREE[name] for name in TREE if name != "e/a.txt"}
    assert source.fs.ls(source.top, detail=False) == [source / "e"]


@pytest.mark.parametrize(
    ("words", "left"),
    [
        ("@top @new", "d/a.txt d/b.csv d/s/c.txt e/a.txt new"),
        ("@d @new", "e/a.txt new/a.txt new/b.csv new/s/c.txt top"),
        ("@d/s @e", "d/a.txt d/b.csv e/a.txt e/s/c.txt top"),
        ("@d/ @e", "e/a.txt e/b.csv e/s/c.txt top"),
        ("@d/* @new", "d/s/c.txt e/a.txt new/a.txt new/b.csv top"),
        ("-r @d/* @new", "e/a.txt new/a.txt new/b.csv new/s/c.txt top"),
    ],
)
def test_where_mv_puts_things(on, store, words, left):
    assert on("mv", *words.split()).lines == []
    assert store.names() == left.split()


def test_mv_refuses_before_it_moves(on, store):
    problems = {
        "@top @missing @new": "No such file",
        "@*/a.txt @new": "would both be",
        "@top @top": "onto itself",
        "@d @d/s": "into itself",
    }
    for words, problem in problems.items():
        assert problem in on("mv", *words.split()).failure()
    assert store.files() == TREE


def test_mv_renames_a_local_directory_and_a_link(cli, stores):
    local = stores("file")
    local.fill(TREE)
    os.symlink(local / "e", local / "link")
    inode = os.stat(local / "d").st_ino
    assert cli("mv", local / "d", local / "link", local / "new").lines == []
    assert os.stat(local / "new/d").st_ino == inode
    assert (os.readlink(local / "new/link"), local.get("e/a.txt")) == (local / "e", b"e")


def test_mv_keeps_the_sources_after_a_failure_and_spares_a_bucket(cli, stores):
    source, target = stores("gs"), stores("s3")
    source.fill(TREE)
    words = "mv", f"gs://{source.bucket}/", url(target, "")
    assert "with -r" in cli(*words, stores=[source, target]).failure()
    target.refuse(lambda method, name: method == "PUT" and name.endswith("c.txt"))
    assert cli(*words, "-r", stores=[source, target]).status == 1
    assert source.files() == TREE
    target.server.faults.clear()
    assert cli(*words, "-r", stores=[source, target]).lines == []
    assert cli("ls", f"gs://{source.bucket}", stores=[source]).lines == []
