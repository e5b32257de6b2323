"""The engine has its own glob rules, which must stay those of fsspec."""

import re

import pytest
from fsspec import utils
from hypothesis import example, given, settings
from hypothesis import strategies as st

from warmfs._core.tree.paths import common_path, common_prefix, compile_glob

NAMES = st.text("abc.-]![^\\\n", max_size=3)
PIECES = ["a", "b", ".", "*", "?", "[", "]", "!", "\\", "[ab]", "[a-c]", "[c-a]", "[]a]", "[^a]"]
PATTERNS = st.lists(
    st.lists(st.sampled_from(PIECES), max_size=3).map("".join) | st.just("**"),
    min_size=1,
    max_size=3,
).map("/".join)
PATHS = st.lists(NAMES, min_size=1, max_size=3).map("/".join)


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None)
@given(PATTERNS, st.lists(PATHS, max_size=10))
@example("[!a]/[!c-a]", ["b/b", "a/b"])
@example("[a-]/[!]]/[]/[!]", ["-/a/[]/[!]", "-/]/[]/[!]"])
@example("a/**/b", ["a/b", "a//b", "a/c/d/b"])
def test_a_pattern_matches_what_fsspec_matches(pattern, paths):
    try:
        theirs = re.compile(utils.glob_translate(pattern))
    except ValueError:
        with pytest.raises(ValueError, match="entire path component"):
            compile_glob(pattern)
        return
    for path in [*paths, pattern, "a", "b", "ab", "a/b", "a/"]:
        assert bool(compile_glob(pattern).fullmatch(path)) == bool(theirs.match(path)), path


def test_a_set_never_matches_a_slash():
    assert compile_glob("a[!x]b").fullmatch("a.b")
    assert not compile_glob("a[!x]b").fullmatch("a/b")
    assert not compile_glob("a[+-9]b").fullmatch("a/b")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab/", max_size=6), min_size=1, max_size=3))
def test_the_common_path_is_fsspecs(paths):
    assert common_path(paths) == utils.common_prefix(paths)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab/é", max_size=4), min_size=1, max_size=4))
def test_the_common_prefix_is_the_longest_that_all_names_have(names):
    prefixes = [names[0][:length] for length in range(len(names[0]) + 1)]
    shared = [each for each in prefixes if all(name.startswith(each) for name in names)]
    assert common_prefix(names) == shared[-1]
