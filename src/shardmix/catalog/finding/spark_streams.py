"""Leaves out the files that failed tasks of a Spark stream have left. They lie beside the others, under like names."""

import functools
import json
import re
from collections.abc import Sequence

from shardmix.catalog.finding.manifests import reading
from shardmix.catalog.finding.tables import Table, listed
from shardmix.errors import ConfigError
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.caches import SharedCache
from shardmix.util.urls import redact_url

_LOG = "_spark_metadata"
_PART = re.compile(
    r"/part-\d+-[0-9a-f-]{36}[.-]c\d+\.[^/]+$"
)  # its UUID makes a part's name unique
_BATCH = re.compile(r"(\d{1,20})(\.compact)?")
_CURE = "To read the files as they are, list them in a text file, and set shards: files.txt"


def committed(storage: Storage, cache: SharedCache[Table | None], shards: list[str]) -> list[str]:
    """Drop those parts that the log of their stream lacks, as Spark does. Other files cost no request."""

    def look(root: str) -> Table | None:
        return cache.get(
            (_LOG, root, repr(storage.options)), functools.partial(_stream_at, storage, root)
        )

    root_of = {url: _above_partitions(url) for url in shards if _PART.search(url)}
    roots = list(dict.fromkeys(root_of.values()))
    streams = dict(zip(roots, storage.side_by_side(look, roots, "Looking for the logs of streams")))
    failed = set()
    for url, root in root_of.items():
        stream = streams[root]
        if stream and urls.name_of(url) not in stream.files:
            failed.add(url)
    if 2 * len(failed) > len(shards):
        raise ConfigError(
            f"{redact_url(root_of[min(failed)])}/{_LOG} lacks {len(failed):,} of these {len(shards):,} files. Either "
            f"their tasks failed, or the log was begun anew. {_CURE}"
        )
    return [url for url in shards if url not in failed]


def _above_partitions(url: str) -> str:
    folder = urls.folder_of(url)
    while "=" in urls.name_of(folder) and urls.parent_of(folder):
        folder = urls.parent_of(folder)
    return folder


def _stream_at(storage: Storage, root: str) -> Table | None:
    """Return the names of the committed files. The log has whole addresses, which are wrong once the data has moved."""
    batches = _batches_to_read(listed(storage, f"{root}/{_LOG}", "*"))
    names: set[str] = set()
    for url, data in zip(
        batches, storage.side_by_side(storage.read, batches, "Reading the log of a stream")
    ):
        with reading(url):
            lines = data.splitlines()[1:]  # the first has the log's version
            names.update(json.loads(line)["path"].rpartition("/")[2] for line in lines)
    return Table(root, frozenset(names)) if batches else None


def _batches_to_read(log: Sequence[str]) -> list[str]:
    """Return the newest compacted file, which stands for all before it, and the batches that follow it."""
    batches = {int(match[1]): url for url in log if (match := _BATCH.fullmatch(urls.name_of(url)))}
    first = max((number for number, url in batches.items() if url.endswith(".compact")), default=0)
    needed = sorted(number for number in batches if number >= first)
    if needed != list(range(first, first + len(needed))):
        raise ConfigError(
            f"{redact_url(urls.folder_of(log[0]))} lacks some of its batches. Copy it again. {_CURE}"
        )
    return [batches[number] for number in needed]
