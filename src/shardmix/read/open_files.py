"""The local shards that a reader holds open, and whether each is still the very file that was indexed."""

import os
import resource

from shardmix.formats.base import Summary
from shardmix.read.shards import ShardTable
from shardmix.storage import local
from shardmix.storage.base import changed


def descriptor_allowance() -> int:
    """How many shards one reader may hold open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if limit == resource.RLIM_INFINITY else max(4, min(1024, limit // 3))


class OpenFiles(dict[int, int]):
    """Descriptors by shard. A missing one is opened, in place of the oldest if need be.

    A file with the size and the date that its index has is taken on trust, until its inode changes in any way. The
    others, such as copies and files that were touched, may be fine too, but only their bytes can tell.
    """

    def __init__(self, shards: ShardTable) -> None:
        self._shards, self._most = shards, max(2, descriptor_allowance() // shards.table_count)
        self._trusted: dict[int, int] = {}  # the time of the inode's last change, by shard
        self.summaries: dict[int, Summary] = {}  # of the shards that are being read

    def __missing__(self, shard: int) -> int:
        if len(self) >= self._most:
            self._drop(next(iter(self)))
        with local.os_errors():
            descriptor = os.open(self._shards.url(shard), os.O_RDONLY)
        found, summary = os.fstat(descriptor), self.summaries[shard]
        if summary.size not in (-1, found.st_size):
            os.close(descriptor)
            raise changed(f"{summary.size} bytes then, {found.st_size} now")
        if local.stat_of(found).stamp == summary.stamp:
            self._trusted[shard] = found.st_ctime_ns
        self[shard] = descriptor
        return descriptor

    def trusted(self, shards: set[int]) -> bool:
        """Whether what has just been read from these shards is what their indexes describe."""
        if not self._trusted.keys() >= shards:
            return False
        return [os.fstat(self[shard]).st_ctime_ns for shard in shards] == [self._trusted[shard] for shard in shards]

    def _drop(self, shard: int) -> None:
        self._trusted.pop(shard, None)
        os.close(self.pop(shard))

    def close(self) -> None:
        for shard in list(self):
            self._drop(shard)
