"""Finds each sample's partner in the shards of a join: the sample there that has the same key.

Where the two sides' shards correspond one to one, nothing is prepared, and the keys of a pair of shards are matched
when a reader first comes to it, unless `shardmix index` has done that. Otherwise all keys are matched when the subset
is opened.
"""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardmix.catalog import prepared, shared_index, values
from shardmix.catalog.catalog import Catalog, Join
from shardmix.catalog.keys import KeyTable, hashes_of
from shardmix.errors import DataError, warn
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Hashes, Ints, ranges, runs
from shardmix.util.text import printable
from shardmix.util.threads import in_order

T = TypeVar("T")
_ENDING = re.compile(r"(\.[a-z][a-z0-9]*){1,2}$", re.IGNORECASE)
_PROBED = 8  # pairs of shards that are matched to see whether all correspond
_PROBED_KEYS, _MANY_REPEATS = 10_000, 0.1
_FOLDERS = 3  # above a shard, whose names may be needed to tell it from others
_REMOTE_SHARDS = 8  # that are read at once


def resolve(catalog: Catalog, name: str, other: Catalog, missing: str, storage: Storage) -> Join:
    """The join of `catalog` with the `other`."""
    counts, pairs = catalog.rows["count"], _pairs_by_name(catalog, other)
    keys_repeat = False  # between shards, so that a key means something only within its pair
    if pairs is not None and (filled := np.flatnonzero(counts)).size:
        probed = np.unique(filled[np.linspace(0, len(filled) - 1, _PROBED).astype(int)]).tolist()
        match = functools.partial(_match_pair, catalog, other, pairs, storage)
        keys, partners = zip(*in_order(match, probed, _PROBED, f"Matching the keys of {other.description}"))
        whole = all((own >= 0).all() for own in partners) and (other.rows["count"][pairs] >= counts).all()
        if whole and missing != "drop":  # which has to know of every sample before the plan is made
            return Join(name, other, missing, pairs, None)
        distinct = [set(own) - {None} for own in keys]
        keys_repeat = len(set().union(*distinct)) < sum(map(len, distinct))

    def match_all() -> prepared.Result:
        return {}, _match_all(catalog, other, pairs, keys_repeat, storage)

    join = Join(name, other, missing, None, prepared.once([catalog, other], storage, lambda: "join", match_all)[1])
    if missing == "keep" and join.partners is not None and join.partners.max(initial=-1) < 0 < catalog.starts[-1]:
        warn(f"{catalog.description}: no sample has a partner, since {_lacks(join, storage)}")
    return join


def partners_in(catalog: Catalog, join: Join, shard: int, storage: Storage) -> Ints:
    """The partner of each of a shard's samples, by its number in the join's stored order, or -1."""
    if join.partner_shards is None:
        assert join.partners is not None
        return join.partners[catalog.starts[shard] : catalog.starts[shard + 1]].astype(np.int64)
    return _partners_in_pair(catalog, join.catalog, join.partner_shards, storage, shard)


def files_for_index(catalog: Catalog, other: Catalog, storage: Storage) -> Iterator[tuple[str, bytes]]:
    """The partners of each shard that has a shared index and one shard to match, where that index has others.

    They are all matched anew, since rows in another order may leave a Parquet file's mark as it was.
    """
    pairs = _pairs_by_name(catalog, other)

    def file_of(shard: int) -> tuple[str, bytes] | None:
        if pairs is None or not (kept := _KeptPartners.of(catalog, other, pairs, shard)):
            return None
        data = kept.encode(_match_pair(catalog, other, pairs, storage, shard)[1] - other.starts[pairs[shard]])
        return None if data == storage.find(kept.file) else (kept.file, data)

    return filter(None, each_shard(catalog, file_of, f"Matching the keys of {other.description}"))


class _KeptPartners(NamedTuple):
    """The file in a shared index that has the rows of one shard's partners. It holds runs of neighbouring rows."""

    file: str
    path: str
    marks: list[int]  # of both shards

    @classmethod
    def of(cls, catalog: Catalog, other: Catalog, pairs: Ints, shard: int) -> "_KeptPartners | None":
        origin, row, their_mark = catalog.origin(shard), catalog.rows[shard], other.rows["mark"][pairs[shard]]
        if origin.offsets != "index" or not their_mark:
            return None
        partner = urls.name_of(other.url(int(pairs[shard])))
        path = f"__partners__={json.dumps([other.join, partner, catalog.key, other.key])}"
        file = shared_index.part_file(origin.place, int(row["part"]), values.suffix(path))
        return cls(file, path, [int(row["mark"]), int(their_mark)])

    def encode(self, rows: Ints) -> bytes:
        rows = np.maximum(rows, -1)
        first, lengths = runs(rows - np.arange(len(rows)), rows < 0)
        return values.encode([rows[first].tolist(), lengths.tolist()], self.path, self.marks)

    def load(self, storage: Storage) -> list[list[int]] | None:
        return values.decode(storage.find(self.file), self.path, self.marks)


def _partners_in_pair(catalog: Catalog, other: Catalog, pairs: Ints, storage: Storage, shard: int) -> Ints:
    kept = _KeptPartners.of(catalog, other, pairs, shard)
    if not (found := kept and kept.load(storage)):
        return _match_pair(catalog, other, pairs, storage, shard)[1]
    rows = ranges(*(np.array(own, np.int64) for own in found))
    return np.where(rows < 0, -1, rows + other.starts[pairs[shard]])


def no_partner(join: Join, storage: Storage | None = None) -> str:
    """What is said of a sample that has no partner. Given a `storage`, it shows what the join's keys look like."""
    return f"{_lacks(join, storage)}. To go on without it, set missing to drop or keep"


def _lacks(join: Join, storage: Storage | None) -> str:
    other, text = join.catalog, f"no such key is in the join {printable(join.name)!r}"
    if storage and other.starts[-1]:
        key = values.keys_of(other, other.first_shard, storage.with_options(other.storage_options))[0]
        text += (
            f", whose first row has no {printable(other.key)!r}"
            if key is None
            else f", whose first key is {printable(key)!r}"
        )
    return f"{text}. Set its key to the column that has the keys" if other.format.has_rows and not other.key else text


def each_shard(catalog: Catalog, work: Callable[[int], T], title: str, local_width: int = 1) -> Iterator[T]:
    """`work` for every shard of a catalog, in order, and several at once if they are remote."""
    remote = catalog.remote or any(join.catalog.remote for join in catalog.joins)
    return in_order(work, range(len(catalog.rows)), max(local_width, _REMOTE_SHARDS * remote), title)


def _pairs_by_name(catalog: Catalog, other: Catalog) -> Ints | None:
    """For each shard, the other side's of the same name without its ending, or else with the same numbers in it."""
    if catalog.piped or other.piped:
        return None
    paths = [[urls.unsigned(own.url(shard)).split("/") for shard in range(len(own.rows))] for own in (catalog, other)]

    def stem(path: list[str], folders: int) -> tuple[str, ...]:
        return *path[-1 - folders : -1], _ENDING.sub("", path[-1])

    def numbers(path: list[str]) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d{1,20}", stem(path, 0)[0])))

    namings: list[Callable[[list[str]], Any]] = [functools.partial(stem, folders=n) for n in range(_FOLDERS + 1)]
    for name_of in [*namings, numbers]:
        ours, theirs = list(map(name_of, paths[0])), {name_of(path): shard for shard, path in enumerate(paths[1])}
        if len(theirs) == len(paths[1]) and len(set(ours)) == len(ours) and theirs.keys() >= set(ours):
            return np.array([theirs[name] for name in ours])
    return None


def _match_pair(catalog: Catalog, other: Catalog, pairs: Ints, storage: Storage, shard: int) -> tuple[list[Any], Ints]:
    """A shard's keys, and their partners within the shard that corresponds to it."""
    pair, count = int(pairs[shard]), int(catalog.rows["count"][shard])
    if not count:
        return [], np.empty(0, np.int64)
    # img2dataset lists a tar's samples in their order, among those that failed. So a tar without an index stays unread.
    may_list_them = goes_by_status(catalog, other) and catalog.origin(shard).offsets is None
    measures = [values.as_they_are(path) for path in (values.KEY, "status")[: 1 + may_list_them]]
    (theirs, *status), _ = values.measured(other, pair, storage.with_options(other.storage_options), measures)
    if status and len(rows := np.flatnonzero(status[0] == "success")) == count:
        return theirs[rows].tolist(), other.starts[pair] + rows

    keys, their_keys = values.keys_of(catalog, shard, storage), theirs.tolist()
    if keys == their_keys:  # also if some repeat
        return keys, other.starts[pair] + np.arange(count)
    places = {key: place for place, key in enumerate(their_keys, int(other.starts[pair])) if key is not None}
    if len(places) < len(their_keys):
        repeated = {key for key, times in Counter(their_keys).items() if times > 1 and key is not None}
        for key in filter(repeated.__contains__, keys):
            raise _ambiguous(other, key, [pair])
    return keys, np.fromiter(map(places.get, keys, itertools.repeat(-1)), np.int64, count)


def goes_by_status(catalog: Catalog, other: Catalog) -> bool:
    """Whether partners may be found without the samples' own keys. Reading then has to compare the keys."""
    return bool(catalog.unindexed_bytes and other.groups and other.key) and not catalog.format.has_rows


def _match_all(catalog: Catalog, other: Catalog, pairs: Ints | None, keys_repeat: bool, storage: Storage) -> Ints:
    """Each sample's partner: in the shard that corresponds to its own, or else in any."""
    partners = np.full(catalog.starts[-1], -1, np.int32 if other.starts[-1] < 2**31 else np.int64)
    of_shards, title = np.split(partners, catalog.starts[1:-1]), f"Matching the keys of {other.description}"
    if pairs is not None:
        matched = each_shard(catalog, functools.partial(_partners_in_pair, catalog, other, pairs, storage), title)
        for own, found in zip(of_shards, matched, strict=True):
            own[:] = found
    if keys_repeat or (partners >= 0).all():
        return partners

    their_storage = storage.with_options(other.storage_options)
    table = KeyTable(each_shard(other, lambda shard: _hashes(other, shard, their_storage), title), numbered=True)
    probed = np.arange(0, len(table), len(table) // _PROBED_KEYS + 1)
    if pairs is not None and len(probed) and table.repeats(probed).mean() > _MANY_REPEATS:
        return partners  # the same goes for the other side, so a key that is found elsewhere is another sample's

    def look_up(shard: int) -> None:
        own = of_shards[shard]
        if not (unmatched := np.flatnonzero(own < 0)).size:
            return
        places = table.find(_hashes(catalog, shard, storage)[unmatched])
        found, places = unmatched[places >= 0], places[places >= 0]
        for number in np.flatnonzero(table.repeats(places)).tolist():
            shards = other.locate(table.numbers[places[number] : places[number] + 2])[0].tolist()
            raise _ambiguous(other, values.keys_of(catalog, shard, storage)[found[number]], sorted(set(shards)))
        own[found] = table.numbers[places]

    list(each_shard(catalog, look_up, title))
    return partners


def _hashes(catalog: Catalog, shard: int, storage: Storage) -> Hashes:
    lacking = f"\0{catalog.description}"  # in place of None, which then matches nothing on the other side

    def hashed(keys: list[Any]) -> Hashes:
        return hashes_of(lacking if key is None else key for key in keys)

    if not catalog.rows["count"][shard]:
        return hashed([])
    return values.measured(catalog, shard, storage, [values.Measure((values.KEY,), lambda own: own.mapped(hashed))])[0][
        0
    ]


def _ambiguous(other: Catalog, key: str, shards: list[int]) -> DataError:
    places = " and ".join(urls.redact_url(other.url(shard)) for shard in shards)
    cure = "Remove one of them"
    if len(shards) > 1:
        cure += ". Keys may repeat between shards only if each shard has one of the same name on the other side"
    return DataError(
        f"{other.description}: the key {printable(key)!r} stands twice, in {places}, so it is unclear which to join. "
        f"{cure}"
    )
