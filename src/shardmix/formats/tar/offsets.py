"""The offsets of one shard's samples: building them, and their file format (docs/formats.md)."""

import hashlib
import json
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.arrays import Ints, starts_of
from shardmix.config.access import Limits
from shardmix.errors import ConfigError, DataError, shown, some, warn
from shardmix.formats.tar.samples import LOST, Shard
from shardmix.formats.tar.walk import Member
from shardmix.storage.base import Missing, Stat
from shardmix.storage.store import Storage

VERSION = 1
PAGE = 1024  # samples that are compressed, loaded and dropped together
WHOLE = "/"  # in place of a field: the sample's members with their headers, to be parsed when read
FIELD, OFFSET, SIZE, CHECK = range(4)  # the columns of a table of members

_MAGIC = b"SHARDMIX"
_PREFIX = struct.Struct("<8sIII")  # magic, version, the header's length and its CRC-32
_DAMAGED = "its index is damaged. Run `shardmix index` again"


@dataclass(frozen=True)
class Summary:
    samples: int
    size: int = -1  # of the file
    stamp: str = ""
    length: int = -1  # of the tar, after decompression
    compression: str | None = None
    mark: str = "0" * 16  # a hash of the keys and sizes, which a copy of the shard shares
    damage: str | None = None  # why the shard could not be read past its first `samples` samples
    notes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Page:
    keys: NDArray[np.object_]
    first: Ints  # sample i has members[first[i] : first[i + 1]]
    members: Ints


def encode(summary: Summary, fields: Sequence[str], keys: Sequence[str], widths: Ints, members: Ints) -> bytes:
    first, pages = starts_of(widths), []
    for start in range(0, len(keys), PAGE):
        stop = min(start + PAGE, len(keys))
        columns = members[first[start] : first[stop]].T.copy()
        columns[OFFSET, 1:] = np.diff(columns[OFFSET])
        numbers = np.concatenate([widths[start:stop], columns.ravel()]).astype("<i8")
        planes = numbers.view(np.uint8).reshape(-1, 8).T  # most planes of bytes are all zero, and pack well
        text = "\0".join(keys[start:stop]).encode("utf-8", "surrogateescape")
        pages.append(zlib.compress(struct.pack("<Q", len(numbers)) + planes.tobytes() + text, 1))
    header = json.dumps(
        {**asdict(summary), "fields": list(fields), "pages": list(map(len, pages)), "crc": zlib.crc32(b"".join(pages))}
    ).encode()
    return b"".join([_PREFIX.pack(_MAGIC, VERSION, len(header), zlib.crc32(header)), header, *pages])


def rows_of(files: Mapping[str, Member]) -> list[tuple[str, int, int, int]]:
    """A sample's members as (field, offset, size, check). A sparse file has no one offset, so its sample goes whole."""
    rows = []
    for name, (_, sparse, _, offset, size, check, _) in files.items():
        if sparse:
            start, end = min(file[2] for file in files.values()), max(file[3] + file[4] for file in files.values())
            return [(WHOLE, start, end - start, 0)]
        rows.append((name, offset, size, check))
    return rows


def mark(keys: Sequence[str], sizes: Sequence[int] | Ints) -> str:
    text = "\0".join(keys).encode("utf-8", "surrogateescape")
    return hashlib.blake2b(text + np.asarray(sizes, "<i8").tobytes(), digest_size=8).hexdigest()


def build(storage: Storage, url: str, stat: Stat, tolerant: bool = False) -> bytes:
    """Walk a shard's headers. With `tolerant`, damage ends the index instead of raising."""
    shard = Shard(storage, url)
    fields: dict[str, int] = {}
    keys, widths = [], []
    rows: list[int] = []
    damage = None
    try:
        for key, files in shard.samples(payloads=False):
            own = rows_of(files)
            for name, offset, size, check in own:
                rows += fields.setdefault(name, len(fields)), offset, size, check
            keys.append(key)
            widths.append(len(own))
    except DataError as error:
        if not tolerant or isinstance(error, Missing):
            raise
        damage = str(error)
    members = np.array(rows, np.int64).reshape(-1, 4)
    length = int((members[:, OFFSET] + members[:, SIZE]).max(initial=0))
    summary = Summary(
        len(keys), *stat, length, shard.compression, mark(keys, members[:, SIZE]), damage, dict(shard.notes)
    )
    return encode(summary, list(fields), [] if shard.compression else keys, np.array(widths, np.int64), members)


def header_size(data: bytes) -> int:
    """How many bytes of a file `Offsets` needs for the summary alone."""
    return _PREFIX.size + (_PREFIX.unpack_from(data)[2] if len(data) >= _PREFIX.size else 0)


class Offsets:
    """An offsets file. It stays compressed, and a page is unpacked when it is asked for."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        try:
            magic, version, length, checksum = _PREFIX.unpack_from(data)
            text = data[_PREFIX.size : _PREFIX.size + length]
            if magic != _MAGIC or zlib.crc32(text) != checksum or not version:
                raise ValueError("not an offsets file")
            header: dict[str, Any] = json.loads(text) if version <= VERSION else {}
            if header:
                self.fields: list[str] = header.pop("fields")
                self._pages = starts_of(header.pop("pages")) + _PREFIX.size + length
                self._crc = header.pop("crc")
                self.summary = Summary(**header)
        except (ValueError, TypeError, KeyError, struct.error):
            raise DataError(_DAMAGED) from None
        if not header:
            raise ConfigError(f"its index has format version {version}, which needs a newer shardmix")
        self.file_size = int(self._pages[-1])

    def end(self, limits: Limits) -> int:
        """Where the last sample's members end."""
        members = self.page((self.summary.samples - 1) // PAGE, limits).members if self.summary.samples else None
        return 0 if members is None else int((members[:, OFFSET] + members[:, SIZE]).max())

    def is_whole(self) -> bool:
        return len(self.data) == self.file_size and zlib.crc32(self.data[self._pages[0] :]) == self._crc

    def page(self, number: int, limits: Limits) -> Page:
        samples = min(PAGE, self.summary.samples - number * PAGE)
        try:
            unpacker = zlib.decompressobj()
            raw = unpacker.decompress(
                self.data[self._pages[number] : self._pages[number + 1]], limits.decompressed_bytes
            )
            [count] = struct.unpack_from("<Q", raw)
            numbers = np.frombuffer(raw, np.uint8, 8 * count, 8).reshape(8, -1).T.copy().view("<i8").ravel()
            keys = np.array(raw[8 + 8 * count :].decode("utf-8", "surrogateescape").split("\0"), object)
            first, members = starts_of(numbers[:samples]), numbers[samples:].reshape(4, -1).T.copy()
            members[:, OFFSET] = np.cumsum(members[:, OFFSET])
            whole = unpacker.eof and len(keys) == samples and first[-1] == len(members) and numbers[:samples].min() > 0
            if not whole or members.min() < 0 or members[:, FIELD].max() >= len(self.fields):
                raise ValueError("the page does not add up")
        except (ValueError, IndexError, OverflowError, struct.error, zlib.error):
            raise DataError(_DAMAGED) from None
        if (largest := members[:, SIZE].max()) > limits.member_bytes:
            raise DataError(f"a member has {largest} bytes, above limits.member_bytes")
        return Page(keys, first, members)


def warn_of_losses(summaries: Mapping[str, Summary]) -> None:
    """Name the shards, given by address, that have files which look like data but were skipped."""
    for note in LOST:
        if shards := [shown(url) for url, summary in summaries.items() if note in summary.notes]:
            warn(f"there are {note}, in {some(shards, 2)}. To keep them, repack with `tar -h --hard-dereference`")
