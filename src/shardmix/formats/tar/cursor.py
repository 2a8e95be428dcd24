"""Goes through a tar from its start, one sample at a time."""

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence

import numpy as np

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import OpenShard, Summary
from shardmix.formats.cursor import END, ScanOptions, ShardCursor, close_unless_running
from shardmix.formats.links import refuse_skipped_links
from shardmix.formats.tables import BytesTable, SampleBlock
from shardmix.formats.tar.samples import TarSample, TarShard
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints

# A cursor remembers so many keys, to notice a shard that is not sorted. Hundreds may be open.
_REMEMBERED_KEYS = 500
_PROGRESS_EVERY = 16  # samples
_SAMPLE_OVERHEAD = 512  # bytes of its dict and list entries, while a block is built
_WALK_BYTES = 2**18  # of the walk's buffer


class OpenTar(OpenShard):
    """A tar. Opening it reads nothing, and it can be entered only at its start."""

    def __init__(self, storage: Storage, url: str, known: Summary) -> None:
        super().__init__(known)
        self._storage = storage
        self.url = url
        self._first_key: str | None = None

    def cursor(self, options: ScanOptions, start: int = 0, stop: int = END) -> "TarCursor":
        return TarCursor(self, options, self._walk(options))

    def _walk(self, options: ScanOptions) -> Generator[TarSample, None, None]:
        size = self.summary.size
        tar = TarShard(self._storage, self.url, size, options.request_bytes, options.read_ahead)
        remembered_keys = END if options.checks_all_keys else _REMEMBERED_KEYS
        yield from tar.samples(not options.keys_only, remembered_keys, self._tolerate)
        refuse_skipped_links(tar.notes, self._storage.limits)

    def _tolerate(self, repeat: DataError) -> None:
        self._storage.config.tolerate(repeat)
        address = urls.redact_url(self.url)
        self._storage.monitor.damaged(address, DataError(f"shard {address}: {repeat}"))

    def check_first_key(self, key: str) -> None:
        """Raise unless every cursor finds the same shard. A command may give another each time."""
        if self._first_key not in (None, key):
            raise DataError("it was replaced while it was being read")
        self._first_key = key


class TarCursor(ShardCursor):
    """Collects the wanted ones among the samples of a `walk` into blocks."""

    def __init__(
        self, shard: OpenTar, options: ScanOptions, walk: Generator[TarSample, None, None]
    ) -> None:
        self.position = 0
        self._shard = shard
        self._options = options
        self._walk = walk
        self._samples: Iterator[TarSample] | None = None
        self._sample_bytes = max(0, int(shard.row_bytes(())[1]))

    @property
    def nbytes(self) -> int:
        # A sample ends where the next one begins, so a paused walk holds a file of that one.
        request = 0 if urls.is_local(self._shard.url) else self._options.request_bytes
        return max(request, _WALK_BYTES) + self._sample_bytes

    def prepare(self) -> None:
        if self._samples is None:
            first = list(itertools.islice(self._walk, 1))
            for key, _ in first:
                self._shard.check_first_key(key)
            self._samples = itertools.chain(first, self._walk)

    def read_until(self, stop: int = END, wanted: Ints | None = None) -> Iterator[SampleBlock]:
        self.prepare()
        upcoming = itertools.count(self.position) if wanted is None else iter(wanted.tolist())
        is_full = True
        while is_full:
            block = _BlockBuilder()
            try:
                is_full = self._fill(block, upcoming, stop)
            except ShardmixError:  # of any kind, since `position` is past these samples already
                yield from block.finished()
                raise
            yield from block.finished()

    def _fill(self, block: "_BlockBuilder", upcoming: Iterator[int], stop: int) -> bool:
        """Add wanted samples to a block, and tell whether it became full before the `stop`."""
        assert self._samples is not None
        options = self._options
        block_bytes = 0 if options.lazy else options.block_bytes
        next_wanted = next(upcoming, END)
        stored: tuple[str, ...] = ()
        picked: Sequence[str] = ()
        for key, files in itertools.islice(self._samples, max(0, stop - self.position)):
            if self.position == next_wanted:
                if tuple(files) != stored:
                    stored = tuple(files)
                    picked = options.pick(stored)
                block.add(self.position, key, {field: files[field].data for field in picked})
                if block.nbytes >= block_bytes:
                    self.position += 1
                    files.clear()
                    return True
                next_wanted = next(upcoming, END)
            files.clear()  # or the paused walk would keep them
            self.position += 1
            if self.position % _PROGRESS_EVERY == 0:
                options.on_progress()
        return False

    def close(self) -> None:
        close_unless_running(self._walk)


class _BlockBuilder:
    """The samples of a block that is not full yet."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._indexes: list[int] = []
        self._keys: list[str] = []
        self._samples: list[Mapping[str, bytes]] = []
        self._sizes: list[int] = []

    def add(self, index: int, key: str, sample: Mapping[str, bytes]) -> None:
        size = sum(map(len, sample.values()))
        self._indexes.append(index)
        self._keys.append(key)
        self._samples.append(sample)
        self._sizes.append(size)
        self.nbytes += size + _SAMPLE_OVERHEAD

    def finished(self) -> Iterator[SampleBlock]:
        """Yield the block, unless it is empty."""
        if self._indexes:
            table = BytesTable.of_samples(self._keys, self._samples, self._sizes)
            yield SampleBlock(np.array(self._indexes), table)
