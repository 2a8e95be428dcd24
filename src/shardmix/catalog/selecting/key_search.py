"""Finds the stored samples that have a key, whether or not they are selected.

The key's form is used where it tells the place. Otherwise all keys are gathered once, from the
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
from shardmix.catalog.row_paths import path_of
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
    found = _by_shard_name(catalog, key, storage)
    return found if len(found) else _by_hash(catalog, key, storage)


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


def _by_shard_name(catalog: Catalog, key: str, storage: Storage) -> Ints:
    """Search only the shards whose name the key begins with, if that is how all keys are made.

    img2dataset makes them so: 00012.tar has the keys from 000120000 on. The rule is trusted if the
    shards' names differ only in their digits, and all keys of two shards follow it. It is not tried
    where all keys are quick to gather.
    """
    nothing = np.empty(0, np.int64)
    if catalog.starts[-1] < prepared.LARGE and not catalog.unindexed_bytes:
        return nothing
    filled = np.flatnonzero(catalog.rows["count"]).tolist()
    stems = {shard: path_of(catalog.url(shard))[-1].partition(".")[0] for shard in filled}
    named = [shard for shard in filled if key.startswith(stems[shard])]
    other = next((shard for shard in filled if not key.startswith(stems[shard])), None)
    patterns = {re.sub("[0-9]", "0", stem) for stem in stems.values()}
    if not named or other is None or len(patterns) > 1:
        return nothing
    for shard in (named[0], other):
        keys = filter(None, keys_of(catalog, shard, storage))
        if not all(stored_key.startswith(stems[shard]) for stored_key in keys):
            return nothing
    return _by_keys_of_shards(catalog, key, storage, named)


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
    encoded = [(key or "").encode("utf-8", "surrogatepass") for key in keys]
    return np.fromiter(map(xxh32_intdigest, encoded), np.uint32, len(encoded))
