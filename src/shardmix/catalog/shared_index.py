"""The shared index that `shardmix index` writes: its folder, and the format of its index.json.

docs/formats.md describes both.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from shardmix.catalog.listing import LayoutTable, Listing, Origin
from shardmix.errors import ConfigError
from shardmix.formats.base import INDEX_SUFFIXES, INDEX_VERSION, RecordLayout, Summary
from shardmix.formats.links import has_skipped_links
from shardmix.formats.registry import is_shard
from shardmix.storage.storage import digest
from shardmix.util import urls
from shardmix.util.urls import without_secrets

FORMAT = "shardmix-index"
VERSION = INDEX_VERSION
FOLDER = "_shardmix"
FILE = "index.json"
AT_FOLDER = f"{FOLDER}/{FILE}"  # where it is, from the folder of its shards
_FIRST_COLUMNS = ("name", "samples", "size", "length", "compressed", "mark", "part")
_COLUMNS = {
    1: _FIRST_COLUMNS,
    2: (*_FIRST_COLUMNS, "version", "group_rows", "layout"),
}  # by version
_EDITED = "it is corrupt or was edited. Run `shardmix index` again"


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
    if origin.offsets != "index":
        return ""
    return part_file(origin.place, part, INDEX_SUFFIXES[origin.version])


class Entry(NamedTuple):
    """A shard's row of index.json."""

    name: str
    samples: int
    size: int
    length: int
    compressed: int
    mark: str
    part: str
    version: int = 1  # of the shard's own files
    group_rows: int = -1
    layout: RecordLayout | None = None  # unless a reader has to look at the header


def entry(name: str, summary: Summary) -> Entry:
    """Return the row of a shard that has just been indexed."""
    # Only the header has the notes, and each mix decides for itself whether it accepts links.
    layout = None if has_skipped_links(summary.notes) else summary.layout
    facts = summary.samples, summary.size, summary.length, int(bool(summary.compression))
    return Entry(name, *facts, summary.mark, digest(name), VERSION, summary.group_rows, layout)


def entries(document: Mapping[str, Any]) -> dict[str, Entry]:
    """Return the rows of a parsed index.json, by the names of their shards."""
    columns = {column: document["shards"][column] for column in _COLUMNS[document["version"]]}
    if "layout" in columns:
        layouts = [*_layouts(document), None]  # the last is for -1
        columns["layout"] = [layouts[number] for number in columns["layout"]]
    return {row[0]: Entry(*row) for row in zip(*columns.values())}


def _layouts(document: Mapping[str, Any]) -> tuple[RecordLayout, ...]:
    return tuple(map(RecordLayout.from_json, document["layouts"]))


def _checksum(document: Mapping[str, Any]) -> int:
    lists = [document["shards"][column] for column in _COLUMNS[document["version"]]]
    if document["version"] > 1:
        lists.append(document["layouts"])
    return zlib.crc32(json.dumps(lists).encode())


def encode(rows: Mapping[str, Entry]) -> bytes:
    """Return an index.json, which stores the rows column by column and sorted by name."""
    columns = dict(zip(Entry._fields, zip(*(rows[name] for name in sorted(rows)))))
    table = LayoutTable()
    columns["layout"] = tuple(map(table.number_of, columns["layout"]))
    document = {
        "format": FORMAT,
        "version": VERSION,
        "checksum": 0,
        "layouts": table.layouts,
        "shards": columns,
    }
    document["checksum"] = _checksum(document)
    return json.dumps(document, separators=(",", ":")).encode()


def is_index(document: Any) -> bool:
    """Tell whether a parsed file is a shared index."""
    return isinstance(document, dict) and document.get("format") == FORMAT


def decode(document: Mapping[str, Any], url: str) -> Listing:
    """Return the index's shards, under the names that it has for them."""
    if document["version"] not in _COLUMNS:
        raise ConfigError(
            f"it has format version {int(document['version'])}, which needs a newer shardmix"
        )
    if document["checksum"] != _checksum(document):
        raise ValueError(_EDITED)
    columns = document["shards"]
    first_version = Origin(urls.folder_of(url), "index", version=1)
    listing = Listing.of(columns["name"], columns["samples"], first_version)
    for column in ("size", "length", "compressed"):
        listing.rows[column] = columns[column]
    for column in ("mark", "part"):
        listing.rows[column] = np.frombuffer(bytes.fromhex("".join(columns[column])), ">u8")
    if document["version"] == 1:
        return listing

    listing.rows["group_rows"] = columns["group_rows"]
    # Shards keep their files of version 1 until `shardmix index` is run on them.
    origin = first_version._replace(version=VERSION, layouts=_layouts(document))
    is_upgraded = np.equal(columns["version"], VERSION)
    if is_upgraded.all():
        listing.origins = [origin]
    else:
        listing.rows["origin"][is_upgraded] = listing.origin(origin)
    listing.rows["layout"] = np.where(is_upgraded, columns["layout"], -1)
    if not np.isin(listing.rows["layout"], range(-1, len(origin.layouts))).all():
        raise ValueError(_EDITED)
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
