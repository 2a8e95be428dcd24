"""Fetches the ranges of a file that pyarrow is to decode."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from shardmix.errors import DataError
from shardmix.formats.base import REQUESTS_OF_A_READ
from shardmix.formats.compression import HEAD_BYTES, compression_of
from shardmix.formats.cursor import BRIDGED_SHARE
from shardmix.formats.signatures import another_format
from shardmix.storage.base import check_size
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util import urls
from shardmix.util.allocator import mapped_room
from shardmix.util.threads import in_order

COPY_AGAIN = "Copy or download the file again"

Span: TypeAlias = tuple[int, int]  # a start and an end


class RangedFile:
    """A local or remote file, read by ranges. It must have `size` bytes if that is not -1.

    Attributes:
        has_same_metadata: Is asked when a local file was touched, to tell whether it has changed.
    """

    def __init__(self, storage: Storage, url: str, size: int) -> None:
        self._storage = storage
        self._url = url
        self.has_same_metadata: Callable[[RangedFile], bool] = lambda file: True
        self.is_local = urls.is_local(url)
        self.stat = storage.stat(url) if size < 0 or self.is_local else None
        self.size = self.stat.size if self.stat else size
        check_size(size, self.size)
        if self.size < 0:
            raise DataError(
                "its server does not say how long it is, so it cannot be read by ranges"
            )

    def read(self, start: int, end: int) -> bytes:
        """Read some metadata. There are fewer bytes where the file ends."""
        return self._storage.read_range(self._url, start, end, self.size)

    def fetch(self, spans: Sequence[Span]) -> dict[int, memoryview]:
        """Return the bytes of some spans, by their starts."""
        if any(not 0 <= start <= end <= self.size for start, end in spans):
            raise DataError(f"its footer is corrupt: it names bytes outside the file. {COPY_AGAIN}")
        if self.is_local:
            return {start: memoryview(self._read_local(start, end)) for start, end in spans}
        buffers = {start: mapped_room(end - start) for start, end in spans}
        self.fill(buffers.items())
        return buffers

    def fill(self, buffers: Iterable[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset on. Remote ones come in parts, in parallel."""
        parts = [
            (start + at, buffer[at : at + PIECE_BYTES])
            for start, buffer in buffers
            for at in range(0, len(buffer), PIECE_BYTES)
        ]
        if self.is_local or len(parts) <= 1:
            for part in parts:
                self._fill_part(part)
        else:
            width = min(REQUESTS_OF_A_READ, self._storage.config.network.concurrency)
            list(in_order(self._fill_part, parts, width))

    def _fill_part(self, part: tuple[int, memoryview]) -> None:
        start, buffer = part
        if self.is_local:
            data = self._read_local(start, start + len(buffer))
            filled = len(data)
            buffer[:filled] = data
        else:
            filled = len(self._storage.read_into(self._url, start, buffer, self.size))
        if filled < len(buffer):
            raise DataError(f"it is cut off. {COPY_AGAIN}")

    def _read_local(self, start: int, end: int) -> bytes:
        data = self._storage.read_range(self._url, start, end)
        stat = self._storage.stat(self._url)
        if stat != self.stat:
            if stat.size != self.size or not self.has_same_metadata(self):
                raise DataError("it was replaced while it was being read")
            self.stat = stat
        return data

    def describe_other_format(self, expected: str) -> str | None:
        """Say what the file is, if its first bytes show that it is not of the `expected` format."""
        head = self.read(0, HEAD_BYTES)
        if compression := compression_of(head):
            return (
                f"it is {compression} data. {expected.capitalize()} compresses its own columns, "
                "and must be unpacked to be read"
            )
        return another_format(head, expected)


def merge_spans(spans: Iterable[Span], gap: int) -> list[Span]:
    """Coalesce spans into requests.

    Two are merged if they are at most `gap` apart, or if their gap is small beside the second.
    """
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start - merged[-1][1] <= max(gap, (end - start) * BRIDGED_SHARE):
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
