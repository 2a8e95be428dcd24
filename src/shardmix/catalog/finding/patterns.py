"""From what a user writes under ``shards`` to a list of addresses."""

import glob
import itertools
import math
import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from braceexpand import braceexpand

from shardmix.catalog.listing import Listing
from shardmix.errors import ConfigError
from shardmix.formats.registry import is_shard
from shardmix.util import urls
from shardmix.util.urls import redact_url

_MOST = 20_000_000


class Found(NamedTuple):
    """The shards that one address led to, or several addresses that are each a shard."""

    text: str  # the address
    kind: Literal[
        "names", "list", "manifest", "glob", "folder", "table"
    ]  # a manifest is a list that a tool keeps
    listing: Listing

    @property
    def shards(self) -> list[str]:
        return self.listing.urls


def _existing_start(url: str) -> tuple[str, str]:
    """Split off the part of a local path that exists. It is meant literally, whatever brackets it holds."""
    start = url if urls.is_local(url) else ""
    while start and not os.path.exists(start):
        start = start.rpartition("/")[0]
    return start, url[len(start) :]


def expand(entry: str) -> Iterator[str]:
    """Split a webdataset ``::`` list, and expand braces. A piece without a path is a link in an fsspec chain.

    A remote address keeps a slash at its end, which says that it is a folder.
    """
    for piece in urls.split_list(entry):
        piece = piece if urls.is_pipe(piece) else urls.normal(piece.strip())
        literal, pattern = _existing_start(piece) if "{" in piece else (piece, "")
        yield from (literal + name for name in braces(pattern))


def braces(pattern: str) -> list[str]:
    ranges = re.findall(r"\{(\d{1,30})\.\.(\d{1,30})\}", pattern)
    too_many = math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > _MOST
    try:
        names = (
            []
            if too_many
            else list(itertools.islice(braceexpand(pattern, escape=False), _MOST + 1))
        )
    except ValueError:
        raise ConfigError(f"the braces in {redact_url(pattern)} do not match") from None
    if too_many or len(names) > _MOST:
        raise ConfigError(f"{redact_url(pattern)} stands for more than {_MOST:,} shards")
    return names


def is_glob(url: str) -> bool:
    if urls.is_pipe(url) or (urls.is_local(url) and glob.has_magic(url) and os.path.exists(url)):
        return False
    return "*" in urls.unsigned(url) if urls.is_http(url) else glob.has_magic(urls.unsigned(url))


def is_folder(url: str) -> bool:
    """For remote addresses this is a guess, and the address may still turn out to be a shard."""
    if urls.is_local(url):
        return os.path.isdir(url)
    return not (
        urls.is_pipe(url) or is_shard(url.partition("::")[0]) or is_shard(url) or "?" in url
    )


def escaped(folder: str) -> str:
    """Return a folder as the start of a glob."""
    return glob.escape(folder) if urls.is_local(folder) else folder


def split_glob(pattern: str) -> tuple[str, str]:
    """Return the folder that a glob spells out, and the rest of it."""
    existing, rest = _existing_start(urls.unsigned(pattern))
    fixed = re.split(r"\*" if urls.is_http(pattern) else r"[*?\[]", rest)[0].rpartition("/")[0]
    return existing + fixed, rest[len(fixed) + 1 :]
