"""Says where the samples of a token file lie among its tokens, without holding all of that."""

import abc
import bisect
import itertools
import math
from typing import NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.formats.tokens.arrays import StoredArray
from shardmix.util.arrays import Ints, ceil_div

STRETCH_TOKENS = 2**14  # of a sample where documents are unknown. Keys and orders go by it
_PROBED_DOCUMENTS = 2**7  # on either side of a guess. They cost no more than a request for one
_MOST_PROBED_DOCUMENTS = 2**11
_GUESSES = 4  # After so many that missed, every other probe of a search halves its range.
_MOST_LANDMARKS = 2**6


class _Landmark(NamedTuple):
    """A document, and the token at which it starts."""

    token: int
    document: int


class Documents(abc.ABC):
    """Runs of tokens that follow each other without a gap, and cover the file. Some may be empty.

    Several threads may use it at once.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self._landmarks: list[_Landmark] = []  # from earlier searches, the latest last

    @property
    @abc.abstractmethod
    def count(self) -> int:
        """The number of documents."""

    @abc.abstractmethod
    def bounds(self, first: int, stop: int) -> Ints:
        """Return the token at which each document from `first` on starts, and where the last ends.

        Raises:
            DataError: That part of the index disagrees with itself or with the data.
        """

    def check_ends(self) -> None:  # noqa: B027
        """Raise `DataError` unless the index begins and ends with the data. It reads little."""

    def index_pages(self) -> list[bytes]:
        """Return what the shard's own index is to keep, since the companion is slow to read."""
        return []

    def meeting(self, start: int, stop: int) -> tuple[int, Ints]:
        """Return the first document with any token from `start` up to `stop`, and their `bounds`.

        The range must not be empty. A range that follows an earlier one needs no search.
        """
        first, bounds = self._search(start, stop)
        parts = [bounds]
        next_document = first + len(bounds) - 1
        while (end := int(parts[-1][-1])) < stop:
            # Each further read is as long as all before it, in case documents are short here.
            wanted = max(self._expected_in(stop - end), next_document - first)
            last = min(self.count, next_document + wanted)
            if last == next_document:
                raise DataError(f"its documents end at token {end:,}, before its data does")
            parts.append(self.bounds(next_document, last)[1:])
            next_document = last
        bounds = np.concatenate(parts)
        skipped = int(bounds.searchsorted(start, "right")) - 1
        bounds = bounds[skipped : bounds.searchsorted(stop) + 1]
        first += skipped
        found = [_Landmark(int(bounds[at]), first + at) for at in (0, len(bounds) - 2)]
        self._landmarks = [*self._landmarks, *found][-_MOST_LANDMARKS:]
        return first, bounds

    def _search(self, start: int, stop: int) -> tuple[int, Ints]:
        """Return some documents among which is that of the token `start`, by interpolation."""
        known = [_Landmark(0, 0), *sorted(self._landmarks), _Landmark(self.tokens, self.count)]
        above = bisect.bisect_right(known, start, key=lambda landmark: landmark.token)
        low, high = known[above - 1], known[above]
        for attempt in itertools.count():
            between = high.document - low.document
            if between <= 0:
                break
            guess = low.document + between * (start - low.token) // (high.token - low.token)
            if attempt >= _GUESSES and attempt % 2 == 0:
                guess = low.document + between // 2
            # By chance alone, a guess is off by about the root of its distance from what is known.
            error = 3 * math.isqrt(min(guess - low.document, high.document - guess))
            reach = min(_PROBED_DOCUMENTS + error, _MOST_PROBED_DOCUMENTS)
            first = max(low.document, guess - reach)
            last = min(high.document, guess + reach)
            if attempt < _GUESSES:  # a hit is likely, so take the rest along
                last = min(self.count, last + self._expected_in(stop - start))
            bounds = self.bounds(first, last)
            if bounds[0] <= start < bounds[-1]:
                return first, bounds
            if start < bounds[0]:
                high = _Landmark(int(bounds[0]), first)
            else:
                low = _Landmark(int(bounds[-1]), last)
        raise DataError(f"its index is corrupt: no document has token {start:,}")

    def _expected_in(self, tokens: int) -> int:
        """Return a number of documents that most likely covers so many tokens."""
        return tokens * self.count // self.tokens * 9 // 8 + _PROBED_DOCUMENTS


class Stretches(Documents):
    """Runs of one `length`, but for a shorter last one."""

    def __init__(self, tokens: int, length: int = STRETCH_TOKENS) -> None:
        super().__init__(tokens)
        self.length = max(1, length)

    @property
    def count(self) -> int:
        return int(ceil_div(self.tokens, self.length))

    def bounds(self, first: int, stop: int) -> Ints:
        return np.minimum(np.arange(first, stop + 1) * self.length, self.tokens)

    def meeting(self, start: int, stop: int) -> tuple[int, Ints]:
        first = start // self.length
        return first, self.bounds(first, ceil_div(stop, self.length))


class DocumentEnds(Documents):
    """The documents of an index that has each one's end, as datatrove writes it."""

    def __init__(self, ends: StoredArray, ids: StoredArray) -> None:
        super().__init__(ids.length)
        self._ends = ends
        self._ids = ids

    @property
    def count(self) -> int:
        return self._ends.length

    def check_ends(self) -> None:
        last_end = self._ends.at(self.count - 1) if self.count else 0
        refuse_other_total(self._ends.file.description, last_end, self._ids)

    def bounds(self, first: int, stop: int) -> Ints:
        bounds = self._ends.read(max(0, first - 1), stop)
        if first == 0:
            bounds = np.append(0, bounds)
        if bounds[0] < 0 or bounds[-1] > self.tokens or (bounds[1:] < bounds[:-1]).any():
            raise DataError(
                f"{self._ends.file.description} is corrupt: the ends of the documents {first:,} "
                f"to {stop - 1:,} do not rise within the file"
            )
        return bounds


def refuse_other_total(companion: str, listed: int, ids: StoredArray) -> None:
    """Raise `DataError` unless a file has as many tokens as a `companion` says.

    Args:
        companion: How messages name it.
        listed: Its number of tokens.
        ids: Those of the file.
    """
    if listed == ids.length:
        return
    cure = "One of the two is cut off, or they do not belong together"
    width, rest = divmod(ids.file.size, max(1, listed))
    if not ids.offset and not rest and width in (1, 2, 4, 8):
        cure += f", unless its dtype is uint{8 * width}"
    raise DataError(
        f"it has {ids.length:,} tokens of {ids.dtype.name}, but {companion} covers {listed:,}. "
        f"{cure}"
    )
