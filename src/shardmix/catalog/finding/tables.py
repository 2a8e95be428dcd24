"""Notices Delta, Iceberg and Hudi tables. Their folders also keep files that were replaced or never committed."""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from shardmix.catalog.finding import delta
from shardmix.catalog.finding.patterns import escaped
from shardmix.errors import ConfigError
from shardmix.storage.base import AccessDenied, NotFound
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.caches import SharedCache
from shardmix.util.urls import redact_url

_LEVELS = (
    3  # how far above the user's folder a table's root is looked for, besides folders such as day=1
)
_IN_METADATA = re.compile(rf"(.*)/({delta.LOG}/|\.hoodie/|metadata/.*\.metadata\.json)")
_START_OF_METADATA = re.compile(rb"\s*($|[{#\d]|hoodie)")  # and not a server's own page


class Table(NamedTuple):
    """A table, with the addresses of the files that make up its present version. A stream has only their names."""

    root: str
    files: frozenset[str]


def present_files(
    storage: Storage,
    cache: SharedCache[Table | None],
    folder: str,
    shards: list[str],
    files: list[str] | None = None,
) -> list[str] | None:
    """Leave out the Parquet files that are no longer part of their table. Return None if none is in a table.

    `shards` were found below `folder`. `files` are all that is below it, if it was listed whole.
    """

    def look(root: str) -> Table | None:
        return cache.get((root, repr(storage.options)), functools.partial(_table_at, storage, root))

    roots = _possible_roots(folder, shards)
    if urls.is_local(folder):
        found = list(map(look, roots))
    else:
        if files is not None:  # they tell which of the folders among them are worth a request
            marked = {match[1] for match in map(_IN_METADATA.match, files) if match}
            roots = [root for root in roots if len(root) < len(folder) or root in marked]
        found = list(storage.side_by_side(look, roots, "Looking for tables"))
    tables = [table for table in found if table]
    if not tables:
        return None
    inside = tuple(f"{table.root}/" for table in tables)
    present = frozenset().union(*(table.files for table in tables))
    kept = [url for url in shards if url in present or not url.startswith(inside)]
    missing = [url for url in present.difference(shards) if url.startswith(f"{folder}/")]
    if files is not None and missing:
        raise ConfigError(
            f"{redact_url(min(missing))} is part of a Delta table, but is not there. Copy it again"
        )
    if not kept:
        raise ConfigError(
            f"none of these files is part of the present version of the Delta table {redact_url(tables[0].root)}. "
            "To read them all the same, list them in a text file, and name that in shards"
        )
    return kept


def _possible_roots(folder: str, shards: Sequence[str]) -> list[str]:
    """Return the folders from the shards' own up to a few above `folder`. A partition is no table's root."""
    roots: dict[str, None] = {}
    for start in dict.fromkeys(map(urls.folder_of, shards)):
        place, levels_left = start, _LEVELS + 1
        while place and levels_left and place not in roots:
            if "=" not in urls.name_of(place) or urls.is_local(place):
                roots[place] = None
            if len(place) <= len(folder) and "=" not in urls.name_of(place):
                levels_left -= 1
            place = urls.parent_of(place)
    return list(roots)


def _table_at(storage: Storage, root: str) -> Table | None:
    def has(path: str) -> bool:
        data = storage.find(f"{root}/{path}", 64, decides_samples=True)
        return data is not None and bool(_START_OF_METADATA.match(data))

    if has(".hoodie/hoodie.properties"):
        raise _refusal(root, "a Hudi table")
    if urls.is_http(root):  # which cannot list
        if any(map(has, delta.ENTRY_POINTS)):
            raise _refusal(root, "a Delta table, whose log HTTP cannot list")
        if has("metadata/version-hint.text"):
            raise _refusal(root, "an Iceberg table")
        return None
    if listed(storage, f"{root}/metadata", "*.metadata.json*"):
        raise _refusal(root, "an Iceberg table")
    log = listed(storage, f"{root}/{delta.LOG}", "*")
    if not log and not (
        urls.is_local(root) and any(map(has, delta.ENTRY_POINTS))
    ):  # its folder may be unreadable
        return None
    try:
        return Table(
            root, frozenset(f"{root}/{path}" for path in delta.present_paths(storage, log))
        )
    except delta.Unreadable as error:
        raise _refusal(root, f"a Delta table {error}") from None


def listed(storage: Storage, folder: str, pattern: str) -> list[str]:
    """List a folder that may not be there, or that lies above what the user may list."""
    with contextlib.suppress(AccessDenied, NotFound):
        return storage.glob(f"{escaped(folder)}/{pattern}")
    return []


def _refusal(root: str, kind: str) -> ConfigError:
    return ConfigError(
        f"{redact_url(root)} is {kind}. Its files may hold rows that were deleted or replaced, which shardmix cannot "
        "tell from the others. Export it as plain Parquet, in Spark with spark.table(NAME).write.parquet(FOLDER). Or "
        "list the files to read as they are in a text file, one on each line, and set shards: files.txt"
    )
