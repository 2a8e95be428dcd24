"""The lists of values in a condition. Each notes what it has matched, so that a list which cannot work is refused."""

import itertools
import re
from collections import defaultdict

import numpy as np

from shardmix.catalog.selecting.keys import KeyTable, hashes_of
from shardmix.catalog.selecting.where.key_lists import SHORT_LIST
from shardmix.util.arrays import Bools
from shardmix.util.text import first_few, printable

# Of the listed values that match nothing. Fewer near misses are chance, as among short ids that differ only in case.
_SUSPECT_SHARE = 0.1
_FILE_NAME = re.compile(r"(?i)\.(txt|lst|list|csv|tsv|npy|parquet|json|jsonl)(\.(gz|zst|xz|bz2))?$")
_TRUTH_SPELLINGS = ({"true", "yes", "1"}, {"false", "no", "0"})


def _loosely(label: str) -> str:
    """A label without what tools add or drop: spaces around it, a leading ``./``, leading zeros, and case."""
    return (label.strip().removeprefix("./").lstrip("0") or label).lower()


class ValueList:
    """The values of `in`, `not_in`, `in_file` or `not_in_file`. Several threads may look values up at once."""

    def __init__(self, setting: str, listed: frozenset[str] | KeyTable) -> None:
        self.setting, self._listed = setting, listed
        self.excludes = setting.startswith("not_")
        self._matched: set[str] = set()  # of a hashed list, only a few
        self._loose_spellings: defaultdict[str, list[str]] = defaultdict(
            list
        )  # the listed values that each may mean
        self._near_misses: dict[
            str, str
        ] = {}  # from a listed value to a sample's that is spelt a little differently
        if isinstance(listed, frozenset) and len(listed) <= SHORT_LIST:
            for value in listed:
                for spelling in self._spellings_of(value):
                    self._loose_spellings[spelling].append(value)

    def _spellings_of(self, value: str) -> set[str]:
        parts = (
            value.split(",") if len(self._listed) == 1 else []
        )  # as in `not_in: de, fr`, without its brackets
        spellings = set(map(_loosely, [value, *parts]))
        return spellings.union(*(truth for truth in _TRUTH_SPELLINGS if truth & spellings))

    def contains(self, labels: list[str]) -> Bools:
        """Return whether each label is listed."""
        if isinstance(self._listed, KeyTable):
            found = self._listed.find(hashes_of(labels)) >= 0
            self._matched.update(labels[place] for place in np.flatnonzero(found)[:1])
            return found
        found = np.fromiter(map(self._listed.__contains__, labels), bool, len(labels))
        self._matched.update(itertools.compress(labels, found.tolist()))
        if self._loose_spellings and len(self._matched) < len(self._listed):
            self._note_near_misses(list(itertools.compress(labels, (~found).tolist())))
        return found

    def _note_near_misses(self, labels: list[str]) -> None:
        by_spelling = dict(zip(map(_loosely, labels), labels))
        for spelling in self._loose_spellings.keys() & by_spelling.keys():
            self._near_misses.update(
                dict.fromkeys(self._loose_spellings[spelling], by_spelling[spelling])
            )

    @property
    def unmatched(self) -> list[str]:
        """The listed values that no sample has had. Of a hashed list, they are not known."""
        return [] if isinstance(self._listed, KeyTable) else sorted(self._listed - self._matched)

    @property
    def matches_nothing(self) -> bool:
        """Whether it has values, and no sample has had any of them."""
        return bool(len(self._listed)) and not self._matched

    def problem(self) -> str | None:
        """Say why the list cannot mean what it says, once all samples have been looked up."""
        unmatched = self.unmatched
        misspelt = [value for value in unmatched if value in self._near_misses]
        if misspelt and len(misspelt) >= _SUSPECT_SHARE * len(unmatched):
            more = (
                f", and the same goes for {len(misspelt) - 1:,} more" if len(misspelt) > 1 else ""
            )
            return (
                f"it lists {printable(misspelt[0])!r}, which the samples spell "
                f"{printable(self._near_misses[misspelt[0]])!r}{more}. List each value as it is stored"
            )
        is_one_file_name = len(self._listed) == len(unmatched) == 1 and _FILE_NAME.search(
            unmatched[0]
        )
        if is_one_file_name and not self.setting.endswith("_file"):
            return f"it takes values, and no sample has this one. For the values in that file, use {self.setting}_file"
        return None

    def about_blocking_nothing(self, example: str) -> str:
        """Return the refusal of a blocklist that `matches_nothing`. `example` is a sample's value."""
        unmatched = self.unmatched
        such_as = f", such as {first_few(map(repr, unmatched), 2)}," if unmatched else ""
        return (
            f"none of its {len(self._listed):,} values{such_as} matches a sample, so it would block nothing. The "
            f"samples have values like {printable(example)!r}. List them in that form or, if all those samples are "
            "gone, remove the list"
        )
