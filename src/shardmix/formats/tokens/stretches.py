"""A second view of token files, in which a sample is a stretch of one length, for `fit: cut`.

A file's number of stretches follows from its size. Its documents are looked up only as a stretch is
read, which then brings their bounds along.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.errors import ConfigError
from shardmix.formats.base import DOCUMENTS, UNKNOWN, ShardFormat, ShardIndexer, Summary
from shardmix.formats.tables import ALL
from shardmix.formats.tokens.documents import STRETCH_TOKENS, Stretches
from shardmix.formats.tokens.file import TokenFile
from shardmix.formats.tokens.format import TokenFormat
from shardmix.formats.tokens.shard import TokenShard
from shardmix.formats.tokens.summaries import TOKEN_BYTES
from shardmix.formats.tokens.table import TokenTable
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, Objects, objects

_MARKS_BYTES, _END_BYTES = 200, 40  # about what `Marks` take, and each of their ends


class Marks(NamedTuple):
    """The documents that a stretch has any token of.

    Attributes:
        offset: The stretch's first token in its file.
        first: The number of the first document. Where documents are unknown, it is that of the
            file's usual sample in which the stretch begins, which then never ends.
        ends: Where each document ends, counted from the stretch's start. The last may lie beyond.
    """

    offset: int
    first: int
    ends: list[int]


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
        return _MarkedTable(super()._read(fields, bounds), objects(self._marks(bounds)))

    def _marks(self, bounds: Ints) -> list[Marks]:
        offsets = bounds[:-1].tolist()
        if self.file.documents is None:
            never = [self.file.tokens + 1]
            return [Marks(offset, offset // STRETCH_TOKENS, never) for offset in offsets]
        first, starts = self.file.documents.meeting(int(bounds[0]), int(bounds[-1]))
        ends = starts[1:]
        firsts = ends.searchsorted(bounds[:-1], "right").tolist()
        lasts = ends.searchsorted(bounds[1:], "left").tolist()
        return [
            Marks(offset, first + low, (ends[low : high + 1] - offset).tolist())
            for offset, low, high in zip(offsets, firsts, lasts)
        ]


class _MarkedTable:
    """A `SampleTable` of stretches, with one more field that has their `Marks`."""

    def __init__(self, tokens: TokenTable, marks: Objects) -> None:
        self.tokens = tokens
        self.marks = marks
        self.fields = (*tokens.fields, DOCUMENTS)

    @property
    def layout(self) -> Hashable:
        return self.fields, self.tokens.layout

    @property
    def nbytes(self) -> int:
        ends = sum([len(marks.ends) for marks in self.marks.tolist()])
        return self.tokens.nbytes + len(self) * _MARKS_BYTES + ends * _END_BYTES

    def __len__(self) -> int:
        return len(self.marks)

    def split_by_fields(self) -> Iterator[tuple[Ints, "_MarkedTable"]]:
        yield np.arange(len(self)), self

    def keys(self, positions: slice = ALL) -> None:
        return None

    def values(self, field: str, positions: slice = ALL, compact: bool = False) -> list[Any]:
        if field == DOCUMENTS:
            return self.marks[positions].tolist()
        return self.tokens.values(field, positions, compact)

    def concatenated(self, following: Sequence["_MarkedTable"]) -> "_MarkedTable":
        tokens = self.tokens.concatenated([table.tokens for table in following])
        return _MarkedTable(tokens, self._all_marks(following))

    def take(self, positions: Ints, following: Sequence["_MarkedTable"] = ()) -> "_MarkedTable":
        tokens = self.tokens.take(positions, [table.tokens for table in following])
        return _MarkedTable(tokens, self._all_marks(following)[positions])

    def _all_marks(self, following: Sequence["_MarkedTable"]) -> Objects:
        return np.concatenate([table.marks for table in (self, *following)])
