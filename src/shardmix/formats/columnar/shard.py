"""An open file of row groups, of which a cursor decodes only the picked columns.

pyarrow gets its bytes from `Storage`, so they are retried, cached and counted like all others. It
is never allowed threads of its own, which a forked worker would inherit in whatever state they had.
"""

import abc
import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmix.errors import DataError
from shardmix.formats.base import OpenShard, Summary
from shardmix.formats.column_sizes import (
    SMALL_ROW_BYTES,
    ColumnSizes,
    FieldBytes,
    growth_of,
    may_grow,
)
from shardmix.formats.columnar.conversions import placeholder_for
from shardmix.formats.columnar.ranges import COPY_AGAIN
from shardmix.formats.columnar.table import ArrowTable, Conversions
from shardmix.formats.cursor import END, REQUESTS_OF_A_FETCH, ScanOptions, TableCursor
from shardmix.util.arrays import runs, starts_of
from shardmix.util.text import describe_error, printable

MAX_ROWS = 2**32  # metadata that claims so many is corrupt
_LAZY_ROWS = 16  # are decoded at a time for a look at the first samples
_PROBED_ROWS = 64
_PROBE_OPTIONS = ScanOptions(request_bytes=2**19)


class ColumnarShard(OpenShard):
    """Its entry points are the starts of its row groups, which are numbered from 0.

    A subclass is constructed from the format and the arguments of `ShardFormat.open`.
    """

    def __init__(self, summary: Summary, schema: pa.Schema, group_rows: Sequence[int]) -> None:
        super().__init__(summary)
        self.entry_points = starts_of(group_rows)
        self._schema = schema
        self._conversions: dict[str, Conversions] = {}
        with pyarrow_errors("its schema"):
            self.fields = tuple(schema.names)
        if len(set(self.fields)) < len(self.fields):
            [(repeated, _)] = Counter(self.fields).most_common(1)
            raise DataError(f"it has the column {printable(repeated)!r} twice")

    @abc.abstractmethod
    def _read(
        self, groups: range, fields: Sequence[str], piece_rows: int, options: ScanOptions
    ) -> Iterator[ArrowTable]:
        """Fetch the first bytes of some groups, and return their rows in pieces of `piece_rows`."""

    @abc.abstractmethod
    def _field_bytes(self, fields: Sequence[str]) -> FieldBytes:
        """Measure some fields by the metadata, on the same rows for any fields and at least one."""

    @abc.abstractmethod
    def _cursor_bytes(self, groups: range, sample_bytes: float, options: ScanOptions) -> int:
        """Estimate the memory that `_read` and one of its pieces take."""

    def index_pages(self) -> list[bytes]:
        """Return what the shard's index is to keep beside the summary, to open it faster."""
        return []

    def placeholders(self) -> dict[str, Any]:
        with pyarrow_errors("its schema"):
            return {field.name: placeholder_for(field) for field in self._schema}

    def cursor(self, options: ScanOptions, start: int = 0, stop: int = END) -> TableCursor:
        starts = self.entry_points
        first_group = int(starts.searchsorted(start, "right")) - 1
        stop_group = min(int(starts.searchsorted(stop)), len(starts) - 1)
        groups = range(first_group, stop_group)
        fields = options.pick(self.fields)
        sample_bytes = options.sample_bytes or max(SMALL_ROW_BYTES, self.row_bytes(fields)[1])
        piece_rows = _LAZY_ROWS if options.lazy else max(1, int(options.block_bytes / sample_bytes))

        def decode() -> Iterator[ArrowTable]:
            if not groups:
                return iter(())
            if not fields:
                return iter([ArrowTable({}, self._rows_in(groups), {})])
            return self._read(groups, fields, piece_rows, options)

        def nbytes() -> int:
            return self._cursor_bytes(groups, sample_bytes, options)

        return TableCursor(int(starts[first_group]), decode, nbytes, options)

    def row_bytes(self, fields: Sequence[str]) -> tuple[float, float]:
        stored, decompressed, rows = self._field_bytes(fields)
        return stored / rows, decompressed / rows

    def measure_growth(self, fields: Sequence[str]) -> int:
        """Decode a few rows, if they are small. Those are cheap to try, and may grow the most."""
        estimate = self.row_bytes(fields)[1]
        probe = self._probe(fields) if may_grow(estimate) else None
        return 1 if probe is None else growth_of(probe.array_bytes / len(probe), estimate)

    def _probe(self, fields: Sequence[str]) -> ArrowTable | None:
        """Decode the first rows of the largest group, if there are any."""
        if not self.summary.samples or not fields:
            return None
        return next(self._read(self._largest_group(), fields, _PROBED_ROWS, _PROBE_OPTIONS), None)

    def _largest_group(self) -> range:
        largest = int(np.diff(self.entry_points).argmax())
        return range(largest, largest + 1)

    def column_sizes(self, most_bytes: int) -> ColumnSizes | None:
        whole = self._field_bytes(self.fields)
        by_field = {field: self._field_bytes([field]) for field in self.fields}
        # In Parquet, the name of the column ``a.b`` makes it look like a part of the column ``a``.
        if sum(each.stored for each in by_field.values()) != whole.stored:
            return None
        small = [
            field
            for field, each in by_field.items()
            if each.decompressed / whole.rows < SMALL_ROW_BYTES
        ]
        if self.summary.samples:
            row_bytes = self.row_bytes(small)[1]
            if self._cursor_bytes(self._largest_group(), row_bytes, _PROBE_OPTIONS) > most_bytes:
                return None
        probe = self._probe(small)
        probed = {} if probe is None else probe.bytes_by_field()
        columns = {
            field: [each.stored, each.decompressed, probed.get(field, 0)]
            for field, each in by_field.items()
        }
        group_rows = np.diff(self.entry_points)
        first, times = runs(group_rows)
        groups = np.column_stack([group_rows[first], times]).tolist()
        return ColumnSizes(groups, whole.rows, 0 if probe is None else len(probe), columns)

    def _rows_in(self, groups: range) -> int:
        return int(self.entry_points[groups.stop] - self.entry_points[groups.start])

    def _conversions_of(self, fields: Sequence[str]) -> dict[str, Conversions]:
        for field in fields:
            if field not in self._conversions:
                with pyarrow_errors("its schema"):
                    self._conversions[field] = Conversions.of(self._schema.field(field))
        return {field: self._conversions[field] for field in fields}


def fetch_bytes(options: ScanOptions) -> int:
    """Return the most that a cursor fetches at once, unless a single unit of the file is larger."""
    return REQUESTS_OF_A_FETCH * options.request_bytes


def too_large(part: str, size: int) -> DataError:
    """Return the error for a part of a file that exceeds `limits.row_group_bytes`."""
    return DataError(
        f"{part} unpacks to at least {size} bytes, above limits.row_group_bytes. Raise that, or "
        "leave large columns out of fields"
    )


@contextlib.contextmanager
def pyarrow_errors(part: str) -> Iterator[None]:
    """Turn whatever pyarrow finds wrong with a part of the file into an error that names it."""
    try:
        yield
    except pa.ArrowNotImplementedError as error:
        raise DataError(f"pyarrow cannot read {part} ({describe_error(error)})") from None
    except (pa.ArrowException, OSError, ValueError, MemoryError) as error:
        cause = describe_error(error)
        if "too deeply nested" in str(error):
            raise DataError(
                f"it has a column that is nested too deeply for pyarrow ({cause})"
            ) from None
        raise DataError(f"{part} is corrupt ({cause}). {COPY_AGAIN}") from None
