"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from tests.manual import PAGES, pages_with_examples, run_examples
from tests.support import ROOT


def name(page):
    return page.name


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with_examples(heavy=False), ids=name)
def test_examples_run(page, server, tmp_path):
    run_examples(page, server, tmp_path)


@pytest.mark.slow
def test_a_wrong_example_fails(server, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nimport warmfs\n```\n\n```python\nwarmfs.open('gs://bucket/no')\n```\n"
    )
    with pytest.raises(AssertionError, match=r"(?s)line 6.*FileNotFoundError"):
        run_examples(page, server, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        # When the wheel is tested, the package's source is not beside the manual.
        assert target.exists() or ("warmfs/" in path and not (ROOT / "warmfs").exists()), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
