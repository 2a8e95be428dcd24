"""Reads the file of `in_file` or `not_in_file`: an npy array, a Parquet column, or a text with a value on each line."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.selecting.keys import KeyTable, hashes_of, key_texts
from shardmix.catalog.selecting.values import in_pieces
from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.formats.base import ColumnFormat
from shardmix.formats.compression import HEAD_BYTES, AsFile
from shardmix.formats.lines import Lines
from shardmix.formats.registry import FORMATS
from shardmix.storage.base import Source
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.npy import is_npy, read_header
from shardmix.util.text import first_few, printable

SHORT_LIST = 100_000  # values. Such a list is held as texts, and their spelling is compared with the samples'
_PIECE_BYTES = 2**22
_DATACOMP_UID = np.dtype("u8,u8")  # the two halves of 32 hexadecimal digits


def load(storage: Storage, place: str, columns: list[str]) -> frozenset[str] | KeyTable:
    """Return the values in a file, or their hashes if there are many.

    Of a Parquet file with several columns, the first of `columns` that it has is read.
    """
    url = urls.normal(place)
    head = storage.read(url, HEAD_BYTES)
    with errors_at(urls.redact_url(url)), contextlib.closing(storage.open(url)) as source:
        if head.startswith(b"PAR1"):
            pieces = _of_parquet(storage, url, columns)
        else:
            pieces = _of_npy(source) if is_npy(head) else _of_text(source, storage)
        first_values: list[str] = []
        for piece in pieces:
            first_values += piece
            if len(first_values) > SHORT_LIST:
                return KeyTable(map(hashes_of, itertools.chain([first_values], pieces)))
        if not first_values:
            raise ConfigError("it lists nothing")
    return frozenset(first_values)


def _of_parquet(storage: Storage, url: str, columns: list[str]) -> Iterator[list[str]]:
    parquet = FORMATS["parquet"]
    assert isinstance(parquet, ColumnFormat)
    shard = parquet.open(storage, url)
    fields = (
        shard.fields
        if len(shard.fields) == 1
        else [name for name in columns if name in shard.fields]
    )
    if not fields:
        wanted = " or ".join(repr(printable(name)) for name in columns)
        raise ConfigError(
            f"it needs one column only, or one named {wanted}. It has {first_few(shard.fields, 10)}"
        )
    for rows in in_pieces(shard, fields[:1], _refuse):
        assert not isinstance(rows, int)
        yield [key for key in key_texts(rows.values(fields[0])) if key is not None]


def _refuse(damage: DataError) -> None:
    raise damage


def _of_npy(source: Source) -> Iterator[list[str]]:
    file = io.BufferedReader(AsFile(source))
    try:
        shape, dtype = read_header(file)
    except ValueError as error:
        raise DataError(f"its header is damaged ({printable(error)})") from None
    is_uid = bool(dtype.names) and [dtype[name].str[1:] for name in dtype.names or ()] == [
        "u8",
        "u8",
    ]
    if dtype.hasobject:
        raise ConfigError(
            "it holds Python objects, which only pickle can load. Save array.astype(str) instead"
        )
    if (
        not (is_uid or dtype.kind in "SUiuf")
        or math.prod(shape) != max(shape, default=1)
        or not dtype.itemsize
    ):
        raise ConfigError(
            f"it must be a list of texts, numbers or DataComp's uids, and is {printable(dtype)} {shape}"
        )
    left = math.prod(shape)
    while left:
        count = min(left, max(1, _PIECE_BYTES // dtype.itemsize))
        if len(data := file.read(count * dtype.itemsize)) < count * dtype.itemsize:
            raise DataError("it is cut off. Copy or download it again")
        array = np.frombuffer(data, dtype)
        yield _uids(array) if is_uid else key_texts(array.tolist())
        left -= count


def _uids(array: NDArray[Any]) -> list[str]:
    return array.astype(_DATACOMP_UID.newbyteorder(">")).tobytes().hex(" ", 16).split()


def _of_text(source: Source, storage: Storage) -> Iterator[list[str]]:
    lines = Lines(source, storage.limits)
    if lines.head.startswith((b"{", b"[", b"PK\x03\x04", b"\x80", b"ARROW1")):
        raise ConfigError(
            "it is not a list that in_file reads: npy, Parquet, or text with a value on each line"
        )
    for block in lines.blocks():
        yield [
            value.decode("utf-8", "surrogateescape") for value in map(bytes.strip, block) if value
        ]
