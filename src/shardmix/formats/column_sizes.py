"""The sizes of a shard's columns, which tell what any choice of them takes without the shard."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardmix.util.arrays import Ints, starts_of

# Metadata counts a value that repeats only once, so a row below this size may well be larger.
SMALL_ROW_BYTES = 2**12


class FieldBytes(NamedTuple):
    """What some fields take in so many rows, by a file's metadata."""

    stored: int
    decompressed: int
    rows: int


def may_grow(estimate: float) -> bool:
    """Tell whether rows of this estimated size are worth decoding, to see what they really take."""
    return 0 < estimate < SMALL_ROW_BYTES


def growth_of(decoded_bytes: float, estimate: float) -> int:
    """Return how many times a decoded row exceeds its estimate.

    It is rounded to a power of two, so that no release of pyarrow moves it.
    """
    return int(2 ** int(math.log2(max(1, decoded_bytes / estimate))))


class ColumnSizes(NamedTuple):
    """Gives the answers of an `OpenShard` about sizes, to the last bit.

    Args:
        groups: The rows of its groups, as pairs of a number and how often that comes in a row.
        rows: Those that `columns` was measured on.
        probed_rows: How many were decoded.
        columns: By field, its bytes as stored, decompressed, and in the probed rows. The last is 0
            for a field that is too large to be probed.
    """

    groups: list[list[int]]
    rows: int
    probed_rows: int
    columns: dict[str, list[int]]

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self.columns)

    @property
    def entry_points(self) -> Ints:
        rows, times = np.array(self.groups, np.int64).reshape(-1, 2).T
        return starts_of(np.repeat(rows, times))

    def row_bytes(self, fields: Sequence[str]) -> tuple[float, float]:
        stored = sum(self.columns[field][0] for field in fields)
        decompressed = sum(self.columns[field][1] for field in fields)
        return stored / self.rows, decompressed / self.rows

    def measure_growth(self, fields: Sequence[str]) -> int:
        estimate = self.row_bytes(fields)[1]
        if not self.probed_rows or not may_grow(estimate):
            return 1
        probed = sum(self.columns[field][2] for field in fields)
        return growth_of(probed / self.probed_rows, estimate)
