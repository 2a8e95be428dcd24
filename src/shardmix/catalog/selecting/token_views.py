"""Translates between the two views of a subset of token files: its documents, and its tokens.

Under `pack.fit: cut` such a subset is planned and read as stretches of tokens, whose number follows
from the files' sizes. But `holdout`, keys, and the used samples of another fit are about documents.
Both views have the same shards in the same order.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.sample_set import Runs
from shardmix.catalog.selecting.shard_loop import each_of
from shardmix.errors import DataError, errors_at
from shardmix.formats.tokens import summaries
from shardmix.formats.tokens.documents import Documents
from shardmix.formats.tokens.format import TokenFormat
from shardmix.formats.tokens.stretches import StretchFormat
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, overlaps, places_by_value, starts_of
from shardmix.util.bitmap import Bitmap

_BOUNDS_AT_ONCE = 2**18


class Piece(NamedTuple):
    """A part of a document."""

    document: int  # its number in its file
    start: int
    stop: int


def token_starts_of(catalog: Catalog) -> Ints:
    """Return the number of each token file's first token in its catalog, followed by the total."""
    return starts_of(summaries.tokens_in(catalog.rows))


def lacks_documents(catalog: Catalog) -> bool:
    """Tell whether a catalog has token files of which nothing says where documents end."""
    if isinstance(catalog.format, StretchFormat):
        return not catalog.format.traits.has_documents
    is_of_tokens = isinstance(catalog.format, TokenFormat)
    return is_of_tokens and not summaries.knows_documents(catalog.rows).any()


@contextlib.contextmanager
def documents_of(catalog: Catalog, shard: int, storage: Storage) -> Iterator[Documents]:
    """Open the index of one token file, in either view. The block's errors name the file."""
    assert isinstance(catalog.format, TokenFormat | StretchFormat)
    with errors_at(catalog.describe_shard(shard)):
        yield catalog.format.open_file(storage, catalog.url(shard), catalog.summary(shard)).samples


def view_for_key(catalog: Catalog, key: str, storage: Storage) -> Catalog:
    """Return a catalog whose samples have keys such as a batch's.

    For one of stretches, that has the documents of the file that the key names, and no others.
    """
    if not isinstance(catalog.format, StretchFormat):
        return catalog
    rows = catalog.rows.copy()
    rows["count"] = 0
    for shard in range(len(rows)):
        if key.startswith(catalog.key_prefix(shard)):
            with documents_of(catalog, shard, storage) as documents:
                rows["count"][shard] = documents.count
    starts = starts_of(rows["count"])
    return replace(catalog, format=catalog.format.files, rows=rows, starts=starts, stretch_tokens=0)


def refuse_other_files(stretches: Catalog, documents: Catalog) -> None:
    """Raise unless both views have the same files, and counted the same tokens in each."""
    if not np.array_equal(stretches.url_bytes, documents.url_bytes):
        raise DataError(f"{stretches.description}: its shards have changed. Build the mix again")
    by_size, counted = summaries.tokens_in(stretches.rows), summaries.tokens_in(documents.rows)
    for shard in np.flatnonzero(by_size != counted).tolist():
        if shard not in documents.damaged:
            raise DataError(
                f"{stretches.describe_shard(shard)}: it has {counted[shard]:,} tokens, but its "
                f"size and the header of the subset's first file gave {by_size[shard]:,}. If their "
                "types differ, make them two subsets. Otherwise run `shardmix index`"
            )


def pieces_in(documents: Documents, start: int, stop: int) -> list[Piece]:
    """Return the parts of documents that make up a range of a file's tokens."""
    first, bounds = documents.meeting(start, stop)
    parts = overlaps(bounds, np.array([start]), np.array([stop]))
    columns = first + parts.runs, parts.offsets, parts.offsets + parts.lengths
    return list(map(Piece._make, np.column_stack(columns).tolist()))


def tokens_of(chosen: Runs, documents: Catalog, stretches: Catalog, storage: Storage) -> Runs:
    """Return the tokens of some documents. Indexes are read only where a run starts or stops.

    Args:
        chosen: The documents' stored numbers.
        documents: The catalog that numbers them.
        stretches: The other view, which numbers the tokens.
        storage: Has the subset's options.
    """
    shards, indexes = documents.locate(np.column_stack([chosen.firsts, chosen.stops]).ravel())
    inner = np.flatnonzero(indexes > 0)
    by_shard = [(shard, inner[places]) for shard, places in places_by_value(shards[inner])]

    def starts_in_shard(edges: tuple[int, Ints]) -> Ints:
        shard, places = edges
        with documents_of(documents, shard, storage) as index:
            return _starts_at(index, indexes[places])

    def look_up() -> prepared.Result:
        title = f"Finding the tokens of some documents of {documents.description}"
        starts = np.zeros(len(indexes), np.int64)
        found = each_of(documents, starts_in_shard, by_shard, title, local_threads=1)
        for (_, places), in_shard in zip(by_shard, found):
            starts[places] = in_shard
        return {}, starts

    def purpose() -> object:
        return "tokens of documents", chosen.digest

    starts = prepared.once([documents], storage, purpose, look_up)[1] if by_shard else 0
    edges = token_starts_of(stretches)[shards] + starts
    return Runs.of(edges[::2], edges[1::2])


def _starts_at(documents: Documents, numbers: Ints) -> Ints:
    """Return the first token of some rising documents. Near ones are read together."""
    starts = []
    for _, places in places_by_value(numbers // _BOUNDS_AT_ONCE):
        near = numbers[places]
        starts.append(documents.bounds(int(near[0]), int(near[-1]) + 1)[near - near[0]])
    return np.concatenate(starts)


def documents_with(tokens: Runs, documents: Catalog, storage: Storage) -> tuple[Bitmap, int]:
    """Return the documents that have any of some tokens, and how many other tokens they have.

    This goes through the indexes of those files that have any.
    """
    token_starts = token_starts_of(documents)

    def bounds_in_parts(shard: int) -> Iterator[tuple[int, Ints]]:
        count = int(documents.rows["count"][shard])
        with documents_of(documents, shard, storage) as index:
            for first in range(0, count, _BOUNDS_AT_ONCE):
                bounds = index.bounds(first, min(first + _BOUNDS_AT_ONCE, count))
                yield int(documents.starts[shard]) + first, token_starts[shard] + bounds

    def search() -> prepared.Result:
        found = Bitmap(int(documents.starts[-1]))
        others = 0
        for shard in np.flatnonzero(np.diff(tokens.count_below(token_starts))).tolist():
            for first, bounds in bounds_in_parts(shard):
                counts = np.diff(tokens.count_below(bounds))
                found.add_flagged(first, counts > 0)
                others += int((np.diff(bounds) - counts) @ (counts > 0))
        return {"others": others}, np.asarray(found.packed)

    def purpose() -> object:
        return "documents with tokens", tokens.digest

    facts, packed = prepared.once([documents], storage, purpose, search)
    return Bitmap(int(documents.starts[-1]), packed.tobytes()), facts["others"]
