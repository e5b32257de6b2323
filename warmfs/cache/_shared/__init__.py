"""Blocks that the processes of one user share through a folder, with no daemon."""

from warmfs.cache._shared.folder import default_folder
from warmfs.cache._shared.tier import SharedTier, warn_of_shortage

__all__ = ["SharedTier", "default_folder", "warn_of_shortage"]
