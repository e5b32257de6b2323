"""warmfs beside its peers, against a local server on a shaped link: `python -m benchmarks`."""
