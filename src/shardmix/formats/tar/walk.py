"""The tar header walk: v7, ustar, GNU and PAX.

`tarfile` is not used because it is slow, and takes a cut-off or damaged archive for a finished one.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias
from zlib import adler32

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.tar import extensions
from shardmix.storage.base import Source, changed
from shardmix.util.text import printable

BLOCK = 512
FILE, SPARSE, LINK = range(3)

# A plain tuple, because there is one per file: the name, its kind, the offsets of its first header and of its
# payload, the payload's stored size, the Adler-32 of the header before the payload, and the payload if it was
# asked for. A hard link's payload is the name of its target.
Member: TypeAlias = tuple[bytes, int, int, int, int, int, bytes]

_FIELDS = struct.Struct("100s24x12s12x8sB188xB").unpack_from  # name, size, checksum, type, first byte of the prefix
_ONLY_TIMES = re.compile(
    rb"(?:\d\d [mac]time=[0-9.]{1,32}\n)+"
).fullmatch  # the PAX header that writers add to everything
_REGULAR, _EXTENDED = frozenset(b"0\x007S"), frozenset(b"xXgLK")
_NO_PAYLOAD = frozenset(b"123456")
_RECORD, _LARGEST_RECORD = 20 * BLOCK, 4 * 2**20
_READ_BYTES, _LONGEST_READ = 2**18, 2**26
_CURE = "Copy or download the shard again"
_sums: dict[bytes, int] = {}


def is_header(block: bytes) -> bool:
    """Whether a block's checksum holds. Some old writers summed signed bytes."""
    try:
        stored = extensions.number(block[148:156])
    except ValueError:
        return False
    unsigned = sum(block) - sum(block[148:156]) + 256
    return len(block) == BLOCK and stored in (unsigned, unsigned - 256 * sum(byte > 127 for byte in block))


def check_header(block: bytes, size: int, check: int) -> None:
    """Raise unless this is the header that an index saw. Where the index kept no `check`, go by the size."""
    if adler32(block) != check and (check or _size(block[124:136], 0) != size or not block[148:156].strip(b"\0")):
        raise changed("a header is not what it was")


def walk(source: Source, limits: Limits, notes: Counter[str], payloads: bool, most: int) -> Iterator[Member | None]:
    """Yield the files and hard links of an archive of at most `most` bytes, and None where another archive follows.

    What is odd but whole is counted in `notes`, and anything else raises DataError.
    """
    buffer, base, at = b"", 0, 0  # the buffer starts at byte `base`, and the next header is at buffer[at]
    start, name, size = -1, b"", 0
    records: extensions.Records | None = None
    archive, most_zeros = 0, limits.padding_bytes + _LARGEST_RECORD  # where the present archive starts
    known_sum, largest = _sums.get, limits.member_bytes

    def fill(need: int) -> bool:
        """Have `need` bytes from `at` on in the buffer."""
        nonlocal buffer, base, at
        if base + at + need > most:
            raise DataError(f"it unpacks to more than {most} bytes (limits.shard_bytes)")
        if at > len(buffer):
            source.skip(at - len(buffer))
        parts = [buffer[at:]] if at < len(buffer) else []
        base, at, have = base + at, 0, sum(map(len, parts))
        ahead = 2**13 if size > 2**15 and not payloads else _READ_BYTES  # between large files, read only the headers
        while have < need and (more := source.read(min(max(need - have, ahead), _LONGEST_READ))):
            parts.append(more)
            have += len(more)
        buffer = b"".join(parts)
        return have >= need

    def payload_past_the_buffer() -> bytes:
        """Join only the payload's own bytes, and go on in the last piece read, so that no piece is copied whole."""
        nonlocal buffer, base, at
        if base + at + size > most:
            raise DataError(f"it unpacks to more than {most} bytes (limits.shard_bytes)")
        parts = [memoryview(buffer)[at:]]
        while at + size > len(buffer):
            base, at = base + len(buffer), at - len(buffer)  # `at` is negative until the payload is passed
            buffer = source.read(min(max(at + size, _READ_BYTES), _LONGEST_READ))
            if not buffer:
                raise cut_off()
            parts.append(memoryview(buffer)[: at + size])
        return b"".join(parts)

    def cut_off() -> DataError:
        if base + at == 0:
            return DataError(_not_a_tar(buffer))
        place = f"in or after {printable(name.decode(errors='replace'))!r}" if name else "in its first header"
        return DataError(f"it is cut off {place}, with no end marker. {_CURE}")

    def block() -> bytes:
        nonlocal at
        if at + BLOCK > len(buffer) and not fill(BLOCK):
            raise cut_off()
        at += BLOCK
        return buffer[at - BLOCK : at]

    usual, usual_end = b"", 0  # the last PAX header that held only times. Most are the very same bytes
    while True:
        if usual and at + 1024 <= len(buffer) and buffer.startswith(usual, at) and start < 0:  # noqa: SIM102
            if _ONLY_TIMES(buffer, at + BLOCK, at + usual_end):
                start = base + at
                at += 1024
        if at + BLOCK > len(buffer) and not fill(BLOCK):
            raise cut_off()
        header = buffer[at : at + BLOCK]
        own_name, size_field, sum_field, kind, prefixed = _FIELDS(header)
        check = adler32(header)
        # Adler-32's low half is the sum of the bytes, so a checksum field seen before needs no slow sum().
        if known_sum(sum_field) != check & 0xFFFF:
            if not is_header(header):
                where = base + at
                if any(header) or start >= 0:
                    raise DataError(_damaged(where, name) if where else _not_a_tar(header))
                while fill(1) and not (rest := buffer.lstrip(b"\0")) and base - where <= most_zeros:
                    at = len(buffer)
                at = len(buffer) - len(rest) if buffer else 0
                zeros = base + at - where
                length = where + zeros - archive  # a large blocking factor pads it to a multiple of a power of two
                spare = _RECORD if buffer and not length % _RECORD else 0  # an empty archive among joined ones
                if zeros > max(limits.padding_bytes + spare, min(length & -length, _LARGEST_RECORD) + 2 * BLOCK):
                    raise DataError(
                        f"it holds only zeros for a stretch from byte {where} on, as a half-done download does "
                        f"(limits.padding_bytes). {_CURE}"
                    )
                archive = where + zeros
                if not buffer:
                    if zeros < 2 * BLOCK:
                        raise DataError(f"it is cut off inside its end marker. {_CURE}")
                    if zeros % BLOCK:  # bytes went missing or came in, and may have moved the last file's
                        raise DataError(f"it is cut off or damaged: it does not end on a whole block. {_CURE}")
                    return
                if zeros < 2 * BLOCK or zeros % BLOCK:
                    raise DataError(_damaged(where + zeros // BLOCK * BLOCK, name))
                notes["joined archives"] += 1
                yield None
                continue
            if len(_sums) < 2**16:
                _sums[sum_field] = check & 0xFFFF
        try:
            size = int(size_field.rstrip(b"\0"), 8)
        except ValueError:
            size = _size(size_field, base + at)
        if size < 0:
            raise DataError(_damaged(base + at, name))
        if start < 0:
            start = base + at
        at += BLOCK

        if kind in _EXTENDED:
            if size > limits.pax_bytes:
                raise DataError(f"the header at byte {start} has {size} bytes, above limits.pax_bytes")
            if at + size > len(buffer) and not fill(size):
                raise cut_off()
            if not _ONLY_TIMES(buffer, at, at + size):
                records = extensions.read(kind, buffer[at : at + size], records, start)
            elif kind == 120 and size <= BLOCK:
                usual, usual_end = header, BLOCK + size
            at += (size + 511) & -BLOCK
            if kind == 103:  # a global header belongs to no file
                start = -1
            continue

        name = own_name.partition(b"\0")[0]
        if prefixed and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        link = header[157:257].partition(b"\0")[0] if kind == 49 else b""
        holes = None
        if records is not None:
            name, link, size, holes = records.apply(name, link, size)
            records = None
        if kind == 83:
            holes = extensions.old_sparse(header, block, limits.pax_bytes)
        if kind in _NO_PAYLOAD:
            if kind == 49:
                yield name, LINK, start, base + at, 0, check, link
            elif kind == 50 and b"." in name.rpartition(b"/")[2]:
                notes["symbolic links, skipped"] += 1
            start = -1
            continue
        if size > largest or (holes is not None and holes.size > largest):
            claimed = max(size, holes.size if holes else 0)
            raise DataError(
                f"{printable(name.decode(errors='replace'))!r} has {claimed} bytes, above limits.member_bytes"
            )
        if kind in _REGULAR:
            data = b""
            if payloads:
                data = buffer[at : at + size] if at + size <= len(buffer) else payload_past_the_buffer()
            if holes is None:
                yield name, FILE, start, base + at, size, check, data
            else:
                yield name, SPARSE, start, base + at, size, check, holes.expand(data) if payloads else data
        at += (size + 511) & -BLOCK
        start = -1


def _size(field: bytes, where: int) -> int:
    try:
        return extensions.number(field)
    except ValueError:
        raise DataError(_damaged(where, b"")) from None


def _damaged(where: int, last: bytes) -> str:
    after = f", after {printable(last.decode(errors='replace'))!r}" if last else ""
    return f"the header at byte {where} is damaged{after}. {_CURE}"


def _not_a_tar(head: bytes) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return f"the file is empty, and even a tar without members has an end marker. {_CURE}"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not a tar. Run `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<error", b'{"')):
        return "it is an HTML, XML or JSON page, probably a server's error saved as the shard. Download it again"
    if head.startswith(b"PK\x03\x04"):
        return "it is a zip file, not a tar. Repack it with `tar --sort=name`"
    if len(head) < BLOCK:
        return f"it is cut off in its first header, or is not a tar. {_CURE}"
    return f"its first header is damaged, or it is not a tar. {_CURE}"
