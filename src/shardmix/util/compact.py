"""Packs long columns of integers, and long JSON values, into short strings for JSON."""

import base64
import json
import struct
import zlib
from typing import Any

import numpy as np

from shardmix.util.arrays import Ints

_COLUMN_HEADER = struct.Struct("<qIB")  # the smallest value, the count, and the bytes of a value
_MOST_BYTES = 2**28  # that a string may unpack to
_MOST_VALUES = 2**26  # in a column


def pack_columns(*columns: Ints) -> str:
    """Return some columns as one string, which is short if the values of each lie close together.

    A column is stored as distances from its smallest value: all their lowest bytes, then all their
    second bytes, and so on. The higher bytes hardly vary, so they compress to almost nothing.
    """
    pieces = []
    for column in columns:
        smallest = int(column.min()) if len(column) else 0
        distances = (column - smallest).astype("<u8")
        width = (int(distances.max(initial=0)).bit_length() + 7) // 8
        pieces.append(_COLUMN_HEADER.pack(smallest, len(column), width))
        pieces.append(distances.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes())
    return _compressed(b"".join(pieces), zlib.Z_RLE)  # to search for longer repeats gains nothing


def unpack_columns(text: str, count: int) -> list[Ints]:
    """Return the `count` columns that `pack_columns` was given, or raise a ValueError."""
    data = _decompressed(text)
    columns = []
    offset = 0
    for _ in range(count):
        if len(data) < offset + _COLUMN_HEADER.size:
            raise ValueError("a column of packed numbers is missing")
        smallest, length, width = _COLUMN_HEADER.unpack_from(data, offset)
        offset += _COLUMN_HEADER.size
        if length > _MOST_VALUES or width > 8 or len(data) < offset + width * length:
            raise ValueError("a column of packed numbers is incomplete")
        planes = np.frombuffer(data, np.uint8, width * length, offset).reshape(width, length)
        offset += planes.size
        distances = np.zeros((length, 8), np.uint8)
        distances[:, :width] = planes.T
        columns.append(distances.view("<i8").ravel() + smallest)
    return columns


def pack_json(value: Any) -> str:
    """Return a JSON value as a compressed string."""
    return _compressed(json.dumps(value, separators=(",", ":")).encode(), zlib.Z_DEFAULT_STRATEGY)


def unpack_json(text: str) -> Any:
    """Return the value that `pack_json` was given, or raise a ValueError."""
    return json.loads(_decompressed(text))


def _compressed(data: bytes, strategy: int) -> str:
    compressor = zlib.compressobj(strategy=strategy)
    return base64.b64encode(compressor.compress(data) + compressor.flush()).decode()


def _decompressed(text: str) -> bytes:
    decompressor = zlib.decompressobj()
    try:
        data = decompressor.decompress(base64.b64decode(text, validate=True), _MOST_BYTES)
    except (zlib.error, ValueError):
        raise ValueError("a packed value cannot be unpacked") from None
    if not decompressor.eof:
        raise ValueError("a packed value is cut off or too long")
    return data
