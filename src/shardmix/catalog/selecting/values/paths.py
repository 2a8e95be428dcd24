"""Turns the paths by which settings name values into `SampleValue`s."""

from shardmix.catalog.selecting.values.base import SampleValue
from shardmix.catalog.selecting.values.functions import FunctionName
from shardmix.catalog.selecting.values.headers import HeaderValue, may_name_header
from shardmix.catalog.selecting.values.pictures import IMAGE_SIZE, FirstPictureSize
from shardmix.catalog.selecting.values.stored import (
    KEY,
    KEY_COLUMN_PREFIX,
    SAMPLE_KEY,
    KeyColumn,
    StoredValue,
)
from shardmix.config.subset import SubsetSettings


def value_of(settings: SubsetSettings, path: str) -> tuple[str | None, SampleValue]:
    """Return where the value is that a path in a subset's settings names, and that value.

    The place is the name of a join, or None for the subset's own shards. A name in `values` hides
    a stored field of that name.
    """
    if path in settings.values:
        return None, FunctionName(path)
    join, path_in_source = settings.source_of(path)
    return join, value_at(path_in_source)


def value_at(path: str) -> SampleValue:
    """Return the value that a path names in some shards. For one in settings, use `value_of`."""
    if path == KEY:
        return SAMPLE_KEY
    if path == IMAGE_SIZE:
        return FirstPictureSize()
    if path.startswith(KEY_COLUMN_PREFIX):
        return KeyColumn(path.removeprefix(KEY_COLUMN_PREFIX))
    if may_name_header(choices := path.split(";")):
        return HeaderValue(choices)
    return StoredValue(path)
