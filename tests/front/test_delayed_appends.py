"""`append_delay`: appends are joined and sent in the background."""

import contextlib
import threading

import pytest

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from tests.support import MIB, eventually, in_threads, run_script, start_script
from warmfs._core import appends
from warmfs.errors import WriteDeniedError
from warmfs.testing import Fault

APPEND = """
import json, multiprocessing, os, sys, threading, warmfs
url, options = sys.argv[1], json.loads(sys.argv[2])
def append(data):
    with warmfs.open(url, "ab", **options) as file:
        file.write(data)
"""


@pytest.fixture(autouse=True)
def never_by_the_clock():
    warmfs.configure(append_delay="1h")
    yield
    appends.delayed_appends._send_round()
    warmfs.configure(append_delay=None)


@pytest.fixture
def gcs(stores):
    store = stores("gs")
    store.put("d/f", b"old")
    return store


def append(store, data, name="d/f", **options):
    with store.fs.open(store / name, "ab", **options) as file:
        file.write(data)


def test_many_appends_cost_what_one_does(object_store):
    store = object_store
    store.put("d/f", b"old")
    store.requests()
    append(store, b"!", autocommit=True)
    one = store.requests()
    for _ in range(100):
        append(store, b"x")
    assert store.requests() == []
    assert store.fs.size(store / "d/f") == 104
    assert (store.requests(), store.files()) == ([*one, "stat"], {"d/f": b"old!" + b"x" * 100})


def test_they_are_sent_after_the_delay(gcs):
    warmfs.configure(append_delay="10ms")
    for expected in (b"old+", b"old++"):
        append(gcs, b"+")
        eventually(lambda: gcs.get("d/f") == expected)  # noqa: B023
        eventually(lambda: not appends.delayed_appends._has_timer)


def test_a_close_does_not_wait_for_a_stuck_request(gcs):
    warmfs.configure(append_delay="1ms")
    fault = gcs.server.inject(Fault(kind="compose", hang=(release := threading.Event()), times=1))
    append(gcs, b"1")
    eventually(lambda: fault.fired)
    append(gcs, b"2")
    assert gcs.fs.isdir(gcs / "d") and gcs.get("d/f") == b"old"
    release.set()
    assert gcs.fs.cat_file(gcs / "d/f") == b"old12"


SIZES = {
    "cat": lambda fs, path: len(fs.cat_file(path)),
    "range": lambda fs, path: len(fs.cat_file(path, 0, 100)),
    "ranges": lambda fs, path: len(fs.cat_ranges([path], [0], [100])[0]),
    "open": lambda fs, path: len(fs.open(path).read()),
    "info": lambda fs, path: fs.info(path)["size"],
    "ls": lambda fs, path: fs.ls(path.removesuffix("/f"), detail=True)[0]["size"],
    "du": lambda fs, path: fs.du(path.removesuffix("/d/f")),
}


@pytest.mark.parametrize("way", SIZES)
def test_the_process_sees_its_own_appends_through_warm_caches(gcs, way):
    other = warmfs.filesystem("gs", **gcs.other_options)
    assert SIZES[way](other, gcs / "d/f") == 3
    append(gcs, b"new")
    assert SIZES[way](other, gcs / "d/f") == 6


def test_a_new_file_implies_its_directory_before_it_is_sent(gcs):
    append(gcs, b"new", "e/f")
    assert gcs.fs.isdir(gcs / "e") and gcs.names() == ["d/f"]
    assert gcs.fs.cat_file(gcs / "e/f") == b"new"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda store: store.fs.pipe_file(store / "d/f", b"over"), {"d/f": b"over"}),
        (lambda store: store.fs.rm_file(store / "d/f"), {}),
        (lambda store: store.fs.rm(store / "d", recursive=True), {}),
        (lambda store: store.fs.mv(store / "d", store / "e", recursive=True), {"e/f": b"old+"}),
        (lambda store: append(store, b"!", content_type="a/b"), {"d/f": b"old+!"}),
        (lambda store: append(store, bytes(9 * MIB)), {"d/f": b"old+" + bytes(9 * MIB)}),
    ],
)
def test_other_changes_come_after_them(gcs, change, expected):
    append(gcs, b"+")
    change(gcs)
    assert (gcs.files() == expected, appends.delayed_appends.files) == (True, {})


def test_local_files_transactions_and_exceptions_are_as_ever(gcs, stores):
    append(local := stores("file"), b"new", "f")
    with gcs.fs.transaction:
        append(gcs, b"+")
    with contextlib.suppress(KeyError), gcs.fs.open(gcs / "d/f", "ab") as file:
        file.write(b"half")
        raise KeyError
    assert (local.get("f"), gcs.get("d/f"), gcs.fs.size(gcs / "d/f")) == (b"new", b"old+", 4)


def test_racing_threads_keep_their_order(gcs):
    warmfs.configure(append_delay="1ms")

    def work(index):
        for number in range(200):
            append(gcs, b" %d:%d" % (index, number))
            if number % 50 == index:
                assert b" %d:%d" % (index, number) in gcs.fs.cat_file(gcs / "d/f")

    in_threads(3, work)
    records = [record.split(b":") for record in gcs.fs.cat_file(gcs / "d/f").split()[1:]]
    for index in (b"0", b"1", b"2"):
        assert [int(number) for who, number in records if who == index] == list(range(200))


def test_the_backlog_is_bounded(gcs, monkeypatch):
    monkeypatch.setattr(appends, "MAX_BACKLOG_BYTES", MIB)
    for _ in range(2):
        append(gcs, bytes(MIB // 2))
    assert len(gcs.get("d/f")) == 3 + MIB


@pytest.mark.parametrize("next_call", [lambda s: append(s, b"?"), lambda s: s.fs.info(s / "d/f")])
def test_a_failure_is_raised_by_the_next_call_once(gcs, caplog, next_call):
    warmfs.configure(append_delay="1ms")
    gcs.refuse(lambda method, name: method in ("PUT", "POST"))
    append(gcs, b"lost")
    eventually(lambda: "4 bytes of delayed appends" in caplog.text)
    gcs.server.clear_faults()
    with pytest.raises(WriteDeniedError, match="4 bytes of delayed appends"):
        next_call(gcs)
    append(gcs, b"+")
    assert gcs.fs.cat_file(gcs / "d/f") == b"old+"


@pytest.mark.slow
def test_a_failure_at_exit_is_reported(gcs):
    gcs.refuse(lambda method, name: method in ("PUT", "POST"))
    process = start_script(f"{APPEND}append(b'lost')", *gcs.arguments("d/f"))
    assert "UserWarning: 4 bytes of delayed appends" in process.communicate(timeout=120)[1]


@pytest.mark.slow
def test_every_process_sends_its_own_appends_at_exit(object_store):
    script = f"""import atexit; atexit.register(lambda: append(b" handler")){APPEND}
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
append(b"parent")
worker = multiprocessing.get_context("fork").Process(target=append, args=(b"worker ",))
worker.start()
worker.join()
"""
    run_script(script, *object_store.arguments("f"))
    assert object_store.files() == {"f": b"worker parent handler"}


@pytest.mark.slow
def test_a_daemon_thread_that_never_stops_does_not_hold_up_the_exit(gcs):
    script = f"""{APPEND}
def work():
    while True:
        append(b".")
append(b"+")
threading.Thread(target=work, daemon=True).start()
"""
    process = start_script(script, *gcs.arguments("d/f"))
    process.communicate(timeout=120)
    assert (process.returncode, gcs.get("d/f").rstrip(b".")) == (0, b"old+")
