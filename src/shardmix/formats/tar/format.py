"""WebDataset tar shards as a `ShardFormat`."""

from collections.abc import Iterable
from typing import Any
from zlib import adler32

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.base import CHECK, FIELD, OFFSET, SIZE, UNKNOWN, OffsetFormat, Summary
from shardmix.formats.tar.cursor import OpenTar
from shardmix.formats.tar.indexer import TarIndexer
from shardmix.formats.tar.samples import parse_sample
from shardmix.formats.tar.sidecars import SIDECARS
from shardmix.formats.tar.walk import BLOCK, check_header
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage
from shardmix.util import suffixes, urls
from shardmix.util.arrays import Ints


class Tar(OffsetFormat):
    """Tar archives, plain or compressed.

    A member is one file, and its check is the Adler-32 of its header.
    """

    name = "tar"
    suffixes = suffixes.TAR
    sidecars = SIDECARS
    lead_bytes = BLOCK
    stores_keys = True
    fields_are_files = True
    follows_hive_layout = False
    # The walk holds the GIL, and glibc would keep each further thread's peak of memory.
    decodes_in_parallel = False
    missing_field_hint = ". A key ends at the first dot of a file's name"

    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> OpenTar:
        return OpenTar(storage, url, known)

    def indexer(self, storage: Storage, url: str, stat: Stat) -> TarIndexer:
        return TarIndexer(storage, url, stat)

    def stored_name(self, name: str) -> str:
        return name.lower()

    def stem(self, url: str) -> str | None:
        # Sidecars describe a file's latest version, so they say nothing about a pinned one.
        if ".tar" not in urls.name_of(url) or urls.version_of(url):
            return None
        return urls.unsigned(url).rpartition(".tar")[0]

    def _cache_tags(self) -> list[str]:
        """Return none, since that is how released versions name the entries of tars."""
        return []

    def unpack(self, data: memoryview, start: int, members: Ints) -> list[bytes | DataError]:
        offsets = members[:, OFFSET] - start
        begins = offsets.tolist()
        ends = (offsets + members[:, SIZE]).tolist()
        checks = [adler32(data[begin - BLOCK : begin]) for begin in begins]
        values: list[bytes | DataError] = [
            data[begin:end].tobytes() for begin, end in zip(begins, ends)
        ]
        if checks == members[:, CHECK].tolist() and max(ends) <= len(data):
            return values
        for number, (field, size, check) in enumerate(members[:, [FIELD, SIZE, CHECK]].tolist()):
            if ends[number] > len(data):
                values[number] = DataError(
                    f"it is cut off before byte {start + ends[number]}. Copy or download it again"
                )
            elif field:  # a whole sample has its headers inside it, and `parse` checks those
                header = data[begins[number] - BLOCK : begins[number]].tobytes()
                try:
                    check_header(header, size, check)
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
                samples.append({field: file.data for field, file in files.items()})
            except DataError as error:
                samples.append(error.with_traceback(None))
        return samples


TAR = Tar()
