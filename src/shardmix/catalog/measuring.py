"""Estimates how large the samples of some shards are. The shuffle's windows and the readers' buffers go by that."""

import contextlib
import itertools
import math
from collections.abc import Container

import numpy as np

from shardmix.catalog.catalog import RowGroups
from shardmix.catalog.listing import Listing, first_with_samples
from shardmix.errors import DataError, errors_at
from shardmix.formats import compression
from shardmix.formats.base import ColumnFormat, Summary
from shardmix.storage.base import NotFound
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.urls import redact_url

USUAL_SAMPLE_BYTES = 2**17  # assumed where nothing tells
USUAL_PACKING = 3  # how much a compressed shard is assumed to grow, where no index tells
_LEAST_SAMPLE_BYTES = 512
_LEAST_DECODED_BYTES = 2**18  # less than this is not worth a request and a job of its own
_PROBED_ROWS, _PROBED_ROW_BYTES = 64, 2**12


def measure_samples(listing: Listing, storage: Storage) -> tuple[int, bool]:
    """The bytes that a sample takes in an uncompressed shard, and whether any shard is compressed.

    Where no index tells, the first shard stands for all.
    """
    rows = listing.rows
    first = first_with_samples(rows)
    url = listing.urls[first]
    unknown = itertools.compress(listing.urls, (rows["compressed"] < 0).tolist())
    named = any(urls.unsigned(u).endswith(compression.SUFFIXES) for u in unknown)
    compressed, size = bool((rows["compressed"] > 0).any()) or named, -1
    if rows["compressed"][first] < 0 and not urls.is_pipe(url):
        try:
            with errors_at(f"shard {redact_url(url)}"):
                size = storage.stat(url).size
            compressed |= bool(
                compression.compression_of(storage.read(url, compression.HEAD_BYTES))
            )
        except (
            NotFound
        ):  # a plan can be made from manifests alone, and reading will report the shard
            pass
    known = rows["length"] >= 0
    if known[first]:
        length, count = int(rows["length"][known].sum()), int(rows["count"][known].sum())
    elif size >= 0:
        length, count = size * (USUAL_PACKING if compressed else 1), int(rows["count"][first])
    else:
        length, count = USUAL_SAMPLE_BYTES, 1
    return max(_LEAST_SAMPLE_BYTES, length // max(count, 1)), compressed


def measure_row_groups(
    listing: Listing,
    shard_format: ColumnFormat,
    wanted: Container[str | None] | None,
    storage: Storage,
) -> tuple[int, RowGroups]:
    """The bytes that the `wanted` columns of a row take once they are decoded, and what the row groups are like."""
    first = first_with_samples(listing.rows)
    url, stored, decoded, group = listing.urls[first], 0.0, float(USUAL_SAMPLE_BYTES), 1
    growth = 1
    with (
        errors_at(f"shard {redact_url(url)}"),
        contextlib.suppress(DataError),
    ):  # reading reports it
        shard = shard_format.open(storage, url, Summary(-1, int(listing.rows["size"][first])))
        fields = [field for field in shard.fields if wanted is None or field in wanted]
        stored, decoded = shard.row_bytes(fields)
        counts = np.diff(shard.group_starts)
        group = int(counts @ counts) // max(
            1, int(counts.sum())
        )  # the size of the group that a row is in, on average
        # A footer counts a value that repeats only once. Small rows are cheap to try, and may grow the most.
        if group and 0 < decoded < _PROBED_ROW_BYTES:
            largest = int(counts.argmax())
            for rows in itertools.islice(
                shard.read(range(largest, largest + 1), fields, _PROBED_ROWS), 1
            ):
                # Rounded, so that no release of pyarrow moves it.
                growth = 2 ** int(math.log2(max(1, rows.held_bytes / len(rows) / decoded)))
    sample_bytes = max(_LEAST_SAMPLE_BYTES, int(decoded * growth))
    least = max(1, _LEAST_DECODED_BYTES // sample_bytes)
    return sample_bytes, RowGroups(max(group, least), least, stored, growth)
