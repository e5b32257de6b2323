"""What a store says of a file's content, and what follows from that. Nothing here does I/O."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress

from warmfs.plugins import FileStat

Digests = Mapping[str, str]
"""Digests of one content in hexadecimal, by the name of a CRC, `MD5` or `ETAG`."""

MD5 = "md5"
ETAG = "etag"
"""S3's ETag. It may be the content's MD5, an MD5 of its parts' MD5s, or, under some kinds of
encryption, neither. So equal ETags show equal contents, and unequal ones show nothing."""

# A store that has not computed an ETag may list one made of zeros.
_ETAG = re.compile(r"(?!0{32})[0-9a-f]{32}(-\d+)?")


def digests_of(stat: FileStat, has_buckets: bool) -> Digests:
    """`details` count only for GCS and S3, since a plugin may mean anything by the same keys."""
    found = {}
    if stat.checksum:
        found[str(stat.checksum.algorithm)] = f"{stat.checksum.value:x}"
    if has_buckets:
        with suppress(ValueError, TypeError):
            if len(md5 := base64.b64decode(stat.details.get("md5Hash", ""), validate=True)) == 16:
                found[MD5] = md5.hex()
        if _ETAG.fullmatch(etag := str(stat.details.get("ETag")).strip('"').lower()):
            found[ETAG] = etag
    return found


def likely_md5(digests: Digests) -> str | None:
    """The MD5, or an ETag that has the form of one."""
    found = digests.get(MD5) or digests.get(ETAG)
    return None if found is None or "-" in found else found


def are_equal(first: Digests, second: Digests) -> bool | None:
    """Whether two files of one size have the same content, or None if the digests cannot tell."""
    if common := (first.keys() & second.keys()) - {ETAG}:
        return all(first[name] == second[name] for name in common)
    tag = first.get(MD5) or first.get(ETAG)
    return True if tag is not None and tag == (second.get(MD5) or second.get(ETAG)) else None
