import ctypes
import platform
import random

import pytest

from warmfs.gfile._glob import compile_name


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="C libraries differ in the corners")
def test_patterns_match_as_the_c_library_does():
    fnmatch, rng = ctypes.CDLL(None).fnmatch, random.Random(0)
    members = ["a", "b", "a-c", "c-a", r"\]", r"\-", "*", "?", "[:digit:]", "[:punct:]", "."]
    matched = 0
    for _ in range(3000):
        tokens = ["a", "b", "*", "*", "?", r"\*", r"\[", ".", "]", "-", "^"]
        for _ in range(3):
            opening = rng.choice(["[", "[!", "[^"]) + rng.choice(["", "", "]"])
            inside = "".join(rng.choices(members, k=rng.randint(1, 3)))
            tokens.append(opening + inside + rng.choice(["]", "]", "-]"]))
        pattern = "".join(rng.choices(tokens, k=rng.randint(1, 4)))
        regex = compile_name(pattern)
        for _ in range(10):
            name = "".join(rng.choices("aabc1*[]-.^", k=rng.randint(1, 3)))
            expected = fnmatch(pattern.encode(), name.encode(), 0) == 0
            assert bool(regex.fullmatch(name)) == expected, (pattern, name)
            matched += expected
    assert matched > 1000


def test_many_stars_do_not_explode():
    assert not compile_name("*a" * 40 + "b").fullmatch("a" * 250)
