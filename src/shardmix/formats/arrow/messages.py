"""Finds the messages of an Arrow IPC stream or file from their headers, without their bodies.

A stream is a schema, and then dictionaries and record batches. Each such message is a header, which
is a FlatBuffers table, and a body with the columns' buffers. A file also has a footer that says
where the messages are, but only their headers say how many rows they have. pyarrow cannot read a
header without its body, so the few fields that matter are parsed here.
"""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.columnar.ranges import COPY_AGAIN, RangedFile, Span

FILE_MAGIC = b"ARROW1\0\0"

# The kinds of message.
SCHEMA = 1
DICTIONARY = 2
RECORD_BATCH = 3

_CONTINUATION = b"\xff" * 4
_PREFIX_BYTES = 8  # the continuation, and the length of the header's table
_END_MARKER = _CONTINUATION + bytes(4)
_TAIL = struct.Struct("<i6s")  # of a file: its footer's length, and the magic
# A FlatBuffers message of version 5 whose schema lies behind it: the pointer to its table, the
# vtable, and the table with the pointer to the schema, the version and the kind.
_SCHEMA_MESSAGE = struct.Struct("<I5H2xiIhB5x")
_SCHEMA_POINTER_AT = 20
_FIRST_READ_BYTES = 2**14
_HEADERS_AT_ONCE = 256  # of a file
# Reading through a body below this size costs less than the request that would skip it.
_SMALL_BODY_BYTES = 2**14
_READ_THROUGH_BYTES = 2**20


class Message(NamedTuple):
    """Where a message lies, and what it holds."""

    kind: int
    start: int
    body_start: int
    end: int
    checksum: int  # of the header
    rows: int = 0  # of a record batch
    dictionary_id: int = -1
    is_delta: bool = False  # whether a dictionary adds to the one before, and does not replace it


class Header(NamedTuple):
    """A message with the layout of its body."""

    message: Message
    buffers: list[Span]  # in the file
    is_compressed: bool  # then each buffer begins with its decompressed length


class _Table:
    """A table of FlatBuffers, whose fields are numbered in the order of their declaration."""

    def __init__(self, data: bytes | memoryview, pointer_at: int) -> None:
        self._data = data
        self.start = self._follow(pointer_at)
        self._vtable = self.start - self._read("<i", self.start)

    def _read(self, layout: str, at: int) -> Any:
        if at < 0:
            raise ValueError("it points outside itself")
        return struct.unpack_from(layout, self._data, at)[0]

    def _follow(self, pointer_at: int) -> int:
        return pointer_at + self._read("<I", pointer_at)

    def position(self, field: int) -> int | None:
        """Return where a field is, or None if it is absent."""
        entry = 4 + 2 * field
        if entry >= self._read("<H", self._vtable):
            return None
        offset = self._read("<H", self._vtable + entry)
        return self.start + offset if offset else None

    def number(self, field: int, layout: str) -> int:
        at = self.position(field)
        return 0 if at is None else self._read(layout, at)

    def table(self, field: int) -> "_Table":
        at = self.position(field)
        if at is None:
            raise ValueError("a table is missing")
        return _Table(self._data, at)

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        at = self.position(field)
        if at is None:
            return []
        start = self._follow(at) + 4
        size = self._read("<I", start - 4) * struct.calcsize(layout)
        if start + size > len(self._data):
            raise ValueError("a vector is too long")
        return list(struct.iter_unpack(layout, self._data[start : start + size]))


@contextlib.contextmanager
def _parse_errors(part: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, struct.error):
        raise DataError(f"{part} is corrupt. {COPY_AGAIN}") from None


def parse_header(data: bytes | memoryview, start: int) -> Header:
    """Parse the header that lies at `start` in its file. The field numbers are Message.fbs's."""
    with _parse_errors(f"the header at byte {start}"):
        root = _Table(data, _PREFIX_BYTES)
        kind = root.number(1, "<B")
        body_start = start + len(data)
        end = body_start + root.number(3, "<q")
        if data[:4] != _CONTINUATION or end < body_start or not SCHEMA <= kind <= RECORD_BATCH:
            raise ValueError("not a message")
        message = Message(kind, start, body_start, end, xxh3_64_intdigest(data))
        if kind == SCHEMA:
            return Header(message, [], False)

        batch = root.table(2)
        if kind == DICTIONARY:
            is_delta = bool(batch.number(2, "<B"))
            message = message._replace(dictionary_id=batch.number(0, "<q"), is_delta=is_delta)
            batch = batch.table(1)
        else:
            message = message._replace(rows=batch.number(0, "<q"))
        columns = batch.structs(1, "<qq")  # each one's length and number of nulls
        if message.rows < 0 or (kind == RECORD_BATCH and columns and columns[0][0] != message.rows):
            raise ValueError("the number of rows is wrong")
        buffers = [
            (body_start + offset, body_start + offset + size)
            for offset, size in batch.structs(2, "<qq")
        ]
        if not all(body_start <= first <= last <= end for first, last in buffers):
            raise ValueError("a buffer lies outside the body")
        return Header(message, buffers, batch.position(3) is not None)


def schema_message_of(footer: bytes) -> bytes:
    """Return the schema in a file's footer as the first message of a stream.

    The schema's bytes must stay as they are, since pyarrow would renumber the dictionaries if it
    wrote them. The copy at the start of a file is no help, as Polars writes that without a prefix.
    """
    with _parse_errors("its footer"):
        schema_at = _SCHEMA_MESSAGE.size + _Table(footer, 0).table(1).start
        vtable = (10, 12, 8, 10, 4)  # its size, the table's, and where version, kind and schema are
        table = (12, schema_at - _SCHEMA_POINTER_AT, 4, SCHEMA)
        header = _SCHEMA_MESSAGE.pack(16, *vtable, *table) + footer
    header += bytes(-len(header) % 8)
    return _CONTINUATION + len(header).to_bytes(4, "little") + header


def scan(file: RangedFile, limits: Limits) -> Iterator[Header]:
    """Yield the headers in the order in which a reader needs them, and raise at any corruption.

    The schema comes first. That of a file is in its footer, which then stands in for a message.
    """
    head = file.read(0, _FIRST_READ_BYTES)
    if head.startswith(FILE_MAGIC):
        return _scan_file(file, limits)
    if head.startswith(_CONTINUATION):
        return _scan_stream(file, limits, head)
    problem = file.describe_other_format("arrow")
    raise DataError(problem or f"it is cut off or is not Arrow: it has no schema. {COPY_AGAIN}")


def _scan_stream(file: RangedFile, limits: Limits, head: bytes) -> Iterator[Header]:
    window = head
    window_start = 0
    read_bytes = _FIRST_READ_BYTES

    def read(start: int, size: int) -> bytes:
        nonlocal window, window_start
        if start + size > file.size:
            raise _cut_off(file)
        if start + size > window_start + len(window):
            window = file.read(start, min(file.size, start + max(size, read_bytes)))
            window_start = start
        return window[start - window_start : start - window_start + size]

    at = 0
    while at < file.size and (prefix := read(at, _PREFIX_BYTES)) != _END_MARKER:
        size = _PREFIX_BYTES + int.from_bytes(prefix[4:], "little")
        if not prefix.startswith(_CONTINUATION) or size > limits.decompressed_bytes:
            raise DataError(f"the header at byte {at} is corrupt. {COPY_AGAIN}")
        header = parse_header(read(at, size), at)
        message = header.message
        if (message.kind == SCHEMA) != (at == 0):
            raise DataError(f"the header at byte {at} is corrupt. {COPY_AGAIN}")
        if message.end > file.size:
            raise _cut_off(file)
        yield header
        is_small = message.kind == RECORD_BATCH and message.end - at < _SMALL_BODY_BYTES
        read_bytes = _READ_THROUGH_BYTES if is_small else 2 * size
        at = message.end

    if at == file.size and limits.require_end_marker:
        raise DataError(
            f"it is cut off after a record batch, with no end marker. {COPY_AGAIN}. If its writer "
            "leaves the marker out, set limits: {require_end_marker: false}"
        )
    if at + len(_END_MARKER) < file.size:
        raise DataError(
            f"more data follows the end of its Arrow stream at byte {at}. If it is several streams "
            "in one file, save each as a file of its own"
        )


def _scan_file(file: RangedFile, limits: Limits) -> Iterator[Header]:
    tail = file.read(max(0, file.size - _TAIL.size), file.size).rjust(_TAIL.size)
    length, magic = _TAIL.unpack(tail)
    footer_start = file.size - _TAIL.size - length
    if magic != b"ARROW1" or not 0 < length <= limits.decompressed_bytes or footer_start < 0:
        raise DataError(f"it is cut off: it is an Arrow file without its footer. {COPY_AGAIN}")
    footer = file.read(footer_start, file.size)
    with _parse_errors("its footer"):
        root = _Table(footer, 0)  # of File.fbs
        blocks = root.structs(2, "<qi4xq") + root.structs(3, "<qi4xq")  # dictionaries, then batches
        spans = [(start, start + size) for start, size, _ in blocks]
        if len(dict(spans)) < len(spans) or sum(size for _, size, _ in blocks) > file.size:
            raise ValueError("messages overlap")
        if any(size > limits.decompressed_bytes for _, size, _ in blocks):
            raise ValueError("a header is too long")
    checksum = xxh3_64_intdigest(footer)
    yield Header(Message(SCHEMA, footer_start, file.size, file.size, checksum), [], False)

    for first in range(0, len(spans), _HEADERS_AT_ONCE):
        for start, data in file.fetch(spans[first : first + _HEADERS_AT_ONCE]).items():
            header = parse_header(data, start)
            if header.message.kind == SCHEMA or header.message.end > footer_start:
                raise DataError(f"the header at byte {start} is corrupt. {COPY_AGAIN}")
            yield header


def _cut_off(file: RangedFile) -> DataError:
    return DataError(f"it is cut off inside a message, after {file.size} bytes. {COPY_AGAIN}")
