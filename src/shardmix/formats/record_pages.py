"""Encodes where samples lie as records of one size, so that any sample's place is a product.

A record has a sample's key and its members, padded to the shard's longest key and widest sample.
Records come in small pages that each have a checksum. docs/formats.md describes them.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from shardmix.formats.base import CHECK, FIELD, OFFSET, SIZE, Extents, RecordLayout
from shardmix.util.arrays import ceil_div

PAGE_RECORDS = 16
_CHECKSUM_BYTES = 8
_MOST_FIELDS = 2**16 - 1
_KEY_ALIGNMENT = 4  # so that shards with keys of nearly one length share a layout

# Padding is accepted up to so many times the bytes that are needed, or this part of the shard.
_MOST_PADDING = 4
_MOST_OF_SHARD = 0.02


class LayoutFinder:
    """Goes through a shard's samples, and finds the smallest layout that holds each of them."""

    def __init__(self) -> None:
        self._samples = 0
        self._members = 0
        self._key_bytes = 0
        self._longest_key = 1
        self._widest_sample = 1
        self._length = 0

    def add(self, extents: Extents) -> None:
        key_lengths = list(map(len, _encode_keys(extents)))
        ends = extents.members[:, OFFSET] + extents.members[:, SIZE]
        self._samples += len(key_lengths)
        self._members += len(ends)
        self._key_bytes += sum(key_lengths)
        self._longest_key = max(self._longest_key, *key_lengths)
        self._widest_sample = max(self._widest_sample, int(extents.widths.max()))
        self._length = max(self._length, int(ends.max()))

    def layout(self, fields: list[str]) -> RecordLayout | None:
        """Return the layout, or None if its records would be huge, or mostly padding."""
        if not self._samples or len(fields) > _MOST_FIELDS:
            return None
        layout = RecordLayout(
            fields=tuple(fields),
            key_bytes=ceil_div(self._longest_key, _KEY_ALIGNMENT) * _KEY_ALIGNMENT,
            members=self._widest_sample,
            number_bytes=4 if self._length < 2**32 else 8,
        )
        needed = self._key_bytes + self._members * _member_bytes(layout)
        padded = self._samples * record_bytes(layout)
        is_lean = padded <= max(_MOST_PADDING * needed, _MOST_OF_SHARD * self._length)
        return layout if is_lean and not layout.is_too_large else None


def _member_bytes(layout: RecordLayout) -> int:
    return 2 + 2 * layout.number_bytes + 4


def record_bytes(layout: RecordLayout) -> int:
    return layout.key_bytes + layout.members * _member_bytes(layout)


def page_bytes(layout: RecordLayout) -> int:
    return PAGE_RECORDS * record_bytes(layout) + _CHECKSUM_BYTES


@functools.lru_cache(2**10)
def _record_type(layout: RecordLayout) -> np.dtype[Any]:
    number = f"<u{layout.number_bytes}"
    member = [("field", "<u2"), ("offset", number), ("size", number), ("check", "<u4")]
    return np.dtype([("key", f"S{layout.key_bytes}"), ("members", member, (layout.members,))])


def _encode_keys(extents: Extents) -> list[bytes]:
    return "\0".join(extents.keys.tolist()).encode("utf-8", "surrogateescape").split(b"\0")


def checksum_seed(layout: RecordLayout, fingerprint: str) -> int:
    """Return what ties a shard's pages to its fingerprint and layout, which they do not state."""
    return _hash_of_layout(layout) ^ int(fingerprint, 16)


@functools.lru_cache(2**10)
def _hash_of_layout(layout: RecordLayout) -> int:
    words = [layout.key_bytes, layout.members, layout.number_bytes, *layout.fields]
    return xxh3_64_intdigest("\0".join(map(str, words)).encode("utf-8", "surrogateescape"))


def encode_pages(extents: Extents, layout: RecordLayout, seed: int, first_page: int) -> bytes:
    """Return the pages of some consecutive samples. The last is filled up with empty records."""
    samples = len(extents.keys)
    records = np.zeros(ceil_div(samples, PAGE_RECORDS) * PAGE_RECORDS, _record_type(layout))
    records["key"][:samples] = _encode_keys(extents)
    is_used = np.arange(layout.members) < extents.widths[:, None]
    members = records["members"][:samples]
    members["field"][is_used] = extents.members[:, FIELD] + 1  # since 0 stands for no member
    members["offset"][is_used] = extents.members[:, OFFSET]
    members["size"][is_used] = extents.members[:, SIZE]
    members["check"][is_used] = extents.members[:, CHECK]

    parts: list[bytes] = []
    rows = records.view(np.uint8).reshape(-1, PAGE_RECORDS * record_bytes(layout))
    for number, row in enumerate(rows, first_page):
        page = row.tobytes()
        parts += page, xxh3_64_digest(page, seed ^ number)
    return b"".join(parts)


def intact_records(
    data: bytes, layout: RecordLayout, seed: int, pages: range
) -> tuple[bytes, bool]:
    """Return the records in the `data` of some `pages`, and whether all of those are intact.

    The records of a page that is corrupt or missing are empty, and `decode_records` refuses them.
    """
    length = page_bytes(layout) - _CHECKSUM_BYTES
    parts = []
    is_intact = True
    start = 0
    for number in pages:
        end = start + length
        page = data[start:end]
        start = end + _CHECKSUM_BYTES
        if xxh3_64_digest(page, seed ^ number) != data[end:start]:
            page = bytes(length)
            is_intact = False
        parts.append(page)
    return b"".join(parts), is_intact


def as_records(data: bytes, layout: RecordLayout) -> NDArray[np.void]:
    """View bytes as opaque records, which numpy copies much faster than those with fields."""
    return np.frombuffer(data, f"V{record_bytes(layout)}")


def decode_records(records: NDArray[np.void], layout: RecordLayout) -> Extents:
    """Unpack records, which may be of any shards with this layout.

    Raises:
        ValueError: One of them is empty or malformed.
    """
    records = records.view(_record_type(layout))
    stored = records["members"].ravel()
    members = np.empty((len(stored), 4), np.int64)
    members[:, FIELD] = stored["field"]
    members[:, OFFSET] = stored["offset"]
    members[:, SIZE] = stored["size"]
    members[:, CHECK] = stored["check"]

    is_used = members[:, FIELD] > 0
    if is_used.all():
        widths = np.full(len(records), layout.members)
    else:
        widths = is_used.reshape(-1, layout.members).sum(axis=1)
        members = members[is_used]
    members[:, FIELD] -= 1

    text = b"\0".join(records["key"].tolist())
    keys = text.decode("utf-8", "surrogateescape").split("\0")
    if len(keys) != len(records) or not widths.all():
        raise ValueError("a record is empty or malformed")
    return Extents(np.array(keys, object), widths, members)
