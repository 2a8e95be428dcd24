"""Gathers the values of the user's functions into the cache, in processes, before they are used.

A Python function holds the GIL, so the threads that go through shards for other values would not
help. The processes are forked, so that a function need not pickle, and the script that builds the
mix is not run again. What a function loads or changes ends with them.
"""

import functools
import os
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.shard_loop import each_shard
from shardmix.catalog.selecting.values import lookup
from shardmix.catalog.selecting.values.base import SampleValue
from shardmix.config.storage import StorageConfig
from shardmix.errors import ShardmixError, errors_at
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.processes import can_fork, cores, in_child_processes


class GatherJob(NamedTuple):
    """The values of one shard that are neither in its index nor in the cache."""

    catalog: Catalog
    shard: int
    values: list[SampleValue]


class _Incomplete(Exception):
    """Keeps `prepared.once` from recording that all values are there."""


def jobs_for(catalog: Catalog, storage: Storage) -> list[GatherJob]:
    """Return what is left to gather of a catalog's functions.

    A large catalog is looked through only until that has once found nothing, since it takes a
    request for each remote shard. If values are removed later, they are gathered as they are used.
    """
    if not catalog.functions or not can_fork():
        return []
    jobs: list[GatherJob] = []

    def job_for(shard: int) -> GatherJob | None:
        if not catalog.rows["count"][shard] or urls.is_pipe(catalog.url(shard)):
            return None  # the values of a command's output are not cached
        values = [lookup.function_in(catalog, shard, name) for name in catalog.functions]
        with errors_at(catalog.describe_shard(shard)):
            missing = lookup.not_gathered(catalog, shard, storage, values)
        return GatherJob(catalog, shard, missing) if missing else None

    def look_through() -> prepared.Result:
        title = f"Looking for the values of {catalog.description}"
        jobs.extend(filter(None, each_shard(catalog, job_for, title)))
        if jobs:
            raise _Incomplete
        return {}, np.zeros(1, np.int8)

    try:
        prepared.once([catalog], storage, lambda: "all functions are gathered", look_through)
    except _Incomplete:
        return jobs
    return []


def run(jobs: Sequence[GatherJob], config: StorageConfig) -> None:
    """Do some jobs. The ranks of a machine share them, as each first skips what another has."""
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    workers = max(1, cores() // max(1, int(local_ranks) if local_ranks.isdecimal() else 1))
    for wait in (False, True):
        work = functools.partial(_gather, config, wait)
        try:
            are_done = list(in_child_processes(work, jobs, workers, "Gathering values"))
        except BrokenProcessPool:
            raise ShardmixError(
                "a process that ran the functions in values has died, perhaps for want of memory. "
                "To run fewer at once, use `shardmix index CONFIG --workers N`"
            ) from None
        jobs = [job for job, is_done in zip(jobs, are_done) if not is_done]


def _gather(config: StorageConfig, wait: bool, job: GatherJob) -> bool:
    """Do a job, unless `wait` is false and another process has its shard. Tell if it is done."""
    catalog = job.catalog
    storage = Storage(catalog.storage_options, config)
    url = catalog.url(job.shard)
    with errors_at(catalog.describe_shard(job.shard)):
        return bool(lookup.through_cache(storage, catalog.format, url, job.values, wait))
