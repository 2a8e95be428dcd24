"""Runs a measurement in a fresh process, so that no cache, connection or freed memory is left from the one before."""

import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from benchmarks import nginx

T = TypeVar("T")

# Each process is forked from one that has only imported these, which saves it the seconds that torch takes.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["shardmix.torch.loader"])


def fresh(function: Callable[..., T], *arguments: Any) -> T:
    with (
        tempfile.TemporaryDirectory(prefix="shardmix-cache-") as cache,
        ProcessPoolExecutor(1, _CONTEXT, _isolate, (cache,)) as pool,
    ):
        return pool.submit(function, *arguments).result()


def _isolate(cache: str) -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(nginx.CLIENT_ENVIRONMENT, SHARDMIX_CACHE=cache)
    warnings.simplefilter("ignore")  # many cases are costly on purpose, and shardmix says so
