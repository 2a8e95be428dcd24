"""Parses nested values, looks inside them, and limits their depth.

Pickling, copying and printing a value all recurse. A value that is too deep would raise
RecursionError far from its cause, for example as a worker hands its batch over. So it counts as
corrupt data where it is parsed.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from shardmix.errors import DataError

# How many lists and objects may surround a value. pydantic's parser has the same limit, so what it
# accepts needs no further check.
MOST_LEVELS = 200
TOO_DEEP = f"nested more than {MOST_LEVELS} levels deep"
_JSON_SNIFF_LENGTH = 64  # how far into a text to look for an opening brace


def parse_json(data: bytes | str) -> Any:
    """Parse JSON as `json.loads` does, but raise `DataError` if it is nested too deeply."""
    try:
        return from_json(data)
    except (ValueError, TypeError):
        # This parser is faster, but stricter. It refuses a byte-order mark, and the lone surrogates
        # that web text often has.
        pass
    try:
        value = json.loads(data)
    except RecursionError:
        raise DataError(f"it is {TOO_DEEP}") from None
    refuse_deep_nesting(value)
    return value


def refuse_deep_nesting(value: Any) -> None:
    """Raise `DataError` if a parsed value, such as one from msgpack, is nested too deeply.

    The search is breadth-first, one level at a time, so it does not recurse itself.
    """
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        if {dict, list, tuple}.isdisjoint(map(type, level)):
            return
        # Each container is visited once, since CBOR can refer to one list many times.
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        level = []
        for container in containers.values():
            level.extend(container.values() if isinstance(container, dict) else container)
    if level:
        raise DataError(f"it is {TOO_DEEP}")


def inside(value: Any, keys: Sequence[str]) -> Any:
    """Return ``value[keys[0]][keys[1]]...``, or None if a key is missing.

    Besides dicts, this looks into Arrow maps and into texts that hold a JSON object.
    """
    for key in keys:
        if not isinstance(value, dict):
            value = _as_dict(value)
        value = value.get(key)
    return value


def _as_dict(value: Any) -> dict[str, Any]:
    """Convert an Arrow map or a JSON object's text to a dict. Anything else gives an empty one."""
    is_arrow_map = isinstance(value, list) and value and isinstance(value[0], tuple)
    if is_arrow_map:
        return {str(key): item for key, item in value}
    if isinstance(value, str | bytes):
        first_character = value[:_JSON_SNIFF_LENGTH].lstrip()[:1]
        if first_character in ("{", b"{"):
            with contextlib.suppress(ValueError, DataError):  # any text may begin with a brace
                return parse_json(value)
    return {}
