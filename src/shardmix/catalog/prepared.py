"""Keeps the result of a large selection or join in the user's cache.

The first of a machine's processes works it out while the others wait, and then all map the same pages.
"""

import contextlib
import glob
import json
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog import index_cache, shared_index
from shardmix.catalog.catalog import Catalog
from shardmix.errors import DataError
from shardmix.storage import local
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls

Result: TypeAlias = tuple[dict[str, Any], NDArray[Any]]  # facts that JSON holds, and an array

LARGE = 2**20  # samples. Fewer are quick to go through again
_FOLDER = "prepared-v1"
_KEPT = 32  # results. Those that were used longest ago go first
_ALIGNMENT = 64


def once(
    catalogs: Sequence[Catalog], storage: Storage, purpose: Callable[[], object], make: Callable[[], Result]
) -> Result:
    """What `make` gives for these catalogs as their shards are now. `purpose` gives all else that it depends on."""
    large = max(catalog.starts[-1] for catalog in catalogs) >= LARGE
    if not large or any(catalog.piped for catalog in catalogs) or not _is_writable():
        return make()
    versions = [_version(catalog, storage.with_options(catalog.storage_options)) for catalog in catalogs]
    name = digest(purpose(), versions, storage.limits, storage.config.tolerant)
    path = local.cache_folder(_FOLDER, name[:2], f"{name}.array")
    found = index_cache.load_or_make(path, lambda: _load(path), lambda: _encode(make()))
    assert found is not None
    with contextlib.suppress(OSError):  # another process may be doing the same
        os.utime(path)
        for old in sorted(glob.glob(f"{glob.escape(local.cache_folder(_FOLDER))}/*/*.array"), key=os.path.getmtime)[
            :-_KEPT
        ]:
            os.unlink(old)
    return found


def _is_writable() -> bool:
    """Indexed data needs no cache, and can be read without one."""
    with contextlib.suppress(OSError):
        os.makedirs(local.cache_folder(_FOLDER), exist_ok=True)
    return os.access(local.cache_folder(_FOLDER), os.W_OK)


def _version(catalog: Catalog, storage: Storage) -> str:
    """Changes with any shard. Remote shards that have a shared index go by that, to spare a request for each."""
    addresses = [catalog.url(shard) for shard in range(len(catalog.rows))]
    files = {
        f"{origin.place}/{shared_index.FILE}" if origin.offsets == "index" and not urls.is_local(url) else url: None
        for url, origin in zip(addresses, map(catalog.origin, range(len(addresses))))
    }

    def stat(url: str) -> Stat | None:
        with contextlib.suppress(DataError):  # `make` reports it
            return storage.stat(url)
        return None

    stats = storage.side_by_side(stat, list(files), "Looking at shards") if catalog.remote else map(stat, files)
    names = [url if urls.is_local(url) else storage.identity(url) for url in addresses]
    return digest(names, catalog.rows[["count", "mark"]].tolist(), list(stats), catalog.format.name, catalog.key)


def _encode(result: Result) -> bytes:
    facts, array = result
    header = json.dumps({"facts": facts, "dtype": array.dtype.str, "length": len(array)}).encode()
    return b"".join([header, b" " * (-(len(header) + 1) % _ALIGNMENT), b"\n", np.ascontiguousarray(array).data])


def _load(path: str) -> Result | None:
    try:
        with open(path, "rb") as file:
            line, pages = file.readline(), mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        header = json.loads(line)
        return header["facts"], np.frombuffer(pages, header["dtype"], header["length"], len(line))
    except (OSError, ValueError, KeyError, TypeError):
        return None
