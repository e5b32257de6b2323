"""A plugin's declaration, and the checks it must pass to be registered."""

import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from warmfs.errors import PluginError
from warmfs.plugins import abi
from warmfs.plugins._backend import Backend, Capability, Writer
from warmfs.plugins.abi import PluginMetadata, Versions


@dataclass(frozen=True)
class Plugin:
    """A set of backends, and the URL schemes that they serve."""

    metadata: PluginMetadata
    """The plugin's name and version, and who made it."""
    schemes: Mapping[str, type[Backend]]
    """The backend class for each scheme.

    A scheme is a lower-case letter, followed by lower-case letters and digits.
    """
    versions: Versions = field(default_factory=Versions)
    """The interface versions that the plugin was written against."""


@dataclass(frozen=True, eq=False)
class Registration:
    """One backend of a registered plugin. Schemes that name the same class share one."""

    plugin: Plugin
    backend: type[Backend]
    capabilities: Capability
    """The declared capabilities, less any whose operations an unknown API number leaves out."""

    @property
    def schemes(self) -> list[str]:
        """The plugin's schemes for this backend. The first is its name."""
        return [name for name, backend in self.plugin.schemes.items() if backend is self.backend]

    def options_from_url(self, path: str) -> Mapping[str, Any]:
        """Call the backend's method, unless the plugin is older and may mean something else."""
        _, api = self.plugin.versions.filesystem
        return self.backend.options_from_url(path) if api >= 2 else {}


_REQUIRED = ("stat", "list", "read")
_WRITER_OPERATIONS = ("write", "commit", "abort")
_DIRECTORY_OPERATIONS = ("make_directory", "remove_directory")

# For each capability that brings operations: the group that versions them, and their names.
_OPERATIONS: Mapping[Capability, tuple[str, tuple[str, ...]]] = {
    Capability.WRITE: ("writer", ("open_writer", "delete")),
    Capability.DIRECTORIES: ("filesystem", _DIRECTORY_OPERATIONS),
    Capability.MARKERS: ("filesystem", _DIRECTORY_OPERATIONS),
    Capability.REVISIONS: ("filesystem", ("split_revision",)),
    Capability.COPY: ("filesystem", ("copy",)),
    Capability.RENAME: ("filesystem", ("rename",)),
    Capability.DELETE_MANY: ("filesystem", ("delete_many",)),
    Capability.MEMORY_REGION: ("memory_region", ("map_region",)),
    Capability.SIGN: ("filesystem", ("sign",)),
    Capability.METADATA: ("filesystem", ("set_metadata",)),
    Capability.SNAPSHOT: ("filesystem", ("refresh",)),
}
_WRITE_MODES = Capability.APPEND | Capability.CONDITIONAL_WRITE


def is_scheme(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch("[a-z][a-z0-9]*", name) is not None


def label(plugin: Plugin) -> str:
    """How messages name a plugin."""
    return f"plugin {plugin.metadata.name!r} {plugin.metadata.version}"


def admit(plugin: object) -> dict[str, Registration]:
    """The registration for each scheme, or `PluginError`. Warns of an unknown API number."""
    if not isinstance(plugin, Plugin):
        raise PluginError(f"expected a warmfs.plugins.Plugin, not {type(plugin).__name__}")
    if not isinstance(plugin.metadata, PluginMetadata) or not plugin.metadata.name:
        raise PluginError("a plugin's metadata must be a PluginMetadata with a name")
    other_apis = _compare_versions(plugin)
    if not isinstance(plugin.schemes, Mapping) or not plugin.schemes:
        raise _refusal(plugin, "its schemes must map at least one scheme to a backend")
    by_class: dict[type[Backend], Registration] = {}
    for scheme, backend in plugin.schemes.items():
        if not is_scheme(scheme):
            raise _refusal(
                plugin, f"the scheme {scheme!r} is not a lower-case letter, then letters and digits"
            )
        if not (isinstance(backend, type) and issubclass(backend, Backend)):
            raise _refusal(plugin, f"the backend for {scheme!r} is not a subclass of Backend")
        by_class[backend] = Registration(plugin, backend, _effective(plugin, backend, other_apis))
    if other_apis:
        warnings.warn(
            f"{label(plugin)} was written for {'; '.join(other_apis.values())}. "
            "Operations that only one side knows are not used.",
            RuntimeWarning,
            stacklevel=4,
        )
    return {scheme: by_class[backend] for scheme, backend in plugin.schemes.items()}


def _refusal(plugin: Plugin, reason: str) -> PluginError:
    contact = plugin.metadata.bug_reports
    suffix = f" (report this to {contact})" if contact else ""
    return PluginError(f"{label(plugin)} is refused: {reason}{suffix}")


def _compare_versions(plugin: Plugin) -> dict[str, str]:
    """Refuse another ABI number. Describe, by group, each API number that is unknown."""
    other_apis = {}
    for group, ours in abi.CURRENT._asdict().items():
        try:
            their_abi, their_api = getattr(plugin.versions, group)
        except (AttributeError, TypeError, ValueError):
            raise _refusal(plugin, f"its versions give no ABI and API for {group!r}") from None
        if their_abi != ours.abi:
            raise _refusal(
                plugin, f"it has {group} ABI {their_abi}, and this warmfs has ABI {ours.abi}"
            )
        if their_api not in range(1, ours.api + 1):
            other_apis[group] = f"{group} API {their_api}, and this warmfs has API {ours.api}"
    return other_apis


def _effective(plugin: Plugin, backend: type[Backend], other_apis: Mapping[str, str]) -> Capability:
    """The capabilities to rely on. Raises `PluginError` if a declared one lacks its operations."""
    name, declared = backend.__name__, backend.capabilities
    if not isinstance(declared, Capability):
        raise _refusal(plugin, f"{name}.capabilities is not a Capability")
    required = ("stat", "read") if Capability.NO_LISTING in declared else _REQUIRED
    if absent := list(_absent(backend, Backend, required)):
        raise _refusal(plugin, f"{name} lacks the required {', '.join(absent)}")
    if declared & _WRITE_MODES and Capability.WRITE not in declared:
        raise _refusal(plugin, f"{name} declares {(declared & _WRITE_MODES).name} without WRITE")
    effective = declared
    for capability, (group, operations) in _OPERATIONS.items():
        if capability not in declared:
            continue
        if capability is Capability.DIRECTORIES and Capability.WRITE not in declared:
            continue
        absent = list(_absent(backend, Backend, operations))
        if capability is Capability.WRITE:
            absent += _absent_from_writer(backend.writer_class)
        if not absent:
            continue
        if group not in other_apis:
            raise _refusal(
                plugin, f"{name} declares {capability.name} but lacks {', '.join(absent)}"
            )
        # DIRECTORIES also says how to read the store, which stays true without its operations.
        if capability is not Capability.DIRECTORIES:
            effective &= ~capability
    return effective if Capability.WRITE in effective else effective & ~_WRITE_MODES


def _absent_from_writer(writer: object) -> list[str]:
    if not (isinstance(writer, type) and issubclass(writer, Writer)):
        return ["a writer_class that subclasses Writer"]
    return [f"{writer.__name__}.{name}" for name in _absent(writer, Writer, _WRITER_OPERATIONS)]


def _absent(subclass: type, base: type, operations: tuple[str, ...]) -> Iterator[str]:
    """The operations that `subclass` does not implement itself."""
    for name in operations:
        inherited = inspect.getattr_static(subclass, name) is inspect.getattr_static(base, name)
        if inherited or not callable(getattr(subclass, name)):
            yield name
