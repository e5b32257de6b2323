"""Names are data: none is decoded, trimmed, folded or taken for a pattern."""

from contextlib import suppress

import pytest

from warmfs.plugins import Capability
from warmfs.testing._conformance._scratch import Scratch
from warmfs.testing._limits import NO_BACKSLASH, NO_DOUBLED_SLASH

# Within a group, a careless backend would take one name for another.
GROUPS = {
    "url": ["#x", "a#1", "a", "a?x=1", "a&b=c;d"],
    "escapes": ["a%20b", "a b", "a+b", "a%2Fb", "100%"],
    "patterns": ["[ab]", "a", "*", "?", "_", "%"],
    "unicode": ["é日本", "🙂", "e"],
    "markup": ["<a>&amp;", "'q\"", "back\\slash", " edge ", "...", "~"],
}


def _names(scratch: Scratch, group: str) -> list[str]:
    return [n for n in GROUPS[group] if "\\" not in n or NO_BACKSLASH not in scratch.limits]


class NameTests:
    @pytest.mark.parametrize("group", GROUPS)
    def test_names_stay_distinct(self, scratch: Scratch, group: str) -> None:
        fs = scratch.fs
        files = scratch.fill({f"d/{name}": name.encode() for name in _names(scratch, group)})
        if scratch.can_list:
            assert scratch.names(fs.ls(scratch / "d")) == sorted(files)
        assert scratch.files() == files
        for name, data in files.items():
            assert fs.info(scratch / name)["name"] == scratch / name
            assert fs.cat(scratch / name) == data

    @pytest.mark.parametrize("group", GROUPS)
    def test_names_of_directories_stay_distinct(self, scratch: Scratch, group: str) -> None:
        scratch.needs_listing()
        scratch.fill({f"{name}/f": b"" for name in _names(scratch, group)})
        assert scratch.names(scratch.fs.ls(scratch.path)) == sorted(_names(scratch, group))
        for name in _names(scratch, group):
            assert scratch.names(scratch.fs.ls(scratch / name)) == [f"{name}/f"]

    @pytest.mark.parametrize("group", GROUPS)
    def test_names_survive_copy_move_and_delete(self, scratch: Scratch, group: str) -> None:
        scratch.needs(Capability.WRITE)
        fs, names = scratch.fs, _names(scratch, group)
        scratch.fill({f"d/{name}": name.encode() for name in names})
        fs.copy(scratch / "d", scratch / "e", recursive=True)
        fs.rm(scratch / "d", recursive=True)
        for name in names:
            fs.mv(scratch / f"e/{name}", scratch / f"f/{name}")
        assert scratch.files() == {f"f/{name}": name.encode() for name in names}
        for count, name in enumerate(names, 1):
            fs.rm(scratch / f"f/{name}")
            assert scratch.names(fs.find(scratch.path)) == sorted(f"f/{n}" for n in names[count:])

    def test_a_doubled_slash(self, scratch: Scratch) -> None:
        """Part of the name in an object store, and one slash where directories are real."""
        scratch.needs_listing()
        if scratch.real_directories:
            scratch.put("a/b", b"one")
            assert scratch.fs.cat_file(scratch / "a//b") == b"one"
        elif NO_DOUBLED_SLASH in scratch.limits:
            files = scratch.fill({"a/b": b"one"})
            with pytest.raises(OSError):
                scratch.put("a//b", b"two")
            with suppress(OSError):
                scratch.fs.rm([scratch / "a//b", scratch / "a//c"])
            assert scratch.files() == files
        else:
            files = scratch.fill({"a/b": b"one", "a//b": b"two"})
            assert scratch.files() == files
            assert scratch.names(scratch.fs.ls(scratch / "a")) == ["a//b", "a/b"]

    def test_a_backslash_is_no_slash(self, scratch: Scratch) -> None:
        files = scratch.fill({"a/b": b"one"})
        if NO_BACKSLASH in scratch.limits:
            with pytest.raises(OSError):
                scratch.put("a\\b", b"two")
        else:
            files |= scratch.fill({"a\\b": b"two"})
        assert scratch.files() == files

    def test_a_name_is_no_prefix_of_its_neighbours(self, scratch: Scratch) -> None:
        scratch.fill({"data2/a": b"1", "data.txt": b"2"})
        assert not scratch.fs.exists(scratch / "data")
        assert not scratch.can_list or scratch.fs.find(scratch / "data") == []
