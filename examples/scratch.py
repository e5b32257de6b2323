"""Gives each example an empty folder, in your bucket or in a simulated one."""

import os
import uuid
from contextlib import contextmanager

from warmfs.testing import GCSServer, Link

URL_HELP = "a gs:// or s3:// URL to work under (default: a simulated bucket)"


@contextmanager
def scratch_folder(url):
    """Yield the URL of a new folder under `url`, or on a local server if `url` is None."""
    if url is None:
        with GCSServer(link=Link()) as server:  # The link adds a real bucket's latency.
            server.create_bucket("bucket")
            os.environ["STORAGE_EMULATOR_HOST"] = server.url  # Child processes inherit it.
            yield "gs://bucket/example"
        return
    if not url.startswith(("gs://", "s3://")) or not url[5:].split("/")[0]:
        raise SystemExit(f"expected gs://BUCKET/PREFIX or s3://BUCKET/PREFIX, not {url!r}")
    folder = f"{url.rstrip('/')}/warmfs-example-{uuid.uuid4().hex[:12]}"
    print(f"Writing under {folder}, which `warmfs rm -r` can remove afterwards.", flush=True)
    yield folder
