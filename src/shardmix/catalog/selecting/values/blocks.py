"""Reads a few fields of a whole shard in blocks, and goes on after a corrupt part where it can."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

from shardmix.errors import DataError
from shardmix.formats.base import OpenShard
from shardmix.formats.cursor import END, ScanOptions
from shardmix.formats.tables import SampleBlock

MOST_BLOCK_SAMPLES = 2**16


class CorruptPart(NamedTuple):
    """Stands for samples that cannot be read."""

    error: DataError
    samples: int  # 0 if their number is not known, and then nothing follows


def read_blocks(
    shard: OpenShard, options: ScanOptions
) -> Generator[SampleBlock | CorruptPart, None, None]:
    """Yield all of a shard's samples in their order."""
    if shard.summary.samples < 0:
        yield from _read_span(shard, options, 0, END)
        return
    _, sample_bytes = shard.row_bytes(options.pick(shard.fields))
    sample_bytes = max(sample_bytes, options.block_bytes / MOST_BLOCK_SAMPLES)
    block_samples = max(1, int(options.block_bytes / sample_bytes))
    options = replace(options, sample_bytes=sample_bytes)
    for start, stop in itertools.pairwise(shard.section_starts(block_samples).tolist()):
        yield from _read_span(shard, options, start, stop)


def _read_span(
    shard: OpenShard, options: ScanOptions, start: int, stop: int
) -> Iterator[SampleBlock | CorruptPart]:
    with contextlib.closing(shard.cursor(options, start, stop)) as cursor:
        try:
            yield from cursor.read_until()
            return
        except DataError as error:
            unread = 0 if stop == END else max(0, stop - cursor.position)
            corrupt = CorruptPart(error, unread)
    inner = sorted({point for point in shard.entry_points.tolist() if start < point < stop})
    if not inner or cursor.position > start:
        yield corrupt
        return
    # Try each stretch alone, so that the intact ones are not lost with the corrupt one.
    for part_start, part_stop in itertools.pairwise([start, *inner, stop]):
        yield from _read_span(shard, options, part_start, part_stop)
