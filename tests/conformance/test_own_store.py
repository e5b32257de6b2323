"""`python -m warmfs.testing.conformance`, which runs the suite on a store that the user names."""

import json

import pytest

from tests.support import start_script
from warmfs.testing import Fault

pytestmark = pytest.mark.slow

SOME = "replaced_version or rm_tree-directory or an_abort_leaves and small or survive and url"


def run(*arguments):
    script = "import runpy; runpy.run_module('warmfs.testing.conformance', run_name='__main__')"
    process = start_script(script, *arguments)
    out, err = process.communicate(timeout=170)
    return process.returncode, out + err


def test_it_stays_below_the_scratch_prefix_and_cleans_up(store):
    files = store.fill({"precious": b"1", "scratch/precious": b"2"})
    url = f"{store.scheme}://{store / 'scratch'}"
    touched = []
    if store.scheme != "file":
        store.refuse(lambda method, name: method != "GET" and touched.append(name))
    code, out = run("--scratch", url, "--options", json.dumps(store.options), "-k", SOME)
    assert (code, "4 passed" in out) == (0, True), out
    assert (store.files(), store.unfinished()) == (files, [])
    assert bool(touched) == (store.scheme != "file")
    assert all(name.startswith("top/scratch/warmfs-conformance-") for name in touched if name)


def test_a_declared_limit_changes_only_its_own_tests(server, gcs_options):
    server.inject(Fault(when=lambda request: "//" in (request.name or ""), status=400))
    server.inject(Fault(when=lambda request: (request.name or "").endswith("/~"), status=400))
    common = ["--scratch", "gs://bucket/tmp", "--options", json.dumps(gcs_options), "-rf", "-k"]
    common.append("doubled or write-beneath_file or names_stay_distinct and markup")
    _, out = run(*common)
    assert "2 failed, 1 passed" in out, out
    _, out = run(*common, "--limit", "no-doubled-slash", "--limit", "no-file-beside-directory")
    assert "1 failed, 2 passed" in out and "test_names_stay_distinct[markup]" in out, out


def test_a_failure_is_reported_without_the_credentials(server):
    server.grant("hunter2", "bucket", "get", "list")
    options = json.dumps({"token": "hunter2", "endpoint_url": server.url})
    code, out = run("--scratch", "gs://bucket/tmp", "--options", options, "-k", "test_ranges")
    assert (code, "1 failed" in out, "hunter2" in out) == (1, True, False), out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--scratch"),
        (["--scratch", "gs://bucket", "--options", "[]"], "JSON object"),
        (["--scratch", "gs://bucket", "--limit", "speed"], "no-doubled-slash"),
        (["--scratch", "gs://"], "name a bucket"),
        (["--scratch", "gs://missing/tmp"], "cannot use"),
    ],
)
def test_it_runs_nothing_without_a_usable_place(server, gcs_options, arguments, message):
    code, out = run("--options", json.dumps(gcs_options), *arguments)
    assert (code != 0, message in out, "Traceback" in out) == (True, True, False), out
    assert {request.method for request in server.requests} <= {"GET"}
