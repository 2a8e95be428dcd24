"""One Parquet file: its footer, and the reads that its row groups take."""

import bisect
import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat, Summary
from shardmix.formats.column_sizes import FieldBytes
from shardmix.formats.columnar.ranges import COPY_AGAIN, RangedFile, merge_spans
from shardmix.formats.columnar.shard import (
    MAX_ROWS,
    ColumnarShard,
    fetch_bytes,
    pyarrow_errors,
    too_large,
)
from shardmix.formats.columnar.table import ArrowTable
from shardmix.formats.cursor import PAGE_COPIES, USUAL_PAGE_BYTES, ScanOptions
from shardmix.formats.parquet import unpacked_size
from shardmix.storage.base import changed
from shardmix.storage.storage import Storage
from shardmix.util.nesting import MOST_LEVELS, TOO_DEEP

_MAGIC = b"PAR1"
_TAIL_BYTES = 8  # the footer's length, and the magic
_USUAL_FOOTER_BYTES = 2**13
_LOCAL_READ_BYTES = 2**21  # of a large row group
_LAZY_READ_BYTES = 2**18
_SAMPLED_GROUPS = 8
_PARSED_CHUNK_BYTES = 1000  # what pyarrow holds of a footer for each chunk, beside its texts

_PAGE_ROWS = 1024  # writers put up to so many values into a page, however large they are


class ParquetShard(ColumnarShard):
    """Opening it reads the footer, whose hash is its fingerprint.

    A leaf is a column as it is stored, of which a nested field has several. A chunk is one leaf of
    one row group.
    """

    def __init__(
        self, shard_format: ShardFormat, storage: Storage, url: str, known: Summary
    ) -> None:
        self._limits = storage.limits
        self._file = RangedFile(storage, url, known.size)
        footer = _read_footer(self._file, storage.limits)
        fingerprint = xxh3_64_hexdigest(footer)
        if int(known.mark, 16) and known.mark != fingerprint:
            raise changed("another footer")
        self._file.has_same_metadata = functools.partial(_has_footer, fingerprint, storage.limits)
        with pyarrow_errors("its footer"):
            file = pq.ParquetFile(pa.BufferReader(footer))
            metadata = self._metadata = file.metadata
            schema = file.schema_arrow
            # `metadata.schema` would make a reference cycle, which keeps a dropped footer alive.
            leaves = list(map(pq.ParquetSchema(metadata).column, range(metadata.num_columns)))
            self._paths = [leaf.path for leaf in leaves]
            self._fixed_lengths = [leaf.length for leaf in leaves]
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        counts = [group.num_rows for group in groups]
        if min(counts, default=0) < 0 or sum(counts) >= MAX_ROWS:
            raise DataError(f"its footer is corrupt: it claims {sum(counts)} rows. {COPY_AGAIN}")
        # Newer releases of pyarrow stop before this depth.
        if any(path.count(".") > MOST_LEVELS for path in self._paths):
            raise DataError(f"it has a column that is {TOO_DEEP}")

        length = sum(group.total_byte_size for group in groups)
        summary = Summary(sum(counts), self._file.size, length=length, mark=fingerprint)
        super().__init__(summary, schema, counts)
        self.nbytes = 2**12 + len(footer) + _PARSED_CHUNK_BYTES * len(groups) * len(leaves)
        self._counted_bytes: dict[tuple[int, int], int] = {}  # by row group and leaf
        self._largest_page = 0  # so far. It is 0 until one has been decoded

    def _leaves(self, fields: Sequence[str]) -> list[int]:
        names = set(fields)
        prefixes = tuple(f"{field}." for field in fields)
        return [
            leaf
            for leaf, path in enumerate(self._paths)
            if path in names or path.startswith(prefixes)
        ]

    def _chunks(self, groups: Sequence[int], fields: Sequence[str]) -> list[pq.ColumnChunkMetaData]:
        leaves = self._leaves(fields)
        with pyarrow_errors("its footer"):
            row_groups = map(self._metadata.row_group, groups)
            return [group.column(leaf) for group in row_groups for leaf in leaves]

    def _field_bytes(self, fields: Sequence[str]) -> FieldBytes:
        counts = np.diff(self.entry_points)
        groups = range(0, len(counts), len(counts) // _SAMPLED_GROUPS + 1)
        chunks = self._chunks(groups, fields)
        rows = max(1, int(counts[groups].sum()))
        stored = sum(chunk.total_compressed_size for chunk in chunks)
        decompressed = sum(chunk.total_uncompressed_size for chunk in chunks)
        return FieldBytes(stored, decompressed, rows)

    def _cursor_bytes(self, groups: range, sample_bytes: float, options: ScanOptions) -> int:
        size = int(self._rows_in(groups) * sample_bytes)
        if size <= fetch_bytes(options):
            return size + min(size, options.block_bytes)
        page_bytes = self._largest_page or _PAGE_ROWS * sample_bytes
        pages = int(PAGE_COPIES * min(size, page_bytes))
        return self._streaming_bytes(options) + options.block_bytes + pages

    def _streaming_bytes(self, options: ScanOptions) -> int:
        """Return how much is read at a time of groups that are too large to be fetched at once."""
        if self._file.is_local:
            return min(fetch_bytes(options), _LOCAL_READ_BYTES)
        return fetch_bytes(options)

    def _read(
        self, groups: range, fields: Sequence[str], piece_rows: int, options: ScanOptions
    ) -> Iterator[ArrowTable]:
        chunks = self._chunks(groups, fields)
        lengths = [self._fixed_lengths[leaf] for leaf in self._leaves(fields)]
        least = sum(map(unpacked_size.least_bytes, chunks, itertools.cycle(lengths)))
        most = sum(map(unpacked_size.most_bytes, chunks, itertools.cycle(lengths)))
        if least > self._limits.row_group_bytes:
            self._refuse_large_groups(groups, fields, None)

        if options.lazy:
            view = _FileView(self._file, {}, _LAZY_READ_BYTES)
        elif sum(chunk.total_compressed_size for chunk in chunks) <= fetch_bytes(options):
            requests = merge_spans(map(_span, chunks), options.gap_bytes)
            view = _FileView(self._file, self._file.fetch(requests), 0)
        else:
            view = _FileView(self._file, {}, self._streaming_bytes(options))
        pieces = self._decode(view, groups, fields, piece_rows)
        if most <= self._limits.row_group_bytes:
            return pieces
        return self._within_limit(pieces, view, groups, fields)

    def _decode(
        self, view: "_FileView", groups: range, fields: Sequence[str], piece_rows: int
    ) -> Iterator[ArrowTable]:
        rows = 0
        with pyarrow_errors(_describe(groups)):
            file = self._reader(view)
            conversions = self._conversions_of(fields)
            pieces = file.iter_batches(piece_rows, list(groups), list(fields), use_threads=False)
            for piece in pieces:
                rows += piece.num_rows
                self._largest_page = max(self._largest_page, view.largest_page, USUAL_PAGE_BYTES)
                yield ArrowTable.of(piece, conversions)
        # Large groups are streamed in many threads, and each would keep what it has freed.
        if not view.fetched:
            file = pieces = piece = None
            pa.default_memory_pool().release_unused()
        if rows != self._rows_in(groups):
            raise DataError(
                f"{_describe(groups)} is corrupt: it has other rows than the footer says. "
                f"{COPY_AGAIN}"
            )

    def _reader(
        self, view: "_FileView", read_dictionary: list[str] | None = None
    ) -> pq.ParquetFile:
        return pq.ParquetFile(
            view,
            metadata=self._metadata,
            read_dictionary=read_dictionary,
            buffer_size=view.read_bytes,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    def _within_limit(
        self, pieces: Iterator[ArrowTable], view: "_FileView", groups: range, fields: Sequence[str]
    ) -> Iterator[ArrowTable]:
        """Pass on the pieces of groups that may be too large, and count their decoded bytes."""
        self._refuse_large_groups(groups, fields, view)
        decoded = 0
        for piece in pieces:
            decoded += piece.array_bytes
            if decoded > self._limits.row_group_bytes * len(groups):
                raise too_large(_describe(groups), decoded // len(groups))
            yield piece

    def _refuse_large_groups(
        self, groups: range, fields: Sequence[str], view: "_FileView | None"
    ) -> None:
        """Check the limit by the footer. Given a `view`, also count what dictionaries repeat."""
        limit = self._limits.row_group_bytes
        for group in groups:
            chunks = self._chunks([group], fields)
            size = 0
            for leaf, chunk in zip(self._leaves(fields), chunks):
                least = unpacked_size.least_bytes(chunk, self._fixed_lengths[leaf])
                if view:
                    least = max(least, self._count_bytes(view, group, leaf, limit // len(chunks)))
                size += least
                if size > limit:
                    raise too_large(f"row group {group}", size)

    def _count_bytes(self, view: "_FileView", group: int, leaf: int, share: int) -> int:
        """Count a chunk's decoded bytes, or return 0 if it is unlikely to exceed its `share`."""
        if (group, leaf) not in self._counted_bytes:
            size = 0
            with pyarrow_errors(f"row group {group}"):
                chunk = self._metadata.row_group(group).column(leaf)
                if unpacked_size.is_worth_counting(chunk, share, view.read_at):
                    path = self._paths[leaf]
                    reader = self._reader(view, read_dictionary=[path])
                    limit = self._limits.row_group_bytes
                    size = unpacked_size.counted_bytes(reader, group, path, limit)
            self._counted_bytes[group, leaf] = size
        return self._counted_bytes[group, leaf]


def _read_footer(file: RangedFile, limits: Limits) -> bytes:
    """Read a file from the start of its footer on, which pyarrow takes for a whole file."""
    tail = file.read(max(0, file.size - _USUAL_FOOTER_BYTES), file.size)
    length = int.from_bytes(tail[-_TAIL_BYTES:-4], "little") + _TAIL_BYTES
    if not tail.endswith(_MAGIC) or length > min(file.size, limits.decompressed_bytes):
        raise DataError(
            file.describe_other_format("parquet")
            or f"it is cut off or is not Parquet: it has no footer. {COPY_AGAIN}"
        )
    if length > len(tail):
        tail = file.read(file.size - length, file.size - len(tail)) + tail
    return tail[-length:]


def _has_footer(fingerprint: str, limits: Limits, file: RangedFile) -> bool:
    return xxh3_64_hexdigest(_read_footer(file, limits)) == fingerprint


def _describe(groups: range) -> str:
    if len(groups) == 1:
        return f"row group {groups[0]}"
    return f"row group {groups[0]} to {groups[-1]}"


def _span(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = unpacked_size.chunk_start(chunk)
    return start, start + chunk.total_compressed_size


class _FileView(io.RawIOBase):
    """The file as pyarrow sees it.

    Args:
        fetched: The ranges that are in memory already, by their rising starts.
        read_bytes: How much pyarrow is to ask for at a time, or 0 for a whole chunk.
    """

    def __init__(self, file: RangedFile, fetched: dict[int, memoryview], read_bytes: int) -> None:
        self.fetched = fetched
        self.read_bytes = read_bytes
        self.largest_page = 0  # of those that were too large for one read of `read_bytes`
        self._file = file
        self._starts = list(fetched)
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read_at(self, start: int, size: int) -> bytes:
        self.seek(start)
        return bytes(self.read(size))

    def read(self, size: int = -1) -> Any:
        start = self._at
        end = self._file.size if size < 0 else min(start + size, self._file.size)
        self._at = end
        if number := bisect.bisect_right(self._starts, start):
            first = self._starts[number - 1]
            if end <= first + len(self.fetched[first]):
                return self.fetched[first][start - first : end - first]
        if end - start > self.read_bytes:
            self.largest_page = max(self.largest_page, end - start)
        return self._file.fetch([(start, end)])[start]
