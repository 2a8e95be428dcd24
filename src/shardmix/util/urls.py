"""The three kinds of address: local paths, fsspec URLs and ``pipe:`` commands. Only this file tells them apart."""

import os
import posixpath
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

from shardmix.formats import suffixes
from shardmix.util.text import printable, redact_urls_in

_SIGNATURE = re.compile(
    r"(?i)x-(amz|goog)-.*|.*(sig|token|expires|policy|key-pair|access(key)?id).*|s[etpvr]|spr|sk\w+"
)
_HUB_REPOSITORY = re.compile(r"hf://((datasets|models|spaces|buckets)/)?+[^/]+/[^/@]+(@(refs/\w+/)?[^/]+)?")


def is_pipe(url: str) -> bool:
    return url.startswith("pipe:")


def is_local(url: str) -> bool:
    """Whether an address that went through `normal` is a local path."""
    return url.startswith("/")


def all_local(addresses: Iterable[str]) -> bool:
    return all(map(is_local, addresses))


def is_path(url: str) -> bool:
    """Whether an address, as a user wrote it, is a plain path and neither a URL nor a command."""
    return not (is_pipe(url) or "://" in url)


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def in_archive(url: str) -> bool:
    """Whether this is an fsspec chain to a file inside another, such as ``zip://a.tar::s3://bucket/all.zip``."""
    return url.startswith(("zip://", "tar://", "libarchive://"))


def makes_commits(url: str) -> bool:
    """Whether this is in a repository, where each write is a commit and commits are rationed."""
    return url.startswith("hf://")


def normal(url: str) -> str:
    """Local addresses become absolute paths, and the others stay as they are."""
    path = url.removeprefix("file://").removeprefix("local://")
    return url if path == url and not is_path(url) else os.path.abspath(os.path.expanduser(path))


def unsigned(url: str) -> str:
    return url.partition("?")[0] if is_http(url) else url


def stable(url: str) -> str:
    """The address without its user and the parameters of a signature, which change while the file does not."""
    if is_pipe(url) or is_local(url):
        return url
    address, _, query = url.partition("?") if is_http(url) else (url, "", "")
    kept = [pair for pair in query.split("&") if pair and not _SIGNATURE.fullmatch(pair.partition("=")[0])]
    return "?".join([without_secrets(address), *filter(None, ["&".join(kept)])])


def root_of(url: str) -> str:
    """The part of an address that a backend is bound to: a host, a bucket, or an archive that the URL names."""
    return url if "::" in url and not is_http(url) else "/".join(url.split("/", 3)[:3])


def folder_of(url: str) -> str:
    """The folder, without a trailing slash. Empty for a command, and at the top of a bucket or server."""
    folder = "" if is_pipe(url) or in_archive(url) else unsigned(url).rpartition("/")[0]
    return "" if folder.endswith(":/") else folder


def parent_of(folder: str) -> str:
    """The folder above a folder. Empty at the top of a bucket, a server or a repository on the Hub."""
    return "" if _HUB_REPOSITORY.fullmatch(folder) else folder_of(folder)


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


def redact_url(url: str) -> str:
    """A shard's address without passwords, signatures, or the arguments of a command."""
    if is_pipe(url):
        program = re.match(r"""\s*(?:\w+=(?:"[^"]*"|'[^']*'|\S)*\s+)*([\w./-]*)""", url[5:])
        # Only its ending tells a shard's name from a secret.
        shards = [word for word in re.findall(r"""[^\s/'"=?|;&]+""", url) if word.endswith(suffixes.ALL)]
        return printable(" ... ".join([f"pipe:{program[1] if program else ''}", *shards[-1:]]))
    return printable(without_secrets(url), 1000)


def without_secrets(url: str) -> str:
    """One URL without its credentials and query string. Unlike in `redact_urls_in`, it may hold spaces."""
    return redact_urls_in(re.sub(r"(?s)(https?://[^?]*|://[^?]*(?=\?\w+=))\?.*", r"\1", url))
