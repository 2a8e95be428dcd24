"""The values ``FIELD.height``, ``FIELD.width`` and ``FIELD.seconds``, from the header of a file."""

from collections.abc import Sequence
from typing import Any

from shardmix.catalog.selecting.values.arrays import Values, scalar_or_none
from shardmix.catalog.selecting.values.base import FieldBlock, SampleValue, split_path
from shardmix.catalog.selecting.values.file_fields import COMPRESSIONS
from shardmix.catalog.selecting.values.stored import StoredValue
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat
from shardmix.util import containers
from shardmix.util.extras import missing_extra
from shardmix.util.images import header_size, holds_image
from shardmix.util.nesting import inside
from shardmix.util.npy import is_npy
from shardmix.util.sound.arrays import is_sound_array
from shardmix.util.sound.files import is_only_sound, sound_seconds
from shardmix.util.text import describe_error
from shardmix.util.text_fields import TEXT_FIELD_EXTENSIONS

_SIDES = ("height", "width")
_SECONDS = "seconds"
_SNIFFED_BYTES = 512


def may_name_header(paths: Sequence[str]) -> bool:
    """Tell whether all of some paths have the form of one into a header. Only the data can say."""
    endings = tuple(f".{key}" for key in (*_SIDES, _SECONDS))
    return all(path.endswith(endings) for path in paths)


class HeaderValue(SampleValue):
    """A number from the header of a picture, a video or a sound.

    Args:
        choices: The paths, best first. The first counts whose field a sample has.
        otherwise: What they mean in any other field, as ``json.height`` is. By default that is
            what they mean to `StoredValue`, whose cache key this then has.
    """

    is_costly = True
    looks_into_files = True

    def __init__(self, choices: list[str], otherwise: SampleValue | None = None) -> None:
        name = ";".join(choices)
        super().__init__(f"__header__={otherwise.cache_key}" if otherwise else name, name)
        self._choices = choices
        self._otherwise = otherwise

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        path, otherwise = self._chosen(stored, shard_format)
        return [*path[:1], *otherwise.fields(stored, shard_format)]

    def compute(self, block: FieldBlock) -> Values:
        path, otherwise = self._chosen(block.fields, block.format)
        if len(path) != 2 or not _may_hold_media(block, path[0]):
            return otherwise.compute(block)
        field, key = path
        contents = block.columns.values(field)
        are_media = [_is_media(field, content) for content in contents]
        if not any(are_media):
            return otherwise.compute(block)
        results = [
            _from_header(field, content, key) if is_media else _from_other(content, key)
            for content, is_media in zip(contents, are_media)
        ]
        return Values(results)

    def _chosen(
        self, stored: Sequence[str], shard_format: ShardFormat
    ) -> tuple[list[str], SampleValue]:
        """Split the first choice whose field is stored, and return its other meaning too."""
        for choice in self._choices:
            if path := split_path(choice, stored, shard_format):
                break
        return path, self._otherwise or StoredValue(choice)


def _may_hold_media(block: FieldBlock, field: str) -> bool:
    """Rule out the fields that hold values, without making an object for each sample."""
    if block.format.fields_are_files:
        extension = field.rpartition(".")[2]
        return extension not in TEXT_FIELD_EXTENSIONS and extension not in COMPRESSIONS
    [first] = block.columns.values(field, slice(1))
    if isinstance(first, dict):
        return "bytes" in first or is_sound_array(first)  # the structs of `datasets`
    return not isinstance(first, str | list)


def _is_media(field: str, content: Any) -> bool:
    if is_sound_array(content):
        return content.keys().isdisjoint((*_SIDES, _SECONDS))  # a stored value comes first
    if type(content) is not bytes or is_npy(content):
        return False
    head = content[:_SNIFFED_BYTES]
    if head.lstrip().startswith(b"{"):
        return False
    return holds_image(field, content) or b"\0" in head or b"\xff" in head  # no text has those


def _from_other(content: Any, key: str) -> Any:
    """Return the value of a sample that has no such file, although its neighbours do."""
    if isinstance(content, DataError):
        return content
    return scalar_or_none(inside(content, [key]))


def _from_header(field: str, data: Any, key: str) -> float | DataError | None:
    """Return a file's upright side or its duration, or None if such a file has none."""
    try:
        if holds_image(field, data):
            return header_size(data)[_SIDES.index(key)] if key in _SIDES else None
        if not (is_sound_array(data) or is_only_sound(data)):
            with containers.open_container(data) as container:
                stream = containers.video_stream(container)
                is_moving = stream is not None and not containers.is_still(stream)
                if is_moving or not container.streams.audio:  # a sound may have cover art
                    return _of_video(container, stream, key)
        return sound_seconds(data) if key == _SECONDS else None
    except ImportError as error:
        raise missing_extra("audio", f"the {key} of a sound or a video", error) from None
    except Exception as error:  # decoders raise all kinds
        return DataError(f"it is corrupt, or of an unknown format ({describe_error(error)})")


def _of_video(container: Any, stream: Any, key: str) -> float:
    if key == _SECONDS:
        return containers.video_seconds(container, stream)
    return containers.upright_size(container, stream)[_SIDES.index(key)]
