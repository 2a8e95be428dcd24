"""Keys as text, and tables that look up tens of millions of them in 16 bytes each."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from shardmix.config.values import label
from shardmix.errors import DataError
from shardmix.util.arrays import Bools, Hashes, Ints


def key_texts(values: list[Any]) -> list[Any]:
    """A key column's values as text, with None for those that can be no key."""
    if set(map(type, values)) <= {str}:
        return values
    return [
        None
        if value is None
        or isinstance(value, dict | list | np.ndarray | DataError)
        or value != value
        else _text(value)
        for value in values
    ]


def _text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else label(value)


def hashes_of(keys: Iterable[str]) -> Hashes:
    """Two numbers for each key. With 128 bits, no two keys of any dataset can be expected to share them."""
    digests = b"".join([xxh3_128_digest(key.encode("utf-8", "surrogatepass")) for key in keys])
    return np.frombuffer(digests, np.uint64).reshape(-1, 2)


class KeyTable:
    """The hashes of some keys, sorted. `numbered` keeps each one's place among those that it was given."""

    def __init__(self, parts: Iterable[Hashes], numbered: bool = False) -> None:
        high, low = bytearray(), bytearray()  # these grow in place, so nothing is held twice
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
        """Where in the table each key first stands, or -1."""
        order = np.argsort(hashes[:, 0])  # sorted, the look-ups stay in the processor's cache
        high, low, found = hashes[order, 0], hashes[order, 1], np.full(len(hashes), -1)
        places, open_ones = self._high.searchsorted(high), np.arange(len(hashes))
        while len(open_ones):  # more than once only where the first halves of two hashes agree
            open_ones = open_ones[places[open_ones] < len(self)]
            open_ones = open_ones[self._high[places[open_ones]] == high[open_ones]]
            same = self._low[places[open_ones]] == low[open_ones]
            found[order[open_ones[same]]] = places[open_ones[same]]
            open_ones = open_ones[~same]
            places[open_ones] += 1
        return found

    def repeats(self, places: Ints) -> Bools:
        """Whether the keys that `find` has found at these places stand in the table again."""
        following = np.minimum(places + 1, len(self) - 1)
        same = (self._high[following] == self._high[places]) & (
            self._low[following] == self._low[places]
        )
        return same & (following > places)
