"""Encodes where samples lie as compressed pages of `PAGE` samples, a few bytes for each.

An index of version 1 consists of these. Version 2 has them only where records (record_pages.py) do
not suit a shard. docs/formats.md describes them.
"""

import struct
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardmix.formats.base import OFFSET, Extents
from shardmix.formats.compression import fast_zlib
from shardmix.util.arrays import Ints

PAGE = 1024  # samples that are compressed together

_PLANE_WEIGHTS = np.uint64(256) ** np.arange(8, dtype=np.uint64)


def encode_page(keys: bytes, widths: list[int], members: Ints) -> bytes:
    """Compress a page, with its offsets delta-encoded and its numbers byte-shuffled.

    Args:
        keys: The samples' keys, joined by NUL.
        widths: Each sample's number of members.
        members: A row for each member.
    """
    columns = members.T.copy()
    columns[OFFSET, 1:] = np.diff(columns[OFFSET])
    numbers = np.concatenate([widths, columns.ravel()]).astype("<i8")
    # Plane n has byte n of every number. Most planes are all zero, and compress well.
    planes = numbers.view(np.uint8).reshape(-1, 8).T
    return zlib.compress(struct.pack("<Q", len(numbers)) + planes.tobytes() + keys, 1)


def decode_page(data: bytes, samples: int, first: int, stop: int, limit: int) -> Extents:
    """Decode some of a page's `samples`. Only their numbers are put together from the planes.

    Raises:
        ValueError: The page is corrupt, or unpacks to more than `limit` bytes.
    """
    try:
        return _decode(data, samples, first, stop, limit)
    except (IndexError, OverflowError, struct.error, fast_zlib.error) as error:
        raise ValueError("the page is corrupt") from error


def _decode(data: bytes, samples: int, first: int, stop: int, limit: int) -> Extents:
    decompressor = fast_zlib.decompressobj()
    raw = decompressor.decompress(data, limit)
    [count] = struct.unpack_from("<Q", raw)
    planes = np.frombuffer(raw, np.uint8, 8 * count, 8).reshape(8, count)
    columns = planes[:, samples:].reshape(8, 4, -1)
    keys = _decode_keys(raw[8 + 8 * count :], samples, first, stop)
    if not decompressor.eof or len(keys) != stop - first:
        raise ValueError("the page is cut off")
    widths = _numbers(planes[:, first:stop])
    start = _sum(planes[:, :first])
    end = start + int(widths.sum())
    if widths.min() <= 0 or not 0 <= start < end <= columns.shape[2]:
        raise ValueError("the page does not add up")
    members = _numbers(columns[:, :, start:end])
    members[0, OFFSET] += _sum(columns[:, OFFSET, :start])
    members[:, OFFSET] = members[:, OFFSET].cumsum()
    return Extents(np.array(keys, object), widths, members)


def _numbers(planes: NDArray[np.uint8]) -> Ints:
    return planes.T.copy().view("<i8")[..., 0]


def _sum(planes: NDArray[np.uint8]) -> int:
    """Add up numbers by the sums of their planes. It wraps around, so negative ones count too."""
    return int((planes.sum(axis=1, dtype=np.uint32) @ _PLANE_WEIGHTS).view(np.int64))


def _decode_keys(text: bytes, samples: int, first: int, stop: int) -> Sequence[str]:
    """Return some keys of a page, or none if it has the wrong number.

    Keys are nearly always of one length. Then the wanted ones are cut out without splitting all.
    """
    step, rest = divmod(len(text) + 1, samples)
    if not rest and text[step - 1 :: step] == bytes(samples - 1):
        return text[first * step : stop * step - 1].decode("utf-8", "surrogateescape").split("\0")
    keys = text.decode("utf-8", "surrogateescape").split("\0")
    return keys[first:stop] if len(keys) == samples else []
