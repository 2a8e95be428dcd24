"""Converts the indexes that Energon and DALI leave beside a tar into our own."""

import itertools
import re

import numpy as np

from shardmix.config.storage import Limits
from shardmix.config.values import sample_count
from shardmix.formats.base import WHOLE, Sidecar, Summary
from shardmix.formats.offsets import IndexWriter
from shardmix.formats.tar.walk import BLOCK
from shardmix.util.arrays import Ints
from shardmix.util.text import to_text

# One file of a sample. Its name may hold spaces.
_DALI_FILE = re.compile(
    r"(?P<field>\S+) +(?P<offset>\d+) +(?P<size>\d+) +(?P<key>.+?)\.(?P=field)(?: +|$)"
)


def _energon_starts(data: bytes) -> Ints:
    """Parse Energon's index: where each sample's first header is, and then the end."""
    if not data or len(data) % 8:
        raise ValueError("it is cut off, or is no index of Energon or DALI")
    starts = np.frombuffer(data, "<u8").astype(np.int64)
    sizes = np.diff(starts)
    if (starts < 0).any() or (starts[:-1] % BLOCK).any() or (sizes < BLOCK).any():
        raise ValueError("its offsets are corrupt")
    return starts


def _energon(data: bytes) -> IndexWriter:
    writer = IndexWriter()
    for start, end in itertools.pairwise(_energon_starts(data).tolist()):
        writer.add("", [(WHOLE, start, end - start, 0)])
    return writer


def _dali_lines(data: bytes) -> tuple[str, list[str]]:
    """Return the version of DALI's index, and its line for each sample.

    A line has each file's extension, offset and size. In v1.2 it also has each file's name.
    """
    head, *lines = filter(None, map(str.strip, to_text(data, "surrogateescape").splitlines()))
    version, _, claimed = head.partition(" ")
    if len(lines) != sample_count(claimed, "line 1"):
        raise ValueError(f"line 1 promises {claimed} samples, but {len(lines)} follow")
    if version not in ("v1.1", "v1.2") and lines:
        raise ValueError("line 2 is not in the layout of DALI's v1.1 or v1.2")
    return version, lines


def _dali_without_names(lines: list[str]) -> IndexWriter:
    """Index whole samples, since only their headers have the keys.

    A sample's headers start where the sample before it ends.
    """
    writer = IndexWriter()
    start = 0
    for number, line in enumerate(lines, 2):
        if not re.fullmatch(r"(\S+ +\d+ +\d+( +|$))+", line):
            raise ValueError(f"line {number} is not in the layout of DALI's v1.1")
        words = line.split()
        offsets = list(map(int, words[1::3]))
        end = max(offset + int(size) for offset, size in zip(offsets, words[2::3]))
        if any(offset < start + BLOCK or offset % BLOCK for offset in offsets):
            raise ValueError("its offsets are corrupt")
        writer.add("", [(WHOLE, start, end - start, 0)])
        start = end + -end % BLOCK
    return writer


def _dali(data: bytes) -> IndexWriter:
    version, lines = _dali_lines(data)
    if version == "v1.1":
        return _dali_without_names(lines)
    writer = IndexWriter()
    for number, line in enumerate(lines, 2):
        files = list(_DALI_FILE.finditer(line))
        if "".join(file[0] for file in files) != line or len({file["key"] for file in files}) > 1:
            raise ValueError(f"line {number} is not in the layout of DALI's v1.2")
        members = [
            (file["field"].lower(), int(file["offset"]), int(file["size"]), 0) for file in files
        ]
        if any(offset < BLOCK or offset % BLOCK for _, offset, _, _ in members):
            raise ValueError("its offsets are corrupt")
        writer.add(files[0]["key"], members)
    return writer


def _is_dali(data: bytes) -> bool:
    return to_text(data[:16], "replace").startswith("v1.")


def _count_offsets(data: bytes) -> int:
    return len(_dali_lines(data)[1]) if _is_dali(data) else len(_energon_starts(data)) - 1


def _to_index(data: bytes, shard_size: int, limits: Limits) -> bytes | None:
    """Convert a sidecar, or return None if the shard goes on after its last sample.

    Only the shard's headers can tell whether what follows is more samples.
    """
    writer = _dali(data) if _is_dali(data) else _energon(data)
    file = writer.packed_file(Summary(writer.samples))
    return file if shard_size - writer.length <= limits.padding_bytes + BLOCK else None


SIDECARS = (
    Sidecar(".tar.idx", _count_offsets, _to_index),
    Sidecar(".idx", _count_offsets, _to_index),
)
