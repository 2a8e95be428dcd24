"""Shard addresses: local paths, fsspec URLs and ``pipe:`` commands."""

import os
import posixpath
import re
from urllib.parse import quote, unquote

from shardmix.errors import without_secrets

_SIGNATURE = re.compile(
    r"(?i)x-(amz|goog)-.*|.*(sig|token|expires|policy|key-pair|access(key)?id).*|s[etpvr]|spr|sk\w+"
)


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
    path = url.removeprefix("file://").removeprefix("local://")
    return url if path == url and (is_pipe(url) or "://" in url) else os.path.abspath(os.path.expanduser(path))


def unsigned(url: str) -> str:
    return url.partition("?")[0] if is_http(url) else url


def stable(url: str) -> str:
    """The address without its user and the parameters of a signature, which change while the file does not."""
    if is_pipe(url) or is_local(url):
        return url
    address, _, query = url.partition("?") if is_http(url) else (url, "", "")
    kept = [pair for pair in query.split("&") if pair and not _SIGNATURE.fullmatch(pair.partition("=")[0])]
    return "?".join([without_secrets(address), *filter(None, ["&".join(kept)])])


def folder_of(url: str) -> str:
    """The folder, without a trailing slash. Empty for a command, and at the top of a bucket or server."""
    folder = "" if is_pipe(url) or in_archive(url) else unsigned(url).rpartition("/")[0]
    return "" if folder.endswith(":/") else folder


def name_of(url: str) -> str:
    return unquote(unsigned(url).rpartition("/")[2]) if is_http(url) else url.rpartition("/")[2]


def join(folder: str, name: str) -> str:
    """Resolve a name, which may be an address of its own, against a folder."""
    if name.startswith("/") and is_http(folder):
        folder, name = "/".join(folder.split("/")[:3]), name[1:]
    elif name.startswith("/") or "://" in name:
        return normal(name)
    if is_http(folder):
        path, mark, query = name.partition("?")
        name = quote(path, safe="/%", errors="surrogateescape") + mark + query
    if "./" not in name and not name.endswith("."):
        return f"{folder}/{name}"
    protocol, mark, path = f"{folder}/{name}".rpartition("://")
    return protocol + mark + posixpath.normpath(path)
