"""The state that all filesystems of a process share, and the public functions that manage it."""

import _thread
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from warmfs import _settings
from warmfs._core.caches import Caches, open_shared
from warmfs._core.changed_paths import ChangedPaths
from warmfs._core.invalidations import Invalidations
from warmfs._core.made_directories import MadeDirectories
from warmfs._observing.recorder import recorder
from warmfs._settings import Settings
from warmfs._stats import Counters, Stats
from warmfs._util.reentry import entry_point, is_reentered
from warmfs.cache._shared import SharedTier, default_folder, measure


@dataclass(frozen=True)
class _Configuration:
    """The result of the calls to `configure` so far."""

    caches: Caches | None = None
    chosen: dict[str, object] = field(default_factory=dict)
    """The settings that `configure` was given, already parsed."""
    displaced: dict[str, str | None] = field(default_factory=dict)
    """What the environment said before `configure` wrote to it."""
    successor: "dict[str, _Configuration]" = field(default_factory=dict)
    """Set once, by `setdefault`. That is a compare-and-swap, and takes the place of a lock."""

    def latest(self) -> "_Configuration":
        while self.successor:
            self = self.successor["next"]
        return self

    def changed(self, changes: dict[str, object]) -> "_Configuration":
        """A configuration that could follow this one. A change to None takes a setting back."""
        variables = [_settings.variable(name) for name in changes]
        displaced = {name: os.environ.get(name) for name in variables} | self.displaced
        restored = {name: displaced[name] or "" for name in variables}
        chosen = self.chosen | changes
        # Not `dict(os.environ)`, which fails if another call removes a variable meanwhile.
        environment = {name: os.environ.get(name, "") for name in os.environ}
        settings = _settings.load(chosen, environment | restored)
        parsed = {name: getattr(settings, name) for name in chosen if chosen[name] is not None}
        return _Configuration(Caches(settings, self.caches), parsed, displaced)

    def export(self, names: Iterable[str]) -> None:
        """Write these settings to the environment, for child processes."""
        for name in names:
            variable = _settings.variable(name)
            _set_variable(variable, self.chosen.get(name, self.displaced.get(variable)))


def _set_variable(name: str, value: object) -> None:
    if value is None:
        with suppress(KeyError):
            del os.environ[name]
    else:
        os.environ[name] = str(value)


def _with_locks(work: Callable[[], object]) -> None:
    """Run work that takes a cache's locks. A re-entered call leaves it to another thread."""
    if is_reentered():
        with suppress(RuntimeError):  # The interpreter is exiting.
            _thread.start_new_thread(entry_point(work), ())
    else:
        work()


class Runtime:
    def __init__(self) -> None:
        self._forget_paths()
        self._configuration = _Configuration()
        recorder.describe_cache = self._describe_cache

    def _forget_paths(self) -> None:
        self.invalidations = Invalidations()
        self.changed_paths = ChangedPaths()
        self.made_directories = MadeDirectories()
        self.caches_local_stats = False
        """Whether any filesystem has been told to cache the stats of local files."""

    @property
    def caches(self) -> Caches:
        """Built from the environment at first use."""
        caches = self._configuration.caches
        return self.configure({}) if caches is None or caches.provisional else caches

    def configure(self, changes: dict[str, object]) -> Caches:
        new = None
        try:
            while True:
                previous = self._configuration.latest()
                caches = previous.caches
                if caches and not changes and (not caches.provisional or is_reentered()):
                    self._publish(())
                    return caches
                new = previous.changed(changes)
                if previous.successor.setdefault("next", new) is new:
                    break
            self._publish(changes)
        except BaseException:
            if new is not None and previous.successor.get("next") is new:
                self._publish(changes)  # The change is made, so an interrupt must not hide it.
            raise
        assert new.caches
        if caches and caches.blocks is not new.caches.blocks:
            _with_locks(caches.blocks.flush)
        return new.caches

    def _publish(self, names: Iterable[str]) -> None:
        """Put the latest configuration in force, and again if another call has overtaken it."""
        while True:
            self._configuration = latest = self._configuration.latest()
            latest.export(names)
            if not latest.successor:
                return

    def reset(self) -> None:
        """Forget the caches, the counters and what `configure` has set. For tests."""
        previous, self._configuration = self._configuration.latest(), _Configuration()
        if previous.caches:
            previous.caches.blocks.flush()
        for variable, value in previous.displaced.items():
            _set_variable(variable, value)
        self._forget_paths()
        recorder.zero()

    def counters(self, backend: str) -> Counters:
        return recorder.counters(backend)

    def _describe_cache(self) -> tuple[int, int, bool]:
        caches = self._configuration.caches
        if caches is None:
            return 0, 0, False
        return caches.blocks.table.size, caches.settings.max_bytes, caches.blocks.shared is not None


runtime = Runtime()


@entry_point
def configure(**settings: object) -> Settings:
    """Change settings for this process and the children it starts, and return all of them.

    The settings are `max_bytes`, `block_size`, `max_staleness`, `stat_max_age`, `stat_max_entries`,
    `eviction`, `shared`, `shared_dir`, `publish_unclosed` and `append_delay`. None puts one back to
    what the environment or the default says. Changing a setting of the block cache empties it; open
    files keep working. After an error, nothing has changed.
    """
    return runtime.configure(settings).settings


@entry_point
def stats(*, reset: bool = False, job: bool = False) -> Stats:
    """This process's counters. Print the result for a summary.

    `job` adds those of every process below this one, such as a DataLoader's workers, running or
    ended. `reset` makes later calls count from zero, with or without `job`.
    """
    runtime.configure({})  # So that `max_bytes` is known.
    return recorder.stats(reset, job)


@entry_point
def clear_cache(*, shared: bool = False) -> None:
    """Empty this process's caches, and with `shared` the machine's shared cache too."""
    caches = runtime.caches
    if shared:
        _with_locks(lambda: _shared_tier(caches).clear())
    _with_locks(caches.blocks.flush)
    caches.stats.clear()
    caches.listings.clear()
    caches.versions.clear()
    caches.parquet_files.clear()


@entry_point
def shared_usage() -> tuple[str, int]:
    """The shared cache's folder and the bytes in it, whether or not this process uses it."""
    if is_reentered():
        path = runtime.caches.settings.shared_dir or default_folder()
        return path, measure(path)
    tier = _shared_tier(runtime.caches)
    return tier.path, tier.size()


def _shared_tier(caches: Caches) -> SharedTier:
    return caches.blocks.shared or open_shared(caches.settings)
