"""Keeps the result of a large selection or join in the user's cache.

The first of a machine's processes works it out while the others wait, and then all map the same pages.
"""

import contextlib
import glob
import json
import mmap
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.indexing import index_cache, shared_index
from shardmix.errors import DataError
from shardmix.storage import local
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls

Result: TypeAlias = tuple[dict[str, Any], NDArray[Any]]  # facts that JSON holds, and an array

LARGE = 2**20  # samples. Fewer are quick to go through again
_FOLDER = "prepared-v2"
_KEPT_BYTES = (
    2**32
)  # of results that no running mix has used. Those that were used longest ago go first
_ALIGNMENT = 64
_CHECKSUM_BYTES = 32  # a file starts with the hash of all its other bytes, in hexadecimal digits
_STARTED = time.time()


def once(
    catalogs: Sequence[Catalog],
    storage: Storage,
    purpose: Callable[[], object],
    make: Callable[[], Result],
) -> Result:
    """What `make` gives for these catalogs as their shards are now. `purpose` gives all else that it depends on."""
    large = max(catalog.starts[-1] for catalog in catalogs) >= LARGE
    if not large or any(catalog.piped for catalog in catalogs):
        return make()
    versions = [
        _version(catalog, storage.with_options(catalog.storage_options)) for catalog in catalogs
    ]
    name = digest(purpose(), versions, storage.limits, storage.config.tolerant)
    path = local.cache_folder(_FOLDER, name[:2], f"{name}.array")

    def make_file() -> bytes:
        _remove_old_results()
        return _encode(make())

    found = index_cache.load_or_make(path, lambda: _load(path), make_file, _decode)
    assert found is not None
    with contextlib.suppress(OSError):
        os.utime(path)
    return found


def _remove_old_results() -> None:
    """Make room in the cache. What was used since this process started stays, so a mix never evicts its own results."""
    old = []
    for path in glob.glob(f"{glob.escape(local.cache_folder())}/prepared-v*/*/*.array"):
        with contextlib.suppress(OSError):  # another process may be removing it too
            found = os.stat(path)
            if found.st_mtime < _STARTED:
                old.append((found.st_mtime, found.st_size, path))
    kept = 0
    for _, size, path in sorted(old, reverse=True):
        kept += size
        if kept > _KEPT_BYTES:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _version(catalog: Catalog, storage: Storage) -> str:
    """Changes with any shard. Remote shards that have a shared index go by that, to spare a request for each."""
    addresses = [catalog.url(shard) for shard in range(len(catalog.rows))]
    files = {
        f"{origin.place}/{shared_index.FILE}"
        if origin.offsets == "index" and not urls.is_local(url)
        else url: None
        for url, origin in zip(addresses, map(catalog.origin, range(len(addresses))))
    }

    def stat(url: str) -> Stat | None:
        with contextlib.suppress(DataError):  # `make` reports it
            return storage.stat(url)
        return None

    stats = (
        storage.side_by_side(stat, list(files), "Looking at shards")
        if catalog.remote
        else map(stat, files)
    )
    names = [url if urls.is_local(url) else storage.identity(url) for url in addresses]
    return digest(
        names,
        catalog.rows[["count", "mark"]].tolist(),
        list(stats),
        catalog.format.name,
        catalog.key,
    )


def _encode(result: Result) -> bytes:
    """A checksum, a line of JSON, and then the array, aligned so that it can be mapped."""
    facts, array = result
    header = json.dumps({"facts": facts, "dtype": array.dtype.str, "length": len(array)}).encode()
    header += b" " * (-(_CHECKSUM_BYTES + len(header) + 1) % _ALIGNMENT) + b"\n"
    values = np.ascontiguousarray(array).data
    checksum = xxh3_128(header)
    checksum.update(values)
    return b"".join([checksum.hexdigest().encode(), header, values])


def _decode(data: bytes | mmap.mmap) -> Result | None:
    """The result in a file, or None if the file is damaged."""
    if xxh3_128(memoryview(data)[_CHECKSUM_BYTES:]).hexdigest().encode() != data[:_CHECKSUM_BYTES]:
        return None
    array_start = data.find(b"\n") + 1
    header = json.loads(data[_CHECKSUM_BYTES:array_start])
    return header["facts"], np.frombuffer(data, header["dtype"], header["length"], array_start)


def _load(path: str) -> Result | None:
    try:
        with open(path, "rb") as file:
            pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    except (OSError, ValueError):  # it is absent or empty
        return None
    return _decode(pages)
