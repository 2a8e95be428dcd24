"""Writes a folder's samples as shards of JSON Lines into the user's cache, and finds them again.

A shard lies under a hash of its content and never changes, so a running job keeps its samples
whatever becomes of the folder's listing. It is always local, so that any row is cheap to read.
"""

import contextlib
import functools
import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from shardmix.catalog.finding.file_folders import listing_file, walking
from shardmix.catalog.finding.file_folders.choosing import Choice, Samples
from shardmix.catalog.finding.file_folders.listing_file import StoredListing
from shardmix.catalog.finding.file_folders.walking import Directory, Tree
from shardmix.config.folder_address import FILE_FIELD, LABEL_FIELD, FolderAddress
from shardmix.config.subset import ShardSettings
from shardmix.errors import ConfigError, ShardmixError, warn
from shardmix.storage import cache_entries, local
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

LISTINGS_FOLDER = "folders-v1"
_SHARD_ROWS = 2**17
_MOST_FILES_LISTED_AT_EACH_START = 10**6  # in a bucket, where nothing tells of a change
_MOST_COMPARED_FILES = 10**5  # of a folder whose times differ from its index's, as a copy's do
_SECOND = 10**9
_CLOCK_TICK = _SECOND // 50  # of a filesystem whose times have fractions of a second


class _Record(NamedTuple):
    """The shards that were last written for a `Choice`, and what tells whether they still hold.

    Attributes:
        shards: The size of each, by its path.
        warnings: What each start is to say.
        checksum: That of the index's listing, if they came from one.
        changed: When each local folder was last changed, or None if that was too recent to trust.
        written: When this was written, in nanoseconds.
    """

    shards: dict[str, int]
    warnings: list[str]
    checksum: str | None
    changed: dict[str, int] | None
    written: int


def shards_of(storage: Storage, settings: ShardSettings) -> tuple[str, ...]:
    """Return the paths of a folder's shards. Of a machine's processes only one writes them."""
    asked = time.time_ns()
    folder, patterns = FolderAddress.of(settings.shards)
    choice = Choice(folder, patterns, settings.split, storage.config.tolerant)
    stored = listing_file.find(storage, folder, settings.index)
    # Two folders with equal names in them must not share shards, under which values are cached.
    home = local.cache_folder(LISTINGS_FOLDER, storage.identity(folder))
    record_path = f"{home}/{digest(choice)}.json"

    def load() -> _Record | None:
        with contextlib.suppress(OSError, ValueError, TypeError), open(record_path, "rb") as file:
            record = _Record(*json.load(file))
            return record if _still_holds(record, folder, stored, asked) else None
        return None

    if (record := load()) is None:
        with cache_entries.locked(f"{home}/lock", wait=True):
            if (record := load()) is None:
                record = _write_shards(storage, choice, stored, home)
                cache_entries.write(record_path, json.dumps(record).encode())
    for message in record.warnings:
        warn(f"the folder {redact_url(folder)}: {message}")
    return tuple(record.shards)


def name_in_index(shard: str) -> str:
    """Return what a shared index calls a shard, which is the same on every machine."""
    return "/".join(shard.split("/")[-2:])


def paths_in(shard: str) -> list[str]:
    """Return the path below its folder of each sample in one of these shards."""
    with local.os_errors(), open(shard, "rb") as file:
        rows = json.loads(b"[%b]" % b",".join(file))
    return [row[FILE_FIELD] for row in rows]


def _still_holds(record: _Record, folder: str, stored: StoredListing | None, asked: int) -> bool:
    if record.checksum != (stored and stored.checksum):
        return False
    if any(os.path.getsize(path) != size for path, size in record.shards.items()):
        return False
    if record.written >= asked:  # another process has listed it while this one waited
        return True
    if not urls.is_local(folder):
        return stored is not None
    return record.changed is not None and record.changed == _change_times(
        folder, list(record.changed)
    )


def _change_times(folder: str, paths: list[str]) -> dict[str, int]:
    """Return when some local folders last got or lost an entry. No program can set this time."""
    times = dict.fromkeys(paths, 0)
    for path in paths:
        with contextlib.suppress(OSError):
            times[path] = os.stat(f"{folder}/{path}").st_ctime_ns
    return times


def _write_shards(
    storage: Storage, choice: Choice, stored: StoredListing | None, home: str
) -> _Record:
    folder = choice.folder
    started = time.time_ns()
    tree = stored.load(storage) if stored else walking.as_tree(_walk_unless_huge(storage, folder))
    samples = Samples(tree, choice)

    changed = None
    if urls.is_local(folder):
        if stored and (path := _first_difference(folder, tree)) is not None:
            samples.warnings.append(
                f"{printable(path or './')} has changed since it was indexed, and the samples are "
                "still those of the index. To take the present ones, run `shardmix index` again"
            )
        changed = _change_times(folder, [directory.path for directory in tree])
        latest = max(changed.values())
        # A second change within one tick of the filesystem's clock would leave no trace.
        if latest + (_CLOCK_TICK if latest % _SECOND else 2 * _SECOND) > started:
            changed = None

    shards: dict[str, int] = {}
    rows = _rows(samples)
    while data := "".join(itertools.islice(rows, _SHARD_ROWS)).encode():
        shards[_write_shard(home, f"files-{len(shards):05}.jsonl", data)] = len(data)
    checksum = stored.checksum if stored else None
    return _Record(shards, samples.warnings, checksum, changed, time.time_ns())


def _walk_unless_huge(storage: Storage, folder: str) -> Iterator[Directory]:
    files = 0
    for directory in walking.walk(storage, folder):
        files += directory.size
        if files > _MOST_FILES_LISTED_AT_EACH_START and not urls.is_local(folder):
            raise ConfigError(
                f"{redact_url(folder)} has over {_MOST_FILES_LISTED_AT_EACH_START:,} files, which "
                "is too many to list at each start. Run this once: shardmix index CONFIG  (add "
                "--out FOLDER and set index if you cannot write there)"
            )
        yield directory


def _first_difference(folder: str, tree: Tree) -> str | None:
    """Return the path of a local folder that has other entries than its listing, if one is seen."""
    paths = {directory.path for directory in tree}
    compared = 0
    for listed in tree:
        try:
            if os.stat(f"{folder}/{listed.path}").st_mtime_ns == listed.modified:
                continue
            present, subfolders = walking.scan(folder, listed.path)
        except (OSError, ShardmixError):
            return listed.path
        has_new_folders = any(f"{listed.path}{name}/" not in paths for name in subfolders)
        if has_new_folders or present.joined_names != listed.joined_names:
            return listed.path
        compared += present.size
        if compared > _MOST_COMPARED_FILES:
            break
    return None


def _rows(samples: Samples) -> Iterator[str]:
    for directory, label in samples:
        end = "}\n" if label is None else f',"{LABEL_FIELD}":{label}}}\n'
        for name in directory.names:
            yield f'{{"{FILE_FIELD}":{json.dumps(directory.path + name)}{end}'


def _write_shard(home: str, name: str, data: bytes) -> str:
    """Write a shard unless it is there, and return its path."""
    place = f"{xxh3_64_hexdigest(data)}/{name}"
    try:
        return _write_once(f"{home}/{place}", data)
    except OSError:  # writing the record will warn of the cache
        with local.os_errors():
            return _write_once(f"{_scratch().name}/{os.path.basename(home)}/{place}", data)


def _write_once(path: str, data: bytes) -> str:
    if not (os.path.exists(path) and local.read_range(path, 0, len(data) + 1) == data):
        local.write_atomically(path, data)
    return path


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that lasts as long as this process."""
    return tempfile.TemporaryDirectory(prefix="shardmix-")
