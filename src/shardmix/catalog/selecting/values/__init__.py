"""Per-sample values that selections and joins go by, gathered once and kept in the index.

A path names a value: ``__key__``, a column or a small field such as ``cls``, a key inside one such as ``json.lang``,
or ``__size__`` for the [height, width] in the header of the sample's first image.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.indexing import index_cache, shared_index
from shardmix.catalog.indexing.indexes import open_index
from shardmix.catalog.selecting.keys import key_texts
from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.values.paths import (
    LONGEST_TEXT,
    BinaryField,
    split_path,
    usable,
    value_in_files,
    value_in_row,
)
from shardmix.catalog.selecting.values.value_files import decode, encode, suffix
from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.formats.base import (
    UNKNOWN,
    ColumnFormat,
    Rows,
    RowShard,
    ShardFormat,
    Summary,
    row_key_prefix,
)
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import objects, runs
from shardmix.util.images import header_size, holds_image, is_image
from shardmix.util.nesting import inside
from shardmix.util.text import describe_error, printable

KEY, IMAGE_SIZE = "__key__", "__size__"
_KEY_COLUMN = f"{KEY}="  # and a column's name: the path under which its values are kept as keys
_DERIVED_AT_ONCE = 128  # samples
_PIECE_BYTES, _PIECE_ROWS = 2**22, 2**16  # the most of a shard's columns that is looked at together


class Derived(str):
    """The path of a value that is worked out from the first of some fields that a sample has.

    `compute` gets those of many samples at once, and gives a value or a `DataError` for each. Choices that are `nested`
    may go on to keys inside a field.
    """

    choices: list[str]
    compute: Callable[[list[Any]], list[Any]]
    nested: bool

    def __new__(
        cls, path: str, choices: list[str], compute: Callable[[list[Any]], list[Any]], nested: bool
    ) -> "Derived":
        own = super().__new__(cls, path)
        own.choices, own.compute, own.nested = choices, compute, nested
        return own

    def __reduce__(self) -> tuple[Any, ...]:
        return Derived, (str(self), self.choices, self.compute, self.nested)

    def chosen(self, fields: Container[str], has_rows: bool) -> list[str]:
        """The first choice that is among the fields, as `split_path` gives it."""
        found = (
            split_path(choice, fields, str if has_rows else str.lower) for choice in self.choices
        )
        return next((names for names in found if names and (self.nested or len(names) == 1)), [])

    def source_in(self, fields: Mapping[str, Any], has_rows: bool) -> Any:
        names = self.chosen(fields, has_rows)
        return inside(fields[names[0]], names[1:]) if names else None

    def sources_in(self, rows: Rows, fields: Container[str]) -> list[Any]:
        """Return `source_in` each of some decoded rows, which have these columns."""
        names = self.chosen(fields, has_rows=True)
        if not names:
            return [None] * len(rows)
        return [inside(value, names[1:]) for value in rows.values(names[0], compact=True)]

    @property
    def reads(self) -> list[str]:
        """All stored fields that the value may be worked out from."""
        return self.choices

    def values(self, sources: list[Any], keys: Sequence[str], storage: Storage) -> list[Any]:
        """None where the source is. Where damage is tolerated, also where that is damaged."""
        found: list[Any] = [source if isinstance(source, DataError) else None for source in sources]
        places = [
            place for place, source in enumerate(sources) if not (source is None or found[place])
        ]
        for place, value in zip(places, self.compute([sources[place] for place in places])):
            found[place] = value
        for place, value in enumerate(found):
            if isinstance(value, DataError):
                storage.config.tolerate(damaged_field(keys[place], self.choices, value))
                found[place] = None
        return found


def damaged_field(key: str, choices: list[str], problem: object) -> DataError:
    """The error for a sample from whose field no value can be derived."""
    place = f"sample {printable(key)!r}, {printable(';'.join(choices))}"
    return DataError(f"{place}: {problem}. To leave such samples out, set on_error: substitute")


class Measure(NamedTuple):
    """Something that is worked out from values, such as whether they meet a condition."""

    paths: tuple[str, ...]
    compute: Callable[
        ..., NDArray[Any]
    ]  # from the `Values` of each path to an entry for each sample


def as_stored(path: str, key_column: str | None) -> str:
    """The path under which a value is gathered and kept. The keys of rows depend on a setting."""
    return _KEY_COLUMN + key_column if path == KEY and key_column else path


def as_they_are(path: str) -> Measure:
    return Measure((path,), lambda values: values.mapped(objects))


def _value_in_row(path: str, row: Mapping[str, Any]) -> Any:
    """Return the value at any path but `KEY`, or None where the row lacks it."""
    if path.startswith(_KEY_COLUMN):
        return key_texts([row.get(path.removeprefix(_KEY_COLUMN))])[0]
    if path == IMAGE_SIZE:
        return _image_size(data for name, data in row.items() if holds_image(name, data))
    return value_in_row(path, row)


def _image_size(images: Iterator[bytes]) -> list[int] | None:
    try:
        return next(map(header_size, images), None)
    except (ValueError, OSError, RecursionError) as error:
        raise DataError(
            f"its image is damaged, or of an unknown format ({describe_error(error)})"
        ) from None


def _value_or_none(
    storage: Storage, path: str, key: str, fields: Mapping[str, Any], parsed: dict[str, Any] | None
) -> Any:
    """Return the value at a path. Where damage is tolerated, a value that cannot be read is a lacking one.

    `parsed` keeps the files of a tar's sample for other paths. It is None for a row, whose fields are values already.
    """
    if path == KEY:
        return key
    try:
        if parsed is None:
            return _value_in_row(path, fields)
        if path == IMAGE_SIZE:
            return _image_size(data for name, data in fields.items() if is_image(name))
        return value_in_files(path, fields, parsed, storage.limits)
    except DataError as error:
        storage.config.tolerate(
            DataError(f"sample {printable(key)!r}: {path} cannot be read, as {error}")
        )
        return None


def _not_a_value(path: str, field: str) -> ConfigError:
    return ConfigError(
        f"{printable(path)} cannot be a value, since the field {printable(field)!r} is neither text nor JSON. Use a "
        "small field or a key inside JSON, such as json.height"
    )


def gather(
    storage: Storage, shard_format: ShardFormat, url: str, paths: Sequence[str]
) -> dict[str, list[Any]]:
    """Read a shard once for all paths."""
    found: dict[str, list[Any]] = {path: [] for path in paths}
    if isinstance(shard_format, ColumnFormat):
        for piece in _from_columns(storage, shard_format, url, paths):
            for path, column in found.items():
                column += piece[path].mapped(objects).tolist()
        return found

    waiting: list[tuple[str, Mapping[str, Any]]] = []  # for their derived values
    derived = [path for path in found if isinstance(path, Derived)]
    binary_fields: dict[str, str] = {}  # by the paths that have led to one

    def derive() -> None:
        keys, samples = [key for key, _ in waiting], [fields for _, fields in waiting]
        waiting.clear()
        for path in derived:
            found[path] += path.values(
                [path.source_in(own, shard_format.has_rows) for own in samples], keys, storage
            )

    def visit(key: str, fields: dict[str, Any] | DataError) -> None:
        if isinstance(fields, DataError):
            _read_past(storage, url, fields)
            fields = {}
        parsed: dict[str, Any] | None = None if shard_format.has_rows else {}
        for path, column in found.items():
            if isinstance(path, Derived):
                continue
            try:
                column.append(_value_or_none(storage, path, key, fields, parsed))
            except BinaryField as field:
                binary_fields[path] = str(field)
                column.append(None)
        if derived:
            waiting.append((key, fields))
            if len(waiting) == _DERIVED_AT_ONCE:
                derive()

    try:  # indexing checks a shard more closely than a scan does
        summary, _ = shard_format.build_index(
            storage, url, Stat(-1, ""), visit, values=set(paths) != {KEY}
        )
        if summary.damage:
            raise DataError(summary.damage)
    except DataError as damage:
        storage.config.tolerate(damage)
    derive()
    for path, field in binary_fields.items():
        if found[path].count(None) == len(
            found[path]
        ):  # or else the path names a field that only some samples have
            raise _not_a_value(path, field)
    return found


def _from_columns(
    storage: Storage,
    shard_format: ColumnFormat,
    url: str,
    paths: Sequence[str],
    known: Summary = UNKNOWN,
) -> Iterator[dict[str, Values]]:
    """A shard's values a piece at a time, for which only their columns are read."""

    def of_path(path: str, rows: Rows, first: int) -> Values:
        names = split_path(path, fields)
        if isinstance(path, Derived):
            sources = path.sources_in(rows, fields)
            keys = [f"{prefix}{number}" for number in range(first, first + len(rows))]
            return Values(path.values(sources, keys, storage))
        if path == IMAGE_SIZE:
            samples = [dict(zip(fields, row)) for row in zip(*map(rows.values, fields))]
            keys = [f"{prefix}{number}" for number in range(first, first + len(rows))]
            return Values(
                [_value_or_none(storage, path, key, own, None) for key, own in zip(keys, samples)]
            )
        if path.startswith(_KEY_COLUMN) and (column := path.removeprefix(_KEY_COLUMN)) in fields:
            return Values(key_texts(rows.values(column)))
        if not names:
            return Values(np.full(len(rows), np.nan))
        looks_inside = (
            len(names) > 1 and names[1] != "path"
        )  # which the files of Hugging Face's datasets do have
        if looks_inside and any(
            holds_image(names[0], value) for value in rows.values(names[0], slice(1))
        ):
            raise _not_a_value(path, names[0])
        distinct, codes = shard_format.numbers_or_codes(rows, names)  # type: ignore[misc, arg-type]
        if codes is not None and not (
            set(map(type, distinct)) == {str} and max(map(len, distinct)) <= LONGEST_TEXT
        ):
            distinct = list(map(usable, distinct))
        return Values(distinct, codes)

    first, prefix = 0, row_key_prefix(url)
    try:
        shard = shard_format.open(storage, url, known)
        stored = (
            own
            for path in paths
            for own in getattr(path, "reads", [path.removeprefix(_KEY_COLUMN)])
        )
        named = {name for path in stored for name in split_path(path, shard.fields)[:1]}
        fields = [field for field in shard.fields if field in named or IMAGE_SIZE in paths]
        if not fields:
            yield dict.fromkeys(paths, Values(np.full(shard.summary.samples, np.nan)))
        for rows in in_pieces(shard, fields, functools.partial(_read_past, storage, url)):
            if isinstance(rows, int):
                yield dict.fromkeys(paths, Values([None] * rows))
            else:
                yield {path: of_path(path, rows, first) for path in paths}
            first += rows if isinstance(rows, int) else len(rows)
    except DataError as damage:
        _read_past(storage, url, damage)


def _read_past(storage: Storage, url: str, damage: DataError) -> None:
    storage.config.tolerate(damage)
    storage.monitor.damaged(
        urls.redact_url(url), DataError(f"shard {urls.redact_url(url)}: {damage}")
    )


def in_pieces(
    shard: RowShard, fields: Sequence[str], on_damage: Callable[[DataError], None]
) -> Iterator[Rows | int]:
    """Some columns of a whole shard, a few megabytes at a time. A number stands for so many rows that are damaged."""
    piece_rows = max(1, min(_PIECE_ROWS, int(_PIECE_BYTES / max(1.0, shard.row_bytes(fields)[1]))))

    def read(groups: range) -> Iterator[Rows | int]:
        left = int(shard.group_starts[groups.stop] - shard.group_starts[groups.start])
        given = False
        try:
            for rows in shard.read(groups, fields, piece_rows):
                left, given = left - len(rows), True
                yield rows
        except DataError as damage:
            if (
                len(groups) > 1 and not given
            ):  # so that the others are not lost with the damaged one
                yield from itertools.chain.from_iterable(
                    read(range(group, group + 1)) for group in groups
                )
                return
            on_damage(damage)
            yield max(0, left)

    for first, count in zip(*runs(shard.group_starts[:-1] // piece_rows)) if fields else ():
        yield from read(range(first, first + count))


def _through_cache(
    storage: Storage, shard_format: ShardFormat, url: str, paths: Sequence[str]
) -> dict[str, Any]:
    """A shard's values from the user's cache. The first that is missing there has all of them gathered."""
    gathered = functools.cache(lambda: gather(storage, shard_format, url, paths))
    if urls.is_pipe(url):
        return gathered()
    version = [*storage.stat(url), storage.config.tolerant]

    def column(path: str) -> list[Any] | None:
        file = index_cache.path_of(storage, shard_format, url, suffix(path))
        unpack = functools.partial(
            decode, path=path, version_of_shard=version, shard_format=shard_format
        )
        return index_cache.load_or_make(
            file,
            lambda: unpack(storage.find(file)),
            lambda: encode(gathered()[path], path, version),
            unpack,
        )

    return {path: column(path) for path in paths}


def _known(catalog: Catalog, shard: int, storage: Storage, path: str) -> list[Any] | None:
    """A path's values if the shard need not be read for them."""
    url, row, origin = catalog.url(shard), catalog.rows[shard], catalog.origin(shard)
    if (
        path == KEY
        and not catalog.format.has_rows
        and origin.offsets in ("index", "cache")
        and not row["compressed"]
    ):
        return open_index(catalog, shard, storage).offsets.keys()
    quicker_to_read = catalog.groups and urls.is_local(url) and not isinstance(path, Derived)
    if origin.offsets == "index" and not quicker_to_read:
        data = storage.find(shared_index.part_file(origin.place, int(row["part"]), suffix(path)))
        return decode(data, path, int(row["mark"]), catalog.format)
    return None


def _pieces(
    catalog: Catalog, shard: int, storage: Storage, paths: Sequence[str]
) -> Generator[dict[str, Values], None, None]:
    """A shard's values: from its index, else from the user's cache, else from the shard."""
    url, row = catalog.url(shard), catalog.rows[shard]
    found: dict[str, Any] = {path: _known(catalog, shard, storage, path) for path in paths}
    missing = [path for path, column in found.items() if column is None]
    if (
        missing
        and isinstance(catalog.format, ColumnFormat)
        and not any(isinstance(own, Derived) for own in paths)
    ):
        yield from _from_columns(storage, catalog.format, url, paths, catalog.summary(shard))
        return
    found |= _through_cache(storage, catalog.format, url, missing) if missing else {}
    count = min(map(len, found.values()), default=int(row["count"]))
    for first in range(0, count, _PIECE_ROWS):
        piece = {
            path: column[first : min(count, first + _PIECE_ROWS)] for path, column in found.items()
        }
        yield {
            path: Values(own) if path.startswith((KEY, IMAGE_SIZE)) else Values.of(own)
            for path, own in piece.items()
        }


def _in_partition(partition: Mapping[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """Return the values that a shard's folders give to its rows. These are never kept, since files may move."""
    found = {}
    for path in paths:
        if not isinstance(path, Derived):
            found[path] = _value_in_row(path, partition)
        elif (source := path.source_in(partition, has_rows=True)) is not None:
            found[path] = usable(path.compute([source])[0])
    return found


def measured(
    catalog: Catalog, shard: int, storage: Storage, measures: Sequence[Measure]
) -> tuple[list[NDArray[Any]], int]:
    """Each measure for all samples that the catalog counts in a shard, and how many at its end lie behind damage."""
    count, found = int(catalog.rows["count"][shard]), 0
    paths = {path: as_stored(path, catalog.key) for measure in measures for path in measure.paths}
    numbered = KEY in paths and catalog.has_numbered_keys  # such keys are stored nowhere
    if numbered:
        del paths[KEY]
    prefix, results = (
        catalog.key_prefix(shard) if numbered else "",
        [list[NDArray[Any]]() for _ in measures],
    )
    defaults = _in_partition(catalog.partitions.of_shard(shard), paths.values())

    def add(piece: Mapping[str, Values], samples: int) -> None:
        values = {
            path: piece[stored].with_default(defaults.get(stored)) for path, stored in paths.items()
        }
        values |= (
            {KEY: Values([f"{prefix}{row}" for row in range(found, found + samples)])}
            if numbered
            else {}
        )
        for measure, own in zip(measures, results):
            own.append(measure.compute(*(values[path] for path in measure.paths)))

    with errors_at(catalog.describe_shard(shard)):
        with contextlib.closing(_pieces(catalog, shard, storage, list(paths.values()))) as pieces:
            for piece in pieces:
                samples = (
                    len(next(iter(piece.values()))) if piece else min(_PIECE_ROWS, count - found)
                )
                add(piece, samples)
                found += samples
        if found != count:
            storage.config.tolerate(catalog.wrong_count(shard, found))
    unreached = max(0, count - found)
    if unreached or not found:
        add(dict.fromkeys(paths.values(), Values([None] * unreached)), unreached)
    return [np.concatenate(own)[:count] for own in results], unreached


def keys_of(catalog: Catalog, shard: int, storage: Storage) -> list[Any]:
    """The keys of a shard's samples, with None for those that cannot be read."""
    return measured(catalog, shard, storage, [as_they_are(KEY)])[0][0].tolist()
