"""Estimates what the loose files that rows name will cost, from the first rows of each subset."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import SUBSETS_AT_ONCE
from shardmix.catalog.shard_start import read_start
from shardmix.config.storage import StorageConfig
from shardmix.errors import ShardmixError
from shardmix.read.fields import KEY
from shardmix.read.named_files import ROWS_FOR_EACH_REQUEST
from shardmix.read.shards import ShardTable
from shardmix.storage.loose_files import FileFolder, NamedFiles, open_folders
from shardmix.util import urls
from shardmix.util.arrays import Ints
from shardmix.util.text import first_few
from shardmix.util.threads import in_order

_COUNTED_ROWS = 256
_SIZED_FILES = 16  # of each column
_SIZED_IN_ALL = 512  # Many subsets get fewer each, down to two.
_SIZED_AT_ONCE = 4
_SMALL_FILE_BYTES = 2**20  # A request for less takes longer to be answered than to be read.
_NOTABLE_REQUESTS = 10_000
_USUAL_LATENCY_SECONDS = 0.05
_NOTABLE_ENTRIES = 1.5


class _RowCost(NamedTuple):
    """What the files in one column of one row take, on average."""

    files: float
    nbytes: float
    requests: float  # 0 if they are local


class FileCost(NamedTuple):
    """What the named files take in the rest of an epoch, on all ranks together."""

    files: float = 0
    nbytes: float = 0
    requests: float = 0
    fetched_bytes: float = 0
    advice: tuple[str, ...] = ()

    def held_bytes(self, budget: int, settings: StorageConfig) -> int:
        """Return what one process holds of the files that it fetches ahead."""
        if not self.requests:
            return 0
        ahead = min(self.files, ROWS_FOR_EACH_REQUEST * settings.network.concurrency)
        return int(min(budget, ahead * self.nbytes / self.files))


def file_cost(shards: ShardTable, samples: Ints) -> FileCost:
    """Return the cost of delivering so many `samples` of each subset."""
    sources = np.flatnonzero(shards.names_files).tolist()
    catalogs = sorted(set(shards.catalog_of[sources].tolist()))
    title = "Looking at the sizes of files"
    sized = max(2, min(_SIZED_FILES, _SIZED_IN_ALL // max(1, len(catalogs))))
    measured = in_order(
        functools.partial(_measure, shards, sized), catalogs, SUBSETS_AT_ONCE, title
    )
    costs = dict(zip(catalogs, measured))

    totals = np.zeros(4)
    small: set[str] = set()
    repeated: dict[str, float] = {}
    for source in sources:
        catalog = int(shards.catalog_of[source])
        name = shards.catalogs[catalog].name
        for files, nbytes, requests in costs[catalog]:
            fetched_bytes = nbytes if requests else 0
            delivered = samples[shards.subset_of[source]]
            totals += delivered * np.array([files, nbytes, requests, fetched_bytes])
            if requests and nbytes < files * _SMALL_FILE_BYTES:
                small.add(name)
            if requests and shards.entries[source] > _NOTABLE_ENTRIES:
                repeated[name] = shards.entries[source]

    files, nbytes, requests, fetched_bytes = totals.tolist()
    cost = FileCost(files, nbytes, requests, fetched_bytes)
    advice = []
    if small and cost.requests >= _NOTABLE_REQUESTS:
        advice.append(_about_small_files(shards, sorted(small), cost))
    if repeated and not shards.settings.cache:
        advice.append(
            f"Under expand, a file of {first_few(sorted(repeated))} is fetched again for each of "
            f"its entries unless it is still in memory, which is up to {max(repeated.values()):.1f}"
            " times in a pass. Set cache, or copy the files to a local disk."
        )
    return cost._replace(advice=tuple(advice))


def _about_small_files(shards: ShardTable, names: list[str], cost: FileCost) -> str:
    concurrency = shards.settings.network.concurrency
    return (
        f"The files of {first_few(names)} are small, and are fetched one by one: about "
        f"{cost.requests:,.0f} requests on all ranks, for {cost.fetched_bytes / 2**20:,.0f} MiB. "
        f"If each waits {_USUAL_LATENCY_SECONDS * 1000:.0f} ms, a process makes at most "
        f"{concurrency / _USUAL_LATENCY_SECONDS:,.0f} a second (network.concurrency), and buckets "
        "charge for each. Copy the files to a local disk, or pack them into tar or Parquet shards."
    )


def _measure(shards: ShardTable, sized: int, number: int) -> list[_RowCost]:
    """Return the cost of each of a catalog's picked columns of files, from so many `sized` ones."""
    catalog, storage = shards.catalogs[number], shards.storages[number]
    folders = open_folders(catalog.file_folders, storage)
    picked = shards.pickers[number].columns(tuple(folders))
    fields = list(dict.fromkeys(column.field for column in picked if column.name != KEY))

    def pick(stored: tuple[str, ...]) -> list[str]:
        return [field for field in fields if field in stored]

    rows = []
    start = read_start(catalog.format, storage, catalog.url(catalog.first_shard), pick)
    with contextlib.suppress(ShardmixError), contextlib.closing(start):  # reading reports it
        rows = [row for _, (_, row) in itertools.islice(start, _COUNTED_ROWS)]
    costs = []
    for field in fields:
        folder = folders[field]
        names = [name for row in rows for name in NamedFiles(folder, row.get(field)).names]
        files = len(names) / max(1, len(rows))
        requests = files * _requests_for_a_file(folder)
        chosen = names[:: max(1, len(names) // sized)][:sized]
        costs.append(_RowCost(files, files * _mean_size(folder, chosen), requests))
    return costs


def _requests_for_a_file(folder: FileFolder) -> int:
    """Only HTTP and S3 give a file without its size being asked. The cache asks for its version."""
    if not folder.is_remote:
        return 0
    asks_for_size = urls.protocol_family(folder.address) not in ("http", "s3")
    return 1 + asks_for_size + bool(folder.storage.config.cache)


def _mean_size(folder: FileFolder, names: list[str]) -> float:
    def size_of(name: str) -> int:
        with contextlib.suppress(ShardmixError):  # reading reports it
            return folder.size(name)
        return -1

    sizes = [size for size in in_order(size_of, names, _SIZED_AT_ONCE) if size >= 0]
    return sum(sizes) / max(1, len(sizes))
