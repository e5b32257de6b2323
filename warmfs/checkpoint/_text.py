"""The small text files beside a checkpoint: their encoding, and JSON. No I/O."""

import json
from collections import Counter
from typing import Any

from warmfs.checkpoint._errors import bad, brief


def decode(data: bytes, file: str) -> str:
    """Decode a file that an editor may have saved with a byte order mark, or as UTF-16."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise bad(file, f"it is not UTF-8 text: {error}") from None


def json_object(text: str, file: str, what: str) -> dict[str, Any]:
    """Parse an object. A repeated key is refused, since readers differ on which one counts."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise bad(file, f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise bad(file, f"{what} is not a JSON object")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{brief(key)} appears more than once")
    return result
