"""Estimates how large the samples of some shards are, and how many are decoded together.

The shuffle's blocks and windows go by these numbers, so changing them changes the order.
"""

import contextlib
import itertools
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog import shared_index
from shardmix.catalog.catalog import SINGLE_SAMPLES, DecodeUnit
from shardmix.catalog.listing import Listing, first_with_samples
from shardmix.catalog.outlines import OutlineFiles
from shardmix.errors import DataError, errors_at
from shardmix.formats import compression
from shardmix.formats.base import ShardFormat, Summary
from shardmix.storage.base import NotFound
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints, ceil_div
from shardmix.util.urls import redact_url

USUAL_SAMPLE_BYTES = 2**17  # assumed where nothing tells
USUAL_PACKING = 3  # how much a compressed shard is assumed to grow, where no index tells
_LEAST_SAMPLE_BYTES = 512
_SIMILAR_COUNTS = 4  # times
_REGULAR_SHARE = 0.9  # of the samples, whose shards must have units of the usual size
_LEAST_DECODED_BYTES = 2**18  # less than this is not worth a request and a job of its own


class Measurements(NamedTuple):
    """What the `Catalog` fields of the same names say, and whether any shard is compressed."""

    sample_bytes: int
    decode_unit: DecodeUnit = SINGLE_SAMPLES
    is_compressed: bool = False


def measure(
    listing: Listing,
    shard_format: ShardFormat,
    wanted: Container[str] | None,
    storage: Storage,
    outlines: OutlineFiles,
) -> Measurements:
    """Measure the samples of some shards. Where no index tells, the first shard stands for all.

    Args:
        wanted: The fields that are read, or None for all.
        outlines: They spare reading the first shard, where its index has one.
    """
    if shard_format.needs_offsets:
        return _measure_by_sizes(listing, storage)
    return _measure_by_metadata(listing, shard_format, wanted, storage, outlines)


def _measure_by_sizes(listing: Listing, storage: Storage) -> Measurements:
    """Divide the shards' decompressed lengths by their counts."""
    rows = listing.rows
    first = first_with_samples(rows)
    url = listing.urls[first]
    unindexed = itertools.compress(listing.urls, (rows["compressed"] < 0).tolist())
    is_compressed = bool((rows["compressed"] > 0).any()) or any(
        urls.unsigned(shard).endswith(compression.SUFFIXES) for shard in unindexed
    )
    size = -1
    if rows["compressed"][first] < 0 and not urls.is_pipe(url):
        # A plan can be made from manifests alone, and reading will report a missing shard.
        with contextlib.suppress(NotFound):
            with errors_at(f"shard {redact_url(url)}"):
                size = storage.stat(url).size
            head = storage.read(url, compression.HEAD_BYTES)
            is_compressed |= bool(compression.compression_of(head))

    has_length = rows["length"] >= 0
    if has_length[first]:
        length = int(rows["length"][has_length].sum())
        count = int(rows["count"][has_length].sum())
    elif size >= 0:
        length = size * (USUAL_PACKING if is_compressed else 1)
        count = int(rows["count"][first])
    else:
        length = USUAL_SAMPLE_BYTES
        count = 1
    sample_bytes = max(_LEAST_SAMPLE_BYTES, length // max(count, 1))
    return Measurements(sample_bytes, is_compressed=is_compressed)


def _measure_by_metadata(
    listing: Listing,
    shard_format: ShardFormat,
    wanted: Container[str] | None,
    storage: Storage,
    outlines: OutlineFiles,
) -> Measurements:
    """Ask the first shard what its `wanted` fields take, and how far apart its entry points are."""
    first = first_with_samples(listing.rows)
    url = listing.urls[first]
    row = listing.rows[first]
    origin = listing.origins[row["origin"]]
    known = Summary(
        -1, int(row["size"]), index_url=shared_index.offsets_url(origin, int(row["part"]))
    )
    outline = outlines.find(storage, origin, row)
    # These stay if the shard is corrupt, which reading reports.
    file_bytes = 0.0
    decoded_bytes = float(USUAL_SAMPLE_BYTES)
    unit_samples = 1
    regular_samples = 0
    growth = 1
    with errors_at(f"shard {redact_url(url)}"), contextlib.suppress(DataError):
        shard = (outline and outline.sizes) or shard_format.open(storage, url, known)
        fields = [field for field in shard.fields if wanted is None or field in wanted]
        file_bytes, decoded_bytes = shard.row_bytes(fields)
        counts = np.diff(shard.entry_points)
        # The size-weighted mean: that of the group in which a random sample lies.
        unit_samples = int(counts @ counts) // max(1, int(counts.sum()))
        regular_samples = _regular_unit(counts, listing.rows)
        growth = shard.measure_growth(fields)
    sample_bytes = max(_LEAST_SAMPLE_BYTES, int(decoded_bytes * growth))
    least = max(1, _LEAST_DECODED_BYTES // sample_bytes)
    step = ceil_div(least, regular_samples) * regular_samples if regular_samples else 0
    unit = DecodeUnit(max(unit_samples, least), least, file_bytes, growth, step)
    return Measurements(sample_bytes, unit)


def _regular_unit(first_units: Ints, rows: NDArray[Any]) -> int:
    """Return after how many samples of any shard a unit starts, or 0 if that varies.

    Args:
        first_units: The samples in each unit of the first shard. They stand for all, unless every
            shard's are known.
        rows: The shards.
    """
    counts, units = rows["count"], rows["group_rows"]
    if (units >= 0).all():
        has_several = units < counts
        unit = int(np.median(units[has_several]) if has_several.any() else counts.max())
        fits = (counts <= unit) | ((units > 0) & (unit % np.maximum(units, 1) == 0))
        return unit if counts[fits].sum() >= _REGULAR_SHARE * counts.sum() else 0
    if len(first_units) > 1:
        is_regular = (first_units[:-1] == first_units.max()).all()
        return int(first_units[0]) if is_regular else 0
    # Shards that are about as large as the first are one unit each, like the first.
    largest = int(counts.max())
    return largest if largest <= _SIMILAR_COUNTS * first_units.sum() else 0
