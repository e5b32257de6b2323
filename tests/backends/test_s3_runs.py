"""Many small writes in a row, which bypass botocore and share MinIO's checks."""

# ruff: noqa: F811

import pytest

from tests.backends.test_s3_writes import connect, put, server  # noqa: F401
from warmfs.plugins import WriteRequest

NAMES = ["a b+c%41?#é.txt", "x/../y", "plain", "~'(!).json"]


@pytest.fixture
def backend(server):
    server.client.create_bucket(Bucket="runs")
    yield (backend := connect(server))
    for stored in server.client.list_objects_v2(Bucket="runs").get("Contents", ()):
        backend.delete(f"runs/{stored['Key']}")


def warm_up(backend, **options):
    for _ in range(3):
        put(backend, "runs/first", b"first", **options)


def by_botocore(seen):
    return "amz-sdk-invocation-id" in seen.headers


def telling_headers(seen):
    """All but those that differ for each request, or that name the client."""
    passing = ("amz-sdk-", "authorization", "user-agent", "x-amz-date")
    return {name: value for name, value in seen.headers.items() if not name.startswith(passing)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"ServerSideEncryption": "AES256", "metadata": {"a": "b"}}]
)
def test_a_run_sends_what_botocore_would(server, backend, options):
    warm_up(backend, content_type="a/b", **options)
    for name in NAMES:
        slow = connect(server)
        slow._client.checks_crc = backend._client.checks_crc
        put(slow, f"runs/{name}", name.encode(), **options)
        put(backend, f"runs/{name}", name.encode(), **options)
        theirs, ours = server.log[-2:]
        assert (by_botocore(theirs), by_botocore(ours), ours.status) == (True, False, 200)
        assert (ours.path, telling_headers(ours)) == (theirs.path, telling_headers(theirs))
        assert server.get(f"runs/{name}") == name.encode()


def test_other_parameters_are_not_taken_from_the_run(server, backend):
    warm_up(backend, metadata={"a": "b"})
    put(backend, "runs/other", b"", metadata={"a": "c"})
    put(backend, "runs/none", b"")
    found = [backend.stat(f"runs/{name}").details["metadata"] for name in ("other", "none")]
    assert found == [{"a": "c"}, {}]


def test_a_run_reports_versions_and_errors(server, backend):
    warm_up(backend)
    server.fail("PUT", status=503, code="SlowDown")
    writer = backend.open_writer(WriteRequest("runs/f"))
    writer.write(memoryview(b"data"))
    writer.commit()
    assert writer.result.version == backend.stat("runs/f").version
    server.fail("PUT", status=403, code="AccessDenied")
    with pytest.raises(PermissionError):
        put(backend, "runs/f", b"new")
    server.fail("PUT", edit=lambda response: response.set_data(b"<html>Log in</html>"))
    with pytest.raises(OSError, match="HTML page"):
        put(backend, "runs/f", b"new")
    assert not any(by_botocore(seen) for seen in server.log[3:] if seen.method == "PUT")


@pytest.mark.slow
def test_a_run_follows_a_bucket_to_another_region(server, backend):
    warm_up(backend)
    server.regions["runs"] = "eu-west-1"
    for name in "abc":
        put(backend, f"runs/{name}", b"moved")
    assert (by_botocore(server.log[-1]), server.log[-1].status) == (False, 200)
    server.regions.clear()
    assert server.get("runs/a") == b"moved"


@pytest.mark.slow
def test_writes_to_one_directory_of_minio_share_a_listing(server, backend, monkeypatch):
    monkeypatch.setattr("warmfs.filesystems.s3._minio._TRUST_SECONDS", 1e6)
    server.name = "MinIO"
    server.put("runs/d/theirs/f", b"")
    warm_up(backend)
    server.log.clear()
    for number in range(20):
        put(backend, f"runs/d/{number}", b"")
    assert sum(seen.method == "GET" for seen in server.log) == 4
    put(backend, "runs/d/ours/f", b"")
    for name in ("theirs", "ours"):
        with pytest.raises(IsADirectoryError, match="hide"):
            put(backend, f"runs/d/{name}", b"")
