"""Lists all files below a folder, on a disk or in a bucket, but for what is hidden."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from shardmix.catalog.finding.folders import is_leftover
from shardmix.errors import ConfigError, errors_at
from shardmix.storage import local
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.progress import Progress
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

_SYSTEM_FOLDERS = {
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
    "__pycache__",
}
_PARALLEL_LISTINGS = 16  # A bucket is listed level by level until it has so many folders.
_TITLE = "Listing files"


class Directory(NamedTuple):
    """The files that lie directly in one folder.

    Attributes:
        path: From the top, with a slash at its end. It is empty for the top itself.
        joined_names: The sorted names, joined by slashes. Millions of texts would take gigabytes.
        links_out: Those of the names that are links to something outside the top folder.
        modified: Its modification time in nanoseconds, or 0 in a bucket.
    """

    path: str
    joined_names: str
    links_out: list[str]
    modified: int

    @property
    def names(self) -> list[str]:
        return self.joined_names.split("/") if self.joined_names else []

    @property
    def size(self) -> int:
        return self.joined_names.count("/") + bool(self.joined_names)


Tree: TypeAlias = list[Directory]  # sorted, with each folder before those in it


def walk(storage: Storage, folder: str) -> Iterator[Directory]:
    """Yield a folder and all folders below it, in any order."""
    if urls.is_http(folder):
        raise ConfigError(
            f"HTTP cannot list {redact_url(folder)}, and no listing was found there. Run "
            "`shardmix index FOLDER --format folder` where its files lie"
        )
    if not urls.is_local(folder):
        return _walk_bucket(storage, folder)
    if not os.path.isdir(folder):
        raise ConfigError(f"format: folder needs a folder, and {redact_url(folder)} is none")
    return _walk_disk(folder)


def as_tree(directories: Iterator[Directory]) -> Tree:
    """Sort folders as torchvision does: by their first folders, and then by their paths."""
    return sorted(directories, key=lambda directory: directory.path[:-1].partition("/"))


def _is_hidden_folder(name: str) -> bool:
    return is_leftover(name) or name in _SYSTEM_FOLDERS


def _walk_disk(top: str) -> Iterator[Directory]:
    # Each path comes with the real paths of the folders that lead to it.
    waiting: list[tuple[str, tuple[str, ...]]] = [("", ())]
    with Progress(_TITLE, None) as progress:
        while waiting:
            path, above = waiting.pop()
            real_path = os.path.realpath(f"{top}/{path}")
            if real_path in above:  # a link leads in a circle
                continue
            directory, subfolders = scan(top, path)
            waiting += [(f"{path}{name}/", (*above, real_path)) for name in subfolders]
            progress.advance(directory.size)
            yield directory


def scan(top: str, path: str) -> tuple[Directory, list[str]]:
    """List one local folder, which has this `path` below the `top`, and name those in it."""
    names: list[str] = []
    subfolders: list[str] = []
    links_out: list[str] = []
    subfolders_out: list[str] = []
    inside = os.path.join(os.path.realpath(top), "")
    with errors_at(redact_url(f"{top}/{path}")), local.os_errors():
        modified = os.stat(f"{top}/{path}").st_mtime_ns
        with os.scandir(f"{top}/{path}") as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                is_link = entry.is_symlink()
                leads_out = is_link and not f"{os.path.realpath(entry)}/".startswith(inside)
                if not entry.is_dir():
                    if is_link or entry.is_file():
                        names.append(entry.name)
                    if leads_out:
                        links_out.append(entry.name)
                elif not _is_hidden_folder(entry.name):
                    (subfolders_out if leads_out else subfolders).append(entry.name)
    if subfolders_out:
        raise link_error(redact_url(f"{top}/{path}{min(subfolders_out)}"))
    return Directory(path, "/".join(sorted(names)), sorted(links_out), modified), subfolders


def link_error(path: str) -> ConfigError:
    return ConfigError(
        f"{printable(path)} is a link that leads outside the folder. Name the folder that it "
        "leads to, or make a copy with hard links in place of links: `cp -rLl FOLDER COPY`"
    )


def _walk_bucket(storage: Storage, top: str) -> Iterator[Directory]:
    """List the upper levels one by one, and then all that is below each folder side by side."""

    def list_level(path: str) -> list[str]:
        return _paths_matching(storage, top, path, "*")

    def list_all(path: str) -> list[str]:
        return _paths_matching(storage, top, path, "**/*")

    level = [""]
    while 0 < len(level) < _PARALLEL_LISTINGS:
        below: list[str] = []
        for path, found in zip(level, storage.side_by_side(list_level, level, _TITLE)):
            below += [other for other in found if other.endswith("/")]
            yield from _directories(path, [other for other in found if not other.endswith("/")])
        level = below
    for path, found in zip(level, storage.side_by_side(list_all, level, _TITLE)):
        yield from _directories(path, found)


def _paths_matching(storage: Storage, top: str, path: str, pattern: str) -> list[str]:
    """Return the paths from the `top` of what a pattern matches in one of its folders."""
    matches = storage.glob_with_folders(f"{top}/{glob.escape(path)}{pattern}")
    paths = dict.fromkeys(url[len(top) + 1 :] for url in matches)
    paths.pop(path, None)  # some stores have an object for the folder itself
    folders = {other.rpartition("/")[0] for other in paths}
    hidden = {folder for folder in folders if any(map(_is_hidden_folder, folder.split("/")))}
    return [other for other in paths if other.rpartition("/")[0] not in hidden]


def _directories(top_path: str, paths: list[str]) -> Iterator[Directory]:
    """Group the paths of the files and folders below `top_path` by their folders."""
    by_folder = defaultdict[str, list[str]](list, {top_path: []})
    for path in paths:
        folder, slash, name = path.rpartition("/")
        by_folder[folder + slash].append(name)
    for folder, names in by_folder.items():
        yield Directory(folder, "/".join(sorted(filter(None, names))), [], 0)
