"""Items that are rows of a fixed length, packed from documents or from whole samples.

Only each group's count of rows is kept. A reader packs a group again, by plan/packing.py, to find
out which pieces of which documents a row has.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash
from cachetools import LRUCache

from shardmix.catalog.catalog import SHARDS_AT_ONCE, Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.shard_loop import each_shard
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer
from shardmix.config.lengths import Pack
from shardmix.errors import DataError, warn
from shardmix.mixture.items.base import Entry, Expander, Items, ItemShape, ReportRow
from shardmix.mixture.items.lengths import LengthScan, LengthTotals, selected_lengths
from shardmix.plan import packing
from shardmix.plan.plan import Batches
from shardmix.plan.shuffle import ShuffleSizes
from shardmix.storage.storage import digest
from shardmix.util.arrays import (
    Floats,
    Ints,
    ceil_div,
    find_runs,
    places_by_value,
    ranges,
    runs,
    stable_order,
    starts_of,
)
from shardmix.util.caches import sized_lru
from shardmix.util.processes import cores
from shardmix.util.text import printable
from shardmix.util.threads import in_order

_CACHED_BYTES = 2**26  # of the groups that a reader has packed
_NOTABLE_ROUNDING = 0.02  # of the total length


class PackedGroup(NamedTuple):
    """The rows of one group of documents."""

    pieces: Ints  # from `packing.pack_documents`, with the subset's numbers for the documents
    row_starts: Ints  # each row's first piece, followed by the total


class PackedRows(Items):
    """Each item is a row, with pieces of the documents of one group.

    Args:
        scan: The subset's lengths.
        pack: The settings. With `pack.by`, a document is a whole sample with a stored length.

    Attributes:
        group_shards: The shard of each group.
        document_starts: Each group's first document, followed by the total.
        row_starts: Each group's first row, followed by the total.
    """

    expands_by_reading = True
    why_no_substitute = "were corrupt too, or did not fit its place in the row"

    def __init__(self, scan: LengthScan, pack: Pack) -> None:
        super().__init__(scan.catalog, scan.selected)
        self.entry = Entry.ROW_OF_SAMPLES if pack.by else Entry.ROW_OF_TOKENS
        self.isolates = pack.isolate
        self.token_fields = () if pack.by else pack.token_fields
        self.lengths_edition: str = scan.lengths.source.edition
        self._row_length = pack.length
        self._packs_samples = bool(pack.by)
        self._tokenizes = pack.tokenizer is not None
        self._too_long = scan.rules.too_long
        self._facts, groups = scan.cached(functools.partial(self._pack_groups, scan), "groups")
        self.group_shards, documents, rows, self._group_hashes = groups.reshape(-1, 4).T
        self.document_starts = starts_of(documents)
        self.row_starts = starts_of(rows)
        self.totals = self._totals()
        if self._facts["rounding"] > _NOTABLE_ROUNDING * self.totals.length:
            warn(
                f"{self.catalog.description}: packing rounds each length up to a whole number, "
                f"which leaves {self.totals.padding:.0%} of the rows empty. Store "
                f"{printable(pack.by)} in a smaller unit"
            )

    def _pack_groups(self, scan: LengthScan) -> prepared.Result:
        """Return sums over all documents, and a flat table of the groups.

        A group has its shard, its numbers of documents and of rows, and a hash of its lengths.
        """
        row_length = self._row_length
        sums: dict[str, Any] = dict.fromkeys(
            ("with_length", "lacking", "too_long", "pieces", "length_read", "length"), 0
        )
        rounding = 0.0
        groups = []
        for shard, (_, exact_lengths) in enumerate(scan.by_shard()):
            lengths = self._whole_lengths(exact_lengths)
            rounding += float(np.nansum((lengths - exact_lengths)[lengths <= row_length]))
            sums["with_length"] += int((lengths > 0).sum())
            sums["lacking"] += int(np.isnan(exact_lengths).sum())
            sums["too_long"] += int((lengths > row_length).sum())
            group_starts = packing.group_starts(lengths, row_length)
            for group_lengths in filter(len, np.split(lengths, group_starts[1:-1])):
                pieces = packing.pack_documents(group_lengths, row_length, self._too_long)
                row_count = int(pieces[:, packing.ROW].max(initial=-1)) + 1
                lengths_hash = xxhash.xxh32_intdigest(group_lengths.astype("<i8").tobytes())
                groups.append((shard, len(group_lengths), row_count, lengths_hash))
                sums["pieces"] += len(pieces)
                sums["length"] += int(pieces[:, packing.LENGTH].sum())
                sums["length_read"] += int(pieces[:, packing.DOCUMENT_LENGTH].sum())
        if rounding:  # whole lengths stay integers in the report
            sums["length"] -= rounding
        return sums | {"rounding": rounding}, np.array(groups, np.int64).ravel()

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
            read_factor=mean_length_read / mean_length,
        )

    def with_blocks_near(self, window: int, block: int) -> ShuffleSizes:
        """Make a block a whole number of groups, since a group's rows share its documents.

        Groups do not end where row groups do, so a block has many of the latter.
        """
        rows_per_document = self.row_starts[-1] / self.document_starts[-1]
        min_rows = self.catalog.decode_unit.uncut_block * self.items_per_stored_sample
        block = min(max(block, int(min_rows)), int(self.shape.counts.max()))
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

    def open_expander(
        self, all_items: Sequence[Items], lengths_of: Callable[[Catalog], Lengths | None]
    ) -> Expander:
        return _RowExpander(all_items, lengths_of)

    def group_lengths(self, group: int, lengths: Lengths) -> Ints:
        """Return the lengths of a group's documents, as they are packed."""
        shard = int(self.group_shards[group])
        documents = np.arange(*self.document_starts[group : group + 2])
        indexes = self.selected.stored(documents) - self.catalog.starts[shard]
        return self._whole_lengths(lengths.of_shard(shard)[indexes])

    def pack_group(self, group: int, lengths: Lengths) -> PackedGroup:
        """Pack a group again, as it was packed for the plan."""
        group_lengths = self.group_lengths(group, lengths)
        pieces = packing.pack_documents(group_lengths, self._row_length, self._too_long)
        pieces[:, packing.DOCUMENT] += self.document_starts[group]
        piece_counts = np.bincount(pieces[:, packing.ROW])
        if len(piece_counts) != self.row_starts[group + 1] - self.row_starts[group]:
            raise DataError(
                f"{self.catalog.describe_shard(self.group_shards[group])}: its lengths have "
                "changed since the mix was built. Build the mix again"
            )
        return PackedGroup(pieces, starts_of(piece_counts))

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

    def raw_fingerprint(self, tokenizer: Tokenizer | None, shards: Ints | None = None) -> str:
        """The first states of packed rows hash the tokenizer in place of the lengths."""
        raw = tokenizer.as_raw() if tokenizer else None
        return self._samples_fingerprint(shards) + digest(raw.fingerprint if raw else "")

    def is_alike_with(self, one: Lengths, other: Lengths, shards: Ints | None) -> bool:
        if super().is_alike_with(one, other, shards):
            return True
        compared = range(len(self.catalog.rows)) if shards is None else set(shards.tolist())

        def is_alike(shard: int) -> bool:
            if shard not in compared:
                return True
            _, first = selected_lengths(self.catalog, self.selected, one, shard)
            _, second = selected_lengths(self.catalog, self.selected, other, shard)
            return np.array_equal(self._whole_lengths(first), self._whole_lengths(second))

        title = f"Comparing the lengths of {self.catalog.description}"
        return all(list(each_shard(self.catalog, is_alike, title, cores())))

    def describe_change(self, is_saved: Callable[[str], bool]) -> str:
        if self.selected.samples is not None:  # the state has one hash of both
            return "has another selection, or other lengths for its samples"
        if self._packs_samples:
            return "has other lengths for pack.by"
        cause = "the tokenizer" if self._tokenizes else "end_token"
        return f"has other token counts, most likely since {cause} differs from the checkpoint's"


class _RowExpander(Expander):
    """Replaces packed rows by their documents, which are then read like any samples."""

    def __init__(
        self, all_items: Sequence[Items], lengths_of: Callable[[Catalog], Lengths | None]
    ) -> None:
        self._rows: list[PackedRows] = []  # by subset
        self._lengths: dict[Catalog, Lengths] = {}  # in the edition that was planned with
        for rows in all_items:
            assert isinstance(rows, PackedRows)
            self._rows.append(rows)
            if rows.catalog not in self._lengths:
                lengths = lengths_of(rows.catalog)
                assert lengths is not None
                planned = lengths.source.in_edition(rows.lengths_edition)
                self._lengths[rows.catalog] = lengths.with_source(planned)
        self._groups: LRUCache[tuple[int, int], PackedGroup]  # by subset and group
        self._groups = sized_lru(_CACHED_BYTES, lambda group: group.pieces.nbytes)

    def expand(self, batches: Batches) -> Batches:
        """Return the batches with a sample for each piece. ROW is then the row in its batch."""
        tables = []
        entries = []  # for each piece, where its row stands in `batches`
        for subset, places in places_by_value(batches.subset):
            groups, rows_in_group = find_runs(self._rows[subset].row_starts, batches.sample[places])
            self._prefetch_lengths(subset, groups)
            for group, members in places_by_value(groups):
                pieces, row_starts = self._packed_group(subset, group)
                rows = rows_in_group[members]
                piece_counts = row_starts[rows + 1] - row_starts[rows]
                tables.append(pieces[ranges(row_starts[rows], piece_counts)])
                entries.append(np.repeat(places[members], piece_counts))

        entry = np.concatenate(entries)
        order = stable_order(entry)
        entry = entry[order]
        pieces = np.concatenate(tables)[order]
        pieces[:, packing.ROW] = ranges(0, np.diff(batches.bounds))[entry]
        return replace(
            batches,
            bounds=entry.searchsorted(batches.bounds),
            subset=batches.subset[entry],
            sample=pieces[:, packing.DOCUMENT],
            pad=batches.pad[entry],
            pieces=pieces,
        )

    def can_replace(self, subset: int, sample: int, piece: Ints) -> bool:
        """A whole sample must fit the room that the failed one had. Tokens are cut to fit."""
        rows = self._rows[subset]
        if rows.entry is Entry.ROW_OF_TOKENS:
            return True
        group, index = find_runs(rows.document_starts, sample)
        length = rows.group_lengths(int(group), self._lengths[rows.catalog])[index]
        return bool(0 < length <= piece[packing.LENGTH])

    def _packed_group(self, subset: int, group: int) -> PackedGroup:
        if (subset, group) not in self._groups:
            rows = self._rows[subset]
            self._groups[subset, group] = rows.pack_group(group, self._lengths[rows.catalog])
        return self._groups[subset, group]

    def _prefetch_lengths(self, subset: int, groups: Ints) -> None:
        """Load the lengths of remote shards side by side, for the groups that are not cached."""
        rows = self._rows[subset]
        if not rows.catalog.remote:
            return
        new_groups = [
            group for group in set(groups.tolist()) if (subset, group) not in self._groups
        ]
        shards = sorted(set(rows.group_shards[new_groups].tolist()))
        if len(shards) > 1:
            for _ in in_order(self._lengths[rows.catalog].of_shard, shards, SHARDS_AT_ONCE):
                pass  # they stay in the cache of `Lengths`
