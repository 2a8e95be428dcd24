"""Per-sample values that selections and joins go by, gathered once and kept in the index.

A path names a value: ``__key__``, a column or a small field such as ``cls``, a key inside one such as ``json.lang``,
or ``__size__`` for the [height, width] in the header of the sample's first image.
"""

import contextlib
import functools
import itertools
import json
import zlib
from collections.abc import Callable, Container, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog import index_cache, shared_index
from shardmix.catalog.catalog import Catalog
from shardmix.catalog.images import header_size, holds_image, is_image
from shardmix.catalog.indexes import open_index
from shardmix.catalog.keys import key_texts
from shardmix.catalog.value_arrays import Values
from shardmix.errors import DataError, errors_at
from shardmix.formats.base import UNKNOWN, ColumnFormat, Rows, RowShard, ShardFormat, Summary, row_key_prefix
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls
from shardmix.util.arrays import objects, runs
from shardmix.util.text import printable

VERSION = 1
KEY, IMAGE_SIZE = "__key__", "__size__"
_KEY_COLUMN = f"{KEY}="  # and a column's name: the path under which its values are kept as keys
INTEGER_EXTENSIONS = ("cls", "cls2", "index", "inx", "id")  # as webdataset has them
_LONGEST = 1000  # a longer text is content, not a label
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
        """The first choice that is among the fields, as `_split` gives it."""
        found = (_split(choice, fields, str if has_rows else str.lower) for choice in self.choices)
        return next((names for names in found if names and (self.nested or len(names) == 1)), [])

    def source_in(self, fields: Mapping[str, Any], has_rows: bool) -> Any:
        names = self.chosen(fields, has_rows)
        return _inside(fields[names[0]], names[1:]) if names else None

    def sources_in(self, rows: Rows, fields: Container[str]) -> list[Any]:
        """Return `source_in` each of some decoded rows, which have these columns."""
        names = self.chosen(fields, has_rows=True)
        if not names:
            return [None] * len(rows)
        return [_inside(value, names[1:]) for value in rows.values(names[0], compact=True)]

    @property
    def reads(self) -> list[str]:
        """All stored fields that the value may be worked out from."""
        return self.choices

    def values(self, sources: list[Any], keys: Sequence[str], storage: Storage) -> list[Any]:
        """None where the source is. Where damage is tolerated, also where that is damaged."""
        found: list[Any] = [source if isinstance(source, DataError) else None for source in sources]
        places = [place for place, source in enumerate(sources) if not (source is None or found[place])]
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
    compute: Callable[..., NDArray[Any]]  # from the `Values` of each path to an entry for each sample


def as_stored(path: str, key_column: str | None) -> str:
    """The path under which a value is gathered and kept. The keys of rows depend on a setting."""
    return _KEY_COLUMN + key_column if path == KEY and key_column else path


def as_they_are(path: str) -> Measure:
    return Measure((path,), lambda values: values.mapped(objects))


def suffix(path: str) -> str:
    return f"{digest(path)}.values"


def encode(found: list[Any], path: str, version_of_shard: object) -> bytes:
    return zlib.compress(
        json.dumps({"version": VERSION, "path": path, "of": version_of_shard, "values": found}).encode()
    )


def decode(data: bytes | None, path: str, version_of_shard: object, limit: int = 2**30) -> list[Any] | None:
    """The values in a file, or None if it is absent, damaged, or of another version of the shard."""
    try:
        unpacker = zlib.decompressobj()
        document = json.loads(unpacker.decompress(data or b"", limit))
        current = (document["version"], document["path"], document["of"]) == (VERSION, path, version_of_shard)
        return list(document["values"]) if current and unpacker.eof else None
    except (zlib.error, ValueError, KeyError, TypeError):
        return None


def _split(path: str, fields: Container[str], spelt: Callable[[str], str] = str) -> list[str]:
    """The field that a path starts with, which may have dots itself, and then the keys inside it. Empty for none."""
    parts = path.split(".")
    for end in range(len(parts), 0, -1):
        if (name := spelt(".".join(parts[:end]))) in fields:
            return [name, *parts[end:]]
    return []


def usable(value: Any) -> Any:
    """A value as selections see it and JSON holds it: a number, a truth value or a short text, or else None."""
    if value is None or isinstance(value, dict | list | tuple | bytes | DataError) or value != value:
        return None
    value = value if isinstance(value, int | float | str) else str(value)  # a date or a decimal
    return None if isinstance(value, str) and len(value) > _LONGEST else value


def _value(path: str, key: str, fields: Mapping[str, Any], parsed: dict[str, Any] | None) -> Any:
    """The value at a path, or None where the sample lacks it.

    `parsed` keeps the files of a tar's sample for other paths. It is None for a row, whose fields are values already.
    """
    if path == KEY:
        return key
    if path.startswith(_KEY_COLUMN):
        return key_texts([fields.get(path.removeprefix(_KEY_COLUMN))])[0]
    if path == IMAGE_SIZE:
        images = (
            data for name, data in fields.items() if (holds_image(name, data) if parsed is None else is_image(name))
        )
        return next(map(header_size, images), None)
    if not (names := _split(path, fields, str if parsed is None else str.lower)):
        return None
    name, *inner = names
    if parsed is not None and name not in parsed:
        kind, data = name.rpartition(".")[2], fields[name]
        is_json = kind in ("json", "jsn")
        parsed[name] = json.loads(data) if is_json else data.decode("utf-8-sig").strip()
        if kind in INTEGER_EXTENSIONS and parsed[name].removeprefix("-").isdecimal():
            parsed[name] = int(parsed[name])
    return usable(_inside((fields if parsed is None else parsed)[name], inner))


def _inside(value: Any, keys: list[str]) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _value_or_none(storage: Storage, path: str, key: str, fields: Mapping[str, Any], parsed: Any) -> Any:
    """Where damage is tolerated, a value that cannot be read is a lacking one."""
    try:
        return _value(path, key, fields, parsed)
    except (ValueError, OSError, RecursionError):
        storage.config.tolerate(DataError(f"sample {printable(key)!r}: {path} cannot be read, as its field is damaged"))
        return None


def gather(storage: Storage, shard_format: ShardFormat, url: str, paths: Sequence[str]) -> dict[str, list[Any]]:
    """Read a shard once for all paths."""
    found: dict[str, list[Any]] = {path: [] for path in paths}
    if isinstance(shard_format, ColumnFormat):
        for piece in _from_columns(storage, shard_format, url, paths):
            for path, column in found.items():
                column += piece[path].mapped(objects).tolist()
        return found

    waiting: list[tuple[str, Mapping[str, Any]]] = []  # for their derived values
    derived = [path for path in found if isinstance(path, Derived)]

    def derive() -> None:
        keys, samples = [key for key, _ in waiting], [fields for _, fields in waiting]
        waiting.clear()
        for path in derived:
            found[path] += path.values([path.source_in(own, shard_format.has_rows) for own in samples], keys, storage)

    def visit(key: str, fields: dict[str, Any] | DataError) -> None:
        if isinstance(fields, DataError):
            _read_past(storage, url, fields)
            fields = {}
        parsed: dict[str, Any] | None = None if shard_format.has_rows else {}
        for path, column in found.items():
            if not isinstance(path, Derived):
                column.append(_value_or_none(storage, path, key, fields, parsed))
        if derived:
            waiting.append((key, fields))
            if len(waiting) == _DERIVED_AT_ONCE:
                derive()

    try:  # indexing checks a shard more closely than a scan does
        summary, _ = shard_format.build_index(storage, url, Stat(-1, ""), visit, values=set(paths) != {KEY})
        if summary.damage:
            raise DataError(summary.damage)
    except DataError as damage:
        storage.config.tolerate(damage)
    derive()
    return found


def _from_columns(
    storage: Storage, shard_format: ColumnFormat, url: str, paths: Sequence[str], known: Summary = UNKNOWN
) -> Iterator[dict[str, Values]]:
    """A shard's values a piece at a time, for which only their columns are read."""

    def of_path(path: str, rows: Rows, first: int) -> Values:
        names = _split(path, fields)
        if isinstance(path, Derived):
            sources = path.sources_in(rows, fields)
            keys = [f"{prefix}{number}" for number in range(first, first + len(rows))]
            return Values(path.values(sources, keys, storage))
        if path == IMAGE_SIZE:
            samples = [dict(zip(fields, row)) for row in zip(*map(rows.values, fields))]
            keys = [f"{prefix}{number}" for number in range(first, first + len(rows))]
            return Values([_value_or_none(storage, path, key, own, None) for key, own in zip(keys, samples)])
        if path.startswith(_KEY_COLUMN) and (column := path.removeprefix(_KEY_COLUMN)) in fields:
            return Values(key_texts(rows.values(column)))
        if not names:
            return Values(np.full(len(rows), np.nan))
        distinct, codes = shard_format.numbers_or_codes(rows, names)
        if codes is not None and not (set(map(type, distinct)) == {str} and max(map(len, distinct)) <= _LONGEST):
            distinct = list(map(usable, distinct))
        return Values(distinct, codes)

    first, prefix = 0, row_key_prefix(url)
    try:
        shard = shard_format.open(storage, url, known)
        stored = (own for path in paths for own in getattr(path, "reads", [path.removeprefix(_KEY_COLUMN)]))
        named = {name for path in stored for name in _split(path, shard.fields)[:1]}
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
    storage.monitor.damaged(urls.redact_url(url), DataError(f"shard {urls.redact_url(url)}: {damage}"))


def in_pieces(shard: RowShard, fields: Sequence[str], on_damage: Callable[[DataError], None]) -> Iterator[Rows | int]:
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
            if len(groups) > 1 and not given:  # so that the others are not lost with the damaged one
                yield from itertools.chain.from_iterable(read(range(group, group + 1)) for group in groups)
                return
            on_damage(damage)
            yield max(0, left)

    for first, count in zip(*runs(shard.group_starts[:-1] // piece_rows)) if fields else ():
        yield from read(range(first, first + count))


def _through_cache(storage: Storage, shard_format: ShardFormat, url: str, paths: Sequence[str]) -> dict[str, Any]:
    """A shard's values from the user's cache. The first that is missing there has all of them gathered."""
    gathered = functools.cache(lambda: gather(storage, shard_format, url, paths))
    if urls.is_pipe(url):
        return gathered()
    version = [*storage.stat(url), storage.config.tolerant]

    def column(path: str) -> list[Any] | None:
        file = index_cache.path_of(storage, shard_format, url, suffix(path))
        return index_cache.load_or_make(
            file, lambda: decode(storage.find(file), path, version), lambda: encode(gathered()[path], path, version)
        )

    return {path: column(path) for path in paths}


def _known(catalog: Catalog, shard: int, storage: Storage, path: str) -> list[Any] | None:
    """A path's values if the shard need not be read for them."""
    url, row, origin = catalog.url(shard), catalog.rows[shard], catalog.origin(shard)
    if path == KEY and not catalog.format.has_rows and origin.offsets in ("index", "cache") and not row["compressed"]:
        return open_index(catalog, shard, storage).offsets.keys()
    quicker_to_read = catalog.groups and urls.is_local(url) and not isinstance(path, Derived)
    if origin.offsets == "index" and not quicker_to_read:
        data = storage.find(shared_index.part_file(origin.place, int(row["part"]), suffix(path)))
        return decode(data, path, int(row["mark"]))
    return None


def _pieces(
    catalog: Catalog, shard: int, storage: Storage, paths: Sequence[str]
) -> Generator[dict[str, Values], None, None]:
    """A shard's values: from its index, else from the user's cache, else from the shard."""
    url, row = catalog.url(shard), catalog.rows[shard]
    found: dict[str, Any] = {path: _known(catalog, shard, storage, path) for path in paths}
    missing = [path for path, column in found.items() if column is None]
    if missing and isinstance(catalog.format, ColumnFormat) and not any(isinstance(own, Derived) for own in paths):
        yield from _from_columns(storage, catalog.format, url, paths, catalog.summary(shard))
        return
    found |= _through_cache(storage, catalog.format, url, missing) if missing else {}
    count = min(map(len, found.values()), default=int(row["count"]))
    for first in range(0, count, _PIECE_ROWS):
        piece = {path: column[first : min(count, first + _PIECE_ROWS)] for path, column in found.items()}
        yield {
            path: Values(own) if path.startswith((KEY, IMAGE_SIZE)) else Values.of(own) for path, own in piece.items()
        }


def measured(
    catalog: Catalog, shard: int, storage: Storage, measures: Sequence[Measure]
) -> tuple[list[NDArray[Any]], int]:
    """Each measure for all samples that the catalog counts in a shard, and how many at its end lie behind damage."""
    count, found = int(catalog.rows["count"][shard]), 0
    paths = {path: as_stored(path, catalog.key) for measure in measures for path in measure.paths}
    numbered = KEY in paths and catalog.format.has_rows and not catalog.key  # such keys are stored nowhere
    if numbered:
        del paths[KEY]
    prefix, results = row_key_prefix(catalog.url(shard)), [list[NDArray[Any]]() for _ in measures]

    def add(piece: Mapping[str, Values], samples: int) -> None:
        values = {path: piece[stored] for path, stored in paths.items()}
        values |= {KEY: Values([f"{prefix}{row}" for row in range(found, found + samples)])} if numbered else {}
        for measure, own in zip(measures, results):
            own.append(measure.compute(*(values[path] for path in measure.paths)))

    with errors_at(catalog.describe_shard(shard)):
        with contextlib.closing(_pieces(catalog, shard, storage, list(paths.values()))) as pieces:
            for piece in pieces:
                samples = len(next(iter(piece.values()))) if piece else min(_PIECE_ROWS, count - found)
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
