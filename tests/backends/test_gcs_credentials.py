import json
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.oauth2 import credentials as user
from google.oauth2 import service_account

from tests.backends.gcs_support import Backend, connect, kinds, read, write
from tests.support import run_script
from warmfs.errors import TransientError, UnsupportedError
from warmfs.filesystems.gcs._auth import Authorizer
from warmfs.filesystems.gcs._options import parse_options
from warmfs.testing import Fault, GCSServer

EMAIL = "robot@p.iam.gserviceaccount.com"
GRANT = {"access_token": "raw-token", "expires_in": 3600, "email": EMAIL, "scopes": []}


def new_key():
    return (
        rsa.generate_private_key(65537, 2048)
        .private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        .decode()
    )


KEY = new_key()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def server():
    with GCSServer(tls=True) as server:
        server.put("b", "k", b"private")
        for identity in (EMAIL, "refresh-me", "raw-token"):
            server.grant(identity, "*", "get", "admin")
        yield server


@pytest.fixture
def account(server):
    return {
        "type": "service_account",
        "project_id": "p",
        "client_email": EMAIL,
        "private_key": KEY,
        "token_uri": server.token_url,
    }


@pytest.fixture
def person(server):
    return {
        "refresh_token": "refresh-me",
        "client_id": "id",
        "client_secret": "hush",
        "token_uri": server.token_url,
    }


@pytest.fixture
def key_file(account, tmp_path):
    path = tmp_path / "key.json"
    path.write_text(json.dumps(account))
    return path


@pytest.mark.slow
def test_every_spelling_of_token(server, account, person, key_file, tmp_path):
    (tmp_path / ".gcs_tokens").write_bytes(
        pickle.dumps({("", "full_control"): user.Credentials(None, **person)})
    )
    for token in (
        account,
        person,
        key_file,
        str(key_file),
        json.dumps(account),
        service_account.Credentials.from_service_account_info(account),
        user.Credentials(None, **person),
        user.Credentials("raw-token"),
        "raw-token",
        "cache",
        None,
    ):
        server.clear_log()
        backend = connect(server, token=token)
        assert backend.identity() and server.requests == []
        assert read(backend, "b/k").data == b"private"


@pytest.mark.parametrize("token", [None, "google_default"])
def test_default_credentials(server, person, key_file, tmp_path, monkeypatch, token):
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    login = {**person, "type": "authorized_user", "quota_project_id": "quota"}
    (tmp_path / "application_default_credentials.json").write_text(json.dumps(login))
    read(connect(server, token=token), "b/k")
    assert server.requests[-1].headers["x-goog-user-project"] == "quota"
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key_file))
    read(connect(server, token=token, requester_pays=True), "b/k")
    assert server.requests[-1].query["userProject"] == "p"


def test_without_credentials(server):
    server.put("public", "k", b"open")
    server.grant(None, "public", "get")
    backend = connect(server, token=None)
    assert read(backend, "public/k").data == b"open"
    assert backend.stat("public").is_dir
    with pytest.raises(PermissionError, match="no Google credentials.*gcloud auth"):
        read(backend, "b/k")
    with pytest.raises(PermissionError, match="no Google credentials.*gcloud auth"):
        read(connect(server, token="google_default"), "public/k")


@contextmanager
def token_service(answer):
    """Yield the address of a server that gives the status and JSON of `answer(path)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(self.path)
            self.send_response(status)
            self.send_header("Metadata-Flavor", "Google")
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_POST(self):
            self.do_GET()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as service:
        threading.Thread(target=service.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{service.server_port}"
        finally:
            service.shutdown()


def run_on_google(script, answer, server):
    with token_service(answer) as address:
        env = {"GCE_METADATA_HOST": address, "GCE_METADATA_IP": address}
        return run_script(script, server.url, server.ca_file, NO_GCE_CHECK="", **env)


@pytest.mark.slow
def test_a_metadata_server(server):
    script = """
        import sys
        from tests.backends.gcs_support import *
        for token in (None, "google_default", "cloud"):
            backend = Backend(token=token, endpoint_url=sys.argv[1], ca_bundle=sys.argv[2])
            print(read(backend, "b/k").data.decode())
    """
    assert run_on_google(script, lambda _: (200, GRANT), server) == "private\n" * 3


@pytest.mark.slow
def test_a_metadata_server_without_an_account(server):
    def answer(path):
        logged_in = any(request.name == "log in" for request in server.requests)
        return (404, {}) if "service-accounts" in path and not logged_in else (200, GRANT)

    script = """
        import sys
        from tests.backends.gcs_support import *
        default, cloud = (
            Backend(token=token, endpoint_url=sys.argv[1], ca_bundle=sys.argv[2])
            for token in (None, "cloud")
        )
        steps = [(cloud, "public/k"), *((default, p) for p in ("public/k", "b/k", "public/log in"))]
        for backend, path in [*steps, (default, "b/k")]:
            try:
                print(read(backend, path).data.decode())
            except PermissionError as error:
                print("refused" if "no Google credentials" in str(error) else error)
    """
    for name in ("k", "log in"):
        server.put("public", name, b"open")
    server.grant(None, "public", "get")
    output = run_on_google(script, answer, server)
    assert output.split() == ["refused", "open", "refused", "open", "private"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_federation_tells_an_outage_from_a_refusal(server, tmp_path):
    answers = [(503, {"error": "later"}), (403, {"error": "no"}), (200, GRANT)]
    (tmp_path / "subject").write_text("proof")
    with token_service(lambda _: answers.pop(0)) as address:
        token = {
            "type": "external_account",
            "audience": "names no project, so that none is looked up",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"http://{address}/v1/token",
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        backend = connect(server, token=token)
        for error in (TransientError, PermissionError):
            with pytest.raises(error, match="access token"):
                read(backend, "b/k")
        assert read(backend, "b/k").data == b"private"


def test_a_key_is_not_shown_to_another_universe(account, monkeypatch):
    foreign = {**account, "universe_domain": "example.invalid"}
    with pytest.raises(ValueError, match="set GOOGLE_CLOUD_UNIVERSE_DOMAIN"):
        Backend(token=foreign)
    monkeypatch.setenv("GOOGLE_CLOUD_UNIVERSE_DOMAIN", "example.invalid")
    assert Backend(token=foreign).endpoint() == "https://storage.example.invalid"


def test_a_token_that_expires_inside_a_batch_is_replaced(server, account):
    server.grant(EMAIL, "b", "delete")
    server.inject(Fault(kind="batch", before=lambda _: server.expire_tokens(), times=1))
    backend = connect(server, token=account)
    assert (backend.delete_many(["b/k", "b/missing"]), server.names("b")) == ({}, [])
    assert kinds(server) == ["token", "batch", "delete", "delete"] * 2
    server.inject(Fault(kind="delete", status=401))
    assert type(backend.delete_many(["b/k"])["b/k"]) is PermissionError


@pytest.mark.slow
def test_an_emulator_is_anonymous_and_loads_no_google_library(key_file):
    script = """
        import sys
        from tests.backends.gcs_support import *
        write(Backend(), "b/k", b"data")
        assert read(Backend(token="anon"), "b/k").data == b"data"
        print([name for name in sys.modules if name.startswith(("google.", "requests"))])
    """
    with GCSServer() as server:
        server.create_bucket("b")
        env = {"GOOGLE_APPLICATION_CREDENTIALS": key_file}
        env["STORAGE_EMULATOR_HOST"] = server.url.removeprefix("http://")
        assert run_script(script, **env) == "[]\n"
        assert [request.token for request in server.requests] == [None, None]


@pytest.mark.slow
def test_threads_share_each_refresh(server, account):
    backend = connect(server, token=account)
    server.inject(Fault(kind="token", hang=0.1))
    with ThreadPoolExecutor(16) as pool:
        for refreshes in (1, 2):
            assert set(pool.map(lambda _: bytes(read(backend, "b/k").data), range(16))) == {
                b"private"
            }
            assert kinds(server).count("token") == refreshes
            server.expire_tokens()


def test_a_rejected_token_is_replaced_only_once(server, account):
    server.inject(Fault(kind="download", status=401))
    with pytest.raises(PermissionError):
        read(connect(server, token=account), "b/k")
    assert kinds(server) == ["token", "download"] * 2


def test_a_token_is_renewed_early_and_outlives_a_failed_renewal(server, account):
    now = time.time()
    options = parse_options({"token": account, "ca_bundle": server.ca_file})
    authorizer = Authorizer(options, clock=lambda: now)
    first = authorizer.headers(5)
    now += 3000
    assert authorizer.headers(5) == first
    now += 450
    server.inject(Fault(kind="token", status=400, times=1))
    assert authorizer.headers(5) == first
    now += 20
    assert authorizer.headers(5) != first
    assert kinds(server) == ["token"] * 3


def test_failed_refreshes_tell_no_secret(server, account, person):
    server.expire_tokens("refresh-me")
    for token in (person, {**account, "private_key": "hush"}, {"refresh_token": "refresh-me"}):
        with pytest.raises(PermissionError) as caught:
            read(connect(server, token=token), "b/k")
        assert "hush" not in str(caught.value) and "refresh-me" not in str(caught.value)
    server.inject(Fault(kind="token", reset=True))
    with pytest.raises(TransientError):
        read(connect(server, token=account), "b/k")


def test_a_fork_during_a_refresh(server, key_file):
    script = """
        import os, sys, threading, time
        import warmfs.filesystems.gcs._google_auth
        from tests.backends.gcs_support import *
        backend = Backend(token=sys.argv[1], endpoint_url=sys.argv[2], ca_bundle=sys.argv[3])
        threading.Thread(target=backend.stat, args=["b/k"], daemon=True).start()
        while not os.path.exists(sys.argv[1] + ".asked"):
            time.sleep(0.01)
        if (pid := os.fork()) == 0:
            sys.exit(print(read(backend, "b/k").data.decode()))
        os.waitpid(pid, 0)
    """
    asked = key_file.with_suffix(".json.asked")
    server.inject(Fault(kind="token", before=lambda _: asked.touch(), hang=60, times=1))
    quiet = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # Of a fork with threads.
    assert run_script(script, key_file, server.url, server.ca_file, **quiet) == "private\n"


def test_identities_differ_where_access_can(account, person):
    as_object = service_account.Credentials.from_service_account_info
    options = [
        {"token": "anon"},
        {"token": None},
        {"token": "one"},
        {"token": "two"},
        {"token": "two", "requester_pays": "payer"},
        {"token": account},
        {"token": {**account, "private_key": "forged"}},
        {"token": as_object(account)},
        {"token": as_object({**account, "private_key": new_key()})},
        {"token": as_object(account).with_subject("someone@example.com")},
        {"token": person},
        {"token": user.Credentials(None, **person)},
        {"token": user.Credentials("one")},
        {"token": user.Credentials("two")},
    ]
    identities = [Backend(**each).identity() for each in options]
    assert len(set(identities)) == len(options)
    assert identities == [Backend(**each).identity() for each in options]


@pytest.mark.slow
def test_identities_are_equal_across_processes(key_file):
    script = """
        import sys
        from google.oauth2.service_account import Credentials
        from tests.backends.gcs_support import Backend
        for token in (None, sys.argv[1], Credentials.from_service_account_file(sys.argv[1])):
            print(Backend(token=token).identity())
    """
    tokens = (None, key_file, service_account.Credentials.from_service_account_file(key_file))
    expected = [Backend(token=token).identity() for token in tokens]
    assert run_script(script, key_file).splitlines() == expected


def test_a_rewritten_key_file_is_another_identity(server, person, key_file, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key_file))
    before = connect(server, token=None)
    key_file.write_text(json.dumps({**person, "refresh_token": "stranger"}))
    after = connect(server, token=None)
    assert before.identity() != after.identity()
    assert read(before, "b/k").data == b"private"
    with pytest.raises(PermissionError):
        read(after, "b/k")


def test_federated_identities_follow_their_subject(tmp_path):
    subject = tmp_path / "subject"
    token = {"type": "external_account", "credential_source": {"file": str(subject)}}
    identities = []
    for name in ("one", "one", "two"):
        subject.write_text(name)
        identities.append(Backend(token=token).identity())
    assert identities[0] == identities[1] != identities[2]


@pytest.mark.parametrize(
    "options",
    [
        {"encryption_key": "hush"},
        {"credentials": "hush"},
        {"impersonate_service_account": "hush"},
        {"session_kwargs": {"headers": {"Authorization": "hush"}}},
        {"token": "/no/such/hush.json"},
        {"token": "hush hush"},
        {"token": "{hush"},
        {"token": "browser"},
        {"token": 7},
        {"token": "hush", "anon": True},
        {"access": "all"},
        {"endpoint_url": "127.0.0.1:1"},
        {"endpoint_url": "http://me:hush@127.0.0.1"},
        {"ca_bundle": "/no/such/file"},
    ],
    ids=str,
)
def test_options_that_cannot_be_honoured_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))) as caught:
        Backend(**options)
    assert "hush" not in str(caught.value)


def test_harmless_options_are_accepted_and_endpoints_have_one_name():
    harmless = {"consistency": "md5", "secure_serialize": True, "check_connection": False}
    backend = Backend(**harmless, session_kwargs={"trust_env": True}, endpoint_url=None)
    assert backend.endpoint() == "https://storage.googleapis.com"
    assert Backend(endpoint_url="HTTP://LocalHost:80/storage/v1/").endpoint() == "http://localhost"


def test_signed_urls(server, account):
    url = urlsplit(connect(server, token=account).sign("b/a b#", 90, {"version": "v4"}))
    query = parse_qs(url.query)
    assert (f"{url.scheme}://{url.netloc}", url.path) == (server.url, "/b/a%20b%23")
    assert query["X-Goog-Expires"] == ["90"] and query["X-Goog-Credential"][0].startswith(EMAIL)
    with pytest.raises(UnsupportedError, match="service account"):
        connect(server).sign("b/k", 90, {})


def test_the_xml_apis_word_for_an_expired_token(server, account):
    server.grant(EMAIL, "b", "create")
    server.inject(Fault(kind="multipart_part", status=400, code="ExpiredToken", times=1))
    write(connect(server, token=account), "b/n", bytes(9 << 20))
    assert kinds(server).count("token") == 2


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["import", "request"])
def test_a_signal_handler_can_write_during_a_refresh(server, key_file, moment):
    script = """
        import os, signal, sys, threading, warmfs
        key, url, bundle, moment = sys.argv[1:]
        fs = warmfs.filesystem("gs", token=key, endpoint_url=url, ca_bundle=bundle)
        entered, pending = threading.Lock(), [True]
        entered.acquire()

        def save(*_):
            entered.release()
            fs.pipe_file("b/saved", b"checkpoint")

        def interrupt(event, arguments):
            importing = event == "import" and arguments[0] == "google.oauth2"
            due = importing if moment == "import" else event == "http.client.connect"
            if due and pending and pending.pop():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                assert entered.acquire(timeout=30)

        signal.signal(signal.SIGUSR1, save)
        sys.addaudithook(interrupt)
        print(fs.size("b/k"))
    """
    server.grant(EMAIL, "b", "get", "create")
    assert run_script(script, key_file, server.url, server.ca_file, moment) == "7\n"
    assert server.get("b", "saved") == b"checkpoint"


def test_an_interrupt_before_a_refresh_starts_leaves_it_to_the_next(server, account, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    backend = connect(server, token=account)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("warmfs.plugins._renewing.start_thread", interrupted)
        backend.stat("b/k")
    assert (backend.stat("b/k").size, kinds(server)) == (7, ["token", "stat"])
