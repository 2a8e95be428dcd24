"""Guesses from the paths of shards which split each belongs to.

Examples are ``train/0.tar``, ``test-00000-of-00002.parquet`` and ``split=val/0.parquet``. Names are
only a hint, so they never choose a split by themselves. They serve to refuse an address that seems
to hold several splits, and to pick the shards of the split that the user then sets.

All paths here are relative to the folder that the shards share. A *name* is one folder or file name
in a path, and a *split word* is a word such as ``train`` or ``val``. The rules are:

1. A name is cut into words. Numbers, suffixes and fillers such as ``shard`` are dropped.
2. If all paths go through a folder such as ``train/``, only what is below it counts.
3. A split word that is in every path tells nothing.
4. A name that has only split words tells its split. One with other words too, such as
   ``test-tubes``, needs more evidence: see `_is_convincing`.
5. If some shards are held out and none is called train, the rest are the training shards.
"""

import functools
import re
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple, TypeAlias

from shardmix.errors import ConfigError
from shardmix.util import suffixes
from shardmix.util.text import printable

TRAIN = "train"

_Words: TypeAlias = tuple[str, ...]  # the words of one name
_PathWords: TypeAlias = tuple[_Words, ...]  # the words of each name in a path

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
    for ending in ("", "set", "data")  # as in testset and traindata
}
_AMBIGUOUS_SPLITS = {"dev", "eval"}  # these often mean something else, as in dev-tools
_FILLER_WORDS = (
    {"of", "set", "split", "data", "dataset", "shard", "shards", "part", "chunk"}
    | {word for suffix in suffixes.ALL for word in re.findall("[a-z]+", suffix)}
    | {"snappy"}  # as in Spark's part-0.snappy.parquet
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # also cuts CamelCase
_HELD_OUT_HINT = re.compile("test|val|holdout|heldout|dev")  # is in every split word but train's
_NUMBER_AND_SUFFIX = re.compile(r"-\d+-of-\d+.*|[-_]?\d*\..*")


def split_of_word(word: str) -> str | None:
    """Return the split that a word such as ``val`` stands for, if it is a split word."""
    return _SPLIT_OF_WORD.get(word.lower())


def split_in(name: str) -> str | None:
    """Return the split that a word in one name tells, as in ``val2017`` or ``seg_train``."""
    return next(iter(_splits_in(_words(name))), None)


def refuse_several_splits(paths: Sequence[str]) -> None:
    """Refuse the shards of one address if their names tell more than one split."""
    examples = examples_if_several_splits(paths)
    if not examples:
        return
    shown = " and ".join(printable(path) for path in list(examples.values())[:3])
    train_first = sorted(examples, key=lambda split: split != TRAIN)
    choices = " or ".join(f"split: {split}" for split in train_first)
    raise ConfigError(
        f"its shards seem to belong to several splits, such as {shown}. Set {choices}, or "
        "split: all to read them together"
    )


def examples_if_several_splits(paths: Sequence[str]) -> dict[str, str]:
    """Return one path of each split, or an empty dict if there are fewer than two splits."""
    if not _HELD_OUT_HINT.search("\n".join(paths).lower()):  # a quick test, for millions of paths
        return {}
    examples: dict[str, str] = {}
    for path, split in zip(paths, _split_of_each(paths)):
        if split:
            examples.setdefault(split, path)
    return examples if len(examples) > 1 else {}


def splits_among(folder_name: str, paths: Sequence[str]) -> set[str]:
    """Return the splits that the shards belong to, given their `paths` in a folder of this name."""
    splits = {split for split in _split_of_each(paths) if split}
    if splits:
        return splits
    common_split = _split_of_all(folder_name, paths)
    return {common_split} if common_split else set()


def are_in_split(wanted: str, folder_name: str, paths: Sequence[str]) -> list[bool] | None:
    """Return whether each shard is in the `wanted` split, or None if no name tells any split."""
    wanted_split = split_of_word(wanted)
    if wanted_split is None:
        # A dataset's special split, such as test_matched or unsupervised, must match exactly.
        matches = [wanted in map(_exact_split_name, path.split("/")) for path in paths]
        return matches if any(matches) or splits_among(folder_name, paths) else None

    splits = _split_of_each(paths)
    if any(splits):
        if wanted_split == TRAIN:
            _refuse_possible_training_shards(paths, splits)
        return [split == wanted_split for split in splits]

    common_split = _split_of_all(folder_name, paths)
    if common_split is None:
        return None
    return [common_split == wanted_split] * len(paths)


def _exact_split_name(name: str) -> str:
    """Return ``x`` for ``x``, ``split=x``, ``x_1.tar`` and ``x-00000-of-00002.parquet``."""
    return _NUMBER_AND_SUFFIX.sub("", name.removeprefix("split="))


def _refuse_possible_training_shards(paths: Sequence[str], splits: Sequence[str | None]) -> None:
    """Refuse to leave out a shard of no split if it may be training data.

    It may be left out if it is named as a training shard is, but for the word train. Then it is
    another part of the dataset, as ``extra/`` beside ``train/`` is. But ``alpaca.jsonl`` beside
    ``math_train.jsonl`` may be either.
    """
    train_namings = {_naming_of_train(path) for path, split in zip(paths, splits) if split == TRAIN}
    for path, split in zip(paths, splits):
        if split is not None:
            continue
        words = set(_words(path))
        is_sibling_of_train = any(
            path.startswith(folder) and other_words <= words
            for folder, other_words in train_namings
        )
        if not is_sibling_of_train:
            raise ConfigError(
                f"split: train is set, but unlike the others, the name of {printable(path)} tells "
                "no split. Give its folder a separate entry in shards, or list only the training "
                "shards and remove split"
            )


def _naming_of_train(path: str) -> tuple[str, frozenset[str]]:
    """Find the name in a path that says train. Return the folders above it, and its other words."""
    names = path.split("/")
    depths = [depth for depth, name in enumerate(names) if TRAIN in _splits_in(_words(name))]
    depth = depths[0] if depths else 0
    folder = "".join(f"{name}/" for name in names[:depth])
    other_words = frozenset(_words(names[depth])).difference(_SPLIT_OF_WORD)
    return folder, other_words


def _words(name: str) -> _Words:
    """Return the words of a name in lower case, without numbers and fillers (rule 1)."""
    # The digits go first, so that all the numbered shards of a folder share one cache entry.
    return _words_of_digitless(re.sub(r"\d+", " ", name))


@functools.lru_cache(2**12)
def _words_of_digitless(name: str) -> _Words:
    words = (word.lower() for word in _WORD.findall(name))
    return tuple(word for word in words if word not in _FILLER_WORDS)


def _splits_in(words: Iterable[str]) -> list[str]:
    return [_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD]


def _prefer_held_out(splits: Sequence[str]) -> str:
    """Return the last of some splits that is not train, or train if all are."""
    held_out = [split for split in splits if split != TRAIN]
    return held_out[-1] if held_out else TRAIN


def _split_of_all(folder_name: str, paths: Sequence[str]) -> str | None:
    """Return the split that is in the folder's name or in every path, if there is one."""
    in_folder_name = _splits_in(_words(folder_name))
    in_every_path = set.intersection(*(set(_splits_in(_words(path))) for path in paths))
    common = in_every_path.union(in_folder_name)
    if not common:
        return None
    from_top_down = in_folder_name + _splits_in(_words(paths[0]))
    return _prefer_held_out([split for split in from_top_down if split in common])


class _Evidence(NamedTuple):
    """What all the paths together say, against which each single one is judged."""

    common_words: Set[str]
    """The words that are in every path."""
    has_train: bool
    """Whether the word train sets some paths apart."""
    training_words: Set[str]
    """The words in the paths that say train. If none does, in those that say no split."""


def _split_of_each(paths: Sequence[str]) -> list[str | None]:
    """Return each shard's split, or None for a shard whose path tells none."""
    paths_as_words = [tuple(map(_words, path.split("/"))) for path in paths]
    distinct = set(paths_as_words)  # few, since most paths differ only in numbers

    common_folders = set.intersection(*(set(path[:-1]) for path in distinct))
    relevant_part = {path: _below_common_split_folder(path, common_folders) for path in distinct}
    evidence = _gather_evidence(relevant_part.values())
    split_of = {path: _split_of_path(part, evidence) for path, part in relevant_part.items()}

    rest_is_train = any(split_of.values()) and not evidence.has_train  # rule 5
    default = TRAIN if rest_is_train else None
    return [split_of[path] or default for path in paths_as_words]


def _below_common_split_folder(path: _PathWords, common_folders: Set[_Words]) -> _PathWords:
    """Return the part of a path below a split's folder that all paths have (rule 2).

    With ``*/train/*.parquet`` the user has chosen the split, whatever the folders above are called.
    """
    for depth in reversed(range(len(path) - 1)):
        folder = path[depth]
        is_split_folder = len(folder) == 1 and folder[0] in _SPLIT_OF_WORD
        if is_split_folder and folder in common_folders:
            return path[depth + 1 :]
    return path


def _gather_evidence(paths: Iterable[_PathWords]) -> _Evidence:
    word_sets = [{word for name in path for word in name} for path in paths]
    common_words = set.intersection(*word_sets)
    split_sets = [set(_splits_in(words - common_words)) for words in word_sets]
    has_train = any(TRAIN in splits for splits in split_sets)

    splits_of_training_path = {TRAIN} if has_train else set()
    training_words: set[str] = set()
    for words, splits in zip(word_sets, split_sets):
        if splits == splits_of_training_path:
            training_words |= words
    return _Evidence(common_words, has_train, training_words)


def _split_of_path(path: _PathWords, evidence: _Evidence) -> str | None:
    """Return the split that one path tells (rules 3 and 4)."""
    from_pure_names = []  # such as test/
    from_mixed_names = []  # such as c4-validation.json.gz
    for depth, name in enumerate(path):
        splits = _splits_in(word for word in name if word not in evidence.common_words)
        if not splits:
            continue
        split = TRAIN if TRAIN in splits else splits[0]
        other_words = set(name).difference(_SPLIT_OF_WORD)
        is_file_name = depth == len(path) - 1
        if not other_words:
            from_pure_names.append(split)
        elif _is_convincing(split, other_words, is_file_name, evidence):
            from_mixed_names.append(split)

    if from_pure_names:
        return _prefer_held_out(from_pure_names)
    return from_mixed_names[-1] if from_mixed_names else None


def _is_convincing(
    split: str, other_words: Set[str], is_file_name: bool, evidence: _Evidence
) -> bool:
    """Return whether a name with a split word and `other_words` really means that split.

    It does if two of three signs are there. So ``dev-clean/`` beside ``train-clean/`` is a split,
    but ``dev-tools/`` beside ``train/`` is not, and neither is ``test-tubes/`` beside ``cars/``.
    """
    some_are_called_train = evidence.has_train
    is_named_like_training_shards = other_words <= evidence.training_words
    word_is_unambiguous = split not in _AMBIGUOUS_SPLITS or (is_file_name and evidence.has_train)
    return sum([some_are_called_train, is_named_like_training_shards, word_is_unambiguous]) >= 2
