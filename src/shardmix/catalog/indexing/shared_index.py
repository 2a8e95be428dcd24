"""The shared index that `shardmix index` writes: its folder, and the format of its index.json (docs/formats.md)."""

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
    """What a shard is called in an index. It holds no secret and no command."""
    if urls.is_pipe(url):
        return f"command-{digest(url)}"
    if beside:
        return urls.name_of(url)
    if not urls.is_http(url):
        version = urls.version_of(url)
        return without_secrets(url) + (f"#{digest(version)}" if version else "")
    query = (
        "" if is_shard(url) else urls.stable(url).partition("?")[2]
    )  # it may be what names the file
    return unquote(without_secrets(url)) + (f"#{digest(query)}" if query else "")


def part_file(folder: str, part: int | str, suffix: str) -> str:
    return f"{folder}/shards/{part if isinstance(part, str) else format(part, '016x')}.{suffix}"


def entry(name: str, summary: Summary) -> tuple[Any, ...]:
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
    return {row[0]: row for row in zip(*(document["shards"][column] for column in _COLUMNS))}


def _checksum(columns: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([columns[column] for column in _COLUMNS]).encode())


def encode(rows: Mapping[str, tuple[Any, ...]]) -> bytes:
    columns = dict(zip(_COLUMNS, zip(*(rows[name] for name in sorted(rows)))))
    document = {
        "format": FORMAT,
        "version": VERSION,
        "checksum": _checksum(columns),
        "shards": columns,
    }
    return json.dumps(document).encode()


def is_index(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def decode(document: Mapping[str, Any], url: str) -> Listing:
    """The index's shards, under the names that it has for them."""
    if document["version"] != VERSION:
        raise ConfigError(
            f"it has format version {int(document['version'])}, which needs a newer shardmix"
        )
    columns = document["shards"]
    if document["checksum"] != _checksum(columns):
        raise ValueError("it is damaged or was edited. Run `shardmix index` again")
    listing = Listing.of(columns["name"], columns["samples"], Origin(urls.folder_of(url), "index"))
    for column in ("size", "length", "compressed"):
        listing.rows[column] = columns[column]
    for column in ("mark", "part"):
        listing.rows[column] = np.frombuffer(bytes.fromhex("".join(columns[column])), ">u8")
    return listing


def match(index: Listing, shards: list[str]) -> dict[int, int]:
    """The entry of each shard in an index written with --out: the same address, or else the same end of a path.

    Going by the longest ending that only one entry has keeps an index valid when its data moves.
    """
    exact = {name: number for number, name in enumerate(index.urls)}
    names = [entry_name(url, beside=False) for url in shards]
    found = {number: exact[name] for number, name in enumerate(names) if name in exact}
    if len(found) < len(names):
        taken = set(found.values())
        endings: dict[str, int | None] = {}
        for name, number in exact.items():
            for ending in _endings(name) if number not in taken else ():
                endings[ending] = None if ending in endings else number
        for number, name in enumerate(names):
            best = next((endings[ending] for ending in _endings(name) if ending in endings), None)
            if best is not None:
                found.setdefault(number, best)
    return found


def _endings(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
