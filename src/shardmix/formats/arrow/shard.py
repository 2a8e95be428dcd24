"""One Arrow stream or file as a `ColumnarShard`, whose row groups are its record batches."""

import io
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmix.errors import DataError
from shardmix.formats.arrow import directory
from shardmix.formats.arrow.messages import DICTIONARY, RECORD_BATCH, Header, Message, parse_header
from shardmix.formats.base import ShardFormat, Summary
from shardmix.formats.column_sizes import FieldBytes
from shardmix.formats.columnar.ranges import RangedFile, Span, merge_spans
from shardmix.formats.columnar.shard import ColumnarShard, fetch_bytes, pyarrow_errors, too_large
from shardmix.formats.columnar.table import ArrowTable
from shardmix.formats.cursor import ScanOptions
from shardmix.storage.base import changed
from shardmix.storage.storage import Storage
from shardmix.util.allocator import mapped_room

_MESSAGE_BYTES = 400  # of memory, for each in the directory
_LEAST_SKIPPED_BYTES = 2**14  # of a record batch. Saving less is not worth two more requests
_MOST_SPARSE_MESSAGES = 32  # in one fetch


class _Fetched(NamedTuple):
    """A message in memory. The buffers of columns that were not picked may be left unfilled."""

    header: Header
    data: memoryview


class ArrowShard(ColumnarShard):
    """pyarrow is fed a stream that has only the wanted record batches, and their dictionaries."""

    def __init__(
        self, shard_format: ShardFormat, storage: Storage, url: str, known: Summary
    ) -> None:
        self._limits = storage.limits
        self._file = RangedFile(storage, url, known.size)
        self._directory = directory.open_directory(shard_format, storage, url, known, self._file)
        summary = self._directory.summary
        if summary.damage and known.samples > summary.samples:
            raise DataError(summary.damage)
        if int(known.mark, 16) and known.mark != summary.mark:
            raise changed("other record batches")
        schema_message, *self._messages = self._directory.messages
        kinds = np.array([message.kind for message in self._messages])
        self._batches = np.flatnonzero(kinds == RECORD_BATCH).tolist()  # as positions in messages
        self._dictionaries = np.flatnonzero(kinds == DICTIONARY).tolist()
        # It has the writer's dictionary ids, which a parsed schema has lost.
        self._schema_message = directory.read_schema_message(self._file, schema_message)
        schema = directory.parse_schema(self._schema_message)
        super().__init__(summary, schema, [self._messages[at].rows for at in self._batches])
        self.nbytes = 8 * (schema_message.end - schema_message.start) + _MESSAGE_BYTES * len(kinds)

    def index_pages(self) -> list[bytes]:
        return [self._directory.page()]

    def _field_bytes(self, fields: Sequence[str]) -> FieldBytes:
        columns = self._columns(fields)
        rows = max(1, self.summary.samples)
        stored = sum(self._directory.stored_bytes[column] for column in columns)
        decompressed = sum(self._directory.decompressed_bytes[column] for column in columns)
        return FieldBytes(stored, decompressed, rows)

    def _columns(self, fields: Sequence[str]) -> list[int]:
        return sorted(set(map(self._schema.get_field_index, fields)))

    def _cursor_bytes(self, groups: range, sample_bytes: float, options: ScanOptions) -> int:
        sizes = np.diff(self.entry_points[groups.start : groups.stop + 1]) * sample_bytes
        total = int(sizes.sum())
        largest = int(sizes.max(initial=0))  # a record batch is fetched and decompressed whole
        fetched = max(largest, min(total, fetch_bytes(options)))
        is_compressed = self._directory.stored_bytes != self._directory.decompressed_bytes
        return fetched + (largest if is_compressed else 0) + min(total, options.block_bytes)

    def _read(
        self, groups: range, fields: Sequence[str], piece_rows: int, options: ScanOptions
    ) -> Iterator[ArrowTable]:
        fetches = self._fetches(self._messages_for(groups), fields, options)
        return self._decode(next(fetches), fetches, fields, piece_rows)

    def _messages_for(self, groups: range) -> list[Message]:
        """Return some record batches, with the dictionaries that are in force for them."""
        first = self._batches[groups[0]]
        in_force: dict[int, list[int]] = {}
        for at in itertools.takewhile(lambda at: at < first, self._dictionaries):
            message = self._messages[at]
            earlier = in_force.get(message.dictionary_id, []) if message.is_delta else []
            in_force[message.dictionary_id] = [*earlier, at]
        dictionaries = [self._messages[at] for at in sorted(itertools.chain(*in_force.values()))]
        return dictionaries + self._messages[first : self._batches[groups[-1]] + 1]

    def _fetches(
        self, messages: list[Message], fields: Sequence[str], options: ScanOptions
    ) -> Iterator[deque[_Fetched]]:
        """Fetch a few messages at a time: whole, or sparsely where that saves enough bytes."""
        picked_row_bytes = self.row_bytes(fields)[0]
        skipped = sum(self._directory.stored_bytes) - picked_row_bytes * self.summary.samples
        is_sparse = skipped / len(self._batches) > max(_LEAST_SKIPPED_BYTES, options.gap_bytes)
        most_bytes = 1 if options.lazy else fetch_bytes(options)
        run: list[Message] = []
        size = 0.0
        for message in messages:
            is_part = is_sparse and message.kind == RECORD_BATCH
            needed = message.rows * picked_row_bytes if is_part else message.end - message.start
            is_full = size + needed > most_bytes or (
                is_sparse and len(run) >= _MOST_SPARSE_MESSAGES
            )
            if run and is_full:
                yield self._fetch_sparse(run, fields, options) if is_sparse else self._fetch(run)
                run = []
                size = 0
            run.append(message)
            size += needed
        yield self._fetch_sparse(run, fields, options) if is_sparse else self._fetch(run)

    def _fetch(self, messages: list[Message]) -> deque[_Fetched]:
        for message in messages:
            self._refuse_if_large(message, message.end - message.body_start)
        requests = merge_spans([(message.start, message.end) for message in messages], 0)
        parts = self._file.fetch(requests)
        fetched: deque[_Fetched] = deque()
        for message in messages:
            first = max(start for start in parts if start <= message.start)
            data = parts[first][message.start - first : message.end - first]
            fetched.append(_Fetched(_verified_header(message, data), data))
        return fetched

    def _fetch_sparse(
        self, messages: list[Message], fields: Sequence[str], options: ScanOptions
    ) -> deque[_Fetched]:
        """Fetch the headers, and then only the buffers of the picked columns."""
        headers = self._file.fetch([(message.start, message.body_start) for message in messages])
        fetched: deque[_Fetched] = deque()
        targets = []
        for message in messages:
            header = _verified_header(message, headers[message.start])
            spans = [span for span in self._picked_buffers(header, fields) if span[0] < span[1]]
            self._refuse_if_large(message, sum(end - start for start, end in spans))
            with pyarrow_errors(_describe(message)):
                data = mapped_room(message.end - message.start)  # unfilled pages take no memory
            data[: message.body_start - message.start] = headers[message.start]
            for start, end in merge_spans(spans, max(_LEAST_SKIPPED_BYTES, options.gap_bytes)):
                targets.append((start, data[start - message.start : end - message.start]))
            fetched.append(_Fetched(header, data))
        self._file.fill(targets)
        return fetched

    def _picked_buffers(self, header: Header, fields: Sequence[str]) -> list[Span]:
        of_columns = directory.buffers_of_columns(self._schema, len(header.buffers))
        if header.message.kind == DICTIONARY or of_columns is None:
            return header.buffers
        picked = [header.buffers[of_columns[column]] for column in self._columns(fields)]
        return list(itertools.chain(*picked))

    def _decode(
        self,
        fetched: deque[_Fetched],
        later: Iterator[deque[_Fetched]],
        fields: Sequence[str],
        piece_rows: int,
    ) -> Iterator[ArrowTable]:
        stream = _Stream()
        with pyarrow_errors("its schema"):
            stream.append(memoryview(self._schema_message))
            options = pa.ipc.IpcReadOptions(
                use_threads=False, included_fields=self._columns(fields)
            )
            reader = pa.ipc.open_stream(stream, options=options)
        while fetched or (fetched := next(later, deque())):
            message = fetched[0].header.message
            self._refuse_if_large(message, self._decompressed_bytes(fetched[0], fields))
            stream.append(fetched.popleft().data)
            if message.kind == RECORD_BATCH:
                yield from self._pieces(reader, message, fields, piece_rows)

    def _pieces(
        self, reader: pa.RecordBatchReader, message: Message, fields: Sequence[str], piece_rows: int
    ) -> Iterator[ArrowTable]:
        """Decode the next record batch, and yield copies of its rows, which keep no fetch alive."""
        decoded = 0
        with pyarrow_errors(_describe(message)):
            batch = reader.read_next_batch()
            batch.validate(full=True)  # or corrupt offsets would be followed out of the buffers
            for start in range(0, len(batch), piece_rows):
                piece = ArrowTable.of(batch.slice(start, piece_rows), self._conversions_of(fields))
                piece = piece.take(np.arange(len(piece)))
                decoded += piece.array_bytes  # with the values that dictionaries repeat
                self._refuse_if_large(message, decoded)
                yield piece

    def _decompressed_bytes(self, fetched: _Fetched, fields: Sequence[str]) -> int:
        """Return what pyarrow will allocate to decompress the picked columns of a message."""
        if not fetched.header.is_compressed:
            return 0
        offset = fetched.header.message.start
        return sum(
            directory.decompressed_size(fetched.data[start - offset :], end - start)
            for start, end in self._picked_buffers(fetched.header, fields)
        )

    def _refuse_if_large(self, message: Message, size: int) -> None:
        if size > self._limits.row_group_bytes:
            raise too_large(_describe(message), size)


def _describe(message: Message) -> str:
    kind = "dictionary" if message.kind == DICTIONARY else "record batch"
    return f"the {kind} at byte {message.start}"


def _verified_header(message: Message, data: memoryview) -> Header:
    """Parse the header at the start of `data`, which must be the one that was listed."""
    header = parse_header(data[: message.body_start - message.start], message.start)
    if header.message != message:
        raise changed("a record batch is not what it was")
    return header


class _Stream(io.RawIOBase):
    """Messages as a file for pyarrow, which reads each without a copy once it has been appended."""

    def __init__(self) -> None:
        self._messages: deque[memoryview] = deque()

    def append(self, message: memoryview) -> None:
        self._messages.append(message)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        if not self._messages or not size:
            return b""
        message = self._messages.popleft()
        if size < len(message):
            self._messages.appendleft(message[size:])
        return message[:size]
