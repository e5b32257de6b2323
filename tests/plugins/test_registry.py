import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import EntryPoint

import pytest

from warmfs import plugins
from warmfs.errors import PluginError
from warmfs.plugins import Backend, Capability, Plugin, PluginMetadata, Writer
from warmfs.plugins._registry import Registry
from warmfs.plugins.abi import Version, Versions


class Reader(Backend):
    def stat(self, path, revision=None): ...
    def list(self, request): ...
    def read(self, request, sink): ...


def make(name, *schemes, backend=Reader, **versions):
    return Plugin(
        PluginMetadata(name, "1.0"), dict.fromkeys(schemes, backend), Versions(**versions)
    )


def declaring(capabilities, **members):
    return type("Declaring", (Reader,), {"capabilities": capabilities, **members})


def source(name, *schemes):
    return (
        "from warmfs.plugins import *\n"
        "class Store(Backend):\n"
        "    stat = list = read = lambda *args: None\n"
        f"plugin = Plugin(PluginMetadata({name!r}, '1'), dict.fromkeys({schemes!r}, Store))\n"
    )


@pytest.fixture
def registry():
    return Registry(discover=list)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Builds a registry whose entry point `x` names the module `installed_x`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def build(**modules):
        for name, text in modules.items():
            (tmp_path / f"installed_{name}.py").write_text(text)
        return Registry(lambda: [EntryPoint(n, f"installed_{n}:plugin", "") for n in modules])

    yield build
    for name in imported():
        del sys.modules[name]


def imported():
    return sorted(name for name in sys.modules if name.startswith("installed_"))


@pytest.mark.parametrize("group", Versions._fields)
def test_another_abi_is_refused_naming_the_plugin_and_both_numbers(registry, group):
    with pytest.raises(PluginError, match=f"'odd'.*{group} ABI 7.*ABI 1"):
        registry.register(make("odd", "x", **{group: Version(abi=7, api=1)}))
    assert registry.schemes() == []


@pytest.mark.parametrize("api", [0, 3])
def test_another_api_warns_and_drops_what_is_absent(registry, api):
    backend = declaring(Capability.COPY | Capability.SIGN, sign=lambda *a: "", teleport=print)
    with pytest.warns(RuntimeWarning, match=f"'odd'.*filesystem API {api}.*API 2"):
        registry.register(make("odd", "x", backend=backend, filesystem=Version(1, api)))
    assert registry.lookup("x").capabilities == Capability.SIGN


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("api", "implied"), [(1, {}), (2, {"account": "a/b"})])
def test_an_earlier_api_loads_quietly_and_keeps_its_own_names(registry, api, implied):
    method = staticmethod(lambda path: {"account": path})
    backend = declaring(Capability.NONE, options_from_url=method)
    registry.register(make("old", "x", backend=backend, filesystem=Version(1, api)))
    assert registry.lookup("x").options_from_url("a/b") == implied


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", ["http", "https", None])
def test_a_plugin_keeps_a_scheme_that_a_later_built_in_one_serves(install, first):
    theirs = install(http=source("theirs", "http"))._discover()
    ours = [EntryPoint(name, "warmfs.filesystems.http:plugin", "") for name in ("http", "https")]
    registry = Registry(lambda: [*ours, *theirs])
    if first:
        registry.lookup(first)
    assert registry.lookup("http").plugin.metadata.name == "theirs"
    mine = registry.register(make("mine", "https"))
    assert registry.lookup("https").plugin is mine
    registry.unregister(mine)
    assert registry.lookup("https").plugin.metadata.name == "http"
    assert [status.error for status in registry.describe()] == [None, None]


def test_only_a_backend_that_cannot_list_may_lack_list(registry):
    with pytest.raises(PluginError, match="required list"):
        registry.register(make("odd", "x", backend=declaring(Capability.NONE, list=None)))
    registry.register(make("odd", "x", backend=declaring(Capability.NO_LISTING, list=None)))
    assert registry.schemes() == ["x"]


def test_write_modes_go_when_write_does(registry):
    backend = declaring(Capability.WRITE | Capability.APPEND | Capability.LOCAL)
    with pytest.warns(RuntimeWarning):
        registry.register(make("odd", "x", backend=backend, writer=Version(1, 2)))
    assert registry.lookup("x").capabilities == Capability.LOCAL


def test_another_api_excuses_only_its_own_group(registry):
    plugin = make("odd", "x", backend=declaring(Capability.COPY), writer=Version(1, 2))
    with pytest.raises(PluginError, match="declares COPY but lacks copy"):
        registry.register(plugin)


class NoAbort(Writer):
    def write(self, data): ...
    def commit(self): ...


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (Backend, "required stat, list, read"),
        (declaring(Capability.NONE, read=None), "required read"),
        (declaring(Capability.WRITE), "open_writer, delete, a writer_class"),
        (
            declaring(Capability.WRITE, open_writer=print, delete=print, writer_class=NoAbort),
            "lacks NoAbort.abort",
        ),
        (declaring(Capability.APPEND), "APPEND without WRITE"),
        (declaring(Capability.MARKERS), "make_directory, remove_directory"),
        (declaring(Capability.REVISIONS), "split_revision"),
        (declaring(Capability.MEMORY_REGION), "map_region"),
        (declaring({"write"}), "not a Capability"),
        (Reader(), "not a subclass of Backend"),
    ],
)
def test_one_bad_backend_refuses_the_whole_plugin(registry, backend, reason):
    with pytest.raises(PluginError, match=reason):
        registry.register(Plugin(PluginMetadata("p", "1"), {"good": Reader, "bad": backend}))
    assert registry.schemes() == []


def test_read_only_directories_need_no_operations(registry):
    registry.register(make("p", "x", backend=declaring(Capability.DIRECTORIES)))
    assert registry.lookup("x").capabilities == Capability.DIRECTORIES


@pytest.mark.parametrize("scheme", ["", "Up", "a-b", "1a", "a\n", None])
def test_bad_schemes_are_refused(registry, scheme):
    with pytest.raises(PluginError, match="scheme"):
        registry.register(make("p", scheme))


def test_registering_again_does_nothing(registry):
    events = []
    registry.register(make("p", "x", "y"))
    first = registry.lookup("x")
    registry.watch(lambda *event: events.append(event))
    registry.register(make("p", "x", "y"))
    registry.register(make("p", "x", "y"), replace=True)
    assert {first: 1}[registry.lookup("x")] == 1
    assert events == []


def test_a_taken_scheme_needs_replace_and_returns_on_removal(registry):
    old, new, events = make("old", "x", "y"), make("new", "w", "x"), []
    registry.register(old)
    registry.watch(lambda *event: events.append(event))
    with pytest.raises(PluginError, match="'new'.*'old'.*'x'.*replace=True"):
        registry.register(new)
    assert (registry.schemes(), events) == (["x", "y"], [])

    registry.register(new, replace=True)
    assert [registry.lookup(scheme).plugin for scheme in "wxy"] == [new, new, old]
    assert [status.schemes for status in registry.describe()] == [("w", "x"), ("y",)]
    registry.unregister("new")
    assert registry.lookup("x").plugin is old
    assert events == [("w", True), ("x", True), ("w", False), ("x", True)]
    with pytest.raises(PluginError, match="'new'.* is not registered"):
        registry.unregister(new)


def test_a_file_is_run_once_unless_replaced(registry, tmp_path):
    path = tmp_path / "store.py"
    path.write_text(source("v1", "x"))
    first = registry.register(path)
    path.write_text(source("v2", "x"))
    assert registry.register(f"{tmp_path}/./store.py") is first
    registry.register(path, replace=True)
    assert registry.lookup("x").plugin.metadata.name == "v2"


@pytest.mark.parametrize(
    ("text", "reason"),
    [(None, "No such file"), ("1 +", "SyntaxError"), ("", "must define"), ("exit(3)", "Exit")],
)
def test_a_bad_file_is_named(registry, tmp_path, text, reason):
    path = tmp_path / "store.py"
    if text is not None:
        path.write_text(text)
    with pytest.raises(PluginError, match=f"store.py.*{reason}"):
        registry.register(path)


def test_discovery_imports_only_what_is_wanted(install):
    registry = install(a=source("A", "a"), b=source("B", "b", "extra"))
    assert (registry.known_schemes(), imported()) == (["a", "b"], [])
    assert registry.lookup("a").plugin.metadata.name == "A"
    assert imported() == ["installed_a"]
    assert registry.lookup("extra").plugin.metadata.name == "B"
    with pytest.raises(PluginError, match="'nope'.*: a, b, extra$"):
        registry.lookup("nope")


def test_a_broken_plugin_stops_no_other(install):
    registry = install(bad="import missing_dependency", good=source("Good", "good"))
    assert registry.schemes() == ["good"]
    with pytest.raises(PluginError, match="'bad'.*missing_dependency"):
        registry.lookup("bad")
    good, bad = registry.describe()
    assert (good.metadata.name, good.versions, good.error) == ("Good", Versions(), None)
    assert good.capabilities == {"good": Capability.NONE}
    assert bad.schemes == ("bad",)
    assert "missing_dependency" in bad.error


def test_an_installed_scheme_is_taken_before_it_is_imported(install):
    registry = install(a=source("A", "a"), greedy=source("Greedy", "greedy", "a"))
    with pytest.raises(PluginError, match="'A' 1 already serves"):
        registry.lookup("greedy")
    with pytest.raises(PluginError, match="'A' 1 already serves"):
        install(a=source("A", "a")).register(make("mine", "a"))


def test_a_removed_installed_plugin_stays_removed(install):
    registry = install(a=source("A", "a"))
    registry.unregister("A")
    assert registry.known_schemes() == registry.schemes() == []
    registry.register(sys.modules["installed_a"].plugin)
    assert registry.schemes() == ["a"]


def test_threads_get_one_registration(install):
    registry = install(a="import time; time.sleep(0.05)\n" + source("A", "a"))
    barrier, events = threading.Barrier(8), []
    registry.watch(lambda *event: events.append(event))

    def look(_):
        barrier.wait()
        return registry.lookup("a")

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(look, range(8)))) == 1
    assert events == [("a", True)]


def test_a_child_forked_under_the_lock_can_register(registry):
    with registry._lock, warnings.catch_warnings(action="ignore"):
        if (pid := os.fork()) == 0:
            try:
                os._exit(int(registry._lock.locked() or not registry.register(make("p", "x"))))
            finally:
                os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0


def test_the_public_functions_use_the_process_registry():
    plugin = plugins.register(make("passing", "passing"))
    try:
        assert "passing" in plugins.schemes()
        assert plugin.metadata in [status.metadata for status in plugins.describe()]
    finally:
        plugins.unregister(plugin)
    assert "passing" not in plugins.schemes()


def test_the_built_in_plugins_arrive_lazily():
    script = """
import sys
from warmfs.plugins._registry import registry
assert {"file", "gs", "gcs", "s3", "s3a"} <= set(registry.known_schemes())
assert "warmfs.filesystems.s3" not in sys.modules
assert registry.lookup("s3") is registry.lookup("s3a")
assert not {"boto3", "botocore", "warmfs.filesystems.gcs"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_handlers_exit_is_no_failure_of_a_built_in_plugin(monkeypatch):
    entry = EntryPoint("file", "warmfs.filesystems.posix:plugin", "warmfs.plugins")
    registry = Registry(discover=lambda: [entry])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("warmfs.plugins._registry.admit", lambda plugin: sys.exit())
        registry.lookup("file")
    assert registry.lookup("file").backend.root == "/"


def exit_without_arguments(number, frame):
    del number, frame
    sys.exit(7)


def exit_only_once(reason, number, frame):
    signal.signal(number, signal.SIG_IGN)
    sys.exit(7)


def time_out(number, frame):
    raise TimeoutError(7)


@pytest.mark.parametrize(
    ("handler", "raised"),
    [
        (lambda *_: sys.exit(7), SystemExit),
        (exit_without_arguments, SystemExit),
        (partial(exit_only_once, "preempted"), SystemExit),
        (time_out, TimeoutError),
    ],
)
def test_a_handlers_exception_is_no_failure_of_the_plugin_being_loaded(
    install, tmp_path, handler, raised
):
    registry = install(slow="import signal; signal.raise_signal(signal.SIGUSR1)")
    for load in (registry.schemes, partial(registry.register, tmp_path / "installed_slow.py")):
        before = signal.signal(signal.SIGUSR1, handler)
        try:
            with pytest.raises(raised, match="7"):
                load()
        finally:
            signal.signal(signal.SIGUSR1, before)


def test_a_plugin_that_exits_on_import_stops_no_other(install):
    registry = install(bad="import sys; sys.exit(3)", good=source("Good", "good"))
    assert registry.schemes() == ["good"]
    assert "SystemExit" in registry.describe()[-1].error
