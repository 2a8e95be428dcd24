"""Matches a subset's keys with a join's: within a pair of shards, or by a table of all hashes.

A partner is given by its number in the join's stored order, and -1 stands for none. `pairs` has for
each shard of the subset the join's shard that corresponds to it.
"""

import functools
import itertools
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.joins.partner_files import PartnerFile
from shardmix.catalog.selecting.keys import KeyTable, hashes_of
from shardmix.catalog.selecting.shard_loop import each_shard
from shardmix.catalog.selecting.values import SAMPLE_KEY, Measure, keys_of, measure_shard, value_at
from shardmix.errors import DataError
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Hashes, Ints
from shardmix.util.text import printable

_SAMPLED_KEYS = 10_000  # of a join, to estimate the share of its keys that are duplicates
_MANY_DUPLICATES = 0.1


class PairMatch(NamedTuple):
    """The keys of one shard's samples, and their partners in the corresponding shard."""

    keys: list[Any]
    partners: Ints


def progress_title(other: Catalog) -> str:
    return f"Matching the keys of {other.description}"


def no_partners(catalog: Catalog, other: Catalog) -> tuple[Ints, list[Ints]]:
    """Return an array with -1 for each sample, and a view of each shard's part of it."""
    dtype = np.int32 if other.starts[-1] < 2**31 else np.int64
    partners = np.full(catalog.starts[-1], -1, dtype)
    return partners, np.split(partners, catalog.starts[1:-1])


def goes_by_status(catalog: Catalog, other: Catalog) -> bool:
    """Tell whether partners may be found without the subset's keys, which reading then compares.

    img2dataset writes a table beside each tar. Its rows with the status "success" are the tar's
    samples in their order, so a tar that has no index can stay unread.
    """
    keys_are_costly = catalog.format.stores_keys and not catalog.key and catalog.unindexed_bytes
    return bool(keys_are_costly and other.format.reads_fields_separately and other.key)


def match_pair(
    catalog: Catalog, other: Catalog, pairs: Ints, storage: Storage, shard: int
) -> PairMatch:
    """Match a shard's keys with those of the shard that corresponds to it."""
    count = int(catalog.rows["count"][shard])
    if not count:
        return PairMatch([], np.empty(0, np.int64))
    their_shard = int(pairs[shard])
    their_start = int(other.starts[their_shard])
    their_storage = storage.with_options(other.storage_options)

    if goes_by_status(catalog, other) and catalog.origin(shard).offsets is None:
        measures = [Measure.unchanged(SAMPLE_KEY), Measure.unchanged(value_at("status"))]
        listed_keys, status = measure_shard(other, their_shard, their_storage, measures).results
        successes = np.flatnonzero(status == "success")
        if len(successes) == count:
            return PairMatch(listed_keys[successes].tolist(), their_start + successes)
        their_keys = listed_keys.tolist()
    else:
        their_keys = keys_of(other, their_shard, their_storage)

    keys = keys_of(catalog, shard, storage)
    if keys == their_keys:  # then duplicates do no harm
        return PairMatch(keys, their_start + np.arange(count))
    by_key = {key: number for number, key in enumerate(their_keys, their_start) if key is not None}
    if len(by_key) < len(their_keys):
        times = Counter(their_keys)
        for key in keys:
            if key is not None and times[key] > 1:
                raise _duplicate_key_error(other, key, [their_shard])
    partners = np.fromiter(map(by_key.get, keys, itertools.repeat(-1)), np.int64, count)
    return PairMatch(keys, partners)


def partners_in_pair(
    catalog: Catalog, other: Catalog, pairs: Ints, storage: Storage, shard: int
) -> Ints:
    """Return the partners that `match_pair` finds, from the shared index if that has them."""
    their_shard = int(pairs[shard])
    file = PartnerFile.of(catalog, shard, other, their_shard)
    indexes = file.load(storage) if file else None
    if indexes is None:
        return match_pair(catalog, other, pairs, storage, shard).partners
    return np.where(indexes < 0, -1, indexes + other.starts[their_shard])


def match_all(
    catalog: Catalog,
    other: Catalog,
    pairs: Ints | None,
    probed_keys: list[list[Any]],
    storage: Storage,
) -> Ints:
    """Return each sample's partner: in the shard that corresponds to its own, or else in any.

    Where keys repeat between shards, a key may mean something only within its pair. A partner found
    elsewhere would then be another sample's, so none is looked for. `probed_keys` has the keys of a
    few of the subset's shards, which show whether that is so.
    """
    title = progress_title(other)
    partners, by_shard = no_partners(catalog, other)
    if pairs is not None:
        match = functools.partial(partners_in_pair, catalog, other, pairs, storage)
        for part, matched in zip(by_shard, each_shard(catalog, match, title), strict=True):
            part[:] = matched
    if (partners >= 0).all():
        return partners

    their_hashes = functools.partial(_hashes, other, storage.with_options(other.storage_options))
    table = KeyTable(each_shard(other, their_hashes, title), numbered=True)
    if pairs is not None and _keys_restart_in_each_shard(probed_keys, table):
        return partners

    def look_up_unmatched(shard: int) -> None:
        unmatched = np.flatnonzero(by_shard[shard] < 0)
        if not len(unmatched):
            return
        entries = table.find(_hashes(catalog, storage, shard)[unmatched])
        indexes = unmatched[entries >= 0]
        entries = entries[entries >= 0]
        is_duplicate = table.is_duplicate(entries)
        if is_duplicate.any():
            key = keys_of(catalog, shard, storage)[indexes[is_duplicate][0]]
            entry = entries[is_duplicate][0]
            their_shards, _ = other.locate(table.numbers[entry : entry + 2])
            raise _duplicate_key_error(other, key, np.unique(their_shards).tolist())
        by_shard[shard][indexes] = table.numbers[entries]

    list(each_shard(catalog, look_up_unmatched, title))
    return partners


def _keys_restart_in_each_shard(probed_keys: list[list[Any]], table: KeyTable) -> bool:
    """Tell whether each shard numbers its keys anew, so that they hold only within their pair.

    Keys also repeat between shards where many samples refer to one partner. Then the join has each
    key once, and either it has them all, or they repeat within a shard too.
    """
    sampled = np.arange(0, len(table), len(table) // _SAMPLED_KEYS + 1)
    their_duplicates = float(table.is_duplicate(sampled).mean()) if len(sampled) else 0.0
    if their_duplicates > _MANY_DUPLICATES:
        return True
    present = [[key for key in keys if key is not None] for keys in probed_keys]
    distinct_within_shards = sum(len(set(keys)) for keys in present)
    distinct = set(itertools.chain.from_iterable(present))
    if len(distinct) == distinct_within_shards:  # no key is in two shards
        return False
    if their_duplicates:
        return True
    repeat_within_a_shard = distinct_within_shards < sum(map(len, present))
    return not (repeat_within_a_shard or (table.find(hashes_of(distinct)) >= 0).all())


def _hashes(catalog: Catalog, storage: Storage, shard: int) -> Hashes:
    """Return the hashes of a shard's keys."""
    no_key = f"\0{catalog.description}"  # it differs between the sides, and so matches nothing

    def hash_keys(keys: list[Any]) -> Hashes:
        return hashes_of(no_key if key is None else key for key in keys)

    if not catalog.rows["count"][shard]:
        return hash_keys([])
    measure = Measure((SAMPLE_KEY,), lambda keys: keys.map_distinct(hash_keys))
    return measure_shard(catalog, shard, storage, [measure]).results[0]


def _duplicate_key_error(other: Catalog, key: str, shards: list[int]) -> DataError:
    files = " and ".join(urls.redact_url(other.url(shard)) for shard in shards)
    message = (
        f"{other.description}: duplicate key {printable(key)!r} in {files}, so it is unclear which "
        "sample to join. Remove one of them"
    )
    if len(shards) > 1:
        message += (
            ". Keys may repeat between shards only if each shard has one of the same name on the "
            "other side"
        )
    return DataError(message)
