"""Writes and reads the index of one shard: its summary, and where its samples lie.

docs/formats.md describes the file.
"""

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
from shardmix.formats.base import FIELD, INDEX_VERSION, OFFSET, SIZE, ReadRange, Summary, in_memory
from shardmix.formats.compression import fast_zlib
from shardmix.util.arrays import Ints, ceil_div, starts_of

PAGE = 1024  # samples that are compressed together

MemberEntry = tuple[str, int, int, int]  # a member's field, offset, size and check

_MAGIC = b"SHARDMIX"
_PREFIX = struct.Struct("<8sIII")  # magic, version, the header's length and its CRC-32
_MAX_HEADER_BYTES = 2**26
_USUAL_HEADER_BYTES = 2**9  # without its list of pages
_USUAL_ONE_PAGE_FILE_BYTES = 2**16
_PLANE_WEIGHTS = np.uint64(256) ** np.arange(8, dtype=np.uint64)
_CORRUPT = "its index is corrupt. Run `shardmix index` again"


class Extents(NamedTuple):
    """Where some neighbouring samples lie in their shard."""

    keys: NDArray[np.object_]
    widths: Ints  # each sample's number of members
    members: Ints  # a row for each, with its field as a position in `Offsets.fields`


class IndexWriter:
    """Builds an index as samples come. It holds only compressed pages, a few bytes a sample."""

    def __init__(self) -> None:
        self.samples = 0
        self.length = 0  # where the farthest member ends
        self._fields: dict[str, int] = {}
        self._pages: list[bytes] = []
        # The samples of the page that is being filled.
        self._keys: list[str] = []
        self._widths: list[int] = []
        self._numbers: list[int] = []
        # The fingerprint takes all keys and then all sizes, so the sizes wait, compressed.
        self._hash_of_keys = hashlib.blake2b(digest_size=8)
        self._sizes: list[bytes] = []

    def add(self, key: str, members: Iterable[MemberEntry]) -> None:
        """Append a sample."""
        before = len(self._numbers)
        for name, offset, size, check in members:
            self._numbers += self._fields.setdefault(name, len(self._fields)), offset, size, check
        self._keys.append(key)
        self._widths.append((len(self._numbers) - before) // 4)
        self.samples += 1
        if len(self._keys) == PAGE:
            self._close_page()

    def _close_page(self) -> None:
        """Compress a page, with its offsets delta-encoded and its numbers byte-shuffled."""
        if not self._keys:
            return
        columns = np.array(self._numbers, "<i8").reshape(-1, 4).T.copy()
        keys = "\0".join(self._keys).encode("utf-8", "surrogateescape")
        self.length = max(self.length, int((columns[OFFSET] + columns[SIZE]).max()))
        self._hash_of_keys.update(b"\0" + keys if self._pages else keys)
        self._sizes.append(fast_zlib.compress(columns[SIZE].tobytes(), 1))

        columns[OFFSET, 1:] = np.diff(columns[OFFSET])
        numbers = np.concatenate([self._widths, columns.ravel()]).astype("<i8")
        # Plane n has byte n of every number. Most planes are all zero, and compress well.
        planes = numbers.view(np.uint8).reshape(-1, 8).T
        page = struct.pack("<Q", len(numbers)) + planes.tobytes() + keys
        self._pages.append(zlib.compress(page, 1))
        self._keys = []
        self._widths = []
        self._numbers = []

    def fingerprint(self) -> str:
        """Return the hash of the keys and sizes. No sample may be added after this."""
        self._close_page()
        fingerprint = self._hash_of_keys.copy()
        for sizes in self._sizes:
            fingerprint.update(fast_zlib.decompress(sizes))
        return fingerprint.hexdigest()

    def file(self, summary: Summary) -> bytes:
        """Return the index. That of a compressed shard has no pages, as it cannot be entered."""
        self._close_page()
        return encode_index(summary, [] if summary.compression else self._pages, self._fields)


def encode_index(summary: Summary, pages: Sequence[bytes], fields: Iterable[str] = ()) -> bytes:
    """Return an index file with these pages."""
    checksum = 0
    for page in pages:
        checksum = zlib.crc32(page, checksum)
    facts = asdict(summary)
    del facts["index_url"]
    facts |= {"fields": list(fields), "pages": list(map(len, pages)), "crc": checksum}
    header = json.dumps(facts).encode()
    prefix = _PREFIX.pack(_MAGIC, INDEX_VERSION, len(header), zlib.crc32(header))
    return b"".join([prefix, header, *pages])


class Offsets:
    """An open index file. Opening it reads its header, and `locate` reads one page.

    Args:
        read: Reads a range of the file.
        samples: How many are expected, to guess the header's length. A file of one page is read
            together with its header.
        limits: The largest page and member that are accepted.
    """

    def __init__(self, read: ReadRange, samples: int = 0, limits: Limits | None = None) -> None:
        self._read = read
        self._limits = limits or Limits()
        if 0 < samples <= PAGE:
            self._first_read = _USUAL_ONE_PAGE_FILE_BYTES
        else:
            self._first_read = _USUAL_HEADER_BYTES + 8 * ceil_div(samples, PAGE)
        try:
            header, header_end = self._read_header()
            self.fields: list[str] = header.pop("fields")
            self._page_starts: list[int] = (starts_of(header.pop("pages")) + header_end).tolist()
            self._crc = header.pop("crc")
            self.summary = Summary(**header)
        except ConfigError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, struct.error):
            raise DataError(_CORRUPT) from None
        self.file_size = self._page_starts[-1]

    def _read_header(self) -> tuple[dict[str, Any], int]:
        """Return the header, and where it ends."""
        magic, version, length, checksum = _PREFIX.unpack(self._bytes(0, _PREFIX.size))
        if magic != _MAGIC or not version or length > _MAX_HEADER_BYTES:
            raise ValueError("not an index file")
        end = _PREFIX.size + length
        text = self._bytes(_PREFIX.size, end)
        if zlib.crc32(text) != checksum:
            raise ValueError("the header is corrupt")
        if version > INDEX_VERSION:
            raise ConfigError(
                f"its index has format version {version}, which needs a newer shardmix"
            )
        return json.loads(text), end

    def _bytes(self, start: int, end: int) -> bytes:
        """Read a range. One within the first read is asked for as that read, which a cache has."""
        if end <= self._first_read:
            return self._read(0, self._first_read)[start:end]
        return self._read(start, end)

    def pages(self) -> bytes | None:
        """Read all pages as they are stored. Return None if any is missing or corrupt."""
        start = self._page_starts[0]
        pages = self._read(start, self.file_size + 1)
        if len(pages) != self.file_size - start or zlib.crc32(pages) != self._crc:
            return None
        return pages

    def is_whole(self) -> bool:
        """Read all pages, and tell whether they are intact."""
        return self.pages() is not None

    def keys(self) -> list[str]:
        """Return the keys of all samples, with a single read of the whole file."""
        whole = Offsets(in_memory(self._read(0, self.file_size)), 0, self._limits)
        samples = self.summary.samples
        keys: list[str] = []
        for first in range(0, samples, PAGE):
            keys += whole.locate(first, min(first + PAGE, samples)).keys.tolist()
        return keys

    def locate(self, first: int, stop: int) -> Extents:
        """Return where the samples from `first` up to `stop` lie. They must be in one page."""
        page, within = divmod(first, PAGE)
        if page + 1 >= len(self._page_starts):
            raise DataError(_CORRUPT)
        data = self._bytes(self._page_starts[page], self._page_starts[page + 1])
        samples = min(PAGE, self.summary.samples - page * PAGE)
        limit = self._limits.decompressed_bytes
        try:
            found = _decode_page(data, samples, within, within + stop - first, limit)
            # As unsigned, a negative number is a huge one.
            largest = found.members.view(np.uint64).max(axis=0).tolist()
            if max(largest) >= 2**62 or largest[FIELD] >= len(self.fields):
                raise ValueError("a member is out of range")
        except (ValueError, IndexError, OverflowError, struct.error, fast_zlib.error):
            raise DataError(_CORRUPT) from None
        if largest[SIZE] > self._limits.member_bytes:
            raise DataError(f"a member has {largest[SIZE]} bytes, above limits.member_bytes")
        return found


def _decode_page(data: bytes, samples: int, first: int, stop: int, limit: int) -> Extents:
    """Decode some of a page's `samples`. Only their numbers are put together from the planes."""
    decompressor = fast_zlib.decompressobj()
    raw = decompressor.decompress(data, limit)
    [count] = struct.unpack_from("<Q", raw)
    planes = np.frombuffer(raw, np.uint8, 8 * count, 8).reshape(8, count)
    columns = planes[:, samples:].reshape(8, 4, -1)
    keys = _decode_keys(raw[8 + 8 * count :], samples, first, stop)
    if not decompressor.eof or len(keys) != stop - first:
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
    """Add up numbers by the sums of their planes. It wraps around, so negative ones count too."""
    return int((planes.sum(axis=1, dtype=np.uint32) @ _PLANE_WEIGHTS).view(np.int64))


def _decode_keys(text: bytes, samples: int, first: int, stop: int) -> Sequence[str]:
    """Return some keys of a page, or none if it has the wrong number.

    Keys are nearly always of one length. Then the wanted ones are cut out without splitting all.
    """
    step, rest = divmod(len(text) + 1, samples)
    if not rest and text[step - 1 :: step] == bytes(samples - 1):
        return text[first * step : stop * step - 1].decode("utf-8", "surrogateescape").split("\0")
    keys = text.decode("utf-8", "surrogateescape").split("\0")
    return keys[first:stop] if len(keys) == samples else []
