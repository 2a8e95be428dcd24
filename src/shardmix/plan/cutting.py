"""Cuts rows out of documents that lie end to end, for `pack.fit: cut`.

The tokens of all shards lie on one *line*, in stored order. Each shard's part of it is cut into
rows from its start, so only a shard's last row is short, and a row never lies in two shards.
"""

import numpy as np

from shardmix.util.arrays import Ints, ceil_div, find_runs, ranges, starts_of


class RowLine:
    """Maps rows to ranges of the line and back.

    Args:
        shard_tokens: The tokens that each shard has on the line.
        row_length: The length of a row.

    Attributes:
        counts: The rows of each shard.
        row_count: Their sum.
        tokens: The length of the line.
    """

    def __init__(self, shard_tokens: Ints, row_length: int) -> None:
        self.row_length = row_length
        self.counts: Ints = ceil_div(shard_tokens, row_length)
        self._row_starts = starts_of(self.counts)
        self._token_starts = starts_of(shard_tokens)
        self.row_count = int(self._row_starts[-1])
        self.tokens = int(self._token_starts[-1])

    def bounds_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return where some rows start on the line, and where they stop."""
        shards, in_shard = find_runs(self._row_starts, rows)
        starts = self._token_starts[shards] + in_shard * self.row_length
        return starts, np.minimum(starts + self.row_length, self._token_starts[shards + 1])

    def rows_with(self, starts: Ints, stops: Ints) -> Ints:
        """Return the rising rows that have any token of some ranges of the line."""
        is_filled = stops > starts
        first = self._rows_at(starts[is_filled])
        last = self._rows_at(stops[is_filled] - 1)
        return np.unique(ranges(first, last + 1 - first))

    def _rows_at(self, tokens: Ints) -> Ints:
        shards, in_shard = find_runs(self._token_starts, tokens)
        return self._row_starts[shards] + in_shard // self.row_length
