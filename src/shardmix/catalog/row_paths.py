"""Derives partition columns and numbered keys from the addresses of files that hold rows."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import numpy as np

from shardmix.util import urls
from shardmix.util.arrays import Ints, Objects, objects

Path: TypeAlias = tuple[str, ...]  # an address's folders from the top, and then its name

_PARTITION = re.compile(r"([^=]+)=([^=]*)")  # writers escape any further equals sign
_NULL = "__HIVE_DEFAULT_PARTITION__"
# DuckDB wrote this for a null up to version 1.4. Among texts it may be a text, and stays one.
_NULL_OF_DUCKDB = "NULL"
_TRUTH = {"true": True, "false": False, "True": True, "False": False}


def path_of(url: str) -> Path:
    """Split an address, without its secrets. Of a command, only the shard's name is no secret."""
    if urls.is_pipe(url):
        return (urls.redact_url(url).rpartition(" ")[2],)
    if urls.is_local(url):
        return tuple(url.split("/"))
    parts = urls.without_secrets(url).split("/")
    return tuple(map(unquote, parts) if urls.is_http(url) else parts)


def root_depth(paths: Sequence[Path]) -> int:
    """Count the folders from the top that all files share."""
    levels = zip(*{path[:-1] for path in paths})
    return len(list(itertools.takewhile(lambda folders: len(set(folders)) == 1, levels)))


def _table_depth(paths: Sequence[Path]) -> int:
    """Count the folders down to the table's: those that all files share, less trailing partitions.

    So ``table/lang=de/*.parquet`` has the column ``lang``, and ``runs/seed=1/table/*.parquet`` has
    no ``seed``.
    """
    depth = root_depth(paths)
    while depth and _PARTITION.fullmatch(paths[0][depth - 1]):
        depth -= 1
    return depth


class Partitions(NamedTuple):
    """The columns that Hive's folders, such as ``lang=de/``, give to all rows below them."""

    folder_of_shard: Ints
    columns: dict[str, Objects]  # with a value for each folder, which is None for null

    @classmethod
    def of(cls, addresses: Sequence[str]) -> "Partitions":
        """Find the partition folders in the addresses of a catalog's shards."""
        may_have_partitions = any("=" in url or "%3" in url for url in addresses)
        paths = list(map(path_of, addresses)) if may_have_partitions else []
        top = _table_depth(paths)
        folders: dict[Path, int] = {}
        numbers = [folders.setdefault(path[top:-1], len(folders)) for path in paths]
        texts = list(map(_partition_texts, folders))
        names = dict.fromkeys(name for of_folder in texts for name in of_folder)
        columns = {
            name: objects(_typed([of_folder.get(name) for of_folder in texts])) for name in names
        }
        return cls(np.array(numbers, np.int64), columns)

    def of_shard(self, shard: int) -> dict[str, Any]:
        """Return the value that each column has in one shard."""
        return {name: values[self.folder_of_shard[shard]] for name, values in self.columns.items()}


def _partition_texts(folders: Path) -> dict[str, str | None]:
    matches = filter(None, map(_PARTITION.fullmatch, folders))
    return {
        unquote(match[1]): None if match[2] == _NULL else unquote(match[2]) for match in matches
    }


def _typed(texts: list[str | None]) -> list[Any]:
    """Give a column the first type that keeps its values as written. So ``007`` stays text."""
    converters: tuple[Callable[[Any], Any], ...] = (_integer, _real, _TRUTH.__getitem__)
    for convert in converters:
        try:
            return [None if text in (None, _NULL_OF_DUCKDB) else convert(text) for text in texts]
        except (ValueError, KeyError):
            continue
    return texts


def _integer(text: str) -> int:
    number = int(text)
    if str(number) != text:
        raise ValueError("an integer is not written that way")
    return number


def _real(text: str) -> float:
    number = float(text)
    if not math.isfinite(number) or repr(number) not in (text, f"{text}.0"):
        raise ValueError("a float is not written that way")
    return number


class FileNames(NamedTuple):
    """What the files of one catalog are called in the keys of rows that have no key column.

    Where the files' names differ, those are used. Otherwise every file gets the same number of
    folders: its partition folders, and as many more as it takes to tell all files apart. Folders
    above the table are never used, so keys stay the same when the data moves. New files change them
    only if they need more folders.
    """

    top: int = 0  # the leading parts of a path that are never used
    parts: int = 1  # the most that are used, from its end
    repeats: dict[int, int] = {}  # numbers from 2 on, for shards that have an earlier one's path

    @classmethod
    def of(cls, addresses: Sequence[str]) -> "FileNames":
        """Find the shortest names that tell the shards at these addresses apart."""
        if len(set(map(_name_of, addresses))) == len(addresses):
            return cls()
        paths = list(map(path_of, addresses))
        top = _table_depth(paths)
        distinct_paths = len(set(paths))
        parts = max(_parts_with_partitions(path[top:]) for path in paths)
        while len({path[top:][-parts:] for path in paths}) < distinct_paths:
            parts += 1
        # Paths repeat for commands, and for URLs that differ only in a query, which may be secret.
        times_seen: Counter[Path] = Counter()
        repeats = {}
        for shard, path in enumerate(paths):
            times_seen[path] += 1
            if times_seen[path] > 1:
                repeats[shard] = times_seen[path]
        return cls(top, parts, repeats)

    def key_prefix(self, shard: int, url: str) -> str:
        """Return what stands before a row's number in its key, such as ``2024/000.parquet:``."""
        if self.parts == 1:
            name = _name_of(url)
        else:
            name = "/".join(path_of(url)[self.top :][-self.parts :])
        return f"{name}#{self.repeats[shard]}:" if shard in self.repeats else f"{name}:"


def _name_of(url: str) -> str:
    return path_of(url)[-1] if urls.is_pipe(url) else urls.name_of(url)


def _parts_with_partitions(path: Path) -> int:
    """Count a path's parts from its first partition folder on, or only its name if it has none."""
    for depth, folder in enumerate(path[:-1]):
        if _PARTITION.fullmatch(folder):
            return len(path) - depth
    return 1
