"""Tells samples that dots in file names have merged from samples that have several parts.

A key ends at the first dot of a file's name. So ``cat.1.jpg`` and ``cat.2.jpg`` become one sample
with the fields ``1.jpg`` and ``2.jpg``, just as ``a.left.jpg`` and ``a.right.jpg`` do.

What stands before a field's extension is called its part here: ``1`` or ``left``. Real parts recur
in other samples, and the ends of files' names do not. A part's pattern has ``#`` for each number.
"""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Set
from typing import NamedTuple

from shardmix.util.suffixes import PACKED

MERGED = "samples that look merged by dots in their files' names"  # the note of a `Summary`

_NUMBER = re.compile(r"\d+")

# A series of parts is taken for a class and its pictures, and not for a clip's frames, if it has
# so many parts, and so many for each sample of the shard.
_LONG_SERIES = 16
_PARTS_FOR_EACH_SAMPLE = 8


class MergedSample(NamedTuple):
    """A sample whose files are probably several samples."""

    key: str
    fields: tuple[str, ...]


def parts_of(fields: Iterable[str]) -> dict[str, set[str]]:
    """Return the extensions of each part. Fields such as ``json.gz`` have the empty part."""
    parts = defaultdict(set)
    for field in fields:
        unpacked = field.rpartition(".")[0] if field.endswith(PACKED) else field
        part, _, extension = unpacked.rpartition(".")
        parts[part].add(extension)
    return dict(parts)


def pattern_of(part: str) -> str:
    """Return what the parts of a series share, such as ``cam#`` for ``cam0`` and ``cam1``."""
    return _NUMBER.sub("#", part)


@functools.lru_cache(2**8)  # readers ask whenever the fields change from one sample to the next
def doubtful_parts(fields: tuple[str, ...], real: frozenset[str]) -> list[str]:
    """Return the parts of one sample that could be samples, given the patterns of `real` parts."""
    parts = parts_of(fields)
    plain = parts.pop("", set())
    if any(pattern_of(part) in real for part in parts):
        return []
    if not plain:
        return list(parts) if len(parts) > 1 else []
    # Beside a.jpg and a.txt, the files a.v2.jpg and a.v2.txt make a whole sample. A lone
    # a.mask.jpg does not.
    whole = [part for part, extensions in parts.items() if extensions >= plain]
    if len(plain) > 1:
        return whole
    numbers = list(filter(_is_number, whole))
    return numbers if len(numbers) > 1 else []


def unknown_parts(fields: Iterable[str], real: Set[str]) -> set[str]:
    """Return the parts to examine among a shard's fields, or none if no sample can be merged."""
    parts = parts_of(field for field in fields if "." in field)
    unknown = {part for part in parts if part and pattern_of(part) not in real}
    if len(unknown) > 1 or any(len(parts[part]) > 1 for part in unknown):
        return unknown
    return set()


class FieldCensus:
    """Counts which fields a shard's samples have, and judges by that which samples are merged."""

    def __init__(self) -> None:
        self.samples = 0
        self._counts: dict[tuple[str, ...], int] = {}
        self._first_keys: dict[tuple[str, ...], str] = {}

    def add(self, key: str, fields: Iterable[str]) -> None:
        """Count a sample."""
        self.samples += 1
        layout = tuple(fields)
        try:
            self._counts[layout] += 1
        except KeyError:
            self._counts[layout] = 1
            self._first_keys[layout] = key

    def samples_by_part(self) -> Counter[str]:
        """Return the number of samples that have each part."""
        samples: Counter[str] = Counter()
        for layout, count in self._counts.items():
            samples.update(dict.fromkeys(parts_of(layout), count))
        del samples[""]
        return samples

    def real_patterns(self) -> set[str]:
        """Return the patterns of the parts that come again often enough to be real."""
        return {
            pattern_of(part)
            for part, count in self.samples_by_part().items()
            if self._recurs(part, count)
        }

    def merged(self, real: frozenset[str] = frozenset()) -> list[MergedSample]:
        """Return the first merged sample of each set of fields, given the `real` patterns."""
        samples_by_part = self.samples_by_part()
        found = []
        for layout, key in self._first_keys.items():
            doubtful = doubtful_parts(layout, real)
            if doubtful and self._are_samples(doubtful, parts_of(layout), samples_by_part):
                found.append(MergedSample(key, layout))
        return found

    def _recurs(self, part: str, count: int) -> bool:
        """Tell whether a part that `count` samples have is real.

        Dates and times repeat by chance, so a part with a number must be in half of the samples.
        """
        return count > 1 and (2 * count >= self.samples or not _NUMBER.search(part))

    def _are_samples(
        self, doubtful: list[str], parts: dict[str, set[str]], samples_by_part: Counter[str]
    ) -> bool:
        """Tell whether the `doubtful` ones among a sample's `parts` are samples themselves."""
        has_several_files = all(len(parts[part]) > 1 for part in doubtful)
        if self.samples == 1:  # nothing can come again
            return has_several_files or all(map(_NUMBER.search, doubtful))
        if "" in parts:
            return all(samples_by_part[part] == 1 for part in doubtful)
        recurring = [part for part in doubtful if self._recurs(part, samples_by_part[part])]
        if not all(map(_is_number, doubtful)):
            return not recurring
        is_long = len(doubtful) >= max(_LONG_SERIES, _PARTS_FOR_EACH_SAMPLE * self.samples)
        if has_several_files or is_long or _are_dates(doubtful):
            return True
        # Clips of any length share their first frames. Other numbers must mostly come again.
        return not recurring if _is_series(doubtful) else 2 * len(recurring) <= len(doubtful)


def _is_number(part: str) -> bool:
    return part.replace(".", "").isdecimal()


def _are_dates(numbers: Collection[str]) -> bool:
    """Tell whether numbers are such as 05.01 and 05.02. A grid of tiles has a 0 somewhere."""
    return all(
        "." in number and all(piece.strip("0") for piece in number.split(".")) for number in numbers
    )


def _is_series(parts: Collection[str]) -> bool:
    """Return whether some parts are whole numbers at even steps."""
    if not all(part.isdecimal() and len(part) < 20 for part in parts):
        return False
    numbers = sorted(map(int, parts))
    return len({after - before for before, after in itertools.pairwise(numbers)}) == 1
