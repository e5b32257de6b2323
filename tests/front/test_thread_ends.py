"""A fork never comes while a thread that warmfs has used is ending, and may hold OpenSSL's lock."""

import sys

import pytest

from tests.support import run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the threads are found in /proc")

# A destructor of thread-specific data that sleeps stands for OpenSSL's, which is too quick to meet.
PRELUDE = """
import ctypes, os, threading, time
{before_warmfs}
import warmfs
from warmfs._core.write.finalising import run_on_own_thread
from warmfs._util import fork
from warmfs._util.pool import start_thread
from warmfs._util.stacks import current_frames
from warmfs.plugins.toolkit import shielded

fork._END_TIMEOUT_SECONDS = fork._FORK_TIMEOUT_SECONDS = 60
fs = warmfs.filesystem("gs", token="anon", endpoint_url=sys.argv[1])
libc, key, threads, ending = ctypes.CDLL(None), ctypes.c_uint(), [], threading.Event()
libc.pthread_key_create(ctypes.byref(key), libc.usleep)

def end_slowly():
    global ident
    ident = threading.get_ident()
    libc.pthread_setspecific(key, ctypes.c_void_p(150_000))
    threads.append(threading.get_native_id())

def on_users_thread(call):
    thread = threading.Thread(target=lambda: (call(), end_slowly()))
    thread.start()
    thread.join()

def fork_and_say_whether_the_thread_exists():
    if not (child := os.fork()):
        os._exit(0)
    print(os.path.exists(f"/proc/self/task/{{threads[0]}}"))
    os.waitpid(child, 0)
"""


def run(server, body, before_warmfs=""):
    return run_script(PRELUDE.format(before_warmfs=before_warmfs) + body, server.url)


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        "shielded(end_slowly)",
        "run_on_own_thread(end_slowly)",
        "on_users_thread(lambda: shielded(int))",
        "on_users_thread(lambda: fs.pipe_file('bucket/b', b'b'))",
        "on_users_thread(lambda: fs.cat_file('bucket/a'))",
        "on_users_thread(lambda: fs.ls('bucket'))",
    ],
)
def test_a_fork_waits_for_a_thread_that_is_ending(server, work):
    server.put("bucket", "a", b"a")
    body = f"""
{work}
while ident in current_frames():  # A thread of ours answers before it ends.
    time.sleep(0.001)
fork_and_say_whether_the_thread_exists()
"""
    assert run(server, body) == "False\n"


@pytest.mark.slow
def test_a_thread_that_would_end_between_the_fork_hooks_waits_for_the_fork(server):
    later_hook = "os.register_at_fork(before=lambda: (ending.set(), time.sleep(0.3)))"
    body = """
start_thread("test", lambda: (end_slowly(), ending.wait()))
while not threads:
    time.sleep(0.001)
fork_and_say_whether_the_thread_exists()
"""
    assert run(server, body, later_hook) == "True\n"


@pytest.mark.slow
def test_a_thread_of_a_c_library_does_not_count_as_ending(server):
    body = """
@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def call_from_c(_):
    print(fs.exists("bucket/missing"))
    threads.append(threading.get_native_id())

thread = ctypes.c_ulong()
libc.pthread_create(ctypes.byref(thread), None, call_from_c, None)
libc.pthread_join(thread, None)
print(threads[0] in fork._ending)
"""
    assert run(server, body) == "False\nFalse\n"
