"""Races that the soak found by chance, made certain."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import GeneratorType

import pytest

from tests.support import MIB, eventually, run_script
from warmfs.cache import StatCache
from warmfs.testing import Fault

# Parks the first thread that reaches `park()` until a fork is under way, then forks. The child
# must be able to do the same work.
FORK_IN_THE_MIDDLE = """
import os, signal, sys, threading, warnings, warmfs, warmfs._util.fork

warnings.filterwarnings("ignore", ".* use of fork", DeprecationWarning)
parked, forking = threading.Event(), threading.Event()

def park():
    if not parked.is_set():
        parked.set()
        forking.wait()

def fork_in_the_middle_of(work, release):
    os.register_at_fork(**{release: forking.set})
    sys.setswitchinterval(60)  # The parked thread goes on only if the fork waits for it.
    thread = threading.Thread(target=work)
    thread.start()
    parked.wait()
    if not (child := os.fork()):
        signal.alarm(30)
        work()
        os._exit(0)
    thread.join()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_fork_during_a_late_import_leaves_the_child_able_to_import():
    source = """
from importlib.machinery import SourceFileLoader

execute = SourceFileLoader.exec_module
SourceFileLoader.exec_module = lambda self, module: (park(), execute(self, module))
fork_in_the_middle_of(lambda: warmfs.iter_files, "before")
"""
    assert run_script(FORK_IN_THE_MIDDLE + source) == "0\n"


def test_a_fork_while_gcs_credentials_are_identified_leaves_the_child_able_to(server):
    source = """
from warmfs.filesystems.gcs._backend import GCSBackend

def backend():
    return GCSBackend(token="anon", endpoint_url=sys.argv[1])

kind = type(backend()._options.principal)
identity = kind.identity
kind.identity = lambda self: (park(), identity(self))[1]
fork_in_the_middle_of(lambda: backend().identity(), "after_in_parent")
"""
    assert run_script(FORK_IN_THE_MIDDLE + source, server.url) == "0\n"


def test_absence_is_not_taken_from_a_request_older_than_the_question():
    cache, answered = StatCache(max_age=3600), threading.Event()

    def before_the_file_is_written():
        answered.wait()
        raise FileNotFoundError

    with ThreadPoolExecutor(2) as pool:
        early = pool.submit(cache.lookup_or_compute, "file", before_the_file_is_written)
        try:
            eventually(lambda: cache._cache._flights)
            late = pool.submit(cache.lookup_or_compute, "file", lambda: "present")
            eventually(lambda: cache._cache._flights["file"].waiters)
        finally:
            answered.set()

    assert isinstance(early.exception(), FileNotFoundError)
    assert late.result() == "present"


@pytest.mark.slow
def test_a_daemon_thread_starts_no_upload_after_the_exit_has_cleaned_up(server):
    source = """
        import threading
        from warmfs._util.exit import after_exit_handlers

        cleaned, ended = threading.Event(), threading.Event()
        after_exit_handlers(lambda: (cleaned.set(), ended.wait()))  # It runs after warmfs's own.
        import warmfs

        fs = warmfs.filesystem("gs", token="anon", endpoint_url=sys.argv[1])
        fs.pipe_file("bucket/first", b"")

        def write():
            cleaned.wait()
            try:
                file = fs.open("bucket/late", "wb")
                file.write(bytes(9 << 20))
            except OSError as error:
                print(error)
            ended.set()
            threading.Event().wait()

        threading.Thread(target=write, daemon=True).start()
    """
    server.create_bucket("bucket")
    assert "the program is exiting" in run_script(source, server.url)
    assert not server.open_uploads


def test_a_failed_read_of_ranges_leaves_no_generator_in_whose_finaliser_ctrl_c_is_lost(server, fs):
    server.put("bucket", "a", bytes(8 * MIB))
    fs.cat_file("bucket/a", 0, 1)
    server.inject(Fault(kind="download", status=403))
    with pytest.raises(PermissionError) as failure:  # Its traceback keeps the callers' variables.
        fs.cat_ranges(["bucket/a"] * 2, [2 * MIB, 6 * MIB], [3 * MIB, 7 * MIB], on_error="raise")
    suspended = [
        each.gi_code.co_filename
        for each in gc.get_objects()
        if type(each) is GeneratorType and each.gi_suspended
    ]
    assert not [name for name in suspended if "warmfs/_core/read/" in name], failure
