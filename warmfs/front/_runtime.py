"""Pickles from earlier releases name these functions here, as in a pool's initializer."""

from warmfs._core.runtime import clear_cache, configure, shared_usage

__all__ = ["clear_cache", "configure", "shared_usage"]
