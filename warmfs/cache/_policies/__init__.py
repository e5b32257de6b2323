"""Decisions about what to fetch and what to keep. No I/O, no threads, no locks."""
