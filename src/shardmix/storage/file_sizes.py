"""Tells whether the loose files that a stored result was computed from are still the same.

Asking for each of millions of files would take about as long as computing the result again. So a
result keeps the names of the files that could not be read, and the sizes of a few others.
"""

import heapq
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from shardmix.storage.loose_files import FileFolder
from shardmix.storage.storage import Storage

# A column, a name in it, and that file's size or None if it could not be read.
Entry: TypeAlias = tuple[str, str, int | None]

_KEPT_SIZES = 32
_MOST_REQUESTS = 64  # for each column of a result


class FileSizes:
    """What was seen of some loose files. Threads may add to it at the same time."""

    def __init__(self) -> None:
        self._unreadable: dict[tuple[str, str], None] = {}
        self._readable: list[Entry] = []

    def add(self, entries: Iterable[Entry]) -> None:
        readable = set(self._readable)
        for column, name, size in entries:
            if size is None:
                self._unreadable[column, name] = None
            else:
                readable.add((column, name, size))
        self._readable = _few_of(readable, _KEPT_SIZES)

    def entries(self) -> list[Entry]:
        """Return what a result stores, and later gives to `confirm`."""
        unreadable = [(column, name, None) for column, name in list(self._unreadable)]
        return [*unreadable, *self._readable]

    def confirm(self, stored: Iterable[Any], folders: Mapping[str, str], storage: Storage) -> bool:
        """Add a result's entries and return True, unless a file has appeared or has another size.

        A file that has gone changes nothing, since `on_error` deals with it when it is read.
        """
        entries = [(column, name, size) for column, name, size in stored]
        for column, address in folders.items():
            of_column = [entry for entry in entries if entry[0] == column]
            if of_column and _has_changed(FileFolder(address, storage), of_column):
                return False
        self.add(entries)
        return True


def _has_changed(folder: FileFolder, entries: list[Entry]) -> bool:
    def differs(entry: Entry) -> bool:
        _, name, size = entry
        return folder.size_if_readable(name) not in (None, size)

    if not folder.is_remote:
        return any(map(differs, entries))
    # Every process asks, so files that were there cost no request.
    asked = _few_of([entry for entry in entries if entry[2] is None], _MOST_REQUESTS)
    return any(list(folder.storage.side_by_side(differs, asked, "Looking for files")))


def _few_of(entries: Iterable[Entry], count: int) -> list[Entry]:
    """Return entries from all over a dataset, which are the same in every process."""

    def rank(entry: Entry) -> tuple[int, str, str]:
        column, name, _ = entry
        return zlib.crc32(name.encode(errors="surrogatepass")), name, column

    return heapq.nsmallest(count, entries, key=rank)
