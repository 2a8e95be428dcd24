"""Items that are the samples themselves."""

from collections.abc import Callable

import numpy as np

from shardmix.mixture.items.base import Items, ItemShape
from shardmix.plan.shuffle import ShuffleSizes
from shardmix.util.arrays import Ints, ceil_div, ranges, starts_of

_MEASURED_BLOCKS = 255


class Samples(Items):
    """Each item is one selected sample, in stored order."""

    are_samples = True

    def _shape(self) -> ItemShape:
        return ItemShape(self.selected.counts, block_lengths=self._block_lengths)

    def with_blocks_near(self, window: int, block: float) -> ShuffleSizes:
        """Make a block end with a unit of decoding or a sample's entries, if there are any."""
        step = self.catalog.decode_unit.block_step
        if self.selected.entries_per_sample > 1:
            step = max(step, 1)
        if not step:
            return ShuffleSizes(window, max(1, int(block)))
        measured = max(1, block, self.min_block_of_entries(parted_samples=1))
        density = self._density_in_blocks(int(measured))
        run = max(1, int(block / density) // step) * step
        run = min(run, int(self.catalog.rows["count"].max()))
        return ShuffleSizes(window, max(1, int(run * density)), run)

    def _density_in_blocks(self, block: int) -> float:
        """Return the share of the stored samples that is selected, within a usual block.

        A selection from sorted data is dense where it lies, however little of the data it is.
        """
        selected = self.selected
        if selected.is_whole or selected.size <= block:
            return self.items_per_stored_sample
        firsts = np.arange(_MEASURED_BLOCKS) * (selected.size - block) // _MEASURED_BLOCKS
        spans = selected.stored(firsts + block) - selected.stored(firsts)
        return block / max(1.0, float(np.median(spans)))  # a span may lie within a sample's entries

    def _block_lengths(self, shards: Ints, run: int) -> Ints:
        """Cut some shards after every `run` stored samples, and count the selected ones."""
        selected = self.selected
        if not selected.is_whole:  # its counts leave out the shards that have none
            first_selected = selected.stored(starts_of(selected.counts)[shards])
            shards = self.catalog.locate(first_selected)[0]
        shard_starts = self.catalog.starts[shards]
        shard_stops = self.catalog.starts[shards + 1]
        block_counts = ceil_div(shard_stops - shard_starts, run)
        starts = shard_starts.repeat(block_counts) + ranges(0, block_counts) * run
        stops = np.minimum(starts + run, shard_stops.repeat(block_counts))
        return selected.count_below(stops) - selected.count_below(starts)

    def fingerprint(self, shards: Ints | None = None) -> str:
        return self._samples_fingerprint(shards)

    def describe_change(self, is_saved: Callable[[str], bool]) -> str:
        if self.selected.is_whole:
            return "has other shard counts"
        if self.selected.entries_per_sample > 1:
            return "has another selection of samples, or other counts for expand"
        return "has another selection of samples"

    def counts_in_catalog(self) -> Ints:
        return self.selected.counts_in(self.catalog)

    def plan_shards(self, shards: Ints) -> Ints:
        if self.selected.is_whole:
            return shards
        # The counts of a selection leave out the shards that have none of its samples.
        shards_with_samples = np.flatnonzero(self.counts_in_catalog())
        return np.flatnonzero(np.isin(shards_with_samples, shards))
