"""Looks up stored numbers that may differ between the entries of a sample under `expand`."""

import io
import math
from collections.abc import Callable, Container, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

from shardmix.catalog.selecting.values.file_fields import decode_files
from shardmix.config.clips import readings_of
from shardmix.config.storage import Limits
from shardmix.config.values import number
from shardmix.errors import DataError
from shardmix.util.nesting import inside
from shardmix.util.npy import is_npy
from shardmix.util.text import describe_error, printable

# A sample's one value, or a list with that of each entry.
EntryValues: TypeAlias = Any


def content_of_file(field: str, data: bytes, limits: Limits) -> Any:
    """Return the values in a small file of a tar's sample, or raise `DataError`."""
    if is_npy(data):
        try:
            return np.load(io.BytesIO(data), allow_pickle=False).tolist()
        except (ValueError, EOFError) as error:
            content = DataError(describe_error(error))
    else:
        [content] = decode_files(field, [data], limits)
    if isinstance(content, DataError):
        raise DataError(f"the field {printable(field)!r} is corrupt: {content}")
    return content


def fields_on_the_way(
    path: str, expand: str | None, stored: Container[str]
) -> list[tuple[str, list[str]]]:
    """Return the stored field and the keys inside it, for each reading of a path that has one.

    A field may have dots itself, and the longest wins. A tar's fields are in lower case.
    """
    found = []
    for reading in readings_of(path, expand):
        parts = reading.split(".")
        for end in range(len(parts), 0, -1):
            name = ".".join(parts[:end])
            if name in stored or name.lower() in stored:
                found.append((name if name in stored else name.lower(), parts[end:]))
                break
    return found


def find_values(
    path: str, expand: str | None, stored: Container[str], content_of: Callable[[str], Any]
) -> EntryValues:
    """Return a sample's value at a path, or None. If a list is on the way, return one per entry.

    Args:
        path: Such as ``json.start``, or ``json.segments.start`` through a list.
        expand: The subset's setting. Without it a list has no meaning, and gives None.
        stored: The sample's fields.
        content_of: Returns the content of one of those as Python's values.
    """
    for field, keys in fields_on_the_way(path, expand, stored):
        values = _inside_entries(content_of(field), keys)
        if not isinstance(values, list):
            if values is not None:
                return values
        elif expand and any(value is not None for value in values):
            return values
    return None


def seconds_of(values: EntryValues, entry: int) -> float | None:
    """Return an entry's value as a number of seconds, or None if it is not one."""
    if isinstance(values, list):
        values = values[entry] if entry < len(values) else None
    try:
        seconds = float(values if type(values) is Decimal else number(values))
    except (ValueError, OverflowError):
        return None
    return seconds if 0 <= seconds < math.inf else None


def _inside_entries(content: Any, keys: Sequence[str]) -> EntryValues:
    for depth in range(len(keys) + 1):
        if isinstance(content, np.ndarray | memoryview):
            content = content.tolist()
        is_arrow_map = isinstance(content, list) and content and isinstance(content[0], tuple)
        if isinstance(content, list) and not is_arrow_map:
            return [_inside_entry(entry, keys[depth:]) for entry in content]
        content = inside(content, keys[depth : depth + 1])
    return content


def _inside_entry(entry: Any, keys: Sequence[str]) -> Any:
    """Look into one entry. If that is a list such as [start, end], its key is a position."""
    if isinstance(entry, list) and len(keys) == 1 and keys[0].isdecimal():
        position = int(keys[0])
        return entry[position] if position < len(entry) else None
    return inside(entry, keys)
