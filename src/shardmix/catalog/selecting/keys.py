"""Turns keys into text, and looks up tens of millions of them in a table of 16 bytes a key."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from shardmix.config.values import label
from shardmix.errors import DataError
from shardmix.util.arrays import Bools, Hashes, Ints


def key_texts(values: list[Any]) -> list[Any]:
    """Return a key column's values as text, with None for those that cannot be keys."""
    types = set(map(type, values))
    if types <= {str}:
        return values
    return list(map(str if types == {int} else _key_text, values))


def _key_text(value: Any) -> str | None:
    if value is None or isinstance(value, dict | list | np.ndarray | DataError):
        return None
    if value != value:  # NaN
        return None
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else label(value)


def hashes_of(keys: Iterable[str]) -> Hashes:
    """Return each key's 128-bit hash as two numbers. At that width, collisions can be ignored."""
    digests = b"".join([xxh3_128_digest(key.encode("utf-8", "surrogatepass")) for key in keys])
    return np.frombuffer(digests, np.uint64).reshape(-1, 2)


class KeyTable:
    """The hashes of some keys, sorted for binary search.

    Args:
        parts: The hashes, in as many arrays as is convenient.
        numbered: Fill `numbers`, which gives each entry's position in `parts` laid end to end.
    """

    def __init__(self, parts: Iterable[Hashes], numbered: bool = False) -> None:
        # A bytearray grows in place, so the hashes are never held twice.
        high = bytearray()
        low = bytearray()
        for part in parts:
            high += part[:, 0].tobytes()
            low += part[:, 1].tobytes()
        self._high = np.frombuffer(high, np.uint64)
        order = np.argsort(self._high)
        self._high.sort()
        self._low = np.frombuffer(low, np.uint64)[order]
        self.numbers = order if numbered else order[:0].copy()

    def __len__(self) -> int:
        return len(self._high)

    def find(self, hashes: Hashes) -> Ints:
        """Return the position of each key's first entry in the table, or -1 if it has none."""
        order = np.argsort(hashes[:, 0])  # sorted look-ups stay in the processor's cache
        high = hashes[order, 0]
        low = hashes[order, 1]
        found = np.full(len(hashes), -1)
        positions = self._high.searchsorted(high)
        pending = np.arange(len(hashes))
        while len(pending):  # this repeats only where two hashes share their first half
            pending = pending[positions[pending] < len(self)]
            pending = pending[self._high[positions[pending]] == high[pending]]
            is_match = self._low[positions[pending]] == low[pending]
            matched = pending[is_match]
            found[order[matched]] = positions[matched]
            pending = pending[~is_match]
            positions[pending] += 1
        return found

    def is_duplicate(self, positions: Ints) -> Bools:
        """Return whether the keys that `find` found at these positions have a second entry."""
        following = np.minimum(positions + 1, len(self) - 1)
        same_high = self._high[following] == self._high[positions]
        same_low = self._low[following] == self._low[positions]
        return same_high & same_low & (following > positions)
