"""Marks the pieces of rows that were cut from token files without regard to their documents.

The ids stay as they are. Only the places where a piece begins are found, by the `Marks` that a
stretch brings along, or else by the end tokens.
"""

import itertools
from typing import Any

import numpy as np

from shardmix.catalog.selecting.token_views import lacks_documents
from shardmix.formats.base import DOCUMENTS
from shardmix.formats.tokens.marks import Marks
from shardmix.mixture.items.cut_rows import CutRows
from shardmix.mixture.mixture import Mixture
from shardmix.plan.packing import START
from shardmix.read.raw_batch import Division, RawBatch
from shardmix.util.arrays import Ints, sorted_distinct, starts_of

_NO_END_TOKEN = -(2**62)


def marks_in(raw: RawBatch) -> list[Marks | None] | None:
    """Return the marks of each sample's planned part, or None if no sample is a stretch."""
    found = next((raw.columns[column] for column in raw.columns if column.name == DOCUMENTS), None)
    if found is None:
        return None
    return [
        Marks(marks.table, start) if start and type(marks) is Marks else marks
        for marks, start in zip(found, raw.pieces[:, START].tolist())
    ]


def by_documents(parts: Division) -> Division:
    """Make a piece of each document in parts of stretches. Their origins have their `Marks`.

    A document that goes on from one part into the next of its row is one piece.
    """
    origins = dict(parts.origins)
    all_parts = enumerate(zip(parts.lengths.tolist(), origins["__key__"], origins.pop(DOCUMENTS)))
    lengths: list[int] = []
    keys: list[str] = []
    parents: list[int] = []
    bounds = [0]
    for first, stop in itertools.pairwise(parts.bounds):
        goes_on_at = None  # the file and the token at which the latest piece's document does
        for part, (size, key, marks) in itertools.islice(all_parts, stop - first):
            first_piece = len(lengths)
            if marks is None:
                lengths.append(size)
                keys.append(key)
            else:
                prefix = key[: key.rindex(":") + 1]
                for document, start, end, document_end in marks.pieces(size):
                    if goes_on_at == (prefix, start):
                        lengths[-1] += end - start
                    else:
                        lengths.append(end - start)
                        keys.append(f"{prefix}{document}")
                    goes_on_at = (prefix, end) if end < document_end else None
            parents += [part] * (len(lengths) - first_piece)
        bounds.append(len(lengths))
    return Division(
        np.array(lengths, np.int64), _taken(origins, parents) | {"__key__": keys}, bounds
    )


def end_tokens_of(mixture: Mixture) -> Ints | None:
    """Return for each subset the token that alone shows where documents end, if any has one."""
    end_tokens = np.full(len(mixture.subsets), _NO_END_TOKEN)
    for number, subset in enumerate(mixture.subsets):
        tokenizer = mixture.tokenizer_of(subset)
        is_unmarked = isinstance(subset.items, CutRows) and lacks_documents(subset.catalog)
        if is_unmarked and tokenizer and tokenizer.end_token is not None:
            end_tokens[number] = tokenizer.end_token
    return end_tokens if (end_tokens != _NO_END_TOKEN).any() else None


def at_end_tokens(pieces: Division, ids: Ints, end_tokens: Ints) -> Division:
    """End a piece after each end token, given each row's entry of `end_tokens_of`."""
    starts = starts_of(pieces.lengths)
    row_starts = starts[pieces.bounds]
    is_end = ids == end_tokens.repeat(np.diff(row_starts))
    new_starts = sorted_distinct(np.concatenate([starts, np.flatnonzero(is_end) + 1]))
    parents = (starts.searchsorted(new_starts[:-1], "right") - 1).tolist()
    bounds = new_starts.searchsorted(row_starts).tolist()
    return Division(np.diff(new_starts), _taken(pieces.origins, parents), bounds)


def _taken(origins: dict[str, list[Any]], places: list[int]) -> dict[str, list[Any]]:
    return {name: list(map(values.__getitem__, places)) for name, values in origins.items()}
