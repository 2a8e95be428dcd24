"""Leaves out the files of a Spark stream's failed tasks.

They lie beside the good files and have similar names, so only the stream's log tells them apart.
"""

import functools
import json
import re
from collections.abc import Sequence

from shardmix.catalog.finding.metadata_files import parse_errors
from shardmix.catalog.finding.tables import Table, TableCache, list_if_possible
from shardmix.errors import ConfigError
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.urls import redact_url

_LOG_FOLDER = "_spark_metadata"
_PART_FILE = re.compile(r"/part-\d+-[0-9a-f-]{36}[.-]c\d+\.[^/]+$")
_BATCH_FILE = re.compile(r"(\d{1,20})(\.compact)?")
_CURE = "To read the files as they are, list them in a text file, and set shards: files.txt"


def committed_files(storage: Storage, cache: TableCache, shards: list[str]) -> list[str]:
    """Drop the part files that the log of their stream lacks, as Spark itself does.

    Files that are not named like Spark's parts are kept, and cost no request.
    """

    def find_stream(root: str) -> Table | None:
        key = (_LOG_FOLDER, root, repr(storage.options))
        return cache.get(key, functools.partial(_read_stream, storage, root))

    root_of_part = {url: _folder_above_partitions(url) for url in shards if _PART_FILE.search(url)}
    roots = list(dict.fromkeys(root_of_part.values()))
    streams = storage.side_by_side(find_stream, roots, "Looking for the logs of streams")
    stream_at = dict(zip(roots, streams))

    uncommitted = set()
    for url, root in root_of_part.items():
        stream = stream_at[root]
        if stream and urls.name_of(url) not in stream.files:
            uncommitted.add(url)
    if 2 * len(uncommitted) > len(shards):
        root = root_of_part[min(uncommitted)]
        raise ConfigError(
            f"{redact_url(root)}/{_LOG_FOLDER} lacks {len(uncommitted):,} of these "
            f"{len(shards):,} files. That is too many to leave out as those of failed tasks, since "
            f"the log may have been restarted. {_CURE}"
        )
    return [url for url in shards if url not in uncommitted]


def _folder_above_partitions(url: str) -> str:
    """Return ``out`` for ``out/day=1/hour=2/part.parquet``."""
    folder = urls.folder_of(url)
    while "=" in urls.name_of(folder) and urls.parent_of(folder):
        folder = urls.parent_of(folder)
    return folder


def _read_stream(storage: Storage, root: str) -> Table | None:
    """Return the committed files of the stream that writes to `root`, or None if it has no log.

    The log has whole URLs, which are wrong once the data has moved. So only the files' names are
    kept, which a UUID makes unique.
    """
    batches = _batches_to_read(list_if_possible(storage, f"{root}/{_LOG_FOLDER}", "*"))
    contents = storage.side_by_side(storage.read, batches, "Reading the log of a stream")
    names: set[str] = set()
    for url, data in zip(batches, contents):
        with parse_errors(url):
            for line in data.splitlines()[1:]:  # the first line has the log's version
                path = json.loads(line)["path"]
                names.add(path.rpartition("/")[2])
    return Table(root, frozenset(names)) if batches else None


def _batches_to_read(log_files: Sequence[str]) -> list[str]:
    """Return the newest compacted batch, which includes all earlier ones, and those after it."""
    batches = {}
    for url in log_files:
        if match := _BATCH_FILE.fullmatch(urls.name_of(url)):
            batches[int(match[1])] = url
    compacted = [number for number, url in batches.items() if url.endswith(".compact")]
    first = max(compacted, default=0)
    needed = sorted(number for number in batches if number >= first)
    for expected, number in enumerate(needed, first):
        if number != expected:
            log = redact_url(urls.folder_of(log_files[0]))
            raise ConfigError(f"{log} lacks batch {expected}. Copy it again. {_CURE}")
    return [batches[number] for number in needed]
