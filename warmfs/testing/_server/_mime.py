"""Multipart bodies, split without a copy: the email package would decode a whole upload."""

import re

from warmfs.testing._server._messages import Refusal

_BOUNDARY = re.compile(r'multipart/\w+;.*?boundary=(?:"([^"]+)"|([^\s;]+))')
_BLANK_LINE = re.compile(rb"\r?\n\r?\n")


def split_parts(content_type: str, body: memoryview) -> list[tuple[dict[str, str], memoryview]]:
    """The headers, by lower-case name, and the body of each part."""
    match = _BOUNDARY.match(content_type)
    if not match:
        raise Refusal(400, f"Expected a multipart body with a boundary, not {content_type!r}.")
    marks = list(re.finditer(re.escape(f"--{match[1] or match[2]}".encode()), body))
    if len(marks) < 2 or bytes(body[marks[-1].end() :][:2]) != b"--":
        raise Refusal(400, "Missing end boundary in multipart body.")
    # Clients end lines with CRLF or LF. Data may end in CR, so the first boundary decides which.
    newline = 2 if body[marks[0].end()] == ord("\r") else 1
    parts = []
    for index, mark in enumerate(marks[:-1]):
        head, rest = split_head(body[mark.end() : marks[index + 1].start()])
        pairs = (line.partition(":") for line in head.strip().split("\n"))
        parts.append(({key.lower(): value.strip() for key, _, value in pairs}, rest[:-newline]))
    return parts


def split_head(message: memoryview) -> tuple[str, memoryview]:
    """What comes before the first blank line, and what comes after."""
    blank = _BLANK_LINE.search(message)
    start, end = blank.span() if blank else (len(message), len(message))
    return str(message[:start], "utf-8", "replace"), message[end:]
