"""Delivers a chunk of `fit: cut` in which each row is one whole stretch of a token file.

That is the usual chunk of a pretraining run. Its pieces are listed for all batches at once, and no
value is made for a single stretch, which would take several times as long as filling the tensors.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from shardmix.config.lengths import INPUT_IDS, LABELS
from shardmix.formats.base import DOCUMENTS
from shardmix.formats.tokens.marks import DOCUMENT, PIECE_LENGTH, PIECE_NUMBER
from shardmix.formats.tokens.stretches import StretchTable
from shardmix.plan.packing import DOCUMENT_LENGTH, LENGTH, ROW
from shardmix.read.buffer import Taken
from shardmix.read.chunks import Chunk
from shardmix.read.raw_batch import Division, JoinedRows
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, objects


def are_whole_stretches(chunk: Chunk, taken: Taken, shards: ShardTable) -> bool:
    """Tell whether a table has all rows of a chunk, just as its batches are to get them."""
    samples, *partners = chunk.lists
    if not isinstance(taken.table, StretchTable) or len(taken.table) != chunk.samples:
        return False
    if partners or shards.mixture.changes_samples or shards.reports_entries:
        return False
    planned = chunk.batches.pieces
    has_one_in_each_row = np.array_equal(planned[:, ROW], samples.rows)
    if not has_one_in_each_row or (planned[:, LENGTH] != planned[:, DOCUMENT_LENGTH]).any():
        return False
    fields = {column.field for column in taken.columns} - {DOCUMENTS}
    is_renamed = any(column.name != column.field for column in taken.columns)
    used = (shards.subsets[source].items.token_fields for source in set(samples.source.tolist()))
    return INPUT_IDS in fields and not is_renamed and all(map(fields.issubset, used))


def joined_rows(chunk: Chunk, taken: Taken, shards: ShardTable) -> Iterator[JoinedRows]:
    """Yield the rows of each batch of a chunk that `are_whole_stretches`."""
    table = taken.table
    assert isinstance(table, StretchTable)
    has_labels = any(column.field == LABELS for column in taken.columns)
    pieces = table.pieces()
    lengths = pieces[:, PIECE_LENGTH].copy()
    numbers = pieces[:, PIECE_NUMBER].copy()
    first_pieces = np.append(np.flatnonzero(numbers == 0), len(pieces))  # of each row
    distinct_shards, shard_of_row = np.unique(chunk.lists[0].shard, return_inverse=True)
    shard_of_piece = shard_of_row.repeat(np.diff(first_pieces))
    prefixes = _for_each_piece(shards.key_prefix, distinct_shards, shard_of_piece)
    urls = _for_each_piece(shards.url, distinct_shards, shard_of_piece)
    row_starts = first_pieces.tolist()

    for first_row, stop_row in itertools.pairwise(chunk.batches.bounds.tolist()):
        rows = slice(first_row, stop_row)
        first = row_starts[first_row]
        in_batch = slice(first, row_starts[stop_row])
        documents = zip(prefixes[in_batch], pieces[in_batch, DOCUMENT].tolist())
        keys = [f"{prefix}{document}" for prefix, document in documents]
        bounds = [start - first for start in row_starts[first_row : stop_row + 1]]
        origins = {"__key__": keys, "__url__": urls[in_batch]}
        ids = table.joined_ids(rows)
        labels = table.joined_labels(rows, ids) if has_labels else None
        yield JoinedRows(
            ids, labels, Division(lengths[in_batch], origins, bounds, numbers[in_batch])
        )


def _for_each_piece(
    of_shard: Callable[[int], str], shards: Ints, shard_of_piece: Ints
) -> list[str]:
    return objects(list(map(of_shard, shards.tolist())))[shard_of_piece].tolist()
