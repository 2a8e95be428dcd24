"""Records where a tar's samples lie, and what is odd about them, as a cursor passes them."""

import contextlib
from collections.abc import Generator, Mapping

from shardmix.errors import DataError
from shardmix.formats.base import UNKNOWN, WHOLE, ShardIndexer, Summary
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.merging import MERGED, FieldCensus
from shardmix.formats.offsets import IndexWriter, MemberEntry
from shardmix.formats.tar.cursor import OpenTar, TarCursor
from shardmix.formats.tar.samples import TarSample, TarShard
from shardmix.formats.tar.walk import SPARSE, Member
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage


class TarIndexer(ShardIndexer):
    """Unlike a reader, it goes on past repeated files and skipped links, and only notes them."""

    def __init__(self, storage: Storage, url: str, stat: Stat) -> None:
        super().__init__(storage, url, stat)
        self._tar = TarShard(storage, url)
        self._writer = IndexWriter()
        self._census = FieldCensus()

    def _cursors(self, options: ScanOptions) -> list[TarCursor]:
        shard = OpenTar(self._storage, self._url, UNKNOWN)
        return [TarCursor(shard, options, self._recorded_samples(options))]

    def _recorded_samples(self, options: ScanOptions) -> Generator[TarSample, None, None]:
        add_to_index = self._writer.add
        add_to_census = self._census.add
        samples = self._tar.samples(not options.keys_only, on_repeat=self._note_repeat)
        with contextlib.closing(samples):
            for sample in samples:
                key, files = sample
                add_to_index(key, _entries_of(files))
                add_to_census(key, files)
                yield sample

    def _note_repeat(self, repeat: DataError) -> None:
        self._corruption = self._corruption or str(repeat)

    def finish(self) -> tuple[Summary, bytes]:
        notes = dict(self._tar.notes)
        if merged := self._census.merged():
            notes[MERGED] = len(merged)
        fingerprint = self._writer.fingerprint()  # which also settles the writer's length
        summary = Summary(
            samples=self._writer.samples,
            size=self._stat.size,
            stamp=self._stat.stamp,
            length=self._writer.length,
            compression=self._tar.compression,
            mark=fingerprint,
            damage=self._corruption,
            notes=notes,
        )
        return summary, self._writer.file(summary)


def _entries_of(files: Mapping[str, Member]) -> list[MemberEntry]:
    """Return a sample's members. A sparse file has no single offset, so its sample goes whole."""
    entries = []
    for field, file in files.items():
        if file.kind == SPARSE:
            start = min(other.start for other in files.values())
            end = max(other.offset + other.size for other in files.values())
            return [(WHOLE, start, end - start, 0)]
        entries.append((field, file.offset, file.size, file.check))
    return entries
