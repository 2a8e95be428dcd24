"""A token file as an `OpenShard`, with the one cursor for all layouts."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardmix.config.lengths import INPUT_IDS, LABELS
from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.base import OpenShard, Summary
from shardmix.formats.cursor import END, ScanOptions, TableCursor
from shardmix.formats.tokens.documents import Documents
from shardmix.formats.tokens.file import TokenFile
from shardmix.formats.tokens.table import TokenTable
from shardmix.util.arrays import Ints, ceil_div

# The shuffle's blocks go by the sections, so changing these two changes the order.
_SECTION_TOKENS = 2**17
_MOST_SECTIONS = 2**18

_LAZY_SAMPLES = 16  # are read at a time for a look at the first samples
_MOST_LOCATED = 2**16  # samples whose bounds a cursor holds
_LOCATING_BYTES = 48  # that reading one sample's bounds takes


def section_samples(samples: int, tokens: int) -> int:
    """Return how many samples are worth a read of their own. It is a power of two."""
    wanted = max(1, _SECTION_TOKENS * samples // max(1, tokens), ceil_div(samples, _MOST_SECTIONS))
    return 1 << (int(wanted).bit_length() - 1)


class TokenShard(OpenShard):
    """A cursor can start and stop at any sample. The entry points only divide the work of reading.

    Args:
        file: Has the tokens.
        samples: Says which of them each sample has.
        summary: Has the number of those.
    """

    def __init__(
        self, file: TokenFile, samples: Documents, summary: Summary, limits: Limits
    ) -> None:
        super().__init__(summary)
        self.file = file
        self.samples = samples
        self.fields = (INPUT_IDS, LABELS) if file.has_mask else (INPUT_IDS,)
        step = section_samples(summary.samples, file.tokens)
        self.entry_points = np.append(np.arange(0, summary.samples, step), summary.samples)
        self.nbytes = file.nbytes + 2 * self.entry_points.nbytes  # a reader has their like too
        self._limits = limits

    def placeholders(self) -> dict[str, Any]:
        return {field: [0] for field in self.fields}

    def lengths(self, start: int, stop: int) -> Ints:
        return np.diff(self.samples.bounds(start, stop))

    def row_bytes(self, fields: Sequence[str]) -> tuple[float, float]:
        nbytes = self._token_bytes(fields) * self.file.tokens / max(1, self.summary.samples)
        return nbytes, nbytes

    def _token_bytes(self, fields: Sequence[str]) -> int:
        return self.file.dtype.itemsize + (LABELS in fields) if fields else 0

    def span_for(self, first: int, last: int) -> tuple[int, int]:
        return first, last + 1

    def cursor(self, options: ScanOptions, start: int = 0, stop: int = END) -> TableCursor:
        if options.lazy:  # the caller goes on for as long as it likes, up to the next entry point
            following = self.entry_points.searchsorted(min(stop, self.summary.samples))
            stop = int(self.entry_points[following])
        stop = min(stop, self.summary.samples)
        fields = tuple(options.pick(self.fields))
        sample_bytes = self.row_bytes(fields)[1] + _LOCATING_BYTES
        nbytes = int(min((stop - start) * sample_bytes, 2 * options.block_bytes))

        def decode() -> Iterator[TokenTable]:
            tables = self._tables(start, stop, fields, options)
            return _starting_with(list(itertools.islice(tables, 1)), tables)

        return TableCursor(start, decode, lambda: nbytes, options)

    def _tables(
        self, start: int, stop: int, fields: tuple[str, ...], options: ScanOptions
    ) -> Iterator[TokenTable]:
        """Read some samples. A range that is expected to fit one block usually takes one read."""
        step = _LAZY_SAMPLES if options.lazy else _MOST_LOCATED
        most_bytes = options.request_bytes if options.lazy else 2 * options.block_bytes
        most_tokens = most_bytes // max(1, self._token_bytes(fields))
        for first in range(start, stop, step):
            count = min(step, stop - first)
            if not fields:
                empty = np.zeros(count, np.int64)
                yield TokenTable(fields, empty[:0], None, empty, empty)
                continue
            bounds = self.samples.bounds(first, first + count)
            while len(bounds) > 1:
                fitting = int(bounds.searchsorted(bounds[0] + most_tokens, "right")) - 1
                yield self._read(fields, bounds[: max(1, fitting) + 1])
                bounds = bounds[max(1, fitting) :]

    def _read(self, fields: tuple[str, ...], bounds: Ints) -> TokenTable:
        start, stop = int(bounds[0]), int(bounds[-1])
        nbytes = (stop - start) * self.file.dtype.itemsize
        if len(bounds) == 2 and nbytes > self._limits.member_bytes:
            raise DataError(f"a document has {nbytes} bytes, above limits.member_bytes")
        mask = self.file.mask(start, stop) if LABELS in fields else None
        bounds = bounds - start
        return TokenTable(fields, self.file.ids(start, stop), mask, bounds[:-1], bounds[1:])


def _starting_with(first: list[TokenTable], rest: Iterator[TokenTable]) -> Iterator[TokenTable]:
    """Yield the table that was read ahead, if any, without keeping it. Then yield the others."""
    if first:
        yield first.pop()
    yield from rest
