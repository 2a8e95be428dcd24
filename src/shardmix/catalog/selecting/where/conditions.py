"""Tells which samples meet a condition of `where`."""

import functools
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.selecting.values import Values
from shardmix.catalog.selecting.where.value_lists import ValueList
from shardmix.config.conditions import Condition
from shardmix.config.values import label

# A sample's verdict:
LACKS = -1  # it has no usable value
FAILS = 0
MEETS = 1

_NAME_OF_IDS = re.compile(r"(?i)(^|[._])(id|uid|uuid|key|url|hash|md5|sha\d*|path|name|filename)$")


class Matcher:
    """Evaluates one condition of `where`. It is thread-safe.

    Args:
        path: Names the value.
        condition: Gives the numeric bounds.
        lists: The condition's lists of values, loaded.
        is_key: Whether the value is the samples' key.
    """

    def __init__(
        self, path: str, condition: Condition, lists: list[ValueList], is_key: bool
    ) -> None:
        self.lists = lists
        self._is_key = is_key
        self._may_be_ids = not is_key and bool(_NAME_OF_IDS.search(path))
        self._example: str | None = None  # the label of the first sample that has one
        self._labels_and_samples: list[
            tuple[int, int]
        ] = []  # each block's counts, if it may be ids
        bounds = [
            (np.greater_equal, condition.min),
            (np.less_equal, condition.max),
            (np.greater, condition.above),
            (np.less, condition.below),
        ]
        self._bounds = [(compare, limit) for compare, limit in bounds if limit is not None]

    def verdicts(self, values: Values) -> NDArray[np.int8]:
        """Return `LACKS`, `FAILS` or `MEETS` for each sample."""
        if self.lists or not self._bounds:
            verdicts = values.map_distinct(functools.partial(self._check_lists, len(values)))
        else:
            verdicts = np.full(len(values), MEETS, np.int8)
        if self._bounds:
            numbers = values.numbers()
            for compare, limit in self._bounds:
                verdicts[~compare(numbers, limit)] = FAILS
            verdicts[np.isnan(numbers)] = LACKS
        return verdicts

    def _check_lists(self, samples: int, distinct: list[Any]) -> NDArray[np.int8]:
        """Return the verdict for each of the distinct values that so many samples have."""
        verdicts = np.full(len(distinct), LACKS, np.int8)
        present: Any = slice(None)
        if None in distinct:
            present = np.array([value is not None for value in distinct])
            distinct = [value for value in distinct if value is not None]
        spellings = _spellings(distinct)
        if distinct and self._example is None:
            self._example = spellings[0][0]
        meets = np.ones(len(distinct), bool)
        for listed in self.lists:
            is_listed = np.any([listed.contains(labels) for labels in spellings], axis=0)
            meets &= is_listed != listed.excludes
        verdicts[present] = meets
        has_idle_blocklist = any(each.excludes and each.matches_nothing for each in self.lists)
        if self._may_be_ids and has_idle_blocklist:
            self._labels_and_samples.append((len(set(spellings[0])), samples))
        return verdicts

    def problems(self) -> Iterator[tuple[str, str]]:
        """After the last sample, yield the setting of each list that is a mistake, and why."""
        if self._example is None:
            return
        for listed in self.lists:
            if problem := listed.problem():
                yield listed.setting, problem

    def blocklists(self) -> Iterator[tuple[str, str | None]]:
        """After the last sample, yield each blocklist's setting, with a refusal if it is idle.

        An idle list blocks nothing. One of classes, such as languages, may well name none that
        occurs, and is then left out.
        """
        if self._example is None:
            return
        labels = sum(labels for labels, _ in self._labels_and_samples)
        samples = sum(samples for _, samples in self._labels_and_samples)
        are_ids = self._is_key or 2 * labels > samples
        for listed in self.lists:
            if not listed.excludes:
                continue
            if not listed.matches_nothing:
                yield listed.setting, None
            elif are_ids or listed.setting == "not_in_file":
                yield listed.setting, listed.blocks_nothing_message(self._example)


def _spellings(values: list[Any]) -> list[list[str]]:
    """Return the labels by which a condition may name some values: two lists if there are decimals.

    The decimal 1.50 is named by its stored text, and by the number 1.5.
    """
    kinds = set(map(type, values))
    as_stored = values if kinds == {str} else list(map(label, values))
    if Decimal not in kinds:
        return [as_stored]
    as_numbers = [_shortest(value) if type(value) is Decimal else label(value) for value in values]
    return [as_stored, as_numbers]


def _shortest(value: Decimal) -> str:
    """Spell a decimal as the number that equals it. It keeps any digits that a float would lose."""
    if value == int(value):
        return str(int(value))
    if Decimal(repr(float(value))) == value:
        return label(float(value))
    return format(value, "f").rstrip("0")
