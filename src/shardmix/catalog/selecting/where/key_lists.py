"""Reads the file of `in_file` or `not_in_file`: an npy array, a Parquet column, or text lines."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.selecting.keys import KeyTable, hashes_of, key_texts
from shardmix.catalog.selecting.values.blocks import CorruptPart, read_blocks
from shardmix.config.conditions import Condition
from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.formats.compression import HEAD_BYTES, AsFile
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.lines import Lines
from shardmix.formats.registry import FORMATS
from shardmix.storage.base import Source
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.npy import is_npy, read_header
from shardmix.util.text import first_few, printable

# A list of up to so many values is held as texts, whose spelling is compared with the samples'.
SHORT_LIST = 100_000
_BLOCK_BYTES = 2**22
_DATACOMP_UID = np.dtype("u8,u8")  # the two halves of 32 hexadecimal digits
_OTHER_FORMATS = (b"{", b"[", b"PK\x03\x04", b"\x80", b"ARROW1")  # JSON, zip, pickle and Arrow


def list_files(condition: Condition) -> dict[str, str]:
    """Return the files that a condition names, by their settings."""
    files = {"in_file": condition.in_file, "not_in_file": condition.not_in_file}
    return {setting: file for setting, file in files.items() if file}


def load(storage: Storage, file: str, columns: list[str]) -> frozenset[str] | KeyTable:
    """Return the values in a file, or their hashes if there are many.

    Of a Parquet file with several columns, the first of `columns` that it has is read.
    """
    url = urls.normal(file)
    head = storage.read(url, HEAD_BYTES)
    with errors_at(urls.redact_url(url)), contextlib.closing(storage.open(url)) as source:
        if head.startswith(b"PAR1"):
            blocks = _read_parquet(storage, url, columns)
        elif is_npy(head):
            blocks = _read_npy(source)
        else:
            blocks = _read_text(source, storage)
        values: list[str] = []
        for block in blocks:
            values += block
            if len(values) > SHORT_LIST:
                return KeyTable(map(hashes_of, itertools.chain([values], blocks)))
        if not values:
            raise ConfigError("it lists nothing")
    return frozenset(values)


def _read_parquet(storage: Storage, url: str, columns: list[str]) -> Iterator[list[str]]:
    shard = FORMATS["parquet"].open(storage, url)
    candidates = shard.fields if len(shard.fields) == 1 else columns
    column = next((name for name in candidates if name in shard.fields), None)
    if column is None:
        wanted = " or ".join(repr(printable(name)) for name in dict.fromkeys(columns))
        raise ConfigError(
            f"it needs one column only, or one named {wanted}. It has {first_few(shard.fields, 10)}"
        )
    for block in read_blocks(shard, ScanOptions(pick=lambda stored: [column])):
        if isinstance(block, CorruptPart):
            raise block.error
        yield [key for key in key_texts(block.table.values(column)) if key is not None]


def _read_npy(source: Source) -> Iterator[list[str]]:
    file = io.BufferedReader(AsFile(source))
    try:
        shape, dtype = read_header(file)
    except ValueError as error:
        raise DataError(f"its header is corrupt ({printable(error)})") from None
    _refuse_other_arrays(shape, dtype)
    remaining = math.prod(shape)
    while remaining:
        count = min(remaining, max(1, _BLOCK_BYTES // dtype.itemsize))
        data = file.read(count * dtype.itemsize)
        if len(data) < count * dtype.itemsize:
            raise DataError("it is cut off. Copy or download it again")
        array = np.frombuffer(data, dtype)
        yield _uids_as_text(array) if _is_uid(dtype) else key_texts(array.tolist())
        remaining -= count


def _refuse_other_arrays(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise ConfigError(
            "it holds Python objects, which only pickle can load. Save array.astype(str) instead"
        )
    holds_values = dtype.itemsize and (dtype.kind in "SUiuf" or _is_uid(dtype))
    is_list = math.prod(shape) == max(shape, default=1)  # a single row or column will do
    if not (holds_values and is_list):
        raise ConfigError(
            "it must be a list of texts, numbers or DataComp's uids, but it has the type "
            f"{printable(dtype)} and the shape {shape}"
        )


def _is_uid(dtype: np.dtype[Any]) -> bool:
    """Tell whether a type is that of DataComp's uids, in either byte order."""
    return [dtype[name].str[1:] for name in dtype.names or ()] == ["u8", "u8"]


def _uids_as_text(array: NDArray[Any]) -> list[str]:
    big_endian = array.astype(_DATACOMP_UID.newbyteorder(">"))
    return big_endian.tobytes().hex(" ", _DATACOMP_UID.itemsize).split()


def _read_text(source: Source, storage: Storage) -> Iterator[list[str]]:
    lines = Lines(source, storage.limits)
    if lines.head.startswith(_OTHER_FORMATS):
        raise ConfigError(
            "it is not a list that in_file reads: npy, Parquet, or text with a value on each line"
        )
    for block in lines.blocks():
        values = filter(None, map(bytes.strip, block))
        yield [value.decode("utf-8", "surrogateescape") for value in values]
