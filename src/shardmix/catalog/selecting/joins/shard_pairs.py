"""Finds which shard of a join belongs to which shard of its subset, by their addresses alone."""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeAlias

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.row_paths import Path, path_of, root_depth
from shardmix.util import suffixes
from shardmix.util.arrays import Ints

# In place of the number of a shard's counterpart:
UNPAIRED = -1
AMBIGUOUS = -2

# Cuts a file's stem into the part that identifies it, and a rest that all of its side must share.
_StemRule: TypeAlias = Callable[[str], tuple[Hashable, str]]

_EXTENSION = re.compile(r"\.[a-z][a-z0-9]*$", re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,20}")
_SUFFIXES = sorted(suffixes.ALL, key=len, reverse=True)


def pairs_by_stem(catalog: Catalog, other: Catalog) -> Ints:
    """Return for each shard the one of `other` with its stem, or `UNPAIRED` or `AMBIGUOUS`."""
    return _Addresses(catalog, other).pair(_whole_stem)


def pairs_by_name(catalog: Catalog, other: Catalog) -> Ints | None:
    """Return each shard's counterpart in `other`, or None unless every shard has exactly one.

    Names may also differ by a part that all shards of a side share: ``000.tar`` goes with
    ``000.meta.parquet``, and ``img-1.tar`` with ``meta-001.parquet``. But ``train-1.tar`` does not
    go with ``val-1.parquet`` if there is also a ``train-0.parquet``.
    """
    if catalog.piped or other.piped:
        return None
    addresses = _Addresses(catalog, other)
    for rule in (_whole_stem, _stem_without_tag, _numbers_in_stem):
        pairs = addresses.pair(rule)
        if pairs.min() >= 0:
            return pairs
    return None


class _Addresses:
    """The stems and folders of a subset's shards and of its join's, in that order."""

    def __init__(self, catalog: Catalog, other: Catalog) -> None:
        our_paths = list(map(path_of, catalog.addresses()))
        their_paths = list(map(path_of, other.addresses()))
        levels = _distinguishing_levels(our_paths, their_paths)
        sides = (our_paths, their_paths)
        self._stems = [[_stem(path[-1]) for path in paths] for paths in sides]
        self._folders = [[_folders_at(levels, path) for path in paths] for paths in sides]

    def pair(self, rule: _StemRule) -> Ints:
        """Pair the shards that agree in their folders and in what identifies their stems."""
        names = []
        for stems, folders in zip(self._stems, self._folders):
            identifiers, rests = zip(*map(rule, stems))
            if len(set(rests)) > 1:
                return np.full(len(self._stems[0]), UNPAIRED)
            names.append(list(zip(identifiers, folders)))
        our_names, their_names = names
        counterparts = {name: shard for shard, name in enumerate(their_names)}
        for side in names:
            for name, times in Counter(side).items():
                if times > 1 and name in counterparts:
                    counterparts[name] = AMBIGUOUS
        return np.array([counterparts.get(name, UNPAIRED) for name in our_names])


def _stem(name: str) -> str:
    suffix = next(filter(name.lower().endswith, _SUFFIXES), None)
    return name[: -len(suffix)] if suffix else _EXTENSION.sub("", name)


def _whole_stem(stem: str) -> tuple[str, str]:
    return stem, ""


def _stem_without_tag(stem: str) -> tuple[str, str]:
    untagged = _EXTENSION.sub("", stem)
    return untagged, stem[len(untagged) :]


def _numbers_in_stem(stem: str) -> tuple[tuple[int, ...], str]:
    return tuple(map(int, _NUMBER.findall(stem))), _NUMBER.sub("0", stem)


def _distinguishing_levels(ours: list[Path], theirs: list[Path]) -> dict[int, set[str]]:
    """Return the levels at which paired shards must be in like-named folders, with those names.

    Levels are counted upwards from the files. A level counts if a folder that sets some shards of
    one side apart is there on the other side too. So for ``docs/2023/`` and ``docs/2024/`` against
    ``scores/2024/``, the years must agree.
    """
    our_folders = {path[:-1] for path in ours}
    their_folders = {path[:-1] for path in theirs}
    our_depth = root_depth(ours)
    their_depth = root_depth(theirs)
    our_subfolders = {folders[our_depth:] for folders in our_folders}
    their_subfolders = {folders[their_depth:] for folders in their_folders}

    levels = {}
    for level in range(1, 1 + max(map(len, our_subfolders | their_subfolders))):
        our_names = _names_at(level, our_subfolders)
        their_names = _names_at(level, their_subfolders)
        they_have_ours = our_names & _names_at(level, their_folders)
        we_have_theirs = their_names & _names_at(level, our_folders)
        if they_have_ours or we_have_theirs:
            levels[level] = our_names | their_names
    return levels


def _names_at(level: int, paths: set[Path]) -> set[str]:
    return {folders[-level] for folders in paths if len(folders) >= level}


def _folders_at(levels: dict[int, set[str]], path: Path) -> tuple[str | None, ...]:
    """Return a file's folder at each of the levels, or None where it has none of their names."""
    folders = []
    for level, names in levels.items():
        folder = path[-1 - level] if level < len(path) else None
        folders.append(folder if folder in names else None)
    return tuple(folders)
