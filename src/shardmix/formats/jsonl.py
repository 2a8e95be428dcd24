"""JSON Lines as a `ShardFormat`."""

import contextlib
import functools
import hashlib
import json
import struct
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats import suffixes
from shardmix.formats.base import (
    CHECK,
    OFFSET,
    SIZE,
    UNKNOWN,
    WHOLE,
    OffsetFormat,
    RowFormat,
    RowShard,
    Sample,
    Summary,
    Visit,
    row_key_prefix,
)
from shardmix.formats.compression import fast_zlib
from shardmix.formats.cursor import END, ScanOptions, TableCursor
from shardmix.formats.lines import Lines
from shardmix.formats.offsets import Writer
from shardmix.formats.signatures import another_format
from shardmix.formats.tables import BytesTable, Columns, ParsedSamples, SampleTable
from shardmix.storage.base import NotFound, Source, Stat, changed
from shardmix.storage.remote_source import ReadAhead
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints, objects
from shardmix.util.nesting import TOO_DEEP, parse_json

_CHECK_BITS = 0xFFFF  # of a line's CRC-32 that the index keeps
_DECODING_BYTES = 2**18  # of the text that is being split into lines


class JsonLines(OffsetFormat, RowFormat):
    """A JSON object on each line. Any line that is not blank is a sample, so that counting need not parse.

    A member is a whole line without its end, and its check comes from its bytes. Indexes and scans give the number of
    the line in place of a key.
    """

    name = "jsonl"
    suffixes = suffixes.JSONL

    def glance(self, storage: Storage, url: str) -> Generator[Sample, None, None]:
        with contextlib.closing(self.scan(storage, url, piece=2**16)) as lines:
            for number, members in lines:
                if not isinstance(row := _row(number, members[WHOLE]), DataError):
                    yield number, row

    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> RowShard:
        return _OpenLines(storage, url, known)

    def scan(
        self,
        storage: Storage,
        url: str,
        *,
        size: int = -1,
        piece: int = PIECE_BYTES,
        ahead: ReadAhead | None = None,
    ) -> Generator[Sample, None, None]:
        with contextlib.closing(storage.open(url, size, piece, ahead)) as source:
            for number, _, line in _samples(_opened(source, storage.limits)):
                yield str(number), {WHOLE: line}

    def build_index(
        self,
        storage: Storage,
        url: str,
        stat: Stat,
        visit: Visit | None = None,
        values: bool = False,
    ) -> tuple[Summary, bytes]:
        writer, mark, prefix = Writer(), hashlib.blake2b(digest_size=8), row_key_prefix(url)
        samples, length, packing, damage = 0, 0, None, None
        try:
            with contextlib.closing(storage.open(url)) as source:
                lines = _opened(source, storage.limits)
                packing = lines.packing
                for number, offset, line in _samples(lines):
                    crc = fast_zlib.crc32(line)
                    mark.update(struct.pack("<QI", len(line), crc))
                    if not packing:
                        writer.add(str(number), [(WHOLE, offset, len(line), crc & _CHECK_BITS)])
                    samples, length = samples + 1, length + len(line)
                    if visit:
                        visit(f"{prefix}{samples - 1}", _row(number, line))
        except NotFound:
            raise
        except DataError as error:
            damage = str(error)
        summary = Summary(samples, stat.size, stat.stamp, length, packing, mark.hexdigest(), damage)
        return summary, writer.file(summary)

    def unpack(self, data: memoryview, start: int, members: Ints) -> list[bytes | DataError]:
        begins = members[:, OFFSET] - start
        lines = [
            data[first:end].tobytes()
            for first, end in zip(begins.tolist(), (begins + members[:, SIZE]).tolist())
        ]
        checks = zip(lines, self.checks_of(lines, ()), members[:, CHECK].tolist())
        return [
            line if now == then else changed("a line is not what it was")
            for line, now, then in checks
        ]

    def checks_of(self, values: list[bytes], leads: Iterable[bytes]) -> list[int]:
        return [crc & _CHECK_BITS for crc in map(fast_zlib.crc32, values)]

    def parse(
        self, keys: list[Any], wholes: list[bytes], limits: Limits
    ) -> list[dict[str, Any] | DataError]:
        with contextlib.suppress(ValueError):
            rows = list(map(from_json, wholes))
            if set(map(type, rows)) == {dict}:
                return rows
        return list(map(_row, keys, wholes))

    def group_by_fields(
        self, table: SampleTable, options: ScanOptions, limits: Limits
    ) -> Iterator[tuple[Ints, Columns | DataError]]:
        rows: list[Any] = self.parse(table.keys() or [], table.values(WHOLE), limits)
        pick = functools.cache(lambda stored: tuple(sorted(options.pick(stored))))
        groups: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for position, row in enumerate(rows):
            if type(row) is dict:
                groups[pick(tuple(row))].append(position)
            else:
                yield np.array([position]), row
        for fields, positions in groups.items():
            yield np.array(positions), ParsedSamples(fields, [rows[at] for at in positions])


def _row(number: object, line: bytes) -> dict[str, Any] | DataError:
    try:
        row = parse_json(line.rstrip())
    except DataError:
        return DataError(f"line {number} is {TOO_DEEP}")
    except json.JSONDecodeError as error:
        return DataError(
            f"line {number} is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        )
    except UnicodeDecodeError:
        return DataError(f"line {number} is not UTF-8")
    except ValueError:
        return DataError(f"line {number} has a number of too many digits")
    return row if type(row) is dict else DataError(f"line {number} is JSON, but not an object")


class _OpenLines:
    """A file as an `OpenShard`. Its cursors give lines that are not parsed yet, as one field."""

    fields: tuple[str, ...] = (WHOLE,)
    nbytes = held_bytes = 2**10
    page_bytes = 0

    def __init__(self, storage: Storage, url: str, known: Summary) -> None:
        self._storage = storage
        self._url = url
        self.summary = known
        self.entry_points = self.group_starts = np.array([0, known.samples])

    def row_bytes(self, fields: Sequence[str]) -> tuple[float, float]:
        samples = max(1, self.summary.samples)
        return self.summary.size / samples, self.summary.length / samples

    def cursor(self, options: ScanOptions, start: int = 0, stop: int = END) -> TableCursor:
        request = 0 if urls.is_local(self._url) else options.request_bytes
        nbytes = request + options.block_bytes + _DECODING_BYTES
        return TableCursor(0, lambda: self._tables(options), lambda: nbytes, options)

    def read(
        self,
        groups: range,
        fields: Sequence[str],
        piece_rows: int,
        gap: int = 0,
        by_pages: bool = False,
    ) -> Any:
        return self._tables(ScanOptions())

    def _tables(self, options: ScanOptions) -> Generator[BytesTable, None, None]:
        """Yield the lines that are not blank. Those before any corruption come before the error."""
        lines: list[bytes] = []
        first_number = 1
        size = 0
        try:
            source = self._storage.open(self._url, self.summary.size, options.request_bytes)
            with contextlib.closing(source):
                for block in _opened(source, self._storage.limits).blocks():
                    lines += block
                    size += sum(map(len, block)) + len(block) * BytesTable.overhead(1)
                    if size >= options.block_bytes:
                        yield _without_blanks(lines, first_number)
                        first_number += len(lines)
                        lines, size = [], 0
        except DataError:
            yield _without_blanks(lines, first_number)
            raise
        yield _without_blanks(lines, first_number)


def _without_blanks(lines: list[bytes], first_number: int) -> BytesTable:
    filled = np.flatnonzero(~np.fromiter(map(bytes.isspace, lines), bool, len(lines)))
    sizes = np.fromiter(map(len, lines), np.int64, len(lines))
    return BytesTable(filled + first_number, {WHOLE: objects(lines)[filled]}, sizes[filled])


def _opened(source: Source, limits: Limits) -> Lines:
    lines = Lines(source, limits)
    if other := another_format(lines.head, JsonLines.name):
        raise DataError(other)
    return lines


def _samples(lines: Lines) -> Iterator[tuple[int, int, bytes]]:
    """Each line that is not blank: its number, its offset, and its bytes without the white space at their end."""
    number, offset = 0, lines.start
    for block in lines.blocks():
        for line in block:
            number += 1
            if stripped := line.rstrip():
                yield number, offset, stripped
            offset += len(line)


JSONL = JsonLines()
