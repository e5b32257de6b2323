"""Every attribute and keyword of gcsfs and s3fs has its place in docs/migrating.md.

The libraries are inspected, so nothing that they add goes unnoticed. In any release but the one
that was reviewed, a new name is only a warning, so that their next release cannot fail this suite.
"""

import importlib
import inspect
import io
import warnings
from fnmatch import fnmatchcase

import fsspec
import pytest
from packaging.version import Version

from tests.front.migrating import names
from tests.stores import fresh_warmfs  # noqa: F401

REVIEWED = {"gcsfs": "2026.12.0", "s3fs": "2026.9.0", "fsspec": "2026.9.0"}


class Peer:
    def __init__(self, store):
        self.store, self.scheme = store, store.scheme
        self.module = pytest.importorskip("gcsfs" if store.scheme == "gs" else "s3fs")
        core = self.module.core
        if store.scheme == "gs":
            self.classes, self.file_class = [core.GCSFileSystem], core.GCSFile
            # This one is only inspected, since its instances look for Google's gRPC service.
            if importlib.util.find_spec("gcsfs.extended_gcsfs"):
                extended = importlib.import_module("gcsfs.extended_gcsfs")
                self.classes.append(extended.ExtendedGcsFileSystem)
        else:
            self.classes, self.file_class = [core.S3FileSystem], core.S3File
        self.fs = self.classes[0](**store.options)

    def undocumented(self, found, heading):
        patterns = [each for row in names(heading, self.scheme).values() for each in row]
        return {name for name in found if not any(fnmatchcase(name, each) for each in patterns)}

    def expect_none(self, unreviewed):
        modules = (self.module, fsspec)
        if all(Version(m.__version__) == Version(REVIEWED[m.__name__]) for m in modules):
            assert not unreviewed
        elif unreviewed:
            warnings.warn(f"review {self.module.__name__}'s {sorted(unreviewed)}", stacklevel=2)

    def methods(self):
        """The name and the parameters of each public method that warmfs has too."""
        ours = self.store.fs
        for name in sorted(public(self.fs) & public(ours)):
            method = inspect.getattr_static(self.fs, name)
            if inspect.isroutine(method) and inspect.isroutine(getattr(type(ours), name, None)):
                yield name, parameters(getattr(self.fs, name))


@pytest.fixture
def peer(object_store):
    return Peer(object_store)


def public(thing):
    return {name for name in dir(thing) if name[0] != "_"}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [each.name for each in found if each.kind not in variable and each.name != "self"]


def test_storage_options(peer):
    found = {name for cls in peer.classes for name in parameters(cls.__init__)}
    peer.expect_none(peer.undocumented(found, "Options"))
    theirs, ours = parameters(peer.classes[0].__init__), peer.store.fs._positional_options
    peer.expect_none({a for a, b in zip(theirs, ours, strict=False) if a != b})


def test_attributes(peer):
    found = public(peer.fs).union(*map(public, peer.classes)) - public(fsspec.AbstractFileSystem())
    peer.expect_none(peer.undocumented(found, "Attributes and methods"))


def test_keywords(peer):
    unreviewed = set()
    for name, theirs in peer.methods():
        method = getattr(peer.store.fs, name)
        signature = inspect.signature(method).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.values())
        for cls in peer.classes[1:]:
            if inspect.iscoroutinefunction(twin := getattr(cls, f"_{name}", None)):
                theirs = theirs + parameters(twin)
        others = set(theirs) - signature.keys() - set(getattr(method, "other_names", ()))
        if name != "close_session":  # It does nothing, whatever it is given.
            unknown = peer.undocumented(others, "Keywords of a call") if takes_any else others
            unreviewed |= {f"{name}({each}=)" for each in unknown}
    # The first parameter of a file is its filesystem.
    opening = {*parameters(peer.fs._open), *parameters(peer.file_class.__init__)[1:]}
    opening -= set(parameters(peer.store.fs._open))
    peer.expect_none(unreviewed | peer.undocumented(opening, "Keywords of a call"))


def test_positional_arguments(peer):
    # `cat_file` sorts its arguments out itself, and `filelist` is another name for `paths`. The
    # methods of sessions take any arguments.
    by_hand = {"cat_file", "merge", "connect", "close_session", "set_session"}
    unreviewed = set()
    for name, theirs in peer.methods():
        method = getattr(peer.store.fs, name)
        orders = parameters(method), getattr(method, "other_order", [])
        if name not in by_hand and not any(order[: len(theirs)] == theirs for order in orders):
            unreviewed.add(name)
    peer.expect_none(unreviewed)


def test_attributes_of_files(peer):
    found = set()
    for mode in ("wb", "rb"):
        with peer.fs.open(peer.store / "f", mode) as file:
            found |= public(file) - public(io.BufferedIOBase)
    peer.expect_none(peer.undocumented(found, "Files"))


def test_the_filesystem_has_what_the_page_says(object_store):
    fs = object_store.fs
    for row, listed in names("Attributes and methods", object_store.scheme).items():
        assert listed
        for name in listed:
            if row == "Missing":
                assert not hasattr(fs, name), name
            else:
                assert name in dir(fs), name
            if row == "Can be read and changed":  # A plain attribute would be accepted and ignored.
                assert hasattr(getattr(type(fs), name), "__set__"), name


def test_files_have_what_the_page_says(object_store):
    expected = {
        "On every file": (True, True),
        "Only when writing": (True, False),
        "Only when reading": (False, True),
        "Missing, and without effect if set": (False, False),
    }
    object_store.put("f", b"")
    fs, path = object_store.fs, object_store / "f"
    with fs.open(path, "wb") as writer, fs.open(path) as reader:
        for row, listed in names("Files", object_store.scheme).items():
            for name in listed:
                assert (hasattr(writer, name), hasattr(reader, name)) == expected[row], name
