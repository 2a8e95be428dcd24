"""The subsets that the plan draws from, and what it has to know about reading each."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.aspects import AspectBuckets
from shardmix.catalog.selecting.sample_set import SampleSet
from shardmix.config.decoding import Resize
from shardmix.config.settings import Settings
from shardmix.config.subset import SampleSettings
from shardmix.mixture.items.base import Items
from shardmix.mixture.items.building import OpenedSubset
from shardmix.plan.spec import SubsetSpec


class SplitValue(NamedTuple):
    """What the user knows as a subset: its name in a batch, and the size of its pictures."""

    name: str
    resize: Resize | None


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedSubset(SubsetSpec):
    """A subset of the config, one value of its `split_by`, or all values with shared reads."""

    catalog: Catalog
    items: Items
    sample_settings: SampleSettings
    shown: tuple[SplitValue, ...]  # several if the values share their reads, and otherwise one

    @property
    def selected(self) -> SampleSet:
        """The samples that its items are made of."""
        return self.items.selected

    def shown_as(self, sample: int) -> SplitValue:
        """Return the subset that the user knows a sample to be from."""
        return self.shown[self.items.value_of(sample)]


def subsets_of(settings: Settings, opened: OpenedSubset, together: bool) -> list[MixedSubset]:
    """Return what the plan draws from for one subset of the config.

    Args:
        settings: The mix's settings.
        opened: The subset.
        together: Whether the values of its split share their reads, and so are one subset.
    """
    name = opened.catalog.name
    shown = [_split_value(settings, name, value) for value in opened.items]
    if together:
        return [_mixed_subset(settings, name, opened.joint_items(settings), tuple(shown))]
    return [
        _mixed_subset(settings, value.name, items, (value,))
        for value, items in zip(shown, opened.items.values())
    ]


def _split_value(settings: Settings, name: str, value: str | None) -> SplitValue:
    subset = settings.subsets[name]
    resize = settings.for_samples_of(name).resize
    if value and isinstance(resize, tuple) and subset.split_by == "aspect":
        resize = AspectBuckets(subset.aspect).size(value, resize)
    return SplitValue(shown_name(name, value), resize)


def shown_name(name: str, value: str | None) -> str:
    """Return what the user calls a subset of the config, or one value of its `split_by`."""
    return name if value is None else f"{name}/{value}"


def _mixed_subset(
    settings: Settings, name: str, items: Items, shown: tuple[SplitValue, ...]
) -> MixedSubset:
    configured = settings.subsets[items.catalog.name]
    sample_settings = settings.for_samples_of(items.catalog.name)
    return subset_of_items(
        name, items, shown, sample_settings, configured.batch_size, configured.max_passes
    )


def subset_of_items(
    name: str,
    items: Items,
    shown: tuple[SplitValue, ...],
    sample_settings: SampleSettings,
    batch_size: int | None = None,
    max_passes: float | None = None,
) -> MixedSubset:
    """Return the subset that has some items. The other arguments are as in a `MixedSubset`."""
    catalog = items.catalog
    shape = items.shape
    partner_bytes = sum(join.catalog.sample_bytes for join in catalog.read_joins)
    whole = MixedSubset(
        name=name,
        counts=shape.counts,
        batch_size=shape.batch_size or batch_size,
        sequential=catalog.sequential,
        sample_bytes=int((catalog.sample_bytes + partner_bytes) * shape.read_factor),
        samples_per_item=shape.samples_per_item,
        item_span=shape.item_span,
        always_scanned=catalog.is_always_scanned,
        block_lengths=shape.block_lengths,
        places_per_step=shape.places_per_step,
        samples_in_pass=shape.samples_in_pass,
        row_length=shape.row_length,
        max_passes=max_passes,
        catalog=catalog,
        items=items,
        sample_settings=sample_settings,
        shown=shown,
    )
    if items.unused is None:
        return whole
    first_pass = replace(
        whole,
        counts=items.unused.shape.counts,
        block_lengths=items.unused.shape.block_lengths,
        kept=items.unused.kept if items.are_samples else None,
        items=items.unused,
    )
    return replace(whole, unused=first_pass)
