"""The S3 backend under signal handlers, finalisers and Ctrl-C."""

import itertools
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial

import botocore.session
import pytest
from botocore.credentials import DeferredRefreshableCredentials, ProcessProvider

from tests.backends.test_s3_writes import LARGE, put
from tests.bytecodes import interrupt, run_with_handler
from tests.s3_server import S3Server
from tests.support import start_script
from warmfs.filesystems.s3._backend import S3Backend
from warmfs.plugins import WriteRequest


@pytest.fixture
def server():
    with S3Server() as server:
        server.client.create_bucket(Bucket="bkt")
        yield server


def keys(minutes):
    expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
    return {"access_key": "testing", "secret_key": "testing", "token": "t", "expiry_time": expiry}


@contextmanager
def signalling(handler):
    """Yields a function that signals the main thread, and returns once `handler` has started."""
    started = threading.Event()

    def handle(*_):
        started.set()
        handler()

    def send():
        if not started.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            assert started.wait(60)

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        yield send
    finally:
        signal.signal(signal.SIGUSR1, before)


def refreshing(server, fetch):
    session = botocore.session.Session()
    session._credentials = DeferredRefreshableCredentials(fetch, "test")
    return S3Backend(endpoint_url=server.url, session=session)


def test_a_handler_can_save_during_a_credential_refresh(server):
    with signalling(lambda: put(backend, "bkt/saved", b"1")) as send:
        backend = refreshing(server, lambda: send() or keys(60))
        put(backend, "bkt/f", b"2")
    assert (server.get("bkt/saved"), server.get("bkt/f")) == (b"1", b"2")


@pytest.mark.slow
def test_ctrl_c_during_a_credential_refresh_leaves_it_usable(server):
    with signalling(interrupt) as send:
        backend = refreshing(server, lambda: send() or keys(5))
        with pytest.raises(KeyboardInterrupt):
            put(backend, "bkt/f", b"1")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(put, backend, "bkt/f", b"2").result()
    assert server.get("bkt/f") == b"2"


def test_a_finaliser_can_save_during_the_search_for_credentials(server, monkeypatch):
    """A finaliser runs on the very thread that searches, as this provider's nested write does."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    pending = ["bkt/saved"]

    def load(self):
        while pending:
            put(backend, pending.pop(), LARGE)
        return DeferredRefreshableCredentials(lambda: keys(60), "test")

    monkeypatch.setattr(ProcessProvider, "load", load)
    backend = S3Backend(endpoint_url=server.url)
    put(backend, "bkt/f", b"2")
    assert (server.get("bkt/saved") == LARGE, server.get("bkt/f")) == (True, b"2")


def test_a_finaliser_uses_the_last_keys_of_a_session_that_is_refreshing(server):
    pending = []

    def fetch():
        while pending:
            put(backend, pending.pop(), b"1")
        return keys(5)

    put(backend := refreshing(server, fetch), "bkt/f", b"2")
    pending.append("bkt/saved")
    put(backend, "bkt/f", b"3")
    assert (server.get("bkt/saved"), server.get("bkt/f")) == (b"1", b"3")


@pytest.mark.slow
def test_a_handler_can_save_while_botocore_is_being_imported(server):
    script = """
import json, os, signal, sys, threading
import warmfs

options, started = json.loads(sys.argv[1]), threading.Event()

def save(*_):
    started.set()
    warmfs.filesystem("s3", **options).pipe_file("bkt/saved", b"1")

def watch(event, arguments):
    if event == "import" and arguments[0] == "botocore.parsers" and not started.is_set():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        started.wait()

signal.signal(signal.SIGUSR1, save)
sys.addaudithook(watch)
warmfs.filesystem("s3", **options).pipe_file("bkt/f", b"2")
"""
    child = start_script(script, json.dumps(server.options))
    _, errors = child.communicate(timeout=120)
    assert child.returncode == 0, errors
    assert (server.get("bkt/saved"), server.get("bkt/f")) == (b"1", b"2")


@pytest.mark.slow
def test_a_handler_can_write_while_a_read_is_being_prepared(server):
    """Both are botocore calls on one thread, and only the first must stay unsent."""
    backend, pending = S3Backend(**server.options), ["bkt/log"]
    server.put("bkt/log", b"1")

    def append(**_):
        while pending:
            put(backend, pending.pop(), b"2", "append")

    backend._client._client.meta.events.register("before-sign.s3.GetObject", append)
    assert backend.stat("bkt/log").size == 2
    assert "bkt/warmfs-probe" not in [seen.path for seen in server.log]


ACCESS_POINT = "arn:aws:s3::123456789012:accesspoint/mfzwi23gnjvgw.mrap"


def test_awscrt_never_signs_on_the_main_thread(server):
    """It would drop a Ctrl-C that lands in its callback, and then wait for ever."""
    pytest.importorskip("awscrt")
    backend, on_aws = S3Backend(**server.options), S3Backend(key="testing", secret="testing")
    signed_here = []

    def watch(frame, event, argument):
        if frame.f_code.co_name == "aws_sign_request":
            signed_here.append(frame.f_code.co_filename)

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        put(backend, "bkt/f", b"1")
        url = backend.sign("bkt/f", 60, {})
        backend.official_client().head_bucket(Bucket="bkt")
        form = backend.official_client().generate_presigned_post("bkt", "g")
        # Only awscrt can sign for a multi-region access point. This request is not sent.
        _, headers = on_aws._client.prepare("GetObject", f"{ACCESS_POINT}/f")
    finally:
        sys.setprofile(before)
    assert signed_here == []
    assert server.get("bkt/f") == b"1"
    assert "X-Amz-Algorithm=AWS4-HMAC-SHA256" in url
    assert "policy" in form["fields"]
    assert headers["authorization"].startswith("AWS4-ECDSA-P256-SHA256 ")


def test_ctrl_c_while_an_upload_starts_leaves_no_upload(server):
    backend = S3Backend(**server.options)
    with signalling(interrupt) as send:
        server.fail("POST", after=send)
        with pytest.raises(KeyboardInterrupt):
            put(backend, "bkt/f", LARGE)
    assert_no_upload_remains(server)


def assert_no_upload_remains(server):
    """The thread that was starting an upload aborts it a moment after the caller has left."""
    give_up = time.monotonic() + 60
    while server.uploads("bkt") and time.monotonic() < give_up:
        time.sleep(0.01)
    assert server.uploads("bkt") == []


FILES = tuple(
    f"s3/_{name}.py" for name in ("client", "conditions", "credentials", "source", "upload")
)
STRIDE = int(os.environ.get("TESTS_BYTECODE_STRIDE", 149))


@pytest.mark.slow
@pytest.mark.parametrize("saves", [False, True], ids=["Ctrl-C", "handler"])
def test_an_upload_in_parts_survives_whatever_interrupts_it(server, saves):
    """A conditional copy is the smallest one. Set the stride to 1 to try every bytecode."""
    backend = refreshing(server, lambda: keys(5))
    server.put("bkt/f", b"data")
    source = backend.stat("bkt/f")
    for step in itertools.count(0, STRIDE):
        copy = partial(backend.copy, source, WriteRequest(f"bkt/copy{step}", "create"))
        handler = partial(put, backend, f"bkt/saved{step}", b"1") if saves else interrupt
        try:
            if not run_with_handler(step, handler, copy, FILES):
                break
        except KeyboardInterrupt:
            continue
        assert saves, "the interrupt was swallowed"
        assert (server.get(f"bkt/copy{step}"), server.get(f"bkt/saved{step}")) == (b"data", b"1")
    assert step > 1000
    assert_no_upload_remains(server)
