"""Freeing what warmfs hands out runs no Python code, in which a Ctrl-C would be lost."""

import ctypes
import gc
import mmap
import os
import sys
import weakref

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from google.auth.credentials import AnonymousCredentials

import warmfs
from tests.support import MIB
from warmfs._util.freeing import random_name, when_freed
from warmfs.checkpoint._arrays import allocate
from warmfs.filesystems.gcs._backend import GCSBackend
from warmfs.filesystems.http._spool import Spool
from warmfs.plugins import FileStat

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="pages are dropped at once on Linux")


def python_calls_in_freeing(holder):
    """The functions that run when this list, the last to hold its item, is emptied."""
    reference, called = weakref.ref(holder[0]), []

    def profile(frame, event, argument):
        if event == "call":
            called.append(frame.f_code.co_qualname)

    try:
        gc.disable()  # Or other tests' garbage could be finalised meanwhile.
        sys.setprofile(profile)
        holder.clear()
    finally:
        sys.setprofile(None)
        gc.enable()
    assert reference() is None
    return called


class Thing:
    pass


def test_the_function_is_called_once_and_then_forgotten():
    holder, argument, calls = [Thing()], Thing(), []
    when_freed(holder[0], calls.append, argument)
    assert calls == []
    assert (python_calls_in_freeing(holder), calls) == ([], [argument])
    reference = weakref.ref(argument)
    del argument, calls[:]
    assert reference() is None


def test_a_name_lasts_as_long_as_its_object_though_its_id_is_used_again():
    thing = Thing()
    names = {random_name(Thing()) for _ in range(100)} | {random_name(thing) for _ in range(2)}
    assert len(names) == 101


@on_linux
def test_a_tensor_gives_back_its_own_pages():
    first, *holder, last = allocate([((MIB + 1,), np.dtype("uint8"))] * 3)
    first[:] = holder[0][:] = last[:] = 7
    address = holder[0].ctypes.data
    assert python_calls_in_freeing(holder) == []
    assert ctypes.string_at(address, MIB + 1) == bytes(MIB + 1)
    assert first.tobytes() == last.tobytes() == b"\7" * (MIB + 1)


@on_linux
def test_a_tensor_with_locked_pages_is_freed_silently(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (dropped := []).append)
    *holder, last = allocate([((MIB,), np.dtype("uint8"))] * 2)
    mapping = weakref.ref(last.base.base.obj)
    page = ctypes.c_void_p(holder[0].ctypes.data), ctypes.c_size_t(mmap.PAGESIZE)
    assert ctypes.CDLL(None).mlock(*page) == 0
    assert (python_calls_in_freeing(holder), dropped) == ([], [])
    del last
    assert mapping() is None


def test_a_wrapped_filesystem():
    holder = [MemoryFileSystem(skip_instance_cache=True)]
    warmfs.wrap(holder[0])
    gc.collect()
    assert python_calls_in_freeing(holder) == []


def test_googles_credentials(server):
    class Credentials(AnonymousCredentials):
        pass

    holder = [Credentials()]
    identities = {GCSBackend(token=holder[0], endpoint_url=server.url).identity() for _ in "12"}
    gc.collect()
    assert (len(identities), python_calls_in_freeing(holder)) == (1, [])


@pytest.mark.filterwarnings("error")
def test_the_copy_of_a_file_without_ranges():
    holder = [Spool(FileStat("file", 4, "1"))]
    holder[0].fill(iter([b"data"]), None, lambda: None)
    descriptor = holder[0]._file.fileno()
    link = os.path.realpath(f"/dev/fd/{descriptor}")
    assert python_calls_in_freeing(holder) == []
    assert sys.platform != "linux" or os.path.realpath(f"/dev/fd/{descriptor}") != link
