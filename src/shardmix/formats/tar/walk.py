"""Walks from one header of a tar to the next, in the v7, ustar, GNU and PAX formats.

`tarfile` is not used because it is slow, and takes a cut-off or corrupt archive for a finished one.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple
from zlib import adler32

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.links import SYMBOLIC_LINKS
from shardmix.formats.signatures import another_format, is_tar_header, tar_number
from shardmix.formats.tar import extensions
from shardmix.storage.base import Source, changed
from shardmix.util.text import printable

BLOCK = 512
FILE, SPARSE, LINK = range(3)  # the kinds of member


class Member(NamedTuple):
    """One file or hard link in an archive."""

    name: bytes
    kind: int
    start: int  # of its first header
    offset: int  # of its payload
    size: int  # of the payload as it is stored
    check: int  # the Adler-32 of the header before the payload
    data: bytes  # the payload, if it was asked for. That of a hard link is its target's name


# The type flags of headers.
_PLAIN_FILE, _HARD_LINK, _SYMBOLIC_LINK, _GNU_SPARSE, _PAX, _PAX_GLOBAL = b"012Sxg"
_REGULAR = frozenset(b"0\x007S")
_EXTENDED = frozenset(b"xXgLK")
_NO_PAYLOAD = frozenset(b"123456")

# The fields of a header. Every header needs these: the name, the size, the checksum, the type flag
# and the first byte of the prefix.
_unpack_common_fields = struct.Struct("100s24x12s12x8sB188xB").unpack_from
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_LINK_NAME = slice(157, 257)
_MAGIC = slice(257, 263)
_PREFIX = slice(345, 500)

# Many writers put a PAX header with nothing but times before every file.
_has_only_times = re.compile(rb"(?:\d\d [mac]time=[0-9.]{1,32}\n)+").fullmatch

# An archive is padded to a whole record.
_DEFAULT_RECORD = 20 * BLOCK
_TAPE_RECORD = 126 * BLOCK
_LARGEST_RECORD = 4 * 2**20

_READ_BYTES = 2**18
_LONGEST_READ = 2**26
# After skipping a large file, only enough for a few headers is read.
_LARGE_FILE = 2**15
_HEADERS_BYTES = 2**13

_CURE = "Copy or download the shard again"

# Maps each checksum field that was seen to its header's sum of bytes.
_known_sums: dict[bytes, int] = {}


def check_header(block: bytes, size: int, check: int) -> None:
    """Raise unless this is the header that was indexed. If `check` is 0, go by the size."""
    if adler32(block) == check:
        return
    if check or _parse_size(block[_SIZE], 0) != size or not block[_CHECKSUM].strip(b"\0"):
        raise changed("a header is not what it was")


class Walk:
    """Goes through an archive once, and raises `DataError` where it is corrupt.

    Args:
        source: The archive, after any decompression.
        limits: The largest files and headers that are accepted.
        notes: Counts what is odd but not corrupt.
        payloads: Whether the files' bytes are read, or skipped.
        max_bytes: The longest archive that is accepted.
    """

    def __init__(
        self, source: Source, limits: Limits, notes: Counter[str], payloads: bool, max_bytes: int
    ) -> None:
        self._source = source
        self._limits = limits
        self._notes = notes
        self._payloads = payloads
        self._max_bytes = max_bytes
        self._buffer = b""
        self._base = 0  # where in the shard the buffer starts
        self._at = 0  # where in the buffer the next header is
        self._archive_start = 0  # a shard may be several archives, concatenated
        # The latest file.
        self._name = b""
        self._size = 0
        # The latest PAX header that held only times, and the length of its records.
        self._times_header = b""
        self._times_length = 0

    def members(self) -> Iterator[Member | None]:
        """Yield the files and hard links, and None where another archive follows."""
        start = -1  # of the present member's first header, once that was seen
        records: extensions.Records | None = None
        while True:
            if start < 0 and records is None:
                yield from self._usual_members()
                if self._at_the_last_byte():
                    return self._accept_no_end_marker(f"in or after {quoted(self._name)}, with no")
            header = self._block()
            where = self._base + self._at - BLOCK
            name, size_field, sum_field, kind, prefixed = _unpack_common_fields(header)
            check = adler32(header)
            # The low half of Adler-32 is the sum of the bytes. So a checksum field that was seen
            # before can be verified without Python's slow sum().
            if _known_sums.get(sum_field) != check & 0xFFFF and not _learn_checksum(header, check):
                if any(header) or start >= 0:
                    raise DataError(
                        _corrupt_header(where, self._name) if where else _not_a_tar(header)
                    )
                if not self._pass_end_marker():
                    return
                yield None
                continue
            try:
                size = self._size = int(size_field.rstrip(b"\0"), 8)
            except ValueError:
                size = self._size = _parse_size(size_field, where)
            if size < 0:
                raise DataError(_corrupt_header(where, self._name))
            if start < 0:
                start = where

            if kind in _EXTENDED:
                records = self._read_extended(header, kind, records, start)
                if kind == _PAX_GLOBAL:  # it belongs to no file
                    start = -1
                continue
            self._name = name.partition(b"\0")[0]
            if prefixed and header[_MAGIC] == b"ustar\0":
                self._name = header[_PREFIX].partition(b"\0")[0] + b"/" + self._name
            if member := self._read_member(header, kind, records, start, check):
                yield member
            start = -1
            records = None

    def _usual_members(self) -> Iterator[Member]:
        """Yield the plain files that come next in the buffer, up to anything that needs care.

        Nearly all members go this way, so it is one loop on local names. It raises nothing, and
        leaves that to `members`.
        """
        buffer = self._buffer
        length = len(buffer)
        base = self._base
        at = self._at
        name = self._name
        size = self._size
        times_header = self._times_header
        times_end = BLOCK + self._times_length
        payloads = self._payloads
        largest = self._limits.member_bytes
        known_sum = _known_sums.get
        new_tuple = tuple.__new__  # skips the constructor of `Member`, which is written in Python
        while at + 3 * BLOCK <= length:
            offset = at + BLOCK
            if (
                times_header
                and buffer.startswith(times_header, at)
                and _has_only_times(buffer, offset, at + times_end)
            ):
                offset += 2 * BLOCK
            header = buffer[offset - BLOCK : offset]
            name_field, size_field, sum_field, kind, prefixed = _unpack_common_fields(header)
            check = adler32(header)
            if kind != _PLAIN_FILE or prefixed or known_sum(sum_field) != check & 0xFFFF:
                break
            try:
                claimed = int(size_field.rstrip(b"\0"), 8)
            except ValueError:
                break
            if not 0 <= claimed <= largest or (payloads and offset + claimed > length):
                break
            name = name_field.partition(b"\0")[0]
            size = claimed
            data = buffer[offset : offset + size] if payloads else b""
            yield new_tuple(Member, (name, FILE, base + at, base + offset, size, check, data))
            at = offset + ((size + BLOCK - 1) & -BLOCK)
        self._at = at
        self._name = name
        self._size = size

    def _read_member(
        self, header: bytes, kind: int, records: extensions.Records | None, start: int, check: int
    ) -> Member | None:
        """Read what follows an ordinary header. Return None for folders, devices and the like."""
        link = header[_LINK_NAME].partition(b"\0")[0] if kind == _HARD_LINK else b""
        sparse_map = None
        if records is not None:
            self._name, link, self._size, sparse_map = records.apply(self._name, link, self._size)
        if kind == _GNU_SPARSE:
            sparse_map = extensions.old_sparse(header, self._block, self._limits.pax_bytes)
        name = self._name
        size = self._size
        offset = self._base + self._at
        if kind in _NO_PAYLOAD:
            is_named_like_a_field = name.rpartition(b"/")[2].find(b".") > 0
            if kind == _SYMBOLIC_LINK and is_named_like_a_field:
                self._notes[SYMBOLIC_LINKS] += 1
            return Member(name, LINK, start, offset, 0, check, link) if kind == _HARD_LINK else None
        claimed = size if sparse_map is None else max(size, sparse_map.size)
        if claimed > self._limits.member_bytes:
            raise DataError(f"{quoted(name)} has {claimed} bytes, above limits.member_bytes")

        data = b""
        if self._payloads and kind in _REGULAR:
            end = self._at + size
            if end <= len(self._buffer):
                data = self._buffer[self._at : end]
            else:
                data = self._payload_past_the_buffer()
            if sparse_map is not None:
                data = sparse_map.expand(data)
        self._at += (size + BLOCK - 1) & -BLOCK
        if kind not in _REGULAR:
            return None
        return Member(
            name, FILE if sparse_map is None else SPARSE, start, offset, size, check, data
        )

    def _read_extended(
        self, header: bytes, kind: int, records: extensions.Records | None, start: int
    ) -> extensions.Records | None:
        """Add what a PAX or GNU header says about the next member to its `records`."""
        size = self._size
        if size > self._limits.pax_bytes:
            raise DataError(f"the header at byte {start} has {size} bytes, above limits.pax_bytes")
        if self._at + size > len(self._buffer) and not self._fill(size):
            raise self._cut_off()
        if not _has_only_times(self._buffer, self._at, self._at + size):
            data = self._buffer[self._at : self._at + size]
            records = extensions.read(kind, data, records, start)
        elif kind == _PAX and size <= BLOCK:
            self._times_header = header
            self._times_length = size
        self._at += (size + BLOCK - 1) & -BLOCK
        return records

    def _at_the_last_byte(self) -> bool:
        """Tell whether the shard ends just here.

        Skipping does not notice the end of a file, so the byte before this place is read.
        """
        if self._at < len(self._buffer) or not self._at:
            return False
        self._at -= 1
        self._fill(2)
        self._at = 1
        return len(self._buffer) == 1

    def _accept_no_end_marker(self, how: str) -> None:
        if self._limits.require_end_marker:
            raise DataError(
                f"it is cut off {how} end marker. {_CURE}. If its writer leaves the marker out, "
                "set limits: {require_end_marker: false}"
            )
        self._notes["no end marker"] += 1

    def _pass_end_marker(self) -> bool:
        """Pass the zeros that end an archive, and tell whether another archive follows.

        The first block of them has been read.
        """
        self._at -= BLOCK
        where = self._base + self._at
        zeros = self._pass_zeros()
        goes_on = bool(self._buffer)
        if not where and goes_on and zeros % BLOCK:  # raw data, such as a mask, may begin so
            raise DataError(
                f"it begins with {zeros} zeros, and is not a tar. If it holds raw data, convert it "
                "to tar, Parquet or JSON Lines. If it was a tar, its start is lost"
            )
        if zeros > self._most_padding(where + zeros - self._archive_start, goes_on):
            raise DataError(
                f"it holds only zeros for a stretch from byte {where} on, as a half-done download "
                f"does. {_CURE}. If it was written with an unusual `tar -b`, set "
                "limits.padding_bytes to that many times 512"
            )
        if goes_on and (zeros < 2 * BLOCK or zeros % BLOCK):
            raise DataError(_corrupt_header(where + zeros // BLOCK * BLOCK, self._name))
        if zeros == BLOCK:
            self._accept_no_end_marker("inside its")
        elif zeros < 2 * BLOCK:
            raise DataError(f"it is cut off inside its end marker. {_CURE}")
        if zeros % BLOCK:  # bytes went missing or came in, and may have moved the last file's
            raise DataError(f"it is cut off or corrupt: it does not end on a whole block. {_CURE}")
        if goes_on:
            self._archive_start = where + zeros
            self._notes["joined archives"] += 1
        return goes_on

    def _pass_zeros(self) -> int:
        """Pass zeros and count them, but stop soon after any padding would have ended."""
        start = self._base + self._at
        stop = start + self._limits.padding_bytes + _LARGEST_RECORD
        while self._fill(1) and not self._buffer.lstrip(b"\0") and self._base <= stop:
            self._at = len(self._buffer)
        self._at = len(self._buffer) - len(self._buffer.lstrip(b"\0"))
        return self._base + self._at - start

    def _most_padding(self, archive_length: int, goes_on: bool) -> int:
        """Return how many zeros a writer may have put at the end of an archive of this length."""
        padding = self._limits.padding_bytes
        if goes_on and archive_length % _DEFAULT_RECORD == 0:
            padding += _DEFAULT_RECORD  # an empty archive may be among the concatenated ones
        # A large blocking factor pads to a multiple of a power of two.
        record = min(archive_length & -archive_length, _LARGEST_RECORD)
        if archive_length % _TAPE_RECORD == 0:
            record = max(record, _TAPE_RECORD)
        return max(padding, record + 2 * BLOCK)

    def _block(self) -> bytes:
        if self._at + BLOCK > len(self._buffer) and not self._fill(BLOCK):
            raise self._cut_off()
        self._at += BLOCK
        return self._buffer[self._at - BLOCK : self._at]

    def _fill(self, need: int) -> bool:
        """Refill the buffer from the present place on, and tell whether it has `need` bytes."""
        self._check_length(need)
        if self._at > len(self._buffer):
            self._source.skip(self._at - len(self._buffer))
        parts = [self._buffer[self._at :]] if self._at < len(self._buffer) else []
        have = sum(map(len, parts))
        self._base += self._at
        self._at = 0
        ahead = _HEADERS_BYTES if self._size > _LARGE_FILE and not self._payloads else _READ_BYTES
        while have < need:
            more = self._source.read(min(max(need - have, ahead), _LONGEST_READ))
            if not more:
                break
            parts.append(more)
            have += len(more)
        self._buffer = b"".join(parts)
        return have >= need

    def _payload_past_the_buffer(self) -> bytes:
        """Read a payload that the buffer has only the start of.

        Only the payload's bytes are joined. The last piece that was read becomes the buffer as it
        is, so that no piece is copied whole.
        """
        size = self._size
        self._check_length(size)
        parts = [memoryview(self._buffer)[self._at :]]
        while self._at + size > len(self._buffer):
            self._base += len(self._buffer)
            self._at -= len(self._buffer)  # it is negative until the payload is passed
            self._buffer = self._source.read(min(max(self._at + size, _READ_BYTES), _LONGEST_READ))
            if not self._buffer:
                raise self._cut_off()
            parts.append(memoryview(self._buffer)[: self._at + size])
        return b"".join(parts)

    def _check_length(self, more: int) -> None:
        if self._base + self._at + more > self._max_bytes:
            raise DataError(f"it unpacks to more than {self._max_bytes} bytes (limits.shard_bytes)")

    def _cut_off(self) -> DataError:
        if self._base + self._at == 0:
            return DataError(_not_a_tar(self._buffer))
        place = f"in or after {quoted(self._name)}" if self._name else "in its first header"
        return DataError(f"it is cut off {place}, with no end marker. {_CURE}")


def _learn_checksum(header: bytes, check: int) -> bool:
    """Tell whether a block is a header. If so, its checksum field is known from now on."""
    if not is_tar_header(header):
        return False
    if len(_known_sums) < 2**16:
        _known_sums[header[_CHECKSUM]] = check & 0xFFFF
    return True


def quoted(name: bytes) -> str:
    """Return a name from an archive, as messages show it."""
    return repr(printable(name.decode(errors="replace")))


def _parse_size(field: bytes, where: int) -> int:
    try:
        return tar_number(field)
    except ValueError:
        raise DataError(_corrupt_header(where, b"")) from None


def _corrupt_header(where: int, last: bytes) -> str:
    after = f", after {quoted(last)}" if last else ""
    return f"the header at byte {where} is corrupt{after}. {_CURE}"


def _not_a_tar(head: bytes) -> str:
    if not head:
        return f"the file is empty, and even a tar without members has an end marker. {_CURE}"
    if other := another_format(head, "tar"):
        return other
    if len(head) < BLOCK:
        return f"it is cut off in its first header, or is not a tar. {_CURE}"
    return f"its first header is corrupt, or it is not a tar. {_CURE}"
