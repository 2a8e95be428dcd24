"""Assigns samples to the subsets of `split_by`."""

import functools
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.selecting.aspects import AspectBuckets
from shardmix.catalog.selecting.values import SampleValue, Values, value_of
from shardmix.catalog.selecting.values.pictures import IMAGE_SIZE, PictureSize
from shardmix.catalog.selecting.where.conditions import LACKS
from shardmix.config.subset import SubsetSettings, choices_in
from shardmix.config.values import label

_CACHED_SIZES = 2**16


def split_paths(settings: SubsetSettings) -> tuple[str, ...]:
    """Return the paths of the values that `split_by` goes by, as the settings name them."""
    if settings.split_by == "aspect":
        return settings.aspect.size_from or (IMAGE_SIZE,)
    return (settings.split_by,) if settings.split_by else ()


def split_values(settings: SubsetSettings) -> tuple[str | None, tuple[SampleValue, ...]]:
    """Return the join that has the values of `split_by`, or None for the subset, and the values."""
    paths = split_paths(settings)
    if not paths:
        return None, ()
    names_a_picture = settings.split_by == "aspect" and len(settings.aspect.size_from or ()) == 1
    if names_a_picture:
        sources = [settings.source_of(choice) for choice in choices_in(paths[0])]
        join, _ = sources[0]
        return join, (PictureSize([field for source, field in sources if source == join]),)
    joins, values = zip(*(value_of(settings, path) for path in paths))
    return joins[0], values


class Splitter:
    """Numbers the subsets of a `split_by` as their values turn up. It is thread-safe."""

    def __init__(self, settings: SubsetSettings) -> None:
        self.code_of_label: dict[str, int] = {}
        self._lock = threading.Lock()
        self._by_aspect = settings.split_by == "aspect"
        self._nearest = functools.lru_cache(_CACHED_SIZES)(AspectBuckets(settings.aspect).nearest)

    def codes(self, *values: Values) -> NDArray[np.int32]:
        """Return the number of each sample's subset, or `LACKS`, given its `split_values`."""
        if not self._by_aspect:
            return values[0].map_distinct(self._codes_of_values)
        if len(values) == 1:
            return values[0].map_distinct(self._codes_of_sizes)
        heights, widths = (side.numbers().tolist() for side in values)
        return self._codes_of_labels(list(map(self._bucket, heights, widths)))

    def _codes_of_values(self, values: list[Any]) -> NDArray[np.int32]:
        return self._codes_of_labels([None if value is None else label(value) for value in values])

    def _codes_of_sizes(self, sizes: list[Any]) -> NDArray[np.int32]:
        return self._codes_of_labels([self._bucket(*size) if size else None for size in sizes])

    def _bucket(self, height: float, width: float) -> str | None:
        is_size = 0 < height < np.inf and 0 < width < np.inf
        return self._nearest(height, width) if is_size else None

    def _codes_of_labels(self, labels: list[str | None]) -> NDArray[np.int32]:
        known = self.code_of_label
        with self._lock:
            codes = [
                LACKS if name is None else known.setdefault(name, len(known)) for name in labels
            ]
        return np.array(codes, np.int32)
