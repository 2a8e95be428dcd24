"""Reads arrays of numbers from a local or remote file, by ranges."""

import contextlib
import io
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardmix.errors import DataError, errors_at
from shardmix.formats.columnar.ranges import COPY_AGAIN, RangedFile
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.text import printable

HEAD_BYTES = 2**10  # They hold any header. They are in a shard's fingerprint, so this must stay.
_SMALL_INDEX_BYTES = 2**16  # A remote index up to this size is fetched whole, with one request.


class ArrayFile:
    """A token file or one of its companions. Opening it reads its size and its first bytes.

    Args:
        size: The size that it must have, or -1 if that is not known.
        role: What a companion is to its shard, such as "index". Its errors then name it.
    """

    def __init__(self, storage: Storage, url: str, size: int = -1, role: str = "") -> None:
        self.url = url
        self.description = f"its {role} {printable(urls.name_of(url))}" if role else "it"
        self._role = role
        with self.naming_errors():
            self._file = RangedFile(storage, url, size)
            self.size = self._file.size
            is_small_index = role == "index" and self.size <= _SMALL_INDEX_BYTES
            held = self.size if is_small_index and not self._file.is_local else HEAD_BYTES
            self._start = self._file.read(0, min(held, self.size)) if self.size else b""
        self.head = self._start[:HEAD_BYTES]
        self.nbytes = len(self._start)

    def naming_errors(self) -> contextlib.AbstractContextManager[None]:
        """Put a companion's name before the errors of a block. Callers name the shard itself."""
        return errors_at(self.description) if self._role else contextlib.nullcontext()

    def read(self, start: int, end: int) -> memoryview:
        """Return all bytes of a range."""
        if end <= len(self._start):
            return memoryview(self._start[start:end])
        with self.naming_errors():
            data = self._file.fetch([(start, end)])[start] if end <= self.size else None
            if data is None or len(data) < end - start:
                raise DataError(f"it is cut off. {COPY_AGAIN}")
        return data


class StoredArray(NamedTuple):
    """So many numbers of one type, which lie in a file from the byte `offset` on."""

    file: ArrayFile
    offset: int
    dtype: np.dtype[Any]
    length: int

    @property
    def end(self) -> int:
        """The position after its last byte."""
        return self.offset + self.length * self.dtype.itemsize

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return the numbers from `start` up to `stop`."""
        if start == stop:
            return np.empty(0, self.dtype)
        width = self.dtype.itemsize
        data = self.file.read(self.offset + start * width, self.offset + stop * width)
        return np.frombuffer(data, self.dtype)

    def at(self, position: int) -> int:
        return int(self.read(position, position + 1)[0])


def array_in_npy(file: ArrayFile) -> tuple[StoredArray, tuple[int, ...]]:
    """Return the values of a file with NumPy's header in stored order, and their shape."""
    header = io.BytesIO(file.head)
    try:
        is_version_1 = npy.read_magic(header) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(header)
    except Exception:  # its parser raises many kinds
        raise DataError(f"{file.description} has a corrupt NumPy header. {COPY_AGAIN}") from None
    if len(shape) not in (1, 2) or min(shape) < 0 or (is_fortran and len(shape) == 2):
        order = " in Fortran order" if is_fortran else ""
        raise DataError(
            f"{file.description} is an array of the shape {shape}{order}, which shardmix does not "
            "read as tokens. It takes one dimension, or two in C order"
        )
    if dtype.kind not in "biu" or not dtype.isnative:
        kind = dtype.name if dtype.isnative else f"big-endian {dtype.name}"
        raise DataError(
            f"{file.description} is an array of {printable(kind)}, which shardmix does not read as "
            "tokens. It takes little-endian integers"
        )
    array = StoredArray(file, header.tell(), dtype, int(np.prod(shape, dtype=object)))
    refuse_other_size(array)
    return array, shape


def refuse_other_size(array: StoredArray) -> None:
    """Raise `DataError` unless a file ends where its header says that the array does."""
    file = array.file
    if array.end != file.size:
        problem = "is cut off" if file.size < array.end else "is longer than its header says"
        raise DataError(
            f"{file.description} {problem}: it has {file.size:,} bytes, and {array.length:,} "
            f"values of {array.dtype.name} end at byte {array.end:,}. {COPY_AGAIN}"
        )
