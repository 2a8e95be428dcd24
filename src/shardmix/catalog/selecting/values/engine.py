"""Computes any `SampleValue`s in one pass through a shard of any format."""

import contextlib
import functools
from collections.abc import Generator, Sequence
from typing import Any, TypeAlias

import numpy as np

from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.values.base import FieldBlock, SampleValue
from shardmix.catalog.selecting.values.blocks import CorruptPart, read_blocks
from shardmix.catalog.selecting.values.from_files import compute_from_files
from shardmix.catalog.selecting.values.stored import SAMPLE_KEY
from shardmix.errors import ConfigError, DataError
from shardmix.formats.base import UNKNOWN, ShardFormat, Summary, row_key_prefix
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.tables import SampleBlock
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints, objects
from shardmix.util.text import printable

BlockValues: TypeAlias = dict[SampleValue, Values]  # for some consecutive samples


def gather(
    storage: Storage, shard_format: ShardFormat, url: str, values: Sequence[SampleValue]
) -> dict[SampleValue, list[Any]]:
    """Read a shard once, and return each value for all of its samples."""
    gathered: dict[SampleValue, list[Any]] = {value: [] for value in values}
    for block in ValueScan(storage, shard_format, url, values).blocks():
        for value, results in block.items():
            gathered[value] += results.to_list()
    return gathered


def corrupt_value_error(key: str, value: SampleValue, problem: object) -> DataError:
    """Return the error for a sample whose value cannot be computed."""
    return DataError(
        f"sample {printable(key)!r}, {printable(value.name)}: {problem}. To leave such samples "
        "out, set on_error: substitute"
    )


class ValueScan:
    """One pass through a shard, which reads only the fields that some values need.

    Corruption is raised, unless `on_error` tolerates it. Then a corrupt sample has no values, and
    the pass ends early if the shard cannot be entered again behind the corruption.
    """

    def __init__(
        self, storage: Storage, shard_format: ShardFormat, url: str, values: Sequence[SampleValue]
    ) -> None:
        self._storage = storage
        self._format = shard_format
        self._url = url
        self._values = list(dict.fromkeys(values))
        self._options = ScanOptions(
            pick=functools.lru_cache(1024)(self._needed_fields),
            keys_only=self._values == [SAMPLE_KEY],
            checks_all_keys=True,  # the results are cached, so be as strict as indexing
        )
        self._never_found = set(values)
        self._config_errors: dict[SampleValue, ConfigError] = {}

    def blocks(self, known: Summary = UNKNOWN) -> Generator[BlockValues, None, None]:
        """Yield the values, a block of samples at a time. A footer is compared with `known`."""
        try:
            shard = self._format.open(self._storage, self._url, known)
        except DataError as error:
            self._tolerate(error)
            return
        with contextlib.closing(read_blocks(shard, self._options)) as blocks:
            for block in blocks:
                if not isinstance(block, CorruptPart):
                    yield self._compute(block)
                    continue
                self._tolerate(block.error)
                if block.samples:
                    yield dict.fromkeys(self._values, Values.missing(block.samples))
        for value, config_error in self._config_errors.items():
            if value in self._never_found:
                raise config_error

    def _needed_fields(self, stored: tuple[str, ...]) -> list[str]:
        needed = {field for value in self._values for field in value.fields(stored, self._format)}
        return [field for field in stored if field in needed]

    def _compute(self, block: SampleBlock) -> BlockValues:
        limits = self._storage.limits
        groups = []
        for positions, columns in self._format.group_by_fields(block.table, self._options, limits):
            if isinstance(columns, DataError):
                self._tolerate(columns)
            else:
                group = FieldBlock(columns, block.ids[positions], self._format, limits)
                groups.append((positions, self._compute_group(group)))

        computed = {}
        for value in self._values:
            parts = [(positions, of_group[value]) for positions, of_group in groups]
            results = _in_block_order(parts, len(block.ids))
            if results.has_errors():
                results = self._without_errors(value, results, block)
            if value in self._never_found and not results.all_missing():
                self._never_found.remove(value)
            computed[value] = results
        return computed

    def _compute_group(self, group: FieldBlock) -> BlockValues:
        from_files = [value for value in self._values if value.file_folders]
        computed = compute_from_files(from_files, group, self._storage) if from_files else {}
        stored = [value for value in self._values if not value.file_folders]
        return computed | {value: value.compute(group) for value in stored}

    def _without_errors(self, value: SampleValue, results: Values, block: SampleBlock) -> Values:
        """Raise the errors among some results, or replace them with None."""
        entries = results.to_list()
        for position, entry in enumerate(entries):
            if isinstance(entry, ConfigError):
                self._config_errors[value] = entry
                entries[position] = None
            elif isinstance(entry, DataError):
                key = self._key_for_messages(block, position)
                self._storage.config.tolerate(corrupt_value_error(key, value, entry))
                entries[position] = None
        return Values(entries)

    def _key_for_messages(self, block: SampleBlock, position: int) -> str:
        keys = block.table.keys(slice(position, position + 1))
        if keys and self._format.stores_keys:
            return keys[0]
        return f"{row_key_prefix(self._url)}{block.ids[position]}"

    def _tolerate(self, error: DataError) -> None:
        """Raise an error from reading, or warn of it if `on_error` says to go on."""
        self._storage.config.tolerate(error)
        address = urls.redact_url(self._url)
        self._storage.monitor.damaged(address, DataError(f"shard {address}: {error}"))


def _in_block_order(parts: list[tuple[Ints, Values]], count: int) -> Values:
    """Put the results of a block's groups together. A sample that is in no group gets None."""
    if len(parts) == 1 and len(parts[0][0]) == count:
        return parts[0][1]
    merged = np.full(count, None, object)
    for positions, results in parts:
        merged[positions] = objects(results.to_list())
    return Values(merged.tolist())
