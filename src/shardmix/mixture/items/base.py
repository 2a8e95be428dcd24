"""The contract between a subset's items and the code that plans, reads, saves and reports them."""

import enum
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.sample_set import SampleSet
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer
from shardmix.plan.pools import Contents, Filler
from shardmix.plan.shuffle import Order, ShuffleSizes
from shardmix.plan.spec import without_clock
from shardmix.util.arrays import Ints, find_runs, starts_of
from shardmix.util.bitmap import RankedBitmap

# A substitute from a sequential shard is one of its first samples, which are cheap to reach.
_SUBSTITUTES_NEAR_START = 256

_SAMPLES_FOR_EACH_CUT = 6  # a block has so many, where a cut parts the entries of one

ReportRow = dict[str, Any]  # one subset's figures in the report of `plan`


class Entry(enum.Enum):
    """What one entry of a delivered batch is. All subsets of a mix have the same."""

    SAMPLE = enum.auto()
    ROW_OF_SAMPLES = enum.auto()
    ROW_OF_TOKENS = enum.auto()


class ItemShape(NamedTuple):
    """What the plan needs to know of some items. `SubsetSpec` explains the fields that it has."""

    counts: Ints
    samples_per_item: float = 1
    item_span: int = 0
    overlap: int = 0  # so many neighbouring items have their samples among each other
    block_lengths: Callable[[Ints, int], Ints] | None = None
    places_per_step: Callable[[bool, int], int] = without_clock
    samples_in_pass: int | None = None
    row_length: int = 0
    batch_size: int | None = None  # the items in a batch, if that is not for the user to say
    read_factor: float = 1  # the size of the samples that are read, over that of the mean sample


class FillerTools(NamedTuple):
    """What the fillers of one stream share."""

    lengths_of: Callable[[Catalog, str], Lengths]  # opens a catalog's lengths in an edition
    cache: LRUCache[Hashable, Contents]  # for what takes work to find, under keys of their choice


class Items(ABC):
    """The items of one subset: what a pass goes through, and what a saved state counts.

    The plan gives items and their places in a pass. An `Expander` then replaces those that are not
    samples, with the help of `open_filler`.

    The defaults here are for items that each lie in one shard.

    Attributes:
        catalog: The subset's shards.
        selected: The samples that the items are made of. A sample's number is its index there.
        unused: The items of the first pass, if an earlier run has used some of the samples.
            unused.py makes them.
        kept: In those items, the numbers of the samples that they are made of.
    """

    entry = Entry.SAMPLE
    are_samples = False  # whether an item is just one sample
    can_add_shards = True  # whether an unfinished pass can go on when the subset has more shards
    expands_by_reading = False  # whether its filler needs stored data
    isolates = False  # whether an entry has several documents, which a model must keep apart
    splits_documents = False  # whether several items may each have a piece of one sample
    lengths_edition: str | None = None  # that of the lengths, if those are read again later
    token_fields: Sequence[str] = ()  # the fields whose token ids are copied into a batch's arrays
    why_no_substitute = "were corrupt too"  # said of the candidates, if none would do
    unused: "Items | None" = None
    kept: RankedBitmap | None = None

    def __init__(self, catalog: Catalog, selected: SampleSet) -> None:
        self.catalog = catalog
        self.selected = selected

    # Planning

    @functools.cached_property
    def shape(self) -> ItemShape:
        """The counts of the items, and how they may be shuffled."""
        return self._shape()

    @abstractmethod
    def _shape(self) -> ItemShape: ...

    @property
    def items_per_stored_sample(self) -> float:
        return int(self.shape.counts.sum()) / int(self.catalog.starts[-1])

    def min_window(self, reads_ahead: bool) -> int:
        """Return the smallest shuffle window, given whether a reader must hold the whole of it."""
        return 1

    def min_uncut_block(self, reads_ahead: bool) -> int:
        """Return the shortest block, if blocks are cut anywhere.

        A reader that reads ahead wastes about the `ItemShape.overlap` at each cut.
        """
        return max(1, self.shape.overlap * (6 if reads_ahead else 1))

    def min_block_of_entries(self, parted_samples: int) -> float:
        """Return the shortest block under `expand`, if its end parts the entries of some samples.

        Each of those is read for both blocks. Without `expand` the result is 0.
        """
        entries = self.selected.entries_per_sample
        if entries == 1:
            return 0
        return _SAMPLES_FOR_EACH_CUT * parted_samples * entries / self.shape.samples_per_item

    @abstractmethod
    def with_blocks_near(self, window: int, block: float) -> ShuffleSizes:
        """Return the sizes nearest to these at which the items are cheap to read."""

    # Reading

    def of_order(self, order: Order) -> "Items":
        """Return the items that an order of their subset shuffles: these, or the `unused` ones."""
        return self.unused if order.of_unused and self.unused else self

    def open_filler(self, tools: FillerTools) -> Filler | None:
        """Return what gives the items' samples to one thread, or None if `are_samples`."""
        return None

    def substitute(self, key: int, failed: int, sequential: bool) -> int:
        """Return a random sample that could take the place of one that has failed.

        Args:
            key: 64 random bits.
            failed: The number of the sample that has failed.
            sequential: Whether shards are read from their start.
        """
        counts = self.selected.counts
        sample = key % self.selected.size
        if not sequential:
            return sample
        shard, index = find_runs(starts_of(counts), sample)
        near_start = min(self._substitutes_near_start, int(counts[shard]))
        return sample - int(index) + (key >> 32) % near_start

    @property
    def _substitutes_near_start(self) -> int:
        return round(_SUBSTITUTES_NEAR_START * self.selected.entries_per_sample)

    def can_replace(self, sample: int, piece: Ints, tools: FillerTools) -> bool:
        """Return whether a sample may be the substitute in a row of `Batches.pieces`."""
        return True

    def numbers_of(self, stored: int) -> list[int]:
        """Return a stored sample's numbers in `selected`: none, one, or one for each entry."""
        bounds = self.numbers_from(np.array([stored, stored + 1]))
        return [number for first, stop in bounds for number in range(first, stop)]

    def numbers_from(self, bounds: Ints) -> Iterator[Ints]:
        """Yield the number of the first sample at or after each of some stored numbers.

        There is an array for each bucket, or else just one.
        """
        yield self.selected.count_below(bounds)

    def entries_of(self, samples: Ints) -> Ints:
        """Return which entry of its stored sample each of some samples is."""
        return samples - self.selected.count_below(self.selected.stored(samples))

    def value_of(self, sample: int) -> int:
        """Return the index of a sample's value of `split_by`, among those that these items have."""
        return 0

    # Reports

    def value_shares(self) -> list[float]:
        """Return the share of the items that each of those values has."""
        return [1.0]

    def describe(self, row: ReportRow) -> list[ReportRow]:
        """Restate a row of the report, which counts items, for each value in the user's terms."""
        return [row]

    def describe_piece(self, piece: Ints) -> dict[str, int]:
        """Return what a traced step shows of a row of `Batches.pieces`."""
        return {}

    # Saved states

    @abstractmethod
    def fingerprint(self, shards: Ints | None = None) -> str:
        """Return a hash of which samples the items have. Saved states hold it.

        Args:
            shards: If given, hash the items as they were when the catalog had only these shards.
        """

    @property
    def kept_digest(self) -> str | None:
        """If these are `unused` items, a hash of what they are made of."""
        return self.kept.digest if self.kept else None

    def recorded(self) -> dict[str, Any]:
        """Return what recording.py needs beside `selected` to make these items again."""
        return {}

    def saved_settings(self) -> dict[str, str]:
        """Return the settings that these items were made by, which a history tells them by."""
        return {}

    def raw_fingerprint(
        self, tokenizer: Tokenizer | None, shards: Ints | None = None
    ) -> str | None:
        """Return the other fingerprint that states from before exact lengths have, if any."""
        return None

    def is_alike_with(self, one: Lengths, other: Lengths, shards: Ints | None) -> bool:
        """Return whether two sources of lengths are known to give the same items in some shards."""
        return one.values == other.values

    @abstractmethod
    def describe_change(self, is_saved: Callable[[str], bool]) -> str:
        """Say what has changed if the fingerprint differs while the shards are the same.

        Args:
            is_saved: Tells whether a fingerprint is the state's, so that a guess can be tested.
        """

    def counts_in_catalog(self) -> Ints:
        """Return the number of items in each shard of the catalog, if `can_add_shards`."""
        return self.shape.counts

    def plan_shards(self, shards: Ints) -> Ints:
        """Return the indices into `ItemShape.counts` of some shards of the catalog."""
        return shards

    def _samples_fingerprint(self, shards: Ints | None) -> str:
        """Hash the samples, numbered as a catalog of only these shards would number them."""
        if shards is None:
            return self.selected.digest
        return self.selected.in_shards(self.catalog, shards).digest
