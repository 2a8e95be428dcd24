"""The height and width of a sample's picture, which are read from its header."""

import json
from collections.abc import Sequence
from typing import Any

from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.values.base import FieldBlock, FieldValue, SampleValue
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat
from shardmix.util import containers
from shardmix.util.extras import missing_extra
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
    """The [height, width] of the picture or video in the first of some fields that a sample has."""

    is_worth_encoding = False

    def __init__(self, choices: list[str]) -> None:
        super().__init__(f"{IMAGE_SIZE}={json.dumps(choices)}", choices)

    def from_contents(self, contents: list[Any]) -> list[Any]:
        return list(map(_size_of_picture_or_video, contents))


def _size_of_picture_or_video(content: Any) -> list[int] | DataError:
    size = _size_or_error(content)
    if not isinstance(size, DataError) or type(content) is not bytes or holds_image("", content):
        return size
    try:
        with containers.open_container(content) as container:
            return list(containers.upright_size(container, containers.video_stream(container)))
    except ImportError as error:
        if containers.is_usual_video(content):
            raise missing_extra("video", "the size of a video", error) from None
        return size
    except Exception:  # decoders raise all kinds
        return size


def _size_or_error(content: Any) -> list[int] | DataError:
    try:
        return header_size(content)
    except (ValueError, OSError, TypeError, RecursionError) as error:
        return DataError(f"it is corrupt, or of an unknown format ({describe_error(error)})")
