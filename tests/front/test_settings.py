import json
import os
import re
from pathlib import Path

import pytest

import warmfs
from tests.support import KIB, MIB, content, run_script
from warmfs import _settings

GIB = 1 << 30


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GiB", 2 * GIB),
        ("2 gb", 2 * 10**9),
        ("512M", 512 * MIB),
        ("1.5G", 3 * GIB // 2),
        (" 4Gi ", 4 * GIB),
        ("64 kB", 64_000),
        ("1_000_000", 10**6),
        (2e9, 2 * 10**9),
        (0, 0),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert warmfs.configure(max_bytes=text).max_bytes == size


@pytest.mark.parametrize(
    "bad",
    [
        {"max_bytes": "lots"},
        {"max_bytes": -1},
        {"max_bytes": "1,5G"},
        {"max_bytes": 1.5},
        {"max_bytes": True},
        {"block_size": 16},
        {"stat_max_age": "soon"},
        {"stat_max_age": float("nan")},
        {"stat_max_entries": 2.5},
        {"eviction": "fifo"},
        {"shared": "maybe"},
        {"shared_dir": "gs://bucket"},
    ],
)
def test_a_bad_value_names_the_setting_and_changes_nothing(bad):
    before, environment = warmfs.configure(max_staleness=7), dict(os.environ)
    with pytest.raises(ValueError, match=f"^{next(iter(bad))}="):
        warmfs.configure(max_staleness=9, **bad)
    assert (warmfs.configure(), dict(os.environ)) == (before, environment)


def test_an_unknown_setting_lists_the_known_ones():
    with pytest.raises(TypeError, match="'max_size'.*max_bytes"):
        warmfs.configure(max_size=1)


def test_our_variables_win_over_tensorflows(monkeypatch):
    monkeypatch.setenv("GCS_READ_CACHE_MAX_SIZE_MB", "64")
    monkeypatch.setenv("GCS_READ_CACHE_BLOCK_SIZE_MB", "2")
    monkeypatch.setenv("GCS_READ_CACHE_MAX_STALENESS", "30")
    monkeypatch.setenv("GCS_STAT_CACHE_MAX_ENTRIES", "10")
    monkeypatch.setenv("GCS_STAT_CACHE_MAX_AGE", "1")
    monkeypatch.setenv("WARMFS_STAT_MAX_AGE", "2min")
    assert warmfs.configure() == warmfs.Settings(64 * MIB, 2 * MIB, 30, 120, 10)
    assert warmfs.configure(stat_max_age=3).stat_max_age == 3
    assert warmfs.configure(stat_max_age=None).stat_max_age == 120


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("WARMFS_MAX_BYTES", "4 gigs")
    with pytest.raises(ValueError, match="WARMFS_MAX_BYTES='4 gigs'"):
        warmfs.configure()


def test_children_inherit_what_was_configured():
    settings = warmfs.configure(max_bytes="3MiB", stat_max_age="inf", eviction="lru")
    assert run_script("import warmfs; print(warmfs.configure())").strip() == repr(settings)


def test_open_files_survive_a_change_of_settings(server, fs):
    server.put("bucket", "a", data := content(2 * MIB))
    with fs.open("bucket/a") as file:
        start = file.read(300 * KIB)
        warmfs.configure(block_size="100KiB", max_bytes="1MiB")
        assert start + file.read() == data


def test_stats_say_whether_the_cache_helps(server, fs):
    server.put("bucket", "a", content(MIB))
    for _ in range(4):
        fs.cat_file("bucket/a")
    stats = warmfs.stats(reset=True)
    assert (stats.misses, stats.hits, stats.hit_rate, stats.requests) == (4, 12, 0.75, 1)
    assert (stats.bytes_fetched, stats.bytes_served, stats.cached_bytes) == (MIB, 4 * MIB, MIB)
    assert stats.backends["gs"].fetched_per_served == 0.25
    assert stats.wait_seconds > 0
    assert "75% (12 hits, 4 misses" in str(stats)
    assert json.loads(json.dumps(stats.as_dict()))["backends"]["gs"]["hits"] == 12
    assert warmfs.stats().hits == 0


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("WARMFS_SHARE", "Did you mean 'WARMFS_SHARED'"),
        ("WARMFS_MAXBYTES", "Did you mean 'WARMFS_MAX_BYTES'"),
        ("WARMFS_CACHE_TIMEOUT", "The variables are .*WARMFS_STAT_MAX_AGE"),
    ],
)
def test_an_unknown_variable_warns(name, advice):
    with pytest.warns(UserWarning, match=f"{name} is not a variable.*{advice}") as caught:
        _settings.load({}, {name: "1", "WARMFS_SHARED": "0", "OTHER": "1"})
    assert len(caught) == 1


def test_every_variable_that_the_source_reads_is_known():
    sources = "".join(path.read_text() for path in Path(warmfs.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'"(WARMFS_[A-Z_]+)"', sources)) <= set(_settings.VARIABLES)
