"""Finds the picture whose shape decides a sample's aspect bucket: the one that decoding takes as its first."""

import contextlib
import itertools
from collections.abc import Iterator

from shardmix.catalog.images import holds_image, is_image
from shardmix.config.settings import Settings
from shardmix.config.subset import SampleSettings, SubsetSettings, choices_in
from shardmix.errors import DataError
from shardmix.formats.base import ColumnFormat, ShardFormat
from shardmix.storage.storage import Storage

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
        for stored in _pictures_of_first_samples(shard_format, url, storage):
            choices = _first_picture(subset, of_samples, stored)
            if choices and [choice for choice in choices if choice in stored][:1] != stored[:1]:
                aspect = subset.aspect.model_copy(update={"size_from": (";".join(choices),)})
                return subset.model_copy(update={"aspect": aspect})
    return subset


def _pictures_of_first_samples(shard_format: ShardFormat, url: str, storage: Storage) -> Iterator[list[str]]:
    """Yield the fields of each that hold a picture, in stored order."""
    if isinstance(shard_format, ColumnFormat):
        shard = shard_format.open(storage, url)
        if shard.summary.samples:
            row = next(shard.read(range(1), shard.fields, 1))
            yield [field for field in shard.fields if holds_image(field, row.values(field)[0])]
        return
    with contextlib.closing(shard_format.glance(storage, url)) as samples:
        for _, fields in itertools.islice(samples, _LOOKED_AT):
            yield list(filter(is_image, fields))


def _first_picture(subset: SubsetSettings, of_samples: SampleSettings, stored: list[str]) -> list[str]:
    """Return the fields that may hold the first picture, best first. `stored` are the pictures of one sample."""

    def is_picture(choice: str) -> bool:
        join, field = subset.source_of(choice)
        return holds_image(field, b"") if join else choice in stored

    if of_samples.fields:
        picks = map(choices_in, of_samples.fields.values())
        return next((choices for choices in picks if any(map(is_picture, choices))), [])
    named = [field for field in of_samples.decode or () if field in stored]
    return named[:1] or sorted(stored, key=lambda field: (field.count("."), field))[:1]
