"""The one limit on how deeply a stored value may be nested.

Pickling, copying and printing a value all recurse. A deeper one would raise RecursionError far from its cause, for
example as a worker hands its batch over, so it counts as damage where it is parsed.
"""

import itertools
import json
from typing import Any

from pydantic_core import from_json

from shardmix.errors import DataError

MOST_LEVELS = 200  # lists and objects around a value. pydantic's parser stops here too, so JSON needs no extra check
TOO_DEEP = f"nested more than {MOST_LEVELS} levels deep"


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
        contents = (item.values() if isinstance(item, dict) else item for item in containers.values())
        level = list(itertools.chain.from_iterable(contents))
    if level:
        raise DataError(f"it is {TOO_DEEP}")
