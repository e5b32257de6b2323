"""The examples of the pages that need torch, pandas or the like."""

import pytest

from tests.manual import pages_with_examples, run_examples


@pytest.mark.parametrize("page", pages_with_examples(heavy=True), ids=lambda page: page.name)
def test_examples_run(page, server, tmp_path):
    run_examples(page, server, tmp_path)
