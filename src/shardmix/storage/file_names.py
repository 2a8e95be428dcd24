"""Turns a file's name, as data gives it, into an address that is sure to lie below a folder.

Names come from the data, so they are not trusted. A name is always a plain path. It is never a
pattern, a command or a chain, and it has no query and no escapes.
"""

import os
import posixpath
import re
from urllib.parse import quote, unquote

from shardmix.errors import DataError
from shardmix.util import urls

# A control character, or half of a surrogate pair that stands for no byte of a file's name.
_UNWRITABLE = re.compile("[\x00-\x1f\ud800-\udc7f\udd00-\udfff]")
# What the clients of a protocol take for a version, a fragment, an escape or a chain. They have no
# way to quote it.
_SPECIAL_IN_FAMILY = {
    "s3": re.compile(r"\?|::"),
    "az": re.compile(r"[?#]|::"),
    "gs": re.compile(r"[?#]|::"),
    "hf": re.compile(r"[?#]|::"),
}
_SPECIAL_ELSEWHERE = re.compile(r"[?#%]|::")
_OUTSIDE = "it lies outside that folder, and files are read only below it"
_SEPARATORS = re.compile(r"[/\\]")  # a server on Windows knows both


def address_below(folder: str, name: str) -> str:
    """Return the address of a named file, or raise `DataError`. This does not look for links.

    Args:
        folder: An address that went through `urls.normal`.
        name: A relative path. An absolute path or a whole address must lie below the folder.
    """
    # The query of a folder on a web server is a signature, which each of its files needs.
    base, mark, query = folder.partition("?") if urls.is_http(folder) else (folder, "", "")
    base = base.rstrip("/") + "/"
    path = _path_below(base, name)
    if _UNWRITABLE.search(path):
        raise DataError("its name has a character that no path may have")
    if urls.is_http(folder):
        return base + quote(path, errors="surrogateescape") + mark + query
    if not urls.is_local(folder):
        family = urls.protocol_family(folder)
        if special := _SPECIAL_IN_FAMILY.get(family, _SPECIAL_ELSEWHERE).search(path):
            raise DataError(
                f"its name has {special[0]!r}, which has a meaning in {family}:// addresses. "
                "Rename the file"
            )
    return base + path


def _path_below(base: str, name: str) -> str:
    """Return a name as a path from `base`, which ends in a slash, without any dots for folders."""
    if urls.is_local(base):
        name = name.removeprefix("file://")
    if name.startswith("/") and urls.is_local(base):
        path = _relative_to_local(base, posixpath.normpath(name))
    elif name.startswith(base):
        path = name.removeprefix(base)
        path = unquote(path, errors="surrogateescape") if urls.is_http(base) else path
    elif "://" in name:
        raise DataError(_OUTSIDE)
    else:
        path = name
    path = posixpath.normpath(path)
    if path.startswith("/") or (".." in path and ".." in _SEPARATORS.split(path)):
        raise DataError(_OUTSIDE)
    if path == ".":
        raise DataError("it is the folder itself")
    return path


def _relative_to_local(base: str, path: str) -> str:
    """Return an absolute path from `base`, which it may reach by way of another link or mount."""
    if path.startswith(base):
        return path.removeprefix(base)
    if _UNWRITABLE.search(path):
        raise DataError(_OUTSIDE)
    return os.path.relpath(os.path.realpath(path), os.path.realpath(base))
