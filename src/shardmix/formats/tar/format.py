"""WebDataset tar shards as a `ShardFormat`."""

import contextlib
from collections.abc import Generator, Mapping
from zlib import adler32

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats import suffixes
from shardmix.formats.base import CHECK, FIELD, OFFSET, SIZE, ReadRange, Sample, ShardIndex, Sidecar, Summary, Visit
from shardmix.formats.tar import offsets
from shardmix.formats.tar.samples import LOST, TarShard, parse_sample, values_of
from shardmix.formats.tar.sidecars import SIDECARS
from shardmix.formats.tar.walk import BLOCK, check_header
from shardmix.storage.base import Stat
from shardmix.storage.remote_source import ReadAhead
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints

_REMEMBERED_KEYS = 500  # by a scan, to notice a shard that is not sorted. Hundreds of scans may be open


class Tar:
    """Tar archives, plain or compressed. A member is one file, and its check is the Adler-32 of its header."""

    suffixes: tuple[str, ...] = suffixes.TAR
    sidecars: tuple[Sidecar, ...] = SIDECARS
    losses: Mapping[str, str] = dict.fromkeys(LOST, "To keep them, repack with `tar -h --hard-dereference`")
    index_version = offsets.VERSION
    page_samples = offsets.PAGE
    lead_bytes = BLOCK

    def stem(self, url: str) -> str | None:
        return urls.unsigned(url).rpartition(".tar")[0] if ".tar" in urls.name_of(url) else None

    def scan(
        self,
        storage: Storage,
        url: str,
        *,
        size: int = -1,
        values: bool = True,
        piece: int = PIECE_BYTES,
        ahead: ReadAhead | None = None,
    ) -> Generator[Sample, None, None]:
        shard = TarShard(storage, url, size, piece, ahead)

        def tolerate(repeat: DataError) -> None:
            storage.config.tolerate(repeat)
            storage.monitor.damaged(urls.redact_url(url), DataError(f"shard {urls.redact_url(url)}: {repeat}"))

        with contextlib.closing(shard.samples(values, _REMEMBERED_KEYS, tolerate)) as samples:
            for key, files in samples:
                yield key, values_of(files)

    def build_index(
        self, storage: Storage, url: str, stat: Stat, visit: Visit | None = None, values: bool = False
    ) -> tuple[Summary, bytes]:
        return offsets.build(storage, url, stat, visit, values)

    def open_index(self, read: ReadRange, samples: int, limits: Limits) -> ShardIndex:
        return offsets.Offsets(read, samples, limits)

    def unpack(self, data: memoryview, start: int, members: Ints) -> list[bytes | DataError]:
        begins = members[:, OFFSET] - start
        firsts, ends = begins.tolist(), (begins + members[:, SIZE]).tolist()
        checks = [adler32(data[first - BLOCK : first]) for first in firsts]
        values: list[bytes | DataError] = [data[first:end].tobytes() for first, end in zip(firsts, ends)]
        if checks == members[:, CHECK].tolist() and max(ends) <= len(data):
            return values
        for number, (field, size, check) in enumerate(members[:, [FIELD, SIZE, CHECK]].tolist()):
            try:
                if ends[number] > len(data):
                    raise DataError(f"it is cut off before byte {start + ends[number]}. Copy or download it again")
                if field:  # a whole sample has its headers inside it, and `parse` checks those
                    check_header(data[firsts[number] - BLOCK : firsts[number]].tobytes(), size, check)
            except DataError as error:
                values[number] = error.with_traceback(None)
        return values

    def leads_match(self, leads: list[bytes], checks: list[int]) -> bool:
        return list(map(adler32, leads)) == checks

    def parse(self, data: bytes, limits: Limits) -> Sample:
        key, files = parse_sample(data, limits)
        return key, values_of(files)


TAR = Tar()
