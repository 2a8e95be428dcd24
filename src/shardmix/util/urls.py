"""Parses the three kinds of address: local paths, fsspec URLs and ``pipe:`` commands.

Only this file tells them apart. An fsspec URL may be a chain of links, such as
``zip://a.tar::s3://bucket/all.zip``, in which each link reads from the next.
"""

import functools
import os
import posixpath
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

from shardmix.util import suffixes
from shardmix.util.text import printable, redact_urls_in

# The names of the query parameters that sign a URL at S3, GCS, CloudFront or Azure.
_SIGNATURE_PARAMETER = re.compile(
    r"(?i)x-(amz|goog)-.*|.*(sig|token|expires|policy|key-pair|access(key)?id).*|s[etpvr]|spr|sk\w+"
)
# hf://[kind/]owner/name[@revision]
_HUB_REPOSITORY = re.compile(
    r"hf://((datasets|models|spaces|buckets)/)?+[^/]+/[^/@]+(@(refs/\w+/)?[^/]+)?"
)
# The "::" between the links of a chain, but not one within an IPv6 address.
_LINK_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:]*\])")
# The query that names one version of an object in S3, Azure or GCS.
_VERSION_QUERY = re.compile(r"\?(versionId|versionid|generation)=[^?]+$")
# A URL, as group 1, and its query. Outside HTTP, a "?" is a wildcard unless "name=" follows it.
_URL_WITH_QUERY = re.compile(r"(?s)(https?://[^?]*|://[^?]*(?=\?\w+=))\?.*")
# A shell command's program, as group 1, after any assignments such as TOKEN="...".
_PROGRAM = re.compile(r"""\s*(?:\w+=(?:"[^"]*"|'[^']*'|\S)*\s+)*([\w./-]*)""")
# A word of a shell command, or one part of a path or URL in it.
_COMMAND_WORD = re.compile(r"""[^\s/'"=?|;&]+""")

_PROTOCOL_FAMILIES = {"https": "http", "s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}
# In these, an address names a bucket or a repository, and the storage options name the server.
_FAMILIES_WITH_ONE_ENDPOINT = ("s3", "gs", "az", "hf")


def is_pipe(url: str) -> bool:
    """Return whether an address is a shell command that writes a shard to its output."""
    return url.startswith("pipe:")


def is_local(url: str) -> bool:
    """Return whether an address that went through `normal` is a local path."""
    return url.startswith("/")


def all_local(addresses: Iterable[str]) -> bool:
    """Return whether `is_local` holds for all the addresses."""
    return all(map(is_local, addresses))


def is_path(url: str) -> bool:
    """Return whether an address, as a user wrote it, is a plain path and not a URL or a command."""
    return not (is_pipe(url) or "://" in url)


def is_http(url: str) -> bool:
    """Return whether an address is an HTTP or HTTPS URL."""
    return url.startswith(("http://", "https://"))


def in_archive(url: str) -> bool:
    """Return whether an address is a chain to a file inside another, such as a zip file."""
    return url.startswith(("zip://", "tar://", "libarchive://"))


def makes_commits(url: str) -> bool:
    """Return whether each write to an address is a commit, of which the Hub allows only so many."""
    return url.startswith("hf://")


def normal(url: str) -> str:
    """Normalize a local address to an absolute path. Any other is returned as it is."""
    if not is_path(url) and not url.startswith(("file://", "local://")):
        return url
    path = url.removeprefix("file://").removeprefix("local://")
    return os.path.abspath(os.path.expanduser(path))


def split_list(entry: str) -> list[str]:
    """Split webdataset's ``a.tar::b.tar`` into its addresses.

    An fsspec chain has the same separator. It stays whole, since its links are not named like
    shards.
    """
    if is_pipe(entry) or in_archive(entry):
        return [entry]
    pieces = _LINK_SEPARATOR.split(entry)
    are_shards = all(name_of(piece).lower().endswith(suffixes.ALL) for piece in pieces[:-1])
    return pieces if are_shards else [entry]


def last_link(url: str) -> str:
    """Return the link of a chain that its bytes come from. Any other address is its own."""
    if "::" not in url or is_http(url):
        return url
    for link in reversed(_LINK_SEPARATOR.split(url)):
        if "://" in link:
            return link
    return url


def protocol_family(url: str) -> str:
    """Return one name for all protocols with the same options, such as ``s3`` for ``s3a://``."""
    protocol = url.partition("://")[0]
    return _PROTOCOL_FAMILIES.get(protocol, protocol)


def server_of(url: str) -> str | None:
    """Return the server that gets an address's requests, and with them any credentials.

    For HTTP that is the protocol, the host and the port. All buckets of S3 or GCS, all containers
    of an Azure account and all repositories of the Hub are behind one endpoint, and so count as one
    server. A local path or a command has none.
    """
    if is_local(url) or is_pipe(url):
        return None
    root = root_of(last_link(url))
    without_query = re.split("[?#]", root)[0]
    return _server_of_root(without_query)


@functools.lru_cache(2**10)
def _server_of_root(root: str) -> str:
    protocol, _, authority = root.partition("://")
    family = protocol_family(root)
    host = authority.rpartition("@")[2].lower()
    names_azure_account = family == "az" and "." in host
    if family in _FAMILIES_WITH_ONE_ENDPOINT and not names_azure_account:
        return f"{family}://"
    if family == "http":
        default_port = ":443" if protocol == "https" else ":80"
        return f"{protocol}://{host.removesuffix(default_port)}"
    return f"{family}://{host}"


def hub_repository(url: str) -> str | None:
    """Return an ``hf://`` address up to its repository's name and revision. Others give None."""
    match = _HUB_REPOSITORY.match(url)
    return match[0] if match else None


def version_of(url: str) -> str:
    """Return the query that names a version of an object, such as ``?versionId=3``, or ""."""
    if "?" not in url or is_http(url) or is_local(url) or is_pipe(url):
        return ""
    match = _VERSION_QUERY.search(url)
    return match[0] if match else ""


def unsigned(url: str) -> str:
    """Return the address without its query, which is a signature or names a version."""
    if "?" not in url:
        return url
    if is_http(url):
        return url.partition("?")[0]
    return url.removesuffix(version_of(url))


def stable(url: str) -> str:
    """Return the address without its credentials and signature, which change while a file does not.

    A version, and the other parameters of an HTTP query, are kept.
    """
    if is_pipe(url) or is_local(url):
        return url
    if not is_http(url):
        return without_secrets(url) + version_of(url)
    address, _, query = url.partition("?")
    address = without_secrets(address)
    kept = [pair for pair in query.split("&") if pair and not _is_signature(pair)]
    return f"{address}?{'&'.join(kept)}" if kept else address


def _is_signature(query_pair: str) -> bool:
    name = query_pair.partition("=")[0]
    return _SIGNATURE_PARAMETER.fullmatch(name) is not None


def root_of(url: str) -> str:
    """Return the part of an address that a backend is bound to.

    That is its protocol with its host or bucket. For a chain it is all of it, archive included.
    """
    if "::" in url and not is_http(url):
        return url
    return "/".join(url.split("/", 3)[:3])


def folder_of(url: str) -> str:
    """Return the folder that holds an address, without a trailing slash.

    It is empty for a command, for a file in an archive, and for a bucket or a server itself.
    """
    if is_pipe(url) or in_archive(url):
        return ""
    folder = unsigned(url).rpartition("/")[0]
    return "" if folder.endswith(":/") else folder


def parent_of(folder: str) -> str:
    """Return the folder above a folder, or "" at the top of a bucket, server or Hub repository."""
    return "" if _HUB_REPOSITORY.fullmatch(folder) else folder_of(folder)


def name_of(url: str) -> str:
    """Return an address's file name, without any query. That of an HTTP URL is percent-decoded."""
    if "?" in url:
        url = unsigned(url)
    name = url.rpartition("/")[2]
    return unquote(name) if "%" in name and is_http(url) else name


def join(folder: str, name: str) -> str:
    """Resolve a name against a folder. The name may also be an absolute path or a whole URL."""
    if name.startswith("/") and is_http(folder):  # as in a browser, it starts at the server's root
        folder = root_of(folder)
        name = name[1:]
    elif name.startswith("/") or "://" in name:
        return normal(name)
    if is_http(folder):
        path, separator, query = name.partition("?")
        name = quote(path, safe="/%", errors="surrogateescape") + separator + query
    joined = f"{folder}/{name}"
    has_dot_segments = "./" in name or name.endswith(".")
    if not has_dot_segments:
        return joined
    protocol, separator, path = joined.rpartition("://")
    return protocol + separator + posixpath.normpath(path)


def redact_url(url: str) -> str:
    """Return an address for a message: without passwords, signatures or a command's arguments."""
    if is_pipe(url):
        return printable(_redact_command(url))
    return printable(without_secrets(url), 1000)


def _redact_command(url: str) -> str:
    """Keep only a command's program and its shard's name, as in ``pipe:curl ... a.tar``."""
    match = _PROGRAM.match(url.removeprefix("pipe:"))
    program = match[1] if match else ""
    shard = shard_in_command(url)
    return f"pipe:{program} ... {shard}" if shard else f"pipe:{program}"


def shard_in_command(url: str) -> str | None:
    """Return the last name of a shard in a command. Only its suffix tells it from a secret."""
    shards = [word for word in _COMMAND_WORD.findall(url) if word.endswith(suffixes.ALL)]
    return shards[-1] if shards else None


def without_secrets(url: str) -> str:
    """Remove one URL's credentials and query. Unlike in `redact_urls_in`, it may hold spaces."""
    if "?" not in url and "@" not in url:
        return url
    return redact_urls_in(_URL_WITH_QUERY.sub(r"\1", url))
