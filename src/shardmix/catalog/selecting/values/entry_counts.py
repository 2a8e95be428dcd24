"""The per-sample value that `expand` goes by: a count, or the length of a list."""

import io
from collections.abc import Sequence
from typing import Any

from shardmix.catalog.selecting.values.arrays import Values, scalar_or_none
from shardmix.catalog.selecting.values.base import FieldBlock, SampleValue, split_path
from shardmix.catalog.selecting.values.file_fields import Binary
from shardmix.catalog.selecting.values.paths import value_of
from shardmix.catalog.selecting.values.stored import StoredValue
from shardmix.config.subset import SubsetSettings
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat
from shardmix.util.nesting import inside
from shardmix.util.npy import is_npy, read_header
from shardmix.util.text import printable


class EntryCount(SampleValue):
    """A stored value, for which a list counts as its length and an array as its first axis."""

    is_costly = True  # a list may hold whole files

    def __init__(self, path: str) -> None:
        super().__init__(f"__entries__={path}", path)
        self._path = path

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        return split_path(self._path, stored, shard_format)[:1]

    def compute(self, block: FieldBlock) -> Values:
        path = split_path(self._path, block.fields, block.format)
        if not path:
            return Values.missing(len(block))
        field, *keys = path
        contents = block.columns.values(field, compact=True)
        if block.format.fields_are_files:
            pairs = zip(contents, block.decoded_files(field))
            contents = [file if type(decoded) is Binary else decoded for file, decoded in pairs]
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
    return join, EntryCount(value.name) if type(value) is StoredValue else value
