"""Listing a directory: fetching its pages, caching the result, and keeping that small."""
