"""Finds which shard of a join belongs to which shard of its subset, by their addresses alone."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.row_paths import Path, path_of, root_depth
from shardmix.formats import suffixes
from shardmix.util.arrays import Ints

UNPAIRED, AMBIGUOUS = -1, -2

_Names: TypeAlias = Sequence[Hashable]  # what each shard of one side goes by
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]*$", re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,20}")
_SUFFIXES = sorted(suffixes.ALL, key=len, reverse=True)


def pairs_by_stem(catalog: Catalog, other: Catalog) -> Ints:
    """Return for each shard the other side's that has its name but for the ending, or `UNPAIRED` or `AMBIGUOUS`."""
    return _Sides(catalog, other).pairs(_whole)


def pairs_by_name(catalog: Catalog, other: Catalog) -> Ints | None:
    """Return each shard's counterpart on the other side, or None unless every shard has exactly one.

    Names may also differ by a part that all shards of a side share: ``000.tar`` goes with ``000.meta.parquet``, and
    ``img-1.tar`` with ``meta-001.parquet``. But ``train-1.tar`` does not go with ``val-1.parquet`` if there is also a
    ``train-0.parquet``.
    """
    if catalog.piped or other.piped:
        return None
    sides = _Sides(catalog, other)
    for split in (_whole, _without_tag, _numbers):
        if (pairs := sides.pairs(split)).min() >= 0:
            return pairs
    return None


class _Sides:
    """The addresses of a subset's shards and of its join's."""

    def __init__(self, catalog: Catalog, other: Catalog) -> None:
        paths = [[path_of(url) for url in side.addresses()] for side in (catalog, other)]
        self._stems = [[_stem(path[-1]) for path in side] for side in paths]
        self._folders = _telling_folders(*paths)

    def pairs(self, split: Callable[[str], tuple[Hashable, str]]) -> Ints:
        """Pair the shards. `split` cuts a stem into what must agree, and a rest that all of one side must share."""
        names: list[_Names] = []
        for stems, folders in zip(self._stems, self._folders):
            agreeing, rests = zip(*map(split, stems))
            if len(set(rests)) > 1:
                return np.full(len(self._stems[0]), UNPAIRED)
            names.append(list(zip(agreeing, folders)))
        ours, theirs = names
        shards = {name: shard for shard, name in enumerate(theirs)}
        for side in names:
            shards |= {
                name: AMBIGUOUS
                for name, times in Counter(side).items()
                if times > 1 and name in shards
            }
        return np.array([shards.get(name, UNPAIRED) for name in ours])


def _stem(name: str) -> str:
    suffix = next(filter(name.lower().endswith, _SUFFIXES), None)
    return name[: -len(suffix)] if suffix else _EXTENSION.sub("", name)


def _whole(stem: str) -> tuple[str, str]:
    return stem, ""


def _without_tag(stem: str) -> tuple[str, str]:
    untagged = _EXTENSION.sub("", stem)
    return untagged, stem[len(untagged) :]


def _numbers(stem: str) -> tuple[tuple[int, ...], str]:
    return tuple(map(int, _NUMBER.findall(stem))), _NUMBER.sub("0", stem)


def _telling_folders(ours: list[Path], theirs: list[Path]) -> list[_Names]:
    """Return for each shard of each side the folders in which it must agree with its counterpart.

    Levels are counted upwards from the files. A level tells if a folder that sets some shards of one side apart is
    there on the other side too. So in ``docs/2023/`` and ``docs/2024/`` against ``scores/2024/``, the years tell.
    """
    sides = [{path[:-1] for path in side} for side in (ours, theirs)]
    below_root = [
        {folders[depth:] for folders in side}
        for side, depth in zip(sides, map(root_depth, (ours, theirs)))
    ]
    telling: dict[int, set[str]] = {}  # the folders' names, by level
    for level in range(1, 1 + max(len(folders) for side in below_root for folders in side)):
        our_names, their_names = (_names_at(level, side) for side in below_root)
        if our_names & _names_at(level, sides[1]) or their_names & _names_at(level, sides[0]):
            telling[level] = our_names | their_names

    def folders_of(path: Path) -> Hashable:
        found = [
            (path[-1 - level] if level < len(path) else None, names)
            for level, names in telling.items()
        ]
        return tuple(folder if folder in names else None for folder, names in found)

    return [list(map(folders_of, side)) for side in (ours, theirs)]


def _names_at(level: int, paths: set[Path]) -> set[str]:
    return {folders[-level] for folders in paths if len(folders) >= level}
