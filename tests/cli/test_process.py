"""What only a real process shows: signals, pipes, terminals and start-up."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios
import time

import pytest

from tests.cli.processes import started
from tests.support import MIB, content, eventually, run_script, start_script
from warmfs.testing import Fault, GCSServer, Link


@pytest.fixture
def slow():
    """No test waits for a whole transfer from or to this one."""
    with GCSServer(Link(0, 20e6, 20e6)) as server:
        server.put("bucket", "d/big", bytes(64 * MIB))
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_download_leaves_the_old_file(slow, tmp_path, number):
    slow.put("bucket", "d/big2", bytes(64 * MIB))
    (tmp_path / "big").write_bytes(b"old")
    with started("cp", "-r", "gs://bucket/d/", tmp_path, server=slow) as process:
        # Read-ahead has begun, so a file is being written.
        eventually(lambda: sum(each.kind == "download" for each in slow.requests) > 2, 60)
        process.send_signal(number)
        assert process.communicate(timeout=60) == (b"", b"")
        assert process.returncode == -number
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"big": b"old"}


def test_an_interrupted_upload_is_aborted(slow, tmp_path):
    with open(tmp_path / "file", "wb") as file:
        file.truncate(400 * MIB)
    with started("cp", tmp_path / "file", "gs://bucket/new", server=slow) as process:
        eventually(lambda: slow.open_uploads, 60)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=120) == (b"", b"")
        assert process.returncode == -signal.SIGINT
    assert (slow.names("bucket"), slow.open_uploads) == (["d/big"], [])


@pytest.mark.slow
@pytest.mark.parametrize("command", ["mv", "sync"])
def test_an_interrupt_deletes_nothing_and_sync_resumes(tmp_path, monkeypatch, command):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (source := tmp_path / "data").mkdir()
    names = [f"{number:03}" for number in range(400)]
    for name in names:
        (source / name).write_text(name)
    with GCSServer() as server:
        server.put("bucket", "stale", b"")
        # These files are retried for ever, so the signal cannot come too late.
        server.inject(Fault(kind="upload", when=lambda each: each.name >= "100", status=503))
        words = f"{source}/", "gs://bucket", *["--delete"] * (command == "sync")
        with started(command, *words, server=server) as process:
            eventually(lambda: len(server.names("bucket")) > 100, 60)
            process.send_signal(signal.SIGTERM)
            time.sleep(0.2)
            server.clear_faults()
            assert process.wait(60) == -signal.SIGTERM
        *done, last = server.names("bucket")
        assert (last, sorted(os.listdir(source))) == ("stale", names)
        server.clear_log()
        with started("sync", "--delete", source, "gs://bucket", server=server) as process:
            assert process.wait(60) == 0
        assert server.names("bucket") == names
        assert sum(each.kind == "upload" for each in server.requests) == len(names) - len(done) > 0


@pytest.mark.slow
def test_an_interrupt_abandons_what_came_from_standard_input(server):
    with started("cp", "-", "gs://bucket/new", server=server, stdin=subprocess.PIPE) as process:
        process.stdin.write(bytes(MIB))  # More than a pipe holds, so the command is reading.
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert server.names("bucket") == []


@pytest.mark.slow
def test_a_signal_that_another_thread_receives_still_ends_the_command():
    process = start_script(
        """
        import signal, threading, time
        from warmfs.cli import _main

        def interrupt():
            time.sleep(0.2)
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

        def wait_for_ever():
            threading.Thread(target=interrupt).start()
            threading.Event().wait()

        _main.run = wait_for_ever
        _main.main()
        """
    )
    try:
        assert process.communicate(timeout=60) == ("", "")
    finally:
        process.kill()
    assert process.returncode == -signal.SIGTERM


@pytest.mark.slow
def test_a_closed_pipe_is_quiet(server):
    data = content(8 * MIB)
    server.put("bucket", "file", data)
    with started("cat", "gs://bucket/file", server=server) as process:
        assert process.stdout.read(10) == data[:10]
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait(60) == -signal.SIGPIPE


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line():
    with (
        open("/dev/full", "wb") as full,
        started("cat", __file__, __file__, stdout=full) as process,
    ):
        assert (
            process.communicate(timeout=60)[1]
            == b"warmfs: standard output: No space left on device\n"
        )
        assert process.returncode == 1


@pytest.mark.slow
def test_a_terminal_gets_a_bar(slow, tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    screen, poller = b"", select.poll()
    poller.register(ours, select.POLLIN)
    try:
        with started("cp", "gs://bucket/d/big", tmp_path, server=slow, stderr=theirs):
            while b"B/s]" not in screen or b"/67.1M [" not in screen:
                assert poller.poll(60_000), screen
                screen += os.read(ours, 4096)
    finally:
        os.close(ours)
        os.close(theirs)
    assert b"copying" in screen


@pytest.mark.slow
def test_help_loads_no_backend():
    loaded = run_script(
        """
        import contextlib, io
        from warmfs.cli._main import commands, run
        with contextlib.redirect_stdout(io.StringIO()):
            assert all(run([*name.split(), "--help"]) == 0 for name in ["", *commands.commands])
        print(*sys.modules)
        """
    ).split()
    heavy = ("google", "boto", "pycurl", "numpy", "warmfs.cache", "warmfs.filesystems")
    assert [name for name in loaded if name.startswith(heavy) and name != "google"] == []
