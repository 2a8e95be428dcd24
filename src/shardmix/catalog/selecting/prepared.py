"""Caches the result of a large selection, join or packing in the user's cache folder.

The first process on a machine computes it while the others wait. Then all memory-map the same file.
"""

import contextlib
import glob
import json
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from shardmix.catalog import shared_index
from shardmix.catalog.catalog import Catalog
from shardmix.catalog.indexing import index_cache
from shardmix.errors import DataError
from shardmix.storage import local
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls
from shardmix.util.arrays import ceil_div

Result: TypeAlias = tuple[dict[str, Any], NDArray[Any]]  # facts that fit in JSON, and an array

LARGE = 2**20  # samples. A result for fewer is quick to compute again
_FOLDER = "prepared-v2"
_FILES = "loose files"  # a fact that only this module sees
_KEPT_BYTES = 2**32  # of the results that this process has not used
_ALIGNMENT = 64
_HELD_BYTES = 2**24  # a larger array of a result is made in a file
_CHECKSUM_BYTES = 32  # a file starts with the hash of all its other bytes, in hexadecimal digits
_STARTED = time.time()


def once(
    catalogs: Sequence[Catalog],
    storage: Storage,
    purpose: Callable[[], object],
    make: Callable[[], Result],
) -> Result:
    """Return the result of `make`, from the cache if the catalogs are large and unchanged.

    Args:
        catalogs: The shards that the result is computed from.
        storage: Is asked for the shards' versions.
        purpose: Returns all else that the result depends on, as part of the cache key.
        make: Computes the result.
    """
    is_large = max(catalog.starts[-1] for catalog in catalogs) >= LARGE
    if not is_large or any(catalog.piped for catalog in catalogs):
        return make()
    versions = [_version(catalog, storage) for catalog in catalogs]
    name = digest(purpose(), versions, storage.limits, storage.config.tolerant)
    path = local.cache_folder(_FOLDER, name[:2], f"{name}.array")

    def make_file() -> list[Any]:
        _evict_old_results()
        facts, array = make()
        if any(catalog.file_folders for catalog in catalogs):
            facts = facts | {_FILES: [catalog.file_sizes.entries() for catalog in catalogs]}
        return _encode((facts, array))

    def load() -> Result | None:
        found = _load(path)
        return found if found and _has_same_files(found, catalogs, storage) else None

    def unpack(parts: list[Any]) -> Result | None:
        return _decode(b"".join(parts))

    result = index_cache.load_or_make(path, load, make_file, unpack)
    assert result is not None
    with contextlib.suppress(OSError):
        os.utime(path)
    result[0].pop(_FILES, None)
    return result


def _has_same_files(result: Result, catalogs: Sequence[Catalog], storage: Storage) -> bool:
    """Tell whether the loose files are unchanged whose values a result may go by."""
    facts, _ = result
    return all(
        catalog.file_sizes.confirm(
            entries, catalog.file_folders, storage.with_options(catalog.storage_options)
        )
        for catalog, entries in zip(catalogs, facts.get(_FILES, ()))
    )


def empty_array(length: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an array for a result. A large one maps a temporary file, if the cache has room."""
    nbytes = length * dtype.itemsize
    if nbytes > _HELD_BYTES:
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=local.cache_folder()) as file:
            # A full disk raises an error here. In a sparse file it would end the process later.
            file.writelines([bytes(_HELD_BYTES)] * ceil_div(nbytes, _HELD_BYTES))
            file.flush()
            return np.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype)
    return np.empty(length, dtype)


def _evict_old_results() -> None:
    """Remove the least recently used results beyond `_KEPT_BYTES`.

    Those used since this process started stay, so that a mix never evicts its own results.
    """
    old = []
    for path in glob.glob(f"{glob.escape(local.cache_folder())}/prepared-v*/*/*.array"):
        with contextlib.suppress(OSError):  # another process may be removing it too
            stat = os.stat(path)
            if stat.st_mtime < _STARTED:
                old.append((stat.st_mtime, stat.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(old, reverse=True):
        total_bytes += size
        if total_bytes > _KEPT_BYTES:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _version(catalog: Catalog, storage: Storage) -> str:
    """Return a digest that changes when any of a catalog's shards or functions does."""
    storage = storage.with_options(catalog.storage_options)
    shards = range(len(catalog.rows))
    files = list(dict.fromkeys(_file_that_dates(catalog, shard) for shard in shards))

    def stat(url: str) -> Stat | None:
        with contextlib.suppress(DataError):  # computing the result reports it
            is_index = url.endswith(f"/{shared_index.FILE}")
            return storage.stat(url) if is_index else catalog.format.stat(storage, url)
        return None

    title = "Looking at shards"
    stats = list(storage.side_by_side(stat, files, title) if catalog.remote else map(stat, files))
    names = [url if urls.is_local(url) else storage.identity(url) for url in catalog.addresses()]
    contents = catalog.rows[["count", "mark"]].tolist()
    functions = [(name, function.fingerprint) for name, function in catalog.functions.items()]
    folders = [f"{column}={storage.identity(url)}" for column, url in catalog.file_folders.items()]
    return digest(names, contents, stats, catalog.format.name, catalog.key, *functions, *folders)


def _file_that_dates(catalog: Catalog, shard: int) -> str:
    """Return the shard's URL or, to spare a request for each remote shard, its shared index's."""
    url = catalog.url(shard)
    origin = catalog.origin(shard)
    if origin.offsets == "index" and not urls.is_local(url):
        return f"{origin.place}/{shared_index.FILE}"
    return url


def _encode(result: Result) -> list[Any]:
    """Return a file's parts: a checksum, a line of JSON, and the array, aligned for mapping."""
    facts, array = result
    header = json.dumps({"facts": facts, "dtype": array.dtype.str, "length": len(array)}).encode()
    padding = -(_CHECKSUM_BYTES + len(header) + 1) % _ALIGNMENT
    header += b" " * padding + b"\n"
    values = np.ascontiguousarray(array).data
    checksum = xxh3_128(header)
    checksum.update(values)
    return [checksum.hexdigest().encode(), header, values]


def _decode(data: bytes | mmap.mmap) -> Result | None:
    """Return the result in a file, or None if the file is corrupt."""
    checksum = xxh3_128(memoryview(data)[_CHECKSUM_BYTES:]).hexdigest().encode()
    if checksum != data[:_CHECKSUM_BYTES]:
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
