"""Keeps local shards open, and knows whether each is still the very file that was indexed."""

import contextlib
import os
import resource

from shardmix.formats.base import Summary
from shardmix.read.shards import ShardTable
from shardmix.storage import local
from shardmix.storage.base import NotFound, check_size

_MOST_DESCRIPTORS = 1024


def descriptor_allowance() -> int:
    """Return how many shards one reader may hold open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return _MOST_DESCRIPTORS
    return max(4, min(_MOST_DESCRIPTORS, limit // 3))


class OpenFiles(dict[int, int]):
    """Descriptors by shard. A missing one is opened, in place of the oldest if need be.

    A file with the size and the date that its index has is trusted, until its inode changes in any
    way. The others, such as copies and files that were touched, may be fine too, but only their
    bytes can tell. A file that was replaced since this reader first opened it is an error, also if
    it is opened again.
    """

    def __init__(self, shards: ShardTable) -> None:
        self.summaries: dict[int, Summary] = {}  # of the shards that are being read
        self._shards = shards
        self._most_open = descriptor_allowance()
        self._trusted: dict[int, int] = {}  # the time of the inode's last change, by shard
        self._versions: dict[int, local.LocalVersion] = {}  # of the open shards

    def __missing__(self, number: int) -> int:
        if len(self) >= self._most_open:
            self._close_shard(next(iter(self)))
        shard = self._shards[number]
        summary = self.summaries[number]
        version = shard.storage.local_version(shard.url)
        with local.os_errors(), contextlib.ExitStack() as on_error:
            descriptor = os.open(shard.url, os.O_RDONLY)
            on_error.callback(os.close, descriptor)
            found = os.fstat(descriptor)
            check_size(summary.size, found.st_size)
            version.watch(descriptor)
            on_error.pop_all()
        if local.stat_of(found).stamp == summary.stamp:
            self._trusted[number] = found.st_ctime_ns
        self[number] = descriptor
        self._versions[number] = version
        return descriptor

    def are_trusted(self, shards: set[int]) -> bool:
        """Tell whether what was just read from these shards is what their indexes describe.

        It raises if one was overwritten, and so does each later attempt to read that one.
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
                self._close_shard(shard)
                raise
        return False

    def _close_shard(self, shard: int) -> None:
        self._trusted.pop(shard, None)
        del self._versions[shard]
        os.close(self.pop(shard))

    def close(self) -> None:
        for shard in list(self):
            self._close_shard(shard)
