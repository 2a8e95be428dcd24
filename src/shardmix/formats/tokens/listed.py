"""The documents in the ``.csv.gz`` beside a file of OLMo or Dolma.

Each line starts with a document's first token and its end. Such a list can only be read from its
start, so that is done once. Its bounds are then kept as the pages of the shard's index, in the
user's cache or the shared index, from where any range of them can be read.
"""

import array
import contextlib
import csv
import functools
import io
import threading
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import ReadRange, Summary, in_memory
from shardmix.formats.columnar.ranges import COPY_AGAIN
from shardmix.formats.compression import AsFile, Decompressed
from shardmix.formats.offsets import Offsets, encode_index
from shardmix.formats.tokens.arrays import ArrayFile, StoredArray
from shardmix.formats.tokens.documents import Documents, refuse_other_total
from shardmix.storage import local
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, ceil_div

_GZIP_TRAILER_BYTES = 8  # the CRC-32 and the length of the text
_PAGE_BOUNDS = 2**7
_PAGE = np.dtype([("bounds", "<i8", _PAGE_BOUNDS), ("crc", "<u4")])


class IndexPlaces(NamedTuple):
    """Where a shard's index may be."""

    cache_path: Callable[[], str]
    shared_url: str  # or "" if no shared index has it


class ListedDocuments(Documents):
    """Reads nothing but the list's last bytes, until documents are asked for.

    Attributes:
        checksum: Changes with the list's text. Pages are checked by it, so stale ones are not used.
    """

    def __init__(
        self, storage: Storage, file: ArrayFile, ids: StoredArray, places: IndexPlaces
    ) -> None:
        super().__init__(ids.length)
        self._storage = storage
        self._file = file
        self._ids = ids
        self._places = places
        self.checksum = bytes(file.read(max(0, file.size - _GZIP_TRAILER_BYTES), file.size))
        self._seed = zlib.crc32(b"%d %b" % (ids.length, self.checksum))
        self._index: Offsets | None = None
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        return self._opened().summary.samples

    def bounds(self, first: int, stop: int) -> Ints:
        index = self._opened()
        bounds = self._bounds_in(index, first, stop)
        if bounds is None:  # the index is corrupt, or the cache was emptied
            with self._lock:
                if self._index is index:
                    self._index = self._new_index()
            bounds = self._bounds_in(self._opened(), first, stop)
        if bounds is None:
            raise DataError(f"the cache does not keep what {self._file.description} says")
        return bounds

    def index_pages(self) -> list[bytes]:
        return [self._pages_of(self.bounds(0, self.count))]

    def _opened(self) -> Offsets:
        with self._lock:
            self._index = self._index or self._kept_index() or self._new_index()
            return self._index

    def _kept_index(self) -> Offsets | None:
        """Return the index in the cache or else the shared one, if it is that of this list."""
        readers: list[ReadRange] = [functools.partial(local.read_range, self._places.cache_path())]
        if url := self._places.shared_url:
            readers.append(functools.partial(self._storage.read_range, url, cached=False))
        for read in readers:
            with contextlib.suppress(ShardmixError):
                index = Offsets(read, 0, self._storage.limits)
                count = index.summary.samples
                if self._bounds_in(index, count, count) is not None:
                    return index
        return None

    def _new_index(self) -> Offsets:
        """Read the list, and keep its bounds in the cache, or else in memory."""
        bounds = self._parse()
        data = encode_index(Summary(len(bounds) - 1), [self._pages_of(bounds)])
        path = self._places.cache_path()
        with contextlib.suppress(OSError):
            local.write_atomically(path, data)
            return Offsets(functools.partial(local.read_range, path), 0, self._storage.limits)
        return Offsets(in_memory(data), 0, self._storage.limits)

    def _parse(self) -> Ints:
        with self._file.naming_errors():
            source = self._storage.open(self._file.url, self._file.size)
            with contextlib.closing(source):
                unpacked = io.BufferedReader(AsFile(Decompressed(source, "gzip")))
                bounds = _bounds_in_csv(io.TextIOWrapper(unpacked, "latin-1", newline=""))
        refuse_other_total(self._file.description, int(bounds[-1]), self._ids)
        return bounds

    def _pages_of(self, bounds: Ints) -> bytes:
        pages = np.empty(ceil_div(len(bounds), _PAGE_BOUNDS), _PAGE)
        padded = np.pad(bounds, (0, -len(bounds) % _PAGE_BOUNDS), "edge")
        pages["bounds"] = padded.reshape(-1, _PAGE_BOUNDS)
        pages["crc"] = self._checksums(pages["bounds"], 0)
        return pages.tobytes()

    def _checksums(self, pages: Ints, first_page: int) -> list[int]:
        numbered = enumerate(pages, first_page)
        return [zlib.crc32(page.tobytes(), self._seed ^ number) for number, page in numbered]

    def _bounds_in(self, index: Offsets, first: int, stop: int) -> Ints | None:
        """Return some bounds from an index, or None if its pages are not those of this list."""
        first_page, skipped = divmod(first, _PAGE_BOUNDS)
        size = (stop // _PAGE_BOUNDS + 1 - first_page) * _PAGE.itemsize
        start = first_page * _PAGE.itemsize
        try:
            data = index.page_bytes(start, start + size)
        except DataError:
            return None
        if len(data) != size:
            return None
        pages = np.frombuffer(data, _PAGE)
        if pages["crc"].tolist() != self._checksums(pages["bounds"], first_page):
            return None
        return pages["bounds"].flatten()[skipped : skipped + stop - first + 1]


def _bounds_in_csv(text: io.TextIOBase) -> Ints:
    """Return the first token of each line's document, and the end of the last."""
    bounds = array.array("q", [0])
    lines = csv.reader(text)
    try:
        for row in filter(None, lines):
            start, end = int(row[0]), int(row[1])
            if start != bounds[-1] or end < start:
                raise DataError(
                    f"line {lines.line_num:,} has the tokens from {start:,} to {end:,}, but the "
                    f"document before it ends at {bounds[-1]:,}. {COPY_AGAIN}"
                )
            bounds.append(end)
    except ShardmixError:
        raise
    except (ValueError, IndexError, OverflowError, csv.Error):
        raise DataError(
            f"line {lines.line_num:,} does not start with a document's first token and its end"
        ) from None
    return np.frombuffer(bounds, np.int64)
