"""Remembers a shard's keys in little memory, to notice a sample whose files are not together."""

import bisect

import numpy as np

_RECENT = 2**16  # keys that are kept as they are
_FIELD_BITS = 12
_FIELD_MASK = 2**_FIELD_BITS - 1
_HASH_MASK = 2**63 - 1 - _FIELD_MASK


class SeenKeys:
    """Maps each of the first `capacity` keys to its sample's first field.

    All but the recent keys are packed into 8 bytes each: a hash of the key, and the field's number.
    """

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._recent: dict[bytes, str] = {}
        self._packed = np.empty(0, np.int64)  # sorted
        self._fields: dict[str, int] = {}
        self._greatest = b""

    def add(self, key: bytes, field: str) -> str | None:
        """Add a key. Return the field that it was first added with, or None if it is new."""
        if key > self._greatest:  # as for every key of most shards
            self._greatest = key
        elif (earlier := self._find(key)) is not None:
            return earlier
        if self._free:
            self._free -= 1
            self._recent[key] = field
            if len(self._recent) == _RECENT and len(self._fields) <= _FIELD_MASK:
                self._pack_recent()
        return None

    def _pack_recent(self) -> None:
        numbers = [
            self._fields.setdefault(field, len(self._fields)) for field in self._recent.values()
        ]
        if len(self._fields) > _FIELD_MASK:  # too many to number, so the keys stay as they are
            return
        hashes = np.fromiter(map(hash, self._recent), np.int64)
        packed = np.sort(hashes & _HASH_MASK | numbers)
        self._packed = np.insert(self._packed, self._packed.searchsorted(packed), packed)
        self._recent.clear()

    def _find(self, key: bytes) -> str | None:
        if key in self._recent:
            return self._recent[key]
        packed = self._packed.data
        wanted = hash(key) & _HASH_MASK
        position = bisect.bisect_left(packed, wanted)
        if position == len(packed) or packed[position] & _HASH_MASK != wanted:
            return None
        return list(self._fields)[packed[position] & _FIELD_MASK]
