"""Finds the value that a path such as ``json.lang`` names in one sample."""

import json
from collections.abc import Callable, Container, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.compression import unpack_whole
from shardmix.util.nesting import inside, parse_json
from shardmix.util.text import printable
from shardmix.util.text_fields import INTEGER_EXTENSIONS, JSON_EXTENSIONS

PACKINGS = {
    "gz": "gzip",
    "zst": "zstd",
    "zstd": "zstd",
    "xz": "xz",
    "bz2": "bzip2",
}  # by a field's last extension
LONGEST_TEXT = 1000  # a longer text is content, not a label
_TEXT_EXTENSIONS = frozenset(("txt", "text", "transcript", *INTEGER_EXTENSIONS, *JSON_EXTENSIONS))


class BinaryField(Exception):
    """A path leads to a field that is intact but holds no values, such as a JPEG. The message is the field's name."""


def split_path(path: str, fields: Container[str], spelt: Callable[[str], str] = str) -> list[str]:
    """Return the field that a path starts with, which may have dots itself, and then the keys inside it.

    The list is empty if the path starts with none of the fields.
    """
    parts = path.split(".")
    for end in range(len(parts), 0, -1):
        if (name := spelt(".".join(parts[:end]))) in fields:
            return [name, *parts[end:]]
    return []


def usable(value: Any) -> Any:
    """Return a value as selections see it: a number, a truth value or a short text, or else None."""
    if (
        value is None
        or isinstance(value, dict | list | tuple | bytes | np.ndarray | DataError)
        or value != value
    ):
        return None
    value = (
        value if isinstance(value, int | float | str | Decimal) else str(value)
    )  # such as a date
    return None if isinstance(value, str) and len(value) > LONGEST_TEXT else value


def value_in_row(path: str, row: Mapping[str, Any]) -> Any:
    """Return the value at a path, or None if the row lacks it."""
    names = split_path(path, row)
    return usable(inside(row[names[0]], names[1:])) if names else None


def value_in_files(
    path: str, files: Mapping[str, bytes], parsed: dict[str, Any], limits: Limits
) -> Any:
    """Return the value at a path in a tar's sample, or None if it lacks it. `parsed` keeps its files for other paths.

    Raises `DataError` if the file is damaged, and `BinaryField` if it is of a kind that holds no values.
    """
    if not (names := split_path(path, files, str.lower)):
        return None
    name, *keys = names
    if name not in parsed:
        try:
            parsed[name] = _parse_file(name, files[name], limits)
        except BinaryField:
            if _TEXT_EXTENSIONS.isdisjoint(keys):
                raise
            return None  # the path names another field, such as jpg.json, which this sample lacks
        except DataError as error:
            raise DataError(f"its field {printable(name)!r} is damaged: {error}") from None
    return usable(inside(parsed[name], keys))


def _parse_file(name: str, data: bytes, limits: Limits) -> Any:
    stem, _, extension = name.rpartition(".")
    if extension in PACKINGS:
        data = unpack_whole(data, PACKINGS[extension], limits.decompressed_bytes)
        extension = stem.rpartition(".")[2]
    try:
        if extension in JSON_EXTENSIONS:
            return parse_json(data)
        text = data.decode("utf-8-sig").strip()
        return (
            int(text)
            if extension in INTEGER_EXTENSIONS and text.removeprefix("-").isdecimal()
            else text
        )
    except UnicodeDecodeError:
        raise (
            DataError("it is not UTF-8") if extension in _TEXT_EXTENSIONS else BinaryField(name)
        ) from None
    except json.JSONDecodeError as error:
        raise DataError(f"it is not JSON ({error})") from None
    except ValueError:
        raise DataError("it has a number of too many digits") from None
