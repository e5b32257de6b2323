"""Promises 4 and 8, in processes of their own: memory, fork, interrupts and exit."""

import signal
import sys
import textwrap
import threading

import pytest

from tests.support import KIB, MIB, content, eventually, finish, run_script, start_script
from warmfs._util.checksums import crc32c
from warmfs.testing import Fault, GCSServer, Link

PRELUDE = """
import os, sys, threading, warmfs
from warmfs._util.checksums import crc32c
fs = warmfs.filesystem("gs", token="anon", endpoint_url=sys.argv[1])
"""


def script(body):
    return PRELUDE + textwrap.dedent(body)


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("shared", [0, 1])
def test_parent_and_children_finish_one_handle_after_a_fork(tmp_path, tls, shared):
    source = script("""
        from warmfs._core.runtime import runtime
        file = fs.open("bucket/a")
        start = file.read(1 << 20)
        assert runtime.caches.blocks.table.loading.weight, "no read-ahead is in flight"
        children = []
        for _ in range(3):
            if not (pid := os.fork()):
                children = []
                assert warmfs.stats().bytes_served == 0
                break
            children.append(pid)
        os.write(1, b"%d\\n" % crc32c(start + file.read()))
        assert not any(os.waitpid(pid, 0)[1] for pid in children)
    """)
    with GCSServer(Link(0.03, 5e6, 100e6), tls=tls) as server:
        server.put("bucket", "a", data := content(24 * MIB))
        out = run_script(
            source,
            server.url,
            WARMFS_SHARED=shared,
            WARMFS_SHARED_DIR=tmp_path,
            PYTHONWARNINGS="ignore::DeprecationWarning",
            **({"REQUESTS_CA_BUNDLE": server.ca_file} if tls else {}),
        )
    assert out.split() == [str(crc32c(data))] * 4


@pytest.mark.slow
def test_forks_while_other_threads_are_inside_the_caches(server):
    server.put("bucket", "a", data := content(2 * MIB))
    source = script("""
        import faulthandler, random
        sys.setswitchinterval(1e-5)
        def churn(seed):
            rng = random.Random(seed)
            while True:
                fs.cat_file("bucket/a", start := rng.randrange(2 << 20), start + 30_000)
        for seed in range(4):
            threading.Thread(target=churn, args=(seed,), daemon=True).start()
        for _ in range(25):
            if not (pid := os.fork()):
                os._exit(crc32c(fs.cat_file("bucket/a", 1, 300_000)) != int(sys.argv[2]))
            assert os.waitpid(pid, 0)[1] == 0
        print("done")
    """)
    environment = {"WARMFS_BLOCK_SIZE": "8KiB", "WARMFS_MAX_BYTES": "512KiB"}
    environment["PYTHONWARNINGS"] = "ignore::DeprecationWarning"
    assert run_script(source, server.url, crc32c(data[1:300_000]), **environment) == "done\n"


@pytest.mark.slow
def test_an_import_that_would_start_between_the_fork_hooks_waits_for_the_fork(tmp_path):
    (tmp_path / "slow.py").write_text("import time; time.sleep(1)")
    source = """
        import os, signal, sys, threading, time
        sys.path.append(sys.argv[1])
        forking = threading.Event()
        os.register_at_fork(before=lambda: (forking.set(), time.sleep(0.1)))  # Runs after ours.
        from warmfs._util.fork import late_import
        def first_request():
            forking.wait()
            with late_import():
                import slow
        threading.Thread(target=first_request).start()
        if not (pid := os.fork()):
            signal.alarm(30)
            import slow
            (thread := threading.Thread(target=__import__, args=("colorsys",))).start()
            thread.join()
            os._exit(0)
        print(os.waitpid(pid, 0)[1])
    """
    assert run_script(source, tmp_path, PYTHONWARNINGS="ignore::DeprecationWarning") == "0\n"


def test_a_script_that_leaves_a_reader_open_exits_silently(server):
    server.put("bucket", "a", content(24 * MIB))  # Of a larger file, the fallback would warn.
    beyond = lambda request: int(request.range[6:].split("-")[0]) >= 4 * MIB  # noqa: E731
    fault = server.inject(Fault(kind="download", when=beyond, hang=threading.Event()))
    process = start_script(
        script("""
            file = fs.open("bucket/a")
            file.read(1 << 20)
            input()
        """),
        server.url,
    )
    eventually(lambda: fault.fired)
    process.stdin.write("\n")
    assert finish(process) == ""  # Its requests still hang, and would for ever.


def test_reading_works_in_an_exit_handler(server):
    server.put("bucket", "a", data := content(5 * MIB))
    source = script("""
        import atexit
        atexit.register(lambda: print(crc32c(fs.cat_file("bucket/a"))))
    """)
    assert int(run_script(source, server.url)) == crc32c(data)


def test_ctrl_c_interrupts_a_waiting_read_and_the_handle_goes_on(server):
    server.put("bucket", "a", data := content(8 * MIB))
    gate = threading.Event()
    fault = server.inject(Fault(kind="download", skip=1, hang=gate))
    process = start_script(
        script("""
            import signal
            signal.signal(signal.SIGINT, signal.default_int_handler)
            file = fs.open("bucket/a")
            try:
                file.read()
            except KeyboardInterrupt:
                print("interrupted", flush=True)
            print(crc32c(file.read()))
        """),
        server.url,
    )
    eventually(lambda: fault.fired)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "interrupted\n"
    gate.set()
    assert int(process.stdout.readline()) == crc32c(data)
    finish(process)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("threads", [1, 16, 300])
def test_hundreds_of_streams_stay_within_the_budget(server, threads):
    data = content(2 * MIB + 5 * KIB)
    for index in range(300):
        server.put("bucket", str(index), data)
    source = script("""
        def status(field):
            with open("/proc/self/status") as lines:
                return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(field))
        fs.cat_file("bucket/0", 0, 1)
        before, count = status("VmRSS"), int(sys.argv[2])
        files = [fs.open(f"bucket/{index}") for index in range(300)]
        crcs = [0] * 300
        def stream(first):
            for _ in range(34):
                for index in range(first, 300, count):
                    crcs[index] = crc32c(files[index].read(65536), crcs[index])
        threads = [threading.Thread(target=stream, args=(i,)) for i in range(count)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(status("VmHWM") - before, *set(crcs))
    """)
    growth, crc = map(
        int, run_script(source, server.url, threads, WARMFS_MAX_BYTES="128MiB").split()
    )
    assert crc == crc32c(data)
    assert growth <= 128 + 64
    assert server.bytes_sent <= 1.25 * 300 * len(data)


def test_a_finaliser_that_reads_at_shutdown_gets_cached_bytes_or_an_error(server):
    server.put("bucket", "a", content(40 * MIB))
    server.inject(Fault(kind="download", when=lambda r: "bytes=0-" not in r.range, hang=60))
    source = script("""
        import os
        from warmfs.cache._source import Priority
        class Last:
            def __del__(self, write=os.write, OSError=OSError):
                write(1, b"%d" % len(self.file.read(100)))
                for read in (self.file.read, lambda: self.fs.cat_file("bucket/b")):
                    try:
                        read()
                    except OSError as error:
                        write(1, b", " + error.strerror.encode())
        last = Last()
        last.fs, last.file = fs, fs.open("bucket/a")
        last.file.pread(0, 1)
        file = last.file  # Leave requests in flight, whose threads will never finish them.
        file._blocks.prefetch(file._version, [(0, file.size)], Priority.READ_AHEAD, file._stream)
    """)
    refusal = ", the interpreter is shutting down; use atexit instead"
    assert run_script(source, server.url) == "100" + 2 * refusal


def test_a_fork_starts_no_collection_while_it_reads_the_stacks_of_threads():
    """In Python 3.11, one that releases the GIL there deadlocks with a thread that is starting."""
    script = """
        import gc, os, threading, warmfs._util.fork
        inside, collections, stop = False, [], threading.Event()
        def watch(frame, event, function):
            global inside
            if function is sys._current_frames:
                inside = event == "c_call"
                calls.append(event)
        calls = []
        for _ in range(8):
            threading.Thread(target=stop.wait).start()
        gc.callbacks.append(lambda phase, info: collections.append(inside))
        gc.set_threshold(1)
        sys.setprofile(watch)
        if not (child := os.fork()):
            os._exit(not gc.isenabled())
        sys.setprofile(None)
        stop.set()
        print(len(calls), any(collections), gc.isenabled(), os.waitpid(child, 0)[1])
    """
    assert run_script(script).split() == ["2", "False", "True", "0"]


def test_a_finaliser_can_wait_at_shutdown():
    source = """
        import os
        from warmfs._util.latch import Latch
        class Last:
            def __del__(self, write=os.write, sys=sys, latch=Latch()):
                write(1, b"%r %r" % (sys.is_finalizing(), latch.wait(0.01)))
        last = Last()
    """
    assert run_script(source) == "True False"
