"""The tar header walk: v7, ustar, GNU and PAX.

`tarfile` is not used because it is slow, and takes a cut-off or damaged archive for a finished one.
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
from shardmix.formats.signatures import another_format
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
_REGULAR, _EXTENDED, _NO_PAYLOAD = frozenset(b"0\x007S"), frozenset(b"xXgLK"), frozenset(b"123456")

# The fields of a header. All headers need its name, size, checksum, type flag, and the first byte of its prefix.
_COMMON_FIELDS = struct.Struct("100s24x12s12x8sB188xB").unpack_from
_SIZE, _CHECKSUM, _LINK_NAME = slice(124, 136), slice(148, 156), slice(157, 257)
_MAGIC, _PREFIX = slice(257, 263), slice(345, 500)

_ONLY_TIMES = re.compile(
    rb"(?:\d\d [mac]time=[0-9.]{1,32}\n)+"
).fullmatch  # writers add such a PAX header to all files
_RECORD, _TAPE_RECORD, _LARGEST_RECORD = 20 * BLOCK, 126 * BLOCK, 4 * 2**20
_READ_BYTES, _LONGEST_READ = 2**18, 2**26
_LARGE_FILE, _HEADERS_BYTES = (
    2**15,
    2**13,
)  # between large files whose payloads are not wanted, little is read
_CURE = "Copy or download the shard again"
_RAW = "If it holds raw data, convert it to tar, Parquet or JSON Lines. If it was a tar, its start is lost"
_sums: dict[bytes, int] = {}  # checksum fields that were seen, each with its header's sum of bytes


def is_header(block: bytes) -> bool:
    """Whether a block's checksum holds. Some old writers summed signed bytes."""
    try:
        stored = extensions.number(block[_CHECKSUM])
    except ValueError:
        return False
    unsigned = sum(block) - sum(block[_CHECKSUM]) + 256
    return len(block) == BLOCK and stored in (
        unsigned,
        unsigned - 256 * sum(byte > 127 for byte in block),
    )


def check_header(block: bytes, size: int, check: int) -> None:
    """Raise unless this is the header that an index saw. Where the index kept no `check`, go by the size."""
    if adler32(block) != check and (
        check or _size(block[_SIZE], 0) != size or not block[_CHECKSUM].strip(b"\0")
    ):
        raise changed("a header is not what it was")


class Walk:
    """Goes through an archive of at most `most` bytes, and takes the files' bytes along if `payloads` are wanted.

    What is odd but whole is counted in `notes`, and anything else raises DataError.
    """

    def __init__(
        self, source: Source, limits: Limits, notes: Counter[str], payloads: bool, most: int
    ) -> None:
        self._source, self._limits, self._notes, self._payloads, self._most = (
            source,
            limits,
            notes,
            payloads,
            most,
        )
        self._buffer = b""
        self._base = 0  # where in the shard the buffer starts
        self._at = 0  # where in the buffer the next header is
        self._archive_start = 0  # a shard may be several archives, joined
        self._name, self._size = b"", 0  # of the latest file
        self._times_header, self._times_length = b"", 0  # the last PAX header that held only times

    def members(self) -> Iterator[Member | None]:
        """The files and hard links, and None where another archive follows."""
        start = -1  # of the present member's first header, once that was seen
        records: extensions.Records | None = None
        while True:
            if start < 0 and records is None:
                yield from self._usual_members()
                if self._at_the_last_byte():
                    return self._accept_no_end_marker(f"in or after {quoted(self._name)}, with no")
            header = self._block()
            where = self._base + self._at - BLOCK
            name, size_field, sum_field, kind, prefixed = _COMMON_FIELDS(header)
            check = adler32(header)
            # Adler-32's low half is the sum of the bytes, so a checksum field seen before needs no slow sum().
            if _sums.get(sum_field) != check & 0xFFFF and not _learn_checksum(header, check):
                if any(header) or start >= 0:
                    raise DataError(_damaged(where, self._name) if where else _not_a_tar(header))
                if not self._pass_end_marker():
                    return
                yield None
                continue
            try:
                size = self._size = int(size_field.rstrip(b"\0"), 8)
            except ValueError:
                size = self._size = _size(size_field, where)
            if size < 0:
                raise DataError(_damaged(where, self._name))
            if start < 0:
                start = where

            if kind in _EXTENDED:
                records = self._read_extended(header, kind, records, start)
                start = -1 if kind == _PAX_GLOBAL else start  # a global header belongs to no file
                continue
            self._name = name.partition(b"\0")[0]
            if prefixed and header[_MAGIC] == b"ustar\0":
                self._name = header[_PREFIX].partition(b"\0")[0] + b"/" + self._name
            if member := self._read_member(header, kind, records, start, check):
                yield member
            start, records = -1, None

    def _usual_members(self) -> Iterator[Member]:
        """The plain files that come next in the buffer, up to the first thing that takes any care.

        Nearly all members go this way, so it is one loop on local names. It raises nothing: `members` takes over.
        """
        buffer, base, at, name, size = self._buffer, self._base, self._at, self._name, self._size
        times_header, times_end = self._times_header, BLOCK + self._times_length
        payloads, largest, known_sum, new = (
            self._payloads,
            self._limits.member_bytes,
            _sums.get,
            tuple.__new__,
        )
        length = len(buffer)
        while at + 3 * BLOCK <= length:
            offset = at + BLOCK
            if (
                times_header
                and buffer.startswith(times_header, at)
                and _ONLY_TIMES(buffer, offset, at + times_end)
            ):
                offset += 2 * BLOCK
            header = buffer[offset - BLOCK : offset]
            name_field, size_field, sum_field, kind, prefixed = _COMMON_FIELDS(header)
            check = adler32(header)
            if kind != _PLAIN_FILE or prefixed or known_sum(sum_field) != check & 0xFFFF:
                break
            try:
                claimed = int(size_field.rstrip(b"\0"), 8)
            except ValueError:
                break
            if not 0 <= claimed <= largest or (payloads and offset + claimed > length):
                break
            name, size = name_field.partition(b"\0")[0], claimed
            data = buffer[offset : offset + size] if payloads else b""
            yield new(Member, (name, FILE, base + at, base + offset, size, check, data))
            at = offset + ((size + BLOCK - 1) & -BLOCK)
        self._at, self._name, self._size = at, name, size

    def _read_member(
        self, header: bytes, kind: int, records: extensions.Records | None, start: int, check: int
    ) -> Member | None:
        """What follows a header that is no extended one. None for folders, devices and the like."""
        link = header[_LINK_NAME].partition(b"\0")[0] if kind == _HARD_LINK else b""
        holes = None
        if records is not None:
            self._name, link, self._size, holes = records.apply(self._name, link, self._size)
        if kind == _GNU_SPARSE:
            holes = extensions.old_sparse(header, self._block, self._limits.pax_bytes)
        name, size, offset = self._name, self._size, self._base + self._at
        if kind in _NO_PAYLOAD:
            if (
                kind == _SYMBOLIC_LINK and name.rpartition(b"/")[2].find(b".") > 0
            ):  # it is named as a field is
                self._notes[SYMBOLIC_LINKS] += 1
            return Member(name, LINK, start, offset, 0, check, link) if kind == _HARD_LINK else None
        claimed = size if holes is None else max(size, holes.size)
        if claimed > self._limits.member_bytes:
            raise DataError(f"{quoted(name)} has {claimed} bytes, above limits.member_bytes")

        data = b""
        if self._payloads and kind in _REGULAR:
            end = self._at + size
            data = (
                self._buffer[self._at : end]
                if end <= len(self._buffer)
                else self._payload_past_the_buffer()
            )
            if holes is not None:
                data = holes.expand(data)
        self._at += (size + BLOCK - 1) & -BLOCK
        if kind not in _REGULAR:
            return None
        return Member(name, FILE if holes is None else SPARSE, start, offset, size, check, data)

    def _read_extended(
        self, header: bytes, kind: int, records: extensions.Records | None, start: int
    ) -> extensions.Records | None:
        """Add what a PAX or GNU header says about the next member to its `records`."""
        size = self._size
        if size > self._limits.pax_bytes:
            raise DataError(f"the header at byte {start} has {size} bytes, above limits.pax_bytes")
        if self._at + size > len(self._buffer) and not self._fill(size):
            raise self._cut_off()
        if not _ONLY_TIMES(self._buffer, self._at, self._at + size):
            records = extensions.read(
                kind, self._buffer[self._at : self._at + size], records, start
            )
        elif kind == _PAX and size <= BLOCK:
            self._times_header, self._times_length = header, size
        self._at += (size + BLOCK - 1) & -BLOCK
        return records

    def _at_the_last_byte(self) -> bool:
        """Whether the shard ends just here. The byte before is read to tell, since skipping shows no end."""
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
        """Pass the zeros that end an archive, of which one block was read. Returns whether another archive follows."""
        self._at -= BLOCK
        where, padding = self._base + self._at, self._limits.padding_bytes
        while (
            self._fill(1)
            and not self._buffer.lstrip(b"\0")
            and self._base - where <= padding + _LARGEST_RECORD
        ):
            self._at = len(self._buffer)
        self._at = len(self._buffer) - len(self._buffer.lstrip(b"\0"))
        zeros, goes_on = self._base + self._at - where, bool(self._buffer)
        length = where + zeros - self._archive_start
        spare = (
            _RECORD if goes_on and not length % _RECORD else 0
        )  # an empty archive among joined ones
        blocking = min(
            length & -length, _LARGEST_RECORD
        )  # a large blocking factor pads to a power of two's multiple
        blocking = max(blocking, 0 if length % _TAPE_RECORD else _TAPE_RECORD)
        if (
            not where and goes_on and zeros % BLOCK
        ):  # raw data, such as a mask, may begin with zeros
            raise DataError(f"it begins with {zeros} zeros, and is not a tar. {_RAW}")
        if zeros > max(padding + spare, blocking + 2 * BLOCK):
            raise DataError(
                f"it holds only zeros for a stretch from byte {where} on, as a half-done download does. {_CURE}. "
                f"If it was written with an unusual `tar -b`, set limits.padding_bytes to that many times 512"
            )
        if goes_on and (zeros < 2 * BLOCK or zeros % BLOCK):
            raise DataError(_damaged(where + zeros // BLOCK * BLOCK, self._name))
        if zeros == BLOCK:
            self._accept_no_end_marker("inside its")
        elif zeros < 2 * BLOCK:
            raise DataError(f"it is cut off inside its end marker. {_CURE}")
        if zeros % BLOCK:  # bytes went missing or came in, and may have moved the last file's
            raise DataError(f"it is cut off or damaged: it does not end on a whole block. {_CURE}")
        if goes_on:
            self._archive_start = where + zeros
            self._notes["joined archives"] += 1
        return goes_on

    def _block(self) -> bytes:
        if self._at + BLOCK > len(self._buffer) and not self._fill(BLOCK):
            raise self._cut_off()
        self._at += BLOCK
        return self._buffer[self._at - BLOCK : self._at]

    def _fill(self, need: int) -> bool:
        """Make the buffer start at the present place, and hold `need` bytes if the shard has them."""
        self._check_length(need)
        if self._at > len(self._buffer):
            self._source.skip(self._at - len(self._buffer))
        parts = [self._buffer[self._at :]] if self._at < len(self._buffer) else []
        self._base, self._at, have = self._base + self._at, 0, sum(map(len, parts))
        ahead = _HEADERS_BYTES if self._size > _LARGE_FILE and not self._payloads else _READ_BYTES
        while have < need and (
            more := self._source.read(min(max(need - have, ahead), _LONGEST_READ))
        ):
            parts.append(more)
            have += len(more)
        self._buffer = b"".join(parts)
        return have >= need

    def _payload_past_the_buffer(self) -> bytes:
        """Join only the payload's own bytes, and go on in the last piece read, so that no piece is copied whole."""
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
        if self._base + self._at + more > self._most:
            raise DataError(f"it unpacks to more than {self._most} bytes (limits.shard_bytes)")

    def _cut_off(self) -> DataError:
        if self._base + self._at == 0:
            return DataError(_not_a_tar(self._buffer))
        place = f"in or after {quoted(self._name)}" if self._name else "in its first header"
        return DataError(f"it is cut off {place}, with no end marker. {_CURE}")


def _learn_checksum(header: bytes, check: int) -> bool:
    """Whether a block is a header. If so, its checksum field is known from now on."""
    if not is_header(header):
        return False
    if len(_sums) < 2**16:
        _sums[header[_CHECKSUM]] = check & 0xFFFF
    return True


def quoted(name: bytes) -> str:
    """A name from an archive, as messages show it."""
    return repr(printable(name.decode(errors="replace")))


def _size(field: bytes, where: int) -> int:
    try:
        return extensions.number(field)
    except ValueError:
        raise DataError(_damaged(where, b"")) from None


def _damaged(where: int, last: bytes) -> str:
    after = f", after {quoted(last)}" if last else ""
    return f"the header at byte {where} is damaged{after}. {_CURE}"


def _not_a_tar(head: bytes) -> str:
    if not head:
        return f"the file is empty, and even a tar without members has an end marker. {_CURE}"
    if other := another_format(head, "tar"):
        return other
    if len(head) < BLOCK:
        return f"it is cut off in its first header, or is not a tar. {_CURE}"
    return f"its first header is damaged, or it is not a tar. {_CURE}"
