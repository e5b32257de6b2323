"""The suite can fail: each flaw put into the example plugin is caught, by the test meant for it."""

import importlib.util
import os
import re
from dataclasses import replace
from urllib.parse import unquote

import pytest

import warmfs
from tests.support import ROOT, start_script
from warmfs.plugins import Capability, Page, Plugin, PluginMetadata

pytestmark = pytest.mark.slow

spec = importlib.util.spec_from_file_location(
    "example", ROOT / "examples/warmfs-sqlite/warmfs_sqlite.py"
)
spec.loader.exec_module(example := importlib.util.module_from_spec(spec))


class Sound(example.SQLiteBackend):
    pass


class Unpinned(Sound):
    def read(self, request, sink):
        super().read(replace(request, version=None), sink)


class InclusiveRange(Sound):
    def read(self, request, sink):
        super().read(replace(request, stop=request.stop + 1), sink)


class VersionedBySize(Sound):
    def stat(self, path, revision=None):
        stat = super().stat(path)
        return replace(stat, version=str(stat.size))


class FirstPageOnly(Sound):
    def list(self, request):
        return Page(super().list(request).entries[: request.limit])


class DecodesNames(Sound):
    def open_writer(self, request):
        return super().open_writer(replace(request, path=unquote(request.path)))


class WrongError(Sound):
    def stat(self, path, revision=None):
        try:
            return super().stat(path)
        except FileNotFoundError:
            raise OSError(path) from None


class DeletesNothing(Sound):
    def delete(self, path, revision=None):
        self.stat(path)


class EagerWriter(example.SQLiteWriter):
    def write(self, data):
        super().write(data)
        self.publish()


class PublishesEarly(Sound):
    def open_writer(self, request):
        return EagerWriter(self, request)


class StubbornWriter(example.SQLiteWriter):
    def abort(self):
        self.commit()


class PublishesOnAbort(Sound):
    def open_writer(self, request):
        return StubbornWriter(self, request)


class ChecksCreateAtOpen(Sound):
    def open_writer(self, request):
        with self.transaction() as db:
            if request.mode == "create" and example.find(db, request.path)[1]:
                raise FileExistsError(request.path)
        return super().open_writer(replace(request, mode="overwrite"))


class IgnoresIfVersion(Sound):
    def open_writer(self, request):
        return super().open_writer(replace(request, if_version=None))


class AppendOverwrites(Sound):
    capabilities = Sound.capabilities | Capability.APPEND


class FlatRecursion(Sound):
    capabilities = Sound.capabilities | Capability.RECURSIVE_LIST


class CopiesAnyVersion(Sound):
    capabilities = Sound.capabilities | Capability.COPY

    def copy(self, source, target, revision=None):
        with self.transaction("IMMEDIATE") as db:
            query = "REPLACE INTO files SELECT ?, version, data FROM files WHERE path = ?"
            db.execute(query, [target.path, source.path])


CAUGHT_BY = {
    Unpinned: "test_a_replaced_version_is_never_read",
    InclusiveRange: "test_ranges",
    VersionedBySize: "test_each_content_has_its_own_version",
    FirstPageOnly: "test_the_pages_hold_every_child[1]",
    DecodesNames: "test_names_stay_distinct[escapes]",
    WrongError: "test_operation[info-missing]",
    DeletesNothing: "test_operation[rm_file-file]",
    PublishesEarly: "test_only_the_close_publishes[small]",
    PublishesOnAbort: "test_an_abort_leaves_what_was_there[small]",
    ChecksCreateAtOpen: "test_create_is_decided_at_the_commit[small]",
    IgnoresIfVersion: "test_if_version_is_decided_at_the_commit[small]",
    AppendOverwrites: "test_an_append_lands_at_the_end_as_it_is_by_then",
    FlatRecursion: "test_a_recursive_listing[None]",
    CopiesAnyVersion: "test_a_copy_is_of_one_version",
}


class ReadOnly(Sound):
    capabilities = Capability.NONE


class Subject(warmfs.testing.BackendConformance):
    @pytest.fixture
    def url(self):
        backend = {"subject": self.backend}
        plugin = warmfs.plugins.register(Plugin(PluginMetadata("subject", "1"), backend))
        yield "subject://tests"
        warmfs.plugins.unregister(plugin)

    @pytest.fixture
    def storage_options(self, tmp_path):
        return {"database": tmp_path / "files.db"}


class ReadOnlySubject(Subject):
    backend = ReadOnly

    @pytest.fixture
    def put_file(self, storage_options):
        def put(path, data):
            writer = Sound(**storage_options).open_writer(warmfs.plugins.WriteRequest(path))
            writer.write(memoryview(data))
            writer.commit()

        return put


def run_suite(folder, classes, tests=("",)):
    """What pytest prints. `classes` are lines of a test module."""
    module = folder / "test_subjects.py"
    module.write_text("\n".join(["import tests.conformance.test_broken_backends as m", *classes]))
    process = start_script(
        "import pytest; pytest.main(sys.argv[1:])",
        *("-c", os.devnull, "--rootdir", folder, "-q", "-rfEs", "--tb=no"),
        *("-o", "markers=slow"),  # This module is imported there.
        *(f"{module}{test}" for test in tests),
    )
    return "".join(process.communicate(timeout=170))


def test_each_flaw_is_caught(tmp_path):
    names = [backend.__name__ for backend in (Sound, *CAUGHT_BY)]
    classes = [f"class Test{name}(m.Subject): backend = m.{name}" for name in names]
    flawed = [f"::Test{flaw.__name__}::{test}" for flaw, test in CAUGHT_BY.items()]
    out = run_suite(tmp_path, classes, flawed + [f"::TestSound::{t}" for t in CAUGHT_BY.values()])
    failed = [line.split()[1] for line in out.splitlines() if line.startswith("FAILED")]
    assert sorted(name.partition(".py")[2] for name in failed) == sorted(flawed), out
    assert "11 passed, 3 skipped" in out


def test_a_read_only_backend_passes_what_it_declares(tmp_path):
    out = run_suite(tmp_path, ["class TestReadOnly(m.ReadOnlySubject): pass"])
    assert re.search(r"^[5-9]\d passed, \d+ skipped in", out, re.MULTILINE), out
