"""A second view of token files, in which a sample is a stretch of one length, for `fit: cut`.

A file's number of stretches follows from its size. Its documents are looked up only as a stretch is
read, which then brings their bounds along.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.config.lengths import LABELS
from shardmix.errors import ConfigError
from shardmix.formats.base import DOCUMENTS, UNKNOWN, ShardFormat, ShardIndexer, Summary
from shardmix.formats.tables import ALL
from shardmix.formats.tokens.documents import STRETCH_TOKENS, Stretches
from shardmix.formats.tokens.file import TokenFile
from shardmix.formats.tokens.format import TokenFormat
from shardmix.formats.tokens.marks import Marks, pieces_in, tables_by_documents, tables_of_one_piece
from shardmix.formats.tokens.shard import TokenShard
from shardmix.formats.tokens.summaries import TOKEN_BYTES
from shardmix.formats.tokens.table import labels_of
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, Objects, objects

_MARKS, _IDS, _MASK = range(3)  # the columns of a table's cells
_OBJECT_BYTES = 64  # about what a `bytes` and its place in an array take beside its content


class Traits(NamedTuple):
    """What all token files of a subset must have in common, if the first is to stand for them."""

    dtype: str
    has_documents: bool
    has_mask: bool

    @classmethod
    def of(cls, file: TokenFile) -> "Traits":
        return cls(file.dtype.name, file.documents is not None, file.has_mask)

    def __str__(self) -> str:
        documents = "a list of documents" if self.has_documents else "no list of documents"
        return f"tokens of {self.dtype}, {documents} and {'a' if self.has_mask else 'no'} mask"


class StretchFormat(ShardFormat):
    """The files of a token format, as stretches.

    Attributes:
        files: The format, whose own samples are documents.
        length: The tokens of a stretch. A file's last one may be shorter.
        traits: Those of the subset's first file.
    """

    reads_fields_separately = True
    fingerprint_covers_order = False

    def __init__(self, files: TokenFormat, length: int, traits: Traits) -> None:
        self.name = files.name
        self.suffixes = files.suffixes
        self.files = files
        self.length = length
        self.traits = traits

    def open_file(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> TokenFile:
        """Do as `TokenFormat.open_file`, and refuse a file that the first did not stand for."""
        file = self.files.open_file(storage, url, known)
        if Traits.of(file) != self.traits:
            raise ConfigError(
                f"it has {Traits.of(file)}, but the subset's first file has {self.traits}. Copy "
                "what is missing, or make them two subsets"
            )
        if known.samples >= 0 and known.length != file.tokens * TOKEN_BYTES:
            raise ConfigError(
                f"it has {file.tokens:,} tokens, but its size and the header of the subset's first "
                f"file gave {known.length // TOKEN_BYTES:,}. Run `shardmix index` to count each"
            )
        return file

    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> TokenShard:
        file = self.open_file(storage, url, known)
        stretches = Stretches(file.tokens, self.length)
        summary = Summary(stretches.count, file.size, length=file.tokens * TOKEN_BYTES)
        return _StretchShard(file, stretches, summary, storage.limits)

    def indexer(self, storage: Storage, url: str, stat: Stat) -> ShardIndexer:
        raise TypeError("token files are indexed by their documents")


class _StretchShard(TokenShard):
    """Adds each stretch's `Marks` to its tokens."""

    def _read(self, fields: tuple[str, ...], bounds: Ints) -> Any:
        tokens = super()._read(fields, bounds)
        edges = (bounds - bounds[0]).tolist()
        columns = [self._marks(bounds), _cut_at(tokens.ids, edges)]
        if tokens.mask is not None:
            columns.append(_cut_at(tokens.mask, edges))
        cells = np.column_stack(list(map(objects, columns)))
        marks_bytes = np.fromiter(map(len, columns[0]), np.int64, len(cells))
        sizes = np.diff(bounds) * self._token_bytes(fields) + marks_bytes
        return StretchTable((*fields, DOCUMENTS), tokens.ids.dtype, cells, sizes)

    def _marks(self, bounds: Ints) -> list[bytes]:
        if self.file.documents is None:
            return tables_of_one_piece(bounds, bounds[:-1] // STRETCH_TOKENS)
        documents = self.file.documents.meeting(int(bounds[0]), int(bounds[-1]))
        return tables_by_documents(bounds, *documents)


def _cut_at(values: NDArray[Any], edges: list[int]) -> list[bytes]:
    view = values.data
    return [view[start:stop].tobytes() for start, stop in itertools.pairwise(edges)]


class StretchTable:
    """A `SampleTable` of stretches, with one more field that has their `Marks`.

    Each stretch has bytes of its own, so no token is copied as the buffer rearranges them.

    Args:
        fields: Those that it gives.
        dtype: That of the ids.
        cells: A row for each stretch: the bytes of its marks, of its ids, and of any mask.
        sizes: The length of each row's bytes together.
    """

    def __init__(
        self, fields: tuple[str, ...], dtype: np.dtype[Any], cells: Objects, sizes: Ints
    ) -> None:
        self.fields = fields
        self.cells = cells
        self.sizes = sizes
        self._dtype = dtype

    @property
    def layout(self) -> Hashable:
        return self.fields, self._dtype

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum()) + self.cells.size * _OBJECT_BYTES

    def __len__(self) -> int:
        return len(self.sizes)

    def split_by_fields(self) -> Iterator[tuple[Ints, "StretchTable"]]:
        yield np.arange(len(self)), self

    def keys(self, positions: slice = ALL) -> None:
        return None

    def values(self, field: str, positions: slice = ALL, compact: bool = False) -> list[Any]:
        """Give ids and labels as `TokenTable` does."""
        if field == DOCUMENTS:
            return list(map(Marks, self.cells[positions, _MARKS].tolist()))
        code: Any = self._dtype.char
        ids = [memoryview(data).cast(code) for data in self.cells[positions, _IDS].tolist()]
        if field != LABELS:
            return ids if compact else [np.array(view, np.int64) for view in ids]
        masks = [np.frombuffer(data, bool) for data in self.cells[positions, _MASK].tolist()]
        labels = list(map(labels_of, ids, masks))
        return [array.data for array in labels] if compact else labels

    @property
    def lengths(self) -> Ints:
        """The number of tokens in each stretch."""
        id_bytes = np.fromiter(map(len, self.cells[:, _IDS]), np.int64, len(self))
        return id_bytes // self._dtype.itemsize

    def pieces(self) -> Ints:
        """Return the pieces of all stretches, as one table of marks.py."""
        return pieces_in(b"".join(self.cells[:, _MARKS].tolist()))

    def concatenated(self, following: Sequence["StretchTable"]) -> "StretchTable":
        cells = np.concatenate([table.cells for table in (self, *following)])
        sizes = np.concatenate([table.sizes for table in (self, *following)])
        return StretchTable(self.fields, self._dtype, cells, sizes)

    def take(self, positions: Ints, following: Sequence["StretchTable"] = ()) -> "StretchTable":
        table = self.concatenated(following) if following else self
        cells = table.cells.take(positions, axis=0)
        return StretchTable(self.fields, self._dtype, cells, table.sizes[positions])
