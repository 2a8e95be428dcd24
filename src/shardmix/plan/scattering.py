"""Scatters the batches of a subset in buckets, so that one block of batches holds many places.

A block of such a subset must hold several batches of every bucket, so a window may have room for
only two or three. To mix more places than that, the samples are first cut into short runs, and the
runs of each chain of neighbouring shards are permuted, anew in each pass. The buckets are then cut
into batches, and those are lined up, as if the samples were stored in that order. A chain keeps
its number of samples in each bucket, and so its batches.
"""

from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from shardmix.plan.randomness import permutation
from shardmix.util.arrays import Ints, ceil_div, find_runs, places_by_value, starts_of

MOST_CELLS = 2**16  # runs times buckets in one chain. Runs are made longer to keep to it
_CACHED_CHAINS = 16


class _Chain(NamedTuple):
    """The permuted runs of one chain. A cell is the samples that one bucket has in one run."""

    run_count: int
    cell_starts: Ints  # by bucket and then by permuted run: the number of the cell's first place
    shifts: Ints  # how far the cell's samples are from its places
    sizes: Ints  # how many samples the cell has


class Scattering:
    """Maps a subset's batches, and the places in its buckets, to those of the permuted order.

    A place is numbered as the sample that it holds in stored order.

    Args:
        stored: Each sample's number in the catalog. They rise within a bucket.
        bucket_starts: Each bucket's first sample, followed by the total.
        batch_places: The first place of each batch, and its number of places.
        chain_starts: The first stored sample of each chain, followed by the total.
        chain_batches: The number of batches that end in each chain.
    """

    def __init__(
        self,
        stored: NDArray[Any],
        bucket_starts: Ints,
        batch_places: tuple[Ints, Ints],
        chain_starts: Ints,
        chain_batches: Ints,
    ) -> None:
        self._stored = stored
        self._bucket_starts = bucket_starts.tolist()
        self._first_places, self._place_counts = batch_places
        self._chain_starts = chain_starts
        self._first_batches = starts_of(chain_batches)
        self._chains: LRUCache[tuple[int, int, int], _Chain] = LRUCache(_CACHED_CHAINS)

    def batches_at(self, items: Ints, key: int, run: int) -> Ints:
        """Return the batches that stand at some numbers of the line, in the pass with this key."""
        batches = np.empty_like(items)
        chains, in_chain = find_runs(self._first_batches, items)
        for number, rows in places_by_value(chains):
            chain = self._chain(number, key, run)
            first, stop = self._first_batches[number : number + 2]
            last_places = self._first_places[first:stop] + self._place_counts[first:stop] - 1
            cells = find_runs(chain.cell_starts, last_places)[0]
            last_stored = self._stored[last_places + chain.shifts[cells]]
            line = np.lexsort((last_stored, cells % chain.run_count))
            batches[rows] = first + line[in_chain[rows]]
        return batches

    def samples_at(self, places: Ints, key: int, run: int) -> Ints:
        """Return the samples at some places, in the pass with this key and with runs this long."""
        samples = places.copy()
        chains = find_runs(self._chain_starts, self._stored[places].astype(np.int64))[0]
        for number, rows in places_by_value(chains):
            chain = self._chain(number, key, run)
            samples[rows] += chain.shifts[find_runs(chain.cell_starts, places[rows])[0]]
        return samples

    def item_of(self, batch: int, key: int, run: int) -> int:
        """Undo `batches_at` for one batch."""
        number = find_runs(self._first_batches, batch)[0]
        items = np.arange(*self._first_batches[number : number + 2].tolist())
        return int(items[self.batches_at(items, key, run) == batch][0])

    def place_of(self, sample: int, key: int, run: int) -> int:
        """Undo `samples_at` for one sample."""
        number = find_runs(self._chain_starts, int(self._stored[sample]))[0]
        chain = self._chain(int(number), key, run)
        by_cell = sample - chain.shifts
        index = by_cell - chain.cell_starts
        return int(by_cell[(index >= 0) & (index < chain.sizes)][0])

    def _chain(self, number: int, key: int, run: int) -> _Chain:
        chain = self._chains.get((number, key, run))
        if chain is None:
            chain = self._chains[number, key, run] = self._permute_runs(number, key, run)
        return chain

    def _permute_runs(self, number: int, key: int, run: int) -> _Chain:
        start, stop = self._chain_starts[number : number + 2].tolist()
        buckets = list(zip(self._bucket_starts, self._bucket_starts[1:]))
        run = max(run, ceil_div((stop - start) * len(buckets), MOST_CELLS))
        edges = np.append(np.arange(start, stop, run), stop).astype(self._stored.dtype)
        # By bucket: its first sample in each run, followed by its first after the chain.
        firsts = np.array(
            [first + self._stored[first:last].searchsorted(edges) for first, last in buckets]
        )

        order = permutation(key, number, len(edges) - 1)
        sizes = np.diff(firsts, axis=1)[:, order]
        cell_starts = firsts[:, :1] + sizes.cumsum(axis=1) - sizes
        shifts = firsts[:, order] - cell_starts
        return _Chain(len(order), cell_starts.ravel(), shifts.ravel(), sizes.ravel())
