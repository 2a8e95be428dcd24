"""Finds the picture that decides a sample's aspect bucket: the one that decoding takes first."""

import contextlib
import itertools
from collections.abc import Callable

from shardmix.catalog.outlines import Outline, Unanswered
from shardmix.catalog.shard_start import glance_at_fields, outlined_start, read_start
from shardmix.config.decoding import MAP_KINDS
from shardmix.config.settings import Settings
from shardmix.config.subset import SampleSettings, SubsetSettings, choices_in
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat
from shardmix.storage.storage import Storage
from shardmix.util.images import holds_image, is_image

_LOOKED_AT = 16  # samples


def sized_by_first_picture(
    settings: Settings,
    name: str,
    shard_format: ShardFormat,
    url: str,
    storage: Storage,
    find_outline: Callable[[], Outline | None] = lambda: None,
) -> SubsetSettings:
    """Return a subset's settings, with `aspect.size_from` set if that is needed.

    It is needed if the picture that is decoded first is a video, or is not the one that is stored
    first. Usually neither holds, so the settings stay and the sizes in an index can be used.

    Args:
        settings: Those of the mix.
        name: The subset's name.
        shard_format: The format of its shards.
        url: Its first shard.
        storage: Has the subset's options.
        find_outline: Returns that shard's outline, if it has one.
    """
    subset = settings.subsets[name]
    if subset.split_by != "aspect" or subset.aspect.size_from:
        return subset
    videos = _video_fields(settings.for_samples_of(name))
    try:
        samples = _pictures_of_first_samples(
            shard_format, url, storage, find_outline(), bool(subset.join), videos
        )
    except DataError:  # gathering the sizes reports it
        return subset
    for stored in samples:
        choices = _first_picture(subset, settings.for_samples_of(name), stored, videos)
        present = [choice for choice in choices if choice in stored]
        if choices and (present[:1] != stored[:1] or not videos.isdisjoint(choices)):
            aspect = subset.aspect.model_copy(update={"size_from": (";".join(choices),)})
            return subset.model_copy(update={"aspect": aspect})
    return subset


def _video_fields(sample_settings: SampleSettings) -> set[str]:
    """Return the stored fields that `decode` makes videos."""
    picks = sample_settings.fields or {}
    kinds = (sample_settings.decode or {}).items()
    names = [name for name, kind in kinds if kind.name == "video"]
    return {choice for name in names for choice in choices_in(picks.get(name, name))}


def _pictures_of_first_samples(
    shard_format: ShardFormat,
    url: str,
    storage: Storage,
    outline: Outline | None,
    has_joins: bool,
    videos: set[str],
) -> list[list[str]]:
    """Return for each of a shard's first samples the fields that hold a picture, as stored."""
    with contextlib.closing(glance_at_fields(shard_format, storage, url, outline)) as glances:
        samples = list(itertools.islice(glances, _LOOKED_AT))
    if not shard_format.reads_fields_separately:
        return [
            [field for field in sample if is_image(field) or field in videos] for sample in samples
        ]

    # Such a format shows only each field's type, and any field of bytes may hold a picture.
    binary = [field for sample in samples for field, value in sample.items() if value == b""]
    stored_videos = [field for sample in samples[:1] for field in sample if field in videos]
    if stored_videos:  # a table's video is taken for its first picture, since reading it is costly
        return [stored_videos]
    if len(binary) < 2 and not has_joins:  # there is no choice, and a page of pictures is large
        return []
    with contextlib.suppress(Unanswered):
        for sample in outlined_start(shard_format, outline, lambda _: binary):
            return [
                [field for field, value in sample.values.items() if value and value.holds_image]
            ]
    with contextlib.closing(read_start(shard_format, storage, url, lambda _: binary)) as rows:
        for _, (_, row) in rows:
            return [[field for field, value in row.items() if holds_image(field, value)]]
    return []


def _first_picture(
    subset: SubsetSettings, sample_settings: SampleSettings, stored: list[str], videos: set[str]
) -> list[str]:
    """Return the fields that may hold the first picture, best first, given a sample's pictures."""

    def is_picture(choice: str) -> bool:
        join, field = subset.source_of(choice)
        return holds_image(field, b"") or choice in videos if join else choice in stored

    if sample_settings.fields:
        picks = map(choices_in, sample_settings.fields.values())
        return next((choices for choices in picks if any(map(is_picture, choices))), [])

    # Pictures that `decode` names come first, but a mask or a depth map yields to any other.
    decode = sample_settings.decode or {}
    named = [field for field in decode if field in stored]
    unnamed = sorted(set(stored) - set(named), key=lambda field: (field.count("."), field))
    if unnamed:
        named = [field for field in named if decode[field].name not in MAP_KINDS]
    return [*named, *unnamed][:1]
