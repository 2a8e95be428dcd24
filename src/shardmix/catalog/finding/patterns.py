"""Expands the braces and ``::`` lists under ``shards``, and tells globs and folders from files."""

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
from shardmix.formats.tokens.names import FLAT_SUFFIXES, MEGATRON_INDEX
from shardmix.util import urls
from shardmix.util.urls import redact_url

_MAX_SHARDS = 20_000_000  # that one pattern may stand for
_NUMBER_RANGE = re.compile(r"\{(\d{1,30})\.\.(\d{1,30})\}")


class ResolvedAddress(NamedTuple):
    """An address under ``shards``, with the shards that it led to.

    Attributes:
        text: The address, or an empty string if the kind is ``names``.
        kind: ``names`` for shards that the user named one by one or with braces, and ``list`` for a
            file that only lists shards. ``manifest`` for one that covers a whole dataset, with its
            splits. ``table`` for the folder of a Delta table. Otherwise ``glob`` or ``folder``.
        listing: The shards.
    """

    text: str
    kind: Literal["names", "list", "manifest", "glob", "folder", "table"]
    listing: Listing

    @classmethod
    def of_single_shards(cls, shards: list[str]) -> "ResolvedAddress":
        return cls("", "names", Listing.of(shards))

    @property
    def shards(self) -> list[str]:
        return self.listing.urls


def expand(entry: str) -> Iterator[str]:
    """Yield the addresses in an entry, by splitting webdataset's ``::`` lists and expanding braces.

    An fsspec chain, which also has ``::``, stays whole. A remote address keeps a slash at its end,
    which says that it is a folder.
    """
    for address in urls.split_list(entry):
        if not urls.is_pipe(address):
            address = urls.normal(address.strip())
        if "{" not in address:
            yield address
            continue
        existing, pattern = _split_at_existing_path(address)
        for name in expand_braces(pattern):
            yield existing + name


def _split_at_existing_path(url: str) -> tuple[str, str]:
    """Return the start of a local path that exists, and the rest.

    What exists is meant literally, even if it holds braces or brackets.
    """
    start = url if urls.is_local(url) else ""
    while start and not os.path.exists(start):
        start = start.rpartition("/")[0]
    return start, url[len(start) :]


def expand_braces(pattern: str) -> list[str]:
    """Return the names that a pattern such as ``shard-{000..099}.tar`` stands for."""
    # Multiplying the ranges finds most mistakes without building millions of names.
    ranges = _NUMBER_RANGE.findall(pattern)
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > _MAX_SHARDS:
        raise _too_many_error(pattern)
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), _MAX_SHARDS + 1))
    except ValueError:
        raise ConfigError(f"the braces in {redact_url(pattern)} do not match") from None
    if len(names) > _MAX_SHARDS:
        raise _too_many_error(pattern)
    return names


def _too_many_error(pattern: str) -> ConfigError:
    return ConfigError(f"{redact_url(pattern)} stands for more than {_MAX_SHARDS:,} shards")


def is_glob(url: str) -> bool:
    """Return whether an address has wildcards. Over HTTP, only ``*`` is one."""
    if urls.is_pipe(url):
        return False
    if urls.is_local(url) and glob.has_magic(url) and os.path.exists(url):
        return False
    if urls.is_http(url):
        return "*" in urls.unsigned(url)
    return glob.has_magic(urls.unsigned(url))


def looks_like_folder(url: str) -> bool:
    """Return whether an address is a folder. For a remote one, this is a guess from its name."""
    if urls.is_local(url):
        return os.path.isdir(url)
    if urls.is_pipe(url) or "?" in url:
        return False
    if url.endswith((*FLAT_SUFFIXES, MEGATRON_INDEX)):
        return False
    first_link = url.partition("::")[0]  # of an fsspec chain
    return not (is_shard(first_link) or is_shard(url))


def escape_folder(folder: str) -> str:
    """Escape the wildcards in a local folder's path, so that it can be the start of a glob."""
    return glob.escape(folder) if urls.is_local(folder) else folder


def split_glob(pattern: str) -> tuple[str, str]:
    """Split a glob into the folder before its first wildcard, and the rest."""
    existing, rest = _split_at_existing_path(urls.unsigned(pattern))
    wildcard = r"\*" if urls.is_http(pattern) else r"[*?\[]"
    before_wildcard = re.split(wildcard, rest)[0]
    fixed_folders = before_wildcard.rpartition("/")[0]
    return existing + fixed_folders, rest[len(fixed_folders) + 1 :]
