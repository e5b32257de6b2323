"""The conformance suite: what every backend must do, checked through pytest."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("_scratch", "_kinds", "_reads", "_names", "_writes"))
)

from warmfs.testing._conformance._suite import BackendConformance  # noqa: E402

__all__ = ["BackendConformance"]
