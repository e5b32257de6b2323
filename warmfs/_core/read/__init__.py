"""Reading one version of a file: opening it, handles, slices and verification."""
