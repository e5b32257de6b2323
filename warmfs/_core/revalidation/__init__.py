"""Checks the versions of many cached files with one listing, in place of a request for each."""
