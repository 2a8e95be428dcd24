"""Says which documents a stretch of tokens has, in a form that is cheap to make, keep and join."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmix.util.arrays import Ints, ranges, starts_of

# The columns of a table of pieces. Each piece is the part of one document in one stretch.
DOCUMENT = 0  # its number in the file
PIECE_NUMBER = 1  # among those of the stretch
PIECE_LENGTH = 2
FIRST_TOKEN = 3  # of the piece, in the file
DOCUMENT_END = 4  # in the file
_COLUMNS = 5
_PIECE_BYTES = _COLUMNS * 8


@dataclass(slots=True, eq=False)
class Marks:
    """The pieces of one stretch.

    Where documents are unknown it has one piece. That has the number of the file's usual sample in
    which the stretch begins, and belongs to a document that never ends.

    Attributes:
        table: The bytes of its table of pieces. Unlike lists, they give the garbage collector no
            work while they wait in the buffer.
        skipped: How many of its first tokens are left out.
    """

    table: bytes
    skipped: int = 0

    def pieces(self, size: int) -> Iterator[tuple[int, int, int, int]]:
        """Yield the pieces of the next `size` tokens.

        Each is its document, its first token and its stop in the file, and its document's end.
        """
        table = pieces_in(self.table).tolist()
        start = table[0][FIRST_TOKEN] + self.skipped
        for document, _, length, first_token, document_end in table:
            first = max(first_token, start)
            stop = min(first_token + length, start + size)
            if first < stop:
                yield document, first, stop, document_end


def pieces_in(table: bytes) -> Ints:
    """Return a row for each piece in the bytes of a table, or of several that were joined."""
    return np.frombuffer(table, np.int64).reshape(-1, _COLUMNS)


def tables_by_documents(bounds: Ints, first_document: int, document_bounds: Ints) -> list[bytes]:
    """Return `Marks.table` for neighbouring stretches, given the documents that cover them."""
    documents = np.flatnonzero(document_bounds[1:] > document_bounds[:-1])  # empty ones make none
    ends = document_bounds[documents + 1]
    firsts = ends.searchsorted(bounds[:-1], "right")
    counts = ends.searchsorted(bounds[1:], "left") + 1 - firsts
    numbers = ranges(0, counts)
    meeting = firsts.repeat(counts) + numbers
    starts = np.maximum(document_bounds[documents[meeting]], bounds[:-1].repeat(counts))
    lengths = np.minimum(ends[meeting], bounds[1:].repeat(counts)) - starts
    columns = [first_document + documents[meeting], numbers, lengths, starts, ends[meeting]]
    return _cut_into_tables(columns, counts)


def tables_of_one_piece(bounds: Ints, documents: Ints) -> list[bytes]:
    """Return `Marks.table` for stretches whose documents are unknown, under these numbers."""
    zeros = np.zeros_like(documents)
    never = zeros + np.iinfo(np.int64).max
    return _cut_into_tables([documents, zeros, np.diff(bounds), bounds[:-1], never], zeros + 1)


def _cut_into_tables(columns: list[Ints], counts: Ints) -> list[bytes]:
    data = np.column_stack(columns).tobytes()
    edges = (starts_of(counts) * _PIECE_BYTES).tolist()
    return [data[start:stop] for start, stop in itertools.pairwise(edges)]
