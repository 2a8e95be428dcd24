"""Decides which files of a folder are samples, and which label each has.

A choice that changes with a release would change the samples under a saved state.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardmix.catalog.finding import split_names
from shardmix.catalog.finding.file_folders.walking import Directory, Tree, link_error
from shardmix.errors import ConfigError
from shardmix.util import suffixes, urls
from shardmix.util.text import first_few, printable
from shardmix.util.urls import redact_url

_ALL = "all"
_MEDIA = {"pictures": suffixes.PICTURES, "sounds": suffixes.SOUNDS, "videos": suffixes.VIDEOS}
_KIND_OF_ENDING = {ending: kind for kind, endings in _MEDIA.items() for ending in endings}
_NEVER_A_SAMPLE = re.compile(
    r"(readme|licen[cs]e|copying)(\.(md|txt|rst))?|e?h?thumbs\.db|desktop\.ini|icon\r|.*_\$folder\$",
    re.IGNORECASE,
)
_ENDS_IN_AN_ENDING = re.compile(r"(.*)(\.\w+)", re.DOTALL)
_STRAY_SHARE = 0.1
_STRAY_FILES = 2  # so many may be strays in a folder of any size


class Choice(NamedTuple):
    """What the user has said about a folder.

    Attributes:
        folder: Its address.
        patterns: Globs below it, of which a sample must match one. There may be none.
        split: The setting of that name.
        is_tolerant: Whether a link to a file outside is left to `on_error`, when it is read.
    """

    folder: str
    patterns: tuple[str, ...]
    split: str | None
    is_tolerant: bool


class Samples:
    """The files that are samples.

    Attributes:
        warnings: What was left out although it may be data.
    """

    def __init__(self, tree: Tree, choice: Choice) -> None:
        self.warnings: list[str] = []
        self._choice = choice
        self._shown = redact_url(choice.folder)
        self._directories = list(_matching(tree, choice.patterns)) if choice.patterns else tree

        first_folders = _folders_at(tree, depth=0)
        split_folders = _split_folders(first_folders, choice)
        self._class_depth = 1 if split_folders else 0
        self._keep_one_split(split_folders)
        if not choice.patterns or not all(map(_ENDS_IN_AN_ENDING.fullmatch, choice.patterns)):
            self._keep_one_kind()
        self._directories = [directory for directory in self._directories if directory.size]
        if not self._directories:
            matching = f" that match {first_few(choice.patterns)}" if choice.patterns else ""
            raise ConfigError(f"the folder {self._shown} has no files{matching}")
        self._drop_files_beside_classes()
        self._refuse_links()

        classes = _classes_of_splits(tree, split_folders) if split_folders else first_folders
        self._labels = {name: label for label, name in enumerate(classes)}

    def __iter__(self) -> Iterator[tuple[Directory, int | None]]:
        """Yield each folder with just its samples, and their label if they have one."""
        for directory in self._directories:
            yield directory, self._labels.get(self._class_of(directory))

    def _class_of(self, directory: Directory) -> str:
        return _name_at(directory, self._class_depth)

    def _keep_one_split(self, split_folders: dict[str, str]) -> None:
        wanted = self._choice.split
        if not split_folders:
            _refuse_absent_split(self._choice)
            return
        with_files = {_name_at(directory, 0) for directory in self._directories if directory.size}
        present = {name: split for name, split in split_folders.items() if name in with_files}
        if wanted is None and len(set(present.values())) > 1:
            settings = " or ".join(f"split: {name}" for name in list(present)[:3])
            raise ConfigError(
                f"the folder {self._shown} has several splits. Set {settings}, or split: all to "
                "read them together"
            )
        kept = list(present)
        if wanted in present:
            kept = [wanted]
        elif wanted not in (None, _ALL):
            wanted_split = split_names.split_of_word(wanted or "")
            kept = [name for name, split in present.items() if split == wanted_split]
            if not kept:
                raise ConfigError(
                    f"split: the folder {self._shown} has no split {wanted!r}. Choose from: "
                    f"{first_few(present)}"
                )
        else:
            self._refuse_data_beside(split_folders)
        self._directories = [found for found in self._directories if _name_at(found, 0) in kept]

    def _refuse_data_beside(self, split_folders: dict[str, str]) -> None:
        """Refuse to leave out media that lie beside the splits, if no split was asked for."""
        media = Counter[str]()
        for directory in self._directories:
            endings = _count_endings(directory)
            media[_name_at(directory, 0)] += sum(endings[end] for end in _KIND_OF_ENDING)
        in_splits = sum(media[name] for name in split_folders)
        for name, count in media.items():
            if count and name not in split_folders and not _are_strays(count, in_splits):
                raise ConfigError(
                    f"{self._shown}/{printable(name)} has files, and lies beside the splits "
                    f"{first_few(split_folders)}. Set split to one of those, or make a subset of "
                    "each folder"
                )

    def _keep_one_kind(self) -> None:
        """Keep the pictures, the sounds or the videos, or else the files of the usual ending."""
        endings = Counter[str]()
        for directory in self._directories:
            endings.update(_count_endings(directory))
        if endings.keys().isdisjoint(_KIND_OF_ENDING):
            self._directories = list(map(_without_descriptions, self._directories))
            endings = sum(map(_count_endings, self._directories), Counter[str]())
        kinds = defaultdict[str, Counter[str]](Counter)
        for ending, count in endings.most_common():
            kinds[_KIND_OF_ENDING.get(ending, ending)][ending] = count
        if len(kinds) <= 1:
            return

        main = max(kinds.keys() & _MEDIA or kinds, key=lambda kind: (kinds[kind].total(), kind))
        main_endings = kinds.pop(main)
        for kind, others in kinds.items():
            if main in _MEDIA and kind not in _MEDIA:  # captions, labels and the like
                is_doubtful = main_endings.total() < _STRAY_SHARE * others.total()
            else:
                is_doubtful = not _are_strays(others.total(), main_endings.total())
            if is_doubtful:
                raise self._several_kinds_error(main_endings, others)
            if kind in _MEDIA:
                self.warnings.append(f"its samples are {main}, and {others.total()} {kind} are not")
        self._directories = [
            _with_names(found, [name for name in found.names if _ending(name) in main_endings])
            for found in self._directories
        ]

    def _several_kinds_error(self, *kinds: Counter[str]) -> ConfigError:
        counts = [
            f"{kind.total()} of {first_few(end or 'no ending' for end in kind)}" for kind in kinds
        ]
        patterns = [
            f'"{self._shown}/**/*{_any_of(list(kind))}"' for kind in kinds if "" not in kind
        ]
        return ConfigError(
            f"the folder {self._shown} has files of several kinds: {' and '.join(counts)}. Say "
            f"which are the samples, with shards: {printable(' or '.join(patterns), 1000)}"
        )

    def _drop_files_beside_classes(self) -> None:
        loose = [found for found in self._directories if not self._class_of(found)]
        in_classes = [found for found in self._directories if self._class_of(found)]
        if not loose or not in_classes:
            return
        count = sum(found.size for found in loose)
        example = printable(loose[0].path + loose[0].names[0])
        if not _are_strays(count, sum(found.size for found in in_classes)):
            below_classes = "*/" * self._class_depth + "*/**/*"
            raise ConfigError(
                f"the folder {self._shown} has files that lie in no class's folder, such as "
                f'{example}, and others that do. Set shards: "{self._shown}/{loose[0].path}*" for '
                f'the first, or shards: "{self._shown}/{below_classes}" for the rest'
            )
        self.warnings.append(f"{count} files in no class's folder are left out, such as {example}")
        self._directories = in_classes

    def _refuse_links(self) -> None:
        if self._choice.is_tolerant:
            return
        for directory in self._directories:
            if directory.links_out and (links := set(directory.links_out) & set(directory.names)):
                raise link_error(f"{self._shown}/{directory.path}{min(links)}")


def _are_strays(count: int, beside: int) -> bool:
    """Tell whether so many files are too few to be data, beside so many that are."""
    return count < beside and count <= max(_STRAY_FILES, _STRAY_SHARE * beside)


def _name_at(directory: Directory, depth: int) -> str:
    """Return the folder at some depth of a path, or "" if the path is not that deep."""
    names = directory.path.split("/")
    return names[depth] if depth < len(names) else ""


def _folders_at(tree: Tree, depth: int) -> list[str]:
    return sorted({_name_at(directory, depth) for directory in tree} - {""})


def _split_folders(first_folders: Sequence[str], choice: Choice) -> dict[str, str]:
    """Return the split of each first folder that is one, or nothing if those are classes.

    A class may be called ``train`` or ``test tube`` too, so one such name among many tells nothing.
    """
    splits = {name: split for name in first_folders if (split := split_names.split_in(name))}
    if choice.split and choice.split != _ALL and choice.split in first_folders:
        return {choice.split: choice.split} | splits
    are_most = 2 * len(splits) > len(first_folders)
    are_half = 2 * len(splits) == len(first_folders) and len(set(splits.values())) > 1
    plain_splits = set(map(split_names.split_of_word, splits)) - {None}
    return splits if are_most or are_half or len(plain_splits) > 1 else {}


def _refuse_absent_split(choice: Choice) -> None:
    """Refuse a `split` for a folder that has none in it, unless the folder itself is that split."""
    if choice.split in (None, _ALL):
        return
    name = urls.name_of(choice.folder)
    split = split_names.split_in(name)
    if name != choice.split and not (
        split and split == split_names.split_of_word(choice.split or "")
    ):
        raise ConfigError(
            f"split: {choice.split!r} is set, but {redact_url(choice.folder)} has no folder of "
            "that name. Remove split"
        )


def _classes_of_splits(tree: Tree, split_folders: dict[str, str]) -> list[str]:
    """Return the classes of the training split and then all others, so that splits agree."""
    in_splits = [found for found in tree if _name_at(found, 0) in split_folders]
    training = [
        found for found in in_splits if split_folders[_name_at(found, 0)] == split_names.TRAIN
    ]
    return list(dict.fromkeys([*_folders_at(training, 1), *_folders_at(in_splits, 1)]))


def _ending(name: str) -> str:
    _, dot, ending = name.rpartition(".")
    return f".{ending.lower()}" if dot else ""


def _count_endings(directory: Directory) -> Counter[str]:
    return Counter(map(_ending, directory.names))


def _any_of(endings: list[str]) -> str:
    return endings[0] if len(endings) == 1 else f"{{{','.join(endings)}}}"


def _with_names(directory: Directory, names: list[str]) -> Directory:
    if len(names) == directory.size:
        return directory
    return directory._replace(joined_names="/".join(names))


def _without_descriptions(directory: Directory) -> Directory:
    names = [name for name in directory.names if not _NEVER_A_SAMPLE.fullmatch(name)]
    return _with_names(directory, names)


def _matching(tree: Tree, patterns: Sequence[str]) -> Iterator[Directory]:
    """Yield each folder with those of its files that match a glob, or lie in a folder that does."""
    from fsspec.utils import glob_translate

    globs = list(map(_with_ending_of_any_case, patterns))
    globs += [f"{pattern}/**/*" for pattern in patterns if not pattern.endswith("*")]  # a folder
    matches = re.compile("|".join(map(glob_translate, globs))).match
    for directory in tree:
        names = [name for name in directory.names if matches(directory.path + name)]
        yield _with_names(directory, names)


def _with_ending_of_any_case(pattern: str) -> str:
    match = _ENDS_IN_AN_ENDING.fullmatch(pattern)
    if match is None:
        return pattern
    return match[1] + "".join(f"[{char.lower()}{char.upper()}]" for char in match[2])
