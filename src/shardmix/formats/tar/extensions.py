"""The parts of tar that few shards use: PAX records, GNU long names, large numbers and sparse files."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shardmix.errors import DataError


def number(text: bytes) -> int:
    """A header's number: octal, or base 256 where the top bit is set."""
    if text[:1] == b"\x80":
        return int.from_bytes(text[1:], "big")
    digits = text.partition(b"\0")[0].strip() or b"0"
    if not digits.isdigit():
        raise ValueError("not a number")
    return int(digits, 8)


@dataclass
class Holes:
    """A sparse file's real size, and the offset and length of each stored stretch, flattened."""

    size: int
    stretches: list[int] | None  # None where they stand at the start of the payload

    def expand(self, stored: bytes) -> bytes:
        try:
            stretches, at = self.stretches, 0
            if stretches is None:
                count, _, rest = stored.partition(b"\n")
                *lines, rest = rest.split(b"\n", 2 * int(count))
                stretches, at = list(map(int, lines)), (len(stored) - len(rest) + 511) & -512
            whole = bytearray(self.size)
            for offset, length in zip(stretches[::2], stretches[1::2], strict=True):
                if (
                    min(offset, length) < 0
                    or offset + length > self.size
                    or at + length > len(stored)
                ):
                    raise ValueError("a stretch lies outside the file")
                whole[offset : offset + length] = stored[at : at + length]
                at += length
        except (ValueError, OverflowError):
            raise DataError(
                "a sparse file's map is damaged. Copy or download the shard again"
            ) from None
        return bytes(whole)


@dataclass
class Records:
    """What extended headers say about the next member."""

    text: dict[bytes, bytes] = field(default_factory=dict)
    stretches: list[int] = field(default_factory=list)

    def apply(self, name: bytes, link: bytes, size: int) -> tuple[bytes, bytes, int, Holes | None]:
        get = self.text.get
        real = get(b"GNU.sparse.realsize") or get(b"GNU.sparse.size")
        holes = (
            Holes(int(real), None if get(b"GNU.sparse.major") == b"1" else self.stretches)
            if real
            else None
        )
        return (
            get(b"GNU.sparse.name") or get(b"path") or name,
            get(b"linkpath") or link,
            int(get(b"size") or size),
            holes,
        )


_NUMERIC = (b"size", b"GNU.sparse.realsize", b"GNU.sparse.size")
_STRETCHES = (b"GNU.sparse.map", b"GNU.sparse.offset", b"GNU.sparse.numbytes")


def read(kind: int, data: bytes, records: Records | None, where: int) -> Records | None:
    """Add one extended header to what is known about the next member."""
    if kind == ord("g"):
        return records
    records = records or Records()
    if kind in b"LK":
        records.text[b"path" if kind == ord("L") else b"linkpath"] = data.partition(b"\0")[0]
        return records
    try:
        at = 0
        while at < len(data) and data[at]:
            space = data.index(b" ", at, at + 20)
            end = at + int(data[at:space])
            key, equals, value = data[space + 1 : max(end - 1, 0)].partition(b"=")
            if (
                not equals
                or data[end - 1 : end] != b"\n"
                or (key in (b"path", b"linkpath") and 0 in value)
            ):
                raise ValueError("not a record")
            if key in _NUMERIC and value and not (value.isdigit() and len(value) < 20):
                raise ValueError("not a size")
            if key in _STRETCHES and value:
                records.stretches += map(int, value.split(b","))
            records.text[key], at = value, end
        if any(data[at:]):
            raise ValueError("records after the padding")
    except ValueError:
        raise DataError(
            f"the PAX header at byte {where} is damaged. Copy or download the shard again"
        ) from None
    return records


def old_sparse(header: bytes, next_block: Callable[[], bytes], limit: int) -> Holes:
    """GNU's first sparse format: four stretches in the header, and the rest in the blocks after it."""
    entries, more = bytearray(header[386:482]), header[482]
    while more:
        block = next_block()
        entries += block[:504]
        more = block[504]
        if len(entries) > limit:
            raise DataError("a sparse file's map is larger than limits.pax_bytes")
    try:
        return Holes(
            number(header[483:495]),
            [number(bytes(entries[i : i + 12])) for i in range(0, len(entries), 12)],
        )
    except ValueError:
        raise DataError(
            "a sparse file's map is damaged. Copy or download the shard again"
        ) from None
