"""A set of small numbers at one bit each, which can also count and find its members by rank."""

import functools

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from shardmix.util.arrays import Bools, Ints, ceil_div, find_runs, starts_of

_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_ONES_IN_BYTE = _BITS_OF_BYTE.sum(axis=1, dtype=np.uint8)
_NTH_ONE_OF_BYTE = np.argsort(1 - _BITS_OF_BYTE, axis=1, kind="stable").astype(np.uint8)
_ONE_IN_EACH_BYTE = np.uint64(0x0101010101010101)
_WORD = np.dtype("<u8")


class Bitmap:
    """A set of numbers from 0 up to `size`. Number n is bit n mod 8 of byte n div 8.

    Args:
        size: The first number that it cannot hold.
        packed: Its first bytes. By default it is empty.
    """

    def __init__(self, size: int, packed: bytes = b"") -> None:
        self.size = size
        # It has whole words of 64 bits, and one of them has the place of `size` itself.
        self._bytes = np.zeros(8 * (size // 64 + 1), np.uint8)
        self._bytes[: len(packed)] = np.frombuffer(packed, np.uint8)

    @property
    def packed(self) -> memoryview:
        """The bytes that hold its bits."""
        return self._bytes[: ceil_div(self.size, 8)].data

    def contains(self, numbers: Ints) -> Bools:
        """Tell for each number whether it is in the set."""
        shifted = self._bytes[numbers >> 3] >> (numbers & 7).astype(np.uint8)
        return (shifted & 1).view(bool)

    def add(self, numbers: Ints) -> None:
        """Put some numbers into the set."""
        byte = numbers >> 3
        bit = (numbers & 7).astype(np.uint8)
        # Of several writes to one byte only the last would count, so each bit takes its turn.
        for place in range(8):
            self._bytes[byte[bit == place]] |= 1 << place

    def remove(self, other: "Bitmap") -> None:
        """Take the members of a set of the same size out of this one."""
        self._bytes[: len(other.packed)] &= ~np.frombuffer(other.packed, np.uint8)

    def flags(self, start: int, stop: int) -> Bools:
        """Tell for each number of a range whether it is in the set."""
        bits = np.unpackbits(self._bytes[start // 8 : ceil_div(stop, 8)], bitorder="little")
        return bits[start % 8 :][: stop - start].view(bool)

    def add_flagged(self, start: int, flags: Bools) -> None:
        """Put those numbers from `start` on into the set whose flags are true."""
        aligned = np.concatenate([np.zeros(start % 8, bool), flags])
        packed = np.packbits(aligned, bitorder="little")
        self._bytes[start // 8 :][: len(packed)] |= packed

    def ranked(self) -> "RankedBitmap":
        """Return a view that finds members by their rank. The set must not change after this."""
        return RankedBitmap(self, self._bytes.view(_WORD))


class RankedBitmap:
    """A `Bitmap` with a running count for each word, which gives it "rank" and "select".

    Attributes:
        count: The number of members.
    """

    def __init__(self, bitmap: Bitmap, words: NDArray[np.uint64]) -> None:
        self.bitmap = bitmap
        self._words = words
        self._starts = starts_of(_running_counts(words)[:, -1])
        self.count = int(self._starts[-1])

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the members."""
        return xxh3_64_hexdigest(self._words.data)

    def count_below(self, bounds: Ints) -> Ints:
        """Return how many members lie below each bound."""
        word = bounds >> 6
        lower_bits = (np.uint64(1) << (bounds & 63).astype(np.uint64)) - np.uint64(1)
        return self._starts[word] + _running_counts(self._words[word] & lower_bits)[:, -1]

    def at(self, ranks: Ints) -> Ints:
        """Return the members that have so many others below them."""
        rising = np.argsort(ranks)  # which makes the search several times as fast
        members = np.empty(len(ranks), np.int64)
        members[rising] = self._at_rising(ranks[rising])
        return members

    def _at_rising(self, ranks: Ints) -> Ints:
        word, rank_in_word = find_runs(self._starts, ranks)
        words = self._words[word]
        counts = _running_counts(words)
        byte = (counts > rank_in_word.astype(np.uint8)[:, None]).argmax(axis=1)
        chosen = 8 * np.arange(len(word)) + byte
        value = words.view(np.uint8)[chosen]
        rank_in_byte = rank_in_word - counts.ravel()[chosen] + _ONES_IN_BYTE[value]
        return 64 * word + 8 * byte + _NTH_ONE_OF_BYTE[value, rank_in_byte]


def _running_counts(words: NDArray[np.uint64]) -> NDArray[np.uint8]:
    """Return a row for each word, with the ones in its first byte, its first two, and so on."""
    by_byte = _ONES_IN_BYTE[words.astype(_WORD, copy=False).view(np.uint8)]
    # This product adds each byte to all higher ones.
    sums = by_byte.view(_WORD) * _ONE_IN_EACH_BYTE
    return sums.astype(_WORD, copy=False).view(np.uint8).reshape(-1, 8)
