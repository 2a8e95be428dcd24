"""Notices Delta, Iceberg and Hudi tables.

A table's folder also keeps files that were replaced or never committed, so it cannot be read as it
is. Delta's log is replayed to find the current files, and the other two are refused.
"""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from shardmix.catalog.finding import delta
from shardmix.catalog.finding.patterns import escape_folder
from shardmix.errors import ConfigError
from shardmix.storage.base import AccessDenied, NotFound
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.caches import SharedCache
from shardmix.util.urls import redact_url

# How far above the user's folder a table's root may be. Partitions such as day=1 do not count.
_LEVELS_ABOVE = 3
# Matches the URL of a table's metadata file. The first group is the table's root.
_METADATA_URL = re.compile(rf"(.*)/({delta.LOG_FOLDER}/|\.hoodie/|metadata/.*\.metadata\.json)")
# Matches the start of a metadata file, and not that of a server's error page.
_METADATA_START = re.compile(rb"\s*($|[{#\d]|hoodie)")


class Table(NamedTuple):
    """The files of a table's current version: their URLs, or for a Spark stream their names."""

    root: str
    files: frozenset[str]


TableCache: TypeAlias = SharedCache[Table | None]


def current_files(
    storage: Storage,
    cache: TableCache,
    folder: str,
    shards: list[str],
    all_files: list[str] | None = None,
) -> list[str] | None:
    """Drop the Parquet files that are no longer part of their table. Return None if there is none.

    Args:
        storage: Reads the tables' metadata.
        cache: The tables that were read before.
        folder: The folder that the user's address spells out.
        shards: The Parquet files that were found below `folder`.
        all_files: Everything below `folder`, if it was listed whole.
    """
    tables = _find_tables(storage, cache, folder, shards, all_files)
    if not tables:
        return None
    current = frozenset().union(*(table.files for table in tables))

    if all_files is not None:
        missing = [url for url in current.difference(shards) if url.startswith(f"{folder}/")]
        if missing:
            raise ConfigError(
                f"{redact_url(min(missing))} is part of a Delta table, but is not there. Copy it "
                "again"
            )

    table_folders = tuple(f"{table.root}/" for table in tables)
    kept = [url for url in shards if url in current or not url.startswith(table_folders)]
    if not kept:
        raise ConfigError(
            "none of these files is part of the present version of the Delta table "
            f"{redact_url(tables[0].root)}. To read them anyway, list them in a text file, and set "
            "shards: files.txt"
        )
    return kept


def _find_tables(
    storage: Storage, cache: TableCache, folder: str, shards: list[str], all_files: list[str] | None
) -> list[Table]:
    def find_table(root: str) -> Table | None:
        key = (root, repr(storage.options))
        return cache.get(key, functools.partial(_read_table, storage, root))

    roots = _possible_roots(folder, shards)
    if urls.is_local(folder):
        return [table for table in map(find_table, roots) if table]
    if all_files is not None:
        # The listing shows which folders have metadata. Only those above it need a blind request.
        with_metadata = {match[1] for match in map(_METADATA_URL.match, all_files) if match}
        roots = [root for root in roots if len(root) < len(folder) or root in with_metadata]
    found = storage.side_by_side(find_table, roots, "Looking for tables")
    return [table for table in found if table]


def _possible_roots(folder: str, shards: Sequence[str]) -> list[str]:
    """Return the folders from those of the shards up to a few above `folder`.

    Remote partitions are left out, because they are no table's root and would each cost requests.
    """
    roots: dict[str, None] = {}  # an ordered set
    for candidate in dict.fromkeys(map(urls.folder_of, shards)):
        levels_left = _LEVELS_ABOVE + 1
        while candidate and levels_left and candidate not in roots:
            is_partition = "=" in urls.name_of(candidate)
            if not is_partition or urls.is_local(candidate):
                roots[candidate] = None
            if not is_partition and len(candidate) <= len(folder):
                levels_left -= 1
            candidate = urls.parent_of(candidate)
    return list(roots)


def _read_table(storage: Storage, root: str) -> Table | None:
    """Return the Delta table at `root`, or None if no table is there. Refuse any other table."""

    def has_metadata(path: str) -> bool:
        start = storage.find(f"{root}/{path}", 64, decides_samples=True)
        return start is not None and bool(_METADATA_START.match(start))

    if has_metadata(".hoodie/hoodie.properties"):
        raise _unsupported_error(root, "a Hudi table")

    if urls.is_http(root):  # HTTP cannot list a folder, so only files with fixed names can tell
        if any(map(has_metadata, delta.ENTRY_POINTS)):
            raise _unsupported_error(root, "a Delta table, whose log HTTP cannot list")
        if has_metadata("metadata/version-hint.text"):
            raise _unsupported_error(root, "an Iceberg table")
        return None

    if list_if_possible(storage, f"{root}/metadata", "*.metadata.json*"):
        raise _unsupported_error(root, "an Iceberg table")

    log_files = list_if_possible(storage, f"{root}/{delta.LOG_FOLDER}", "*")
    if not log_files:
        # A local log that we may not list looks empty, but must not pass for no table.
        has_unlisted_log = urls.is_local(root) and any(map(has_metadata, delta.ENTRY_POINTS))
        if not has_unlisted_log:
            return None
    try:
        paths = delta.current_paths(storage, log_files)
    except delta.UnsupportedTable as error:
        raise _unsupported_error(root, f"a Delta table {error}") from None
    return Table(root, frozenset(f"{root}/{path}" for path in paths))


def list_if_possible(storage: Storage, folder: str, pattern: str) -> list[str]:
    """Return the matching files of a folder, or none if it is missing or may not be listed."""
    with contextlib.suppress(AccessDenied, NotFound):
        return storage.glob(f"{escape_folder(folder)}/{pattern}")
    return []


def _unsupported_error(root: str, kind: str) -> ConfigError:
    return ConfigError(
        f"{redact_url(root)} is {kind}. Its files may hold rows that were deleted or replaced, "
        "which shardmix cannot tell from the others. Export it as plain Parquet, in Spark with "
        "spark.table(NAME).write.parquet(FOLDER). Or list the files to read as they are in a text "
        "file, one on each line, and set shards: files.txt"
    )
