"""What `where` and `split_by` make of a sample's values."""

import functools
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog import values
from shardmix.catalog.aspects import AspectBuckets
from shardmix.catalog.keys import KeyTable, hashes_of
from shardmix.catalog.value_arrays import Values
from shardmix.config.conditions import Condition
from shardmix.config.subset import SubsetSettings
from shardmix.config.values import label
from shardmix.util.arrays import Bools

LACKS, FAILS, MEETS = -1, 0, 1  # a sample's verdict. `Splitter` gives LACKS too


def split_paths(settings: SubsetSettings) -> tuple[str, ...]:
    if settings.split_by == "aspect":
        return settings.aspect.size_from or (values.IMAGE_SIZE,)
    return (settings.split_by,) if settings.split_by else ()


def verdicts(condition: Condition, listed: KeyTable | None, found: Values) -> NDArray[np.int8]:
    """Whether each sample meets a condition. `listed` has the values of its `in_file`."""

    def by_label(distinct: list[Any]) -> NDArray[np.int8]:
        labels = distinct if set(map(type, distinct)) == {str} else list(map(label, distinct))
        meets: Bools = listed.find(hashes_of(labels)) >= 0 if listed else np.ones(len(labels), bool)
        for named, wanted in ((condition.among, True), (condition.not_in, False)):
            if named is not None:
                meets &= np.fromiter(map(named.__contains__, labels), bool, len(labels)) == wanted
        lacks = np.array([value is None for value in distinct], bool) if labels is not distinct else False
        return np.where(lacks, LACKS, meets).astype(np.int8)

    limits = (condition.min, condition.max, condition.above, condition.below)
    comparisons = (np.greater_equal, np.less_equal, np.greater, np.less)
    bounds = [(compare, limit) for compare, limit in zip(comparisons, limits) if limit is not None]
    has_labels = listed or condition.among is not None or condition.not_in is not None
    result = found.mapped(by_label) if has_labels or not bounds else np.full(len(found), MEETS, np.int8)
    if bounds:
        numbers = found.numbers()
        for compare, limit in bounds:
            result[~compare(numbers, limit)] = FAILS
        result[np.isnan(numbers)] = LACKS
    return result


class Splitter:
    """Numbers the subsets of a `split_by` as their values come. Several threads may use it at once."""

    def __init__(self, settings: SubsetSettings) -> None:
        self.labels: dict[str, int] = {}
        self._lock = threading.Lock()
        by_aspect = settings.split_by == "aspect"
        self._nearest = functools.lru_cache(2**16)(AspectBuckets(settings.aspect).nearest) if by_aspect else None

    def codes(self, *found: Values) -> NDArray[np.int32]:
        """The number of each sample's subset, from the values of its `split_paths`."""
        if self._nearest is None:
            return found[0].mapped(lambda own: self._numbered([None if one is None else label(one) for one in own]))
        if len(found) == 1:
            return found[0].mapped(lambda sizes: self._numbered([self._bucket(*size or (0, 0)) for size in sizes]))
        return self._numbered(list(map(self._bucket, *(side.numbers().tolist() for side in found))))

    def _bucket(self, height: float, width: float) -> str | None:
        assert self._nearest is not None
        return self._nearest(height, width) if 0 < height < np.inf and 0 < width < np.inf else None

    def _numbered(self, labels: list[str | None]) -> NDArray[np.int32]:
        with self._lock:
            known = self.labels
            return np.array([LACKS if own is None else known.setdefault(own, len(known)) for own in labels], np.int32)
