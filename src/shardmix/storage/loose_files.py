"""Reads the loose files that the rows of a shard name, each whole and only below its folder.

A shard's cursor gives just the names. Whatever wants the files puts `NamedFiles` in their place.
The stream then fetches those ahead (`read/named_files.py`), and all else goes through `in_parts`
or reads them one by one.
"""

import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardmix.errors import DataError, ShardmixError
from shardmix.storage import local
from shardmix.storage.file_names import address_below
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.images import is_image
from shardmix.util.text import printable
from shardmix.util.text_fields import TEXT_FIELD_EXTENSIONS
from shardmix.util.threads import in_order_if_waiting

# Opening a named pipe would wait for a writer, and a link has to be looked at before it is used.
_OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW
_NOT_REGULAR = "it is not a regular file"
_REMEMBERED_FOLDERS = 2**10
# The data chooses a file's extension, so none that could run code is among these.
_DECODED_EXTENSIONS = frozenset({*TEXT_FIELD_EXTENSIONS, "npy", "npz"})
_LOCAL_THREADS = 16
_FIRST_PART_ROWS = 4
_MOST_PART_ROWS = 512
_PART_BYTES = 2**25


class FileFolder:
    """A folder whose files are read by their names. Any thread may use it.

    Args:
        address: An absolute path or a URL.
        storage: Has the options of the subset whose rows name the files.
    """

    def __init__(self, address: str, storage: Storage) -> None:
        self.address = address
        self.storage = storage
        self.is_remote = not urls.is_local(self.address)
        self._real_folder = functools.lru_cache(_REMEMBERED_FOLDERS)(os.path.realpath)

    def read(self, name: str, on_size: Callable[[int], None] | None = None) -> bytes:
        """Return a file's bytes. An error names the file.

        Args:
            name: As a row has it.
            on_size: Gets the file's size before its bytes are read, and may raise to give up.
        """

        def check_size(size: int) -> None:
            limit = self.storage.limits.member_bytes
            if size > limit:
                raise DataError(f"it is larger than {limit} bytes (limits.member_bytes)")
            if on_size:
                on_size(size)

        try:
            address = address_below(self.address, name)
            if self.is_remote:
                return self.storage.read_whole(address, check_size)
            return self._read_local(address, check_size)
        except ShardmixError as error:
            shown = urls.redact_url(name) if "://" in name else printable(name)
            raise type(error)(
                f"the file {shown!r} in {urls.redact_url(self.address)}: {error}"
            ) from None

    def size(self, name: str) -> int:
        """Return a file's size without reading it, or -1 if its server does not say."""
        address = address_below(self.address, name)
        if self.is_remote:
            return self.storage.stat(address).size
        return local.stat(self._inside(os.path.realpath(address))).size

    def size_if_readable(self, name: str) -> int | None:
        """Return a file's size, or None if `read` would raise `DataError`."""
        try:
            size = self.size(name)
        except DataError:
            return None
        if not (self.is_remote or os.path.isfile(address_below(self.address, name))):
            return None
        return size if size <= self.storage.limits.member_bytes else None

    def _read_local(self, path: str, check_size: Callable[[int], None]) -> bytes:
        with local.os_errors(), open(path, "rb", buffering=0, opener=self._open) as file:
            result = os.fstat(file.fileno())
            if not stat.S_ISREG(result.st_mode):
                raise DataError(_NOT_REGULAR)
            check_size(result.st_size)
            return file.readall()

    def _open(self, path: str, flags: int) -> int:
        """Open a path, unless a link leads out of the folder. Few files are links themselves."""
        folder, _, name = path.rpartition("/")
        real_path = self._inside(os.path.join(self._real_folder(folder or "/"), name))
        try:
            try:
                return os.open(real_path, flags | _OPEN_FLAGS)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
            return os.open(self._inside(os.path.realpath(real_path)), flags | _OPEN_FLAGS)
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENXIO, errno.ENODEV, errno.ENAMETOOLONG):
                raise DataError(f"{_NOT_REGULAR} ({error.strerror})") from None
            raise

    def _inside(self, real_path: str) -> str:
        if not real_path.startswith(self._real_root):
            raise DataError(
                "a link leads outside that folder, and is not followed. Copy the files into it, as "
                "`cp -rL` does"
            )
        return real_path

    @functools.cached_property
    def _real_root(self) -> str:
        return os.path.join(os.path.realpath(self.address), "")


def open_folders(addresses: Mapping[str, str], storage: Storage) -> dict[str, FileFolder]:
    """Return a `FileFolder` for each column, given the addresses by column."""
    return {column: FileFolder(address, storage) for column, address in addresses.items()}


class NamedFiles:
    """Stands for the file or files that one row names in one column, until they are read.

    Args:
        folder: Where they lie.
        stored: The column's value: a name, or a list of names, which may be nested.

    Attributes:
        names: All the names, in their order. Null and an empty text name no file.
        nbytes: The size of the files, once `read` has been called.
        neighbours: If it is set, the first `read` fetches all of these side by side.
    """

    __slots__ = ("_contents", "_stored", "folder", "names", "nbytes", "neighbours")

    def __init__(self, folder: FileFolder, stored: Any) -> None:
        self.folder = folder
        self.names: list[str] = []
        self.nbytes = 0
        self.neighbours: Sequence[NamedFiles] = ()
        self._stored = stored
        self._contents: list[bytes | DataError] | None = None
        try:
            _map_names(stored, self.names.append)
        except DataError as error:
            self.names = []
            self._stored = error.with_traceback(None)

    @property
    def extension(self) -> str:
        """The extension that picks the files' decoder, or "" if their bytes have to tell."""
        extensions = [name.rpartition(".")[2].lower() for name in self.names if "." in name]
        if not extensions or len(extensions) < len(self.names):
            return ""
        if all(map(is_image, extensions)):
            return extensions[0]
        is_decoded = len(set(extensions)) == 1 and extensions[0] in _DECODED_EXTENSIONS
        return extensions[0] if is_decoded else ""

    def filled(self, contents: Sequence[bytes | ShardmixError]) -> Any:
        """Return the column's value with `contents` in place of the names, or the first error."""
        for content in (self._stored, *contents):
            if isinstance(content, ShardmixError):
                return content
        remaining = iter(contents)
        return _map_names(self._stored, lambda _: next(remaining))

    def read(self) -> Any:
        """Return the column's value with the files' bytes, or a `DataError`. Others are raised."""
        if self._contents is None:
            self._read_side_by_side(self.neighbours or [self])
        return self.filled(self._contents or ())

    def _read_side_by_side(self, cells: Sequence["NamedFiles"]) -> None:
        def read_one(name: str) -> bytes | DataError:
            try:
                return self.folder.read(name)
            except DataError as error:
                return error.with_traceback(None)

        names = list(dict.fromkeys(name for cell in cells for name in cell.names))
        if self.folder.is_remote and len(names) > 1:
            results = self.folder.storage.side_by_side(read_one, names, "Reading files")
        else:
            results = in_order_if_waiting(read_one, names, _LOCAL_THREADS, None, False)
        by_name = dict(zip(names, list(results)))
        for cell in cells:
            cell.keep([by_name[name] for name in cell.names])

    def sizes(self) -> list[tuple[str, int | None]]:
        """Return each name with its size or with None for an error, if `read` has been called."""
        pairs = zip(self.names, self._contents or ())
        return [(name, len(data) if isinstance(data, bytes) else None) for name, data in pairs]

    def keep(self, contents: list[bytes | DataError]) -> None:
        """Take the result for each name, which `read` then gives."""
        self._contents = contents
        self.nbytes = sum(len(content) for content in contents if isinstance(content, bytes))
        self.neighbours = ()


def _map_names(stored: Any, replace: Callable[[str], Any]) -> Any:
    """Return a column's value with each name replaced. A file that is embedded stays as it is."""
    if type(stored) is str:
        return replace(stored) if stored else None
    if stored is None or type(stored) is bytes:
        return stored
    if type(stored) is list:
        return [_map_names(entry, replace) for entry in stored]
    if type(stored) is dict and stored.keys() == {"bytes", "path"}:  # as `datasets` has a file
        return _map_names(stored["path"], replace)
    if isinstance(stored, DataError):
        raise stored
    raise DataError(
        f"a column in files must hold a name or a list of names, and it holds "
        f"{printable(repr(stored), 40)}"
    )


def with_named_files(row: Mapping[str, Any], folders: Mapping[str, FileFolder]) -> dict[str, Any]:
    """Return a row with `NamedFiles` in place of its names. Nothing is read."""
    present = [column for column in folders if row.get(column) is not None]
    return {**row, **{column: NamedFiles(folders[column], row[column]) for column in present}}


def in_parts(
    rows: Sequence[Mapping[str, Any]], folders: Mapping[str, FileFolder]
) -> Iterator[list[dict[str, Any]]]:
    """Yield `with_named_files` of all rows, a few at a time, for a caller that reads them in turn.

    The files of one part and column are fetched together, when the first of them is read. A part
    is sized by the one before, to take about 32 MiB.
    """
    start = 0
    count = _FIRST_PART_ROWS
    while start < len(rows):
        part = [with_named_files(row, folders) for row in rows[start : start + count]]
        cells: list[NamedFiles] = []
        for column in folders:
            of_column = [row[column] for row in part if row.get(column) is not None]
            for cell in of_column:
                cell.neighbours = of_column
            cells += of_column
        yield part
        start += count
        nbytes = sum(cell.nbytes for cell in cells)
        count = max(1, min(count * _PART_BYTES // (nbytes + 1), 4 * count, _MOST_PART_ROWS))
