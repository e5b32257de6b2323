import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.backends.gcs_support import MIB, connect, kinds, noise, tidy_server, write
from warmfs.errors import ChecksumError, FileChangedError
from warmfs.filesystems.gcs import _changes
from warmfs.plugins import WriteRequest
from warmfs.testing import Fault, GCSServer

WRITING_MODULES = tuple(f"gcs/_{name}.py" for name in ("append", "changes", "resumable", "upload"))
LARGE = noise(16 * MIB + 12_345)
SIZES = pytest.mark.parametrize("data", [b"new", LARGE], ids=["small", "large"])
FAILURES = pytest.mark.parametrize(
    "failure",
    [{"status": 503}, {"reset": True}, {"lose_reply": True}, {"lose_reply": True, "status": 500}],
    ids=str,
)


@pytest.fixture
def server():
    yield from tidy_server()


@pytest.fixture
def backend(server):
    return connect(server)


def meanwhile(server, action, kind):
    """After the next `kind` of request has lost its reply, and before any other, do `action`."""
    lost = server.inject(Fault(kind=kind, lose_reply=True, times=1))
    return server.inject(Fault(when=lambda _: lost.fired, before=lambda _: action(), times=1))


@pytest.mark.parametrize("data", [b"", b"new", LARGE[: 8 * MIB]], ids=len)
def test_a_small_write_is_one_request(server, backend, data):
    write(backend, "b/k", data)
    assert (server.get("b", "k"), kinds(server)) == (data, ["upload"])


def test_a_large_write_goes_in_parts(server, backend):
    write(backend, "b/a b/../é?#", LARGE)
    assert server.get("b", "a b/../é?#") == LARGE
    assert kinds(server) == ["multipart_start", *["multipart_part"] * 3, "multipart_complete"]


@pytest.mark.parametrize("status", [400, 403, 404, 501])
@pytest.mark.parametrize("size", [16 * MIB, len(LARGE)])
def test_a_refused_multipart_upload_becomes_a_stream(server, backend, status, size):
    server.inject(Fault(kind="multipart_start", status=status))
    write(backend, "b/k", LARGE[:size])
    assert server.get("b", "k") == LARGE[:size]
    assert set(kinds(server)) == {"multipart_start", "upload_start", "upload_chunk"}


@SIZES
def test_a_stream_survives_short_and_failed_chunks(server, backend, data):
    server.inject(Fault(kind="upload_chunk", short_308=0, times=1))
    server.inject(Fault(kind="upload_chunk", lose_reply=True, every=3))
    server.inject(Fault(kind="upload_status", status=503, every=2))
    server.inject(Fault(kind="upload_chunk", short_308=3 * MIB))
    write(backend, "b/n", data, "create")
    assert server.get("b", "n") == data
    assert sum(request.bytes_received for request in server.requests) < 3 * len(data) + 999


@SIZES
@pytest.mark.parametrize("mode", ["overwrite", "create", "append"])
@pytest.mark.parametrize("metadata", [{"a": "1"}, {"Mixed Case": "é\n"}], ids=["plain", "odd"])
def test_attributes_arrive_by_every_route(server, backend, data, mode, metadata):
    options = {"metadata": metadata, "fixed_key_metadata": {"cache_control": "no-store"}}
    write(backend, "b/n.csv", data, mode, **options, acl="private", kms_key_name="key")
    details = backend.stat("b/n.csv").details
    assert (details["metadata"], details["cacheControl"]) == (metadata, "no-store")
    assert details["contentType"] == "text/csv"
    for request in server.requests:
        if request.kind in ("upload", "upload_start", "multipart_start", "compose"):
            sent = {*request.query.values(), *request.headers.values()}
            assert "key" in sent
            assert "private" in sent or ".warmfs" in request.name


@pytest.mark.parametrize(
    "options", [{"encryption_key": b"k"}, {"acl": "friends"}, {"content_type": "a\r\nb: c"}]
)
def test_bad_write_options_are_refused_at_open(backend, options):
    with pytest.raises(ValueError, match="encryption_key|acl|contentType"):
        backend.open_writer(WriteRequest("b/k", options=options))


@pytest.mark.parametrize("path", ["b", "b/..", "b/a\nb", "b/" + "é" * 513])
def test_impossible_names_are_refused_at_open(backend, path):
    with pytest.raises(OSError, match="name"):
        backend.open_writer(WriteRequest(path))


@SIZES
@pytest.mark.parametrize("mode", ["overwrite", "create", "append"])
def test_abort_leaves_nothing(server, backend, data, mode):
    writer = backend.open_writer(WriteRequest("b/n", mode))
    writer.write(memoryview(data))
    assert server.names("b") == ["k"]
    writer.abort()
    assert server.names("b") == ["k"]


@SIZES
@pytest.mark.parametrize("mode", ["create", "overwrite", "append"])
def test_conditions_are_checked_at_commit(server, backend, data, mode):
    name, version = ("n", None) if mode == "create" else ("k", backend.stat("b/k").version)
    writer = backend.open_writer(WriteRequest(f"b/{name}", mode, version))
    writer.write(memoryview(data))
    server.put("b", name, b"theirs")
    with pytest.raises(FileExistsError if mode == "create" else FileChangedError):
        writer.commit()
    writer.abort()
    assert server.get("b", name) == b"theirs"


@SIZES
@FAILURES
@pytest.mark.parametrize("how", ["overwrite", "create", "if_version", "append"])
def test_a_write_happens_once_when_its_last_request_fails(server, backend, data, failure, how):
    def publishes(request):
        ends_stream = not request.headers.get("content-range", "*").endswith("*")
        return ends_stream or request.kind in ("upload", "multipart_complete", "compose")

    version = backend.stat("b/k").version if how == "if_version" else None
    kinds_struck = ("upload", "upload_chunk", "multipart_complete", "compose")
    faults = [
        server.inject(Fault(kind=k, when=publishes, times=1, **failure)) for k in kinds_struck
    ]
    name = "n" if how == "create" else "k"
    write(backend, f"b/{name}", data, "overwrite" if version else how, version)
    assert server.get("b", name) == (b"old" if how == "append" else b"") + data
    assert any(fault.fired for fault in faults)
    published = [r for r in server.requests if publishes(r) and r.name == name]
    # The store answers a repeated completion as it did the first.
    assert len({r.query.get("uploadId", r) for r in published if r.status in (200, 500)}) == 1


def test_equal_bytes_do_not_make_anothers_create_ours(server, backend):
    server.inject(
        Fault(kind="upload_chunk", status=503, times=1, before=lambda _: server.put("b", "n", b""))
    )
    with pytest.raises(FileExistsError):
        write(backend, "b/n", b"", "create")


@pytest.mark.parametrize(
    ("kind", "data", "mode"),
    [("upload_chunk", b"new", "create"), ("multipart_complete", LARGE, "overwrite")],
    ids=["session", "multipart"],
)
def test_a_retry_leaves_a_newer_write_alone(server, backend, kind, data, mode):
    later = meanwhile(server, lambda: server.put("b", "n", b"newer"), kind)
    write(backend, "b/n", data, mode)
    assert (later.fired, server.get("b", "n")) == (1, b"newer")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["upload", "delete", "rewrite"])
def test_a_single_request_yields_to_what_is_surely_newer(server, backend, kind, monkeypatch):
    monkeypatch.setattr(_changes, "_CLOCK_SLACK_SECONDS", 1.1)
    server.inject(Fault(kind=kind, lose_reply=True, times=1, hang=1.2))
    server.put("b", "source", b"copied")
    source = backend.stat("b/source")
    server.inject(Fault(kind="stat", before=lambda _: server.put("b", "k", b"newer"), times=1))
    if kind == "upload":
        write(backend, "b/k", b"new")
    elif kind == "delete":
        backend.delete("b/k")
    else:
        backend.copy(source, WriteRequest("b/k"))
    assert server.get("b", "k") == b"newer"


@pytest.mark.parametrize("status", [429, 409])
def test_a_refused_write_does_not_yield(server, backend, status, monkeypatch):
    """It never landed, so yielding would lose it under an append to the old bytes."""
    monkeypatch.setattr(_changes, "observe", lambda *_: pytest.fail("looked without a doubt"))
    server.inject(
        Fault(kind="upload", status=status, times=2, before=lambda _: server.put("b", "k", b"old+"))
    )
    write(backend, "b/k", b"new")
    assert (server.get("b", "k"), kinds(server)) == (b"new", ["upload"] * 3)


def test_a_retry_still_replaces_what_was_there_before(server, backend):
    server.inject(Fault(kind="upload", status=503, times=2))
    write(backend, "b/k", b"old", metadata={"touched": "yes"})
    assert server.stat("b", "k")["metadata"] == {"touched": "yes"}


@SIZES
def test_damage_on_the_way_is_resent(server, backend, data):
    fault = server.inject(Fault(kind=("upload", "multipart_part"), flip_bit=True, times=1))
    write(backend, "b/k", data)
    assert (fault.fired, server.get("b", "k")) == (1, data)


@SIZES
@pytest.mark.parametrize("mode", ["overwrite", "create", "append"])
def test_lasting_damage_publishes_nothing(server, backend, data, mode):
    server.inject(Fault(flip_bit=True))
    with pytest.raises(ChecksumError):
        write(backend, "b/n", data, mode)
    assert server.names("b") == ["k"]


def test_a_dead_store_times_out(server):
    server.inject(Fault(kind="multipart_part", status=503))
    with pytest.raises(TimeoutError, match="503"):
        write(connect(server, deadline=0.3), "b/k", LARGE)
    assert server.get("b", "k") == b"old"


@SIZES
@pytest.mark.parametrize("mode", ["overwrite", "create"])
def test_a_new_file_needs_only_create(server, data, mode):
    server.grant("writer", "b", "create")
    backend = connect(server, token="writer")
    server.inject(Fault(kind="upload", status=503, times=1))
    server.inject(Fault(kind=("multipart_complete", "upload_chunk"), lose_reply=True, times=1))
    write(backend, "b/n", data, mode)
    with pytest.raises(PermissionError):
        write(backend, "b/k", data)
    assert (server.get("b", "n"), server.get("b", "k")) == (data, b"old")


def test_append_keeps_attributes_and_needs_no_list(server):
    server.put("b", "k", b"old", metadata={"a": "1"}, content_type="x/y", storage_class="NEARLINE")
    server.grant("writer", "b", "get", "create", "delete")
    backend = connect(server, token="writer")
    for piece in (b"1", b"", LARGE):
        write(backend, "b/k", piece, "append")
    details = backend.stat("b/k").details
    assert server.get("b", "k") == b"old1" + LARGE
    assert (details["metadata"], details["contentType"]) == ({"a": "1"}, "x/y")


def test_racing_appenders_lose_and_repeat_nothing(server):
    backend = connect(server, deadline=600)
    server.inject(Fault(kind="compose", lose_reply=True, probability=0.3))
    server.inject(Fault(kind="compose", status=503, probability=0.3, seed=1))

    def append(letter):
        for _ in range(8):
            write(backend, "b/log", letter, "append")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, [b"a", b"a", b"a", b"b"]))
    assert sorted(server.get("b", "log")) == sorted(b"aaab" * 8)


@pytest.mark.parametrize("applied", [True, False])
def test_an_unanswered_append_is_told_from_an_equal_one(server, backend, applied):
    server.inject(Fault(kind="compose", times=1, status=503, lose_reply=applied))
    server.inject(
        Fault(kind="stat", skip=2, times=1, before=lambda _: write(backend, "b/k", b"x", "append"))
    )
    write(backend, "b/k", b"x", "append")
    assert server.get("b", "k") == b"oldxx"


def test_an_unanswered_append_is_found_after_another_tools(server, backend):
    meanwhile(server, lambda: server.put("b", "k", server.get("b", "k") + b"y"), "compose")
    write(backend, "b/k", b"x", "append")
    assert server.get("b", "k") == b"oldxy"


@FAILURES
@pytest.mark.parametrize("mode", ["overwrite", "create"])
@pytest.mark.parametrize("step", [0, 1, 2])
def test_copy_in_steps_survives_a_failure_at_each(server, backend, failure, mode, step):
    server.put("b", "k", b"old", metadata={"a": "1"})
    done = "lose_reply" in failure and step == 2
    server.inject(Fault(kind="rewrite", skip=step, times=1, rewrite_step=1, **failure))
    server.inject(Fault(kind="rewrite", rewrite_step=1))
    backend.copy(backend.stat("b/k"), WriteRequest("b/n", mode))
    assert (server.get("b", "n"), server.stat("b", "n")["metadata"]) == (b"old", {"a": "1"})
    assert kinds(server).count("rewrite") == (3 if done else 4)


def test_copy_conditions_and_attributes(server, backend):
    server.put("b", "k", b"old", metadata={"a": "1"})
    source = backend.stat("b/k")
    backend.copy(source, WriteRequest("b/n", options={"content_type": "x/y"}))
    copied = server.stat("b", "n")
    assert (copied["contentType"], copied["metadata"]) == ("x/y", {"a": "1"})
    with pytest.raises(FileExistsError):
        backend.copy(source, WriteRequest("b/n", "create"))
    with pytest.raises(FileNotFoundError):
        backend.copy(source, WriteRequest("no-bucket/n"))
    server.put("b", "k", b"new")
    with pytest.raises(FileChangedError):
        backend.copy(source, WriteRequest("b/n"))


@FAILURES
def test_delete_survives_a_failure(server, backend, failure):
    server.inject(Fault(kind="delete", times=1, **failure))
    backend.delete("b/k")
    with pytest.raises(FileNotFoundError):
        backend.delete("b/k")


@pytest.mark.parametrize("batches", [True, False])
def test_delete_many_reports_what_remains(server, batches):
    paths = [f"b/{index}" for index in range(99)]
    for path in paths:
        server.put(*path.split("/"), b"")
    server.inject(Fault(kind="batch", status=501, times=int(not batches)))
    server.inject(Fault(kind="delete", name="7", status=403))
    server.inject(Fault(kind="delete", name="8", status=503, times=1))
    failures = connect(server).delete_many([*paths, "b/missing"])
    assert {path: type(error) for path, error in failures.items()} == {"b/7": PermissionError}
    assert server.names("b") == ["7", "k"]
    assert kinds(server).count("batch") == (2 if batches else 1)


def test_delete_many_gives_up_on_a_dead_store(server):
    server.inject(Fault(kind="delete", status=503))
    assert type(connect(server, deadline=0.2).delete_many(["b/k"])["b/k"]) is TimeoutError


def test_metadata(server, backend):
    backend.set_metadata("b/k", {"a": "1", "b": "2"}, {})
    backend.set_metadata("b/k", {"a": None}, {"content_type": "x/y"})
    details = backend.stat("b/k").details
    assert (details["metadata"], details["contentType"]) == ({"b": "2"}, "x/y")
    with pytest.raises(FileNotFoundError):
        backend.set_metadata("b/missing", {"a": "1"}, {})


@pytest.mark.parametrize("mode", ["overwrite", "create", "append"])
def test_an_interrupt_at_any_line_leaves_a_whole_file_and_no_litter(mode):
    def interrupt_at(count):
        lines = itertools.count()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(WRITING_MODULES):
                return None
            if event == "line" and next(lines) == count:
                raise KeyboardInterrupt
            return trace

        return trace

    with GCSServer() as server:
        server.create_bucket("b")
        backend, old = connect(server), b"" if mode == "create" else b"old"
        whole = b"oldnew" if mode == "append" else b"new"
        for count in itertools.count():
            name, previous = str(count), sys.gettrace()
            if old:
                server.put("b", name, old)
            try:
                sys.settrace(interrupt_at(count))
                write(backend, f"b/{name}", b"new", mode)
                break
            except KeyboardInterrupt:
                assert name not in server.names("b") or server.get("b", name) in (old, whole)
            finally:
                sys.settrace(previous)
        assert count > 20 and server.get("b", name) == whole
        assert not [name for name in server.names("b") if ".warmfs" in name]
        # A session cannot be cancelled before its address is read, but then it holds no bytes.
        fed = {("b", request.name) for request in server.requests if request.kind == "upload_chunk"}
        assert fed.isdisjoint(server.open_uploads)
