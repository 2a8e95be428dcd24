"""Turns the SHARDS_OR_CONFIG argument of `index` and `check` into settings."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardmix.catalog.finding.finder import Finder, ManifestCache
from shardmix.catalog.finding.manifests import is_manifest, read_unless_rows
from shardmix.catalog.selecting.tokens.stored_field import field_of_stored_ids
from shardmix.catalog.shard_start import first_of, glance_at_fields
from shardmix.config import files
from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.storage import StorageConfig
from shardmix.config.subset import ShardSettings
from shardmix.config.text import parse
from shardmix.errors import ConfigError, ShardmixError
from shardmix.formats.registry import MEGATRON
from shardmix.plan.weights import is_zero
from shardmix.storage.storage import Storage
from shardmix.util.urls import is_path


class Source(NamedTuple):
    """One set of shards in a config: those of a subset, or of one of its joins."""

    subset: str
    join: str | None
    settings: ShardSettings


def settings_of(
    targets: list[str],
    storage_options: str | None,
    shard_format: str | None = None,
    dtype: str | None = None,
) -> Settings:
    """Load the config that `targets` names, or else make settings with one subset of all `targets`.

    Args:
        targets: The command's arguments: one config, or any number of addresses of shards.
        storage_options: The text of ``--storage-options``, which is only for shards.
        shard_format: The value of ``--format``, which is only for shards.
        dtype: That of ``--dtype``, likewise.
    """
    if len(targets) == 1 and _is_config(targets[0], shard_format):
        if shard_format:
            raise ConfigError("--format is for shards. In a config, set format on the subset")
        if dtype:
            raise ConfigError("--dtype is for shards. In a config, set dtype on the subset")
        if storage_options:
            raise ConfigError(
                "--storage-options is for shards. In a config, set storage_options on the subset"
            )
        return files.load(targets[0])

    try:
        options = json.loads(storage_options or "{}")
    except ValueError as error:
        raise ConfigError(f"--storage-options is not JSON: {error}") from None
    subset = {
        "shards": targets,
        "format": shard_format,
        "dtype": dtype,
        "storage_options": options,
        "split": "all",
    }
    return checked(Settings, {"subsets": {"shards": subset}})


def _is_config(target: str, shard_format: str | None) -> bool:
    """Return whether an argument is a config, and not a manifest or a shard with a like suffix."""
    if not is_path(target) or not target.lower().endswith(files.SUFFIXES):
        return False
    if shard_format and target.lower().endswith(".json"):  # it may be a shard of JSON Lines
        return False
    with contextlib.suppress(ShardmixError, ValueError):  # loading it as a config reports these
        data = read_unless_rows(
            Storage({}, StorageConfig()), os.path.abspath(os.path.expanduser(target))
        )
        return data is not None and not is_manifest(parse(data, target))
    return True


def sources_in_use(settings: Settings) -> Iterator[Source]:
    """Yield each subset that ever has a weight above 0, followed by its joins."""
    scheduled: set[str] = set()
    for stage in settings.schedule:
        scheduled.update(name for name, weight in stage.weights.items() if not is_zero(weight))

    for name, subset in settings.subsets.items():
        if is_zero(subset.weight) and name not in scheduled:
            continue
        yield Source(name, None, subset)
        for join in subset.join:
            yield Source(name, join, subset.joined(join))


def with_stored_ids_found(settings: Settings, manifests: ManifestCache) -> Settings:
    """Mark the subsets that store token ids, as building a mix does."""
    for name, join, _ in sources_in_use(settings):
        if join is None:
            if _is_megatron_by_its_files(settings, manifests, name):
                settings = settings.with_format(name, MEGATRON.name)
            first_fields = functools.partial(_first_fields, settings, manifests, name)
            if field := field_of_stored_ids(settings, name, functools.cache(first_fields)):
                settings = settings.with_stored_ids(name, field)
    return settings


def _is_megatron_by_its_files(settings: Settings, manifests: ManifestCache, name: str) -> bool:
    """Tell whether a subset of packed tokens has that format without saying so."""
    subset = settings.subsets[name]
    if subset.format or not settings.packs_tokens:
        return False
    finder = Finder(subset, Storage(subset.storage_options, settings), manifests)
    with contextlib.suppress(ShardmixError):  # the command's own work reports it
        finder.shards()
        return finder.format is MEGATRON
    return False


def _first_fields(
    settings: Settings, manifests: ManifestCache, name: str, join: str | None
) -> dict[str, Any]:
    """Return the fields of a source's first sample. The command's own work reports any fault."""
    subset = settings.subsets[name]
    source = subset.joined(join) if join else subset
    storage = Storage(source.storage_options, settings)
    finder = Finder(source, storage, manifests)
    with contextlib.suppress(ShardmixError):
        for url in finder.shards().urls:
            if fields := first_of(glance_at_fields(finder.format, storage, url, None)):
                return fields
    return {}
