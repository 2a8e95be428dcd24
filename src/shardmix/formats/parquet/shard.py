"""One Parquet file: its footer, and the reads that its row groups take.

pyarrow gets its bytes from `Storage`, so they are retried, cached and counted like all others. It is never allowed
threads of its own, which a forked worker would inherit in whatever state they were in.
"""

import bisect
import contextlib
import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from shardmix.errors import DataError
from shardmix.formats.base import FETCHED_AT_ONCE, REQUESTS_OF_A_READ, Summary
from shardmix.formats.compression import HEAD_BYTES, compression_of
from shardmix.formats.cursor import END, ScanOptions, TableCursor
from shardmix.formats.parquet import unpacked_size
from shardmix.formats.parquet.conversions import stand_in_for
from shardmix.formats.parquet.rows import ArrowRows, Conversions
from shardmix.formats.signatures import another_format
from shardmix.formats.tables import SampleTable
from shardmix.storage.base import changed
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util import urls
from shardmix.util.allocator import mapped_room
from shardmix.util.arrays import starts_of
from shardmix.util.nesting import MOST_LEVELS, TOO_DEEP
from shardmix.util.text import describe_error, printable
from shardmix.util.threads import in_order

_MAGIC = b"PAR1"
_TAIL_BYTES = 8  # the footer's length, and the magic
_USUAL_FOOTER = 2**13
_LOCAL_READ = 2**21  # bytes of a large row group
_PAGE_READ = 2**18  # bytes, where only some pages are wanted
_SAMPLED_GROUPS = 8
_REQUESTS_OF_A_FETCH = 4  # Row groups that take more are fetched as they are decoded.
_LEAST_ROW_BYTES = 2**12  # A footer counts a value that repeats only once.
# A page is read whole. Writers aim for this size, but put up to so many values into one.
_USUAL_PAGE, _PAGE_ROWS = 2**20, 1024
_PAGE_COPIES = 3  # as it is stored, unpacked, and as a dictionary
_CURE = "Copy or download the file again"

_Fetched: TypeAlias = dict[int, memoryview]  # stretches of the file, by their starts


class ParquetShard:
    """A `RowShard`. Opening it reads the footer."""

    page_bytes = 0
    _page_bytes = 0  # the largest page so far, or 0 before the first is decoded

    def __init__(self, storage: Storage, url: str, known: Summary) -> None:
        self._storage, self._url, size = storage, url, known.size
        self._stat = storage.stat(url) if size < 0 or urls.is_local(url) else None
        self._size = self._stat.size if self._stat else size
        if size not in (-1, self._size):
            raise changed(f"{size} bytes then, {self._size} now")
        if self._size < 0:
            raise DataError(
                "its server does not say how long it is, and Parquet is read from its end"
            )
        footer = self._footer()
        if int(known.mark, 16) and known.mark != _mark(footer):
            raise changed("another footer")
        with _damage("its footer"):
            file = pq.ParquetFile(pa.BufferReader(footer))
            self._metadata, self._schema = file.metadata, file.schema_arrow
            self.fields = tuple(self._schema.names)
            leaves = [
                self._metadata.schema.column(leaf) for leaf in range(self._metadata.num_columns)
            ]
            self._paths, self._fixed_lengths = (
                [leaf.path for leaf in leaves],
                [leaf.length for leaf in leaves],
            )
            groups = [
                self._metadata.row_group(group) for group in range(self._metadata.num_row_groups)
            ]
        counts = [group.num_rows for group in groups]
        if min(counts, default=0) < 0 or sum(counts) >= 2**32:
            raise DataError(f"its footer is damaged: it claims {sum(counts)} rows. {_CURE}")
        if len(set(self.fields)) < len(self.fields):
            raise DataError(
                f"it has the column {printable(Counter(self.fields).most_common(1)[0][0])!r} twice"
            )
        if any(
            path.count(".") > MOST_LEVELS for path in self._paths
        ):  # newer releases of pyarrow stop before that
            raise DataError(f"it has a column that is {TOO_DEEP}")
        self._conversions: dict[str, Conversions] = {}
        self._counted: dict[
            tuple[int, int], int
        ] = {}  # unpacked bytes, by row group and stored column
        self.group_starts, self.held_bytes = starts_of(counts), 2**12 + 8 * len(footer)
        self.entry_points, self.nbytes = self.group_starts, self.held_bytes
        length = sum(group.total_byte_size for group in groups)
        self.summary = Summary(sum(counts), self._size, length=length, mark=_mark(footer))

    def _footer(self) -> bytes:
        """The end of the file from the start of its footer, which pyarrow takes for a whole file."""
        tail = self._storage.read_range(
            self._url, max(0, self._size - _USUAL_FOOTER), self._size, self._size
        )
        length = int.from_bytes(tail[-_TAIL_BYTES:-4], "little") + _TAIL_BYTES
        if not tail.endswith(_MAGIC) or length > min(
            self._size, self._storage.limits.decompressed_bytes
        ):
            raise DataError(self._without_footer())
        if length > len(tail):
            tail = (
                self._storage.read_range(
                    self._url, self._size - length, self._size - len(tail), self._size
                )
                + tail
            )
        return tail[-length:]

    def _without_footer(self) -> str:
        head = self._storage.read_range(self._url, 0, HEAD_BYTES, self._size)
        if packing := compression_of(head):
            return f"it is {packing} data. Parquet compresses its own columns, and must be unpacked to be read"
        return (
            another_format(head, "parquet")
            or f"it is cut off or is not Parquet: it has no footer. {_CURE}"
        )

    def _leaves(self, fields: Sequence[str]) -> list[int]:
        """The stored columns of some fields. A nested field has several."""
        wanted, inside = set(fields), tuple(f"{field}." for field in fields)
        return [
            leaf
            for leaf, path in enumerate(self._paths)
            if path in wanted or path.startswith(inside)
        ]

    def _chunks(self, groups: Sequence[int], fields: Sequence[str]) -> list[pq.ColumnChunkMetaData]:
        leaves = self._leaves(fields)
        with _damage("its footer"):
            return [
                group.column(leaf)
                for group in map(self._metadata.row_group, groups)
                for leaf in leaves
            ]

    def stand_ins(self) -> dict[str, Any]:
        """Return a value for each column that tells what it holds, as `ShardFormat.glance` says."""
        return {field.name: stand_in_for(field) for field in self._schema}

    def row_bytes(self, fields: Sequence[str]) -> tuple[float, float]:
        counts = np.diff(self.group_starts)
        groups = range(0, len(counts), len(counts) // _SAMPLED_GROUPS + 1)
        chunks, rows = self._chunks(groups, fields), max(1, int(counts[groups].sum()))
        stored = sum(chunk.total_compressed_size for chunk in chunks)
        return stored / rows, sum(chunk.total_uncompressed_size for chunk in chunks) / rows

    def cursor(self, options: ScanOptions, start: int = 0, stop: int = END) -> TableCursor:
        starts = self.entry_points
        first = min(int(starts.searchsorted(start, "right")), len(starts)) - 1
        groups = range(first, min(int(starts.searchsorted(stop)), len(starts) - 1))
        fields = options.pick(self.fields)
        sample_bytes = options.sample_bytes or max(_LEAST_ROW_BYTES, self.row_bytes(fields)[1])
        piece_rows = max(1, int(options.block_bytes / sample_bytes))
        fetch_bytes = _REQUESTS_OF_A_FETCH * options.request_bytes
        rows = int(starts[groups.stop] - starts[first])

        def decode() -> Iterator[SampleTable]:
            if not groups:
                return iter(())
            if not fields:
                return iter([ArrowRows({}, rows, {})])
            return self.read(groups, fields, piece_rows, options.gap_bytes, False, fetch_bytes)

        def nbytes() -> int:
            size = int(rows * sample_bytes)
            if size <= fetch_bytes:
                return size + min(size, options.block_bytes)
            page_bytes = self._page_bytes or _PAGE_ROWS * sample_bytes
            buffers = min(fetch_bytes, _LOCAL_READ) if urls.is_local(self._url) else fetch_bytes
            return buffers + options.block_bytes + int(_PAGE_COPIES * min(size, page_bytes))

        return TableCursor(int(starts[first]), decode, nbytes, options)

    def read(
        self,
        groups: range,
        fields: Sequence[str],
        piece_rows: int,
        gap: int = 0,
        by_pages: bool = False,
        fetch_bytes: int = FETCHED_AT_ONCE,
    ) -> Iterator[ArrowRows]:
        chunks, place = self._chunks(groups, fields), f"row group {groups[0]}"
        place += f" to {groups[-1]}" if len(groups) > 1 else ""
        least, most = self._unpacked_bounds(chunks, fields)
        if least > (limit := self._storage.limits.row_group_bytes):
            self._refuse_large_groups(groups, fields, None)
        if by_pages:
            view = _FileView(self._fetch, self._size, {}, _PAGE_READ)
        elif sum(chunk.total_compressed_size for chunk in chunks) <= fetch_bytes:
            view = _FileView(
                self._fetch, self._size, self._fetch(_merged(sorted(map(_span, chunks)), gap)), 0
            )
        else:
            view = _FileView(
                self._fetch,
                self._size,
                {},
                min(fetch_bytes, _LOCAL_READ) if urls.is_local(self._url) else fetch_bytes,
            )
        pieces = self._decoded(view, groups, fields, piece_rows, place)
        return pieces if most <= limit else self._within_limit(pieces, view, groups, fields, place)

    def _unpacked_bounds(
        self, chunks: list[pq.ColumnChunkMetaData], fields: Sequence[str]
    ) -> tuple[int, int]:
        """Return the least and the most bytes that the `_chunks` of some fields can unpack to."""
        lengths = [self._fixed_lengths[leaf] for leaf in self._leaves(fields)]
        least = sum(map(unpacked_size.least_bytes, chunks, itertools.cycle(lengths)))
        return least, sum(map(unpacked_size.most_bytes, chunks, itertools.cycle(lengths)))

    def _within_limit(
        self,
        pieces: Iterator[ArrowRows],
        view: "_FileView",
        groups: range,
        fields: Sequence[str],
        place: str,
    ) -> Iterator[ArrowRows]:
        """Pass on the pieces of row groups that may be too large. What was not counted ahead is counted here."""
        self._refuse_large_groups(groups, fields, view)
        unpacked = 0
        for piece in pieces:
            unpacked += piece.held_bytes
            if unpacked > self._storage.limits.row_group_bytes * len(groups):
                raise _too_large(place, unpacked // len(groups))
            yield piece

    def _refuse_large_groups(
        self, groups: range, fields: Sequence[str], view: "_FileView | None"
    ) -> None:
        """Check the limit by the footer. Given a `view`, also count the values that dictionaries repeat."""
        limit = self._storage.limits.row_group_bytes
        for group in groups:
            chunks, size = self._chunks([group], fields), 0
            for leaf, chunk in zip(self._leaves(fields), chunks):
                least = unpacked_size.least_bytes(chunk, self._fixed_lengths[leaf])
                if view:
                    least = max(least, self._count(view, group, leaf, limit // len(chunks)))
                size += least
                if size > limit:
                    raise _too_large(f"row group {group}", size)

    def _count(self, view: "_FileView", group: int, leaf: int, share: int) -> int:
        """Count the bytes of one stored column, or return 0 if it is unlikely to exceed its `share` of the limit."""
        if (group, leaf) not in self._counted:
            path, limit, size = self._paths[leaf], self._storage.limits.row_group_bytes, 0
            with _damage(f"row group {group}"):
                if unpacked_size.is_worth_counting(
                    self._metadata.row_group(group).column(leaf), share, view.read_at
                ):
                    size = unpacked_size.counted_bytes(
                        self._reader(view, read_dictionary=[path]), group, path, limit
                    )
            self._counted[group, leaf] = size
        return self._counted[group, leaf]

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

    def _conversions_of(self, field: str) -> Conversions:
        if field not in self._conversions:
            self._conversions[field] = Conversions.of(self._schema.field(field))
        return self._conversions[field]

    def _decoded(
        self, view: "_FileView", groups: range, fields: Sequence[str], piece_rows: int, place: str
    ) -> Iterator[ArrowRows]:
        rows = 0
        with _damage(place):
            file, conversions = (
                self._reader(view),
                {field: self._conversions_of(field) for field in fields},
            )
            for piece in file.iter_batches(
                piece_rows, list(groups), list(fields), use_threads=False
            ):
                rows += piece.num_rows
                self._page_bytes = max(self._page_bytes, view.largest_page, _USUAL_PAGE)
                yield ArrowRows.of(piece, conversions)
        if (
            not view.fetched
        ):  # such scans run in many threads, and each would keep what it has freed
            file = piece = None
            pa.default_memory_pool().release_unused()
        if rows != self.group_starts[groups.stop] - self.group_starts[groups.start]:
            raise DataError(f"{place} is damaged: it has other rows than the footer says. {_CURE}")

    def _fetch(self, spans: list[tuple[int, int]]) -> _Fetched:
        """The bytes of some spans, by their starts. Remote ones come side by side, and long ones in several parts."""
        if any(not 0 <= start <= end <= self._size for start, end in spans):
            raise DataError(f"its footer is damaged: it names bytes outside the file. {_CURE}")
        self.page_bytes = max(
            self.page_bytes,
            0,
            *(end - start for start, end in spans if end - start > FETCHED_AT_ONCE),
        )
        if urls.is_local(self._url):
            return {start: memoryview(self._read_local(start, end)) for start, end in spans}
        rooms = {start: mapped_room(end - start) for start, end in spans}
        parts = [
            (at, rooms[start][at - start :][:PIECE_BYTES])
            for start, end in spans
            for at in range(start, end, PIECE_BYTES)
        ]
        width = (
            min(REQUESTS_OF_A_READ, self._storage.config.network.concurrency)
            if len(parts) > 1
            else 0
        )

        def fill(part: tuple[int, memoryview]) -> None:
            if len(self._storage.read_into(self._url, *part, self._size)) < len(part[1]):
                raise DataError(f"it is cut off. {_CURE}")

        list(in_order(fill, parts, width) if width else map(fill, parts))
        return rooms

    def _read_local(self, start: int, end: int) -> bytes:
        data = self._storage.read_range(self._url, start, end)
        if (now := self._storage.stat(self._url)) != self._stat:
            if now.size != self._size or _mark(self._footer()) != self.summary.mark:
                raise DataError("it was replaced while it was being read")
            self._stat = now
        return data


def _too_large(place: str, size: int) -> DataError:
    return DataError(
        f"{place} unpacks to at least {size} bytes, above limits.row_group_bytes. Raise that, or leave large columns "
        "out of fields"
    )


def _mark(footer: bytes) -> str:
    return xxh3_64_hexdigest(footer)


def _span(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Where a column of one row group starts and ends. Some writers give a dictionary the offset 0."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _merged(spans: list[tuple[int, int]], gap: int) -> list[tuple[int, int]]:
    """One request for spans that are at most `gap` apart, or whose gap is a small part of the bytes that follow it."""
    merged = spans[:1]
    for start, end in spans[1:]:
        if start - merged[-1][1] <= max(gap, (end - start) // 16):
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


class _FileView(io.RawIOBase):
    """A file for pyarrow, of which some stretches are `fetched` already. They are listed by their rising starts.

    `read_bytes` is how much pyarrow is to ask for at a time, or 0 for a whole column of a row group.
    """

    def __init__(
        self,
        fetch: Callable[[list[tuple[int, int]]], _Fetched],
        size: int,
        fetched: _Fetched,
        read_bytes: int,
    ) -> None:
        self.read_bytes = read_bytes
        self.largest_page = 0  # of those that were too large for one read of `read_bytes`
        self._fetch, self._size, self.fetched, self._starts, self._at = (
            fetch,
            size,
            fetched,
            list(fetched),
            0,
        )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read_at(self, start: int, size: int) -> bytes:
        self.seek(start)
        return bytes(self.read(size))

    def read(self, size: int = -1) -> Any:
        start = self._at
        end = self._at = self._size if size < 0 else min(start + size, self._size)
        if number := bisect.bisect_right(self._starts, start):
            first = self._starts[number - 1]
            if end <= first + len(self.fetched[first]):
                return self.fetched[first][start - first : end - first]
        if end - start > self.read_bytes:
            self.largest_page = max(self.largest_page, end - start)
        return self._fetch([(start, end)])[start]


@contextlib.contextmanager
def _damage(part: str) -> Iterator[None]:
    """Whatever pyarrow finds wrong with a part of the file becomes an error that names the part."""
    try:
        yield
    except pa.ArrowNotImplementedError as error:
        raise DataError(f"pyarrow cannot read {part} ({describe_error(error)})") from None
    except (pa.ArrowException, OSError, ValueError, MemoryError) as error:
        if "too deeply nested" in str(error):
            raise DataError(
                f"it has a column that is nested too deeply for pyarrow ({describe_error(error)})"
            ) from None
        raise DataError(f"{part} is damaged ({describe_error(error)}). {_CURE}") from None
