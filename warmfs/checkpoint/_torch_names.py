"""Names the tensors in what `torch.load` returns, by their path through its containers."""

import gc
from collections import deque
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from warmfs.checkpoint._errors import bad
from warmfs.checkpoint._layout import check_count

_MAX_DEPTH = 64
# A pickle can refer to one list many times, so a few kB can stand for gigabytes of names. Their
# memory is limited to a base plus a multiple of the file's size. Real files need under a tenth.
_BASE_NAME_BYTES, _NAME_BYTES_PER_BYTE, _MAX_NAME_BYTES = 16 << 20, 256, 1 << 30
_BYTES_PER_VALUE = 64

_PLAIN = (str, bytes, int, float, complex, type(None))
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType)


def flatten(
    saved: object, tensor_type: type, file: str, file_size: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and the other values. An object is taken apart only if it holds a tensor."""
    tensors: dict[str, Any] = {}
    others: dict[str, Any] = {}
    limit = min(_BASE_NAME_BYTES + _NAME_BYTES_PER_BYTE * file_size, _MAX_NAME_BYTES)
    visited = name_bytes = 0
    without_tensors: set[int] = set()

    def walk(value: object, name: str, depth: int) -> None:
        nonlocal visited, name_bytes
        visited += len(value) if isinstance(value, list | tuple) else 1
        name_bytes += len(name) + _BYTES_PER_VALUE
        check_count(visited, file)
        if name_bytes > limit:
            problem = f"its values' names unfold to over {limit:,} bytes, the limit for its size"
            raise bad(file, problem)
        if depth > _MAX_DEPTH:
            raise bad(file, f"its values nest more than {_MAX_DEPTH} deep")
        children = None if isinstance(value, (tensor_type, *_PLAIN)) else children_of(value, name)
        if children is None:
            found = tensors if isinstance(value, tensor_type) else others
            if name in found:
                raise bad(file, "two values would have this name; use torch.load on a handle", name)
            found[name] = value
        for key, child in children or ():
            if not isinstance(key, _PLAIN) and holds_tensor(key):
                raise no_name(name, "dictionary's key")
            walk(child, f"{name}.{key}" if depth else str(key), depth + 1)

    def children_of(value: object, name: str) -> Iterable[tuple[object, object]] | None:
        if isinstance(value, Mapping):
            return value.items()
        is_sequence = isinstance(value, list | tuple | deque)
        items: Any = value
        if is_sequence and any(isinstance(item, Mapping | list | tuple) for item in items):
            return enumerate(items)
        if not holds_tensor(value):
            return None
        if is_sequence:
            return enumerate(items)
        if any(map(holds_tensor, (attributes := _attributes(value)).values())):
            return attributes.items()
        raise no_name(name, type(value).__name__)

    def holds_tensor(value: object) -> bool:
        """By the garbage collector's references, which need no knowledge of the value's class."""
        seen, waiting = set(), [value]
        while waiting:
            each = waiting.pop()
            if isinstance(each, tensor_type):
                return True
            known = id(each) in seen or id(each) in without_tensors
            if not (known or isinstance(each, _PLAIN + _CODE)):
                seen.add(id(each))
                waiting += gc.get_referents(each)
        without_tensors.update(seen)
        return False

    def no_name(name: str, place: str) -> Exception:
        return bad(file, f"a tensor in a {place} has no name; use torch.load on a handle", name)

    walk(saved, "", 0)
    return tensors, others


def _attributes(value: object) -> dict[str, object]:
    slots = (
        name
        for kind in type(value).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    )
    return {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})
