"""Makes the items of a subset of the config. Only here do the settings choose a kind of `Items`."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.lengths import Lengths, LengthSource
from shardmix.catalog.selecting.lengths.editions import trusted_lengths
from shardmix.catalog.selecting.sample_set import SampleSet
from shardmix.catalog.selecting.selection import Selection, about_fields, about_lacking
from shardmix.catalog.selecting.values import keys_of
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, warn
from shardmix.mixture.items.base import Items
from shardmix.mixture.items.bucket_batches import LengthBatches, SplitBatches
from shardmix.mixture.items.cut_rows import DocumentRows
from shardmix.mixture.items.lengths import LengthRules, LengthScan, LengthTotals
from shardmix.mixture.items.packed_rows import PackedRows
from shardmix.mixture.items.samples import Samples
from shardmix.mixture.items.unused import leave_out
from shardmix.mixture.items.used_samples import UsedSamples
from shardmix.storage.storage import Storage
from shardmix.util.text import printable

_LARGEST_BATCH = 2**16  # under by_length, unless a batch_size is set
_TARGET = "which is a turn or a completion of the assistant that starts within pack.length"


class OpenedSubset:
    """A subset of the config, with its shards found, its samples selected and its items made.

    Attributes:
        catalog: Its shards.
        selection: Its samples. A value of `split_by` that has no items is not in it.
        items: The items of each value of `split_by`, or of None if there is no split.
        used: The stored samples that an earlier run has used, if it had this subset.
    """

    def __init__(
        self,
        catalog: Catalog,
        selection: Selection,
        items: Mapping[str | None, Items],
        used: UsedSamples | None,
    ) -> None:
        self.used = used
        self.catalog = catalog
        self.selection = selection
        self.items = items
        self._joint_items: Items | None = None

    @property
    def can_join_values(self) -> bool:
        """Whether it has several values, whose samples are in no other buckets or rows already."""
        return len(self.items) > 1 and all(items.are_samples for items in self.items.values())

    def joint_items(self, settings: Settings) -> Items:
        """Return the items of all values together, as the buckets of one subset."""
        if self._joint_items is None:
            batch_size = settings.subsets[self.catalog.name].batch_size or settings.batch_size
            batches = SplitBatches(self.catalog, self.selection, batch_size, settings.drop_last)
            leave_out(batches, self.used, lambda kept: batches.only(kept, settings.drop_last))
            self._joint_items = batches
        return self._joint_items


def with_items(
    catalog: Catalog,
    selection: Selection,
    lengths: Lengths | None,
    settings: Settings,
    storage: Storage,
    used: UsedSamples | None = None,
) -> OpenedSubset:
    """Make the items of each value of a selection.

    Args:
        catalog: The subset's shards.
        selection: Its samples.
        lengths: Their lengths, or None if the settings ask for none.
        settings: The mix's settings.
        storage: Reads the shards.
        used: The stored samples that the first pass leaves out.
    """
    if lengths is None or not catalog.starts[-1]:
        samples = {value: Samples(catalog, chosen) for value, chosen in selection.by_value.items()}
        for items in samples.values():
            leave_out(items, used)
        return OpenedSubset(catalog, selection, samples, used)

    lengths = trusted_lengths(catalog, lengths, storage)
    by_value = {
        value: _items_by_length(catalog, selected, lengths, settings, storage, used)
        for value, selected in selection.by_value.items()
    }
    totals = [items.totals for items in by_value.values()]
    sample_count = sum(selected.size for selected in selection.by_value.values())
    _check_left_out(catalog, lengths.source, totals, sample_count, settings, storage)

    kept = {value: items for value, items in by_value.items() if items.totals.samples}
    lacking = Counter({printable(lengths.source.name): sum(total.lacking for total in totals)})
    selection = selection.with_values({value: items.selected for value, items in kept.items()})
    selection = replace(selection, lacking=dict(Counter(selection.lacking) + lacking))
    return OpenedSubset(catalog, selection, kept, used)


def _items_by_length(
    catalog: Catalog,
    selected: SampleSet,
    lengths: Lengths,
    settings: Settings,
    storage: Storage,
    used: UsedSamples | None,
) -> PackedRows | DocumentRows | LengthBatches:
    too_long = settings.too_long_of(catalog.name)
    if pack := settings.pack_of(catalog.name):
        rules = LengthRules(pack.length, "pack.length", too_long, not pack.by)
        scan = LengthScan(catalog, selected, lengths, rules, storage)
        rows = DocumentRows(scan, pack) if pack.fit == "cut" else PackedRows(scan, pack)
        leave_out(rows, used, functools.partial(rows.only, scan=scan, pack=pack))
        return rows

    assert settings.batch_budget is not None
    rules = LengthRules(settings.batch_budget, "batch_budget", too_long, False)
    scan = LengthScan(catalog, selected, lengths, rules, storage)
    is_set = "batch_size" in settings.model_fields_set
    max_batch_size = settings.batch_size if is_set else _LARGEST_BATCH
    max_batch_size = settings.subsets[catalog.name].batch_size or max_batch_size
    batches = LengthBatches(scan, settings.buckets, max_batch_size, settings.drop_last)
    leave_out(batches, used, functools.partial(batches.only, drop_last=settings.drop_last))
    return batches


def _check_left_out(
    catalog: Catalog,
    source: LengthSource,
    totals: list[LengthTotals],
    sample_count: int,
    settings: Settings,
    storage: Storage,
) -> None:
    """Warn of the samples that are in no item, or refuse the subset if that is not intended."""
    lacking = sum(total.lacking for total in totals)
    dropped = sum(total.dropped for total in totals)
    lost = [total.first_lost for total in totals if total.first_lost is not None]
    none_of_them = f"{catalog.description}: none of its {sample_count:,} samples"
    if lacking == sample_count:
        problem = _why_no_lengths(source, about_fields(catalog, storage))
        raise ConfigError(f"{none_of_them} {problem}")
    if lost and settings.no_length == "error" and not settings.tolerant:
        how_many = f"{lacking:,} of {sample_count:,}"
        raise _no_length_error(catalog, source, min(lost), how_many, storage)
    no_target = sum(total.no_target for total in totals)
    if no_target and no_target + lacking == sample_count:
        raise ConfigError(f"{none_of_them} has a target, {_TARGET}. See pack.roles and loss_on")
    if not any(total.samples for total in totals):
        raise ConfigError(f"{none_of_them} fits into a row or a batch")

    if lacking:
        warn(about_lacking(catalog, printable(source.name), lacking, sample_count))
    if no_target:
        warn(
            f"{catalog.description}: {no_target:,} of {sample_count:,} chats are left out, since "
            f"they have no target, {_TARGET}"
        )
    if dropped:
        causes = ["too_long: drop"] if settings.too_long_of(catalog.name) == "drop" else []
        if settings.drop_last and not settings.pack:
            causes.append("drop_last")
        warn(
            f"{catalog.description}: {dropped:,} of {sample_count:,} samples are left out by "
            f"{' or '.join(causes)}"
        )


def _no_length_error(
    catalog: Catalog, source: LengthSource, sample: int, how_many: str, storage: Storage
) -> DataError:
    shards, indexes = catalog.locate(np.array([sample]))
    shard = int(shards[0])
    key = keys_of(catalog, shard, storage)[indexes[0]]
    name = printable(source.name)
    return DataError(
        f"{catalog.describe_shard(shard)}, sample {printable(key)!r}: it has no usable value for "
        f"{name}, so it would never come. That holds for {how_many} samples. If some store it "
        f"under another name, list both, as in fields: {{{name}: {name};OTHER}}. To leave them "
        "out, set no_length: drop"
    )


def _why_no_lengths(source: LengthSource, fields: str) -> str:
    """Finish the sentence "none of its samples ...". `fields` says which fields a sample has."""
    name = printable(source.name)
    stored_names = ";".join(
        f"{join}.{choice}" if join else choice
        for join, choices in source.choices.items()
        for choice in choices
    )
    problem = f"has a usable value for {name}"
    if stored_names != source.name:
        problem += f" ({printable(stored_names)})"
    if source.tokenizer is None:
        return f"{problem}, which is a number, a sound, an npy file or a list{fields}"
    cure = f"If the field has another name, map it as in fields: {{{name}: NAME}}"
    if source.tokenizer.takes_chats:
        cure = "Name the field of the messages in pack.chat. `shardmix check --decode` tries each"
    elif source.tokenizer.takes_text:
        cure += ". For chats, set pack.chat to a field of messages, or to [prompt, completion]"
    else:
        cure += ". For text, set pack.tokenizer"
    return f"{problem}{fields}. {cure}"
