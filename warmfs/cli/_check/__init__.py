"""`warmfs check`: tries the promises that depend on the store, below a scratch prefix.

`_run` runs the checks in `_pinning`, `_conditions`, `_uploads` and `_listings`, and then
`_cleanup`. They reach the backend through `_scratch`, past every cache, and `_stores` adds what is
peculiar to GCS and S3. `_report` prints the findings, and `_redaction` keeps secrets out of them.
"""

from warmfs.cli._check._command import check

__all__ = ["check"]
