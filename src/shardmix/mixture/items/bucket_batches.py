"""Items that are whole batches, each from one bucket. plan/buckets.py shuffles and fills them."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.sample_set import ListedSamples
from shardmix.catalog.selecting.selection import Selection
from shardmix.mixture.items.base import (
    FillerTools,
    Items,
    ItemShape,
    ReportRow,
)
from shardmix.mixture.items.length_buckets import sort_into_buckets
from shardmix.mixture.items.lengths import LengthScan, LengthTotals
from shardmix.mixture.items.used_samples import entry_ids, samples_of
from shardmix.plan.buckets import BucketFiller, BucketTable, places_per_step
from shardmix.plan.scattering import Scattering
from shardmix.plan.shuffle import ShuffleSizes
from shardmix.storage.storage import digest
from shardmix.util.arrays import Ints, find_runs, places_by_value, starts_of
from shardmix.util.bitmap import RankedBitmap

# The plan takes this many shards for one, so that they stay in their order. A batch may begin in
# the shard before the one that it ends in.
_CHAINED_SHARDS = 16
# A window has this many batches of each bucket where that takes no memory. The ranks can then
# agree on a bucket more often.
_ROOMY_WINDOW_BATCHES = 32
_FEW_BLOCKS = 32  # in a window. With fewer, the batches are scattered
_SHORTEST_RUN_BYTES = 2**19  # longer than the gaps that a request reads through
_LARGEST_GUESSED_BATCH = 4096  # sizes up to this are tried against the hash in a refused state


class BucketBatches(Items):
    """Each item is a batch of one bucket. Its subclasses say what the buckets are.

    Args:
        catalog: The subset's shards.
        selected: The samples, bucket by bucket, and with counts for all shards of the catalog.
        table: The buckets and their batches.
    """

    can_add_shards = False  # all batches would be cut anew

    def __init__(self, catalog: Catalog, selected: ListedSamples, table: BucketTable) -> None:
        super().__init__(catalog, selected)
        self._table = table
        self._stored = selected.numbers  # those of the samples that the table has
        self._entries = selected.entries

    def only(self, kept: RankedBitmap, drop_last: bool) -> "BucketBatches | None":
        """Return the batches of only some samples in the same buckets, unless they make none."""
        stored = self._stored[kept.bitmap.flags(0, self.selected.size)]
        starts = kept.count_below(self._table.starts)
        table = BucketTable.build(stored, starts, self._table.batch_sizes, drop_last)
        if not len(table.bucket):
            return None
        batches = copy.copy(self)
        vars(batches).update(kept=kept, _stored=stored, _table=table)
        vars(batches).pop("shape", None)  # which is cached
        return batches

    def _shape(self) -> ItemShape:
        table = self._table
        chain = self.catalog.locate(table.last_stored)[0] // _CHAINED_SHARDS
        batch_counts = table.batch_counts[table.batch_counts > 0]
        return ItemShape(
            counts=np.bincount(chain),
            samples_per_item=table.starts[-1] / len(chain),
            # A batch of the rarest bucket is spread the widest.
            item_span=len(chain) // int(batch_counts.min()),
            overlap=len(batch_counts),
            places_per_step=places_per_step,
            samples_in_pass=int(table.delivered.sum()),
            batch_size=1,
        )

    def min_window(self, reads_ahead: bool) -> int:
        # Entries that lie in several buckets keep their sample in the buffer for a whole window.
        takes_memory = reads_ahead or self._entries is not None
        return self.shape.overlap * (1 if takes_memory else _ROOMY_WINDOW_BATCHES)

    def with_blocks_near(self, window: int, block: float) -> ShuffleSizes:
        """Make a block several batches of each bucket, and scatter those if that is too long."""
        catalog = self.catalog
        by_units = catalog.decode_unit.uncut_block * self.items_per_stored_sample
        by_overlap = self.min_uncut_block(catalog.needs_long_reads)
        by_entries = self.min_block_of_entries(parted_samples=self.shape.overlap)
        actual_block = int(max(block, by_units, by_overlap, by_entries))
        run = 0
        if not catalog.is_scanned and window < _FEW_BLOCKS * actual_block and block < actual_block:
            shortest_run = _SHORTEST_RUN_BYTES // catalog.sample_bytes
            run = max(1, shortest_run, int(block / self.items_per_stored_sample))
            actual_block *= 2  # since the runs do the mixing, and each cut wastes bytes
        return ShuffleSizes(window, min(actual_block, len(self._table.bucket)), run)

    def open_filler(self, tools: FillerTools) -> BucketFiller:
        table = self._table
        shard_starts = self.catalog.starts
        scattering = Scattering(
            stored=self._stored,
            bucket_starts=table.starts,
            batch_places=(table.first_sample, table.sample_count),
            chain_starts=np.append(shard_starts[:-1:_CHAINED_SHARDS], shard_starts[-1]),
            chain_batches=self.shape.counts,
        )
        return BucketFiller(table, scattering, self.kept)

    def substitute(self, key: int, failed: int, sequential: bool) -> int:
        """Return a random sample of the same bucket."""
        bucket = self._table.bucket_of(failed)
        start, stop = self._table.starts[bucket : bucket + 2].tolist()
        choices = min(stop - start, self._substitutes_near_start) if sequential else stop - start
        return int(start + key % choices)

    def numbers_from(self, bounds: Ints) -> Iterator[Ints]:
        return (self._first_from(bucket, bounds) for bucket in range(len(self._table.starts) - 1))

    def entries_of(self, samples: Ints) -> Ints:
        if self._entries is not None:
            return self._entries[samples].astype(np.int64)
        entries = samples.copy()
        for bucket, rows in places_by_value(find_runs(self._table.starts, samples)[0]):
            entries[rows] -= self._first_from(bucket, self.selected.stored(samples[rows]))
        return entries

    def _first_from(self, bucket: int, bounds: Ints) -> Ints:
        """Return the number of a bucket's first sample at or after each of some stored numbers."""
        start, stop = self._table.starts[bucket : bucket + 2].tolist()
        stored = self.selected.as_array(self.catalog)[start:stop]
        return start + stored.searchsorted(bounds.astype(stored.dtype))

    def fingerprint(self, shards: Ints | None = None) -> str:
        return self._fingerprint_with(self._table.batch_sizes)

    def recorded(self) -> dict[str, Any]:
        table = self._table
        return {
            "buckets": {"starts": table.starts.tolist(), "batch_sizes": table.batch_sizes.tolist()}
        }

    def _fingerprint_with(self, batch_sizes: Ints) -> str:
        return self.selected.digest + digest(self._table.starts.tolist(), batch_sizes.tolist())

    def plan_shards(self, shards: Ints) -> Ints:
        return np.arange(len(self.shape.counts))

    def _in_samples(self, row: ReportRow, size: int, delivered: int) -> ReportRow:
        """Restate a row that counts batches for `size` samples, of which a pass gives `delivered`.

        The two differ under `drop_last`.
        """
        return row | {
            "size": size,
            "shards": int(np.count_nonzero(self.selected.counts)),
            "samples_per_epoch": round(delivered * row["repeats"]),
            "coverage": row["coverage"] * delivered / size,
            "repeats": row["repeats"] * delivered / size,
        }


class SplitBatches(BucketBatches):
    """The buckets are the values of a `split_by`, which then share one pass and their reads."""

    def __init__(
        self, catalog: Catalog, selection: Selection, batch_size: int, drop_last: bool
    ) -> None:
        samples = selection.all_samples(catalog)
        values = list(selection.by_value.values())
        starts = starts_of([value.size for value in values])
        batch_sizes = np.full(len(values), batch_size)
        table = BucketTable.build(samples, starts, batch_sizes, drop_last)
        counts = np.sum([value.counts_in(catalog) for value in values], axis=0)
        stored = sum(value.size / value.entries_per_sample for value in values)
        selected = ListedSamples(counts, samples, entries_per_sample=len(samples) / stored)
        super().__init__(catalog, selected, table)

    def value_of(self, sample: int) -> int:
        return self._table.bucket_of(sample)

    def value_shares(self) -> list[float]:
        return (self._table.batch_counts / len(self._table.bucket)).tolist()

    def describe(self, row: ReportRow) -> list[ReportRow]:
        sizes = np.diff(self._table.starts).tolist()
        rows = []
        for share, size, delivered in zip(self.value_shares(), sizes, self._table.delivered):
            value_row = self._in_samples(row, size, int(delivered))
            for column in ("asked_share", "planned_share", "runs_out_first"):
                value_row[column] *= share
            rows.append(value_row)
        return rows

    def describe_change(self, is_saved: Callable[[str], bool]) -> str:
        sizes = self._table.batch_sizes
        for size in range(1, _LARGEST_GUESSED_BATCH + 1):
            if is_saved(self._fingerprint_with(np.full_like(sizes, size))):
                return f"had the batch_size {size} and now has {sizes[0]}"
        return "has other samples in the values of its split_by"


class LengthBatches(BucketBatches):
    """The buckets are ranges of lengths, for `batching: by_length`.

    Each bucket has the largest batch size at which its longest samples fit the budget.

    Args:
        scan: The subset's lengths. Its limit is the budget.
        buckets: The number of buckets, or their upper edges.
        max_batch_size: The most samples in a batch.
        drop_last: Whether each bucket's short batch is left out.
    """

    def __init__(
        self, scan: LengthScan, buckets: int | Sequence[float], max_batch_size: int, drop_last: bool
    ) -> None:
        compute = functools.partial(sort_into_buckets, scan, buckets, max_batch_size, drop_last)
        facts, samples = scan.cached(compute, buckets, max_batch_size, drop_last)
        entries = None
        if scan.differs_by_entry:
            stored = samples_of(samples)
            entries = (samples - entry_ids(stored, 0)).astype(np.uint32)
            samples = stored.astype(np.min_scalar_type(scan.catalog.starts[-1]))
        self._buckets: list[dict[str, Any]] = facts["buckets"]
        sizes = np.array([bucket["samples"] for bucket in self._buckets], np.int64)
        batch_sizes = np.array([bucket["batch_size"] for bucket in self._buckets], np.int64)
        table = BucketTable.build(samples, starts_of(sizes), batch_sizes, drop_last)
        counts = np.array(facts["counts"], np.int64)
        entries_per_sample = scan.selected.entries_per_sample
        selected = ListedSamples(
            counts, samples, entries=entries, entries_per_sample=entries_per_sample
        )
        super().__init__(scan.catalog, selected, table)

        lengths = np.array([bucket["length"] for bucket in self._buckets])
        # This is an expected value, since chance decides which samples drop_last leaves out.
        delivered = float(lengths @ (table.delivered / sizes))
        self.totals = LengthTotals(
            samples=len(samples),
            lacking=facts["lacking"],
            dropped=facts["dropped"],
            length=float(lengths.sum()),
            delivered=delivered,
            fill=delivered / max(1, len(table.bucket)) / scan.rules.limit,
            padding=facts["padding"],
            first_lost=min(facts["refused_lacks"], default=None),
        )

    def describe(self, row: ReportRow) -> list[ReportRow]:
        row = self.totals.added_to(row) | {"buckets": self._buckets}
        return [self._in_samples(row, self.totals.samples, int(self._table.delivered.sum()))]

    def describe_change(self, is_saved: Callable[[str], bool]) -> str:
        # The state has one hash of the buckets, and none of the settings that made them.
        return (
            "has other buckets of lengths. Set length, batch_budget and buckets as they were when "
            "the state was saved"
        )
