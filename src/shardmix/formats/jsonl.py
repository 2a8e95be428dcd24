"""JSON Lines as a `ShardFormat`."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from pydantic_core import from_json

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.base import (
    CHECK,
    OFFSET,
    SIZE,
    UNKNOWN,
    WHOLE,
    OffsetFormat,
    OpenShard,
    ShardIndexer,
    Summary,
)
from shardmix.formats.compression import fast_zlib
from shardmix.formats.cursor import END, ScanOptions, TableCursor
from shardmix.formats.json_arrays import ROW, ArrayRows
from shardmix.formats.lines import Lines
from shardmix.formats.offsets import IndexWriter
from shardmix.formats.signatures import another_format, is_json_array
from shardmix.formats.tables import BytesTable, Columns, ParsedSamples, SampleTable
from shardmix.storage.base import Source, Stat, changed
from shardmix.storage.storage import Storage
from shardmix.util import suffixes, urls
from shardmix.util.arrays import Ints, objects, starts_of
from shardmix.util.nesting import TOO_DEEP, parse_json

_CHECK_BITS = 0xFFFF  # of a line's CRC-32, which the index keeps
_SPLITTING_BYTES = 2**18  # of the text that is being split into lines
_FINGERPRINTED = np.dtype([("size", "<u8"), ("crc", "<u4")])  # of each line

_Text: TypeAlias = Lines | ArrayRows
_Blocks: TypeAlias = Generator[tuple[_Text, list[bytes]], None, None]  # lines, and what they are of


class JsonLines(OffsetFormat):
    """A JSON object on each line.

    Any line that is not blank is a sample, so that counting need not parse. A member is a whole
    line without its end, and its check comes from its bytes. Indexes and cursors give the line's
    number in place of a key. The rows of one JSON array count as lines.
    """

    name = "jsonl"
    suffixes = suffixes.JSONL

    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> OpenShard:
        return _OpenLines(storage, url, known)

    def indexer(self, storage: Storage, url: str, stat: Stat) -> ShardIndexer:
        return _LineIndexer(storage, url, stat)

    def unpack(self, data: memoryview, start: int, members: Ints) -> list[bytes | DataError]:
        begins = members[:, OFFSET] - start
        ends = begins + members[:, SIZE]
        lines = [data[begin:end].tobytes() for begin, end in zip(begins.tolist(), ends.tolist())]
        checks = zip(lines, self.checks_of(lines, ()), members[:, CHECK].tolist())
        return [
            line if found == expected else changed("a line is not what it was")
            for line, found, expected in checks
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
        return list(map(_parse_line, keys, wholes))

    def parse_samples(self, table: SampleTable, limits: Limits) -> list[dict[str, Any] | DataError]:
        return self.parse(table.keys() or [], table.values(WHOLE), limits)

    def group_by_fields(
        self, table: SampleTable, options: ScanOptions, limits: Limits
    ) -> Iterator[tuple[Ints, Columns | DataError]]:
        rows: list[Any] = self.parse_samples(table, limits)
        pick = functools.cache(lambda stored: tuple(sorted(options.pick(stored))))
        groups: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for position, row in enumerate(rows):
            if type(row) is dict:
                groups[pick(tuple(row))].append(position)
            else:
                yield np.array([position]), row
        for fields, positions in groups.items():
            yield np.array(positions), ParsedSamples(fields, [rows[at] for at in positions])


def _parse_line(number: object, line: bytes) -> dict[str, Any] | DataError:
    """Return the object on a line, or an error that says what is there instead."""
    is_in_array = str(number).startswith(ROW)
    place = number if is_in_array else f"line {number}"
    try:
        row = parse_json(line.rstrip())
    except DataError:
        return DataError(f"{place} is {TOO_DEEP}")
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        where = f"character {error.pos}" if is_in_array else f"column {error.colno}"
        return DataError(f"{place} is not JSON ({problem} at {where})")
    except UnicodeDecodeError:
        return DataError(f"{place} is not UTF-8")
    except ValueError:
        return DataError(f"{place} has a number of too many digits")
    return row if type(row) is dict else DataError(f"{place} is JSON, but not an object")


class _OpenLines(OpenShard):
    """A file whose cursors give lines that are not parsed yet, as the one field `WHOLE`."""

    fields = (WHOLE,)

    def __init__(self, storage: Storage, url: str, known: Summary) -> None:
        super().__init__(known)
        self._storage = storage
        self._url = url

    def cursor(self, options: ScanOptions, start: int = 0, stop: int = END) -> TableCursor:
        request_bytes = 0 if urls.is_local(self._url) else options.request_bytes
        nbytes = request_bytes + options.block_bytes + _SPLITTING_BYTES
        return _cursor_over(self._blocks(options), options, nbytes)

    def _blocks(self, options: ScanOptions) -> _Blocks:
        source = self._storage.open(self._url, self.summary.size, options.request_bytes)
        with contextlib.closing(source):
            text = _open_text(source, self.summary.size, self._storage.limits)
            for block in text.blocks():
                yield text, block


class _LineIndexer(ShardIndexer):
    """Records each line that is not blank, without the white space at its end."""

    def __init__(self, storage: Storage, url: str, stat: Stat) -> None:
        super().__init__(storage, url, stat)
        self._writer = IndexWriter()
        self._fingerprint = hashlib.blake2b(digest_size=8)
        self._compression: str | None = None
        self._samples = 0
        self._length = 0

    def _cursors(self, options: ScanOptions) -> list[TableCursor]:
        return [_cursor_over(self._recorded_blocks(options), options)]

    def _recorded_blocks(self, options: ScanOptions) -> _Blocks:
        source = self._storage.open(self._url, -1, options.request_bytes)
        with contextlib.closing(source):
            text = _open_text(source, self._stat.size, self._storage.limits)
            self._compression = text.packing
            number = 1
            offset = text.start
            for block in text.blocks():
                starts = offset + starts_of(_lengths(block))
                self._record(text, block, number, starts)
                number += len(block)
                offset = int(starts[-1])
                yield text, block

    def _record(self, text: _Text, lines: list[bytes], first_number: int, starts: Ints) -> None:
        stripped = list(map(bytes.rstrip, lines))
        sizes = _lengths(stripped)
        filled = np.flatnonzero(sizes)
        entries = np.empty(len(filled), _FINGERPRINTED)
        entries["size"] = sizes[filled]
        entries["crc"] = list(map(fast_zlib.crc32, filter(None, stripped)))
        self._fingerprint.update(entries.tobytes())
        self._samples += len(filled)
        self._length += int(sizes.sum())
        if self._compression:  # offsets would be of no use
            return
        checks = (entries["crc"] & _CHECK_BITS).tolist()
        offsets = starts[filled].tolist()
        members = zip(itertools.repeat(WHOLE), offsets, entries["size"].tolist(), checks)
        for place, member in zip(text.places(filled + first_number).tolist(), members):
            self._writer.add(str(place), (member,))

    def finish(self) -> tuple[Summary, bytes]:
        summary = Summary(
            samples=self._samples,
            size=self._stat.size,
            stamp=self._stat.stamp,
            length=self._length,
            compression=self._compression,
            mark=self._fingerprint.hexdigest(),
            damage=self._corruption,
        )
        return summary, self._writer.file(summary)


def _open_text(source: Source, size: int, limits: Limits) -> _Text:
    """Start reading lines, unless the first bytes show another format."""
    lines = Lines(source, limits)
    if is_json_array(lines.head):
        return ArrayRows(lines, size, limits)
    if problem := another_format(lines.head, JsonLines.name):
        raise DataError(problem)
    return lines


def _cursor_over(blocks: _Blocks, options: ScanOptions, nbytes: int = 0) -> TableCursor:
    return TableCursor(0, lambda: _tables(blocks, options), lambda: nbytes, options)


def _tables(blocks: _Blocks, options: ScanOptions) -> Generator[BytesTable, None, None]:
    """Collect blocks of lines into tables. The lines before any corruption precede the error."""
    lines: list[bytes] = []
    first_number = 1
    size = 0
    try:
        with contextlib.closing(blocks):
            for text, block in blocks:
                lines += block
                size += sum(map(len, block)) + len(block) * BytesTable.overhead(1)
                if options.lazy or size >= options.block_bytes:
                    yield _without_blanks(text, lines, first_number)
                    first_number += len(lines)
                    lines = []
                    size = 0
    except DataError:
        if lines:
            yield _without_blanks(text, lines, first_number)
        raise
    if lines:
        yield _without_blanks(text, lines, first_number)


def _without_blanks(text: _Text, lines: list[bytes], first_number: int) -> BytesTable:
    is_blank = np.fromiter(map(bytes.isspace, lines), bool, len(lines))
    filled = np.flatnonzero(~is_blank)
    columns = {WHOLE: objects(lines)[filled]}
    return BytesTable(text.places(filled + first_number), columns, _lengths(lines)[filled])


def _lengths(lines: Sequence[bytes]) -> Ints:
    return np.fromiter(map(len, lines), np.int64, len(lines))


JSONL = JsonLines()
