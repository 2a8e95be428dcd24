"""A condition's lists of values. Each records its matches, so that a useless one is refused."""

import itertools
import re
from collections import defaultdict

import numpy as np

from shardmix.catalog.selecting.keys import KeyTable, hashes_of
from shardmix.catalog.selecting.where.key_lists import SHORT_LIST
from shardmix.util.arrays import Bools
from shardmix.util.text import first_few, printable

# A list is refused if this share of its unmatched values are near misses. Fewer are chance, as
# among short ids that differ only in case.
_SUSPECT_SHARE = 0.1
_FILE_NAME = re.compile(r"(?i)\.(txt|lst|list|csv|tsv|npy|parquet|json|jsonl)(\.(gz|zst|xz|bz2))?$")
_BOOLEAN_SPELLINGS = ({"true", "yes", "1"}, {"false", "no", "0"})


def _normalize(label: str) -> str:
    """Remove what tools add or drop: outer spaces, a leading ``./``, leading zeros and case."""
    return (label.strip().removeprefix("./").lstrip("0") or label).lower()


class ValueList:
    """The values of `in`, `not_in`, `in_file` or `not_in_file`. Look-ups are thread-safe."""

    def __init__(self, setting: str, listed: frozenset[str] | KeyTable) -> None:
        self.setting = setting
        self.excludes = setting.startswith("not_")
        self._listed = listed
        self._matched: set[str] = set()  # of a hashed list, only a few are kept
        # From a listed value to a sample's label that is spelt a little differently.
        self._near_misses: dict[str, str] = {}
        # From a normalized label to the listed values that may have been meant for it.
        self._by_normalized: defaultdict[str, list[str]] = defaultdict(list)
        if isinstance(listed, frozenset) and len(listed) <= SHORT_LIST:
            for value in listed:
                for normalized in self._possible_meanings(value):
                    self._by_normalized[normalized].append(value)

    def _possible_meanings(self, value: str) -> set[str]:
        """Return the normalized labels that a user may have meant by a listed value."""
        meanings = {_normalize(value)}
        if len(self._listed) == 1:  # it may be a list without its brackets, as in `not_in: de, fr`
            meanings.update(map(_normalize, value.split(",")))
        for spellings in _BOOLEAN_SPELLINGS:
            if spellings & meanings:
                meanings |= spellings
        return meanings

    def contains(self, labels: list[str]) -> Bools:
        """Return whether each label is listed."""
        if isinstance(self._listed, KeyTable):
            is_listed = self._listed.find(hashes_of(labels)) >= 0
            if is_listed.any():
                self._matched.add(labels[is_listed.argmax()])
            return is_listed
        is_listed = np.fromiter(map(self._listed.__contains__, labels), bool, len(labels))
        self._matched.update(itertools.compress(labels, is_listed.tolist()))
        if self._by_normalized and len(self._matched) < len(self._listed):
            self._record_near_misses(list(itertools.compress(labels, (~is_listed).tolist())))
        return is_listed

    def _record_near_misses(self, unlisted: list[str]) -> None:
        labels = dict(zip(map(_normalize, unlisted), unlisted))
        for normalized in self._by_normalized.keys() & labels.keys():
            for value in self._by_normalized[normalized]:
                self._near_misses[value] = labels[normalized]

    @property
    def unmatched(self) -> list[str]:
        """The listed values that no sample has had. Those of a hashed list are not known."""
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
            listed = printable(misspelt[0])
            stored = printable(self._near_misses[misspelt[0]])
            problem = f"it lists {listed!r}, which the samples spell {stored!r}"
            if len(misspelt) > 1:
                problem += f", and the same goes for {len(misspelt) - 1:,} more"
            return f"{problem}. List each value as it is stored"
        is_one_unmatched = len(self._listed) == len(unmatched) == 1
        takes_values = not self.setting.endswith("_file")
        if takes_values and is_one_unmatched and _FILE_NAME.search(unmatched[0]):
            return (
                "it takes values, and no sample has this one. For the values in that file, use "
                f"{self.setting}_file"
            )
        return None

    def blocks_nothing_message(self, example: str) -> str:
        """Return the refusal of a blocklist that `matches_nothing`, given one sample's value."""
        unmatched = self.unmatched
        such_as = f", such as {first_few(map(repr, unmatched), 2)}," if unmatched else ""
        return (
            f"none of its {len(self._listed):,} values{such_as} matches a sample, so it would "
            f"block nothing. The samples have values like {printable(example)!r}. List them in "
            "that form or, if all those samples are gone, remove the list"
        )
