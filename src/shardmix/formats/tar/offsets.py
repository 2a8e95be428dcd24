"""Finds the offsets of a tar's samples."""

import contextlib
from collections.abc import Mapping

from shardmix.errors import DataError
from shardmix.formats.base import WHOLE, Summary, Visit
from shardmix.formats.merging import MERGED, FieldCensus
from shardmix.formats.offsets import Row, Writer
from shardmix.formats.tar.samples import TarShard, values_of
from shardmix.formats.tar.walk import SPARSE, Member
from shardmix.storage.base import NotFound, Stat
from shardmix.storage.storage import Storage


def rows_of(files: Mapping[str, Member]) -> list[Row]:
    """A sample's members. A sparse file has no one offset, so its sample goes whole."""
    rows = []
    for name, file in files.items():
        if file.kind == SPARSE:
            start, end = (
                min(own.start for own in files.values()),
                max(own.offset + own.size for own in files.values()),
            )
            return [(WHOLE, start, end - start, 0)]
        rows.append((name, file.offset, file.size, file.check))
    return rows


def build(
    storage: Storage, url: str, stat: Stat, visit: Visit | None, values: bool
) -> tuple[Summary, bytes]:
    """Walk a shard and make its offsets file, as `ShardFormat.build_index` says."""
    shard, writer, census, damage = TarShard(storage, url), Writer(), FieldCensus(), None

    def note(repeat: DataError) -> None:
        nonlocal damage
        damage = damage or str(repeat)

    try:
        with contextlib.closing(shard.samples(values, on_repeat=note)) as samples:
            for key, files in samples:
                writer.add(key, rows_of(files))
                census.add(key, files)
                if visit:
                    visit(key, values_of(files))
    except NotFound:
        raise
    except DataError as error:
        damage = str(error)
    if merged := census.merged():
        shard.notes[MERGED] = len(merged)
    mark = writer.mark()
    summary = Summary(
        samples=writer.samples,
        size=stat.size,
        stamp=stat.stamp,
        length=writer.length,
        compression=shard.compression,
        mark=mark,
        damage=damage,
        notes=dict(shard.notes),
    )
    return summary, writer.file(summary)
