"""The tables of docs/migrating.md, which tests hold to the code."""

import re

from tests.support import ROOT


def table(heading):
    """The rows of the first table under a heading, by their first cell."""
    section = (ROOT / "docs/migrating.md").read_text().split(f"\n## {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {first: rest for first, *rest in rows}


def names(heading, scheme):
    """For each row, the names in gcsfs's or s3fs's column. They may hold wildcards."""
    column = ("gs", "s3").index(scheme)
    return {row: re.findall(r"`([\w*]+)`", cells[column]) for row, cells in table(heading).items()}
