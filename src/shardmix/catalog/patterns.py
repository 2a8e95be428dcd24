"""From what a user writes under ``shards`` to a list of addresses."""

import glob
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator

from braceexpand import braceexpand

from shardmix.catalog import shared_index
from shardmix.errors import ConfigError, warn
from shardmix.formats.base import ShardFormat
from shardmix.formats.registry import FORMATS, format_in_name, is_json, is_shard
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.urls import redact_url

_MOST = 20_000_000
_TRAINING, _HELD_OUT = {"train", "training"}, {"test", "testing", "val", "valid", "validation", "eval", "dev"}


def _existing_start(url: str) -> tuple[str, str]:
    """Split off the part of a local path that exists. It is meant literally, whatever brackets it holds."""
    start = url if urls.is_local(url) else ""
    while start and not os.path.exists(start):
        start = start.rpartition("/")[0]
    return start, url[len(start) :]


def expand(entry: str) -> Iterator[str]:
    """Split a webdataset ``::`` list, and expand braces. A piece without a path is a link in an fsspec chain."""
    pieces = [entry] if urls.is_pipe(entry) else re.split(r"::(?![0-9a-fA-F:]*\])", entry)
    if urls.in_archive(entry) or not all(is_shard(piece) for piece in pieces[:-1]):
        pieces = [entry]
    for piece in pieces:
        piece = piece if urls.is_pipe(piece) else urls.normal(piece.strip()).rstrip("/")
        literal, pattern = _existing_start(piece) if "{" in piece else (piece, "")
        yield from (literal + name for name in braces(pattern))


def braces(pattern: str) -> list[str]:
    ranges = re.findall(r"\{(\d{1,30})\.\.(\d{1,30})\}", pattern)
    too_many = math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > _MOST
    try:
        names = [] if too_many else list(itertools.islice(braceexpand(pattern, escape=False), _MOST + 1))
    except ValueError:
        raise ConfigError(f"the braces in {redact_url(pattern)} do not match") from None
    if too_many or len(names) > _MOST:
        raise ConfigError(f"{redact_url(pattern)} stands for more than {_MOST:,} shards")
    return names


def is_glob(url: str) -> bool:
    if urls.is_pipe(url) or (urls.is_local(url) and glob.has_magic(url) and os.path.exists(url)):
        return False
    return "*" in urls.unsigned(url) if urls.is_http(url) else glob.has_magic(url)


def is_folder(url: str) -> bool:
    """For remote addresses this is a guess, and the address may still turn out to be a shard."""
    if urls.is_local(url):
        return os.path.isdir(url)
    return not (urls.is_pipe(url) or is_shard(url.partition("::")[0]) or is_shard(url) or "?" in url)


def matches(storage: Storage, pattern: str, wanted: ShardFormat | None) -> list[str]:
    """The files that match. An open ending, as in ``data/*``, leaves out the sidecars among the shards."""
    literal, rest = _existing_start(pattern)
    found = storage.glob(glob.escape(literal) + rest)
    return shards_among(found, wanted, pattern) or found if pattern.endswith("*") else found


def in_folder(storage: Storage, folder: str, wanted: ShardFormat | None) -> list[str]:
    """The shards in a folder or, if it has none of its own, in the folders below it. Tars there beat other formats."""
    escaped = glob.escape(folder) if urls.is_local(folder) else folder
    own = storage.glob(f"{escaped}/*")
    if found := shards_among(own, wanted or FORMATS["tar"], folder):
        return found
    below = storage.glob(f"{escaped}/**/*")
    found = shards_among(below, wanted or FORMATS["tar"], folder)
    return found or shards_among(own, wanted, folder) or shards_among(below, wanted, folder)


def shards_among(files: list[str], wanted: ShardFormat | None, place: str) -> list[str]:
    """The files whose names say the `wanted` format, or else the first format that any of them has."""
    by_format = defaultdict(list)
    for url in files:
        by_format[format_in_name(url)].append(url)
    if wanted is FORMATS["jsonl"]:
        plain = [url for url in files if is_json(url) and not url.endswith(shared_index.AT_FOLDER)]
        if wanted not in by_format:
            return plain
        if plain:
            warn(f"{redact_url(plain[0])} and any other .json files there are left out. If they are shards, name them")
    present = [own for own in FORMATS.values() if own in by_format and wanted in (None, own)]
    if len(present) > 1 and present[0].has_rows:  # beside tars, the others are metadata
        used, other = (own.name for own in present)
        warn(f"{redact_url(place)} has both {used} and {other} files, and only {used} is used. Set format to choose")
    return by_format[present[0]] if present else []


def warn_of_mixed_splits(folder: str, shards: list[str]) -> None:
    """Say so if a folder has shards for training and for testing, by the words in their paths below it."""
    words = {word for shard in shards for word in re.findall("[a-z]+", shard[len(folder) :].lower())}
    if words & _TRAINING and (held_out := words & _HELD_OUT):
        warn(
            f"the folder {redact_url(folder)} has shards named both {min(words & _TRAINING)} and {min(held_out)}, "
            "and all are used. Name the folder or the shards of one split, or set split: all"
        )
