"""The local shards that a reader holds open, and whether each is still the very file that was indexed."""

import contextlib
import os
import resource

from shardmix.formats.base import Summary
from shardmix.read.shards import ShardTable
from shardmix.storage import local
from shardmix.storage.base import NotFound, changed


def descriptor_allowance() -> int:
    """How many shards one reader may hold open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if limit == resource.RLIM_INFINITY else max(4, min(1024, limit // 3))


class OpenFiles(dict[int, int]):
    """Descriptors by shard. A missing one is opened, in place of the oldest if need be.

    A file with the size and the date that its index has is taken on trust, until its inode changes in any way. The
    others, such as copies and files that were touched, may be fine too, but only their bytes can tell. A file
    that has been replaced since this reader first opened it is an error, also if it is opened anew.
    """

    def __init__(self, shards: ShardTable) -> None:
        self._shards, self._most = shards, max(2, descriptor_allowance() // shards.table_count)
        self._trusted: dict[int, int] = {}  # the time of the inode's last change, by shard
        self._versions: dict[int, local.LocalVersion] = {}  # of the open shards
        self.summaries: dict[int, Summary] = {}  # of the shards that are being read

    def __missing__(self, shard: int) -> int:
        if len(self) >= self._most:
            self._drop(next(iter(self)))
        url, summary = self._shards.url(shard), self.summaries[shard]
        version = self._shards.storages[self._shards.catalog_number(shard)].local_version(url)
        with local.os_errors(), contextlib.ExitStack() as on_error:
            descriptor = os.open(url, os.O_RDONLY)
            on_error.callback(os.close, descriptor)
            found = os.fstat(descriptor)
            if summary.size not in (-1, found.st_size):
                raise changed(f"{summary.size} bytes then, {found.st_size} now")
            version.watch(descriptor)
            on_error.pop_all()
        if local.stat_of(found).stamp == summary.stamp:
            self._trusted[shard] = found.st_ctime_ns
        self[shard], self._versions[shard] = descriptor, version
        return descriptor

    def trusted(self, shards: set[int]) -> bool:
        """Whether what has just been read from these shards is what their indexes describe.

        Raises if one was overwritten, and so does each later attempt to read that one.
        """
        if self._trusted.keys() >= shards:
            changes = [os.fstat(self[shard]).st_ctime_ns for shard in shards]
            if changes == [self._trusted.get(shard) for shard in shards]:
                return True
        for shard in shards:
            descriptor = self[shard]
            try:
                self._versions[shard].confirm(descriptor)
            except NotFound:
                self._drop(shard)
                raise
        return False

    def _drop(self, shard: int) -> None:
        self._trusted.pop(shard, None)
        del self._versions[shard]
        os.close(self.pop(shard))

    def close(self) -> None:
        for shard in list(self):
            self._drop(shard)
