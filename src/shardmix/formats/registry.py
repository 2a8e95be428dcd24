"""The formats that shardmix reads, and which of them a shard has."""

from collections.abc import Mapping

from shardmix.errors import warn
from shardmix.formats import suffixes
from shardmix.formats.base import ShardFormat, Summary
from shardmix.formats.tar.format import TAR
from shardmix.util import urls
from shardmix.util.text import first_few

FORMATS: tuple[ShardFormat, ...] = (TAR,)


def format_of(url: str) -> ShardFormat:
    """The format that a shard's name says. One without a known ending, such as a command, is taken for a tar."""
    name = urls.name_of(url).lower()
    return next((shard_format for shard_format in FORMATS if name.endswith(shard_format.suffixes)), TAR)


def is_shard(url: str) -> bool:
    """Whether a file's name ends as a shard's does."""
    return urls.name_of(url).lower().endswith(suffixes.ALL)


def mentions_shard(text: str) -> bool:
    """Whether a shard's ending stands anywhere in a text, such as a key of a manifest."""
    return any(suffix in text for suffix in suffixes.ALL)


def warn_of_losses(summaries: Mapping[str, Summary]) -> None:
    """Name the shards, given by address, that have files which look like data but were skipped."""
    for shard_format in FORMATS:
        for note, cure in shard_format.losses.items():
            if shards := [urls.redact_url(url) for url, summary in summaries.items() if note in summary.notes]:
                warn(f"there are {note}, in {first_few(shards, 2)}. {cure}")
