"""Gets a shard's values from the cheapest source: its index, the user's cache, or the shard."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog import shared_index
from shardmix.catalog.catalog import Catalog
from shardmix.catalog.indexing.indexes import open_index
from shardmix.catalog.selecting.values import engine, value_files
from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.values.base import SampleValue
from shardmix.catalog.selecting.values.blocks import MOST_BLOCK_SAMPLES
from shardmix.catalog.selecting.values.engine import BlockValues
from shardmix.catalog.selecting.values.functions import FunctionName, FunctionValue
from shardmix.catalog.selecting.values.stored import SAMPLE_KEY, with_key_column
from shardmix.errors import DataError, errors_at
from shardmix.formats.base import ShardFormat
from shardmix.storage import cache_entries
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import objects


class Measure(NamedTuple):
    """Reduces values to an array with an entry for each sample, such as whether it is selected.

    It is applied block by block, so that a large shard's values need not all be held at once.
    """

    values: tuple[SampleValue, ...]
    reduce: Callable[..., NDArray[Any]]  # takes the `Values` of each of them

    @classmethod
    def unchanged(cls, value: SampleValue) -> "Measure":
        """Return the measure that gives a value itself, as an array of objects."""
        return cls((value,), lambda values: values.map_distinct(objects))


class Measured(NamedTuple):
    """The results of some measures for all samples that the catalog counts in a shard."""

    results: list[NDArray[Any]]
    unreadable: int  # the samples at its end that lie behind corruption, and so have no values


def keys_of(catalog: Catalog, shard: int, storage: Storage) -> list[Any]:
    """Return the keys of a shard's samples, with None for those that cannot be read."""
    return values_of(catalog, shard, storage, SAMPLE_KEY)


def key_of(catalog: Catalog, shard: int, index: int, storage: Storage) -> Any:
    """Return the key of one sample. A numbered key takes no list of the whole shard's."""
    if catalog.has_numbered_keys:
        return f"{catalog.key_prefix(shard)}{index}"
    return keys_of(catalog, shard, storage)[index]


def values_of(catalog: Catalog, shard: int, storage: Storage, value: SampleValue) -> list[Any]:
    """Return one value for each of a shard's samples, with None for those that lack it."""
    [values] = measure_shard(catalog, shard, storage, [Measure.unchanged(value)]).results
    return values.tolist()


def measure_shard(
    catalog: Catalog, shard: int, storage: Storage, measures: Sequence[Measure]
) -> Measured:
    """Apply measures to a shard, which is read at most once for all of their values."""
    count = int(catalog.rows["count"][shard])
    wanted = dict.fromkeys(value for measure in measures for value in measure.values)
    has_numbered_keys = SAMPLE_KEY in wanted and catalog.has_numbered_keys
    if has_numbered_keys:
        del wanted[SAMPLE_KEY]  # such keys are stored nowhere
    stored_as = {value: _stored_as(catalog, shard, value) for value in wanted}
    stored = list(stored_as.values())
    defaults = _from_folders(catalog, shard, storage, stored)
    parts: list[list[NDArray[Any]]] = [[] for _ in measures]

    def measure_block(block: BlockValues, indexes: range) -> None:
        inputs = {
            value: block[source].with_default(defaults.get(source))
            for value, source in stored_as.items()
        }
        if has_numbered_keys:
            prefix = catalog.key_prefix(shard)
            inputs[SAMPLE_KEY] = Values([f"{prefix}{index}" for index in indexes])
        for measure, results in zip(measures, parts):
            results.append(measure.reduce(*(inputs[value] for value in measure.values)))

    position = 0
    with (
        errors_at(catalog.describe_shard(shard)),
        contextlib.closing(_blocks(catalog, shard, storage, stored)) as blocks,
    ):
        for size, block in blocks:
            measure_block(block, range(position, position + size))
            position += size
        if position != count:
            storage.config.tolerate(catalog.wrong_count(shard, position))
    for value in stored:
        if value.file_sizes:
            catalog.file_sizes.add(value.file_sizes.entries())
    unreadable = max(0, count - position)
    if unreadable or not position:  # an empty shard needs one part too, for the results' types
        missing = dict.fromkeys(stored, Values([None] * unreadable))
        measure_block(missing, range(position, position + unreadable))
    return Measured([np.concatenate(results)[:count] for results in parts], unreadable)


def function_in(catalog: Catalog, shard: int, name: str) -> FunctionValue:
    """Return the value that a function of a catalog's `values` gives in one shard."""
    key_prefix = catalog.key_prefix(shard) if catalog.has_numbered_keys else None
    partition = catalog.partitions.of_shard(shard)
    function = FunctionValue(catalog.functions[name], catalog.key, key_prefix, partition)
    return function.with_folders(catalog.file_folders, catalog.format, catalog.url(shard))


def _stored_as(catalog: Catalog, shard: int, value: SampleValue) -> SampleValue:
    """Return the value that is gathered and cached for one that a setting names."""
    if isinstance(value, FunctionName):
        return function_in(catalog, shard, value.name)
    value = with_key_column(value, catalog.key)
    return value.with_folders(catalog.file_folders, catalog.format, catalog.url(shard))


def not_gathered(
    catalog: Catalog, shard: int, storage: Storage, values: Sequence[SampleValue]
) -> list[SampleValue]:
    """Return those of a shard's values that are neither in its index nor in the user's cache."""
    missing = [value for value in values if in_shared_index(catalog, shard, storage, value) is None]
    if not missing:
        return []
    cached = _CachedValues(storage, catalog.format, catalog.url(shard)).load(missing)
    return [value for value in missing if value not in cached]


def in_shared_index(
    catalog: Catalog, shard: int, storage: Storage, value: SampleValue
) -> list[Any] | None:
    """Return a shard's values as `shardmix index` has stored them, or None if it has not."""
    origin = catalog.origin(shard)
    if origin.offsets != "index":
        return None
    row = catalog.rows[shard]
    mark = int(row["mark"])
    check = value_files.file_check(value, storage)
    for cache_key in filter(None, [value.cache_key, value.other_cache_key]):
        suffix = value_files.suffix(cache_key)
        data = storage.find(shared_index.part_file(origin.place, int(row["part"]), suffix))
        results = value_files.decode(data, cache_key, mark, catalog.format, check_files=check)
        if results is not None:
            return results
    return None


def _from_folders(
    catalog: Catalog, shard: int, storage: Storage, values: Iterable[SampleValue]
) -> dict[SampleValue, Any]:
    """Return the values that partition folders give. They are never cached, as files may move."""
    partition = catalog.partitions.of_shard(shard)
    if not partition:
        return {}
    results = {
        value: value.of_sample(partition, catalog.format, storage.limits)
        for value in values
        if not isinstance(value, FunctionValue)  # it has had them with each sample
    }
    return {value: result for value, result in results.items() if not isinstance(result, DataError)}


def _blocks(
    catalog: Catalog, shard: int, storage: Storage, values: Sequence[SampleValue]
) -> Generator[tuple[int, BlockValues], None, None]:
    """Yield the number of samples and the values of one block after the other."""
    url = catalog.url(shard)
    lists = {}
    for value in values:
        if (indexed := _from_index(catalog, shard, storage, value)) is not None:
            lists[value] = indexed
    missing = [value for value in values if value not in lists]

    if missing and all(_is_cheap(value, catalog.format) for value in values):
        scan = engine.ValueScan(storage, catalog.format, url, values)
        with contextlib.closing(scan.blocks(catalog.summary(shard))) as blocks:
            for block in blocks:
                yield len(block[values[0]]), block
        return

    if missing:
        lists |= through_cache(storage, catalog.format, url, missing)
    count = min(map(len, lists.values()), default=int(catalog.rows["count"][shard]))
    for start in range(0, count, MOST_BLOCK_SAMPLES):
        stop = min(count, start + MOST_BLOCK_SAMPLES)
        block = {}
        for value, results in lists.items():
            part = results[start:stop]
            block[value] = Values.encode(part) if value.is_worth_encoding else Values(part)
        yield stop - start, block


def _is_cheap(value: SampleValue, shard_format: ShardFormat) -> bool:
    """Tell whether computing a value again is as quick as loading it, so that it is not cached."""
    return shard_format.reads_fields_separately and not value.is_costly


def _from_index(
    catalog: Catalog, shard: int, storage: Storage, value: SampleValue
) -> list[Any] | None:
    """Return a shard's values if an index has them, and is the quickest way to them."""
    if value == SAMPLE_KEY and _index_lists_keys(catalog, shard):
        return open_index(catalog, shard, storage).offsets.keys()
    if _is_cheap(value, catalog.format) and catalog.is_local(shard):
        return None
    return in_shared_index(catalog, shard, storage, value)


def _index_lists_keys(catalog: Catalog, shard: int) -> bool:
    """Tell whether a shard's index has its keys. Sidecars and compressed shards have none."""
    is_ours = catalog.origin(shard).offsets in ("index", "cache")
    return catalog.format.stores_keys and is_ours and not catalog.rows["compressed"][shard]


def through_cache(
    storage: Storage,
    shard_format: ShardFormat,
    url: str,
    values: Sequence[SampleValue],
    wait: bool = True,
) -> dict[SampleValue, list[Any]]:
    """Load a shard's values from the user's cache, and gather those that it lacks in one pass.

    Of several processes only one gathers. If `wait` is false, the others get an empty result.
    """
    if urls.is_pipe(url):  # nothing tells whether a command's output has changed
        return engine.gather(storage, shard_format, url, values)
    cache = _CachedValues(storage, shard_format, url)
    found = cache.load(values)
    if found.keys() >= set(values):
        return found
    with cache_entries.locked(cache.lock_file(values), wait) as is_locked:
        if not is_locked:
            return {}
        found |= cache.load(value for value in values if value not in found)
        if missing := [value for value in values if value not in found]:
            for value, results in engine.gather(storage, shard_format, url, missing).items():
                found[value] = cache.store(value, results)
    return found


class _CachedValues:
    """The files in the user's cache that have the values of one shard, as it is now."""

    def __init__(self, storage: Storage, shard_format: ShardFormat, url: str) -> None:
        self._storage = storage
        self._format = shard_format
        self._url = url
        self._version = [*shard_format.stat(storage, url), storage.config.tolerant]

    def lock_file(self, values: Iterable[SampleValue]) -> str:
        """Return the lock of the shard's folder, or its own if gathering may take minutes."""
        folder = os.path.dirname(self._format.cache_path(self._storage, self._url, ""))
        is_slow = any(value.is_costly for value in values)
        return f"{folder}/lock-{self._storage.identity(self._url)}" if is_slow else f"{folder}/lock"

    def load(self, values: Iterable[SampleValue]) -> dict[SampleValue, list[Any]]:
        """Return those of some values that are there."""
        loaded = {
            value: self._decode(value, self._storage.find(self._file(value))) for value in values
        }
        return {value: results for value, results in loaded.items() if results is not None}

    def store(self, value: SampleValue, results: list[Any]) -> list[Any]:
        """Write a value's results, and return them as other processes will load them."""
        data = value_files.encode_results(value, results, self._version)
        cache_entries.write(self._file(value), data)
        stored = value_files.decode(data, value.cache_key, self._version, self._format)
        return results if stored is None else stored

    def _file(self, value: SampleValue) -> str:
        suffix = value_files.suffix(value.cache_key)
        return self._format.cache_path(self._storage, self._url, suffix)

    def _decode(self, value: SampleValue, data: bytes | None) -> list[Any] | None:
        check = value_files.file_check(value, self._storage)
        return value_files.decode(
            data, value.cache_key, self._version, self._format, check_files=check
        )
