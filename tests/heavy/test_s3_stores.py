"""The conformance suite and `warmfs check` on real S3 stores.

Each store is skipped unless its programs are on the PATH.
"""

import json
import random
import shutil
import uuid
from contextlib import nullcontext

import pytest

import warmfs
import warmfs.testing
from tests import s3_daemons
from tests.cli.processes import started
from warmfs.errors import FileChangedError, UnsupportedError
from warmfs.plugins import WriteRequest

STORES = {
    "ceph": (s3_daemons.ceph, s3_daemons.CEPH_PROGRAMS, ()),
    "minio": (s3_daemons.minio, ["minio"], ("no-doubled-slash", "no-file-beside-directory")),
}
LARGE = random.Random(0).randbytes(9 * 2**20)
sizes = pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])


@pytest.fixture(scope="module", params=STORES)
def store_name(request):
    return request.param


@pytest.fixture(scope="module")
def options(store_name, tmp_path_factory):
    start, programs, _ = STORES[store_name]
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    with start(tmp_path_factory.mktemp(store_name)) as options:
        warmfs.filesystem("s3", **options).mkdir("bucket")
        yield options


@pytest.fixture
def fs(options):
    return warmfs.filesystem("s3", **options)


@pytest.fixture
def backend(fs):
    return fs._store.backend


@pytest.fixture
def path():
    return f"bucket/{uuid.uuid4().hex}"


class TestConformance(warmfs.testing.BackendConformance):
    @pytest.fixture
    def url(self, backend):
        yield "s3://bucket/conformance"
        assert not backend.official_client().list_multipart_uploads(Bucket="bucket").get("Uploads")

    @pytest.fixture
    def storage_options(self, options):
        return options

    @pytest.fixture
    def limits(self, store_name):
        return STORES[store_name][2]


@sizes
@pytest.mark.parametrize("mode", ["overwrite", "create"])
def test_a_copy_never_takes_newer_bytes(fs, backend, path, data, mode):
    fs.pipe_file(path, data)
    old = backend.stat(path)
    fs.pipe_file(path, data[::-1])
    with pytest.raises(FileChangedError):
        backend.copy(old, WriteRequest(f"{path}-copy", mode))
    assert not fs.exists(f"{path}-copy")


@sizes
def test_appends_copies_and_metadata_keep_the_tags(fs, backend, path, data):
    fs.pipe_file(path, data)
    backend.set_tags(path, tags := {"team": "a b", "kind": "log"})
    fs.pipe_file(path, b"+", "append")
    fs.setxattrs(path, colour="red")
    fs.cp_file(path, f"{path}-1")
    fs.cp_file(path, f"{path}-2", mode="create")
    for name in (path, f"{path}-1", f"{path}-2"):
        assert (fs.cat_file(name) == data + b"+", backend.get_tags(name)) == (True, tags)
    backend.set_tags(path, {})
    assert backend.get_tags(path) == {}


@pytest.fixture
def bucket(fs, backend):
    """One that keeps versions."""
    fs.mkdir(name := uuid.uuid4().hex)
    backend.official_client().put_bucket_versioning(
        Bucket=name, VersioningConfiguration={"Status": "Enabled"}
    )
    return name


def test_conditions_in_a_bucket_that_keeps_versions(fs, bucket, store_name):
    fs.pipe_file(path := f"{bucket}/f", b"1", "create")
    with pytest.raises(FileExistsError):
        fs.pipe_file(path, b"2", "create")
    with unsupported_on_ceph(store_name, "If-Match"):
        fs.pipe_file(path, b"+", "append")
    assert fs.cat_file(path) == (b"1" if store_name == "ceph" else b"1+")


def unsupported_on_ceph(store_name, cause):
    return pytest.raises(UnsupportedError, match=cause) if store_name == "ceph" else nullcontext()


@sizes
def test_a_writer_knows_the_version_that_it_made(backend, bucket, data):
    made = []
    for mode in ("create", "overwrite"):
        writer = backend.open_writer(WriteRequest(f"{bucket}/a b+c", mode))
        writer.write(memoryview(data))
        writer.commit()
        made.insert(0, writer.result)

    def facts(stats):
        return [(stat.path, stat.size, stat.version, stat.details["VersionId"]) for stat in stats]

    assert facts(backend.list_versions(f"{bucket}/a b+c")) == facts(made)
    assert facts(backend.list_versions(bucket, recursive=True)) == facts(made)


def test_a_copy_can_preserve_the_etag(fs, path, store_name):
    fs.pipe_file(path, LARGE)
    with unsupported_on_ceph(store_name, "preserve_etag"):
        fs.cp_file(path, f"{path}-copy", preserve_etag=True)
        assert fs.info(f"{path}-copy")["ETag"] == fs.info(path)["ETag"]


def test_a_missing_bucket_is_called_a_bucket(fs, options):
    with pytest.raises(FileNotFoundError, match=f"bucket 'none' at {options['endpoint_url']}"):
        fs.pipe_file("none/key", b"")


NO_CHECKSUMS = {"one request": "warning", "in parts": "warning"}
IGNORED_IN_PARTS = {"create, in parts": "failed", "if_version, in parts": "failed"}
# What `warmfs check` finds that is not "ok", by store and by whether the bucket keeps versions.
FINDINGS = {
    ("minio", False): {"if_version, deleted file": "failed"},
    ("minio", True): {"if_version, deleted file": "failed"},
    ("ceph", False): NO_CHECKSUMS | IGNORED_IN_PARTS,
    ("ceph", True): {
        **NO_CHECKSUMS,
        **IGNORED_IN_PARTS,
        "create, one request": "failed",
        "if_version, one request": "warning",
        "if_version, deleted file": "warning",
    },
}


@pytest.mark.parametrize("versioned", [False, True], ids=["plain", "versioned"])
def test_check_finds_what_the_store_ignores(backend, options, bucket, store_name, versioned):
    name = bucket if versioned else "bucket"
    words = [f"-o{key}={value}" for key, value in options.items()]
    with started("check", "--json", f"s3://{name}/check", *words) as process:
        output, errors = process.communicate(timeout=170)
    report = json.loads(output)
    found = {each["name"]: each["verdict"] for each in report["checks"] if each["verdict"] != "ok"}
    assert found == FINDINGS[store_name, versioned]
    assert (process.returncode, errors, report["left"], report["notes"]) == (3, b"", [], [])
    client, where = backend.official_client(), {"Bucket": name, "Prefix": "check"}
    left = client.list_object_versions(**where) | client.list_multipart_uploads(**where)
    assert not left.keys() & {"Versions", "DeleteMarkers", "Uploads"}
