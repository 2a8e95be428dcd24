"""Defines a per-sample value, and the block of samples that it is computed from."""

import abc
import copy
import os
import posixpath
from collections.abc import Container, Mapping, Sequence
from typing import Any, Self

import numpy as np

from shardmix.catalog.finding.file_folders.row_files import LISTINGS_FOLDER
from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.values.file_fields import decode_files
from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat
from shardmix.formats.tables import Columns, ParsedSamples
from shardmix.storage import local
from shardmix.storage.file_sizes import FileSizes
from shardmix.storage.storage import digest
from shardmix.util import urls
from shardmix.util.arrays import Ints
from shardmix.util.nesting import inside


class FieldBlock:
    """Some samples of one shard that all have the same fields, with their indexes in the shard."""

    def __init__(
        self, columns: Columns, indexes: Ints, shard_format: ShardFormat, limits: Limits
    ) -> None:
        self.columns = columns
        self.with_files = columns  # the same, but with `NamedFiles` in place of the names of files
        self.indexes = indexes
        self.fields = columns.fields
        self.format = shard_format
        self.limits = limits
        self._decoded: dict[str, list[Any]] = {}

    @classmethod
    def of_samples(
        cls, samples: Sequence[Mapping[str, Any]], shard_format: ShardFormat, limits: Limits
    ) -> "FieldBlock":
        """Return the block of some samples that have been read already."""
        columns = ParsedSamples(list(samples[0]), samples)
        return cls(columns, np.arange(len(samples)), shard_format, limits)

    def __len__(self) -> int:
        return len(self.columns)

    def numbers_or_codes(self, path: list[str]) -> tuple[Any, Ints | None] | None:
        """Return `ShardFormat.numbers_or_codes`, or None if the samples are objects already."""
        if isinstance(self.columns, ParsedSamples):
            return None
        return self.format.numbers_or_codes(self.columns, path)

    def decoded_files(self, field: str) -> list[Any]:
        """Return `decode_files` of a field. It is done once, however many values look inside."""
        if field not in self._decoded:
            self._decoded[field] = decode_files(field, self.columns.values(field), self.limits)
        return self._decoded[field]


class SampleValue(abc.ABC):
    """A value that each sample has, such as its language, its key or its number of tokens.

    A subclass says which fields it needs and how to compute the value from them. Reading, caching
    and `on_error` are the same for all. Values are sent to workers, so they must pickle.

    Args:
        cache_key: Names the value in the index and the user's cache, so it must cover all that the
            result depends on beside the shard. Values with equal cache keys are equal.
        name: What error messages call it.
    """

    is_costly = False
    """Whether to cache it even where its fields are cheap to read."""

    is_worth_encoding = True
    """Whether its results are hashable and often repeat, so that `Values.encode` saves work."""

    other_cache_key: str | None = None
    """Names a value whose results may be taken from an index that lacks this one's."""

    looks_into_files = False
    """Whether a column that names files gives it those files, and not their names."""

    reads_files_itself = False
    """Whether it then takes `FieldBlock.with_files`, so that only the files it uses are read."""

    file_folders: Mapping[str, str] = {}
    """The folder of each such column, once `with_folders` has bound the value to a shard."""

    file_sizes: FileSizes | None = None
    """What was seen of those files, once the bound value has been computed or loaded."""

    def __init__(self, cache_key: str, name: str) -> None:
        self.cache_key = cache_key
        self.name = name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SampleValue) and self.cache_key == other.cache_key

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def with_folders(self, folders: Mapping[str, str], shard_format: ShardFormat, url: str) -> Self:
        """Return the value for a shard in which some columns name files below these folders."""
        if not (folders and self.looks_into_files):
            return self
        used = {field: folders[field] for field in self.fields(tuple(folders), shard_format)}
        if not used:
            return self
        places = sorted((field, _place_of(folder, url)) for field, folder in used.items())
        prefix = f"__files__={digest(places)} "
        bound = copy.copy(self)
        bound.file_folders = used
        bound.file_sizes = FileSizes()
        bound.is_costly = True
        bound.cache_key = prefix + self.cache_key
        bound.other_cache_key = self.other_cache_key and prefix + self.other_cache_key
        return bound

    @abc.abstractmethod
    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        """Return which of a sample's stored fields `compute` needs."""

    @abc.abstractmethod
    def compute(self, block: FieldBlock) -> Values:
        """Return each sample's value, or None where it has none.

        A corrupt sample gets a `DataError` in place of its value, and `on_error` then decides. A
        `ConfigError` in that place is raised only if no sample of the shard has a value.
        """

    def of_sample(
        self, sample: Mapping[str, Any], shard_format: ShardFormat, limits: Limits
    ) -> Any:
        """Return what `compute` gives for one sample that has been read already."""
        return self.of_samples([sample], shard_format, limits)[0]

    def of_samples(
        self, samples: Sequence[Mapping[str, Any]], shard_format: ShardFormat, limits: Limits
    ) -> list[Any]:
        """Do the same for some samples that all have the same fields."""
        return self.compute(FieldBlock.of_samples(samples, shard_format, limits)).to_list()


def _place_of(folder: str, shard: str) -> str:
    """Name a folder in cache keys. An index stays of use if it moves together with the shard."""
    if shard.startswith(local.cache_folder(LISTINGS_FOLDER, "")):
        return ""  # the shard lists that folder, and no other shard does
    if urls.is_local(folder):  # a link may be pointed at other files
        folder = os.path.realpath(folder)
    if urls.is_local(shard):
        shard = os.path.realpath(shard)
    if urls.is_pipe(shard):
        return urls.stable(folder)
    folder_root, _, folder_path = urls.without_secrets(folder).rpartition("://")
    shard_root, _, shard_path = urls.without_secrets(shard).rpartition("://")
    are_on_one_server = folder_path.partition("/")[0] == shard_path.partition("/")[0]
    if folder_root != shard_root or not are_on_one_server:
        return urls.stable(folder)
    return posixpath.relpath(f"/{folder_path}", posixpath.dirname(f"/{shard_path}"))


class FieldValue(SampleValue):
    """A value that is computed from the content of one field: the first of `choices` that is there.

    Args:
        cache_key: As for `SampleValue`.
        choices: The fields, best first.
        nested: Whether a choice may go on to keys inside a field, as ``meta.text`` does.
    """

    is_costly = True
    looks_into_files = True

    def __init__(self, cache_key: str, choices: list[str], nested: bool = False) -> None:
        super().__init__(cache_key, ";".join(choices))
        self._choices = choices
        self._nested = nested

    @abc.abstractmethod
    def from_contents(self, contents: list[Any]) -> list[Any]:
        """Return a value or a `DataError` for each content, none of which is None or corrupt."""

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        return self._chosen(stored, shard_format)[:1]

    def compute(self, block: FieldBlock) -> Values:
        results = self.contents(block)  # None and errors stay as they are
        positions = [
            position
            for position, content in enumerate(results)
            if content is not None and not isinstance(content, DataError)
        ]
        computed = self.from_contents([results[position] for position in positions])
        for position, value in zip(positions, computed):
            results[position] = value
        return Values(results)

    def contents(self, block: FieldBlock) -> list[Any]:
        """Return a new list with each sample's content of the chosen field, or None."""
        path = self._chosen(block.fields, block.format)
        if not path:
            return [None] * len(block)
        field, *keys = path
        return [inside(content, keys) for content in block.columns.values(field, compact=True)]

    def _chosen(self, stored: Container[str], shard_format: ShardFormat) -> list[str]:
        for choice in self._choices:
            path = split_path(choice, stored, shard_format)
            if len(path) == 1 or (path and self._nested):
                return path
        return []


def split_path(path: str, stored: Container[str], shard_format: ShardFormat) -> list[str]:
    """Split a path such as ``meta.json.lang`` into a stored field and then the keys inside it.

    A field may have dots itself, and the longest wins. The list is empty if no field fits.
    """
    parts = path.split(".")
    for end in range(len(parts), 0, -1):
        field = shard_format.stored_name(".".join(parts[:end]))
        if field in stored:
            return [field, *parts[end:]]
    return []
