"""Parses what few tars use: PAX records, GNU long names, large numbers and sparse files."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shardmix.errors import DataError
from shardmix.formats.signatures import tar_number

_CORRUPT_MAP = "a sparse file's map is corrupt. Copy or download the shard again"


@dataclass
class SparseMap:
    """A sparse file's real size, and where its stored extents belong."""

    size: int
    extents: list[int] | None  # offsets and lengths in turn. None if they precede the payload

    def expand(self, stored: bytes) -> bytes:
        """Return the file with zeros in its holes."""
        try:
            if self.extents is None:
                extents, at = _leading_extents(stored)
            else:
                extents, at = self.extents, 0
            whole = bytearray(self.size)
            for offset, length in zip(extents[::2], extents[1::2], strict=True):
                fits = offset + length <= self.size and at + length <= len(stored)
                if min(offset, length) < 0 or not fits:
                    raise ValueError("an extent lies outside the file")
                whole[offset : offset + length] = stored[at : at + length]
                at += length
        except (ValueError, OverflowError):
            raise DataError(_CORRUPT_MAP) from None
        return bytes(whole)


def _leading_extents(stored: bytes) -> tuple[list[int], int]:
    """Parse the map at the start of a payload. Return it, and where the data after it starts."""
    count, _, rest = stored.partition(b"\n")
    *lines, rest = rest.split(b"\n", 2 * int(count))
    map_bytes = len(stored) - len(rest)
    return list(map(int, lines)), map_bytes + -map_bytes % 512


@dataclass
class Records:
    """What extended headers say about the next member."""

    text: dict[bytes, bytes] = field(default_factory=dict)
    extents: list[int] = field(default_factory=list)

    def apply(
        self, name: bytes, link: bytes, size: int
    ) -> tuple[bytes, bytes, int, SparseMap | None]:
        """Return a header's name, link target and size as corrected, and any sparse map."""
        get = self.text.get
        sparse_map = None
        if real_size := get(b"GNU.sparse.realsize") or get(b"GNU.sparse.size"):
            map_is_in_payload = get(b"GNU.sparse.major") == b"1"
            sparse_map = SparseMap(int(real_size), None if map_is_in_payload else self.extents)
        name = get(b"GNU.sparse.name") or get(b"path") or name
        return name, get(b"linkpath") or link, int(get(b"size") or size), sparse_map


_NUMERIC = (b"size", b"GNU.sparse.realsize", b"GNU.sparse.size")
_EXTENTS = (b"GNU.sparse.map", b"GNU.sparse.offset", b"GNU.sparse.numbytes")


def read(kind: int, data: bytes, records: Records | None, where: int) -> Records | None:
    """Add one extended header to what is known about the next member."""
    if kind == ord("g"):
        return records
    records = records or Records()
    if kind in b"LK":
        records.text[b"path" if kind == ord("L") else b"linkpath"] = data.partition(b"\0")[0]
        return records
    try:
        _parse_pax_records(data, records)
    except ValueError:
        raise DataError(
            f"the PAX header at byte {where} is corrupt. Copy or download the shard again"
        ) from None
    return records


def _parse_pax_records(data: bytes, records: Records) -> None:
    """Add lines of the form ``LENGTH KEY=VALUE``, which zeros may follow, to `records`."""
    at = 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at, at + 20)
        end = at + int(data[at:space])
        key, equals, value = data[space + 1 : max(end - 1, 0)].partition(b"=")
        if not equals or data[end - 1 : end] != b"\n":
            raise ValueError("not a record")
        if key in (b"path", b"linkpath") and 0 in value:
            raise ValueError("not a path")
        if key in _NUMERIC and value and not (value.isdigit() and len(value) < 20):
            raise ValueError("not a size")
        if key in _EXTENTS and value:
            records.extents += map(int, value.split(b","))
        records.text[key] = value
        at = end
    if any(data[at:]):
        raise ValueError("records after the padding")


def old_sparse(header: bytes, next_block: Callable[[], bytes], limit: int) -> SparseMap:
    """Read GNU's first kind of sparse map: four extents in the header, and the rest after it."""
    entries = bytearray(header[386:482])
    has_more = header[482]
    while has_more:
        block = next_block()
        entries += block[:504]
        has_more = block[504]
        if len(entries) > limit:
            raise DataError("a sparse file's map is larger than limits.pax_bytes")
    try:
        extents = [tar_number(bytes(entries[at : at + 12])) for at in range(0, len(entries), 12)]
        return SparseMap(tar_number(header[483:495]), extents)
    except ValueError:
        raise DataError(_CORRUPT_MAP) from None
