"""Reads the first few samples of a subset or of one of its joins, as a mix is built."""

import contextlib
import itertools
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.indexing.shard_start import read_start
from shardmix.catalog.selecting.keys import key_texts
from shardmix.catalog.selecting.selection import Selection
from shardmix.config.settings import Settings
from shardmix.errors import DataError, errors_at
from shardmix.formats.base import ShardFormat
from shardmix.read.fields import KEY, Column, FieldPicker
from shardmix.storage.storage import Storage

FIRST_SHARDS = 4  # are read at most, where they are tiny or damaged
KEPT_GLANCES = 8
_MOST_SAMPLES, _ENOUGH_SAMPLES = 16, 4
_ENOUGH_BYTES, _MOST_BYTES = 2**21, 2**25
_MOST_EMPTY = 256  # samples with none of the wanted fields, which are not counted
_MOST_PASSED, _MOST_PASSED_BYTES = (
    4096,
    2**23,
)  # of the samples that are read on the way to the selected ones


class FirstShard(NamedTuple):
    """A shard whose first samples stand for a subset."""

    url: str
    description: str
    partition: Mapping[str, Any]  # the columns that its folders' names give
    selected: Sequence[int] | None = (
        None  # the places of its first samples that are in use, unless all are
    )


class StoredSample(NamedTuple):
    key: str | None  # None for a row without a key column
    values: dict[Column, Any]  # as a batch's reader gives them
    is_selected: bool


def first_shards(catalog: Catalog, selection: Selection | None = None) -> list[FirstShard]:
    """Return the shards that hold a catalog's first samples, or the first of a selection from it."""

    def first_shard(number: int, selected: list[int] | None = None) -> FirstShard:
        partition = catalog.partitions.of_shard(number)
        return FirstShard(catalog.url(number), catalog.describe_shard(number), partition, selected)

    numbers = (
        [chosen.samples for chosen in selection.by_value.values() if chosen.samples is not None]
        if selection
        else []
    )
    if not numbers:
        return [
            first_shard(number)
            for number in np.flatnonzero(catalog.rows["count"] > 0)[:FIRST_SHARDS].tolist()
        ]
    heads = np.concatenate(list(map(_lowest, numbers))).astype(np.int64)
    shards, places = catalog.locate(np.unique(heads)[:_MOST_SAMPLES])
    return [
        first_shard(shard, places[shards == shard].tolist())
        for shard in np.unique(shards)[:FIRST_SHARDS].tolist()
    ]


def _lowest(samples: NDArray[Any]) -> NDArray[Any]:
    """Batches by length reorder a selection, so its first samples need not be at its start."""
    return (
        samples
        if len(samples) <= _MOST_SAMPLES
        else np.partition(samples, _MOST_SAMPLES)[:_MOST_SAMPLES]
    )


class FirstSamples:
    """The start of some shards. Their fields' names are cheap, and their values are read only on request.

    How much is read depends on the data alone, so every rank sees the same, wherever the data lies.
    """

    def __init__(
        self,
        settings: Settings,
        subset: str,
        join: str | None,
        shard_format: ShardFormat,
        shards: Sequence[FirstShard],
        storage: Storage,
    ) -> None:
        self.picker = FieldPicker(settings, subset, join, shard_format)
        self.format, self.shards, self._storage = shard_format, shards, storage
        self._glanced: list[dict[str, Any]] = []
        self._glances = self._glance()

    def close(self) -> None:
        self._glances.close()

    def glances(self) -> Iterator[dict[str, Any]]:
        """Yield the first shard's samples, whose values may be empty. A second pass gets the first few for free."""
        yield from self._glanced.copy()
        for fields in self._glances:
            if len(self._glanced) < KEPT_GLANCES:
                self._glanced.append(fields)
            yield fields

    def _glance(self) -> Generator[dict[str, Any], None, None]:
        """Go through the first shard that has a whole sample."""
        for shard in self.shards:
            samples = self.format.glance(self._storage, shard.url)
            try:
                with errors_at(shard.description), contextlib.closing(samples):
                    for _, fields in samples:
                        yield {**shard.partition, **fields}
            except DataError:
                if self._glanced or shard is self.shards[-1]:
                    raise
            if self._glanced:
                return

    def named(self, fields: Mapping[str, Any]) -> dict[Column, Any]:
        """Return the picked ones of a sample's fields, under the columns by which a batch knows them."""
        columns = [column for column in self.picker.columns(tuple(fields)) if column.name != KEY]
        return {
            column._replace(field=self.picker.prefix + column.field): fields[column.field]
            for column in columns
        }

    def read(self, wanted: Collection[str]) -> list[StoredSample]:
        """Return the first few samples. Of a format with columns, only those with the `wanted` names are read.

        Where the selected samples lie too far into their shards, others stand in for them.
        """
        selected: list[StoredSample] = []
        others: list[StoredSample] = []
        size = passed_size = empty = 0
        for shard in self.shards:
            samples = self._samples_of(shard, wanted)
            with (
                contextlib.suppress(DataError),
                errors_at(shard.description),
                contextlib.closing(samples),
            ):
                for sample in itertools.islice(samples, _MOST_PASSED):
                    if (
                        not sample.values and empty < _MOST_EMPTY
                    ):  # as in a column that few rows fill
                        empty += 1
                        continue
                    sample_size = _bytes_in(list(sample.values.values()))
                    if sample.is_selected:
                        selected.append(sample)
                        size += sample_size
                    else:
                        others = [*others, sample][:_MOST_SAMPLES]
                        passed_size += sample_size
                    if (
                        size >= _MOST_BYTES
                        or passed_size >= _MOST_PASSED_BYTES
                        or _are_enough(selected, size)
                    ):
                        return selected or others
            if len(selected) >= _ENOUGH_SAMPLES:
                break
        return selected or others

    def _samples_of(
        self, shard: FirstShard, wanted: Collection[str]
    ) -> Generator[StoredSample, None, None]:
        def pick_columns(stored: tuple[str, ...]) -> list[str]:
            columns = self.picker.columns(stored)
            return list(
                dict.fromkeys(column.field for column in columns if column.name in (*wanted, KEY))
            )

        first_needed = shard.selected[0] if shard.selected else 0
        samples = read_start(self.format, self._storage, shard.url, pick_columns, first_needed)
        with contextlib.closing(samples):
            for place, (key, fields) in samples:
                if self.format.has_rows:
                    keys = [
                        fields[column.field]
                        for column in self.picker.columns(tuple(fields))
                        if column.name == KEY
                    ]
                    [key] = key_texts(keys) or [None]
                values = self.named(fields)
                usable = {
                    c: v
                    for c, v in values.items()
                    if v is not None and not isinstance(v, DataError)
                }
                yield StoredSample(key, usable, shard.selected is None or place in shard.selected)
                if shard.selected and place >= shard.selected[-1]:
                    return


def _are_enough(samples: list[StoredSample], size: int) -> bool:
    if len(samples) < _ENOUGH_SAMPLES:
        return False
    return len(samples) == _MOST_SAMPLES or size >= _ENOUGH_BYTES or all(map(_is_one_jpeg, samples))


def _is_one_jpeg(sample: StoredSample) -> bool:
    """Tell whether a sample is a JPEG with nothing but notes beside it. A few of those leave no doubt."""
    notes = ("txt", "json", "cls")
    files = [
        value
        for column, value in sample.values.items()
        if column.field.rpartition(".")[2] not in notes
    ]
    return len(files) == 1 and type(files[0]) is bytes and files[0].startswith(b"\xff\xd8")


def _bytes_in(value: Any) -> int:
    if type(value) is list:
        return sum(map(_bytes_in, value))
    return len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 8)
