"""The per-sample value that `expand` goes by: a count, or the length of a list."""

import io
from typing import Any

from shardmix.catalog.selecting.values.arrays import Values, scalar_or_none
from shardmix.catalog.selecting.values.base import FieldBlock, SampleValue
from shardmix.catalog.selecting.values.file_fields import Binary
from shardmix.catalog.selecting.values.headers import HeaderValue
from shardmix.catalog.selecting.values.paths import value_of
from shardmix.catalog.selecting.values.stored import StoredValue
from shardmix.config.subset import SubsetSettings
from shardmix.errors import DataError
from shardmix.util.nesting import inside
from shardmix.util.npy import is_npy, read_header
from shardmix.util.text import printable


class EntryCount(StoredValue):
    """A stored value, for which a list counts as its length and an array as its first axis."""

    is_costly = True  # a list may hold whole files
    _cache_key_prefix = "__entries__="

    def _from_files(self, block: FieldBlock, field: str, keys: list[str]) -> Values:
        pairs = zip(block.columns.values(field), block.decoded_files(field))
        contents = [file if type(decoded) is Binary else decoded for file, decoded in pairs]
        return Values([_count_in(content, keys) for content in contents])

    def _from_column(self, block: FieldBlock, field: str, keys: list[str]) -> Values:
        contents = block.columns.values(field, compact=True)
        return Values([_count_in(content, keys) for content in contents])


def _count_in(content: Any, keys: list[str]) -> Any:
    if isinstance(content, DataError):
        return content
    value = inside(content, keys)
    if isinstance(value, list | memoryview):
        return len(value)
    if not (isinstance(value, bytes) and is_npy(value)):
        return scalar_or_none(value)
    try:
        shape, _ = read_header(io.BytesIO(value))
    except ValueError as error:
        return DataError(f"its header is corrupt ({printable(error)})")
    return shape[0] if shape else None


def entry_count_of(settings: SubsetSettings) -> tuple[str | None, SampleValue]:
    """Return what `value_of` does, for the path in a subset's `expand`."""
    assert settings.expand is not None
    join, value = value_of(settings, settings.expand)
    if type(value) is HeaderValue and ";" not in value.name:
        return join, HeaderValue([value.name], otherwise=EntryCount(value.name))
    return join, EntryCount(value.name) if type(value) is StoredValue else value
