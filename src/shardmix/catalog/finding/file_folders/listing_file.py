"""Keeps a folder's `Tree` in the shared index. docs/formats.md describes the files."""

import contextlib
import json
import os
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from shardmix.catalog import shared_index
from shardmix.catalog.finding.file_folders import walking
from shardmix.catalog.finding.file_folders.walking import Directory, Tree
from shardmix.catalog.finding.metadata_files import decompress, parse_errors
from shardmix.catalog.listing import Listing
from shardmix.errors import ConfigError, StorageError
from shardmix.formats.compression import fast_zlib
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls
from shardmix.util.urls import redact_url

FORMAT = "shardmix-listing"
VERSION = 1
_FOLDERS = "folders.json"  # names the folders of an index that lies elsewhere
_HEADER_BYTES = 2**9
_GZIP = 31  # as zlib's `wbits`
_CORRUPT = "it is corrupt. Run `shardmix index` again"


class StoredListing(NamedTuple):
    """A listing file, of which only the header has been read."""

    url: str
    checksum: str

    def load(self, storage: Storage) -> Tree:
        header, _, body = storage.read(self.url).partition(b"\n")
        with parse_errors(self.url):
            if _checksum_in(header) != self.checksum:
                raise ValueError("it was written again while it was read. Start again")
            if xxh3_64_hexdigest(body) != self.checksum:
                raise ValueError(_CORRUPT)
            lines = decompress(storage, body).splitlines()
            return [Directory(*json.loads(line)) for line in lines]


def place_of(folder: str, index: str | None) -> str:
    """Return where the shared index has its files about a folder, given the setting `index`."""
    if index is None:
        return f"{folder}/{shared_index.FOLDER}/files"
    return urls.normal(index).removesuffix(f"/{shared_index.FILE}").rstrip("/") + "/files"


def find(storage: Storage, folder: str, index: str | None) -> StoredListing | None:
    """Return a folder's listing, or None if it has no index. One that `index` names must exist."""
    place = place_of(folder, index)
    if index is None:
        url = f"{place}/listing"
        head = storage.find(url, _HEADER_BYTES, decides_samples=True)
        # Some servers answer with an error page, and status 200, for every file that they lack.
        if head is None or head.lstrip().startswith(b"<"):
            return None
    else:
        names = _indexed_folders(storage, place)
        matches = shared_index.match(Listing.of(names), [folder])
        if not matches:
            raise ConfigError(
                f"index: {redact_url(index)} has no listing of {redact_url(folder)}. Run "
                "`shardmix index` on it"
            )
        url = f"{place}/{digest(names[matches[0]])}.listing"
        head = storage.read(url, _HEADER_BYTES)
    with parse_errors(url):
        return StoredListing(url, _checksum_in(head.partition(b"\n")[0]))


def _checksum_in(header_line: bytes) -> str:
    try:
        header = json.loads(header_line)
        file_format, version, checksum = header["format"], header["version"], header["checksum"]
    except (ValueError, TypeError, KeyError):
        raise ValueError(_CORRUPT) from None
    if file_format != FORMAT:
        raise ValueError(_CORRUPT)
    if version != VERSION:
        raise ConfigError(f"it has format version {int(version)}, which needs a newer shardmix")
    return str(checksum)


def _indexed_folders(storage: Storage, place: str) -> list[str]:
    url = f"{place}/{_FOLDERS}"
    data = storage.find(url, decides_samples=True)
    with parse_errors(url):
        return [] if data is None else list(map(str, json.loads(data)["folders"]))


def write(storage: Storage, folder: str, index: str | None) -> str:
    """List a folder anew into its index, or into the folder `index`. Return the file's address."""
    place = place_of(folder, index)
    if index is None and urls.is_local(folder) and os.path.isdir(folder):
        with contextlib.suppress(OSError):  # writing will report it
            os.makedirs(place, exist_ok=True)  # now, since that changes the folder's time
    listing = _encode(walking.as_tree(walking.walk(storage, folder)))
    if index is None:
        files = {f"{place}/listing": listing}
    else:
        name = shared_index.entry_name(folder, beside=False)
        names = sorted({name, *_indexed_folders(storage, place)})
        files = {
            f"{place}/{digest(name)}.listing": listing,
            f"{place}/{_FOLDERS}": _json_line({"version": VERSION, "folders": names}),
        }
    _write(storage, files)
    return next(iter(files))


def _write(storage: Storage, files: dict[str, bytes]) -> None:
    try:
        storage.write_together(files)
    except StorageError as error:
        raise StorageError(f"{error}. Pass --out FOLDER to write the index elsewhere") from None


def _encode(tree: Tree) -> bytes:
    compressor = fast_zlib.compressobj(1, wbits=_GZIP)
    pieces = [compressor.compress(_json_line(directory)) for directory in tree]
    body = b"".join([*pieces, compressor.flush()])
    header = {"format": FORMAT, "version": VERSION, "checksum": xxh3_64_hexdigest(body)}
    return _json_line(header) + body


def _json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
