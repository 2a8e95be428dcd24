"""The shared index that `shardmix index` writes: its folder, and the format of its index.json.

docs/formats.md describes both.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import numpy as np

from shardmix.catalog.listing import Listing, Origin
from shardmix.errors import ConfigError
from shardmix.formats.base import Summary
from shardmix.formats.registry import is_shard
from shardmix.storage.storage import digest
from shardmix.util import urls
from shardmix.util.urls import without_secrets

FORMAT = "shardmix-index"
VERSION = 1
FOLDER = "_shardmix"
FILE = "index.json"
AT_FOLDER = f"{FOLDER}/{FILE}"  # where it is, from the folder of its shards
_COLUMNS = ("name", "samples", "size", "length", "compressed", "mark", "part")


def entry_name(url: str, beside: bool) -> str:
    """Return what a shard is called in an index. The name holds no secret and no command.

    Args:
        beside: Whether the index lies in the shard's own folder.
    """
    if urls.is_pipe(url):
        return f"command-{digest(url)}"
    if beside:
        return urls.name_of(url)
    if not urls.is_http(url):
        version = urls.version_of(url)
        return without_secrets(url) + (f"#{digest(version)}" if version else "")
    # Where the path is not named like a shard, the query may be what names the file.
    query = "" if is_shard(url) else urls.stable(url).partition("?")[2]
    return unquote(without_secrets(url)) + (f"#{digest(query)}" if query else "")


def part_file(folder: str, part: int | str, suffix: str) -> str:
    """Return the URL of a file about one shard, which `part` names as a number or in hex."""
    name = part if isinstance(part, str) else f"{part:016x}"
    return f"{folder}/shards/{name}.{suffix}"


def offsets_url(origin: Origin, part: int) -> str:
    """Return the URL of a shard's index file, or "" if its `origin` is no shared index."""
    return part_file(origin.place, part, "offsets") if origin.offsets == "index" else ""


def entry(name: str, summary: Summary) -> tuple[Any, ...]:
    """Return a shard's row of index.json."""
    return (
        name,
        summary.samples,
        summary.size,
        summary.length,
        int(bool(summary.compression)),
        summary.mark,
        digest(name),
    )


def entries(document: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Return the rows of a parsed index.json, by the names of their shards."""
    return {row[0]: row for row in zip(*(document["shards"][column] for column in _COLUMNS))}


def _checksum(columns: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([columns[column] for column in _COLUMNS]).encode())


def encode(rows: Mapping[str, tuple[Any, ...]]) -> bytes:
    """Return an index.json, which stores the rows column by column and sorted by name."""
    columns = dict(zip(_COLUMNS, zip(*(rows[name] for name in sorted(rows)))))
    document = {
        "format": FORMAT,
        "version": VERSION,
        "checksum": _checksum(columns),
        "shards": columns,
    }
    return json.dumps(document).encode()


def is_index(document: Any) -> bool:
    """Tell whether a parsed file is a shared index."""
    return isinstance(document, dict) and document.get("format") == FORMAT


def decode(document: Mapping[str, Any], url: str) -> Listing:
    """Return the index's shards, under the names that it has for them."""
    if document["version"] != VERSION:
        raise ConfigError(
            f"it has format version {int(document['version'])}, which needs a newer shardmix"
        )
    columns = document["shards"]
    if document["checksum"] != _checksum(columns):
        raise ValueError("it is corrupt or was edited. Run `shardmix index` again")
    listing = Listing.of(columns["name"], columns["samples"], Origin(urls.folder_of(url), "index"))
    for column in ("size", "length", "compressed"):
        listing.rows[column] = columns[column]
    for column in ("mark", "part"):
        listing.rows[column] = np.frombuffer(bytes.fromhex("".join(columns[column])), ">u8")
    return listing


def match(index: Listing, shards: list[str]) -> dict[int, int]:
    """Map shards to their entries in an index that was written with --out.

    An entry has the same address, or else the same end of a path. Going by the longest ending that
    only one entry has keeps an index valid when its data moves.
    """
    exact = {name: number for number, name in enumerate(index.urls)}
    names = [entry_name(url, beside=False) for url in shards]
    found = {shard: exact[name] for shard, name in enumerate(names) if name in exact}
    if len(found) == len(names):
        return found

    taken = set(found.values())
    by_ending: dict[str, int | None] = {}  # with None for an ending that several entries have
    for name, number in exact.items():
        if number not in taken:
            for ending in _endings(name):
                by_ending[ending] = None if ending in by_ending else number
    for shard, name in enumerate(names):
        best = next((by_ending[ending] for ending in _endings(name) if ending in by_ending), None)
        if best is not None:
            found.setdefault(shard, best)
    return found


def _endings(name: str) -> list[str]:
    """Return the ends of a path, the longest first."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
