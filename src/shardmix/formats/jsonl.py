"""JSON Lines as a `ShardFormat`."""

import contextlib
import hashlib
import json
import struct
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats import suffixes
from shardmix.formats.base import CHECK, OFFSET, SIZE, WHOLE, OffsetFormat, Sample, Summary, Visit, row_key_prefix
from shardmix.formats.compression import fast_zlib
from shardmix.formats.lines import Lines
from shardmix.formats.offsets import Writer
from shardmix.formats.signatures import another_format
from shardmix.storage.base import NotFound, Source, Stat, changed
from shardmix.storage.remote_source import ReadAhead
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util.arrays import Ints

_CHECK_BITS = 0xFFFF  # of a line's CRC-32 that the index keeps


class JsonLines(OffsetFormat):
    """A JSON object on each line. Any line that is not blank is a sample, so that counting need not parse.

    A member is a whole line without its end, and its check comes from its bytes. Indexes and scans give the number of
    the line in place of a key.
    """

    name = "jsonl"
    suffixes = suffixes.JSONL

    def glance(self, storage: Storage, url: str) -> Generator[Sample, None, None]:
        with contextlib.closing(self.scan(storage, url, piece=2**16)) as lines:
            for number, members in lines:
                with contextlib.suppress(DataError):
                    yield self.parse(number, members[WHOLE], storage.limits)

    def scan(
        self, storage: Storage, url: str, *, size: int = -1, piece: int = PIECE_BYTES, ahead: ReadAhead | None = None
    ) -> Generator[Sample, None, None]:
        with contextlib.closing(storage.open(url, size, piece, ahead)) as source:
            for number, _, line in _samples(_opened(source, storage.limits)):
                yield str(number), {WHOLE: line}

    def build_index(
        self, storage: Storage, url: str, stat: Stat, visit: Visit | None = None, values: bool = False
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
                        visit(f"{prefix}{samples - 1}", self._row_or_damage(str(number), line, storage.limits))
        except NotFound:
            raise
        except DataError as error:
            damage = str(error)
        summary = Summary(samples, stat.size, stat.stamp, length, packing, mark.hexdigest(), damage)
        return summary, writer.file(summary)

    def _row_or_damage(self, number: str, line: bytes, limits: Limits) -> dict[str, Any] | DataError:
        try:
            return self.parse(number, line, limits)[1]
        except DataError as error:
            return error

    def unpack(self, data: memoryview, start: int, members: Ints) -> list[bytes | DataError]:
        begins = members[:, OFFSET] - start
        lines = [data[first:end].tobytes() for first, end in zip(begins.tolist(), (begins + members[:, SIZE]).tolist())]
        checks = zip(lines, self.checks_of(lines, ()), members[:, CHECK].tolist())
        return [line if now == then else changed("a line is not what it was") for line, now, then in checks]

    def checks_of(self, values: list[bytes], leads: Iterable[bytes]) -> list[int]:
        return [crc & _CHECK_BITS for crc in map(fast_zlib.crc32, values)]

    def parse(self, key: str, data: bytes, limits: Limits) -> Sample:
        try:
            row = from_json(data)
        except ValueError:  # it is faster than json, but refuses half a surrogate pair, which web text often has
            row = _as_json_does(key, data)
        if type(row) is not dict:
            raise DataError(f"line {key} is JSON, but not an object")
        return key, row


def _as_json_does(number: str, line: bytes) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    except UnicodeDecodeError:
        problem = "is not UTF-8"
    except (ValueError, RecursionError):
        problem = "has a number of too many digits, or is nested too deeply"
    raise DataError(f"line {number} {problem}")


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
