"""Shard addresses: local paths, fsspec URLs and ``pipe:`` commands."""

import os
import posixpath
from urllib.parse import quote, unquote


def is_pipe(url: str) -> bool:
    return url.startswith("pipe:")


def is_local(url: str) -> bool:
    """Whether an address that went through `normal` is a local path."""
    return url.startswith("/")


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def in_archive(url: str) -> bool:
    """Whether this is an fsspec chain to a file inside another, such as ``zip://a.tar::s3://bucket/all.zip``."""
    return url.startswith(("zip://", "tar://", "libarchive://"))


def normal(url: str) -> str:
    """Local addresses become absolute paths, and the others stay as they are."""
    url = url.removeprefix("file://").removeprefix("local://")
    return url if is_pipe(url) or "://" in url else os.path.abspath(os.path.expanduser(url))


def unsigned(url: str) -> str:
    return url.partition("?")[0] if is_http(url) else url


def folder_of(url: str) -> str:
    """The folder, without a trailing slash. Empty for a command, and at the top of a bucket or server."""
    folder = "" if is_pipe(url) or in_archive(url) else unsigned(url).rpartition("/")[0]
    return "" if folder.endswith(":/") else folder


def name_of(url: str) -> str:
    name = unsigned(url).rpartition("/")[2]
    return unquote(name) if is_http(url) else name


def join(folder: str, name: str) -> str:
    """Resolve a name, which may be an address of its own, against a folder."""
    if name.startswith("/") or "://" in name:
        return normal(name)
    if is_http(folder):
        path, mark, query = name.partition("?")
        name = quote(path, safe="/%", errors="surrogateescape") + mark + query
    if "./" not in name and not name.endswith("."):
        return f"{folder}/{name}"
    protocol, mark, path = f"{folder}/{name}".rpartition("://")
    return protocol + mark + posixpath.normpath(path)
