"""What `where` and `split_by` make of a sample's values."""

import functools
import json
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.selecting import values
from shardmix.catalog.selecting.aspects import AspectBuckets
from shardmix.catalog.selecting.values.arrays import Values, spellings
from shardmix.catalog.selecting.where.value_lists import ValueList
from shardmix.config.conditions import Condition
from shardmix.config.subset import SubsetSettings, choices_in
from shardmix.config.values import label
from shardmix.errors import DataError
from shardmix.util.images import header_size
from shardmix.util.text import describe_error

LACKS, FAILS, MEETS = -1, 0, 1  # a sample's verdict. `Splitter` gives LACKS too
_NAME_OF_IDS = re.compile(r"(?i)(^|[._])(id|uid|uuid|key|url|hash|md5|sha\d*|path|name|filename)$")
_BY_HEADER = f"{values.IMAGE_SIZE}="  # and the fields that may hold the picture


def split_paths(settings: SubsetSettings) -> tuple[str, ...]:
    """Return the paths of the values that `split_by` goes by, as the settings name them."""
    if settings.split_by == "aspect":
        return settings.aspect.size_from or (values.IMAGE_SIZE,)
    return (settings.split_by,) if settings.split_by else ()


def split_source(settings: SubsetSettings) -> tuple[str | None, tuple[str, ...]]:
    """Return the join that has the values of `split_by`, or None, and the paths under which they are gathered there."""
    paths = split_paths(settings)
    if (
        settings.split_by == "aspect" and settings.aspect.size_from and len(paths) == 1
    ):  # it names a picture
        sources = [settings.source_of(choice) for choice in choices_in(paths[0])]
        join = sources[0][0]
        choices = [field for source, field in sources if source == join]
        return join, (
            values.Derived(_BY_HEADER + json.dumps(choices), choices, _header_sizes, nested=False),
        )
    sources = list(map(settings.source_of, paths))
    return sources[0][0] if sources else None, tuple(path for _, path in sources)


def _header_sizes(files: list[Any]) -> list[Any]:
    sizes: list[Any] = []
    for data in files:
        try:
            sizes.append(header_size(data))
        except (ValueError, OSError, TypeError) as error:
            sizes.append(DataError(f"it has no size ({describe_error(error)})"))
    return sizes


class Matcher:
    """Tells which samples meet one condition of `where`. Several threads may use it at once.

    `lists` are the condition's lists of values, and `is_key` says that `path` gives the samples their keys.
    """

    def __init__(
        self, path: str, condition: Condition, lists: list[ValueList], is_key: bool
    ) -> None:
        self.lists, self._is_key = lists, is_key
        self._may_be_ids = not is_key and bool(_NAME_OF_IDS.search(path))
        self._example: str | None = None  # the label of the first sample that has one
        self._variety: list[
            tuple[int, int]
        ] = []  # each shard's numbers of labels and of samples, for possible ids
        limits = (condition.min, condition.max, condition.above, condition.below)
        comparisons = (np.greater_equal, np.less_equal, np.greater, np.less)
        self._bounds = [
            (compare, limit) for compare, limit in zip(comparisons, limits) if limit is not None
        ]

    def verdicts(self, found: Values) -> NDArray[np.int8]:
        """Return LACKS, FAILS or MEETS for each sample."""
        if self.lists or not self._bounds:
            result = found.mapped(functools.partial(self._by_label, len(found)))
        else:
            result = np.full(len(found), MEETS, np.int8)
        if self._bounds:
            numbers = found.numbers()
            for compare, limit in self._bounds:
                result[~compare(numbers, limit)] = FAILS
            result[np.isnan(numbers)] = LACKS
        return result

    def _by_label(self, samples: int, distinct: list[Any]) -> NDArray[np.int8]:
        result = np.full(len(distinct), LACKS, np.int8)
        present: Any = slice(None)
        if None in distinct:
            present = np.array([value is not None for value in distinct])
            distinct = [value for value in distinct if value is not None]
        each_spelling = spellings(distinct)
        if distinct and self._example is None:
            self._example = each_spelling[0][0]
        meets = np.ones(len(distinct), bool)
        for listed in self.lists:
            meets &= (
                np.any([listed.contains(labels) for labels in each_spelling], axis=0)
                != listed.excludes
            )
        result[present] = meets
        if self._may_be_ids and any(
            listed.excludes and listed.matches_nothing for listed in self.lists
        ):
            self._variety.append((len(set(each_spelling[0])), samples))
        return result

    def problems(self) -> Iterator[tuple[str, str]]:
        """Yield the setting of each list that cannot mean what it says, and why. Call it after the last sample."""
        if self._example is None:
            return
        for listed in self.lists:
            if problem := listed.problem():
                yield listed.setting, problem

    def blocklists(self) -> Iterator[tuple[str, str | None]]:
        """Yield the setting of each blocklist, with a refusal if it blocks nothing. Call it after the last sample.

        A list of classes, such as languages, may well have none that occurs, and is then not among them.
        """
        if self._example is None:
            return
        are_keys = (
            self._is_key or sum(2 * labels - samples for labels, samples in self._variety) > 0
        )  # most differ
        for listed in self.lists:
            if not listed.excludes:
                continue
            if not listed.matches_nothing:
                yield listed.setting, None
            elif are_keys or listed.setting == "not_in_file":
                yield listed.setting, listed.blocks_nothing_message(self._example)


class Splitter:
    """Numbers the subsets of a `split_by` as their values come. Several threads may use it at once."""

    def __init__(self, settings: SubsetSettings) -> None:
        self.labels: dict[str, int] = {}
        self._lock = threading.Lock()
        by_aspect = settings.split_by == "aspect"
        self._nearest = (
            functools.lru_cache(2**16)(AspectBuckets(settings.aspect).nearest)
            if by_aspect
            else None
        )

    def codes(self, *found: Values) -> NDArray[np.int32]:
        """The number of each sample's subset, from the values of its `split_paths`."""
        if self._nearest is None:
            return found[0].mapped(
                lambda own: self._numbered([None if one is None else label(one) for one in own])
            )
        if len(found) == 1:
            return found[0].mapped(
                lambda sizes: self._numbered([self._bucket(*size or (0, 0)) for size in sizes])
            )
        return self._numbered(list(map(self._bucket, *(side.numbers().tolist() for side in found))))

    def _bucket(self, height: float, width: float) -> str | None:
        assert self._nearest is not None
        return self._nearest(height, width) if 0 < height < np.inf and 0 < width < np.inf else None

    def _numbered(self, labels: list[str | None]) -> NDArray[np.int32]:
        with self._lock:
            known = self.labels
            return np.array(
                [LACKS if own is None else known.setdefault(own, len(known)) for own in labels],
                np.int32,
            )
