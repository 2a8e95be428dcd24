"""Writes down a subset's items as plain data, and makes them again without their settings.

A run's history needs that for the plans of earlier mixes, which `adapt` or `after` may have given
other shards, selections, rows or buckets. Such items serve only for planning, and are never read.

The documents' lengths would take too much room. So rows are packed from those that the present mix
gives, and each group is checked against the hash that its lengths had.
"""

import base64
import functools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.entries import ExpandedSamples
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.sample_set import (
    AllSamples,
    ListedSamples,
    Runs,
    SampleRuns,
    SampleSet,
)
from shardmix.config.lengths import Fit, Pack, TooLong
from shardmix.config.model import Model, checked
from shardmix.config.values import Count, Whole
from shardmix.errors import StateError
from shardmix.mixture.items.base import Items
from shardmix.mixture.items.bucket_batches import BucketBatches
from shardmix.mixture.items.cut_rows import DocumentRows
from shardmix.mixture.items.lengths import LengthRules, LengthScan
from shardmix.mixture.items.packed_rows import Group, PackedRows
from shardmix.mixture.items.samples import Samples
from shardmix.mixture.items.stretch_rows import StretchRows
from shardmix.mixture.items.unused import keep_only
from shardmix.plan.buckets import BucketTable
from shardmix.util.arrays import ceil_div, starts_of
from shardmix.util.bitmap import Bitmap, RankedBitmap
from shardmix.util.compact import pack_columns, unpack_columns

_SAMPLES_AT_ONCE = 2**22


class _Selection(Model):
    """A `SampleSet`. With no key at all, it has every sample of the catalog."""

    counts: str | None = None
    steps: list[str] = []  # from each stored number to the next, in some packed columns
    runs: str | None = None  # the gaps before them and their lengths
    entries: list[str] = []  # how many each sample has, in some packed columns
    of: "_Selection | None" = None  # the set that has those runs or those samples


class _Buckets(Model):
    starts: list[Whole]
    batch_sizes: list[Count]


class _Rows(Model):
    length: Count
    too_long: TooLong
    fit: Fit = "best"
    of_samples: bool = False
    repacks: bool = True
    totals: dict[str, int | float | list[int]]
    groups: str
    multiple: Count = 1


class ItemsRecord(Model):
    """The keys of a line of items. Those that have neither `buckets` nor `rows` are samples."""

    shards: str  # the id of their line
    values: list[str]  # the names that batches give the subset
    selected: _Selection
    drop_last: bool
    buckets: _Buckets | None = None
    rows: _Rows | None = None
    unused: str | None = None  # under `after`, a bitmap of the samples of the first pass
    unused_rows: _Rows | None = None
    tokens: str | None = (
        None  # of rows that are cut from stretches, as the gaps and lengths of runs
    )
    unused_tokens: str | None = None


def record_items(items: Items) -> dict[str, Any]:
    """Return those keys of an `ItemsRecord` that the items themselves know."""
    record = {"selected": _record_selection(items.selected), **items.recorded()}
    if items.unused and items.unused.kept:
        record["unused"] = base64.b64encode(zlib.compress(items.unused.kept.bitmap.packed)).decode()
        if rows := items.unused.recorded().get("rows"):
            record["unused_rows"] = rows
    return record


def _record_selection(selected: SampleSet) -> dict[str, Any]:
    if selected.is_whole:
        return {}
    if isinstance(selected, SampleRuns):  # which may have billions of samples
        packed = pack_columns(*selected.runs.as_gaps())
        return {"runs": packed, "of": _record_selection(selected.base)}
    if isinstance(selected, ExpandedSamples):
        firsts = range(0, selected.base.size, _SAMPLES_AT_ONCE)
        parts = (selected.starts[first : first + _SAMPLES_AT_ONCE + 1] for first in firsts)
        entries = [pack_columns(np.diff(starts).astype(np.int64)) for starts in parts]
        return {"entries": entries, "of": _record_selection(selected.base)}
    steps = []
    for start in range(0, selected.size, _SAMPLES_AT_ONCE):
        stored = selected.stored(np.arange(start, min(start + _SAMPLES_AT_ONCE, selected.size)))
        steps.append(pack_columns(stored[:1], np.diff(stored)))
    return {"counts": pack_columns(selected.counts), "steps": steps}


def restore_items(record: ItemsRecord, catalog: Catalog, lengths: Callable[[], Lengths]) -> Items:
    """Return the items of a record.

    Args:
        record: The record.
        catalog: The shards that they had.
        lengths: Returns the lengths of those shards' samples. It is called only for packed rows.
    """
    if record.tokens is not None:
        return _restore_stretch_rows(record.tokens, record.unused_tokens, catalog)
    selected = _restore_selection(record.selected, catalog)
    items: Items
    only: Callable[[RankedBitmap], Items | None] | None = None
    if record.rows:
        past_rows = _PastCutRows if record.rows.fit == "cut" else _PastRows
        items = past_rows(record.rows, catalog, selected, lengths())

        def only(kept: RankedBitmap) -> Items | None:
            rows = record.unused_rows
            return past_rows(rows, catalog, selected, lengths(), kept) if rows else None
    elif record.buckets:
        assert isinstance(selected, ListedSamples)
        starts, batch_sizes = np.array(record.buckets.starts), np.array(record.buckets.batch_sizes)
        table = BucketTable.build(selected.numbers, starts, batch_sizes, record.drop_last)
        items = _PastBatches(catalog, selected, table, has_values=len(record.values) > 1)
        only = functools.partial(items.only, drop_last=record.drop_last)
    else:
        items = Samples(catalog, selected)
    if record.unused is not None:
        size = ceil_div(selected.size, 8)
        packed = zlib.decompressobj().decompress(base64.b64decode(record.unused), size)
        keep_only(items, Bitmap(selected.size, packed).ranked(), only)
    return items


def _restore_stretch_rows(tokens: str, unused: str | None, catalog: Catalog) -> StretchRows:
    pack: Pack = checked(Pack, catalog.stretch_tokens)
    rows = StretchRows(catalog, pack, _unpacked_runs(tokens))
    if unused is not None:
        rows.unused = StretchRows(catalog, pack, _unpacked_runs(unused))
    return rows


def _unpacked_runs(packed: str) -> Runs:
    return Runs.of_gaps(*unpack_columns(packed, 2))


def _restore_selection(record: _Selection, catalog: Catalog) -> SampleSet:
    if record.runs is not None:
        base = _restore_selection(record.of or _Selection(), catalog)
        return SampleRuns.of(base, _unpacked_runs(record.runs), catalog)
    if record.entries:
        counts = np.concatenate([unpack_columns(part, 1)[0] for part in record.entries])
        base = _restore_selection(record.of or _Selection(), catalog)
        return ExpandedSamples.of(base, starts_of(counts), int(np.count_nonzero(counts)))
    if record.counts is None:
        return AllSamples(np.diff(catalog.starts))
    narrow = np.min_scalar_type(catalog.starts[-1])
    parts = [
        np.concatenate(unpack_columns(part, 2)).cumsum().astype(narrow) for part in record.steps
    ]
    return ListedSamples(unpack_columns(record.counts, 1)[0], np.concatenate(parts))


class _PastBatches(BucketBatches):
    """The batches of recorded buckets, which may be the values of a split."""

    def __init__(
        self, catalog: Catalog, selected: ListedSamples, table: BucketTable, has_values: bool
    ) -> None:
        super().__init__(catalog, selected, table)
        self._has_values = has_values

    def value_of(self, sample: int) -> int:
        return self._table.bucket_of(sample) if self._has_values else 0

    def describe_change(self, is_saved: Callable[[str], bool]) -> str:
        return "has other buckets"


class _RecordedScan(LengthScan):
    """Gives the recorded groups in place of going through the lengths."""

    def __init__(self, record: _Rows, catalog: Catalog, selected: SampleSet, lengths: Lengths):
        self.catalog = catalog
        self.selected = selected
        self.lengths = lengths
        self.rules = LengthRules(record.length, "pack.length", record.too_long, False)
        self._record = record

    def cached(self, compute: Callable[[], prepared.Result], *purpose: object) -> prepared.Result:
        groups = np.column_stack(unpack_columns(self._record.groups, 4)).ravel()
        return self._record.totals | {"rounding": 0}, groups  # that was warned of at the time


class _PastRows(PackedRows):
    """The rows of recorded groups."""

    def __init__(
        self,
        record: _Rows,
        catalog: Catalog,
        selected: SampleSet,
        lengths: Lengths,
        kept: RankedBitmap | None = None,
    ) -> None:
        by = "length" if record.of_samples else None
        pack: Pack = checked(Pack, {"length": record.length, "by": by, "multiple": record.multiple})
        scan = _RecordedScan(record, catalog, selected, lengths)
        super().__init__(scan, pack, kept, record.repacks)

    def groups(self, numbers: list[int], lengths: Lengths) -> list[Group]:
        groups = super().groups(numbers, lengths)
        if not all(map(self.has_same_lengths, numbers, groups)):
            raise _other_lengths_error(self.catalog)
        return groups


class _PastCutRows(DocumentRows):
    """The rows of recorded groups, under `fit: cut`."""

    def __init__(
        self,
        record: _Rows,
        catalog: Catalog,
        selected: SampleSet,
        lengths: Lengths,
        kept: RankedBitmap | None = None,
    ) -> None:
        scan = _RecordedScan(record, catalog, selected, lengths)
        super().__init__(scan, checked(Pack, record.length), kept)

    def _changed_error(self, shard: int) -> StateError:
        return _other_lengths_error(self.catalog)


def _other_lengths_error(catalog: Catalog) -> StateError:
    return StateError(
        f"{catalog.description} was packed by other lengths than it has now, as another tokenizer "
        "gives them. Give `shardmix plan --history` the config of that time"
    )
