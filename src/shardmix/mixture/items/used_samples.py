"""Holds a subset's used samples by shard, and finds those shards again by content or by name."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.row_paths import path_of
from shardmix.errors import StateError
from shardmix.mixture.items.base import Items
from shardmix.util.arrays import Bools, Ints, IntsLike, counted_to, find_runs, starts_of
from shardmix.util.bitmap import Bitmap

_IDS_OF_A_SAMPLE = 2**20  # more than it can have entries. It is part of the file's format
START_ANEW = "To give the subset a whole new pass, rename it"


class Shard(NamedTuple):
    """What a shard is recognised by.

    Attributes:
        path: Its folders and its name, without secrets.
        samples: Its count.
        mark: Its fingerprint, or 0 if that is not known.
        size: The bytes of its file, or -1 if they are not known.
    """

    path: tuple[str, ...]
    samples: int
    mark: int
    size: int

    def may_equal(self, other: "Shard") -> bool:
        """Return whether nothing that is known of both shows that their content differs."""
        if self.samples != other.samples:
            return False
        if self.mark and other.mark:  # a copy with another compression has the same fingerprint
            return self.mark == other.mark
        return self.size == other.size or min(self.size, other.size) < 0


def shards_of(catalog: Catalog) -> list[Shard]:
    """Describe each shard of a catalog."""
    facts = catalog.rows[["count", "mark", "size"]].tolist()
    return [Shard(path_of(url), *known) for url, known in zip(catalog.addresses(), facts)]


class UsedSamples:
    """Some shards, and which of their stored samples a pass has used.

    Args:
        shards: The shards.
        expand: The subset's setting of that name.
        packed: The bytes of `bitmap`. By default nothing is used.

    Attributes:
        bitmap: The used samples, which are numbered through all shards in a row.
        entries_left: Under `expand`, the rising `entry_ids` of what used samples have yet to give.
    """

    def __init__(self, shards: Sequence[Shard], expand: str | None, packed: bytes = b"") -> None:
        self.shards = shards
        self.expand = expand
        self._starts = starts_of([shard.samples for shard in shards])
        self.bitmap = Bitmap(int(self._starts[-1]), packed)
        self.entries_left = np.empty(0, np.int64)

    def contains(self, items: Items, samples: Ints) -> Bools:
        """Tell for some samples of a subset, or under `expand` entries, whether they are used."""
        stored = items.selected.stored(samples)
        is_used = self.bitmap.contains(stored)
        if len(self.entries_left):
            ids = entry_ids(stored, items.entries_of(samples))
            is_used &= (
                self.entries_left.take(self.entries_left.searchsorted(ids), mode="clip") != ids
            )
        return is_used

    def replace(self, used_by_items: Mapping[Items, Bitmap]) -> None:
        """Set what is used of some subsets' samples, given the used ones' numbers in each subset.

        The samples that none of them has stay as they are.
        """
        replaced = Bitmap(self.bitmap.size)
        for items in used_by_items:
            for samples in counted_to(items.selected.size):
                replaced.add(items.selected.stored(samples))
        self.bitmap.remove(replaced)
        left = [self.entries_left[~replaced.contains(samples_of(self.entries_left))]]

        for items, used in used_by_items.items():
            for samples in counted_to(used.size):
                self.bitmap.add(items.selected.stored(samples[used.contains(samples)]))
            if self.expand:
                left += self._entries_left_in(items, used)
        self.entries_left = np.sort(np.concatenate(left))

    def _entries_left_in(self, items: Items, used: Bitmap) -> Iterator[Ints]:
        for samples in counted_to(used.size):
            stored = items.selected.stored(samples)
            is_left = self.bitmap.contains(stored) & ~used.contains(samples)
            yield entry_ids(stored[is_left], items.entries_of(samples[is_left]))

    def in_catalog(self, catalog: Catalog, expand: str | None) -> "UsedSamples":
        """Return the same samples under the numbers that a catalog gives them.

        The catalog's shards come first. Those that it lacks follow if any of their samples is used,
        since a later run may have them again. Another `expand` has other entries, so a sample of
        which any was used then counts as wholly used.

        Raises:
            StateError: A shard has changed, or cannot be told from another.
        """
        listed, saved_of = find_again(
            catalog, self.shards, shards_of(catalog), lambda saved: self._in_shard(saved).any()
        )
        result = UsedSamples(listed, expand)
        shifts = np.zeros(len(self.shards), np.int64)
        for shard, saved in saved_of.items():
            result.bitmap.add_flagged(int(result._starts[shard]), self._in_shard(saved))
            shifts[saved] = result._starts[shard] - self._starts[saved]
        if expand == self.expand:
            shards, _ = find_runs(self._starts, samples_of(self.entries_left))
            result.entries_left = np.sort(self.entries_left + entry_ids(shifts[shards], 0))
        return result

    def _in_shard(self, shard: int) -> Bools:
        return self.bitmap.flags(*self._starts[shard : shard + 2].tolist())


def entry_ids(stored: Ints, entries: IntsLike) -> Ints:
    """Return one number for each entry of a stored sample."""
    return stored * _IDS_OF_A_SAMPLE + entries


def samples_of(ids: Ints) -> Ints:
    """Return the stored sample of each of some `entry_ids`."""
    return ids // _IDS_OF_A_SAMPLE


def find_again(
    catalog: Catalog,
    saved: Sequence[Shard],
    present: list[Shard],
    has_used: Callable[[int], object],
) -> tuple[list[Shard], dict[int, int]]:
    """Return the shards that `UsedSamples.in_catalog` lists, and which saved shard each one is.

    Args:
        catalog: The present subset.
        saved: The earlier run's shards.
        present: The catalog's.
        has_used: Tells whether any sample of a saved shard is used.
    """
    saved_of = matches(saved, present)
    matched = set(saved_of.values())
    unmatched = (shard for shard in range(len(saved)) if shard not in matched)
    removed = list(filter(has_used, unmatched))
    _check_matches(catalog, saved, present, saved_of, removed)

    listed = [*present, *(saved[shard] for shard in removed)]
    for shard, saved_shard in saved_of.items():
        if not listed[shard].mark:
            listed[shard] = listed[shard]._replace(mark=saved[saved_shard].mark)
    return listed, saved_of | dict(enumerate(removed, len(present)))


def matches(saved: Sequence[Shard], present: Sequence[Shard]) -> dict[int, int]:
    """Return the saved shard that each present one is, where it is one.

    Content decides first, so that shards may be renamed. But different shards can have the same
    fingerprint, as tars with the same keys and sizes do, and some have none. Names decide then.
    """
    depth = max(_depth_of_names(saved), _depth_of_names(present))
    ways: list[Callable[[Sequence[Shard]], Iterable[Hashable]]] = [
        lambda shards: (shard.mark and (shard.mark, shard.samples) for shard in shards),
        lambda shards: (shard.mark and (shard.mark, shard.path[-1]) for shard in shards),
        lambda shards: _numbered(shard.path[-depth:] for shard in shards),
    ]
    saved_of: dict[int, int] = {}
    for identities in ways:
        matched = set(saved_of.values())
        candidates = _by_unique_identity(identities(saved))
        for identity, shard in _by_unique_identity(identities(present)).items():
            if identity in candidates and candidates[identity] not in matched:
                saved_of.setdefault(shard, candidates[identity])
    return saved_of


def _depth_of_names(shards: Sequence[Shard]) -> int:
    """Return how many of the last parts of their paths it takes to tell some shards apart."""
    paths = {shard.path for shard in shards}
    depth = 1
    while len({path[-depth:] for path in paths}) < len(paths):
        depth += 1
    return depth


def _numbered(names: Iterable[Hashable]) -> Iterable[Hashable]:
    """Yield each name with how often it has come so far, since a list may have a shard twice."""
    seen: Counter[Hashable] = Counter()
    for name in names:
        seen[name] += 1
        yield name, seen[name]


def _by_unique_identity(identities: Iterable[Hashable]) -> dict[Hashable, int]:
    """Return the place of each identity that is not 0 and comes only once."""
    places = defaultdict(list)
    for place, identity in enumerate(identities):
        places[identity].append(place)
    return {key: found[0] for key, found in places.items() if key and len(found) == 1}


def _check_matches(
    catalog: Catalog,
    saved: Sequence[Shard],
    present: Sequence[Shard],
    saved_of: dict[int, int],
    removed: list[int],
) -> None:
    """Refuse a shard that has changed, or that seems new and yet may hold used samples.

    Args:
        catalog: The present subset.
        saved: The earlier run's shards.
        present: The catalog's.
        saved_of: The saved shard that each present one is.
        removed: The saved shards that have used samples, and are not among the present ones.
    """

    def refuse(shard: int, problem: str) -> NoReturn:
        raise StateError(f"{catalog.describe_shard(shard)}: {problem}. {START_ANEW}")

    for shard, saved_shard in saved_of.items():
        if not present[shard].may_equal(saved[saved_shard]):
            refuse(
                shard,
                "it has changed since the used samples were saved, so they cannot be found in it. "
                "Leave it out, or rename it to have all its samples count as unused",
            )
    if removed and not saved_of:
        raise StateError(
            f"{catalog.description}: none of its shards is among those whose samples were used, by "
            f"content or by name. {START_ANEW}"
        )

    # Where either of two shards has no fingerprint, only counts and sizes can tell them apart.
    missing = {saved[saved_shard]._replace(path=()) for saved_shard in removed}
    missing_without_mark = {shard for shard in missing if not shard.mark}
    missing_marks = {shard.mark for shard in missing} - {0}
    for shard in sorted(set(range(len(present))) - saved_of.keys()):
        added = present[shard]
        look_alikes = missing_without_mark if added.mark else missing
        if added.mark in missing_marks or any(map(added.may_equal, look_alikes)):
            refuse(
                shard,
                "it may be new, or one of the earlier run's shards that are now missing. Give it "
                "the name and the folder that it had or, if it is new, list it in another subset",
            )
