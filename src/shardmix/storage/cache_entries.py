"""Locks and writes entries of the user's cache. One that cannot be written costs only time."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from filelock import FileLock, Timeout

from shardmix.storage import local
from shardmix.storage.base import warn_once
from shardmix.util.urls import redact_url


@contextlib.contextmanager
def locked(lock_file: str, wait: bool) -> Iterator[bool]:
    """Hold a lock in the cache. This gives False if another has it, and `wait` is false.

    Where the cache cannot be written, each process goes on by itself.
    """
    with contextlib.ExitStack() as stack:
        may_go_on = True
        try:
            os.makedirs(os.path.dirname(lock_file), exist_ok=True)
            stack.enter_context(FileLock(lock_file, timeout=-1 if wait else 0))
        except Timeout:
            may_go_on = False
        except OSError as error:
            _warn_of_unwritable_cache(error)
        yield may_go_on


def write(path: str, data: bytes | list[Any]) -> None:
    """Write a cache entry, or warn that this cannot be done."""
    try:
        local.write_atomically(path, data)
    except OSError as error:
        _warn_of_unwritable_cache(error)


def _warn_of_unwritable_cache(error: OSError) -> None:
    warn_once(
        "index cache",
        f"cannot write to the cache in {redact_url(local.cache_folder())} ({error.strerror}), so "
        "each process indexes and selects for itself, at every start. Set SHARDMIX_CACHE to a "
        "folder with room",
    )
