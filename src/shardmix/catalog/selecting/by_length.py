"""Arranges a selection by its samples' lengths: into buckets, or into packed rows."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import joins, prepared, values
from shardmix.catalog.selecting.lengths import Lengths, LengthSource
from shardmix.catalog.selecting.lengths.editions import trusted_lengths
from shardmix.catalog.selecting.selection import (
    LengthTotals,
    PackedRows,
    SampleSet,
    Selection,
    about_fields,
    about_lacking,
)
from shardmix.config.lengths import Pack
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, warn
from shardmix.plan import packing
from shardmix.plan.buckets import BucketTable
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Floats, Ints, stable_order, starts_of
from shardmix.util.processes import cores
from shardmix.util.text import printable

_CANDIDATE_EDGES = 256  # by quantile, and as many again at even ratios
_LARGEST_BATCH = 2**16
_MUCH_ROUNDING = 0.02  # of the lengths
_FEW_NULLS, _SHARE_OF_NULLS = 10, 0.05  # of a shard's documents, of which the larger may be missing
_FATES = {
    "split": "split",
    "truncate": "truncated",
    "drop": "dropped",
    "error": "dropped",
}  # by too_long


def arranged(
    catalog: Catalog, selection: Selection, lengths: Lengths, settings: Settings, storage: Storage
) -> Selection:
    """Each of the selection's subsets with its `batches` or its `rows`. One that is left with nothing is gone."""
    lengths = trusted_lengths(catalog, lengths, storage)
    by_value, lacking, dropped, refusals = {}, 0, 0, []
    for value, selected in selection.by_value.items():
        arrangement = _Arrangement(catalog, selected, lengths, settings, storage)
        subset = arrangement.packed(settings.pack) if settings.pack else arrangement.bucketed()
        assert subset.totals is not None
        lacking, dropped = lacking + subset.totals.lacking, dropped + subset.totals.dropped
        refusals += arrangement.refused_lacks
        if subset.totals.samples:
            by_value[value] = subset
    name, total = (
        printable(lengths.source.name),
        sum(int(own.counts.sum()) for own in selection.by_value.values()),
    )
    if lacking == total:
        problem = _why_no_lengths(lengths.source, about_fields(catalog, storage))
        raise ConfigError(f"{catalog.description}: none of its {total:,} samples {problem}")
    if refusals and settings.no_length == "error" and not settings.tolerant:
        raise _lacking_error(
            catalog, lengths.source, min(refusals), f"{lacking:,} of {total:,}", storage
        )
    if not by_value:
        raise ConfigError(
            f"{catalog.description}: none of its {total:,} samples fits into a row or a batch"
        )
    if lacking:
        warn(about_lacking(catalog, name, lacking, total))
    if dropped:
        causes = ["too_long: drop"] if settings.too_long == "drop" else []
        if settings.drop_last and not settings.pack:
            causes.append("drop_last")
        warn(
            f"{catalog.description}: {dropped:,} of {total:,} samples are left out by {' or '.join(causes)}"
        )
    return replace(
        selection,
        by_value=by_value,
        lacking=dict(Counter(selection.lacking) + Counter({name: lacking})),
    )


def _lacking_error(
    catalog: Catalog, source: LengthSource, sample: int, count: str, storage: Storage
) -> DataError:
    [shard], [index] = (numbers.tolist() for numbers in catalog.locate(np.array([sample])))
    key, name = values.keys_of(catalog, shard, storage)[index], printable(source.name)
    cure = f"If some store it under another name, list both, as in fields: {{{name}: {name};OTHER}}"
    return DataError(
        f"{catalog.describe_shard(shard)}, sample {printable(key)!r}: it has no usable value for {name}, so it would "
        f"never come. That holds for {count} samples. {cure}. To leave them out, set no_length: drop"
    )


def _why_no_lengths(source: LengthSource, fields: str) -> str:
    stored = ";".join(
        f"{join}.{own}" if join else own
        for join, choices in source.choices.items()
        for own in choices
    )
    name = printable(source.name)
    problem = f"has a usable value for {name}" + (
        "" if stored == source.name else f" ({printable(stored)})"
    )
    if source.tokenizer is None:
        return f"{problem}, which is a number, a sound, an npy file or a list{fields}"
    cure = f"If the field has another name, map it as in fields: {{{name}: NAME}}"
    return f"{problem}{fields}. {cure}" + (
        "" if source.tokenizer.takes_text else ". For text, set pack.tokenizer"
    )


def _lengths_in(
    catalog: Catalog, selected: SampleSet, lengths: Lengths, shard: int
) -> tuple[Ints, Floats]:
    """The stored numbers and the lengths of the selected samples in a shard."""
    start, stop = catalog.starts[shard : shard + 2].tolist()
    if selected.samples is None:
        return np.arange(start, stop), lengths.of_shard(shard)
    stored = selected.samples[
        slice(*selected.samples.searchsorted(np.array([start, stop], selected.samples.dtype)))
    ]
    return stored.astype(np.int64), lengths.of_shard(shard)[stored - start] if len(
        stored
    ) else np.empty(0)


def whole_lengths(lengths: Floats, pack: Pack) -> Ints:
    """As packing takes them: rounded up, and 0 for nothing to pack. A whole sample takes room even if it is empty."""
    return np.ceil(np.nan_to_num(np.maximum(lengths, 1 if pack.by else 0))).astype(np.int64)


def packs_alike(
    catalog: Catalog, selected: SampleSet, pack: Pack, one: Lengths, other: Lengths, shards: Ints
) -> bool:
    """Whether two sources give the same lengths to pack for the selected samples in some shards."""
    if one.paths == other.paths:
        return True
    compared = set(shards.tolist())

    def is_alike(shard: int) -> bool:
        if shard not in compared:
            return True
        first, second = [
            whole_lengths(_lengths_in(catalog, selected, lengths, shard)[1], pack)
            for lengths in (one, other)
        ]
        return np.array_equal(first, second)

    return all(
        list(
            joins.each_shard(
                catalog, is_alike, f"Comparing the lengths of {catalog.description}", cores()
            )
        )
    )


class _Arrangement:
    """Works out one subset's buckets or rows, once on each machine if it is large."""

    def __init__(
        self,
        catalog: Catalog,
        selected: SampleSet,
        lengths: Lengths,
        settings: Settings,
        storage: Storage,
    ) -> None:
        self._catalog, self._selected, self._lengths = catalog, selected, lengths
        self._settings, self._storage = settings, storage
        self._limit = settings.pack.length if settings.pack else settings.batch_budget or 0
        self.refused_lacks: list[
            int
        ] = []  # the stored number of the first sample whose lack of a length is a loss

    def _once(self, make: Callable[[], prepared.Result], *purpose: object) -> prepared.Result:
        catalog, selected = self._catalog, self._selected
        paths = [(join, str(path)) for join, path in self._lengths.paths.items()]
        common = paths, self._limit, self._settings.too_long, int(selected.counts.sum())

        def make_with_lacks() -> prepared.Result:
            facts, array = make()
            return facts | {"refused_lacks": sorted(self.refused_lacks)[:1]}, array

        facts, array = prepared.once(
            catalog.with_joins,
            self._storage,
            lambda: (*common, selected.digest, *purpose),
            make_with_lacks,
        )
        self.refused_lacks = facts["refused_lacks"]
        return facts, array

    def _is_a_loss(self, lacking: int, shard: int, samples: int) -> bool:
        """Whether so many of a shard's selected samples must not be left out unasked.

        A few rows of a table of texts are often null, and hold no tokens. More mean that the text has another name.
        """
        if not lacking or not self._settings.token_pack:
            return lacking > 0
        is_whole_shard = lacking == self._catalog.rows["count"][shard]
        return bool(is_whole_shard or lacking > max(_FEW_NULLS, _SHARE_OF_NULLS * samples))

    def _shards(self) -> Iterator[tuple[Ints, Floats]]:
        """`_lengths_in` each shard. A sample that is too long is an error, unless the settings say what to do."""

        def load(shard: int) -> tuple[Ints, Floats]:
            stored, lengths = _lengths_in(self._catalog, self._selected, self._lengths, shard)
            for place in (
                np.flatnonzero(lengths > self._limit) if self._settings.too_long == "error" else ()
            ):
                key = values.keys_of(self._catalog, shard, self._storage)[
                    stored[place] - self._catalog.starts[shard]
                ]
                setting = "pack.length" if self._settings.pack else "batch_budget"
                raise DataError(
                    f"{self._catalog.describe_shard(shard)}, sample {printable(key)!r}: its length is "
                    f"{lengths[place]:g}, above {setting} ({self._limit:g}). Raise that, or set too_long: drop"
                )
            lacking = np.flatnonzero(np.isnan(lengths))
            if self._is_a_loss(len(lacking), shard, len(lengths)):
                self.refused_lacks.append(int(stored[lacking[0]]))
            return stored, lengths

        return joins.each_shard(
            self._catalog, load, f"Gathering the lengths of {self._catalog.description}", cores()
        )

    def bucketed(self) -> SampleSet:
        settings = self._settings
        given = settings.subsets[self._catalog.name].batch_size
        most = given or (
            settings.batch_size if "batch_size" in settings.model_fields_set else _LARGEST_BATCH
        )
        facts, samples = self._once(
            lambda: self._sort_into_buckets(most), settings.buckets, most, settings.drop_last
        )
        buckets = facts["buckets"]
        sizes, batch_sizes = (
            np.array([own[key] for own in buckets], np.int64) for key in ("samples", "batch_size")
        )
        batches = BucketTable.build(samples, starts_of(sizes), batch_sizes, settings.drop_last)
        lengths = np.array([own["length"] for own in buckets])
        delivered = float(
            lengths @ (batches.delivered / sizes)
        )  # which samples drop_last leaves out is by chance
        totals = LengthTotals(
            samples=len(samples),
            lacking=facts["lacking"],
            dropped=facts["dropped"],
            length=float(lengths.sum()),
            delivered=delivered,
            fill=delivered / max(1, len(batches.bucket)) / self._limit,
            padding=facts["padding"],
            details={"buckets": buckets},
        )
        return SampleSet(np.array(facts["counts"], np.int64), samples, batches, totals=totals)

    def _sort_into_buckets(self, most: int) -> prepared.Result:
        narrow, settings = np.min_scalar_type(self._catalog.starts[-1]), self._settings
        stored, lengths = map(
            np.concatenate, zip(*((own.astype(narrow), length) for own, length in self._shards()))
        )
        fits = lengths <= self._limit
        lacking, selected = int(np.isnan(lengths).sum()), len(stored)
        stored, lengths = stored[fits], lengths[fits]
        edges = (
            _best_edges(lengths, settings.buckets)
            if isinstance(settings.buckets, int)
            else np.array(settings.buckets)
        )
        bucket = edges.searchsorted(lengths)
        order = stable_order(bucket)
        buckets, kept, padded = [], [], 0.0
        for places in filter(len, np.split(order, np.bincount(bucket).cumsum())):
            own, longest = lengths[places], float(lengths[places].max())
            size = min(most, int(self._limit // longest)) if longest else most
            if len(own) >= size or not settings.drop_last:
                first = np.arange(0, len(own), size)
                padded += float(np.maximum.reduceat(own, first) @ np.diff(first, append=len(own)))
                buckets.append(
                    {
                        "longest": longest,
                        "batch_size": size,
                        "samples": len(own),
                        "length": float(own.sum()),
                    }
                )
                kept.append(stored[places])
        samples, length = np.concatenate([stored[:0], *kept]), sum(own["length"] for own in buckets)
        facts = {
            "lacking": lacking,
            "dropped": selected - lacking - len(samples),
            "padding": 1 - length / padded if padded else 0.0,
            "buckets": buckets,
            "counts": np.bincount(
                self._catalog.locate(samples)[0], minlength=len(self._catalog.rows)
            ).tolist(),
        }
        return facts, samples

    def packed(self, pack: Pack) -> SampleSet:
        facts, table = self._once(lambda: self._pack_groups(pack), "groups")
        shards, documents, rows, hashes = table.reshape(-1, 4).T
        fill = facts["length"] / max(1, int(rows.sum()) * pack.length)
        if facts["rounding"] > _MUCH_ROUNDING * facts["length"]:
            warn(
                f"{self._catalog.description}: packing rounds each length up to a whole number, which leaves "
                f"{1 - fill:.0%} of the rows empty. Store {printable(pack.by)} in a smaller unit"
            )
        too_long = dict.fromkeys(_FATES.values(), 0) | {
            _FATES[self._settings.too_long]: facts["too_long"]
        }
        totals = LengthTotals(
            samples=facts["with_length"] - too_long["dropped"],
            lacking=facts["lacking"],
            dropped=too_long.pop("dropped"),
            length=facts["length"],
            delivered=facts["length"],
            fill=fill,
            padding=1 - fill,
            details=too_long,
        )
        read_for_piece = facts["length_read"] / max(1, facts["pieces"])
        growth = (
            read_for_piece / ((facts["length"] + facts["rounding"]) / totals.samples)
            if totals.samples
            else 1
        )
        edition = self._lengths.source.edition
        packed = PackedRows(
            shards, starts_of(documents), starts_of(rows), facts["pieces"], growth, hashes, edition
        )
        return replace(self._selected, rows=packed, totals=totals)

    def _pack_groups(self, pack: Pack) -> prepared.Result:
        """Sums over all documents, and each group's shard, numbers of documents and of rows, and hash of lengths."""
        sums: dict[str, Any] = dict.fromkeys(
            ("with_length", "lacking", "too_long", "pieces", "length_read"), 0
        )
        groups, length, rounding = [], 0, 0.0
        for shard, (_, found) in enumerate(self._shards()):
            lengths = whole_lengths(found, pack)
            rounding += float(np.nansum((lengths - found)[lengths <= pack.length]))
            sums["with_length"] += int((lengths > 0).sum())
            sums["lacking"] += int(np.isnan(found).sum())
            sums["too_long"] += int((lengths > pack.length).sum())
            for own in filter(
                len, np.split(lengths, packing.group_starts(lengths, pack.length)[1:-1])
            ):
                pieces = packing.packed(own, pack.length, self._settings.too_long)
                rows = int(pieces[:, packing.ROW].max(initial=-1)) + 1
                groups.append(
                    (shard, len(own), rows, xxhash.xxh32_intdigest(own.astype("<i8").tobytes()))
                )
                length += int(pieces[:, packing.LENGTH].sum())
                sums["pieces"] += len(pieces)
                sums["length_read"] += int(pieces[:, packing.WHOLE].sum())
        sums |= {"length": length - rounding if rounding else length, "rounding": rounding}
        return sums, np.array(groups, np.int64).ravel()


def _best_edges(lengths: Floats, count: int) -> Floats:
    """The upper edges of up to `count` buckets that leave the least padding if all are padded to their edge."""
    ordered = np.sort(lengths)
    if not len(ordered) or not ordered[-1]:
        return np.zeros(1)
    by_quantile = ordered[np.arange(1, _CANDIDATE_EDGES + 1) * len(ordered) // _CANDIDATE_EDGES - 1]
    ratios = np.cumprod(
        np.full(_CANDIDATE_EDGES, 0.97)
    )  # for the long tail, which few quantiles fall into
    edges = np.unique([*by_quantile, *ordered[ordered.searchsorted(ordered[-1] * ratios)]])
    below = np.append(0, ordered.searchsorted(edges, "right"))
    # cost[i, j] is that of one bucket from above edge i - 1 up to edge j.
    cost = np.where(below[1:] >= below[:, None], (below[1:] - below[:, None]) * edges, np.inf)
    best, starts = cost[0], []
    for _ in range(count - 1):
        totals = np.append(0, best)[:, None] + cost
        best = totals.min(axis=0)
        starts.append(totals.argmin(axis=0))
    chosen = [len(edges) - 1]
    for start in reversed(starts):
        chosen.append(start[chosen[-1]] - 1 if chosen[-1] >= 0 else -1)
    return edges[np.unique([edge for edge in chosen if edge >= 0])]
