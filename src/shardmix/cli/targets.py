"""Makes settings of a SHARDS_OR_CONFIG argument."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from shardmix.catalog.finding.manifests import is_manifest
from shardmix.config import files
from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.subset import ShardSettings
from shardmix.config.text import parse
from shardmix.errors import ConfigError
from shardmix.plan.weights import is_zero
from shardmix.util.urls import is_path


def _is_config(target: str) -> bool:
    if not is_path(target) or not target.lower().endswith(files.SUFFIXES):
        return False
    with contextlib.suppress(OSError, ValueError):  # loading it as a config reports these
        return not is_manifest(parse(Path(os.path.expanduser(target)).read_bytes(), target))
    return True


def settings_of(
    targets: list[str], storage_options: str | None, shard_format: str | None = None
) -> Settings:
    if (
        len(targets) == 1
        and not (shard_format and targets[0].lower().endswith(".json"))
        and _is_config(targets[0])
    ):
        if shard_format:
            raise ConfigError("--format is for shards. In a config, set format on the subset")
        if storage_options:
            raise ConfigError(
                "--storage-options is for shards. In a config, set storage_options on the subset"
            )
        return files.load(targets[0])
    try:
        options = json.loads(storage_options or "{}")
    except ValueError as error:
        raise ConfigError(f"--storage-options is not JSON: {error}") from None
    subset = {"shards": targets, "format": shard_format, "storage_options": options, "split": "all"}
    return checked(Settings, {"subsets": {"shards": subset}})


def sources_in_use(settings: Settings) -> Iterator[tuple[str, str | None, ShardSettings]]:
    """Each subset's own shards and those of its joins, with both names. One that never has a weight is left out."""
    later = {
        name
        for stage in settings.schedule
        for name, weight in stage.weights.items()
        if not is_zero(weight)
    }
    for name, subset in settings.subsets.items():
        if name in later or not is_zero(subset.weight):
            yield name, None, subset
            yield from ((name, join, subset.joined(join)) for join in subset.join)
