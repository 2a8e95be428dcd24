"""Gives a subset the items of its first pass under `after`: those of its unused samples.

They are a second `Items` of the same kind, since rows are packed and batches are cut anew. Whatever
they deliver has the numbers of the whole subset's samples, so reading knows nothing of them.
"""

from collections.abc import Callable

import numpy as np

from shardmix.mixture.items.base import Items, ItemShape
from shardmix.mixture.items.samples import Samples
from shardmix.mixture.items.used_samples import UsedSamples
from shardmix.util.arrays import Ints, counted_to, find_runs, starts_of
from shardmix.util.bitmap import Bitmap, RankedBitmap


def leave_out(
    items: Items,
    used: UsedSamples | None,
    only: Callable[[RankedBitmap], Items | None] | None = None,
) -> None:
    """Set `items.unused`, if any of their samples is used.

    Args:
        items: The items of a subset's whole passes.
        used: What the earlier run has used of its catalog.
        only: Makes the items of only some of the samples, or gives None if those make no item.
            Items that are samples need no such function.
    """
    if used is None:
        return
    selected = items.selected
    unused = Bitmap(selected.size)
    for samples in counted_to(selected.size):
        unused.add_flagged(int(samples[0]), ~used.contains(items, samples))
    kept = unused.ranked()
    if kept.count < selected.size:
        keep_only(items, kept, only)


def keep_only(
    items: Items, kept: RankedBitmap, only: Callable[[RankedBitmap], Items | None] | None
) -> None:
    """Set `items.unused` to the items of these samples. `leave_out` explains `only`."""
    if only is None:
        items.unused = _UnusedSamples(items, kept)
    else:
        no_items = _UnusedSamples(items, Bitmap(items.selected.size).ranked())
        items.unused = only(kept) or no_items


class _UnusedSamples(Samples):
    """Each item is one of the `kept` samples of some other items, in stored order."""

    kept: RankedBitmap

    def __init__(self, whole: Items, kept: RankedBitmap) -> None:
        super().__init__(whole.catalog, whole.selected)
        self.kept = kept
        self._shard_starts = starts_of(whole.selected.counts)
        self._counts = np.diff(kept.count_below(self._shard_starts))
        self._shards = np.flatnonzero(self._counts)  # the plan is told only of these

    def _shape(self) -> ItemShape:
        return ItemShape(self._counts[self._shards], block_lengths=self._block_lengths)

    def _block_lengths(self, shards: Ints, run: int) -> Ints:
        """Cut some shards where a whole pass does, and count the kept samples."""
        shards = self._shards[shards]
        lengths = super()._block_lengths(shards, run)
        in_line = starts_of(lengths)[:-1]
        shard, in_shard = find_runs(starts_of(self.selected.counts[shards])[:-1], in_line)
        starts = self._shard_starts[shards[shard]] + in_shard
        return self.kept.count_below(starts + lengths) - self.kept.count_below(starts)
