"""S3's options, credentials and identities."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import boto3
import botocore.session
import pytest
from botocore import UNSIGNED
from botocore.credentials import DeferredRefreshableCredentials

from tests.s3_server import S3Server
from warmfs.filesystems.s3._backend import S3Backend
from warmfs.plugins import ListRequest, WriteRequest

PROFILES = """
[profile plain]
aws_access_key_id = a
aws_secret_access_key = b
[profile other]
aws_access_key_id = a
aws_secret_access_key = wrong
[profile reader]
role_arn = arn:aws:iam::1:role/reader
source_profile = plain
[profile admin]
role_arn = arn:aws:iam::1:role/admin
source_profile = plain
[profile pretender]
role_arn = arn:aws:iam::1:role/reader
source_profile = other
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    (path := tmp_path / "config").write_text(PROFILES)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(path))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return path


@pytest.fixture
def server():
    with S3Server(secrets={"a": "b", "c": "d"}) as server:
        server.client.create_bucket(Bucket="bkt")
        server.put("bkt/f", b"data", ACL="public-read")
        yield server


def identity(**options):
    return S3Backend(**options).identity()


def test_spellings_of_one_principal_are_equal(config, monkeypatch):
    found = {
        identity(key="a", secret="b"),
        identity(username="a", password="b", max_concurrency=3),
        identity(client_kwargs={"aws_access_key_id": "a", "aws_secret_access_key": "b"}),
        identity(profile="plain"),
        identity(session=boto3.Session("a", "b")),
    }
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "b")
    assert found == {identity()}
    assert identity(anon="true") == identity(config_kwargs={"signature_version": UNSIGNED})


@pytest.mark.slow
def test_other_rights_are_other_identities(config, monkeypatch):
    keys = {"key": "a", "secret": "b"}
    found = [identity(profile=name) for name in ("plain", "other", "reader", "admin", "pretender")]
    found += [identity(), identity(anon=True), identity(**keys, token="t")]
    found += [identity(**keys, s3_additional_kwargs={"SSECustomerKey": c * 32}) for c in "xy"]
    found += [identity(session=boto3.Session()) for _ in range(2)]
    for role in ("reader", "admin"):
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "token")
        monkeypatch.setenv("AWS_ROLE_ARN", role)
        found.append(identity())
    assert len(set(found)) == len(found)


@pytest.mark.slow
def test_a_role_has_one_identity_in_every_process(config):
    script = """
from warmfs.filesystems.s3 import plugin
print(plugin.schemes["s3"](profile="reader").identity())
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stdout.strip() == identity(profile="reader")


def test_endpoints(monkeypatch):
    def endpoint(**options):
        return S3Backend(**options).endpoint()

    assert endpoint() == endpoint(client_kwargs={"region_name": "eu-west-1"})
    assert endpoint() != endpoint(client_kwargs={"region_name": "cn-north-1"})
    assert endpoint(endpoint_url="http://Host:80/") == "http://host"
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:1")
    assert endpoint() == "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"key": "a"}, "go together"),
        ({"key": "a", "username": "a", "secret": "b"}, "not both"),
        ({"role_arn": "x"}, "'role_arn'"),
        ({"client_kwargs": {"credentials": 1}}, "'credentials'"),
        ({"config_kwargs": {"colour": 1}}, "colour"),
        ({"s3_additional_kwargs": {"SSEKmsKeyID": "x"}}, "SSEKmsKeyID"),
        ({"profile": "nobody"}, "nobody"),
        ({"session": object()}, "session"),
        ({"anon": "maybe"}, "true or false"),
        ({"endpoint_url": "nowhere"}, "nowhere"),
    ],
)
def test_bad_options_are_named(options, reason):
    with pytest.raises(ValueError, match=reason):
        S3Backend(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"kms_key_name": "k"},
        {"profile": "p"},
        {"metadata": {"a": "b\r\nc: d"}},
        {"Metadata": {"a b": ""}},
    ],
)
def test_bad_write_options_fail_the_open(options):
    with pytest.raises(ValueError):
        S3Backend().open_writer(WriteRequest("bkt/f", options=options))


def test_errors_do_not_quote_a_key():
    backend = S3Backend(s3_additional_kwargs={"SSECustomerKey": ["hush"], "SSECustomerKeyMD5": "x"})
    with pytest.raises(ValueError, match="SSECustomerKey") as caught:
        backend.stat("bkt/f")
    assert "hush" not in str(caught.value)


def test_no_credentials_is_a_clear_error_even_if_some_appear_later(server, config, monkeypatch):
    backend = S3Backend(endpoint_url=server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "b")
    with pytest.raises(PermissionError, match="anon=True"):
        backend.stat("bkt/f")
    assert S3Backend(endpoint_url=server.url, anon=True).stat("bkt/f").size == 4
    assert [seen.key for seen in server.log] == [None]


def test_a_missing_token_file_is_not_a_missing_object(server, config, monkeypatch):
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(config) + ".none")
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::1:role/reader")
    with pytest.raises(PermissionError, match="config.none"):
        S3Backend(endpoint_url=server.url).stat("bkt/f")


def test_a_credential_process_runs_at_the_first_call(server, config):
    keys = config.with_name("keys")
    config.write_text(f"[default]\ncredential_process = cat {keys}")
    backend = S3Backend(endpoint_url=server.url)
    backend.identity()
    keys.write_text(json.dumps({"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b"}))
    assert backend.stat("bkt/f").size == backend.list(ListRequest("bkt")).entries[0].size == 4
    assert [seen.key for seen in server.log] == ["a", "a"]


@pytest.mark.slow
def test_reads_use_refreshed_keys(server):
    current = {"access_key": "a", "secret_key": "b", "token": "one"}
    expiry = {"expiry_time": (datetime.now(UTC) + timedelta(minutes=5)).isoformat()}
    session = botocore.session.Session()
    session._credentials = DeferredRefreshableCredentials(lambda: current | expiry, "test")
    backend = S3Backend(endpoint_url=server.url, session=session)
    backend.stat("bkt/f")
    current.update(access_key="c", secret_key="d", token="two")
    backend.stat("bkt/f")
    tokens = [(seen.key, seen.headers["x-amz-security-token"]) for seen in server.log]
    assert tokens == [("a", "one"), ("c", "two")]


def test_a_wrong_secret_is_refused(server):
    with pytest.raises(PermissionError):
        S3Backend(endpoint_url=server.url, key="a", secret="wrong").stat("bkt/f")


@pytest.mark.slow
def test_without_boto3_the_error_says_what_to_install():
    script = """
import sys
sys.modules["botocore"] = None
from warmfs.filesystems.s3 import plugin
plugin.schemes["s3"]()
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install boto3" in child.stderr
