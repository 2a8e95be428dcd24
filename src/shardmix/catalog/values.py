"""Per-sample values that selections go by, gathered once and kept in the index.

A path names a value: ``__key__``, a small field such as ``cls``, a key inside a JSON field such as ``json.lang``,
or ``__size__`` for the [height, width] in the header of the sample's first image.
"""

import functools
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardmix.catalog import index_cache, shared_index
from shardmix.catalog.catalog import Catalog
from shardmix.catalog.images import header_size, is_image
from shardmix.errors import DataError, errors_at
from shardmix.formats.registry import format_of
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls
from shardmix.util.text import printable
from shardmix.util.threads import in_order

VERSION = 1
KEY, IMAGE_SIZE = "__key__", "__size__"
_INTEGERS = ("cls", "cls2", "index", "inx", "id")
_REMOTE_SHARDS = 8  # whose values are loaded at once
_LONGEST = 1000  # a longer text is content, not a label


class Values(NamedTuple):
    """One shard's values, by path, with one for each sample that the catalog counts."""

    columns: dict[str, list[Any]]
    missing: int  # samples at its end that could not be reached, and so have None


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


def _value(path: str, key: str, files: Mapping[str, bytes], parsed: dict[str, Any]) -> Any:
    """The value at a path, or None where the sample lacks it. `parsed` keeps the sample's fields for other paths."""
    if path == KEY:
        return key
    if path == IMAGE_SIZE:
        return next((header_size(data) for name, data in files.items() if is_image(name)), None)
    parts = path.split(".")
    for end in range(len(parts), 0, -1):
        name = ".".join(parts[:end]).lower()
        if name in files:
            break
    else:
        return None
    if name not in parsed:
        kind, data = name.rpartition(".")[2], files[name]
        is_json = kind in ("json", "jsn")
        parsed[name] = json.loads(data) if is_json else data.decode("utf-8-sig").strip()
        if kind in _INTEGERS and parsed[name].removeprefix("-").isdecimal():
            parsed[name] = int(parsed[name])
    value = parsed[name]
    for part in parts[end:]:
        value = value.get(part) if isinstance(value, dict) else None
    unusable = isinstance(value, dict | list) or value != value or (isinstance(value, str) and len(value) > _LONGEST)
    return None if unusable else value


def gather(storage: Storage, url: str, paths: Sequence[str]) -> dict[str, list[Any]]:
    """Read a shard once for all paths. Where damage is tolerated, a value that cannot be read is a lacking one."""
    found: dict[str, list[Any]] = {path: [] for path in paths}

    def visit(key: str, fields: dict[str, bytes]) -> None:
        parsed: dict[str, Any] = {}
        for path, column in found.items():
            try:
                column.append(_value(path, key, fields, parsed))
            except (ValueError, OSError, RecursionError):
                column.append(None)
                problem = f"sample {printable(key)!r}: {path} cannot be read, as its field is damaged"
                storage.config.tolerate(DataError(problem))

    try:  # indexing checks a shard more closely than a scan does
        summary, _ = format_of(url).build_index(storage, url, Stat(-1, ""), visit, values=set(paths) != {KEY})
        if summary.damage:
            raise DataError(summary.damage)
    except DataError as damage:
        storage.config.tolerate(damage)
    return found


def _through_cache(storage: Storage, url: str, paths: Sequence[str]) -> dict[str, Any]:
    """A shard's values from the user's cache. The first that is missing there has all of them gathered."""
    version = [*storage.stat(url), storage.config.tolerant]
    gathered = functools.cache(lambda: gather(storage, url, paths))

    def column(path: str) -> list[Any] | None:
        file = index_cache.path_of(storage, url, suffix(path))
        return index_cache.load_or_make(
            file, lambda: decode(storage.find(file), path, version), lambda: encode(gathered()[path], path, version)
        )

    return {path: column(path) for path in paths}


def of_shard(catalog: Catalog, shard: int, storage: Storage, paths: Sequence[str]) -> Values:
    """A shard's values: from the shared index, else from the user's cache, else from the shard."""
    url, row, origin = catalog.url(shard), catalog.rows[shard], catalog.origin(shard)
    found: dict[str, Any] = {}
    if origin.offsets == "index":
        for path in paths:
            data = storage.find(shared_index.part_file(origin.place, int(row["part"]), suffix(path)))
            found[path] = decode(data, path, int(row["mark"]))
    if missing := [path for path in paths if found.get(path) is None]:
        found |= gather(storage, url, missing) if urls.is_pipe(url) else _through_cache(storage, url, missing)
    count = int(row["count"])
    unreached = max(0, count - min(map(len, found.values())))
    for path, column in found.items():
        if len(column) != count:
            storage.config.tolerate(catalog.wrong_count(shard, len(column)))
        found[path] = column[:count] + [None] * (count - len(column))
    return Values(found, unreached)


def of_shards(catalog: Catalog, shards: Sequence[int], storage: Storage, paths: Sequence[str]) -> Iterator[Values]:
    """The values of several shards, in order."""

    def load(shard: int) -> Values:
        with errors_at(catalog.describe_shard(shard)):
            return of_shard(catalog, shard, storage, paths)

    return in_order(load, shards, _REMOTE_SHARDS if catalog.remote else 1, f"Selecting from {printable(catalog.name)}")
