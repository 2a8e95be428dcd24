"""Marks the pieces of rows that were cut from token files without regard to their documents.

The ids stay as they are. Only the places where a piece begins are found, by the `Marks` that a
stretch brings along, or else by the end tokens.
"""

import itertools
from typing import Any

import numpy as np

from shardmix.catalog.selecting.token_views import lacks_documents
from shardmix.formats.base import DOCUMENTS
from shardmix.formats.tokens.documents import STRETCH_TOKENS
from shardmix.formats.tokens.marks import Marks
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
    first_tokens: list[int] = []
    parents: list[int] = []
    bounds = [0]
    for first, stop in itertools.pairwise(parts.bounds):
        goes_on_at = None  # the file and the token at which the latest piece's document does
        for part, (size, key, marks) in itertools.islice(all_parts, stop - first):
            first_piece = len(lengths)
            if marks is None:
                lengths.append(size)
                keys.append(key)
                first_tokens.append(-1)
            else:
                prefix = key[: key.rindex(":") + 1]
                for document, start, end, document_end in marks.pieces(size):
                    if goes_on_at == (prefix, start):
                        lengths[-1] += end - start
                    else:
                        lengths.append(end - start)
                        keys.append(f"{prefix}{document}")
                        first_tokens.append(start)
                    goes_on_at = (prefix, end) if end < document_end else None
            parents += [part] * (len(lengths) - first_piece)
        bounds.append(len(lengths))
    return Division(
        np.array(lengths, np.int64),
        _taken(origins, parents) | {"__key__": keys},
        bounds,
        first_tokens=np.array(first_tokens, np.int64),
    )


class FilesWithoutDocuments:
    """Marks the pieces of those subsets whose token files have no list of documents.

    A piece ends after each end token, if that is known. It has the key of the file's sample in
    which it begins, which may be a later one than that of its row or its stretch.
    """

    def __init__(self, mixture: Mixture) -> None:
        self._applies = np.array([lacks_documents(subset.catalog) for subset in mixture.subsets])
        self._end_tokens = np.full(len(mixture.subsets), _NO_END_TOKEN)
        for number in np.flatnonzero(self._applies).tolist():
            subset = mixture.subsets[number]
            tokenizer = mixture.tokenizer_of(subset)
            pack = mixture.settings.pack_of(subset.catalog.name)
            # The plan has left no room to pad more pieces to a multiple.
            if tokenizer and tokenizer.end_token is not None and pack and pack.multiple == 1:
                self._end_tokens[number] = tokenizer.end_token
        self.are_in_mix = bool(self._applies.any())
        self._has_end_tokens = bool((self._end_tokens != _NO_END_TOKEN).any())

    def marked(self, pieces: Division, ids: Ints, subsets: Ints) -> Division:
        """Return the pieces of a batch, given its ids end to end and each row's subset."""
        if self._has_end_tokens:
            pieces = _at_end_tokens(pieces, ids, self._end_tokens[subsets])
        if pieces.first_tokens is None:
            return pieces
        keys = pieces.origins["__key__"].copy()
        first_tokens = pieces.first_tokens.tolist()
        rows = itertools.pairwise(pieces.bounds)
        for first, stop in itertools.compress(rows, self._applies[subsets].tolist()):
            keys[first:stop] = map(_key_at, keys[first:stop], first_tokens[first:stop])
        return pieces._replace(origins=pieces.origins | {"__key__": keys})


def _key_at(key: str, token: int) -> str:
    """Return the key of the sample that has a token, given any key of its file."""
    return key if token < 0 else f"{key.rpartition(':')[0]}:{token // STRETCH_TOKENS}"


def _at_end_tokens(pieces: Division, ids: Ints, end_tokens: Ints) -> Division:
    """End a piece after each end token, given that of each row."""
    starts = starts_of(pieces.lengths)
    row_starts = starts[pieces.bounds]
    is_end = ids == end_tokens.repeat(np.diff(row_starts))
    new_starts = sorted_distinct(np.concatenate([starts, np.flatnonzero(is_end) + 1]))
    parents = starts.searchsorted(new_starts[:-1], "right") - 1
    bounds = new_starts.searchsorted(row_starts).tolist()
    first_tokens = None
    if pieces.first_tokens is not None:
        of_parents = pieces.first_tokens[parents]
        first_tokens = np.where(of_parents < 0, -1, of_parents + new_starts[:-1] - starts[parents])
    origins = _taken(pieces.origins, parents.tolist())
    return Division(np.diff(new_starts), origins, bounds, first_tokens=first_tokens)


def _taken(origins: dict[str, list[Any]], places: list[int]) -> dict[str, list[Any]]:
    return {name: list(map(values.__getitem__, places)) for name, values in origins.items()}
