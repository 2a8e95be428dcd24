"""The formats that shardmix reads, and which of them a shard has."""

from collections.abc import Sequence
from typing import get_args

from shardmix.config.subset import ShardSettings, TokenType
from shardmix.errors import ConfigError
from shardmix.formats.base import ShardFormat
from shardmix.formats.columnar.format import ColumnarFormat
from shardmix.formats.jsonl import JSONL
from shardmix.formats.tar.format import TAR
from shardmix.formats.tokens.format import FlatFormat, MegatronFormat
from shardmix.util import suffixes, urls

PARQUET = ColumnarFormat("parquet", suffixes.PARQUET, "shardmix.formats.parquet.shard:ParquetShard")
ARROW = ColumnarFormat("arrow", suffixes.ARROW, "shardmix.formats.arrow.shard:ArrowShard")
MEGATRON = MegatronFormat()
_FLAT = {dtype: FlatFormat(dtype) for dtype in (None, *get_args(TokenType))}
_TOLD_BY_NAME = (TAR, PARQUET, JSONL, ARROW)  # many other files end as token files do
FORMATS: dict[str, ShardFormat] = {
    known.name: known for known in (*_TOLD_BY_NAME, MEGATRON, *_FLAT.values())
}


def format_set_in(settings: ShardSettings) -> ShardFormat | None:
    """Return the format that `format` and `dtype` name, or None if the shards are to tell."""
    if settings.format == "tokens" or settings.dtype:
        return _FLAT[settings.dtype]
    if settings.folder:  # its shards are the rows that `catalog/finding/file_folders` writes
        return JSONL
    return FORMATS[settings.format] if settings.format else None


def format_in_name(url: str) -> ShardFormat | None:
    """Return the format that a file's name tells. A command's arguments tell none."""
    name = "" if urls.is_pipe(url) else urls.name_of(url).lower()
    return next((known for known in _TOLD_BY_NAME if name.endswith(known.suffixes)), None)


def format_of(shards: Sequence[str]) -> ShardFormat:
    """Return the one format that the names of some shards tell. Where they tell none, it is tar."""
    if all(url.endswith(".tar") for url in shards):  # there may be millions
        return TAR
    found = {format_in_name(url) or (JSONL if is_json(url) else TAR): url for url in shards}
    if len(found) > 1:
        examples = [f"{known.name} ({urls.redact_url(url)})" for known, url in found.items()]
        raise ConfigError(
            f"the shards are of several formats: {' and '.join(examples)}. Make each a subset of "
            "its own, or join them by key"
        )
    return next(iter(found))


def is_json(url: str) -> bool:
    """Tell whether a file is named ``.json``, as manifests are, but also some JSON Lines."""
    return not urls.is_pipe(url) and urls.name_of(url).lower().endswith(".json")


def is_shard(url: str) -> bool:
    """Tell whether a file's name ends as a shard's does."""
    return urls.name_of(url).lower().endswith(suffixes.ALL)


def mentions_shard(text: str) -> bool:
    """Tell whether a shard's ending stands anywhere in a text, such as a key of a manifest."""
    return any(suffix in text for suffix in suffixes.ALL)
