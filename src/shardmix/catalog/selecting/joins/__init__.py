"""Finds each sample's partner in the shards of a join: the sample there that has the same key.

Where the two sides' shards correspond one to one, are large or remote, and every sample must have a partner, nothing
is prepared. The keys of a pair of shards are then matched when a reader first comes to it, unless `shardmix index` has
done that. Otherwise all keys are matched when the subset is opened.
"""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardmix.catalog.catalog import Catalog, Join
from shardmix.catalog.indexing import shared_index
from shardmix.catalog.indexing.shard_start import first_sample
from shardmix.catalog.selecting import prepared, values
from shardmix.catalog.selecting.joins import shard_pairs
from shardmix.catalog.selecting.keys import KeyTable, hashes_of
from shardmix.catalog.selecting.values import value_files
from shardmix.errors import ConfigError, DataError
from shardmix.formats.base import row_key_prefix
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Hashes, Ints, ranges, runs
from shardmix.util.text import printable
from shardmix.util.threads import in_order

T = TypeVar("T")
_PROBED = 8  # pairs of shards that are matched to see whether all correspond
_PROBED_KEYS, _MANY_REPEATS = 10_000, 0.1
_QUICK_BYTES = 2**28  # of local shards, whose keys are all matched at the start
_SET_KEYS = "Set key, on the subset and on the join, to the column that identifies a row"
_REMOTE_SHARDS = 8  # that are read at once


def resolve(catalog: Catalog, name: str, other: Catalog, missing: str, storage: Storage) -> Join:
    """The join of `catalog` with the `other`."""
    if goes_by_number(catalog, other):
        join = _join_by_number(catalog, name, other, missing)
    else:
        join = _join_by_key(catalog, name, other, missing, storage)
    if (
        missing == "keep"
        and join.partners is not None
        and join.partners.max(initial=-1) < 0 < catalog.starts[-1]
    ):
        raise ConfigError(
            f"{catalog.description}: no sample has a partner, since {_lacks(join, storage)}"
        )
    return join


def goes_by_number(catalog: Catalog, other: Catalog) -> bool:
    """Whether neither side has keys of its own. A row's partner then has its number, in the file of the same name."""
    return catalog.has_numbered_keys and other.has_numbered_keys


def _join_by_number(catalog: Catalog, name: str, other: Catalog, missing: str) -> Join:
    pairs, counts = shard_pairs.pairs_by_stem(catalog, other), catalog.rows["count"]
    for shard, pair in enumerate(pairs.tolist()):
        if pair == shard_pairs.AMBIGUOUS:
            problem = f"its name and folders do not tell which file of the join {printable(name)!r} belongs to it"
            raise ConfigError(f"{catalog.describe_shard(shard)}: {problem}. {_SET_KEYS}")
        if pair == shard_pairs.UNPAIRED or shard in catalog.damaged or pair in other.damaged:
            continue
        if counts[shard] != other.rows["count"][pair] and other.rows["count"][pair]:
            their_url = urls.redact_url(other.url(pair))
            raise ConfigError(
                f"{catalog.describe_shard(shard)}: it has {counts[shard]:,} rows, but {their_url} has "
                f"{other.rows['count'][pair]:,}, so rows of one number need not belong together. {_SET_KEYS}"
            )
    if pairs.min() >= 0 and (other.rows["count"][pairs] >= counts).all():
        return Join(name, other, missing, pairs, None)
    partners, of_shards = _no_partners(catalog, other)
    for shard in np.flatnonzero(pairs >= 0).tolist():
        of_shards[shard][:] = _same_numbers(catalog, other, pairs, shard)
    return Join(name, other, missing, None, partners)


def _same_numbers(catalog: Catalog, other: Catalog, pairs: Ints, shard: int) -> Ints:
    numbers = other.starts[pairs[shard]] + np.arange(catalog.rows["count"][shard])
    return np.where(numbers < other.starts[pairs[shard] + 1], numbers, -1)


def _no_partners(catalog: Catalog, other: Catalog) -> tuple[Ints, list[Ints]]:
    """Return -1 for each sample, and a view of each shard's part of that."""
    partners = np.full(catalog.starts[-1], -1, np.int32 if other.starts[-1] < 2**31 else np.int64)
    return partners, np.split(partners, catalog.starts[1:-1])


def _join_by_key(
    catalog: Catalog, name: str, other: Catalog, missing: str, storage: Storage
) -> Join:
    counts, pairs = catalog.rows["count"], shard_pairs.pairs_by_name(catalog, other)
    whole_pairs, probed_keys = None, list[list[Any]]()
    if pairs is not None and (filled := np.flatnonzero(counts)).size:
        probed = np.unique(filled[np.linspace(0, len(filled) - 1, _PROBED).astype(int)]).tolist()
        match = functools.partial(_match_pair, catalog, other, pairs, storage)
        matched = list(
            in_order(match, probed, _PROBED, f"Matching the keys of {other.description}")
        )
        probed_keys = [keys for keys, _ in matched]
        if goes_by_status(catalog, other):
            _check_first_key(catalog, probed[0], probed_keys[0][0], storage)
        is_whole = (
            all((found >= 0).all() for _, found in matched)
            and (other.rows["count"][pairs] >= counts).all()
        )
        if (
            is_whole and missing != "drop"
        ):  # which has to know of every sample before the plan is made
            whole_pairs = pairs
            if len(probed) == len(filled) or (
                missing == "error" and not _is_quick_to_match(catalog, other)
            ):
                return Join(name, other, missing, pairs, None)

    def match_all() -> prepared.Result:
        partners = _match_all(catalog, other, pairs, probed_keys, storage)
        if pairs is None:
            _refuse_borrowed_partners(catalog, other, partners)
        return {}, partners

    partners = prepared.once([catalog, other], storage, lambda: "join by key", match_all)[1]
    return Join(name, other, missing, whole_pairs, partners)


def _is_quick_to_match(catalog: Catalog, other: Catalog) -> bool:
    """Whether to match all keys now, so that a missing one does not end a run later."""
    return all(
        not side.remote and side.starts[-1] * side.sample_bytes <= _QUICK_BYTES
        for side in (catalog, other)
    )


def _check_first_key(catalog: Catalog, shard: int, expected: str | None, storage: Storage) -> None:
    """Refuse rows that were taken for a tar's samples in their order, if the tar begins with another key."""
    if catalog.origin(shard).offsets is not None or expected is None:
        return
    key, fields = first_sample(catalog.format, storage, catalog.url(shard)) or ("", {})
    if fields and key != expected:
        raise ConfigError(
            f"{catalog.describe_shard(shard)}, sample {printable(key)!r}: {wrong_partner(expected)}"
        )


def _refuse_borrowed_partners(catalog: Catalog, other: Catalog, partners: Ints) -> None:
    """Refuse a join that covers only some shards, where each shard seems to count its keys anew.

    The samples of a shard that has no counterpart would get the partners of another shard's samples.
    """
    pairs = shard_pairs.pairs_by_stem(catalog, other)
    if pairs.max() < 0:
        return
    of_shards, is_taken = np.split(partners, catalog.starts[1:-1]), np.zeros(other.starts[-1], bool)
    for shard in np.flatnonzero(pairs >= 0).tolist():
        found = of_shards[shard][of_shards[shard] >= 0]
        if len(np.unique(found)) < len(found) or (other.locate(found)[0] != pairs[shard]).any():
            return  # so keys refer to the whole join, as those of questions do to their pictures
        is_taken[found] = True
    for shard in np.flatnonzero(pairs == shard_pairs.UNPAIRED).tolist():
        found = of_shards[shard][of_shards[shard] >= 0]
        if len(borrowed := found[is_taken[found]]):
            their_shard = urls.redact_url(other.url(int(other.locate(borrowed[:1])[0][0])))
            raise ConfigError(
                f"{catalog.describe_shard(shard)}: the join {printable(other.join)!r} has no file of its name, and its "
                f"keys are in {their_shard}, which is named after another shard. If equal keys mean the same in all "
                "shards, rename that file. Otherwise list only the shards that the join covers"
            )


def partners_in(catalog: Catalog, join: Join, shard: int, storage: Storage) -> Ints:
    """The partner of each of a shard's samples, by its number in the join's stored order, or -1."""
    if join.partners is not None:
        return join.partners[catalog.starts[shard] : catalog.starts[shard + 1]].astype(np.int64)
    assert join.partner_shards is not None
    if goes_by_number(catalog, join.catalog):
        return _same_numbers(catalog, join.catalog, join.partner_shards, shard)
    return _partners_in_pair(catalog, join.catalog, join.partner_shards, storage, shard)


def files_for_index(
    catalog: Catalog, other: Catalog, storage: Storage
) -> Iterator[tuple[str, bytes]]:
    """The partners of each shard that has a shared index and one shard to match, where that index has others.

    They are all matched anew, since rows in another order may leave a Parquet file's mark as it was.
    """
    pairs = None if goes_by_number(catalog, other) else shard_pairs.pairs_by_name(catalog, other)

    def file_of(shard: int) -> tuple[str, bytes] | None:
        if pairs is None or not (kept := _KeptPartners.of(catalog, other, pairs, shard)):
            return None
        data = kept.encode(
            _match_pair(catalog, other, pairs, storage, shard)[1] - other.starts[pairs[shard]],
            storage,
        )
        return None if data == storage.find(kept.file) else (kept.file, data)

    return filter(None, each_shard(catalog, file_of, f"Matching the keys of {other.description}"))


class _KeptPartners(NamedTuple):
    """The file in a shared index that has the rows of one shard's partners. It holds runs of neighbouring rows."""

    file: str
    path: str
    marks: list[int]  # of both shards
    local_tables: list[
        str
    ]  # those that are local Parquet files, whose rows can be reordered without a new mark

    @classmethod
    def of(
        cls, catalog: Catalog, other: Catalog, pairs: Ints, shard: int
    ) -> "_KeptPartners | None":
        origin, row, their_mark = (
            catalog.origin(shard),
            catalog.rows[shard],
            other.rows["mark"][pairs[shard]],
        )
        if origin.offsets != "index" or not their_mark:
            return None
        pair = int(pairs[shard])
        terms = [other.join, urls.name_of(other.url(pair)), catalog.key, other.key]
        terms += [*_keys_from_folders(catalog, shard), *_keys_from_folders(other, pair)]
        path = f"__partners__={json.dumps(terms)}"
        file = shared_index.part_file(origin.place, int(row["part"]), value_files.suffix(path))
        tables = [
            side.url(number) for side, number in ((catalog, shard), (other, pair)) if side.groups
        ]
        return cls(
            file, path, [int(row["mark"]), int(their_mark)], list(filter(urls.is_local, tables))
        )

    def _stamps(self, storage: Storage) -> list[str]:
        return [storage.stat(url).stamp for url in self.local_tables]

    def encode(self, rows: Ints, storage: Storage) -> bytes:
        rows = np.maximum(rows, -1)
        first, lengths = runs(rows - np.arange(len(rows)), rows < 0)
        return value_files.encode(
            [rows[first].tolist(), lengths.tolist()], self.path, self.marks, self._stamps(storage)
        )

    def load(self, storage: Storage) -> list[list[int]] | None:
        return value_files.decode(
            storage.find(self.file), self.path, self.marks, stamps=self._stamps(storage)
        )


def _keys_from_folders(catalog: Catalog, shard: int) -> list[Any]:
    """Return what a shard's keys take from its folders, if anything. Its mark does not cover that."""
    if catalog.has_numbered_keys and (prefix := catalog.key_prefix(shard)) != row_key_prefix(
        catalog.url(shard)
    ):
        return [prefix]
    partition = catalog.partitions.of_shard(shard)
    return [partition[catalog.key]] if catalog.key in partition else []


def _partners_in_pair(
    catalog: Catalog, other: Catalog, pairs: Ints, storage: Storage, shard: int
) -> Ints:
    kept = _KeptPartners.of(catalog, other, pairs, shard)
    if not (found := kept and kept.load(storage)):
        return _match_pair(catalog, other, pairs, storage, shard)[1]
    rows = ranges(*(np.array(column, np.int64) for column in found))
    return np.where(rows < 0, -1, rows + other.starts[pairs[shard]])


def no_partner(join: Join, storage: Storage | None = None) -> str:
    """What is said of a sample that has no partner. Given a `storage`, it shows what the join's keys look like."""
    return f"{_lacks(join, storage)}. To go on without it, set missing to drop or keep"


def wrong_partner(key: str) -> str:
    """What is said of a sample whose partner, found without comparing keys, turns out to have another."""
    return f"its partner has the key {printable(key)!r}. Run `shardmix index` on both sides"


def _lacks(join: Join, storage: Storage | None) -> str:
    other, text = join.catalog, f"no such key is in the join {printable(join.name)!r}"
    if join.partners is None:
        text = f"no such key is in the file of the same name in the join {printable(join.name)!r}"
    if storage and other.starts[-1]:
        key = values.keys_of(other, other.first_shard, storage.with_options(other.storage_options))[
            0
        ]
        text += (
            f", whose first row has no {printable(other.key)!r}"
            if key is None
            else f", whose first key is {printable(key)!r}"
        )
    return (
        f"{text}. Set its key to the column that has the keys" if other.has_numbered_keys else text
    )


def each_shard(
    catalog: Catalog, work: Callable[[int], T], title: str, local_width: int = 1
) -> Iterator[T]:
    """`work` for every shard of a catalog, in order, and several at once if they are remote."""
    remote = catalog.remote or any(join.catalog.remote for join in catalog.joins)
    return in_order(
        work, range(len(catalog.rows)), max(local_width, _REMOTE_SHARDS * remote), title
    )


def _match_pair(
    catalog: Catalog, other: Catalog, pairs: Ints, storage: Storage, shard: int
) -> tuple[list[Any], Ints]:
    """A shard's keys, and their partners within the shard that corresponds to it."""
    pair, count = int(pairs[shard]), int(catalog.rows["count"][shard])
    if not count:
        return [], np.empty(0, np.int64)
    # img2dataset lists a tar's samples in their order, among those that failed. So a tar without an index stays unread.
    may_list_them = goes_by_status(catalog, other) and catalog.origin(shard).offsets is None
    measures = [values.as_they_are(path) for path in (values.KEY, "status")[: 1 + may_list_them]]
    (theirs, *status), _ = values.measured(
        other, pair, storage.with_options(other.storage_options), measures
    )
    if status and len(rows := np.flatnonzero(status[0] == "success")) == count:
        return theirs[rows].tolist(), other.starts[pair] + rows

    keys, their_keys = values.keys_of(catalog, shard, storage), theirs.tolist()
    if keys == their_keys:  # also if some repeat
        return keys, other.starts[pair] + np.arange(count)
    places = {
        key: place
        for place, key in enumerate(their_keys, int(other.starts[pair]))
        if key is not None
    }
    if len(places) < len(their_keys):
        repeated = {
            key for key, times in Counter(their_keys).items() if times > 1 and key is not None
        }
        for key in filter(repeated.__contains__, keys):
            raise _ambiguous(other, key, [pair])
    return keys, np.fromiter(map(places.get, keys, itertools.repeat(-1)), np.int64, count)


def goes_by_status(catalog: Catalog, other: Catalog) -> bool:
    """Whether partners may be found without the samples' own keys. Reading then has to compare the keys."""
    return (
        bool(catalog.unindexed_bytes and other.groups and other.key) and not catalog.format.has_rows
    )


def _match_all(
    catalog: Catalog,
    other: Catalog,
    pairs: Ints | None,
    probed_keys: list[list[Any]],
    storage: Storage,
) -> Ints:
    """Each sample's partner: in the shard that corresponds to its own, or else in any.

    `probed_keys` are those of a few of the subset's shards. Where keys repeat between shards, a key may mean something
    only within its pair, and one that is found elsewhere would be another sample's.
    """
    (partners, of_shards), title = (
        _no_partners(catalog, other),
        f"Matching the keys of {other.description}",
    )
    if pairs is not None:
        matched = each_shard(
            catalog, functools.partial(_partners_in_pair, catalog, other, pairs, storage), title
        )
        for of_shard, found in zip(of_shards, matched, strict=True):
            of_shard[:] = found
    if (partners >= 0).all():
        return partners

    their_storage = storage.with_options(other.storage_options)
    table = KeyTable(
        each_shard(other, lambda shard: _hashes(other, shard, their_storage), title), numbered=True
    )
    probed = np.arange(0, len(table), len(table) // _PROBED_KEYS + 1)
    their_repeats = float(table.is_duplicate(probed).mean()) if len(probed) else 0.0
    if pairs is not None and (
        their_repeats > _MANY_REPEATS or _count_anew(probed_keys, table, their_repeats)
    ):
        return partners

    def look_up(shard: int) -> None:
        if not (unmatched := np.flatnonzero(of_shards[shard] < 0)).size:
            return
        places = table.find(_hashes(catalog, shard, storage)[unmatched])
        found, places = unmatched[places >= 0], places[places >= 0]
        for number in np.flatnonzero(table.is_duplicate(places)).tolist():
            shards = other.locate(table.numbers[places[number] : places[number] + 2])[0].tolist()
            raise _ambiguous(
                other, values.keys_of(catalog, shard, storage)[found[number]], sorted(set(shards))
            )
        of_shards[shard][found] = table.numbers[places]

    list(each_shard(catalog, look_up, title))
    return partners


def _count_anew(keys_of_shards: list[list[Any]], table: KeyTable, their_repeats: float) -> bool:
    """Tell whether each of some shards counts its keys anew, so that they mean something only within their pair.

    Keys also repeat between shards where many samples refer to one partner. Then the join has each key once, and
    either it has them all, or they repeat within a shard too.
    """
    present = [[key for key in keys if key is not None] for keys in keys_of_shards]
    distinct = [set(keys) for keys in present]
    all_keys = set[str]().union(*distinct)
    if len(all_keys) == sum(map(len, distinct)):
        return False
    repeat_within = sum(map(len, distinct)) < sum(map(len, present))
    return bool(their_repeats) or not (
        repeat_within or (table.find(hashes_of(all_keys)) >= 0).all()
    )


def _hashes(catalog: Catalog, shard: int, storage: Storage) -> Hashes:
    lacking = (
        f"\0{catalog.description}"  # in place of None, which then matches nothing on the other side
    )

    def hashed(keys: list[Any]) -> Hashes:
        return hashes_of(lacking if key is None else key for key in keys)

    if not catalog.rows["count"][shard]:
        return hashed([])
    measure = values.Measure((values.KEY,), lambda keys: keys.mapped(hashed))
    [hashes], _ = values.measured(catalog, shard, storage, [measure])
    return hashes


def _ambiguous(other: Catalog, key: str, shards: list[int]) -> DataError:
    places = " and ".join(urls.redact_url(other.url(shard)) for shard in shards)
    cure = "Remove one of them"
    if len(shards) > 1:
        cure += ". Keys may repeat between shards only if each shard has one of the same name on the other side"
    return DataError(
        f"{other.description}: the key {printable(key)!r} stands twice, in {places}, so it is unclear which to join. "
        f"{cure}"
    )
