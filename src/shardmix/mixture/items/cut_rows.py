"""Items that are rows of a fixed length, cut anywhere from documents that lie end to end.

`CutRows` has what does not depend on how the documents are known. `DocumentRows` goes by their
lengths, in any format. stretch_rows.py has the rows of token files, which need no lengths.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE, Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.sample_set import SampleSet
from shardmix.config.lengths import Pack
from shardmix.errors import DataError, ShardmixError
from shardmix.mixture.items.base import Entry, FillerTools, Items, ItemShape, ReportRow
from shardmix.mixture.items.lengths import LengthScan, LengthTotals
from shardmix.mixture.items.packed_rows import hash_of, loaded_together
from shardmix.plan import packing
from shardmix.plan.cutting import RowLine
from shardmix.plan.pools import Contents, Filler, Pool, positions_in
from shardmix.plan.shuffle import Order, Shuffle, ShuffleSizes
from shardmix.storage.storage import digest
from shardmix.util.arrays import Floats, Ints, find_runs, overlaps, starts_of
from shardmix.util.bitmap import RankedBitmap
from shardmix.util.compact import pack_columns
from shardmix.util.threads import in_order

_GROUP_DOCUMENTS = 2**10  # States have a hash of each group's lengths, so they depend on this.


class CutRows(Items):
    """Each item is a row. Rows in stored order give their shard's tokens in stored order.

    Attributes:
        line: Has the tokens that are delivered, and says where rows are cut.
    """

    entry = Entry.ROW_OF_TOKENS
    expands_by_reading = True
    splits_documents = True

    def __init__(
        self, catalog: Catalog, selected: SampleSet, shard_tokens: Ints, pack: Pack
    ) -> None:
        super().__init__(catalog, selected)
        self.line = RowLine(shard_tokens, pack.length)
        self.isolates = pack.isolate
        self.token_fields = pack.token_fields

    def _totals_of(self, documents: int) -> LengthTotals:
        """Return the totals of rows that leave no document out."""
        tokens = self.line.tokens
        fill = tokens / max(1, self.line.row_count * self.line.row_length)
        return LengthTotals(
            samples=documents,
            lacking=0,
            dropped=0,
            length=tokens,
            delivered=tokens,
            fill=fill,
            padding=1 - fill,
            first_lost=None,
        )

    def describe_piece(self, piece: Ints) -> dict[str, int]:
        row, start, length = piece[[packing.ROW, packing.START, packing.LENGTH]].tolist()
        return {"row": row, "start": start, "stop": start + length}


class CutFiller(Filler):
    """The rows exchange nothing, so each has the same neighbouring documents in every pass."""

    def exchanges(self, order: Order) -> bool:
        return False

    def fill(self, shuffle: Shuffle, pools: Sequence[Pool]) -> Contents:
        return self.as_stored(shuffle.items_at(positions_in(pools)))


class DocumentRows(CutRows):
    """Only the tokens of each group of neighbouring documents are counted up front.

    A reader loads a group's lengths again, to find out which documents a row has.

    Args:
        scan: The subset's lengths.
        pack: The settings.
        kept: If given, the rows have only these documents.

    Attributes:
        group_shards: The shard of each group.
        document_starts: Each group's first document, followed by the total.
        token_starts: Where each group starts on the line, followed by the end.
    """

    def __init__(self, scan: LengthScan, pack: Pack, kept: RankedBitmap | None = None) -> None:
        self.kept = kept
        self.lengths_edition: str = scan.lengths.source.edition
        self._row_length = pack.length
        self._too_long = scan.rules.too_long
        self._tokenizes = pack.takes_text
        count = functools.partial(self._count_groups, scan)
        self._facts, groups = scan.cached(count, "cut", kept and kept.digest)
        self.group_shards, documents, tokens, self._group_hashes = groups.reshape(-1, 4).T
        self.document_starts = starts_of(documents)
        self.token_starts = starts_of(tokens)
        first_groups = self.group_shards.searchsorted(np.arange(len(scan.catalog.starts)))
        shard_tokens = np.diff(self.token_starts[first_groups])
        super().__init__(scan.catalog, scan.selected, shard_tokens, pack)
        self.totals = self._totals_of(self._facts["documents"])._replace(
            lacking=self._facts["lacking"],
            dropped=self._facts["too_long"] if self._too_long == "drop" else 0,
            first_lost=min(self._facts["refused_lacks"], default=None),
        )

    def only(self, kept: RankedBitmap, scan: LengthScan, pack: Pack) -> "DocumentRows | None":
        """Return the rows of only some documents, unless they make none."""
        rows = DocumentRows(scan, pack, kept)
        return rows if rows.line.row_count else None

    def _count_groups(self, scan: LengthScan) -> prepared.Result:
        """Return sums over all documents, and a flat table of the groups.

        A group has its shard, its numbers of documents and of tokens, and a hash of its lengths.
        """
        row_length = self._row_length
        names = ("documents", "lacking", "too_long", "split", "pieces", "length_read")
        sums: dict[str, Any] = dict.fromkeys(names, 0)
        groups = []
        first_document = 0
        shard_tokens = np.zeros(len(scan.catalog.rows), np.int64)
        for shard, _, exact_lengths in scan.by_part():
            lengths = _whole(exact_lengths)
            delivered = self._delivered(first_document, lengths)
            starts = shard_tokens[shard] + starts_of(delivered)
            pieces = ((starts[1:] - 1) // row_length - starts[:-1] // row_length + 1)[delivered > 0]
            sums["documents"] += len(pieces)
            sums["lacking"] += int(np.isnan(exact_lengths).sum())
            sums["too_long"] += int((lengths > row_length).sum())
            sums["split"] += int((pieces > 1).sum())
            sums["pieces"] += int(pieces.sum())
            sums["length_read"] += float(pieces @ lengths[delivered > 0].astype(float))
            for first in range(0, len(lengths), _GROUP_DOCUMENTS):
                group = slice(first, first + _GROUP_DOCUMENTS)
                tokens = delivered[group].sum()
                groups.append((shard, len(lengths[group]), tokens, hash_of(lengths[group])))
            first_document += len(lengths)
            shard_tokens[shard] = starts[-1]
        return sums, np.array(groups, np.int64).ravel()

    def _delivered(self, first_document: int, lengths: Ints) -> Ints:
        """Return how many tokens each of some consecutive documents has on the line."""
        if self.kept:
            stop = first_document + len(lengths)
            lengths = lengths * self.kept.bitmap.flags(first_document, stop)
        return packing.within_limit(lengths, self._row_length, self._too_long)

    def _shape(self) -> ItemShape:
        facts = self._facts
        # A whole document is read for each of its pieces, so long ones are read more often.
        mean_length_read = facts["length_read"] / facts["pieces"]
        rows_of_a_document = 1 + int(mean_length_read // self._row_length)
        return ItemShape(
            counts=self.line.counts,
            samples_per_item=facts["pieces"] / self.line.row_count,
            item_span=rows_of_a_document + 1,
            overlap=rows_of_a_document,
            samples_in_pass=self.totals.samples,
            row_length=self._row_length,
            read_factor=mean_length_read * self.totals.samples / self.line.tokens,
        )

    def with_blocks_near(self, window: int, block: float) -> ShuffleSizes:
        """Rows do not end where row groups do, so a block has many of the latter."""
        min_rows = self.catalog.decode_unit.uncut_block * self.items_per_stored_sample
        min_rows = max(min_rows, self.min_block_of_entries(parted_samples=1), self.shape.overlap)
        return ShuffleSizes(window, int(min(max(block, min_rows), self.shape.counts.max())))

    def open_filler(self, tools: FillerTools) -> Filler:
        return _DocumentFiller(self, tools)

    def load_groups(self, numbers: list[int], lengths: Lengths) -> list[Contents]:
        """Return some rising groups of one shard, as items that have their documents as samples.

        A document's two columns are its tokens on the line, and its whole length.
        """
        shard = int(self.group_shards[numbers[0]])
        documents = [np.arange(*self.document_starts[number : number + 2]) for number in numbers]
        indexes = self.selected.stored(np.concatenate(documents)) - self.catalog.starts[shard]
        loaded = _whole(lengths.of_samples(shard, indexes))
        by_group = np.split(loaded, np.cumsum(list(map(len, documents[:-1])), dtype=int))
        groups = []
        for number, of_group, whole in zip(numbers, documents, by_group):
            if hash_of(whole) != self._group_hashes[number]:
                raise self._changed_error(shard)
            delivered = self._delivered(int(of_group[0]), whole)
            pieces = np.column_stack([delivered, whole])
            groups.append(Contents(np.array([0, len(whole)]), of_group, pieces).compact())
        return groups

    def _changed_error(self, shard: int) -> ShardmixError:
        return DataError(
            f"{self.catalog.describe_shard(shard)}: its lengths have changed since the mix was "
            "built. Build the mix again"
        )

    def describe(self, row: ReportRow) -> list[ReportRow]:
        truncated = self._facts["too_long"] if self._too_long == "truncate" else 0
        return [self.totals.added_to(row) | {"split": self._facts["split"], "truncated": truncated}]

    def fingerprint(self, shards: Ints | None = None) -> str:
        hashes = self._group_hashes
        if shards is not None:
            hashes = hashes[np.isin(self.group_shards, shards)]
        return self._samples_fingerprint(shards) + digest(hashes.tolist())

    def recorded(self) -> dict[str, Any]:
        counts = np.diff(self.document_starts), np.diff(self.token_starts)
        rows = {
            "length": self._row_length,
            "too_long": self._too_long,
            "fit": "cut",
            "totals": self._facts,
            "groups": pack_columns(self.group_shards, *counts, self._group_hashes),
        }
        return {"rows": rows}

    def saved_settings(self) -> dict[str, str]:
        return {"pack": f"{self._row_length} {self._too_long}", "fit": "cut"}

    def describe_change(self, is_saved: Callable[[str], bool]) -> str:
        if not self.selected.is_whole:  # the state has one hash of both
            return "has another selection, or other lengths for its samples"
        if self.catalog.format.lists_lengths:
            return "has other token files, or was cut by their sizes and now goes by its documents"
        cause = "the tokenizer" if self._tokenizes else "end_token"
        return f"has other token counts, most likely since {cause} differs from the checkpoint's"


def _whole(lengths: Floats) -> Ints:
    """Return counts of tokens as integers, with 0 for a missing one."""
    return np.nan_to_num(lengths).astype(np.int64)


class _DocumentFiller(CutFiller):
    """Finds the documents of a subset's rows, which are then read like any samples."""

    def __init__(self, rows: DocumentRows, tools: FillerTools) -> None:
        self._rows = rows
        self._tools = tools

    def as_stored(self, items: Ints) -> Contents:
        starts, stops = self._rows.line.bounds_of(items)
        groups = np.unique(overlaps(self._rows.token_starts, starts, stops).runs)
        documents, tokens = self._documents_of(groups)
        # Those groups lie end to end without the others, and each row moves with its own.
        first_groups, offsets = find_runs(self._rows.token_starts, starts)
        moved = tokens[documents.starts[groups.searchsorted(first_groups)]] + offsets
        parts = overlaps(tokens, moved, moved + stops - starts)
        pieces = np.column_stack([parts.offsets, parts.lengths, documents.pieces[parts.runs, 1]])
        return Contents(parts.starts, documents.samples[parts.runs], pieces)

    def items_with(self, samples: Ints, order: Order, key: int) -> Ints:
        rows = self._rows
        groups = np.unique(find_runs(rows.document_starts, samples)[0])
        documents, tokens = self._documents_of(groups)
        places = documents.samples.searchsorted(samples)
        group = find_runs(documents.starts, places)[0]
        starts = rows.token_starts[groups[group]] + tokens[places] - tokens[documents.starts[group]]
        return rows.line.rows_with(starts, starts + documents.pieces[places, 0])

    def _documents_of(self, groups: Ints) -> tuple[Contents, Ints]:
        """Return some rising groups, and where their documents start if they lie end to end."""
        loaded = dict(self._load(groups))
        documents = Contents.joined([loaded[group] for group in groups.tolist()])
        return documents, starts_of(documents.pieces[:, 0])

    def _load(self, groups: Ints) -> Iterator[tuple[int, Contents]]:
        """Yield each group. The cached ones come first, before others evict them."""
        rows = self._rows
        cache = self._tools.cache
        is_cached = np.array([(rows, group) in cache for group in groups.tolist()])
        for group in groups[is_cached].tolist():
            yield group, cache[rows, group]
        if is_cached.all():
            return

        lengths = self._tools.lengths_of(rows.catalog, rows.lengths_edition)
        load = functools.partial(rows.load_groups, lengths=lengths)
        together = loaded_together(rows.catalog, rows.group_shards, groups[~is_cached])
        is_slow = rows.catalog.remote and len(together) > 1
        loaded = in_order(load, together, SHARDS_AT_ONCE) if is_slow else map(load, together)
        for numbers, of_numbers in zip(together, loaded):
            for group, documents in zip(numbers, of_numbers):
                cache[rows, group] = documents
                yield group, documents
