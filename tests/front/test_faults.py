"""Reads on a bad network: retries, hedges, deadlines and checksums."""

import threading
import traceback

import pytest

import warmfs
from tests.support import KIB, MIB, content, eventually, in_threads
from warmfs._core.requests.limiter import INITIAL_LIMIT
from warmfs._core.runtime import runtime
from warmfs.errors import ChecksumError
from warmfs.testing import Fault

DATA = content(6 * MIB)


@pytest.fixture(autouse=True)
def stored(server):
    server.put("bucket", "a", DATA)


@pytest.fixture(params=["private", "shared"])
def tier(request, tmp_path):
    warmfs.configure(shared=request.param == "shared", shared_dir=tmp_path / "shared")


def stream(fs, size=MIB):
    with fs.open("bucket/a") as file:
        return b"".join(iter(lambda: file.read(size), b""))


@pytest.mark.parametrize(
    "effect",
    [
        {"status": 408},
        {"status": 429},
        {"status": 500},
        {"status": 503},
        {"reset": True},
        {"cut_after": 100 * KIB},
        {"cut_after": 0},
        {"ignore_range": True},
        {"wrong_range": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("skip", [0, 2])
def test_a_passing_fault_is_invisible(server, fs, tier, effect, skip):
    fault = server.inject(Fault(kind="download", skip=skip, times=2, **effect))
    assert stream(fs) == DATA
    assert fault.fired == 2


def test_a_cut_body_resumes_where_it_broke_off(server, fs):
    server.inject(Fault(kind="download", cut_after=300 * KIB))
    assert fs.cat_file("bucket/a") == DATA
    assert server.bytes_sent == len(DATA)
    assert warmfs.stats().retries >= 10


def test_a_403_fails_at_once(server, fs):
    server.inject(Fault(status=403))
    with pytest.raises(PermissionError):
        fs.cat_file("bucket/a")
    assert len(server.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("effect", [{"status": 503}, {"reset": True}, {"hang": 3600}], ids=str)
@pytest.mark.parametrize("skip", [0, 1])
def test_a_dead_store_raises_at_the_deadline(server, gcs_options, effect, skip):
    fs = warmfs.filesystem("gs", timeout=0.5, **gcs_options)
    server.inject(Fault(skip=skip, **effect))
    with pytest.raises(TimeoutError, match="gave up after 0.5 s"):
        stream(fs)
    server.clear_faults()
    assert stream(fs) == DATA


@pytest.mark.slow
@pytest.mark.parametrize(("skip", "after"), [(0, None), (2, None), (2, 300 * KIB)])
def test_a_stalled_request_is_hedged_on_a_fresh_connection(server, fs, tier, skip, after):
    never = threading.Event()
    server.inject(Fault(kind="download", skip=skip, times=1, hang=never, hang_after=after))
    assert stream(fs) == DATA
    stalled, *later = server.requests[skip:]
    end = stalled.range.partition("-")[2]
    (hedge,) = [request for request in later if request.range.endswith(f"-{end}")]
    others = server.requests[: server.requests.index(hedge)]
    assert (warmfs.stats().hedges, warmfs.stats().retries) == (1, 0)
    assert hedge.connection not in {request.connection for request in others}
    assert server.bytes_sent <= len(DATA) + MIB


@pytest.mark.slow
@pytest.mark.parametrize("after", [None, 1000])
def test_a_hedge_frees_a_thread_that_opens_a_file_itself(server, fs, tier, after):
    server.inject(Fault(kind="download", times=1, hang=threading.Event(), hang_after=after))
    assert in_threads(1, lambda _: fs.open("bucket/a").read(2000)) == [DATA[:2000]]
    assert (warmfs.stats().hedges, warmfs.stats().retries) == (1, 0)


def test_a_thread_that_opens_a_file_itself_has_one_deadline(server, gcs_options):
    fs = warmfs.filesystem("gs", timeout=0.5, **gcs_options)
    server.inject(Fault(kind="download", times=1, cut_after=1000))
    server.inject(Fault(status=503))

    def work(_):
        with pytest.raises(TimeoutError):
            fs.open("bucket/a")
        return True

    assert in_threads(1, work) == [True]


@pytest.mark.slow
def test_the_loser_of_a_hedge_never_writes_to_the_callers_buffer(server, gcs_options):
    fs = warmfs.filesystem("gs", cache=False, **gcs_options)
    late = threading.Event()
    server.inject(Fault(kind="download", times=1, hang=late, hang_after=200 * KIB))
    out = bytearray(MIB)
    fs.open("bucket/a").readinto(out)
    assert out == DATA[:MIB]
    out[:] = bytes(MIB)
    late.set()
    eventually(lambda: not fs._store.scheduler.watched)
    assert out == bytes(MIB)


@pytest.mark.slow
def test_under_429s_concurrency_backs_off_and_the_read_finishes(server, fs):
    server.inject(Fault(kind="download", probability=0.6, status=429))
    assert fs.cat_file("bucket/a") == DATA
    assert fs._store.scheduler.limiter.limit <= INITIAL_LIMIT * 0.6


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("how", ["cat_file", "read", "get", "uncached"])
def test_a_flipped_bit_in_a_whole_read_is_retried(
    server, fs, gcs_options, tier, tmp_path, how, skip
):
    fault = server.inject(Fault(kind="download", skip=skip, times=1, flip_bit=True))
    if how == "get":
        fs.get("bucket/a", tmp_path / "a")
        assert (tmp_path / "a").read_bytes() == DATA
    elif how == "read":
        assert fs.open("bucket/a").read() == DATA
    else:
        fs = warmfs.filesystem("gs", cache=how != "uncached", **gcs_options)
        assert fs.cat_file("bucket/a") == DATA
    assert fault.fired == warmfs.stats().checksum_failures == 1


@pytest.mark.parametrize("size", [5000, 100_000, MIB])
def test_a_stream_ends_in_an_error_and_the_damage_leaves_the_cache(server, fs, tier, size):
    server.inject(Fault(kind="download", skip=1, times=1, flip_bit=True))
    with pytest.raises(ChecksumError, match="bucket/a"):
        stream(fs, size)
    assert fs.cat_file("bucket/a", 1) == DATA[1:]


def test_lines_are_verified_too(server, fs):
    server.inject(Fault(kind="download", skip=1, times=1, flip_bit=True))
    with pytest.raises(ChecksumError):
        list(fs.open("bucket/a", "r", encoding="latin-1"))


def test_damage_from_a_partial_read_is_caught_by_the_next_whole_one(server, fs, tier):
    server.inject(Fault(kind="download", times=1, flip_bit=True))
    assert fs.cat_file("bucket/a", 0, MIB) != DATA[:MIB]
    assert fs.cat_file("bucket/a") == DATA


def test_lasting_damage_is_an_error(server, fs, tmp_path):
    server.inject(Fault(kind="download", flip_bit=True))
    with pytest.raises(ChecksumError):
        fs.cat_file("bucket/a")
    with pytest.raises(ChecksumError):
        fs.get("bucket/a", tmp_path / "a")
    assert list(tmp_path.iterdir()) == []


def test_a_reader_that_steps_back_is_still_verified(server, fs):
    server.put("bucket", "a", content(MIB))
    server.inject(Fault(kind="download", flip_bit=True, times=1))
    with fs.open("bucket/a") as file:
        file.read(100_000)
        file.seek(99_000)
        file.read(4000)
        with pytest.raises(warmfs.errors.ChecksumError):
            file.read()


def test_a_malformed_proxy_fails_at_once_and_keeps_its_password(server, monkeypatch):
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("http_proxy", "http://me:hunter2#x@127.0.0.1:9")
    with pytest.raises(OSError, match="proxy's URL is malformed") as caught:
        warmfs.filesystem("gs", token="anon", endpoint_url=server.url).cat_file("bucket/a")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def hold_a_failing_request(server, gcs_options, owners, waiters):
    """Two handles with those timeouts. The first has a request under way that keeps failing."""
    owner, waiter = (
        warmfs.filesystem("gs", timeout=timeout, **gcs_options).open("bucket/a")
        for timeout in (owners, waiters)
    )
    fault, outcome = server.inject(Fault(kind="download", status=500)), []

    def read():
        try:
            outcome.append(owner.pread(2 * MIB, 10))
        except TimeoutError as error:
            outcome.append(error)
            server.clear_faults()

    threading.Thread(target=read, daemon=True).start()
    eventually(lambda: fault.fired)
    return waiter, outcome


@pytest.mark.slow
def test_a_reader_outlasts_the_shorter_timeout_of_the_request_that_it_waits_for(
    server, gcs_options
):
    waiter, outcome = hold_a_failing_request(server, gcs_options, owners=1, waiters=60)
    assert waiter.pread(2 * MIB, 10) == DATA[2 * MIB :][:10]
    assert isinstance(outcome[0], TimeoutError)


@pytest.mark.slow
def test_a_reader_gives_up_before_the_longer_timeout_of_the_request_that_it_waits_for(
    server, gcs_options
):
    waiter, outcome = hold_a_failing_request(server, gcs_options, owners=60, waiters=0.5)
    with pytest.raises(TimeoutError, match="gave up after 0.5 s"):
        waiter.pread(2 * MIB, 10)
    server.clear_faults()
    eventually(lambda: outcome)
    assert outcome == [DATA[2 * MIB :][:10]]


@pytest.mark.parametrize("how", ["get", "copy", "outfile"])
@pytest.mark.parametrize("size", [100_000, 20 * MIB])
def test_a_copy_leaves_the_cache_alone(server, fs, tier, tmp_path, how, size):
    server.put("bucket", "b", data := content(size, 1))
    fs.cat_file("bucket/a")
    before, target = set(runtime.caches.blocks.table), tmp_path / "b"
    if how == "outfile":
        with open(target, "wb") as out:
            fs.get_file("bucket/b", outfile=out)
    else:
        getattr(fs, how)("bucket/b", f"file://{target}" if how == "copy" else target)
    assert (target.read_bytes(), server.bytes_sent) == (data, len(DATA) + size)
    assert set(runtime.caches.blocks.table) == before
    assert (fs.cat_file("bucket/a"), fs.cat_file("bucket/b")) == (DATA, data)
    assert server.bytes_sent == len(DATA) + 2 * size
