"""What sync decides from two listings."""

import base64
import random

import pytest

from warmfs._core.tree.paths import ancestors
from warmfs._core.tree.sync.compare import _same_bytes
from warmfs._core.tree.sync.exclusions import Exclusions
from warmfs._core.tree.sync.plan import Tree, pair_key, plan_sync
from warmfs.plugins import Checksum, FileStat

A, B = "a" * 32, "b" * 32


def gcs(crc, md5=None):
    details = {"md5Hash": base64.b64encode(bytes.fromhex(md5)).decode()} if md5 else {}
    return FileStat("f", 5, "1", checksum=Checksum("crc32c", crc), details=details)


def s3(etag):
    return FileStat("f", 5, etag, details={"ETag": f'"{etag}"'})


def verdict(ours, theirs, has_buckets=True, **options):
    plan = plan_sync(*(Tree(False, has_buckets, {"f": each}) for each in (ours, theirs)), **options)
    [found] = [name for name in ("copy", "unchanged", "undecided") if getattr(plan, name)]
    return found


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (gcs(1, A), gcs(1, A), "unchanged"),
        (gcs(1, A), gcs(1, B), "copy"),
        (gcs(1, A), gcs(1), "unchanged"),
        (gcs(1), gcs(2), "copy"),
        (gcs(1, A), s3(A), "unchanged"),
        (gcs(1, A), s3(B), "undecided"),  # The object may be encrypted.
        (gcs(1, A), s3(f"{A}-2"), "undecided"),
        (gcs(1), s3(A), "undecided"),
        (s3(f"{A}-2"), s3(f"{A}-2"), "unchanged"),
        (s3(f"{A}-2"), s3(f"{B}-3"), "undecided"),
        (s3("0" * 32 + "-1"), s3("0" * 32 + "-1"), "undecided"),
        (s3("mtime-5"), s3("mtime-5"), "undecided"),
        (FileStat("f", 5, "1", 7), FileStat("f", 5, "1", 7), "undecided"),
        (FileStat("f", 5, "1", 7), FileStat("f", 5, "2", 9), "undecided"),
        (FileStat("f", 5), FileStat("f", 6), "copy"),
    ],
)
def test_evidence(ours, theirs, expected):
    assert verdict(ours, theirs) == verdict(theirs, ours) == expected


def test_a_plugins_etag_is_no_evidence():
    assert verdict(s3(A), s3(A), has_buckets=False) == "undecided"


def test_the_journal_speaks_only_for_the_same_two_versions():
    one, two, three, none = (FileStat("f", 5, version) for version in ("1", "2", "3", ""))
    known = {pair_key("f", one, two), pair_key("g", one, three)}
    assert verdict(one, two, known_equal=known) == "unchanged"
    for pair in ((two, one), (one, three), (three, two)):
        assert verdict(*pair, known_equal=known) == "undecided"
    assert pair_key("f", one, none) is None


def tree(names, real_directories=True):
    directories = {above for name in names for above in ancestors(name)}
    return Tree(
        real_directories,
        files={name: FileStat(name) for name in names},
        directories={name: FileStat(name, is_dir=True) for name in directories},
    )


def test_a_name_that_differs_only_in_case_is_deleted_first():
    plan = plan_sync(tree(["readme", "d/f"]), tree(["README", "D/g", "other"]), delete=True)
    assert [stat.path for stat in plan.delete_first] == ["D", "D/g", "README"]
    assert [stat.path for stat in plan.delete_last] == ["other"]


def test_a_directory_that_holds_excluded_files_is_not_replaced():
    target = tree(["p/stale"])
    target.excluded.add("p/keep.tmp")
    plan = plan_sync(tree(["p"]), target, delete=True)
    assert (plan.copy, list(plan.refused)) == ({}, ["p"])


@pytest.mark.parametrize("seed", range(50))
def test_a_plan_turns_the_target_into_the_source(seed):
    draw = random.Random(seed)

    def names():
        found = {"/".join(draw.choices("abc", k=draw.randint(1, 3))) for _ in range(8)}
        return found - {above for name in found for above in ancestors(name)}

    wanted, held = names(), names()
    plan = plan_sync(tree(wanted), tree(held), delete=True)
    held -= {stat.path for stat in plan.delete_first}
    assert plan.copy.keys() == wanted - held
    held |= plan.copy.keys()
    assert not held & {above for name in held for above in ancestors(name)}
    assert held - {stat.path for stat in plan.delete_last} == wanted


@pytest.mark.parametrize(
    ("pattern", "covered", "spared"),
    [
        ("*.tmp", "a.tmp d/e/a.tmp x.tmp/f", "a.tmp2 tmp"),
        ("logs", "logs d/logs/f", "logs2/f"),
        ("logs/", "logs/f d/logs/f", "logs"),
        ("/top", "top top/f", "d/top"),
        ("./top", "top", "d/top"),
        ("d/*", "d/f d/e/f", "e/d/f"),
        ("**/e/*.pt", "e/a.pt d/e/a.pt", "e/f/a.pt"),
    ],
)
def test_exclusions(pattern, covered, spared):
    names = [*covered.split(), *spared.split()]
    assert [name for name in names if Exclusions([pattern]).covers(name, False)] == covered.split()


@pytest.mark.parametrize("pattern", ["", "/", "../x", "a//b", "a**"])
def test_a_pattern_that_cannot_match_is_refused(pattern):
    with pytest.raises(ValueError, match="pattern"):
        Exclusions([pattern])


def test_bytes_are_compared_however_they_are_cut():
    def same(first, second):
        return _same_bytes(iter(first.split()), iter(second.split()))

    assert same(b"ab cde f", b"a bcd ef")
    assert not any(same(b"ab cde f", other) for other in (b"abcdeX", b"abc de", b"abcdef g"))
