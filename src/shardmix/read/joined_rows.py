"""Delivers packed rows with their tokens joined, where a whole chunk comes from token files.

That is the usual chunk of a pretraining run. Its pieces are listed for all batches at once, in
numpy. The steps that other samples take one by one would last longer than filling the tensors.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.config.lengths import INPUT_IDS, LABELS
from shardmix.formats.base import DOCUMENTS
from shardmix.formats.tokens import marks
from shardmix.formats.tokens.stretches import StretchTable
from shardmix.formats.tokens.table import TokenTable
from shardmix.mixture.items.base import Entry
from shardmix.plan.packing import DOCUMENT_LENGTH, LENGTH, ROW, START
from shardmix.read.buffer import Taken
from shardmix.read.chunks import Chunk
from shardmix.read.raw_batch import Division, JoinedRows
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, objects, ranges, runs, starts_of


class _Pieces(NamedTuple):
    """The pieces of a chunk. Each array has an entry for each."""

    samples: Ints  # the place in the chunk of the sample in which it begins
    documents: Ints  # the number of its document in the file
    lengths: Ints
    first_tokens: Ints | None = None  # in the file, if the samples are stretches


def can_join(chunk: Chunk, taken: Taken, shards: ShardTable) -> bool:
    """Tell whether one table of token files has all that a chunk's rows need, as it is stored."""
    samples, *partners = chunk.lists
    table = taken.table
    mixture = shards.mixture
    if not isinstance(table, TokenTable | StretchTable) or len(table) != chunk.samples:
        return False
    if mixture.entry is not Entry.ROW_OF_TOKENS or mixture.changes_samples:
        return False
    if partners or shards.reports_entries:
        return False
    fields = {column.field for column in taken.columns} - {DOCUMENTS}
    if INPUT_IDS not in fields or any(column.name != column.field for column in taken.columns):
        return False
    for source in set(samples.source.tolist()):
        subset = shards.subsets[source]
        if not (subset.catalog.has_numbered_keys and fields.issubset(subset.items.token_fields)):
            return False
    return np.array_equal(table.lengths, chunk.batches.pieces[:, DOCUMENT_LENGTH])


def joined_rows(chunk: Chunk, taken: Taken, shards: ShardTable) -> Iterator[JoinedRows]:
    """Yield the rows of each batch of a chunk, if `can_join` allows it."""
    table = taken.table
    assert isinstance(table, TokenTable | StretchTable)
    [samples] = chunk.lists
    planned = chunk.batches.pieces
    batch_of_sample = np.arange(len(chunk)).repeat(np.diff(samples.bounds))
    row_starts, row_sizes = runs(batch_of_sample, planned[:, ROW])
    if isinstance(table, StretchTable):
        row_of_sample = np.arange(len(row_starts)).repeat(row_sizes)
        pieces = _pieces_of_stretches(table, planned, row_of_sample)
    else:
        pieces = _Pieces(np.arange(len(table)), samples.index, planned[:, LENGTH].copy())

    first_pieces = np.append(pieces.samples.searchsorted(row_starts), len(pieces.samples))
    numbers = ranges(0, np.diff(first_pieces))
    distinct_shards, shard_of_piece = np.unique(samples.shard[pieces.samples], return_inverse=True)
    prefixes = _by_piece(shards.key_prefix, distinct_shards, shard_of_piece)
    urls = _by_piece(shards.url, distinct_shards, shard_of_piece)
    piece_bounds = first_pieces.tolist()  # by row
    sample_bounds = itertools.pairwise(samples.bounds.tolist())  # by batch
    row_bounds = itertools.pairwise(row_starts.searchsorted(samples.bounds).tolist())
    parts = _Parts(table, planned)
    has_labels = any(column.field == LABELS for column in taken.columns)

    for (first_sample, stop_sample), (first_row, stop_row) in zip(sample_bounds, row_bounds):
        first = piece_bounds[first_row]
        in_batch = slice(first, piece_bounds[stop_row])
        documents = zip(prefixes[in_batch], pieces.documents[in_batch].tolist())
        keys = [f"{prefix}{document}" for prefix, document in documents]
        origins = {"__key__": keys, "__url__": urls[in_batch]}
        bounds = [start - first for start in piece_bounds[first_row : stop_row + 1]]
        first_tokens = None if pieces.first_tokens is None else pieces.first_tokens[in_batch]
        division = Division(
            pieces.lengths[in_batch], origins, bounds, numbers[in_batch], first_tokens
        )
        positions = slice(first_sample, stop_sample)
        labels = parts.joined(LABELS, positions) if has_labels else None
        yield JoinedRows(parts.joined(INPUT_IDS, positions), labels, division)


def _pieces_of_stretches(table: StretchTable, planned: Ints, row_of_sample: Ints) -> _Pieces:
    """Do what `piece_marks.by_documents` does, for the planned parts of a chunk's stretches."""
    marked = table.pieces()
    is_first = marked[:, marks.PIECE_NUMBER] == 0
    samples = is_first.cumsum() - 1
    piece_starts = marked[:, marks.FIRST_TOKEN]
    part_starts = piece_starts[is_first] + planned[:, START]
    starts = np.maximum(piece_starts, part_starts[samples])
    piece_stops = piece_starts + marked[:, marks.PIECE_LENGTH]
    stops = np.minimum(piece_stops, (part_starts + planned[:, LENGTH])[samples])

    kept = np.flatnonzero(starts < stops)
    samples, starts, stops, marked = samples[kept], starts[kept], stops[kept], marked[kept]
    # A document that goes on in the next part of its row is one piece. A row has only one shard.
    rows = row_of_sample[samples]
    is_unfinished = stops < marked[:, marks.DOCUMENT_END]
    goes_on = is_unfinished[:-1] & (stops[:-1] == starts[1:]) & (rows[:-1] == rows[1:])
    firsts = np.flatnonzero(np.append(True, ~goes_on))
    lengths = np.diff(starts_of(stops - starts)[np.append(firsts, len(kept))])
    return _Pieces(samples[firsts], marked[firsts, marks.DOCUMENT], lengths, starts[firsts])


def _by_piece(of_shard: Callable[[int], str], shards: Ints, shard_of_piece: Ints) -> list[str]:
    return objects(list(map(of_shard, shards.tolist())))[shard_of_piece].tolist()


class _Parts:
    """The planned parts of a table's samples."""

    def __init__(self, table: TokenTable | StretchTable, planned: Ints) -> None:
        self._table = table
        self._starts: list[int] = planned[:, START].tolist()
        self._stops: list[int] = (planned[:, START] + planned[:, LENGTH]).tolist()

    def joined(self, field: str, positions: slice) -> NDArray[Any]:
        """Return the ids or the labels of the parts at some positions, end to end."""
        views = self._table.values(field, positions, compact=True)
        spans = zip(views, self._starts[positions], self._stops[positions])
        joined = b"".join([view[start:stop] for view, start, stop in spans])
        return np.frombuffer(joined, views[0].format)
