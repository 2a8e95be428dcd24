"""Items that are rows of a fixed length, packed from documents or from whole samples.

Only each group's count of rows is kept. A reader packs a group again, by plan/packing.py, to find
out which pieces of which documents a row has. The rows of a pool then exchange those.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardmix.catalog.catalog import SHARDS_AT_ONCE, Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.shard_loop import each_of
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer
from shardmix.config.lengths import Pack
from shardmix.errors import DataError, warn
from shardmix.mixture.items.base import Entry, FillerTools, Items, ItemShape, ReportRow
from shardmix.mixture.items.lengths import LengthScan, LengthTotals, Part, parts_of, read_part
from shardmix.plan import packing
from shardmix.plan.pools import (
    Contents,
    Filler,
    Pool,
    PoolPlaces,
    positions_in,
    random_keys,
    whole_windows,
)
from shardmix.plan.shuffle import (
    Order,
    PassPosition,
    Shuffle,
    ShuffleSizes,
    place_in_whole_pass,
    whole_pass,
    window_of,
)
from shardmix.storage.storage import digest
from shardmix.util.arrays import (
    Bools,
    Floats,
    Ints,
    ceil_div,
    find_runs,
    places_by_value,
    ranges,
    runs,
    starts_of,
)
from shardmix.util.bitmap import RankedBitmap
from shardmix.util.compact import pack_columns
from shardmix.util.processes import cores
from shardmix.util.text import printable
from shardmix.util.threads import in_order

_NOTABLE_ROUNDING = 0.02  # of the total length

# These decide the order. A pool needs many pieces of each length, and must be quick to fill.
_FIRST_VERSION_WITH_POOLS = 3
_POOL_ROWS = 2**13
_POOL_DOCUMENTS = 2**17
_SHARED_POOL_DIVISOR = 4  # a pool that all lanes fill is smaller by this factor

_GROUPS_IN_A_RANGE = 64  # the most whose lengths are read together, where shards list those
_ROUND_BYTES = 2**29  # of the groups that `fill_each` holds packed
_DOCUMENT_BYTES, _ROW_BYTES = 14, 40  # about what each adds to that


class Group(NamedTuple):
    """Neighbouring documents that are packed together."""

    shard: int
    first_document: int
    lengths: Ints


class PackedRows(Items):
    """Each item is a row, with pieces of the documents of one group.

    Args:
        scan: The subset's lengths.
        pack: The settings. With `pack.by`, a document is a whole sample with a stored length.
        kept: If given, the rows have only these documents.
        repacks: Whether those are packed anew, and do not just stay in the rows of all documents.

    Attributes:
        group_shards: The shard of each group.
        document_starts: Each group's first document, followed by the total.
        row_starts: Each group's first row, followed by the total.
        multiple: Each piece takes room up to the next multiple of this.
    """

    expands_by_reading = True
    why_no_substitute = "were corrupt too, or did not fit its place in the row"

    def __init__(
        self, scan: LengthScan, pack: Pack, kept: RankedBitmap | None = None, repacks: bool = True
    ) -> None:
        super().__init__(scan.catalog, scan.selected)
        self.kept = kept
        self._repacks = repacks
        self.entry = Entry.ROW_OF_SAMPLES if pack.by else Entry.ROW_OF_TOKENS
        self.isolates = pack.isolate
        self.token_fields = () if pack.by else pack.token_fields
        self.lengths_edition: str = scan.lengths.source.edition
        self._row_length = pack.length
        self.multiple = pack.multiple
        self._packs_samples = bool(pack.by)
        self._tokenizes = pack.takes_text
        self._packs_chats = bool(pack.chat)
        self._too_long = scan.rules.too_long
        self.splits_documents = self._too_long == "split"
        purpose: list[object] = ["groups", kept.digest, repacks] if kept else ["groups"]
        if pack.multiple > 1:
            purpose.append(pack.multiple)
        self._facts, groups = scan.cached(functools.partial(self._pack_groups, scan), *purpose)
        self.group_shards, documents, rows, self._group_hashes = groups.reshape(-1, 4).T
        self.document_starts = starts_of(documents)
        self.row_starts = starts_of(rows)
        self.totals = self._totals()
        if not kept and self._facts["rounding"] > _NOTABLE_ROUNDING * self.totals.length:
            warn(
                f"{self.catalog.description}: packing rounds each length up to a whole number, "
                f"which leaves {self.totals.padding:.0%} of the rows empty. Store "
                f"{printable(pack.by)} in a smaller unit"
            )

    def only(self, kept: RankedBitmap, scan: LengthScan, pack: Pack) -> "PackedRows | None":
        """Return the rows of only some documents, unless they make none."""
        rows = PackedRows(scan, pack, kept)
        # Fewer documents can by chance take more rows, which a first pass has no room for.
        if rows.row_starts[-1] > self.row_starts[-1]:
            rows = PackedRows(scan, pack, kept, repacks=False)
        return rows if rows.row_starts[-1] else None

    def _pack_groups(self, scan: LengthScan) -> prepared.Result:
        """Return sums over all documents, and a flat table of the groups.

        A group has its shard, its numbers of documents and of rows, and a hash of its lengths.
        """
        row_length = self._row_length
        sums: dict[str, Any] = dict.fromkeys(
            ("with_length", "lacking", "too_long", "pieces", "length_read", "length"), 0
        )
        if self._packs_chats:
            sums["no_target"] = 0
        rounding = 0.0

        def read_groups() -> Iterator[Group]:
            nonlocal rounding
            first_document = 0
            for shard, _, exact_lengths in scan.by_part():
                lengths = self._whole_lengths(exact_lengths)
                rounding += float(np.nansum((lengths - exact_lengths)[lengths <= row_length]))
                sums["with_length"] += int((lengths > 0).sum())
                sums["lacking"] += int(np.isnan(exact_lengths).sum())
                if self._packs_chats:  # only one without a target has no tokens
                    sums["no_target"] += int((exact_lengths == 0).sum())
                sums["too_long"] += int((lengths > row_length).sum())
                for group_lengths in filter(len, self._in_groups(first_document, lengths)):
                    yield Group(shard, first_document, group_lengths)
                    first_document += len(group_lengths)

        groups = []
        for (shard, _, lengths), rows in self._packed(read_groups()):
            groups.append((shard, len(lengths), rows.item_count, hash_of(lengths)))
            sums["pieces"] += len(rows.pieces)
            sums["length"] += int(rows.pieces[:, packing.LENGTH].sum())
            sums["length_read"] += int(rows.pieces[:, packing.DOCUMENT_LENGTH].sum())
        if rounding:  # whole lengths stay integers in the report
            sums["length"] -= rounding
        return sums | {"rounding": rounding}, np.array(groups, np.int64).ravel()

    def _in_groups(self, first_document: int, lengths: Ints) -> list[Ints]:
        """Cut the lengths of one part of the scan into those of its groups."""
        if not (self.kept and self._repacks):
            return np.split(lengths, packing.group_starts(lengths, self._row_length)[1:-1])
        kept = np.flatnonzero(self.kept.bitmap.flags(first_document, first_document + len(lengths)))
        return np.split(lengths, kept[packing.group_starts(lengths[kept], self._row_length)[1:-1]])

    def _packed(self, groups: Iterable[Group]) -> Iterator[tuple[Group, Contents]]:
        """Yield each group with its rows, whose documents count from the group's first."""
        groups, ahead = itertools.tee(groups)
        if self.kept and self._repacks:
            lengths = (group.lengths * self._kept_in(group) for group in ahead)
        else:
            lengths = (group.lengths for group in ahead)
        packed = packing.pack_groups(lengths, self._row_length, self._too_long, self.multiple)
        for group, rows in zip(groups, packed):
            if self.kept and not self._repacks:
                rows = packing.thinned(rows, self._kept_in(group))
            yield group, rows

    def _kept_in(self, group: Group) -> Bools:
        assert self.kept
        first = group.first_document
        return self.kept.bitmap.flags(first, first + len(group.lengths))

    def _whole_lengths(self, lengths: Floats) -> Ints:
        """Round lengths up, and give 0 for a missing one. An empty whole sample takes room too."""
        min_length = 1 if self._packs_samples else 0
        return np.ceil(np.nan_to_num(np.maximum(lengths, min_length))).astype(np.int64)

    def _totals(self) -> LengthTotals:
        facts = self._facts
        dropped = 0 if self._too_long in ("split", "truncate") else facts["too_long"]
        fill = facts["length"] / max(1, int(self.row_starts[-1]) * self._row_length)
        return LengthTotals(
            samples=facts["with_length"] - dropped,
            lacking=facts["lacking"],
            dropped=dropped,
            length=facts["length"],
            delivered=facts["length"],
            fill=fill,
            padding=1 - fill,
            first_lost=min(facts["refused_lacks"], default=None),
            no_target=facts.get("no_target", 0),
        )

    def _shape(self) -> ItemShape:
        facts = self._facts
        row_count = int(self.row_starts[-1])
        rows_per_group = ceil_div(row_count, len(self.group_shards))
        counts = np.bincount(self.group_shards, np.diff(self.row_starts), len(self.catalog.rows))
        # A whole document is read for each of its pieces, so long ones are read more often.
        mean_length_read = facts["length_read"] / max(1, facts["pieces"])
        mean_length = (facts["length"] + facts["rounding"]) / self.totals.samples
        return ItemShape(
            counts=counts.astype(np.int64),
            samples_per_item=facts["pieces"] / row_count,
            item_span=rows_per_group,
            overlap=rows_per_group,
            block_lengths=self._block_lengths,
            samples_in_pass=self.totals.samples,
            row_length=self._row_length,
            read_factor=mean_length_read / mean_length,
        )

    def with_blocks_near(self, window: int, block: float) -> ShuffleSizes:
        """Make a block a whole number of groups, since a group's rows share its documents.

        Groups do not end where row groups do, so a block has many of the latter.
        """
        rows_per_document = self.row_starts[-1] / self.document_starts[-1]
        min_rows = self.catalog.decode_unit.uncut_block * self.items_per_stored_sample
        min_rows = max(min_rows, self.min_block_of_entries(parted_samples=1))
        block = int(min(max(block, min_rows), self.shape.counts.max()))
        run = max(1, int(block / rows_per_document))
        return ShuffleSizes(window, max(block, self.shape.overlap), run)

    def _block_lengths(self, shards: Ints, run: int) -> Ints:
        """Cut some shards at the first group after every `run` documents, and count the rows."""
        first_groups = self.group_shards.searchsorted(shards, "left")
        group_counts = self.group_shards.searchsorted(shards, "right") - first_groups
        groups = ranges(first_groups, group_counts)
        first_in_shard = first_groups.repeat(group_counts)
        documents_before = self.document_starts[groups] - self.document_starts[first_in_shard]
        first, lengths = runs(first_in_shard, documents_before // run)
        return self.row_starts[groups[first] + lengths] - self.row_starts[groups[first]]

    def open_filler(self, tools: FillerTools) -> Filler:
        return _RowFiller(self, tools)

    def documents_in(self, first_rows: Ints, row_counts: Ints) -> int:
        """Count the documents in the groups of some shards, which are given by their rows."""
        has_rows = row_counts > 0
        first_groups = self.row_starts.searchsorted(first_rows[has_rows], "right") - 1
        stop_groups = self.row_starts.searchsorted((first_rows + row_counts)[has_rows], "left")
        return int((self.document_starts[stop_groups] - self.document_starts[first_groups]).sum())

    def groups(self, numbers: list[int], lengths: Lengths) -> list[Group]:
        """Return some rising groups of one shard, whose lengths are loaded together."""
        shard = int(self.group_shards[numbers[0]])
        firsts = self.document_starts[numbers]
        counts = self.document_starts[np.add(numbers, 1)] - firsts
        samples = ranges(firsts, counts)
        whole_lengths = self._whole_lengths(lengths.of_selected(self.selected, samples, shard))
        by_group = np.split(whole_lengths, counts.cumsum()[:-1])
        return [Group(shard, *group) for group in zip(firsts.tolist(), by_group)]

    def has_same_lengths(self, number: int, group: Group) -> bool:
        """Tell whether a group has the lengths that it was planned with."""
        return bool(hash_of(group.lengths) == self._group_hashes[number])

    def pack_again(self, groups: Iterable[Group]) -> Iterator[tuple[int, Contents]]:
        """Yield the number and the rows of each group, packed as they were for the plan."""
        for group, rows in self._packed(groups):
            number = int(self.document_starts.searchsorted(group.first_document))
            if rows.item_count != self.row_starts[number + 1] - self.row_starts[number]:
                raise DataError(
                    f"{self.catalog.describe_shard(group.shard)}: its lengths have changed since "
                    "the mix was built. Build the mix again"
                )
            yield number, rows._replace(samples=group.first_document + rows.samples)

    def can_replace(self, sample: int, piece: Ints, tools: FillerTools) -> bool:
        """A whole sample or a chat must fit the room that the failed one had. Texts are cut."""
        if not (self._packs_samples or self._packs_chats):
            return True
        samples = np.array([sample])
        [shard], _ = self.catalog.locate(self.selected.stored(samples))
        lengths = tools.lengths_of(self.catalog, self.lengths_edition)
        [length] = self._whole_lengths(lengths.of_selected(self.selected, samples, int(shard)))
        return bool(0 < length <= piece[packing.LENGTH])

    def describe(self, row: ReportRow) -> list[ReportRow]:
        too_long = self._facts["too_long"]
        cut_documents = {
            "split": too_long if self._too_long == "split" else 0,
            "truncated": too_long if self._too_long == "truncate" else 0,
        }
        return [self.totals.added_to(row) | cut_documents]

    def describe_piece(self, piece: Ints) -> dict[str, int]:
        row, start, length = piece[[packing.ROW, packing.START, packing.LENGTH]].tolist()
        if self._packs_samples:
            return {"row": row}
        return {"row": row, "start": start, "stop": start + length}

    def fingerprint(self, shards: Ints | None = None) -> str:
        hashes = self._group_hashes
        if shards is not None:
            hashes = hashes[np.isin(self.group_shards, shards)]
        of_lengths = xxhash.xxh64_hexdigest(hashes.astype("<i8").tobytes())
        return self._samples_fingerprint(shards) + of_lengths

    def recorded(self) -> dict[str, Any]:
        counts = np.diff(self.document_starts), np.diff(self.row_starts)
        rows = {
            "length": self._row_length,
            "too_long": self._too_long,
            "of_samples": self._packs_samples,
            "repacks": self._repacks,
            "totals": self._facts,
            "groups": pack_columns(self.group_shards, *counts, self._group_hashes),
        }
        if self.multiple > 1:
            rows["multiple"] = self.multiple
        return {"rows": rows}

    def saved_settings(self) -> dict[str, str]:
        saved = {"pack": f"{self._row_length} {self._too_long}"}
        if self.multiple > 1:
            saved["multiple"] = str(self.multiple)
        return saved

    def raw_fingerprint(self, tokenizer: Tokenizer | None, shards: Ints | None = None) -> str:
        """The first states of packed rows hash the tokenizer in place of the lengths."""
        raw = tokenizer.as_raw() if tokenizer else None
        return self._samples_fingerprint(shards) + digest(raw.fingerprint if raw else "")

    def is_alike_with(self, one: Lengths, other: Lengths, shards: Ints | None) -> bool:
        if super().is_alike_with(one, other, shards):
            return True
        parts = parts_of(self.catalog, self.selected, shards)

        def is_alike(part: Part) -> bool:
            first = read_part(self.selected, one, part).lengths
            second = read_part(self.selected, other, part).lengths
            return np.array_equal(self._whole_lengths(first), self._whole_lengths(second))

        title = f"Comparing the lengths of {self.catalog.description}"
        return all(list(each_of(self.catalog, is_alike, parts, title, cores())))

    def describe_change(self, is_saved: Callable[[str], bool]) -> str:
        if not self.selected.is_whole:  # the state has one hash of both
            return "has another selection, or other lengths for its samples"
        if self._packs_samples:
            return "has other lengths for pack.by"
        cause = "the tokenizer" if self._tokenizes else "end_token"
        if self._packs_chats:
            cause = "the tokenizer or the chat template"
        return f"has other token counts, most likely since {cause} differs from the checkpoint's"


def loaded_together(catalog: Catalog, group_shards: Ints, groups: Ints) -> list[list[int]]:
    """Divide some rising groups into those of one shard, or of one range of its lengths."""
    in_common = [group_shards[groups]]
    if catalog.format.lists_lengths:
        in_common += [groups - np.arange(len(groups)), groups // _GROUPS_IN_A_RANGE]
    return [part.tolist() for part in np.split(groups, runs(*in_common)[0][1:])]


def hash_of(lengths: Ints) -> int:
    """Return the hash by which a group's lengths are recognised."""
    return xxhash.xxh32_intdigest(lengths.astype("<i8").tobytes())


class _RowFiller(Filler):
    """Finds the documents of a subset's rows, which are then read like any samples.

    In a sliced pass a pool is a run of a shuffle window's places. These hold random rows of the
    window, so a pool has documents from all over it, and yet its size is bounded.

    A pass that is not sliced is shared by all lanes, and each would have to fill all such pools for
    its few rows. So a pool there is a run of rows in stored order, which takes only a few groups.
    """

    def __init__(self, rows: PackedRows, tools: FillerTools) -> None:
        self._rows = rows
        self._tools = tools

    def as_stored(self, items: Ints) -> Contents:
        return self._select(items, self._packed_groups)

    def _select(
        self, items: Ints, packed: Callable[[list[int]], Iterable[tuple[int, Contents]]]
    ) -> Contents:
        """Return some rows, given a function that yields some groups with all their rows."""
        groups, rows_in_group = find_runs(self._rows.row_starts, items)
        members = dict(places_by_value(groups))
        return Contents.merged(
            [
                (members[group], rows.select(rows_in_group[members[group]]))
                for group, rows in packed(list(members))
            ]
        )

    def items_with(self, samples: Ints, order: Order, key: int) -> Ints:
        groups = np.unique(find_runs(self._rows.document_starts, samples)[0])
        found = []
        for group, packed in self._packed_groups(groups.tolist()):
            pieces = np.flatnonzero(np.isin(packed.samples, samples))
            found.append(self._rows.row_starts[group] + find_runs(packed.starts, pieces)[0])
        return np.unique(np.concatenate(found))

    def delivered_at(self, order: Order, in_pools: PassPosition) -> PassPosition:
        if order.sliced:
            return in_pools
        return in_pools.moved_to(place_in_whole_pass(in_pools.place, in_pools.length, in_pools.key))

    def exchanges(self, order: Order) -> bool:
        return order.version >= _FIRST_VERSION_WITH_POOLS

    def largest_pool(self, order: Order) -> int:
        """It depends on the order's shards alone, and so stays when the subset gets more."""
        first_rows = order.shard_starts
        if first_rows is None:
            first_rows = starts_of(order.counts)[:-1]
        documents = self._rows.documents_in(first_rows, order.counts)
        size = min(_POOL_ROWS, _POOL_DOCUMENTS * order.size // documents)
        if order.sliced:
            return max(1, min(size, order.sizes.window))
        return max(1, size // _SHARED_POOL_DIVISOR)

    def find_pools(self, shuffle: Shuffle, position: PassPosition) -> PoolPlaces:
        order = shuffle.orders[position.order[0]]
        place = position.place
        if not order.sliced:
            place = whole_pass(place, position.length, position.key)  # in stored order
        position = position._replace(place=place, clock=place)  # rows have no use for a clock
        windows = whole_windows(shuffle, position)
        start, size = window_of(windows.offset, windows.size, self.largest_pool(order))
        return PoolPlaces(position, windows.offset - start, size)

    def fill(self, shuffle: Shuffle, pools: Sequence[Pool]) -> Contents:
        return self._exchanged(self.as_stored(_rows_in(shuffle, pools)), pools)

    def fill_each(self, shuffle: Shuffle, pools: Iterable[Pool]) -> Iterator[Contents]:
        """Pack for many pools at once, shard by shard. Each pool has groups of many shards."""
        waiting = []
        is_needed = np.zeros(len(self._rows.group_shards), bool)
        group_documents = np.diff(self._rows.document_starts)
        nbytes = 0
        for pool in pools:
            rows = _rows_in(shuffle, [pool])
            waiting.append((pool, rows))
            groups = np.unique(find_runs(self._rows.row_starts, rows)[0])
            new_documents = int(group_documents[groups] @ ~is_needed[groups])
            nbytes += new_documents * _DOCUMENT_BYTES + len(rows) * _ROW_BYTES
            is_needed[groups] = True
            if nbytes >= _ROUND_BYTES:
                yield from self._fill_round(waiting, np.flatnonzero(is_needed))
                waiting = []
                is_needed[:] = False
                nbytes = 0
        yield from self._fill_round(waiting, np.flatnonzero(is_needed))

    def _fill_round(self, pools: list[tuple[Pool, Ints]], groups: Ints) -> Iterator[Contents]:
        """Fill some pools, each of which comes with its rows. Those are all in the `groups`."""
        packed = dict(self._packed_groups(groups.tolist()))
        for pool, rows in pools:
            stored = self._select(rows, lambda some: ((group, packed[group]) for group in some))
            yield self._exchanged(stored, [pool])

    def _exchanged(self, rows: Contents, pools: Sequence[Pool]) -> Contents:
        sizes = np.array([pool.size for pool in pools])
        return packing.exchange(rows, sizes, random_keys(pools), self._rows.multiple)

    def _packed_groups(self, groups: list[int]) -> Iterator[tuple[int, Contents]]:
        """Yield the rows of each group. The cached ones come first, before others evict them."""
        rows = self._rows
        cache = self._tools.cache
        missing = []
        for group in groups:
            if (rows, group) in cache:
                yield group, cache[rows, group]
            else:
                missing.append(group)
        if not missing:
            return

        lengths = self._tools.lengths_of(rows.catalog, rows.lengths_edition)
        load = functools.partial(rows.groups, lengths=lengths)
        loads = loaded_together(rows.catalog, rows.group_shards, np.array(missing))
        if rows.catalog.remote and len(loads) > 1:
            loaded = in_order(load, loads, SHARDS_AT_ONCE)
        else:
            loaded = map(load, loads)
        to_pack = itertools.chain.from_iterable(loaded)
        for group, contents in rows.pack_again(to_pack):
            packed = cache[rows, group] = contents.compact()
            yield group, packed


def _rows_in(shuffle: Shuffle, pools: Sequence[Pool]) -> Ints:
    """Return the stored rows that bring their pieces into some pools of one order."""
    order = shuffle.orders[pools[0].order]
    position = positions_in(pools)
    return shuffle.items_at(position) if order.sliced else order.in_subset(position.place)
