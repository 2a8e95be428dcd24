"""Puts files into the page cache, or takes them out."""

import os
from collections.abc import Iterable
from pathlib import Path

from benchmarks.compare.environments import Failure


def fill(files: Iterable[Path]) -> None:
    buffer = bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(files: Iterable[Path]) -> None:
    """Caches below the kernel, such as a virtual disk's on its host, are out of reach."""
    if not hasattr(os, "posix_fadvise"):
        raise Failure("this system has no posix_fadvise to empty the page cache with")
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
