"""Remembers a shard's keys in little memory, to notice files of one sample that are not next to each other."""

import bisect

import numpy as np

_RECENT = 2**16  # keys that are kept as they are
_FIELD_BITS = 12
_FIELD_MASK = 2**_FIELD_BITS - 1
_HASH_MASK = 2**63 - 1 - _FIELD_MASK


class SeenKeys:
    """Each key with its sample's first field, for the first `most` keys.

    All but the recent keys are kept as 8 bytes each: a hash of the key, and the field's number.
    """

    def __init__(self, most: int) -> None:
        self._room = most
        self._recent: dict[bytes, str] = {}
        self._older = np.empty(0, np.int64)  # sorted
        self._fields: dict[str, int] = {}
        self._greatest = b""

    def add(self, key: bytes, field: str) -> str | None:
        """The field that the key was first added with, or None if it is new."""
        if key > self._greatest:  # in most shards, every key
            self._greatest = key
        elif (earlier := self._recent.get(key)) is not None or (
            earlier := self._find_older(key)
        ) is not None:
            return earlier
        if self._room:
            self._room -= 1
            self._recent[key] = field
            if len(self._recent) == _RECENT and len(self._fields) <= _FIELD_MASK:
                self._pack_recent()
        return None

    def _pack_recent(self) -> None:
        numbers = [
            self._fields.setdefault(field, len(self._fields)) for field in self._recent.values()
        ]
        if (
            len(self._fields) > _FIELD_MASK
        ):  # too many kinds of field to number, so the keys stay as they are
            return
        packed = np.sort(np.fromiter(map(hash, self._recent), np.int64) & _HASH_MASK | numbers)
        self._older = np.insert(self._older, self._older.searchsorted(packed), packed)
        self._recent.clear()

    def _find_older(self, key: bytes) -> str | None:
        older, wanted = self._older.data, hash(key) & _HASH_MASK
        place = bisect.bisect_left(older, wanted)
        if place == len(older) or older[place] & _HASH_MASK != wanted:
            return None
        return list(self._fields)[older[place] & _FIELD_MASK]
