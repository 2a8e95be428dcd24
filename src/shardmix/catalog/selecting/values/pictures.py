"""The height and width of a sample's picture, which are read from its header."""

import json
from collections.abc import Sequence
from typing import Any

from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.values.base import FieldBlock, FieldValue, SampleValue
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat
from shardmix.util.images import header_size, holds_image, is_image
from shardmix.util.text import describe_error

IMAGE_SIZE = "__size__"


class FirstPictureSize(SampleValue):
    """The [height, width] of the first picture that a sample stores."""

    is_worth_encoding = False
    looks_into_files = True

    def __init__(self) -> None:
        super().__init__(IMAGE_SIZE, "its first picture")

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        if shard_format.fields_are_files:
            return list(filter(is_image, stored))[:1]
        return list(stored)  # only a column's values tell whether they are pictures

    def compute(self, block: FieldBlock) -> Values:
        sizes: list[Any] = [None] * len(block)
        for field in self.fields(block.fields, block.format):
            if None not in sizes:
                break
            for position, content in enumerate(block.columns.values(field)):
                if sizes[position] is None and holds_image(field, content):
                    sizes[position] = _size_or_error(content)
        return Values(sizes)


class PictureSize(FieldValue):
    """The [height, width] of the picture in the first of some fields that a sample has."""

    is_worth_encoding = False

    def __init__(self, choices: list[str]) -> None:
        super().__init__(f"{IMAGE_SIZE}={json.dumps(choices)}", choices)

    def from_contents(self, contents: list[Any]) -> list[Any]:
        return list(map(_size_or_error, contents))


def _size_or_error(content: Any) -> list[int] | DataError:
    try:
        return header_size(content)
    except (ValueError, OSError, TypeError, RecursionError) as error:
        return DataError(f"it is corrupt, or of an unknown format ({describe_error(error)})")
