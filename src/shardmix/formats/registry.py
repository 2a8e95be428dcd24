"""The formats that shardmix reads, and which of them a shard has."""

from collections.abc import Mapping, Sequence

from shardmix.errors import ConfigError, warn
from shardmix.formats import suffixes
from shardmix.formats.base import ShardFormat, Summary
from shardmix.formats.jsonl import JSONL
from shardmix.formats.parquet.format import PARQUET
from shardmix.formats.tar.format import TAR
from shardmix.util import urls
from shardmix.util.text import first_few

FORMATS: dict[str, ShardFormat] = {known.name: known for known in (TAR, PARQUET, JSONL)}


def format_in_name(url: str) -> ShardFormat | None:
    """The format that a file's name says. A command's arguments may say anything, so they are not asked."""
    name = "" if urls.is_pipe(url) else urls.name_of(url).lower()
    return next((known for known in FORMATS.values() if name.endswith(known.suffixes)), None)


def format_of(shards: Sequence[str]) -> ShardFormat:
    """The one format that the names of some shards say. Where they say none, it is tar."""
    if all(url.endswith(".tar") for url in shards):  # there may be millions
        return TAR
    found = {format_in_name(url) or (JSONL if is_json(url) else TAR): url for url in shards}
    if len(found) > 1:
        examples = " and ".join(f"{kind.name} ({urls.redact_url(url)})" for kind, url in found.items())
        raise ConfigError(
            f"the shards are of several formats: {examples}. Make each a subset of its own, or join them by key"
        )
    return next(iter(found))


def is_json(url: str) -> bool:
    """Whether a file is named ``.json``, as manifests and sidecars are, but also some files of JSON Lines."""
    return not urls.is_pipe(url) and urls.name_of(url).lower().endswith(".json")


def is_shard(url: str) -> bool:
    """Whether a file's name ends as a shard's does."""
    return urls.name_of(url).lower().endswith(suffixes.ALL)


def mentions_shard(text: str) -> bool:
    """Whether a shard's ending stands anywhere in a text, such as a key of a manifest."""
    return any(suffix in text for suffix in suffixes.ALL)


def warn_of_losses(summaries: Mapping[str, Summary]) -> None:
    """Name the shards, given by address, that have files which look like data but were skipped."""
    for shard_format in FORMATS.values():
        for note, cure in shard_format.losses.items():
            if shards := [urls.redact_url(url) for url, summary in summaries.items() if note in summary.notes]:
                warn(f"there are {note}, in {first_few(shards, 2)}. {cure}")
