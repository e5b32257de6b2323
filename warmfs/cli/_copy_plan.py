"""Works out where `cp` and `mv` put each file, by the rules of a shell's commands."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from warmfs._core.tree.paths import Location, basename
from warmfs.cli._places import LOOKUPS_IN_FLIGHT, Place
from warmfs.plugins import FileStat

if TYPE_CHECKING:
    from warmfs._core.tree.links import Skipped
    from warmfs._core.tree.plan import Pair, Planner


class Rules(NamedTuple):
    """The fields mean what those of a `Planner` do."""

    recursive: bool
    follow_links: bool = False
    moving: bool = False


class Plan(NamedTuple):
    """What goes where, for the sources of one filesystem."""

    origin: Place
    pairs: list["Pair"]
    skipped: set["Skipped"]


def plan_copies(origins: Sequence[Place], goal: Place, rules: Rules) -> list[Plan]:
    """Every file's target, for each source filesystem. Any refusal comes before any copying."""
    from warmfs._core.tree.namespace import bulk
    from warmfs._core.tree.plan import Planner

    plan_one = partial(_plan_one, goal, rules, len(origins) > 1)
    # On a worker of the pool, the directories of a tree would be listed one at a time.
    planned = (
        map(plan_one, origins)
        if len(origins) == 1
        else bulk.map(plan_one, origins, LOOKUPS_IN_FLIGHT)
    )
    plans: dict[int, Plan] = {}
    source_of: dict[str, str] = {}
    for origin, pairs, skipped in planned:
        plan = plans.setdefault(id(origin.fs), Plan(origin, [], set()))
        plan.skipped.update(skipped)
        for pair in pairs:
            if not pair.source.is_dir:
                source = origin.address(pair.source)
                if source_of.get(pair.target) == source:
                    continue
                if (first := source_of.setdefault(pair.target, source)) != source:
                    raise ValueError(f"{first} and {source} would both be {goal.url(pair.target)}")
            plan.pairs.append(pair)
    for origin, pairs, _ in plans.values():
        Planner(origin.storage, goal.storage).check(pairs)
    return list(plans.values())


def _plan_one(goal: Place, rules: Rules, several: bool, origin: Place) -> Plan:
    from warmfs._core.tree.links import Skipped, special_kind
    from warmfs._core.tree.plan import Pair, Planner

    pattern, verb = origin.is_pattern, "moved" if rules.moving else "copied"
    # As in the shell, a directory that `mv` names goes whole.
    recursive = rules.recursive or (rules.moving and not pattern)
    planner = Planner(origin.storage, goal.storage, **rules._replace(recursive=recursive)._asdict())
    target = goal.location._replace(slash=True) if several or pattern else goal.location
    pairs = []
    # A pattern is expanded as a shell would, so where a file lands does not depend on the others.
    for entry in origin.entries(fresh=rules.moving):
        source = origin.url(entry.path) if pattern else origin.given
        if pattern and not entry.is_dir:
            if not rules.moving and (kind := special_kind(origin.storage, entry)):
                planner.skipped.append(Skipped(entry.path, kind))
                continue
            found = [Pair(entry, planner.inside(goal.path, basename(entry.path), entry.path))]
        elif entry.is_dir and not recursive:
            if pattern:
                continue
            raise ValueError(f"{source} is a directory: copy it with -r")
        else:
            contents = entry.is_dir and basename(source) in (".", "..")
            location = origin.storage.locate(source + "/" * contents)
            found = _pairs(planner, entry, location, target)
        if planner.same_store and found and not origin.revision:
            old, new = planner.real_path(entry.path), planner.real_path(found[0].target)
            if old == new:
                raise ValueError(f"{source} would be {verb} onto itself")
            if entry.is_dir and new.startswith(old.rstrip("/") + "/"):
                raise ValueError(f"{source} would be {verb} into itself")
        pairs += found
    if pattern and not (pairs or planner.skipped or recursive):
        action = "move" if rules.moving else "copy"
        raise ValueError(f"{origin.given} matches only directories: {action} them with -r")
    return Plan(origin, pairs, set(planner.skipped))


def _pairs(planner: "Planner", entry: FileStat, source: Location, target: Location) -> list["Pair"]:
    from warmfs._core.tree.plan import Pair

    if planner.moving and entry.is_link:  # The link moves, and what it leads to stays.
        return [Pair(entry, planner.destination(False, entry.path, source, target))]
    return planner.plan(source, target)


def without_existing(pairs: list["Pair"], goal: Place) -> list["Pair"]:
    from warmfs._core.tree.namespace import bulk

    existing = bulk.map(
        goal.storage.names.find_file, [pair.target for pair in pairs], LOOKUPS_IN_FLIGHT
    )
    return [pair for pair, there in zip(pairs, existing, strict=True) if not there]


def file_sizes(plans: list[Plan]) -> list[int]:
    return [pair.source.size for plan in plans for pair in plan.pairs if not pair.source.is_dir]
