"""The values that a sample stores, and its key."""

from collections.abc import Sequence
from typing import Any

from shardmix.catalog.selecting.keys import key_texts
from shardmix.catalog.selecting.values.arrays import LONGEST_TEXT, Values, scalar_or_none
from shardmix.catalog.selecting.values.base import FieldBlock, SampleValue, split_path
from shardmix.catalog.selecting.values.file_fields import Binary
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.formats.base import ShardFormat
from shardmix.util.images import holds_image
from shardmix.util.nesting import inside
from shardmix.util.text import printable
from shardmix.util.text_fields import TEXT_FIELD_EXTENSIONS

KEY = "__key__"
KEY_COLUMN_PREFIX = f"{KEY}="


class StoredValue(SampleValue):
    """A column or a small field such as ``cls``, or a key inside one such as ``json.lang``."""

    _cache_key_prefix = ""

    def __init__(self, path: str) -> None:
        super().__init__(self._cache_key_prefix + path, path)
        self._path = path

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        return split_path(self._path, stored, shard_format)[:1]

    def compute(self, block: FieldBlock) -> Values:
        path = split_path(self._path, block.fields, block.format)
        if not path:
            return Values.missing(len(block))
        field, *keys = path
        if block.format.fields_are_files:
            return self._from_files(block, field, keys)
        return self._from_column(block, field, keys)

    def _from_files(self, block: FieldBlock, field: str, keys: list[str]) -> Values:
        # A path such as jpg.json may name another field, which these samples merely lack.
        names_another_field = not TEXT_FIELD_EXTENSIONS.isdisjoint(keys)
        if_binary = None if names_another_field else self._not_a_value(field)

        def value_in(content: Any) -> Any:
            if type(content) is Binary:
                return if_binary
            if isinstance(content, DataError):
                return DataError(f"the field {printable(field)!r} is corrupt: {content}")
            return scalar_or_none(inside(content, keys))

        return Values(list(map(value_in, block.decoded_files(field))))

    def _from_column(self, block: FieldBlock, field: str, keys: list[str]) -> Values:
        if keys and keys[0] != "path":  # the pictures of Hugging Face's datasets do have a path
            [first] = block.columns.values(field, slice(1))
            if holds_image(field, first):
                raise self._not_a_value(field)
        vectorized = block.numbers_or_codes([field, *keys])
        if vectorized is None:
            contents = block.columns.values(field)
            return Values([scalar_or_none(inside(content, keys)) for content in contents])
        entries, codes = vectorized
        if codes is not None and not _are_short_texts(entries):
            entries = list(map(scalar_or_none, entries))
        return Values(entries, codes)

    def _not_a_value(self, field: str) -> ConfigError:
        return ConfigError(
            f"{printable(self._path)} cannot be a value, since the field {printable(field)!r} is "
            "neither text nor JSON. Use a small field, a key inside JSON, or the height, width or "
            "seconds of a file. For anything else, set a function in values"
        )


def _are_short_texts(entries: list[Any]) -> bool:
    return set(map(type, entries)) == {str} and max(map(len, entries)) <= LONGEST_TEXT


class SampleKey(SampleValue):
    """The key that the format stores with a sample. See also `with_key_column`."""

    is_worth_encoding = False

    def __init__(self) -> None:
        super().__init__(KEY, KEY)

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        return []

    def compute(self, block: FieldBlock) -> Values:
        keys = block.columns.keys()
        return Values.missing(len(block)) if keys is None else Values(keys)


class KeyColumn(SampleValue):
    """What the setting `key` names, as text: a table's column, or a value in a tar's files."""

    is_worth_encoding = False

    def __init__(self, column: str) -> None:
        super().__init__(KEY_COLUMN_PREFIX + column, column)
        self._column = column
        self._in_files = StoredValue(column)

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        if shard_format.fields_are_files:
            return self._in_files.fields(stored, shard_format)
        return [self._column] if self._column in stored else []

    def compute(self, block: FieldBlock) -> Values:
        if block.format.fields_are_files:
            values = self._in_files.compute(block).to_list()
            keys = zip(values, key_texts(values))
            return Values(
                [value if isinstance(value, ShardmixError) else key for value, key in keys]
            )
        if self._column not in block.fields:
            return Values.missing(len(block))
        return Values(key_texts(block.columns.values(self._column)))


SAMPLE_KEY = SampleKey()


def with_key_column(value: SampleValue, key_column: str | None) -> SampleValue:
    """Replace `SAMPLE_KEY` by the column that the setting `key` names, if there is one."""
    return KeyColumn(key_column) if key_column and value == SAMPLE_KEY else value
