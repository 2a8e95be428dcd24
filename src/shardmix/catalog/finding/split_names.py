"""Tells by their paths which split some shards belong to: ``train/``, ``test-00000-of-00002.parquet``, ``split=val/``.

Names are only a hint, so they never choose by themselves. They refuse an address that seems to hold several splits,
and pick the shards of the split that the user then sets.
"""

import functools
import re
from collections.abc import Sequence, Set
from typing import TypeAlias

from shardmix.errors import ConfigError
from shardmix.util.text import printable

TRAIN, ALL = "train", "all"

Words: TypeAlias = tuple[
    str, ...
]  # those of one name in a path, without numbers, endings and the like

_SPELLINGS = {
    TRAIN: ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("validation", "valid", "val"),
    "holdout": ("holdout", "heldout"),
    "dev": ("dev",),
    "eval": ("eval", "evaluation"),
}
_SPLIT_OF_WORD = {
    word + ending: split
    for split, words in _SPELLINGS.items()
    for word in words
    for ending in ("", "set", "data")
}
_EVERYDAY_WORDS = {"dev", "eval"}  # as in the folder dev-tools
_FILLERS = frozenset(
    {
        "of",
        "set",
        "split",
        "data",
        "dataset",
        "shard",
        "shards",
        "part",
        "chunk",
        "tar",
        "tgz",
        "parquet",
        "parq",
        "pq",
    }
    | {"json", "jsonl", "ndjson", "gz", "zst", "zstd", "xz", "bz", "snappy"}
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MAY_BE_HELD_OUT = re.compile("test|val|holdout|heldout|dev")
_NUMBERING = re.compile(r"-\d+-of-\d+.*|[-_]?\d*\..*")  # and the ending, after the name of a split


def refuse_several(paths: Sequence[str]) -> None:
    """Refuse the shards of one address, given by their paths below their common folder, if they span splits."""
    examples = examples_of_several(paths)
    if not examples:
        return
    shown = " and ".join(printable(path) for path in list(examples.values())[:3])
    choices = " or ".join(
        f"split: {split}" for split in sorted(examples, key=lambda split: split != TRAIN)
    )
    raise ConfigError(
        f"its shards are named as those of several splits, such as {shown}. Set {choices}, or split: all to read "
        "them together"
    )


def examples_of_several(paths: Sequence[str]) -> dict[str, str]:
    """Return a path of each split if there are several splits, and otherwise nothing."""
    if not _MAY_BE_HELD_OUT.search("\n".join(paths).lower()):  # there may be millions
        return {}
    examples: dict[str, str] = {}
    for path, split in zip(paths, _splits_of(paths)):
        if split:
            examples.setdefault(split, path)
    return examples if len(examples) > 1 else {}


def names_among(folder: str, paths: Sequence[str]) -> set[str]:
    """Return the splits that some shards belong to. `folder` is the name of the folder that all `paths` are in."""
    return set(filter(None, _splits_of(paths))) or set(filter(None, [_shared_split(folder, paths)]))


def members_of(wanted: str, folder: str, paths: Sequence[str]) -> list[bool] | None:
    """Return whether each shard belongs to the `wanted` split, or None if the names tell nothing of splits."""
    split = _SPLIT_OF_WORD.get(wanted.lower())
    if split is None:  # a dataset's own word, such as test_matched or unsupervised
        members = [wanted in map(_stem, path.split("/")) for path in paths]
        return members if any(members) or names_among(folder, paths) else None
    splits = _splits_of(paths)
    if not any(splits):
        shared = _shared_split(folder, paths)
        return [shared == split] * len(paths) if shared else None
    if split == TRAIN:
        _refuse_strays(paths, splits)
    return [found == split for found in splits]


def _refuse_strays(paths: Sequence[str], splits: Sequence[str | None]) -> None:
    """Shards of no split are another part of the dataset if they are named as ``train`` is, but for that word.

    So ``extra/`` beside ``train/`` is left out, while ``alpaca.jsonl`` beside ``math_train.jsonl`` may be either.
    """
    places_of_train = set()  # the folder, and the other words in the name
    for path, split in zip(paths, splits):
        if split == TRAIN:
            names = path.split("/")
            depth = next(
                (depth for depth, name in enumerate(names) if TRAIN in _splits_in(name)), 0
            )
            other_words = frozenset(_words(names[depth])).difference(_SPLIT_OF_WORD)
            places_of_train.add(("".join(f"{name}/" for name in names[:depth]), other_words))
    for path, split in zip(paths, splits):
        if split is not None:
            continue
        words = set(_words(path))
        if not any(
            path.startswith(folder) and other_words <= words
            for folder, other_words in places_of_train
        ):
            raise ConfigError(
                f"split: train is set, but unlike the others, the name of {printable(path)} tells no split. List "
                "its folder apart from theirs in shards, or name only the training shards there and remove split"
            )


def _stem(name: str) -> str:
    """Return what a folder's or file's name would call its split."""
    return _NUMBERING.sub("", name.removeprefix("split="))


def _words(name: str) -> Words:
    return _words_without_digits(re.sub(r"\d+", " ", name))


@functools.lru_cache(2**12)
def _words_without_digits(name: str) -> Words:
    words = (word.lower() for word in _WORD.findall(name))
    return tuple(word for word in words if word not in _FILLERS)


def _splits_in(name: str) -> list[str]:
    return [_SPLIT_OF_WORD[word] for word in _words(name) if word in _SPLIT_OF_WORD]


def _shared_split(folder: str, paths: Sequence[str]) -> str | None:
    """Return the split that is in every path, or else the one that their folder is called after."""
    splits = [split for name in [folder, *paths[0].split("/")] for split in _splits_in(name)]
    everywhere = set(_splits_in(folder)) | set.intersection(
        *(set(_splits_in(path)) for path in paths)
    )
    shared = [split for split in splits if split in everywhere]
    return next((split for split in reversed(shared) if split != TRAIN), TRAIN) if shared else None


def _splits_of(paths: Sequence[str]) -> list[str | None]:
    """Return each shard's split by what sets its path apart. Where none is called train, those without a name are."""
    worded = [tuple(map(_words, path.split("/"))) for path in paths]
    distinct = set(worded)
    shared_folders = set.intersection(*(set(path[:-1]) for path in distinct))
    telling = {path: _below_shared_split(path, shared_folders) for path in distinct}
    vocabularies = [{word for name in names for word in name} for names in telling.values()]
    everywhere = set.intersection(*vocabularies)
    has_train = any(
        _SPLIT_OF_WORD.get(word) == TRAIN for word in set.union(*vocabularies) - everywhere
    )
    # The other words in the name of a held-out shard usually stand in those of the training shards too.
    usual: set[str] = set()
    for words in vocabularies:
        splits = {_SPLIT_OF_WORD[word] for word in words - everywhere if word in _SPLIT_OF_WORD}
        if splits == ({TRAIN} if has_train else set()):
            usual |= words
    split_of = {
        path: _split_of_path(names, everywhere, usual, has_train) for path, names in telling.items()
    }
    unnamed = TRAIN if any(split_of.values()) and not has_train else None
    return [split_of[path] or unnamed for path in worded]


def _below_shared_split(path: tuple[Words, ...], shared_folders: Set[Words]) -> tuple[Words, ...]:
    """In ``*/train/*.parquet`` the split is chosen, whatever the folders above ``train`` are called."""
    for depth in reversed(range(len(path) - 1)):
        name = path[depth]
        if name in shared_folders and len(name) == 1 and name[0] in _SPLIT_OF_WORD:
            return path[depth + 1 :]
    return path


def _split_of_path(
    names: Sequence[Words], everywhere: Set[str], usual: Set[str], has_train: bool
) -> str | None:
    """A name that is only a split counts before one with other words, and among those a held-out one before train."""
    bare, worded = [], []
    for depth, name in enumerate(names, 1):
        splits = [
            _SPLIT_OF_WORD[word]
            for word in name
            if word in _SPLIT_OF_WORD and word not in everywhere
        ]
        if not splits:
            continue
        split = TRAIN if TRAIN in splits else splits[0]
        other_words = {word for word in name if word not in _SPLIT_OF_WORD}
        is_file_beside_train = has_train and depth == len(names)
        is_everyday = split in _EVERYDAY_WORDS and not is_file_beside_train
        if not other_words:
            bare.append(split)
        elif (has_train and not is_everyday) or (
            other_words <= usual and (has_train or not is_everyday)
        ):
            worded.append(split)
    held_out = [split for split in bare if split != TRAIN]
    candidates = held_out or bare or worded
    return candidates[-1] if candidates else None
