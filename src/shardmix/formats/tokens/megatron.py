"""Megatron's indexed dataset: a ``.bin`` of bare tokens, and an ``.idx`` that describes it.

After its header, the index has three arrays: each sequence's length in tokens, each sequence's
offset in bytes, and each document's first sequence. A document may be several sequences, or none.
"""

import struct

import numpy as np

from shardmix.errors import ConfigError, DataError
from shardmix.formats.columnar.ranges import COPY_AGAIN
from shardmix.formats.tokens import names
from shardmix.formats.tokens.arrays import ArrayFile, StoredArray
from shardmix.formats.tokens.documents import Documents
from shardmix.formats.tokens.file import TokenFile
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints

_MAGIC = b"MMIDIDX\0\0"
_OLD_MAGIC = b"TNTIDX\0\0"
MAGICS = (_MAGIC, _OLD_MAGIC)
_HEADER = struct.Struct("<9sQBQQ")  # the magic, version, type, sequences, and documents plus one
_FAIRSEQ_HEADER_BYTES = _HEADER.size - 8  # It has no documents.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FLOATS = (6, 7)
_LENGTH, _OFFSET = np.dtype("<i4"), np.dtype("<i8")
_AS_FLAT = "To read the tokens without their documents, set format: tokens and dtype"


def open_megatron(storage: Storage, url: str, size: int = -1) -> TokenFile:
    """Open a data file with its index. The data must have `size` bytes, unless that is -1."""
    if not names.can_have_companions(url):
        raise ConfigError(
            "its address is signed or names a version, which holds for one file, and Megatron's "
            "format has two. Give a plain address, with any credentials in storage_options"
        )
    data = ArrayFile(storage, url, size)
    index = ArrayFile(storage, names.megatron_index_of(url), role="index")
    dtype, sequences, first_sequences = _read_header(index)
    tokens, rest = divmod(data.size, dtype.itemsize)
    if rest:
        raise DataError(f"it is cut off in the middle of a token of {dtype.name}. {COPY_AGAIN}")
    ids = StoredArray(data, 0, dtype, tokens)
    documents = _IndexedDocuments(index, ids, sequences, first_sequences)
    return TokenFile(ids, None, documents, [index.head], index.nbytes)


def _read_header(index: ArrayFile) -> tuple[np.dtype[np.integer], int, int]:
    """Return the type of the tokens, and the lengths of the first and the last array."""
    name = index.description
    unread = "which shardmix does not read"
    if index.head.startswith(_OLD_MAGIC):
        raise DataError(f"{name} has the old TNTIDX layout, {unread}. {_AS_FLAT}")
    if not _MAGIC.startswith(index.head[: len(_MAGIC)]):
        raise DataError(f"{name} does not start as a Megatron index does")
    if index.size < _HEADER.size:
        raise DataError(f"{name} is cut off. {COPY_AGAIN}")
    _, version, type_code, sequences, first_sequences = _HEADER.unpack_from(index.head)
    if version != 1:
        raise DataError(f"{name} has version {version}, {unread}")

    sequence_bytes = sequences * (_LENGTH.itemsize + _OFFSET.itemsize)
    expected = _HEADER.size + sequence_bytes + first_sequences * _OFFSET.itemsize
    with_modes = expected + sequences
    if index.size not in (expected, with_modes):
        if index.size == _FAIRSEQ_HEADER_BYTES + sequence_bytes:
            raise DataError(f"{name} is fairseq's, {unread}. {_AS_FLAT}")
        raise DataError(
            f"{name} is cut off or corrupt: it has {index.size:,} bytes, and its header makes "
            f"that {expected:,}. {COPY_AGAIN}"
        )
    if type_code not in _DTYPES:
        kind = "floats" if type_code in _FLOATS else f"values of the type code {type_code}"
        raise DataError(f"{name} says that it holds {kind}, {unread} as tokens")
    return np.dtype(_DTYPES[type_code]), sequences, first_sequences


class _IndexedDocuments(Documents):
    """Reads the three arrays for the documents that are asked for, and checks each by the others.

    Merging files has left offsets that overflowed, and arrays of documents that were not updated.
    """

    def __init__(
        self, index: ArrayFile, ids: StoredArray, sequences: int, first_sequences: int
    ) -> None:
        super().__init__(ids.length)
        self._name = index.description
        self._ids = ids
        self._sequences = sequences
        self._lengths = StoredArray(index, _HEADER.size, _LENGTH, sequences)
        self._offsets = StoredArray(index, self._lengths.end, _OFFSET, sequences)
        self._first_sequences = StoredArray(index, self._offsets.end, _OFFSET, first_sequences)

    @property
    def count(self) -> int:
        return max(0, self._first_sequences.length - 1)

    def check_ends(self) -> None:
        data_end = 0
        if self._sequences:
            last = self._sequences - 1
            data_end = self._offsets.at(last) + self._lengths.at(last) * self._ids.dtype.itemsize
        size = self._ids.file.size
        if data_end > size:
            raise DataError(
                f"it is cut off: it has {size:,} bytes, and {self._name} covers {data_end:,}. "
                f"{COPY_AGAIN}"
            )
        if data_end < size:
            raise DataError(
                f"it has {size:,} bytes, but {self._name} ends at byte {data_end:,}. The index's "
                f"offsets have overflowed, or it is that of another file. {_AS_FLAT}"
            )
        covered = self._first_sequences.at(self.count) if self.count else 0
        if covered != self._sequences or (self.count and self._first_sequences.at(0)):
            raise self._stale_documents(f"do not cover its {self._sequences:,} sequences")

    def bounds(self, first: int, stop: int) -> Ints:
        sequences = self._first_sequences.read(first, stop + 1)
        low, high = int(sequences[0]), int(sequences[-1])
        if low < 0 or high > self._sequences or (sequences[1:] < sequences[:-1]).any():
            raise self._stale_documents(f"{first:,} to {stop - 1:,} are out of order")
        return self._sequence_bounds(low, high)[sequences - low]

    def _sequence_bounds(self, first: int, stop: int) -> Ints:
        """Return the token at which each sequence starts, and where the last ends."""
        size = self._ids.file.size
        width = self._ids.dtype.itemsize
        lengths = self._lengths.read(first, stop)
        offsets = self._offsets.read(first, min(stop + 1, self._sequences))
        if stop == self._sequences:
            offsets = np.append(offsets, size)
        start = int(offsets[0])
        is_inside = start >= 0 and offsets[-1] <= size and start % width == 0
        has_gaps = (np.diff(offsets) != lengths.astype(np.int64) * width).any()
        if has_gaps or not is_inside or lengths.min(initial=0) < 0 or (start and not first):
            raise DataError(
                f"{self._name} is corrupt: the offsets of the sequences {first:,} to {stop - 1:,} "
                f"disagree with their lengths or with the data, as after an overflow. {_AS_FLAT}"
            )
        return offsets // width

    def _stale_documents(self, problem: str) -> DataError:
        return DataError(
            f"{self._name} is corrupt: its documents {problem}, as after a merge that did not "
            f"update them. {_AS_FLAT}"
        )
