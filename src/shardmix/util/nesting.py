"""Nested values: parsing them, looking inside them, and the one limit on their depth.

Pickling, copying and printing a value all recurse. A deeper one would raise RecursionError far from its cause, for
example as a worker hands its batch over, so it counts as damage where it is parsed.
"""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from shardmix.errors import DataError

MOST_LEVELS = 200  # lists and objects around a value. pydantic's parser stops here too, so JSON needs no extra check
TOO_DEEP = f"nested more than {MOST_LEVELS} levels deep"
_LOOKED_AT = 64  # characters of a text, to tell whether it may be JSON


def parse_json(data: bytes | str) -> Any:
    """Parse JSON as `json.loads` does, but raise `DataError` if it is nested too deeply."""
    try:
        return from_json(data)
    except (ValueError, TypeError):
        pass  # this faster parser also refuses a byte-order mark, and the half surrogate pairs that web text often has
    try:
        value = json.loads(data)
    except RecursionError:
        raise DataError(f"it is {TOO_DEEP}") from None
    refuse_deep_nesting(value)
    return value


def refuse_deep_nesting(value: Any) -> None:
    """Raise `DataError` if a value that another parser has made, such as msgpack's, is nested too deeply."""
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        if {dict, list, tuple}.isdisjoint(map(type, level)):
            return
        # By identity, since CBOR can refer to one list many times.
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        contents = (
            item.values() if isinstance(item, dict) else item for item in containers.values()
        )
        level = list(itertools.chain.from_iterable(contents))
    if level:
        raise DataError(f"it is {TOO_DEEP}")


def inside(value: Any, keys: Sequence[str]) -> Any:
    """Follow keys into objects, Arrow's maps and texts that hold a JSON object. Return None where one is lacking."""
    for key in keys:
        value = (value if isinstance(value, dict) else _as_dict(value)).get(key)
    return value


def _as_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # the entries of a map
        return {str(key): item for key, item in value}
    if isinstance(value, str | bytes) and value[:_LOOKED_AT].lstrip()[:1] in ("{", b"{"):
        with contextlib.suppress(ValueError, DataError):  # any text may begin with a brace
            return parse_json(value)
    return {}
