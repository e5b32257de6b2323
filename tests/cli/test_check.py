"""`warmfs check`: what it finds on sound stores and on broken ones, and what it leaves."""

import json
import os
import signal
from dataclasses import replace

import pytest

import warmfs
from tests.cli.processes import started
from tests.conformance import test_broken_backends as broken
from tests.support import eventually, run_script
from warmfs.cli._check import _run
from warmfs.errors import FileChangedError, UnsupportedError
from warmfs.plugins import Capability, Checksum, FileStat, Page, Plugin, PluginMetadata
from warmfs.testing import Fault, GCSServer, Link

ALWAYS = float("inf")
ALL = {f"{check.group}: {check.name}": check for check in _run.CHECKS}


class Outcome:
    def __init__(self, result):
        self.status, self.err, self.text = result.status, result.err, result.data.decode()
        self.report = json.loads(self.text)
        self.found = {f"{c['group']}: {c['name']}": c for c in self.report["checks"]}
        self.not_ok = {n: c["verdict"] for n, c in self.found.items() if c["verdict"] != "ok"}
        self.left = {each["kind"]: each["count"] for each in self.report["left"]}

    def says(self, verdict, words):
        """For a run of one check."""
        [found] = self.found.values()
        assert (found["verdict"], words in found["detail"]) == (verdict, True), found
        assert self.status == {"failed": 3, "error": 1}.get(verdict, int(bool(self.left)))


@pytest.fixture
def only(monkeypatch):
    """Leaves out the other checks, since a whole run moves 100 MiB."""
    return lambda *names: monkeypatch.setattr(_run, "CHECKS", [ALL[name] for name in names])


def words(options):
    return [f"-o{key}={value}" for key, value in options.items()]


@pytest.fixture
def on_gcs(cli, gcs_options):
    return lambda *more: Outcome(
        cli("check", "--json", "gs://bucket/a/b", *words(gcs_options), *more)
    )


@pytest.fixture
def on_s3(cli, s3):
    return lambda *more: Outcome(cli("check", "--json", "s3://bucket/a", *words(s3.options), *more))


def keep_versions(s3):
    s3.client.put_bucket_versioning(Bucket="bucket", VersioningConfiguration={"Status": "Enabled"})


def s3_contents(s3):
    listed = s3.client.list_object_versions(Bucket="bucket")
    entries = [*listed.get("Versions", ()), *listed.get("DeleteMarkers", ()), *s3.uploads("bucket")]
    return [entry["Key"] for entry in entries]


@pytest.fixture
def on_plugin(cli, tmp_path):
    def check(backend):
        plugin = warmfs.plugins.register(Plugin(PluginMetadata("mock", "1"), {"mock": backend}))
        try:
            return Outcome(cli("check", "--json", "mock://top", f"-odatabase={tmp_path}/db"))
        finally:
            warmfs.plugins.unregister(plugin)

    return check


def plugin_paths(tmp_path):
    with broken.Sound(tmp_path / "db").transaction() as db:
        return [path for (path,) in db.execute("SELECT path FROM files")]


# Sound stores


@pytest.mark.slow
def test_gcs_passes_and_only_the_scratch_prefix_is_touched(server, on_gcs):
    server.create_bucket("bucket", versioning=True)
    before = {name: server.put("bucket", name, b"mine") for name in ("a/b", "a/b/", "a/b/first")}
    outcome = on_gcs()
    assert (outcome.status, outcome.err, outcome.not_ok, outcome.left) == (0, "", {}, {})
    assert list(outcome.found) == list(ALL)
    kept = server._store.bucket("bucket").generations
    assert {name: item.generation for name, [item] in kept.items()} == before
    assert server.open_uploads == []
    prefix = outcome.report["scratch"].removeprefix("gs://bucket/")
    changes = [r.name for r in server.requests if r.method != "GET" and r.name]
    assert changes and all(name.startswith(prefix) for name in changes)


@pytest.mark.slow
def test_s3_passes_and_keeps_no_version(s3, on_s3, only):
    only(*(name for name in ALL if "in parts" not in name and "round trip" not in name))
    keep_versions(s3)
    s3.put("bucket/a/mine", b"mine")
    s3.client.create_multipart_upload(Bucket="bucket", Key="a/my-upload")
    outcome = on_s3("-olocal_expiry_check=true")
    assert (outcome.status, outcome.err, outcome.not_ok, outcome.left) == (0, "", {}, {})
    assert s3_contents(s3) == ["a/mine", "a/my-upload"]


@pytest.mark.slow
def test_a_folder_passes_without_pytest(tmp_path):
    (tmp_path / "mine").write_text("mine")
    script = """
    sys.modules["pytest"] = sys.modules["_pytest"] = None
    from warmfs.cli import main
    sys.argv[1:1] = ["check"]
    main()
    """
    lines = run_script(script, tmp_path).splitlines()
    assert lines[1].startswith(f"Checking {tmp_path}/warmfs-check-")
    assert "skipped  checksums: in parts                   local files have no checksums" in lines
    assert lines[-2:] == ["14 ok, 2 skipped.", "The scratch files have been removed."]
    assert os.listdir(tmp_path) == ["mine"]


@pytest.mark.slow
def test_what_a_plugin_lacks_is_skipped_with_the_reason(on_plugin, tmp_path):
    class Plain(broken.Sound):
        capabilities = Capability.WRITE | Capability.NO_LISTING

    outcome = on_plugin(Plain)
    reasons = [each["detail"] for each in outcome.found.values() if each["verdict"] == "skipped"]
    assert reasons == ["the backend has no if_version"] * 3 + ["the backend cannot list"] * 4
    assert (outcome.status, plugin_paths(tmp_path)) == (0, [])


def test_the_folders_that_it_causes_are_removed_and_no_others(server, on_gcs, only):
    server.create_bucket("bucket", hierarchical=True)
    server.put("bucket", "a/gone", b"")
    server.delete("bucket", "a/gone")
    only("listings: paging")
    on_gcs().says("ok", "4 pages")
    assert (server.names("bucket"), server.folders("bucket")) == ([], ["a/"])


# Broken stores


class OneVersion(broken.Sound):
    """Every content has the same version."""

    def stat(self, path, revision=None):
        return replace(super().stat(path), version="1")

    def read(self, request, sink):
        class Relabelled:
            write = sink.write

            def begin(self, stat):
                sink.begin(replace(stat, version="1"))

        super().read(replace(request, version=None), Relabelled())


class RefusesPins(broken.Sound):
    def read(self, request, sink):
        if request.version:
            raise FileChangedError(request.path)
        super().read(request, sink)


class RefusesConditions(broken.Sound):
    def open_writer(self, request):
        if request.if_version:
            raise UnsupportedError("no")
        return super().open_writer(request)


class NeverCreates(broken.Sound):
    def open_writer(self, request):
        if request.mode == "create":
            raise FileExistsError(request.path)
        return super().open_writer(request)


class RefusesTooLate(broken.Sound):
    def open_writer(self, request):
        class Writer(broken.example.SQLiteWriter):
            def commit(self):
                try:
                    super().commit()
                except FileExistsError:
                    self.request = replace(request, mode="overwrite")
                    super().commit()
                    raise

        return Writer(self, request)


class WrongChecksum(broken.Sound):
    def stat(self, path, revision=None):
        return replace(super().stat(path), checksum=Checksum("crc32", 1))


class LosesTheLastPart(broken.Sound):
    def open_writer(self, request):
        writer = super().open_writer(request)
        writer.write = lambda data: writer.spool.write(data[: 8 << 20])
        return writer


class CachesListings(broken.Sound):
    def list(self, request):
        page = super().list(request)
        return self.__dict__.setdefault("first", page) if page.entries else page


class ListsOtherVersions(broken.Sound):
    def list(self, request):
        return Page([replace(each, version="listed") for each in super().list(request).entries])


class ListsOtherSizes(broken.Sound):
    def list(self, request):
        return Page([replace(each, size=7) for each in super().list(request).entries])


class NeverEnds(broken.Sound):
    def list(self, request):
        return Page([], "more") if request.limit == 2 else super().list(request)


class RefusesPercent(broken.Sound):
    def open_writer(self, request):
        if request.path.endswith("%"):
            raise OSError("bad name")
        return super().open_writer(request)


FLAWS = [
    (OneVersion, "pinning: open file", "failed", "two versions"),
    (OneVersion, "pinning: pinned read", "failed", "keeps its version"),
    (RefusesPins, "pinning: pinned read", "failed", "refuses a read of the current version"),
    (broken.InclusiveRange, "pinning: pinned read", "failed", "wrong bytes"),
    (broken.Unpinned, "pinning: pinned read", "warning", "ignores the version"),
    (broken.ChecksCreateAtOpen, "conditions: create, one request", "failed", "when a write starts"),
    (NeverCreates, "conditions: create, one request", "failed", "nothing is in the way"),
    (RefusesTooLate, "conditions: create, one request", "failed", "not what the store has done"),
    (broken.IgnoresIfVersion, "conditions: if_version, one request", "failed", "can overwrite"),
    (broken.IgnoresIfVersion, "conditions: if_version, deleted file", "failed", "can undo"),
    (RefusesConditions, "conditions: if_version, in parts", "warning", "UnsupportedError"),
    (WrongChecksum, "checksums: one request", "failed", "CRC32 is wrong"),
    (WrongChecksum, "checksums: in parts", "failed", "CRC32 is wrong"),
    (broken.Sound, "checksums: one request", "warning", "unverified"),
    (LosesTheLastPart, "parts: round trip", "failed", "other bytes"),
    (broken.PublishesEarly, "parts: before the commit", "failed", "half of it"),
    (broken.PublishesEarly, "parts: abort", "failed", "changes the file"),
    (CachesListings, "listings: after a write", "failed", "replaced file"),
    (broken.FirstPageOnly, "listings: paging", "failed", "2 names for 7 files"),
    (NeverEnds, "listings: paging", "error", "does not end"),
    (broken.Sound, "listings: paging", "skipped", "one page"),
    (ListsOtherVersions, "listings: agreement with stat", "failed", "version"),
    (ListsOtherSizes, "listings: agreement with stat", "failed", "size"),
    (broken.DecodesNames, "listings: awkward names", "failed", "'a b', 'a%20b', 'a%2Fb'"),
    (RefusesPercent, "listings: awkward names", "warning", "'100%'"),
]


@pytest.mark.parametrize(("backend", "name", "verdict", "said"), FLAWS)
def test_each_flaw_is_found(on_plugin, only, tmp_path, backend, name, verdict, said):
    only(name)
    on_plugin(backend).says(verdict, said)
    assert plugin_paths(tmp_path) == []


@pytest.mark.slow
def test_a_store_like_ceph_is_caught_although_warmfs_checks_conditions_itself(s3, on_s3, only):
    s3.like_ceph = True
    only(*(name for name in ALL if name.startswith("conditions")), "checksums: one request")
    outcome = on_s3()
    assert outcome.not_ok == {
        "conditions: create, in parts": "failed",
        "conditions: if_version, in parts": "failed",
        "checksums: one request": "warning",
    }
    assert outcome.found["conditions: create, in parts"]["detail"] == (
        'the store ignores If-None-Match, so mode "x" can overwrite another\'s write without an '
        "error. warmfs looks first, which catches all but a race. Do not build a lock on it"
    )
    assert (outcome.status, s3_contents(s3)) == (3, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "header", "verdict", "said"),
    [
        ("conditions: create, one request", "if-none-match", "failed", "ignores If-None-Match"),
        ("conditions: if_version, one request", "if-match", "failed", "ignores If-Match"),
        ("conditions: if_version, deleted file", "if-match", "failed", "undo another's delete"),
        ("pinning: pinned read", "if-match", "warning", "ignores the version"),
    ],
)
def test_an_s3_store_that_ignores_a_header(s3, on_s3, only, name, header, verdict, said):
    s3.ignored_headers = [header]
    only(name)
    on_s3().says(verdict, said)


@pytest.mark.parametrize(
    ("name", "verdict", "said"),
    [
        ("conditions: create, in parts", "failed", "ignores the condition"),
        ("conditions: if_version, one request", "failed", "ignores the condition"),
        ("pinning: pinned read", "warning", "ignores the version"),
    ],
)
def test_a_gcs_store_that_ignores_preconditions(server, on_gcs, only, name, verdict, said):
    server.inject(Fault(before=lambda request: request.query.pop("ifGenerationMatch", None)))
    only(name)
    on_gcs().says(verdict, said)


def test_bytes_that_are_damaged_on_their_way(server, on_gcs, only):
    server.inject(Fault(kind="download", flip_bit=True))
    only("checksums: one request")
    on_gcs().says("failed", "other bytes")


def test_parts_that_show_before_the_commit(server, on_gcs, only):
    server.inject(Fault(kind="multipart_part", before=lambda r: server.put(r.bucket, r.name, b"")))
    only("parts: before the commit")
    on_gcs().says("failed", "before its commit")


def test_an_upload_that_cannot_be_cancelled(server, on_gcs, only):
    server.inject(Fault(kind="multipart_abort", status=403))
    only("parts: abort")
    (outcome := on_gcs()).says("failed", "parts stay")
    assert (outcome.left, len(server.open_uploads)) == ({"unfinished upload": 1}, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("times", "left"), [(1, {}), (ALWAYS, {"unfinished upload": 1})])
def test_an_abort_that_the_store_only_acknowledges(s3, on_s3, only, times, left):
    s3.fail("DELETE", when=lambda seen: "uploadId" in seen.query, status=204, times=times)
    only("parts: abort")
    (outcome := on_s3()).says("failed", "keeps the parts")
    assert (outcome.left, len(s3.uploads("bucket"))) == (left, len(left))


@pytest.mark.slow
def test_an_abort_is_not_called_clean_if_uploads_cannot_be_listed(s3, on_s3, only):
    s3.allow = lambda seen: not (seen.method == "GET" and "uploads" in seen.query)
    only("parts: abort")
    on_s3().says("warning", "cannot be listed")


# Errors, and what is left


def test_an_error_spoils_one_check_and_leaves_nothing(server, on_gcs, only):
    server.inject(Fault(kind="multipart_part", status=400))
    only("parts: round trip", "pinning: pinned read")
    outcome = on_gcs()
    assert (outcome.status, outcome.not_ok, len(outcome.found)) == (
        1,
        {"parts: round trip": "error"},
        2,
    )
    assert (server.names("bucket"), server.open_uploads) == ([], [])


def test_files_that_may_not_be_deleted_are_reported(server, cli, gcs_options, only):
    server.inject(Fault(kind="delete", status=403))
    only("checksums: one request")
    result = cli("check", "gs://bucket", *words(gcs_options))
    prefix = server.names("bucket")[0].partition("/")[0]
    last = result.data.decode().splitlines()[-1]
    assert last.startswith(f"Could not remove 2 files of gs://bucket/{prefix}/: ")
    assert (result.status, len(server.names("bucket")), "403" in last) == (1, 2, True)


def test_a_delete_that_does_nothing_is_noticed(on_plugin, only):
    only()
    outcome = on_plugin(broken.DeletesNothing)
    assert (outcome.status, outcome.left) == (1, {"file": 1})


def test_old_versions_that_stay_are_reported(server, on_gcs, only):
    server.create_bucket("bucket", versioning=True)
    server.inject(Fault(kind="delete", when=lambda r: "generation" in r.query, status=403))
    only("pinning: pinned read")
    outcome = on_gcs()
    assert (outcome.status, outcome.left) == (1, {"old version": 3})


@pytest.mark.slow
def test_versions_that_cannot_be_listed_are_a_note(s3, on_s3, only):
    s3.allow = lambda seen: "versions" not in seen.query
    only()
    outcome = on_s3()
    [note] = outcome.report["notes"]
    assert (outcome.status, note.startswith("could not look for old versions")) == (0, True)


def test_a_faulty_listing_makes_it_delete_nothing_outside(on_plugin, only, tmp_path):
    deleted = []

    class Strays(broken.Sound):
        def list(self, request):
            strays = [FileStat("top/mine"), FileStat(f"{request.path}/../mine")]
            return Page([*super().list(request).entries, *strays])

        def delete(self, path, revision=None):
            deleted.append(path)
            super().delete(path)

    only()
    outcome = on_plugin(Strays)
    assert deleted == [outcome.report["scratch"].removeprefix("mock://") + "first"]


@pytest.mark.slow
def test_a_store_that_stops_answering_is_given_up(server, on_gcs, only):
    server.inject(Fault(kind="upload", times=1))
    server.inject(Fault(kind=["upload", "delete"], status=503))
    only("pinning: open file", "pinning: pinned read", "listings: paging")
    outcome = on_gcs("-otimeout=0.2")
    assert list(outcome.not_ok.values()) == ["error", "error", "skipped"]
    assert (outcome.status, outcome.left) == (1, {"file": 3})
    assert len({r.name for r in server.requests if r.kind == "delete"}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_an_upload_leaves_nothing(number):
    with GCSServer(Link(0, 20e6, 20e6)) as server:
        server.create_bucket("bucket")
        with started("check", "gs://bucket", server=server, text=True) as process:
            eventually(lambda: any("parts" in name for _, name in server.open_uploads), 60)
            process.send_signal(number)
            output, errors = process.communicate(timeout=120)
        assert (process.returncode, server.names("bucket"), server.open_uploads) == (
            -number,
            [],
            [],
        )
    assert output.endswith(" not run.\nThe scratch files have been removed.\n")
    assert errors.startswith("warmfs: removing gs://bucket/warmfs-check-")


# What it refuses


def test_a_read_only_backend_is_refused_without_a_request(cli, server):
    address = server.url.removeprefix("http://")
    assert cli("check", f"http://me:hunter2@{address}/d?sig=hunter2").failure() == (
        f"http://{address}/d?sig=...: check has to write, and the http backend is read-only"
    )
    assert server.requests == []


def test_places_that_cannot_be_written(cli, server, gcs_options, tmp_path):
    def failure(url):
        result = cli("check", url, *words(gcs_options if "://" in url else {}))
        assert b"remove" not in result.data
        return result.failure()

    assert failure("gs://") == "gs://: name a bucket"
    assert failure("gs://absent").startswith("cannot write to gs://absent/warmfs-check-")
    assert failure(f"{tmp_path}/absent").endswith("No such file or directory")
    server.grant(None, "bucket", "get", "list")
    assert failure("gs://bucket").startswith("cannot write to gs://bucket/warmfs-check-")
    assert os.listdir(tmp_path) == []


# Secrets


@pytest.mark.slow
@pytest.mark.parametrize("source", ["options", "environment", "profile"])
@pytest.mark.parametrize("start", [0, 1], ids=["at the first write", "later"])
def test_keys_that_the_store_quotes_are_masked(s3, cli, only, monkeypatch, tmp_path, source, start):
    keys = {"key": "wombat", "secret": "numbat", "token": "quokka"}
    names = {"key": "access_key_id", "secret": "secret_access_key", "token": "session_token"}
    s3.secrets["wombat"] = "numbat"
    options = {"endpoint_url": s3.url}
    if source == "options":
        options |= keys
    elif source == "environment":
        for name, value in keys.items():
            monkeypatch.setenv(f"AWS_{names[name].upper()}", value)
    else:
        lines = ["[zoo]", *(f"aws_{names[name]} = {value}" for name, value in keys.items())]
        (tmp_path / "keys").write_text("\n".join(lines))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
        options["profile"] = "zoo"

    def quote_the_request(response):
        sent = s3.log[-1].headers
        message = f"Who is wombat with quokka? You sent {sent['authorization']}"
        response.set_data(f"<Error><Code>AccessDenied</Code><Message>{message}</Message></Error>")

    s3.fail("PUT", times=start)
    s3.fail("PUT", status=403, edit=quote_the_request, times=ALWAYS)
    only("pinning: pinned read")
    result = cli("check", "s3://bucket", *words(options))
    printed = " ".join((result.data.decode() + result.err).split())
    assert "Who is *** with ***?" in printed
    signatures = [seen.headers["authorization"].rpartition("=")[2] for seen in s3.log]
    assert [secret for secret in (*keys.values(), *signatures) if secret in printed] == []


def test_a_logged_warning_is_masked_too(server, on_gcs, only, monkeypatch):
    monkeypatch.setattr(
        "warmfs.testing._server._messages.escape", lambda text: f"{text} for wombat"
    )
    server.inject(Fault(kind="multipart_abort", status=403))
    only("parts: abort")
    outcome = on_gcs("-otoken=wombat")
    assert ("for ***" in outcome.text, "wombat" in outcome.text + outcome.err) == (True, False)


def test_a_password_in_the_url_is_not_printed(cli, s3):
    result = cli("check", "s3://wombat:num/bat@bucket/a", *words(s3.options))
    printed = result.data.decode() + result.failure()
    assert [word for word in ("wombat", "num", "bat") if word in printed] == []
