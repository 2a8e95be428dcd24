"""The index of one shard: its summary and the offsets of its samples, as a file (docs/formats.md)."""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.config.storage import Limits
from shardmix.errors import ConfigError, DataError
from shardmix.formats.base import FIELD, OFFSET, SIZE, ReadRange, Summary, in_memory
from shardmix.formats.compression import fast_zlib
from shardmix.util.arrays import Ints, ceil_div, starts_of

VERSION = 1
PAGE = 1024  # samples that are compressed together

Row = tuple[str, int, int, int]  # a member's field, offset, size and check

_MAGIC = b"SHARDMIX"
_PREFIX = struct.Struct("<8sIII")  # magic, version, the header's length and its CRC-32
_LONGEST_HEADER = 2**26
_USUAL_HEADER, _ONE_PAGE = (
    2**9,
    2**16,
)  # guesses at the bytes of a header besides its pages, and of a one-page file
_PLANE_WEIGHTS = np.uint64(256) ** np.arange(8, dtype=np.uint64)
_DAMAGED = "its index is damaged. Run `shardmix index` again"


class Extents(NamedTuple):
    """Where some neighbouring samples lie in their shard. A member is one field of one sample."""

    keys: NDArray[np.object_]
    widths: Ints  # each sample's number of members
    members: Ints  # a row for each, with its field as a number in `Offsets.fields`


class Writer:
    """Makes an offsets file of samples as they come. It holds only compressed pages, a few bytes for each sample."""

    def __init__(self) -> None:
        self.samples = 0
        self.length = 0  # where the farthest member ends
        self._fields: dict[str, int] = {}
        self._keys: list[str] = []
        self._widths: list[int] = []
        self._numbers: list[int] = []
        self._pages: list[bytes] = []
        self._hash_of_keys = hashlib.blake2b(digest_size=8)
        self._sizes: list[bytes] = []  # compressed. The mark takes them after all the keys

    def add(self, key: str, rows: Iterable[Row]) -> None:
        before = len(self._numbers)
        for name, offset, size, check in rows:
            self._numbers += self._fields.setdefault(name, len(self._fields)), offset, size, check
        self._keys.append(key)
        self._widths.append((len(self._numbers) - before) // 4)
        self.samples += 1
        if len(self._keys) == PAGE:
            self._close_page()

    def _close_page(self) -> None:
        if not self._keys:
            return
        columns = np.array(self._numbers, "<i8").reshape(-1, 4).T.copy()
        text = "\0".join(self._keys).encode("utf-8", "surrogateescape")
        self.length = max(self.length, int((columns[OFFSET] + columns[SIZE]).max()))
        self._hash_of_keys.update(b"\0" + text if self._pages else text)
        self._sizes.append(fast_zlib.compress(columns[SIZE].tobytes(), 1))
        columns[OFFSET, 1:] = np.diff(columns[OFFSET])
        numbers = np.concatenate([self._widths, columns.ravel()]).astype("<i8")
        planes = (
            numbers.view(np.uint8).reshape(-1, 8).T
        )  # most planes of bytes are all zero, and pack well
        self._pages.append(
            zlib.compress(struct.pack("<Q", len(numbers)) + planes.tobytes() + text, 1)
        )
        self._keys, self._widths, self._numbers = [], [], []

    def mark(self) -> str:
        """The hash of the keys and sizes. No sample may be added after this."""
        self._close_page()
        whole = self._hash_of_keys.copy()
        for sizes in self._sizes:
            whole.update(fast_zlib.decompress(sizes))
        return whole.hexdigest()

    def file(self, summary: Summary) -> bytes:
        self._close_page()
        pages, checksum = [] if summary.compression else self._pages, 0
        for page in pages:
            checksum = zlib.crc32(page, checksum)
        facts = {
            **asdict(summary),
            "fields": list(self._fields),
            "pages": list(map(len, pages)),
            "crc": checksum,
        }
        header = json.dumps(facts).encode()
        return b"".join(
            [_PREFIX.pack(_MAGIC, VERSION, len(header), zlib.crc32(header)), header, *pages]
        )


class Offsets:
    """An open offsets file. Opening it reads its header, and `locate` reads one page.

    `samples` is how many are expected, to guess the header's length. A file of one page comes with its header.
    """

    def __init__(self, read: ReadRange, samples: int = 0, limits: Limits | None = None) -> None:
        self._read, self._limits = read, limits or Limits()
        self._first_read = (
            _ONE_PAGE if 0 < samples <= PAGE else _USUAL_HEADER + 8 * ceil_div(samples, PAGE)
        )
        try:
            magic, version, length, checksum = _PREFIX.unpack(self._bytes(0, _PREFIX.size))
            if magic != _MAGIC or not version or length > _LONGEST_HEADER:
                raise ValueError("not an offsets file")
            text = self._bytes(_PREFIX.size, _PREFIX.size + length)
            if zlib.crc32(text) != checksum:
                raise ValueError("the header is damaged")
            header: dict[str, Any] = json.loads(text) if version <= VERSION else {}
            if header:
                self.fields: list[str] = header.pop("fields")
                self._pages: list[int] = (
                    starts_of(header.pop("pages")) + _PREFIX.size + length
                ).tolist()
                self._crc = header.pop("crc")
                self.summary = Summary(**header)
        except ConfigError:
            raise
        except (ValueError, TypeError, KeyError, struct.error):
            raise DataError(_DAMAGED) from None
        if not header:
            raise ConfigError(
                f"its index has format version {version}, which needs a newer shardmix"
            )
        self.file_size = self._pages[-1]

    def _bytes(self, start: int, end: int) -> bytes:
        """What lies in the first read is asked for as that, so that a cache of ranges has it."""
        return (
            self._read(0, self._first_read)[start:end]
            if end <= self._first_read
            else self._read(start, end)
        )

    def is_whole(self) -> bool:
        """Whether the file has all its pages, undamaged. This reads them."""
        pages = self._read(self._pages[0], self.file_size + 1)
        return len(pages) == self.file_size - self._pages[0] and zlib.crc32(pages) == self._crc

    def keys(self) -> list[str]:
        """Those of all samples, for one read of all pages."""
        whole = Offsets(in_memory(self._read(0, self.file_size)), 0, self._limits)
        samples = self.summary.samples
        pages = (
            whole.locate(first, min(first + PAGE, samples)) for first in range(0, samples, PAGE)
        )
        return [key for page in pages for key in page.keys.tolist()]

    def locate(self, first: int, stop: int) -> Extents:
        """The samples from `first` up to `stop`, which are in one page."""
        page, within = divmod(first, PAGE)
        if page + 1 >= len(self._pages):
            raise DataError(_DAMAGED)
        data = self._bytes(self._pages[page], self._pages[page + 1])
        try:
            samples = min(PAGE, self.summary.samples - page * PAGE)
            found = _unpack(
                data, samples, within, within + stop - first, self._limits.decompressed_bytes
            )
            largest = (
                found.members.view(np.uint64).max(axis=0).tolist()
            )  # a negative number is a huge one here
            if max(largest) >= 2**62 or largest[FIELD] >= len(self.fields):
                raise ValueError("a member is out of range")
        except (ValueError, IndexError, OverflowError, struct.error, fast_zlib.error):
            raise DataError(_DAMAGED) from None
        if largest[SIZE] > self._limits.member_bytes:
            raise DataError(f"a member has {largest[SIZE]} bytes, above limits.member_bytes")
        return found


def _unpack(data: bytes, samples: int, first: int, stop: int, limit: int) -> Extents:
    """Some of the samples of a page. Only their numbers are put together from the planes of bytes."""
    unpacker = fast_zlib.decompressobj()
    raw = unpacker.decompress(data, limit)
    [count] = struct.unpack_from("<Q", raw)
    planes = np.frombuffer(raw, np.uint8, 8 * count, 8).reshape(8, count)
    columns = planes[:, samples:].reshape(8, 4, -1)
    keys = _keys(raw[8 + 8 * count :], samples, first, stop)
    if not unpacker.eof or len(keys) != stop - first:
        raise ValueError("the page is cut off")
    widths = _numbers(planes[:, first:stop])
    start = _sum(planes[:, :first])
    end = start + int(widths.sum())
    if widths.min() <= 0 or not 0 <= start < end <= columns.shape[2]:
        raise ValueError("the page does not add up")
    members = _numbers(columns[:, :, start:end])
    members[0, OFFSET] += _sum(columns[:, OFFSET, :start])
    members[:, OFFSET] = members[:, OFFSET].cumsum()
    return Extents(np.array(keys, object), widths, members)


def _numbers(planes: NDArray[np.uint8]) -> Ints:
    return planes.T.copy().view("<i8")[..., 0]


def _sum(planes: NDArray[np.uint8]) -> int:
    """The sum of numbers, from the sums of their planes. It wraps around, so negative ones count rightly."""
    return int((planes.sum(axis=1, dtype=np.uint32) @ _PLANE_WEIGHTS).view(np.int64))


def _keys(text: bytes, samples: int, first: int, stop: int) -> Sequence[str]:
    """Keys are nearly always of one length, and then the wanted ones can be cut out without splitting all."""
    step, rest = divmod(len(text) + 1, samples)
    if not rest and text[step - 1 :: step] == bytes(samples - 1):
        return text[first * step : stop * step - 1].decode("utf-8", "surrogateescape").split("\0")
    keys = text.decode("utf-8", "surrogateescape").split("\0")
    return keys[first:stop] if len(keys) == samples else []
