"""Finds the stored samples that have a key, whether or not they are selected.

A key that shardmix has made of a file's name and a row's number tells its place. A stored key may
be in any shard, and in several, whatever it looks like. So those are all gathered once, from the
shards' indexes if they have any, and kept as short hashes.
"""

import functools
import re
import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh32_intdigest

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.measuring import measure_samples
from shardmix.catalog.selecting.values import SAMPLE_KEY, Measure, keys_of
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints

_ShortHashes: TypeAlias = NDArray[np.uint32]

_NUMBERED_KEY = re.compile(r"(.*:)(0|[1-9][0-9]{0,17})", re.DOTALL)
_hashes_in_use: weakref.WeakKeyDictionary[Catalog, _ShortHashes] = weakref.WeakKeyDictionary()


def find_key(catalog: Catalog, key: str, storage: Storage, shards: list[int] | None = None) -> Ints:
    """Return the rising stored numbers of all samples that have a key. There may be none.

    Args:
        catalog: The subset's shards.
        key: The key, as a batch has it in ``__key__``.
        storage: Has the subset's options.
        shards: If given, only these rising shards are searched.
    """
    if catalog.has_numbered_keys:
        return _by_number(catalog, key, range(len(catalog.rows)) if shards is None else shards)
    if shards is not None:
        return _by_keys_of_shards(catalog, key, storage, shards)
    return _by_hash(catalog, key, storage)


def _by_number(catalog: Catalog, key: str, shards: Iterable[int]) -> Ints:
    """Take apart a key that is made of a file's name and a row's number."""
    found = []
    if match := _NUMBERED_KEY.fullmatch(key):
        prefix, index = match[1], int(match[2])
        named = [shard for shard in shards if catalog.key_prefix(shard) == prefix]
        counts = catalog.rows["count"]
        found = [catalog.starts[shard] + index for shard in named if index < counts[shard]]
    return np.array(found, np.int64)


def _by_keys_of_shards(catalog: Catalog, key: str, storage: Storage, shards: list[int]) -> Ints:
    found = []
    for shard in shards:
        keys = enumerate(keys_of(catalog, shard, storage), int(catalog.starts[shard]))
        found += [number for number, stored_key in keys if stored_key == key]
    return np.array(found, np.int64)


def _by_hash(catalog: Catalog, key: str, storage: Storage) -> Ints:
    """Compare the key's hash with those of all samples, and then check the few that match."""
    if catalog not in _hashes_in_use:
        gather = functools.partial(_gather_hashes, catalog, storage)
        _, _hashes_in_use[catalog] = prepared.once([catalog], storage, lambda: "key hashes", gather)
    candidates = np.flatnonzero(_hashes_in_use[catalog] == _hashes_of([key])[0])
    shards = np.unique(catalog.locate(candidates)[0])
    return _by_keys_of_shards(catalog, key, storage, shards.tolist())


def _gather_hashes(catalog: Catalog, storage: Storage) -> prepared.Result:
    measure = Measure((SAMPLE_KEY,), lambda keys: keys.map_distinct(_hashes_of))
    title = f"Gathering the keys of {catalog.description}"
    return {}, measure_samples(catalog, None, measure, storage, title)


def _hashes_of(keys: list[Any]) -> _ShortHashes:
    """Hash some keys. One that cannot be read is None."""
    try:
        encoded = list(map(str.encode, keys))
    except (TypeError, UnicodeEncodeError):
        encoded = [(key or "").encode("utf-8", "surrogatepass") for key in keys]
    return np.fromiter(map(xxh32_intdigest, encoded), np.uint32, len(encoded))
