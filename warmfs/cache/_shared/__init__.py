"""Blocks that the processes of one user share through a folder, with no daemon."""

from warmfs.cache._shared.files import footprint, most_within
from warmfs.cache._shared.folder import default_folder
from warmfs.cache._shared.locks import Claim
from warmfs.cache._shared.publisher import Publisher
from warmfs.cache._shared.quota import PREFETCH_SHARE, measure
from warmfs.cache._shared.store import warn_of_shortage
from warmfs.cache._shared.tier import SharedSource, SharedTier

__all__ = [
    "PREFETCH_SHARE",
    "Claim",
    "Publisher",
    "SharedSource",
    "SharedTier",
    "default_folder",
    "footprint",
    "measure",
    "most_within",
    "warn_of_shortage",
]
