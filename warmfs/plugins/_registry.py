"""Which plugin serves which scheme.

Installed plugins are found through entry points, each named after a scheme that it serves, and
imported when that scheme is first wanted. No lock is held while a plugin's code or a watcher runs,
so either may call back in.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from warmfs._util.fork import late_import, reset_after_fork
from warmfs.errors import PluginError
from warmfs.plugins._backend import Capability
from warmfs.plugins._loading import is_failure_of, load_error, run_file
from warmfs.plugins._plugin import Plugin, Registration, admit, is_scheme, label
from warmfs.plugins.abi import PluginMetadata, Versions

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

__all__ = [
    "PluginStatus",
    "Registration",
    "Registry",
    "describe",
    "register",
    "registry",
    "schemes",
    "unregister",
]

_log = logging.getLogger("warmfs.plugins")

# These built-in plugins give way to any other. Their schemes were free in the first release, so a
# third-party plugin may serve one, and it keeps that scheme without `replace`.
_YIELDING = frozenset(f"warmfs.filesystems.{name}:plugin" for name in ("azure", "hf", "http"))

Watcher = Callable[[str, bool], None]


@dataclass(frozen=True)
class PluginStatus:
    """A registered plugin, or an installed one that failed to load."""

    source: str
    """Its entry point's target, its file, or "" if it was registered as an object."""
    schemes: tuple[str, ...]
    """The schemes that it serves now. If it failed to load, the names of its entry points."""
    metadata: PluginMetadata | None = None
    """What the plugin says of itself, or None if it failed to load."""
    versions: Versions | None = None
    """The interface versions that it was written against, or None if it failed to load."""
    capabilities: Mapping[str, Capability] = field(default_factory=dict)
    """The capabilities of the backend for each of its schemes."""
    error: str | None = None
    """Why it failed to load, or None."""


class _Record(NamedTuple):
    plugin: Plugin
    source: str
    schemes: Mapping[str, Registration]


class _State(NamedTuple):
    """Replaced whole, so that a reader needs no lock and a fork never catches half a change."""

    records: tuple[_Record, ...] = ()
    table: Mapping[str, Registration] = {}
    """Derived from `records`: the last one with a scheme serves it. Yielding ones are first."""
    loaded: frozenset[str] = frozenset()
    """The entry point targets that have been loaded. None is loaded again after `unregister`."""


def _installed() -> Iterable["EntryPoint"]:
    with late_import():
        from importlib.metadata import entry_points

    return entry_points(group="warmfs.plugins")


class Registry:
    """The registered plugins. `discover` returns the entry points of the installed ones."""

    def __init__(self, discover: Callable[[], Iterable["EntryPoint"]] = _installed) -> None:
        self._discover = discover
        self._found: list[EntryPoint] | None = None
        self._state = _State()
        self._watchers: list[Watcher] = []
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()  # Held to replace `_state`.

    def lookup(self, scheme: str) -> Registration:
        """What serves `scheme`, importing it if need be. `PluginError` if nothing does."""
        if found := self._state.table.get(scheme):
            return found
        failures = self._load(entry for entry in self._entries() if entry.name == scheme)
        if scheme not in self._state.table:
            for error in failures.values():
                raise PluginError(f"the scheme {scheme!r} is unavailable: {error}") from error
            self._load(self._entries())
        if found := self._state.table.get(scheme):
            return found
        known = ", ".join(sorted(self._state.table)) or "none"
        raise PluginError(f"no plugin serves the scheme {scheme!r}; the known schemes are: {known}")

    def known_schemes(self) -> list[str]:
        """The schemes that can be named without importing any plugin."""
        state = self._state
        waiting = (entry.name for entry in self._entries() if entry.value not in state.loaded)
        return sorted({*state.table, *filter(is_scheme, waiting)})

    def watch(self, callback: Watcher) -> None:
        """Call `callback(scheme, added)` after each change. A new owner counts as added."""
        self._watchers.append(callback)

    def register(self, plugin: Plugin | str | os.PathLike[str], replace: bool = False) -> Plugin:
        source = ""
        if isinstance(plugin, str | os.PathLike):
            source = os.path.realpath(plugin)
            known = [record.plugin for record in self._state.records if record.source == source]
            plugin = known[-1] if known and not replace else run_file(source)
        known_records = [record for record in self._state.records if record.plugin == plugin]
        record = known_records[0] if known_records else _Record(plugin, source, admit(plugin))
        # A scheme is taken even while its installed plugin is still waiting to be imported.
        self._load(entry for entry in self._entries() if entry.name in record.schemes)
        self._change(lambda state: _with(state, record, replace))
        return record.plugin

    def unregister(self, plugin: Plugin | str) -> None:
        def matches(record: _Record) -> bool:
            return plugin in (record.plugin, record.plugin.metadata.name)

        def without(state: _State) -> _State:
            if not any(map(matches, state.records)):
                name = label(plugin) if isinstance(plugin, Plugin) else f"plugin {plugin!r}"
                raise PluginError(f"{name} is not registered")
            return state._replace(records=tuple(r for r in state.records if not matches(r)))

        if not any(map(matches, self._state.records)):
            self._load(self._entries())
        self._change(without)

    def schemes(self) -> list[str]:
        self._load(self._entries())
        return sorted(self._state.table)

    def describe(self) -> list[PluginStatus]:
        failures = self._load(self._entries())
        state = self._state
        statuses = []
        for plugin, source, schemes in state.records:
            served = {s: r.capabilities for s, r in schemes.items() if state.table[s] is r}
            statuses.append(
                PluginStatus(source, tuple(served), plugin.metadata, plugin.versions, served)
            )
        for target, error in failures.items():
            names = tuple(entry.name for entry in self._entries() if entry.value == target)
            statuses.append(PluginStatus(target, names, error=str(error)))
        return sorted(statuses, key=lambda status: (status.error is not None, status.schemes))

    def _entries(self) -> list["EntryPoint"]:
        if self._found is None:
            self._found = sorted(self._discover(), key=lambda entry: entry.value in _YIELDING)
        return self._found

    def _load(
        self, entries: Iterable["EntryPoint"], under_way: frozenset[str] = frozenset()
    ) -> dict[str, PluginError]:
        """Register what these entry points name. Return the errors, by target.

        A failure is not remembered: installing what was missing is enough to mend it.
        """
        failures: dict[str, PluginError] = {}
        for entry in entries:
            target = entry.value
            if target in self._state.loaded or target in under_way or target in failures:
                continue
            try:
                self._load_one(entry, under_way | {target})
            except (Exception, SystemExit) as error:
                if not is_failure_of(target, error):
                    raise
                failures[target] = load_error(target, error)
                _log.info("%s", failures[target])
        return failures

    def _load_one(self, entry: "EntryPoint", under_way: frozenset[str]) -> None:
        plugin = entry.load()
        record = _Record(plugin, entry.value, admit(plugin))
        # The first entry point that names a scheme has the first claim to it, whichever plugin
        # happens to be wanted first.
        for scheme in record.schemes:
            self._load([e for e in self._entries() if e.name == scheme][:1], under_way)

        def add(state: _State) -> _State:
            if entry.value in state.loaded:
                return state
            if all(known.plugin != plugin for known in state.records):
                state = _with(state, record, replace=False)
            return state._replace(loaded=state.loaded | {entry.value})

        self._change(add)

    def _change(self, edit: Callable[[_State], _State]) -> None:
        with self._lock:
            before = self._state.table
            state = edit(self._state)
            after = {s: r for record in state.records for s, r in record.schemes.items()}
            self._state = state._replace(table=after)
        for scheme in sorted({*before, *after}):
            if before.get(scheme) is not after.get(scheme):
                for watcher in list(self._watchers):
                    # The present state, in case another thread's change has overtaken this one.
                    watcher(scheme, scheme in self._state.table)


def _with(state: _State, record: _Record, replace: bool) -> _State:
    """The state with `record` added. Raises `PluginError` if one of its schemes is taken."""
    if record.source in _YIELDING and not replace:
        return state._replace(records=(record, *state.records))
    yielding = [known.plugin for known in state.records if known.source in _YIELDING]
    for scheme in record.schemes:
        owner = state.table.get(scheme)
        if owner and owner.plugin not in (record.plugin, *yielding) and not replace:
            raise PluginError(
                f"{label(record.plugin)} is refused: {label(owner.plugin)} already serves the "
                f"scheme {scheme!r}; register it with replace=True to take over"
            )
    same = [known for known in state.records if known.plugin == record.plugin]
    others = [known for known in state.records if known.plugin != record.plugin]
    return state._replace(records=(*others, same[0] if same else record))


registry = Registry()


def register(plugin: Plugin | str | os.PathLike[str], *, replace: bool = False) -> Plugin:
    """Serve all of a plugin's schemes, or none and raise `PluginError`. Return the plugin.

    A path names a Python file that defines `plugin`. Registering the same plugin or file again
    does nothing. `replace` takes schemes from other plugins, and runs a file again.
    """
    return registry.register(plugin, replace)


def unregister(plugin: Plugin | str) -> None:
    """Remove a plugin, given as itself or by name. Those it replaced get their schemes back."""
    registry.unregister(plugin)


def schemes() -> list[str]:
    """Every scheme that is served, sorted. Imports all installed plugins."""
    return registry.schemes()


def describe() -> list[PluginStatus]:
    """Every plugin, with those that failed to load last. Imports all installed plugins."""
    return registry.describe()
