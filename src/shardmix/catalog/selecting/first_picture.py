"""Finds the picture whose shape decides a sample's aspect bucket: the one that decoding takes as its first."""

import contextlib
import itertools

from shardmix.catalog.indexing.shard_start import read_start
from shardmix.config.decoding import MAP_KINDS
from shardmix.config.settings import Settings
from shardmix.config.subset import SampleSettings, SubsetSettings, choices_in
from shardmix.errors import DataError
from shardmix.formats.base import ColumnFormat, ShardFormat
from shardmix.storage.storage import Storage
from shardmix.util.images import holds_image, is_image

_LOOKED_AT = 16  # samples of a tar


def sized_by_first_picture(
    settings: Settings, name: str, shard_format: ShardFormat, url: str, storage: Storage
) -> SubsetSettings:
    """Return a subset's settings, with `aspect.size_from` set if its first picture is not the first that is stored.

    `url` is its first shard. In the usual case the settings stay as they are, and the sizes in an index serve.
    """
    subset, of_samples = settings.subsets[name], settings.for_samples_of(name)
    if subset.split_by != "aspect" or subset.aspect.size_from:
        return subset
    with contextlib.suppress(DataError):  # gathering the sizes reports it
        for stored in _pictures_of_first_samples(shard_format, url, storage, bool(subset.join)):
            choices = _first_picture(subset, of_samples, stored)
            if choices and [choice for choice in choices if choice in stored][:1] != stored[:1]:
                aspect = subset.aspect.model_copy(update={"size_from": (";".join(choices),)})
                return subset.model_copy(update={"aspect": aspect})
    return subset


def _pictures_of_first_samples(
    shard_format: ShardFormat, url: str, storage: Storage, has_joins: bool
) -> list[list[str]]:
    """Return the fields of each that hold a picture, in stored order."""
    with contextlib.closing(shard_format.glance(storage, url)) as samples:
        glances = [fields for _, fields in itertools.islice(samples, _LOOKED_AT)]
    if not isinstance(shard_format, ColumnFormat):
        return [list(filter(is_image, fields)) for fields in glances]
    binary = [field for fields in glances for field, stand_in in fields.items() if stand_in == b""]
    if len(binary) < 2 and not has_joins:  # there is no choice, and a page of pictures is large
        return []
    with contextlib.closing(read_start(shard_format, storage, url, lambda columns: binary)) as rows:
        first_row = [row for _, (_, row) in itertools.islice(rows, 1)]
    return [
        [field for field, value in row.items() if holds_image(field, value)] for row in first_row
    ]


def _first_picture(
    subset: SubsetSettings, of_samples: SampleSettings, stored: list[str]
) -> list[str]:
    """Return the fields that may hold the first picture, best first. `stored` are the pictures of one sample."""

    def is_picture(choice: str) -> bool:
        join, field = subset.source_of(choice)
        return holds_image(field, b"") if join else choice in stored

    if of_samples.fields:
        picks = map(choices_in, of_samples.fields.values())
        return next((choices for choices in picks if any(map(is_picture, choices))), [])
    named = {field: kind for field, kind in (of_samples.decode or {}).items() if field in stored}
    unnamed = sorted(set(stored) - named.keys(), key=lambda field: (field.count("."), field))
    leading = [field for field, kind in named.items() if not (unnamed and kind.name in MAP_KINDS)]
    return [*leading, *unnamed][:1]
