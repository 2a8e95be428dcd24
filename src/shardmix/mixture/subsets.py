"""The subsets that the plan draws from, and what it has to know about reading each."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.aspects import AspectBuckets
from shardmix.catalog.selecting.selection import PackedRows, SampleSet, Selection
from shardmix.config.settings import Settings
from shardmix.config.subset import SampleSettings
from shardmix.plan.scales import Size
from shardmix.plan.spec import SubsetSpec
from shardmix.storage.storage import digest
from shardmix.util.arrays import Ints, ceil_div

# A shuffle's block is cut anywhere, and each cut wastes part of what is read as a whole. So a block holds at least:
_BLOCK_GROUPS = 12  # row groups
_BLOCK_SHARDS = 4  # shards, if those of a join are read from their start
_BLOCK_REACHES = 6  # stretches over which the samples of a batch or a packed row lie
_JOINED_BLOCKS = 16  # the most in a window, since the keys of two shards are matched for each
_CHAINED_SHARDS = (
    16  # stay in their order, since a batch of a bucket may begin in the shard before its own
)
_LOCAL_WINDOW_BATCHES = (
    32  # of each bucket, where a window takes no memory. The ranks then agree on more buckets
)


class SplitValue(NamedTuple):
    """What the user knows as a subset: its name in a batch, and the size of its pictures."""

    name: str
    resize: Size | None


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedSubset(SubsetSpec):
    """A subset of the config, one value of its `split_by`, or all those values as buckets that share their reads."""

    catalog: Catalog
    selected: SampleSet
    sample_settings: SampleSettings
    shown: tuple[SplitValue, ...]  # one, or one for each bucket
    variant: str  # tells apart the ways in which the same samples may be put into batches or rows

    def stored(self, samples: Ints) -> Ints:
        """From the subset's own numbers of samples to those in the catalog."""
        return samples if self.selected.samples is None else self.selected.samples[samples]

    def shown_as(self, sample: int) -> SplitValue:
        return self.shown[
            self.batches.bucket_of(sample) if self.batches and len(self.shown) > 1 else 0
        ]


def rows_variant(rows: PackedRows, shards: Ints | None = None) -> str:
    """Return a digest of the lengths that are packed, in all shards or in some."""
    hashes = rows.hashes if shards is None else rows.hashes[np.isin(rows.shards, shards)]
    return xxhash.xxh64_hexdigest(hashes.astype("<i8").tobytes())


def subsets_of(
    settings: Settings, catalog: Catalog, selection: Selection, together: bool
) -> list[MixedSubset]:
    """A subset of the config as the plan draws it."""
    shown = {value: _shown(settings, catalog, value) for value in selection.by_value}
    if not together:
        return [
            _subset(settings, catalog, own.name, selection.by_value[value], (own,))
            for value, own in shown.items()
        ]
    selected = selection.as_buckets(
        catalog,
        settings.subsets[catalog.name].batch_size or settings.batch_size,
        settings.drop_last,
    )
    return [_subset(settings, catalog, catalog.name, selected, tuple(shown.values()))]


def _shown(settings: Settings, catalog: Catalog, value: str | None) -> SplitValue:
    own, resize = settings.subsets[catalog.name], settings.for_samples_of(catalog.name).resize
    if value and resize and own.split_by == "aspect":
        resize = AspectBuckets(own.aspect).size(value, resize)
    return SplitValue(catalog.name if value is None else f"{catalog.name}/{value}", resize)


def _subset(
    settings: Settings,
    catalog: Catalog,
    name: str,
    selected: SampleSet,
    shown: tuple[SplitValue, ...],
) -> MixedSubset:
    spec: dict[str, Any] = {
        "counts": selected.counts,
        "batch_size": settings.subsets[catalog.name].batch_size,
        "sample_bytes": catalog.sample_bytes
        + sum(join.catalog.sample_bytes for join in catalog.read_joins),
        "variant": "",
    }
    reaches = _BLOCK_REACHES if catalog.is_buffered else 1
    if batches := selected.batches:
        chains = catalog.locate(batches.last_stored)[0] // _CHAINED_SHARDS
        in_buckets = batches.batch_counts[batches.batch_counts > 0]
        spec |= {
            "counts": np.bincount(chains),
            "batch_size": 1,
            "holds": batches.starts[-1] / len(chains),
            "item_span": len(chains) // int(in_buckets.min()),
            "min_block": reaches * len(in_buckets),
            "min_window": len(in_buckets) * (1 if catalog.is_buffered else _LOCAL_WINDOW_BATCHES),
            "variant": digest(batches.starts.tolist(), batches.batch_sizes.tolist()),
        }
    elif rows := selected.rows:
        in_group = ceil_div(int(rows.rows[-1]), len(rows.shards))
        spec |= {
            "counts": np.bincount(rows.shards, np.diff(rows.rows), len(catalog.rows)).astype(
                np.int64
            ),
            "sample_bytes": int(spec["sample_bytes"] * rows.growth),
            "holds": rows.pieces / int(rows.rows[-1]),
            "item_span": in_group,
            "min_block": reaches * in_group,
            "variant": rows_variant(rows),
        }
    share = int(spec["counts"].sum()) / int(
        catalog.starts[-1]
    )  # of the plan's samples to each stored one
    spec["min_block"] = max(spec.get("min_block", 1), int(_least_stored_block(catalog) * share))
    return MixedSubset(
        name=name,
        sequential=catalog.sequential,
        always_scanned=catalog.groups is not None,
        max_blocks=_JOINED_BLOCKS if catalog.read_joins else None,
        batches=selected.batches,
        catalog=catalog,
        selected=selected,
        sample_settings=settings.for_samples_of(catalog.name),
        shown=shown,
        **spec,
    )


def _least_stored_block(catalog: Catalog) -> int:
    stored = _BLOCK_GROUPS * catalog.groups.samples if catalog.groups else 1
    if any(join.catalog.sequential and not join.is_scattered for join in catalog.read_joins):
        stored = max(stored, _BLOCK_SHARDS * int(catalog.starts[-1]) // len(catalog.rows))
    return stored
