"""Writes and reads the index of one shard: its summary, and where its samples lie.

The latter is in record_pages.py or packed_pages.py. docs/formats.md describes the file.
"""

import hashlib
import io
import json
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from shardmix.config.storage import Limits
from shardmix.errors import ConfigError, DataError
from shardmix.formats import packed_pages, record_pages
from shardmix.formats.base import (
    FIELD,
    INDEX_VERSION,
    OFFSET,
    SIZE,
    Extents,
    ReadRange,
    RecordLayout,
    Summary,
    in_memory,
)
from shardmix.formats.compression import fast_zlib
from shardmix.formats.packed_pages import PAGE
from shardmix.formats.record_pages import PAGE_RECORDS
from shardmix.storage.base import changed
from shardmix.util.arrays import ceil_div, starts_of

MemberEntry = tuple[str, int, int, int]  # a member's field, offset, size and check

CORRUPT = "its index is corrupt. Run `shardmix index` again"

_MAGIC = b"SHARDMIX"
_PREFIX = struct.Struct("<8sIII")  # magic, version, the header's length and its CRC-32
# From version 2 on, the header's place follows. The pages come first, so that theirs is fixed.
_HEADER_START = struct.Struct("<Q")
_PAGES_START = _PREFIX.size + _HEADER_START.size
_MAX_HEADER_BYTES = 2**26
_USUAL_HEADER_BYTES = 2**9  # without its list of pages
_USUAL_ONE_PAGE_FILE_BYTES = 2**16
_CHECKED_BYTES = 2**17  # are read at a time to check a whole file
_NO_LIMIT = 2**62


class IndexWriter:
    """Builds an index as samples come. It holds only packed pages, a few bytes a sample."""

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
        if not self._keys:
            return
        members = np.array(self._numbers, "<i8").reshape(-1, 4)
        keys = "\0".join(self._keys).encode("utf-8", "surrogateescape")
        self.length = max(self.length, int((members[:, OFFSET] + members[:, SIZE]).max()))
        self._hash_of_keys.update(b"\0" + keys if self._pages else keys)
        self._sizes.append(fast_zlib.compress(members[:, SIZE].tobytes(), 1))
        self._pages.append(packed_pages.encode_page(keys, self._widths, members))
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
        pages = [] if summary.compression else self._pages
        return _index_with_records(summary, pages, list(self._fields))

    def packed_file(self, summary: Summary) -> bytes:
        """Return the index in its smallest form, for holding it in memory."""
        self._close_page()
        return encode_index(summary, self._pages, self._fields)


def _index_with_records(summary: Summary, packed: Sequence[bytes], fields: list[str]) -> bytes:
    """Return an index with the samples of some packed pages, as records if those suit them."""

    def unpacked() -> Iterator[tuple[int, Extents]]:
        for number, page in enumerate(packed):
            samples = min(PAGE, summary.samples - number * PAGE)
            yield number * PAGE, packed_pages.decode_page(page, samples, 0, samples, _NO_LIMIT)

    finder = record_pages.LayoutFinder()
    for _, extents in unpacked():
        finder.add(extents)
    layout = finder.layout(fields)
    if layout is None:
        return encode_index(summary, packed, fields)

    seed = record_pages.checksum_seed(layout, summary.mark)
    pages = (
        record_pages.encode_pages(extents, layout, seed, first // PAGE_RECORDS)
        for first, extents in unpacked()
    )
    return _encode(replace(summary, layout=layout), pages, {"fields": [], "pages": []})


def encode_index(summary: Summary, pages: Sequence[bytes], fields: Iterable[str] = ()) -> bytes:
    """Return an index file with these pages, whose lengths its header lists."""
    return _encode(summary, pages, {"fields": list(fields), "pages": list(map(len, pages))})


def _encode(summary: Summary, pages: Iterable[bytes], contents: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    file.write(bytes(_PAGES_START))
    checksum = 0
    for page in pages:
        checksum = zlib.crc32(page, checksum)
        file.write(page)

    facts = asdict(summary)
    del facts["index_url"]
    header = json.dumps(facts | contents | {"crc": checksum}).encode()
    header_start = file.tell()
    file.write(header)
    file.seek(0)
    file.write(_PREFIX.pack(_MAGIC, INDEX_VERSION, len(header), zlib.crc32(header)))
    file.write(_HEADER_START.pack(header_start))
    return file.getvalue()


class _Header(NamedTuple):
    summary: Summary
    fields: list[str]
    page_starts: list[int]  # of packed pages, and then their end. All records count as one page
    crc: int  # of all pages
    file_size: int


class Offsets:
    """An open index file of any version.

    Args:
        read: Reads a range of the file.
        samples: How many are expected, to guess the header's length. A small file is read together
            with its header.
        limits: The largest page and member that are accepted.
        listed: The shard's summary with its layout, if a shared index has listed that. Otherwise
            the header is read now.
    """

    def __init__(
        self,
        read: ReadRange,
        samples: int = 0,
        limits: Limits | None = None,
        listed: Summary | None = None,
    ) -> None:
        self._read = read
        self._limits = limits or Limits()
        if 0 < samples <= PAGE:
            self._first_read = _USUAL_ONE_PAGE_FILE_BYTES
        else:
            self._first_read = _USUAL_HEADER_BYTES + 8 * ceil_div(samples, PAGE)
        self._known_header: _Header | None = None
        self.summary = listed or self._header.summary
        layout = self.summary.layout
        self.fields = list(layout.fields) if layout else self._header.fields

    @property
    def _header(self) -> _Header:
        if self._known_header is None:
            try:
                self._known_header = self._read_header()
            except ConfigError:
                raise
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError, struct.error):
                raise DataError(CORRUPT) from None
        return self._known_header

    @property
    def file_size(self) -> int:
        return self._header.file_size

    def _read_header(self) -> _Header:
        prefix = self._bytes(0, _PAGES_START)
        magic, version, length, checksum = _PREFIX.unpack_from(prefix)
        if magic != _MAGIC or not version or length > _MAX_HEADER_BYTES:
            raise ValueError("not an index file")
        start = _PREFIX.size if version == 1 else _HEADER_START.unpack(prefix[_PREFIX.size :])[0]
        if start >= _NO_LIMIT or zlib.crc32(text := self._bytes(start, start + length)) != checksum:
            raise ValueError("the header is corrupt")
        if version > INDEX_VERSION:
            raise ConfigError(
                f"its index has format version {version}, which needs a newer shardmix"
            )

        facts = json.loads(text)
        fields, page_lengths, crc = facts.pop("fields"), facts.pop("pages"), facts.pop("crc")
        if facts.get("layout"):
            facts["layout"] = RecordLayout.from_json(facts["layout"])
            page_lengths = [start - _PAGES_START]
        pages_start = start + length if version == 1 else _PAGES_START
        page_starts = (starts_of(page_lengths) + pages_start).tolist()
        file_size = max(page_starts[-1], start + length)
        return _Header(Summary(**facts), fields, page_starts, crc, file_size)

    def _bytes(self, start: int, end: int) -> bytes:
        """Read a range. One within the first read is asked for as that read, which a cache has."""
        if end <= self._first_read:
            return self._read(0, self._first_read)[start:end]
        return self._read(start, end)

    def pages(self) -> bytes | None:
        """Read all pages as they are stored. Return None if any is missing or corrupt."""
        start, end = self._header.page_starts[0], self._header.page_starts[-1]
        pages = self._bytes(start, end)
        if len(pages) != end - start or zlib.crc32(pages) != self._header.crc:
            return None
        return pages

    def page_bytes(self, start: int, end: int) -> bytes:
        """Read a part of the pages, counted from their start. The caller must check it."""
        first, last = self._header.page_starts[0], self._header.page_starts[-1]
        return self._bytes(min(first + start, last), min(first + end, last))

    def is_whole(self) -> bool:
        """Read all pages, a few at a time, and tell whether they are intact."""
        start, end = self._header.page_starts[0], self._header.page_starts[-1]
        checksum = 0
        for piece_start in range(start, end, _CHECKED_BYTES):
            piece_end = min(piece_start + _CHECKED_BYTES, end)
            piece = self._read(piece_start, piece_end)
            if len(piece) != piece_end - piece_start:
                return False
            checksum = fast_zlib.crc32(piece, checksum)
        return checksum == self._header.crc and not self._read(self.file_size, self.file_size + 1)

    def upgraded(self) -> bytes:
        """Return a whole index of version 1 as a file of the present version."""
        starts = self._header.page_starts
        pages = list(map(self._read, starts, starts[1:]))
        try:
            return _index_with_records(self.summary, pages, self.fields)
        except ValueError:
            raise DataError(CORRUPT) from None

    def keys(self) -> list[str]:
        """Return the keys of all samples, with a single read."""
        samples = self.summary.samples
        if layout := self.summary.layout:
            end = _PAGES_START + ceil_div(samples, PAGE_RECORDS) * record_pages.page_bytes(layout)
            whole = self._in_memory(end)
        else:
            whole = self._in_memory(self.file_size)
        keys: list[str] = []
        for first in range(0, samples, PAGE):
            keys += whole.locate(first, min(first + PAGE, samples)).keys.tolist()
        return keys

    def _in_memory(self, end: int) -> "Offsets":
        """Return this index with its bytes up to `end` read at once."""
        read_loaded = in_memory(self._read(0, end))

        def read(start: int, stop: int) -> bytes:
            return read_loaded(start, stop) if start < end else self._read(start, stop)

        return Offsets(read, 0, self._limits, self.summary)

    def records(self, pages: range) -> tuple[bytes, DataError | None]:
        """Read some pages of records with one request. The index must have a layout.

        Returns:
            The records, and why some of them are empty, if a page is not what it should be.
        """
        layout = self.summary.layout
        assert layout is not None
        size = record_pages.page_bytes(layout)
        data = self._read(_PAGES_START + pages.start * size, _PAGES_START + pages.stop * size)
        seed = record_pages.checksum_seed(layout, self.summary.mark)
        records, is_intact = record_pages.intact_records(data, layout, seed, pages)
        return records, None if is_intact else self._fault_of_pages()

    def _fault_of_pages(self) -> DataError:
        """Tell an index that was written again, for a changed shard, from a corrupt one."""
        try:
            now = Offsets(self._read, 0, self._limits).summary
        except DataError as error:
            return error.with_traceback(None)
        if (now.mark, now.layout) != (self.summary.mark, self.summary.layout):
            return changed("other keys or sizes")
        return DataError(CORRUPT)

    def locate(self, first: int, stop: int) -> Extents:
        """Return where the samples from `first` up to `stop` lie. They must be in one `PAGE`."""
        if layout := self.summary.layout:
            return self._locate_in_records(layout, first, stop)
        page, within = divmod(first, PAGE)
        starts = self._header.page_starts
        if page + 1 >= len(starts):
            raise DataError(CORRUPT)
        data = self._bytes(starts[page], starts[page + 1])
        samples = min(PAGE, self.summary.samples - page * PAGE)
        limit = self._limits.decompressed_bytes
        return checked_extents(
            lambda: packed_pages.decode_page(data, samples, within, within + stop - first, limit),
            len(self.fields),
            self._limits,
        )

    def _locate_in_records(self, layout: RecordLayout, first: int, stop: int) -> Extents:
        page, within = divmod(first, PAGE_RECORDS)
        data, fault = self.records(range(page, ceil_div(stop, PAGE_RECORDS)))
        if fault:
            raise fault
        records = record_pages.as_records(data, layout)[within : within + stop - first]
        return checked_extents(
            lambda: record_pages.decode_records(records, layout), len(self.fields), self._limits
        )


def checked_extents(decode: Callable[[], Extents], fields: int, limits: Limits) -> Extents:
    """Call `decode`, and raise `DataError` unless its members are plausible and within `limits`."""
    try:
        found = decode()
    except ValueError:
        raise DataError(CORRUPT) from None
    members = found.members.view(np.uint64)  # so that a negative number is a huge one
    if members.max() >= _NO_LIMIT or members[:, FIELD].max() >= fields:
        raise DataError(CORRUPT)
    if (largest := int(members[:, SIZE].max())) > limits.member_bytes:
        raise DataError(f"a member has {largest} bytes, above limits.member_bytes")
    return found
