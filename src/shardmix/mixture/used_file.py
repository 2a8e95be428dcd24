"""The format of the file that `save_used` writes and `after` reads (docs/formats.md)."""

import contextlib
import itertools
import json
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from xxhash import xxh3_64_intdigest

from shardmix.catalog.selecting.sample_set import Runs
from shardmix.config.model import Model, checked
from shardmix.errors import ConfigError, StateError, errors_at
from shardmix.mixture.items.used_samples import Shard, UsedSamples, samples_of
from shardmix.mixture.items.used_tokens import UsedTokens
from shardmix.mixture.mark import Mark
from shardmix.mixture.saved_tally import SavedGiven
from shardmix.plan.epochs import EarlierRun
from shardmix.plan.tally import Tally
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import ceil_div

MAGIC = b"SMIXUSED"
VERSION = 1
# The magic, the version, the bytes of the header, and the length and checksum of all that follows.
_START = struct.Struct("<8sIIQQ")
_LARGEST_JSON = 2**28

_Number = Annotated[int, Field(ge=0, lt=2**40)]
_SavedShard = tuple[
    Annotated[tuple[str, ...], Field(min_length=1)],
    _Number,
    Annotated[int, Field(ge=0, lt=2**64)],
    int,
]


class RunSoFar(Model):
    """What the next run counts on from."""

    step: _Number  # since the start of the run, as a schedule counts them
    steps_in_epoch: _Number
    given: dict[str, SavedGiven]  # by subset
    # By subset: the part of a pass that the used samples are. It is among the passes of `given`.
    unfinished: dict[str, Annotated[float, Field(ge=0, le=1)]] = {}
    # By subset of the config: the tokens of used documents that were in pieces not yet delivered.
    tokens_left_out: dict[str, Annotated[int, Field(ge=0, lt=2**63)]] = {}
    mark: Mark | None = None  # its place in a history file

    def as_earlier_run(self) -> EarlierRun:
        """Return what the plan needs of this."""
        unfinished = Tally.of({name: (0, 0, part) for name, part in self.unfinished.items()})
        return EarlierRun(self.step, self.steps_in_epoch, Tally.of(self.given), unfinished)


class _Header(RunSoFar):
    subsets: dict[str, tuple[_Number, _Number, _Number]]  # the bytes of each one's sections


class _Listing(Model):
    shards: list[_SavedShard]
    expand: str | None = None
    of_tokens: bool = False


class Sections(NamedTuple):
    """One subset's part of the file. They stay compressed until the subset is opened."""

    listing: NDArray[np.uint8]
    bitmap: NDArray[np.uint8]
    numbers: NDArray[np.uint8]  # the entries left, or the edges of the runs of used tokens

    @classmethod
    def of(cls, used: UsedSamples | UsedTokens) -> "Sections":
        """Compress a subset's used samples, or its used tokens."""
        if isinstance(used, UsedTokens):
            listing = _compressed_json({"shards": used.shards, "of_tokens": True})
            bitmap = memoryview(b"")
            numbers = np.column_stack([used.runs.firsts, used.runs.stops]).ravel()
        else:
            listing = _compressed_json({"shards": used.shards, "expand": used.expand})
            bitmap = used.bitmap.packed
            numbers = used.entries_left
        gaps = np.diff(numbers, prepend=0).astype("<i8")
        planes = gaps.view(np.uint8).reshape(-1, 8).T.tobytes()
        sections = listing, _compressed_runs(bitmap), _compressed_runs(planes)
        return cls._make(np.frombuffer(section, np.uint8) for section in sections)


def encode(run: RunSoFar, subsets: Mapping[str, Sections]) -> bytes:
    """Return the bytes of a file."""
    names = sorted(subsets)
    sizes = {name: [len(section) for section in subsets[name]] for name in names}
    header = _compressed_json(run.model_dump(exclude_defaults=True) | {"subsets": sizes})
    body = b"".join([header, *(section.data for name in names for section in subsets[name])])
    return _START.pack(MAGIC, VERSION, len(header), len(body), xxh3_64_intdigest(body)) + body


def address_of(path: str) -> str:
    """Return the address of a file of used samples, or refuse a command."""
    if urls.is_pipe(path):
        raise ConfigError("used samples are kept in a file, so give a path or a URL, not a command")
    return urls.normal(path)


@dataclass(frozen=True, eq=False)
class UsedFile:
    """A file of used samples, which has passed its checksum.

    Attributes:
        description: How messages name it.
        checksum: Tells it from other files, wherever it lies. A saved state holds this.
        run: What the run that saved it had counted.
        subsets: The sections of each subset of that run's config.
        largest_section: The most bytes that a section may unpack to.
    """

    description: str
    checksum: str
    run: RunSoFar
    subsets: Mapping[str, Sections]
    largest_section: int

    @classmethod
    def read(cls, path: str, storage: Storage) -> "UsedFile":
        """Read a file. Its first bytes are enough to refuse one that is not of this kind."""
        url = address_of(path)
        description = f"after: {urls.redact_url(url)}"
        limit = storage.limits.decompressed_bytes
        with errors_at("after"):
            start = storage.read(url, _START.size)
        with errors_at(description):
            header_bytes, length, checksum = _parse_start(start, limit)
        with errors_at("after"):
            data = storage.read(url, _START.size + length + 1)

        body = np.frombuffer(data, np.uint8)[_START.size :]
        with errors_at(description), _as_corruption():
            if len(body) != length:
                raise ValueError("it is cut off, or something was appended")
            if xxh3_64_intdigest(body.data) != checksum:
                raise ValueError("it fails its checksum")
            header: _Header = checked(_Header, _json_in(body[:header_bytes]))
            subsets = _split_into_sections(body[header_bytes:], header)
        return cls(description, f"{checksum:016x}", header, subsets, limit)

    def used_of(self, name: str) -> UsedSamples | UsedTokens | None:
        """Return what was used of a subset, or None if the earlier run did not have it."""
        if name not in self.subsets:
            return None
        with errors_at(self.description), _as_corruption():
            return self._unpack(self.subsets[name])

    def _unpack(self, sections: Sections) -> UsedSamples | UsedTokens:
        listing: _Listing = checked(_Listing, _json_in(sections.listing))
        shards = list(map(Shard._make, listing.shards))
        planes = np.frombuffer(_decompressed(sections.numbers, self.largest_section), np.uint8)
        gaps = np.ascontiguousarray(planes.reshape(8, -1).T).view("<i8").ravel()
        numbers = np.cumsum(gaps)
        if listing.of_tokens:
            total = sum(shard.samples for shard in shards)
            if (gaps < 0).any() or ((numbers < 0) | (numbers > total)).any():
                raise ValueError("it lists tokens that it does not have")
            return UsedTokens(shards, Runs.of(*numbers.reshape(-1, 2).T))

        size = ceil_div(sum(shard.samples for shard in shards), 8)
        if size > self.largest_section:
            raise _too_large(self.largest_section)
        packed = _decompressed(sections.bitmap, size)
        if len(packed) != size:
            raise ValueError("a bitmap does not fit its shards")
        used = UsedSamples(shards, listing.expand, packed)
        used.entries_left = numbers
        samples = samples_of(used.entries_left)
        if ((samples < 0) | (samples >= used.bitmap.size)).any():
            raise ValueError("it lists entries of samples that it does not have")
        return used


def _parse_start(start: bytes, limit: int) -> tuple[int, int, int]:
    """Return the bytes of the header, and the length and the checksum of the body."""
    if len(start) < _START.size or not start.startswith(MAGIC):
        raise StateError("this is not a file from Loader.save_used or `shardmix used`")
    _, version, header_bytes, length, checksum = _START.unpack(start)
    if version != VERSION:
        raise StateError(f"it has format version {version}, which needs a newer shardmix")
    if _START.size + length >= limit:
        raise _too_large(limit)
    return header_bytes, length, checksum


def _split_into_sections(data: NDArray[np.uint8], header: _Header) -> dict[str, Sections]:
    subsets = {}
    start = 0
    for name, sizes in header.subsets.items():
        bounds = list(itertools.accumulate(sizes, initial=start))
        subsets[name] = Sections._make(data[a:b] for a, b in itertools.pairwise(bounds))
        start = bounds[-1]
    if start != len(data):
        raise ValueError("its header does not fit its length")
    return subsets


def _too_large(limit: int) -> StateError:
    return StateError(f"it claims to hold more than {limit} bytes (limits.decompressed_bytes)")


@contextlib.contextmanager
def _as_corruption() -> Iterator[None]:
    """Turn what parsing raises into one kind of error."""
    try:
        yield
    except StateError:
        raise
    except (ConfigError, ValueError, RecursionError, zlib.error) as error:
        raise StateError(f"it is corrupt: {error}. Copy it or save it again") from None


def _compressed_runs(data: bytes | memoryview) -> bytes:
    """Compress long runs, and the noise of open windows. To search for repeats gains nothing."""
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return compressor.compress(data) + compressor.flush()


def _compressed_json(value: Any) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode())


def _json_in(section: NDArray[np.uint8]) -> Any:
    return json.loads(_decompressed(section, _LARGEST_JSON))


def _decompressed(section: NDArray[np.uint8], most_bytes: int) -> bytes:
    decompressor = zlib.decompressobj()
    data = decompressor.decompress(section.data, most_bytes + 1)
    if not decompressor.eof:
        raise ValueError(f"a section is cut off, or unpacks to more than {most_bytes} bytes")
    return data
