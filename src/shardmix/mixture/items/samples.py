"""Items that are the samples themselves."""

from collections.abc import Callable

import numpy as np

from shardmix.mixture.items.base import Items, ItemShape
from shardmix.util.arrays import Ints


class Samples(Items):
    """Each item is one selected sample, in stored order."""

    are_samples = True

    def _shape(self) -> ItemShape:
        return ItemShape(self.selected.counts)

    def fingerprint(self, shards: Ints | None = None) -> str:
        return self._samples_fingerprint(shards)

    def describe_change(self, is_saved: Callable[[str], bool]) -> str:
        if self.selected.samples is None:
            return "has other shard counts"
        return "has another selection of samples"

    def counts_in_catalog(self) -> Ints:
        return self.selected.counts_in(self.catalog)

    def plan_shards(self, shards: Ints) -> Ints:
        if self.selected.samples is None:
            return shards
        # The counts of a selection leave out the shards that have none of its samples.
        shards_with_samples = np.flatnonzero(self.counts_in_catalog())
        return np.flatnonzero(np.isin(shards_with_samples, shards))
