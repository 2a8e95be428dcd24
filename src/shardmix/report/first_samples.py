"""Reads the first few samples of a subset or of one of its joins, as a mix is built."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.first_fields import outline_of
from shardmix.catalog.outlines import Outline, Unanswered, ValueOutline
from shardmix.catalog.selecting.selection import Selection
from shardmix.catalog.selecting.values.stored import KeyColumn
from shardmix.catalog.shard_start import glance_at_fields, outlined_start, read_start
from shardmix.config.settings import Settings
from shardmix.errors import DataError, errors_at
from shardmix.formats.base import ShardFormat
from shardmix.read.fields import KEY, Column, FieldPicker, read_field
from shardmix.storage.loose_files import open_folders, with_named_files
from shardmix.storage.storage import Storage

FIRST_SHARDS = 4  # are read at most, where they are tiny or corrupt
KEPT_GLANCES = 8
LOOKED_AT = 2000  # samples in which a picked field must occur

# Reading ends with the most samples or the most bytes, or once it has enough of both.
MOST_SAMPLES = 16
MOST_BYTES = 2**25
ENOUGH_SAMPLES = 4
ENOUGH_BYTES = 2**21

_MOST_EMPTY = 256  # samples with none of the wanted fields, which are not counted
# Of the samples that are passed on the way to the selected ones.
_MOST_PASSED = 4096
_MOST_PASSED_BYTES = 2**23


# Some samples of a shard, each with its index, its key and its fields.
_Start = Generator[tuple[int, str | None, Mapping[str, Any]], None, None]


class FirstShard(NamedTuple):
    """A shard whose first samples stand for a subset."""

    url: str
    description: str
    partition: Mapping[str, Any]  # the columns that its folders' names give
    selected: Sequence[int] | None = None  # its first samples that are in use, unless all are
    find_outline: Callable[[Storage], Outline | None] = lambda storage: None


class StoredSample(NamedTuple):
    """A sample as it is stored, before any decoding."""

    key: str | None  # None for a row without a key column
    values: dict[Column, Any]  # as a batch's reader gives them, or their outlines
    is_selected: bool


def first_shards(catalog: Catalog, selection: Selection | None = None) -> list[FirstShard]:
    """Return the shards that hold the first samples of a catalog, or of a selection from it."""

    def first_shard(number: int, selected: list[int] | None = None) -> FirstShard:
        partition = catalog.partitions.of_shard(number)
        find_outline = functools.partial(outline_of, catalog, number)
        description = catalog.describe_shard(number)
        return FirstShard(catalog.url(number), description, partition, selected, find_outline)

    parts = []
    if selection:  # both sides of a hold-out go by the same samples, and so get the same kinds
        division = selection.division
        parts = list((division.undivided if division else selection.by_value).values())
    if all(part.is_whole for part in parts):
        filled = np.flatnonzero(catalog.rows["count"] > 0)
        return list(map(first_shard, filled[:FIRST_SHARDS].tolist()))
    lowest = np.concatenate([part.lowest(MOST_SAMPLES) for part in parts])
    shards, indexes = catalog.locate(np.unique(lowest)[:MOST_SAMPLES])
    return [
        first_shard(shard, indexes[shards == shard].tolist())
        for shard in np.unique(shards)[:FIRST_SHARDS].tolist()
    ]


class FirstSamples:
    """The start of some shards. Field names are cheap, and values are read only on request.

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
        self.format = shard_format
        self.shards = shards
        self._storage = storage
        subset_settings = settings.subsets[subset]
        source = subset_settings.join[join] if join else subset_settings
        self._key = source.key
        self._folders = open_folders(source.file_folders, storage)
        self._has_stored_keys = shard_format.stores_keys and not self._key
        self._needs_keys = bool(subset_settings.join)  # to find partners
        self._glanced: list[dict[str, Any]] = []
        self._glances = self._glance()

    def close(self) -> None:
        self._glances.close()

    def glances(self) -> Iterator[dict[str, Any]]:
        """Yield the first shard's samples, whose values may be empty.

        The first few are kept, so that a second pass need not read them again.
        """
        yield from self._glanced.copy()
        for fields in self._glances:
            if len(self._glanced) < KEPT_GLANCES:
                self._glanced.append(fields)
            yield fields

    def _glance(self) -> Generator[dict[str, Any], None, None]:
        """Go through the first shard that has a whole sample."""
        for shard in self.shards:
            outline = shard.find_outline(self._storage)
            samples = glance_at_fields(self.format, self._storage, shard.url, outline)
            try:
                with errors_at(shard.description), contextlib.closing(samples):
                    for fields in samples:
                        of_files = [field for field in fields if field in self._folders]
                        yield {**shard.partition, **fields, **dict.fromkeys(of_files, b"")}
            except DataError:
                if self._glanced or shard is self.shards[-1]:
                    raise
            if self._glanced:
                return

    def named(self, fields: Mapping[str, Any]) -> dict[Column, Any]:
        """Return a sample's picked fields, under the columns by which a batch knows them."""
        columns = [column for column in self.picker.columns(tuple(fields)) if column.name != KEY]
        return {
            column._replace(field=self.picker.prefix + column.field): fields[column.field]
            for column in columns
        }

    def read(
        self, wanted: Collection[str], can_use: Callable[[Column, ValueOutline], bool]
    ) -> list[StoredSample]:
        """Return the first few samples, with at least the fields that have the `wanted` names.

        Where the selected samples lie too far into their shards, others stand in for them.

        Args:
            wanted: Names in the batch.
            can_use: Tells whether an outline will do in place of a field's value. If all do, no
                shard is read.
        """
        with contextlib.suppress(Unanswered):
            samples = self._collect(functools.partial(self._outlined_samples, wanted))
            if all(can_use(*field) for sample in samples for field in sample.values.items()):
                return samples
        return self._collect(functools.partial(self._stored_samples, wanted))

    def _collect(self, start_of: Callable[[FirstShard], _Start]) -> list[StoredSample]:
        tally = _Tally()
        for shard in self.shards:
            samples = self._samples_of(shard, start_of(shard))
            with (
                contextlib.suppress(DataError),
                errors_at(shard.description),
                contextlib.closing(samples),
            ):
                for sample in itertools.islice(samples, _MOST_PASSED):
                    tally.add(sample)
                    if tally.is_complete():
                        return tally.selected or tally.others
            if len(tally.selected) >= ENOUGH_SAMPLES:
                break
        return tally.selected or tally.others

    def _samples_of(self, shard: FirstShard, start: _Start) -> Generator[StoredSample, None, None]:
        with contextlib.closing(start):
            for index, key, fields in start:
                usable = {
                    column: value
                    for column, value in itertools.starmap(read_field, self.named(fields).items())
                    if value is not None and not isinstance(value, DataError)
                }
                yield StoredSample(key, usable, shard.selected is None or index in shard.selected)
                if shard.selected and index >= shard.selected[-1]:
                    return

    def _stored_samples(self, wanted: Collection[str], shard: FirstShard) -> _Start:
        pick_columns = functools.partial(self._fields_named, {*wanted, KEY})
        first_needed = shard.selected[0] if shard.selected else 0
        samples = read_start(self.format, self._storage, shard.url, pick_columns, first_needed)
        with contextlib.closing(samples):
            for passed, (index, (stored_key, fields)) in enumerate(samples):
                key = stored_key if self._has_stored_keys else self._key_in(fields)
                if self._folders:
                    # Each file is a request, so those of most samples on the way are left out.
                    is_used = passed < MOST_SAMPLES or not shard.selected or index in shard.selected
                    read = self._fields_named(wanted, tuple(fields)) if is_used else []
                    unread = dict.fromkeys(field for field in self._folders if field not in read)
                    fields = with_named_files(fields | unread, self._folders)
                yield index, key, fields

    def _outlined_samples(self, wanted: Collection[str], shard: FirstShard) -> _Start:
        if self._folders:  # an outline has only the names of those files
            raise Unanswered
        outline = shard.find_outline(self._storage)
        needs_key_column = bool(self._needs_keys and self._key)
        if outline and needs_key_column and outline.key != self._key:
            raise Unanswered
        if needs_key_column and self.format.stores_keys:  # an outline has the names of the files
            raise Unanswered

        def pick_columns(stored: tuple[str, ...]) -> list[str]:
            fields = self._fields_named(wanted, stored)
            if self._key in stored and not fields:  # reading would yield rows with only a key
                raise Unanswered
            # Reading takes the key along. Where that is also a field, it counts as a value.
            columns = self.picker.columns(stored)
            if any(column.field == self._key and column.name != KEY for column in columns):
                return self._fields_named({*wanted, KEY}, stored)
            return fields

        first_needed = shard.selected[0] if shard.selected else 0
        has_keys = self._has_stored_keys or needs_key_column
        for index, key, values in outlined_start(self.format, outline, pick_columns, first_needed):
            yield index, key if has_keys else None, values

    def _fields_named(self, names: Collection[str], stored: tuple[str, ...]) -> list[str]:
        """Return those of the `stored` fields that have one of some names in the batch."""
        columns = self.picker.columns(stored)
        return list(dict.fromkeys(column.field for column in columns if column.name in names))

    def _key_in(self, fields: Mapping[str, Any]) -> str | None:
        """Return what the setting `key` names in a sample as text, if there is such a value."""
        if not self._key:
            return None
        key = KeyColumn(self._key).of_sample(fields, self.format, self._storage.limits)
        return key if isinstance(key, str) else None


class _Tally:
    """Collects the first samples, and tells when to stop reading."""

    def __init__(self) -> None:
        self.selected: list[StoredSample] = []
        self.others: list[StoredSample] = []
        self._selected_bytes = 0
        self._passed_bytes = 0
        self._empty = 0

    def add(self, sample: StoredSample) -> None:
        if not sample.values and self._empty < _MOST_EMPTY:  # as with a column that few rows fill
            self._empty += 1
            return
        size = bytes_in(list(sample.values.values()))
        if sample.is_selected:
            self.selected.append(sample)
            self._selected_bytes += size
        else:
            self.others = [*self.others, sample][:MOST_SAMPLES]
            self._passed_bytes += size

    def is_complete(self) -> bool:
        if self._selected_bytes >= MOST_BYTES or self._passed_bytes >= _MOST_PASSED_BYTES:
            return True
        if len(self.selected) < ENOUGH_SAMPLES:
            return False
        if len(self.selected) == MOST_SAMPLES or self._selected_bytes >= ENOUGH_BYTES:
            return True
        return all(map(_is_one_jpeg, self.selected))


def _is_one_jpeg(sample: StoredSample) -> bool:
    """Tell whether a sample is a JPEG with only notes beside it. A few such leave no doubt."""
    notes = ("txt", "json", "cls")
    files = [
        value
        for column, value in sample.values.items()
        if column.field.rpartition(".")[2] not in notes
    ]
    return len(files) == 1 and is_jpeg(files[0])


def is_jpeg(value: Any) -> bool:
    if type(value) is ValueOutline:
        return value.is_jpeg
    return type(value) is bytes and value.startswith(b"\xff\xd8")


def bytes_in(value: Any) -> int:
    """Return the size of a value, or of the one that an outline stands for."""
    if type(value) is list:
        return sum(map(bytes_in, value))
    return len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 8)
