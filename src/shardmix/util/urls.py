"""The three kinds of address: local paths, fsspec URLs and ``pipe:`` commands. Only this file tells them apart."""

import functools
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
_HUB_REPOSITORY = re.compile(
    r"hf://((datasets|models|spaces|buckets)/)?+[^/]+/[^/@]+(@(refs/\w+/)?[^/]+)?"
)
_LINK_MARK = re.compile(r"::(?![0-9a-fA-F:]*\])")  # not within an IPv6 address
_VERSION = re.compile(
    r"\?(versionId|versionid|generation)=[^?]+$"
)  # of an object in S3, Azure or GCS
_FAMILIES = {"https": "http", "s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}
_ONE_ENDPOINT = (
    "s3",
    "gs",
    "az",
    "hf",
)  # their addresses name a bucket or a repository, and the options a server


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


def split_list(entry: str) -> list[str]:
    """The addresses in webdataset's ``a.tar::b.tar``. An fsspec chain has the same mark, and stays whole."""
    if is_pipe(entry) or in_archive(entry):
        return [entry]
    pieces = _LINK_MARK.split(entry)
    are_shards = all(name_of(piece).lower().endswith(suffixes.ALL) for piece in pieces[:-1])
    return pieces if are_shards else [entry]


def last_link(url: str) -> str:
    """The address in an fsspec chain that its bytes come from. Any other address stays as it is."""
    if "::" not in url or is_http(url):
        return url
    return next((link for link in reversed(_LINK_MARK.split(url)) if "://" in link), url)


def protocol_family(url: str) -> str:
    """One name for all protocols that take the same options, such as ``s3`` for ``s3a://``."""
    protocol = url.partition("://")[0]
    return _FAMILIES.get(protocol, protocol)


def server_of(url: str) -> str | None:
    """Who gets the requests for an address, and with them any keys. None for a local path or a command.

    For HTTP that is the protocol, the host and the port. All buckets of S3 or GCS, all containers of an Azure account
    and all repositories of the Hub are behind one endpoint, and so are one server.
    """
    if is_local(url) or is_pipe(url):
        return None
    return _server_at(re.split("[?#]", root_of(last_link(url)))[0])


@functools.lru_cache(2**10)
def _server_at(root: str) -> str:
    protocol, _, authority = root.partition("://")
    family, host = protocol_family(root), authority.rpartition("@")[2].lower()
    names_account = family == "az" and "." in host
    if family in _ONE_ENDPOINT and not names_account:
        return f"{family}://"
    if family == "http":
        return f"{protocol}://{host.removesuffix(':443' if protocol == 'https' else ':80')}"
    return f"{family}://{host}"


def hub_repository(url: str) -> str | None:
    """The start of an address on the Hub, up to its repository's name and any revision."""
    found = _HUB_REPOSITORY.match(url)
    return found[0] if found else None


def version_of(url: str) -> str:
    """The end of an address that names one version of an object, such as ``?versionId=3``. Most have none."""
    if "?" not in url or is_http(url) or is_local(url) or is_pipe(url):
        return ""
    found = _VERSION.search(url)
    return found[0] if found else ""


def unsigned(url: str) -> str:
    """The address without its query, which is a signature or names a version."""
    return url.partition("?")[0] if is_http(url) else url.removesuffix(version_of(url))


def stable(url: str) -> str:
    """The address without its user and the parameters of a signature, which change while the file does not."""
    if is_pipe(url) or is_local(url):
        return url
    address, _, query = url.partition("?") if is_http(url) else (url, "", "")
    kept = [
        pair
        for pair in query.split("&")
        if pair and not _SIGNATURE.fullmatch(pair.partition("=")[0])
    ]
    return "?".join([without_secrets(address), *filter(None, ["&".join(kept)])]) + version_of(url)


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
    if "?" in url:
        url = unsigned(url)
    name = url.rpartition("/")[2]
    return unquote(name) if is_http(url) else name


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
        shards = [
            word for word in re.findall(r"""[^\s/'"=?|;&]+""", url) if word.endswith(suffixes.ALL)
        ]
        return printable(" ... ".join([f"pipe:{program[1] if program else ''}", *shards[-1:]]))
    return printable(without_secrets(url), 1000)


def without_secrets(url: str) -> str:
    """One URL without its credentials and query string. Unlike in `redact_urls_in`, it may hold spaces."""
    return redact_urls_in(re.sub(r"(?s)(https?://[^?]*|://[^?]*(?=\?\w+=))\?.*", r"\1", url))
