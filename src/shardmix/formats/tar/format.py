"""WebDataset tar shards as a `ShardFormat`."""

import contextlib
from collections.abc import Generator, Iterable
from typing import Any
from zlib import adler32

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats import suffixes
from shardmix.formats.base import (
    CHECK,
    FIELD,
    OFFSET,
    SIZE,
    UNKNOWN,
    OffsetFormat,
    Sample,
    Summary,
    Visit,
)
from shardmix.formats.links import refuse_skipped_links
from shardmix.formats.tar import offsets
from shardmix.formats.tar.cursor import OpenTar
from shardmix.formats.tar.samples import TarShard, parse_sample, values_of
from shardmix.formats.tar.sidecars import SIDECARS
from shardmix.formats.tar.walk import BLOCK, check_header
from shardmix.storage.base import Stat
from shardmix.storage.remote_source import ReadAhead
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints

_REMEMBERED_KEYS = (
    500  # by a scan, to notice a shard that is not sorted. Hundreds of scans may be open
)


class Tar(OffsetFormat):
    """Tar archives, plain or compressed. A member is one file, and its check is the Adler-32 of its header."""

    name = "tar"
    suffixes = suffixes.TAR
    sidecars = SIDECARS
    lead_bytes = BLOCK
    stores_keys = True
    fields_are_files = True
    # The walk holds the GIL, and glibc would keep each further thread's peak of memory.
    decodes_in_parallel = False

    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> OpenTar:
        return OpenTar(storage, url, known)

    def stem(self, url: str) -> str | None:
        if ".tar" not in urls.name_of(url) or urls.version_of(
            url
        ):  # sidecars describe the latest version
            return None
        return urls.unsigned(url).rpartition(".tar")[0]

    def glance(self, storage: Storage, url: str) -> Generator[Sample, None, None]:
        return _scan(TarShard(storage, url, piece=2**16), storage, url, values=False)

    def scan(
        self,
        storage: Storage,
        url: str,
        *,
        size: int = -1,
        piece: int = PIECE_BYTES,
        ahead: ReadAhead | None = None,
    ) -> Generator[Sample, None, None]:
        return _scan(TarShard(storage, url, size, piece, ahead), storage, url, values=True)

    def build_index(
        self,
        storage: Storage,
        url: str,
        stat: Stat,
        visit: Visit | None = None,
        values: bool = False,
    ) -> tuple[Summary, bytes]:
        return offsets.build(storage, url, stat, visit, values)

    def unpack(self, data: memoryview, start: int, members: Ints) -> list[bytes | DataError]:
        begins = members[:, OFFSET] - start
        firsts, ends = begins.tolist(), (begins + members[:, SIZE]).tolist()
        checks = [adler32(data[first - BLOCK : first]) for first in firsts]
        values: list[bytes | DataError] = [
            data[first:end].tobytes() for first, end in zip(firsts, ends)
        ]
        if checks == members[:, CHECK].tolist() and max(ends) <= len(data):
            return values
        for number, (field, size, check) in enumerate(members[:, [FIELD, SIZE, CHECK]].tolist()):
            try:
                if ends[number] > len(data):
                    raise DataError(
                        f"it is cut off before byte {start + ends[number]}. Copy or download it again"
                    )
                if field:  # a whole sample has its headers inside it, and `parse` checks those
                    check_header(
                        data[firsts[number] - BLOCK : firsts[number]].tobytes(), size, check
                    )
            except DataError as error:
                values[number] = error.with_traceback(None)
        return values

    def checks_of(self, values: list[bytes], leads: Iterable[bytes]) -> list[int]:
        return list(map(adler32, leads))

    def parse(
        self, keys: list[Any], wholes: list[bytes], limits: Limits
    ) -> list[dict[str, Any] | DataError]:
        samples: list[dict[str, Any] | DataError] = []
        for number, data in enumerate(wholes):
            try:
                keys[number], files = parse_sample(data, limits)
                samples.append(values_of(files))
            except DataError as error:
                samples.append(error.with_traceback(None))
        return samples


def _scan(
    shard: TarShard, storage: Storage, url: str, values: bool
) -> Generator[Sample, None, None]:
    def tolerate(repeat: DataError) -> None:
        storage.config.tolerate(repeat)
        storage.monitor.damaged(
            urls.redact_url(url), DataError(f"shard {urls.redact_url(url)}: {repeat}")
        )

    with contextlib.closing(shard.samples(values, _REMEMBERED_KEYS, tolerate)) as samples:
        for key, files in samples:
            yield key, values_of(files)
    refuse_skipped_links(shard.notes, storage.limits)


TAR = Tar()
