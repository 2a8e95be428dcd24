"""Loads a config file, expands its ``${VARIABLES}``, and resolves its relative paths."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.text import parse
from shardmix.errors import ConfigError
from shardmix.util.urls import is_path, redact_url

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def load(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Settings:
    """Return the validated settings of a config file.

    Args:
        path: A YAML, JSON or TOML file. Relative paths in it start at its folder.
        overrides: Top-level settings that replace those of the file.
    """
    overrides = overrides or {}
    config = read(path, without=overrides)
    folder = os.path.dirname(os.path.abspath(os.path.expanduser(path)))
    _resolve_paths(config, folder)
    try:
        return checked(Settings, {**config, **overrides})
    except ConfigError as error:
        raise ConfigError(f"{redact_url(os.fspath(path))}: {error}") from None


def read(path: str | os.PathLike[str], without: Iterable[str] = ()) -> dict[str, Any]:
    """Return a file's settings as plain data, with its environment variables expanded.

    Args:
        path: A YAML, JSON or TOML file.
        without: Top-level keys to leave out. Their variables need not be set.
    """
    path = os.path.expanduser(os.fspath(path))
    left_out = {*without, "$schema"}
    try:
        with open(path, "rb") as file:
            config = parse(file.read(), path)
        if not isinstance(config, dict):
            raise ValueError("a config is a mapping of settings, such as `subsets: {...}`")
        kept = {key: value for key, value in config.items() if key not in left_out}
        return _expand_variables(kept, "")
    except OSError as error:
        raise ConfigError(f"cannot read the config {redact_url(path)}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{redact_url(path)}: {error}") from None


def _expand_variables(value: Any, setting: str) -> Any:
    """Expand the variables in all strings of a `value`. Errors name its dotted `setting`."""
    if isinstance(value, dict):
        return {
            key: _expand_variables(item, f"{setting}.{key}".lstrip("."))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_expand_variables(item, setting) for item in value]
    if isinstance(value, str):
        return _VARIABLE.sub(lambda match: _environment_variable(match[1], setting), value)
    return value


def _environment_variable(name: str, setting: str) -> str:
    value = os.environ.get(name)
    if value is None:
        raise ValueError(f"{setting}: the variable {name} is not set")
    if not value:
        raise ValueError(f"{setting}: the variable {name} is empty")
    return value


def _resolve_paths(config: dict[str, Any], folder: str) -> None:
    """Make the config's relative paths start at `folder`, in place.

    The config is not validated yet, so values of the wrong type are skipped.
    """
    subsets = _as_dict(config.get("subsets"))
    _resolve_shard_paths(subsets, folder)
    for subset in map(_as_dict, subsets.values()):
        _resolve_shard_paths(_as_dict(subset.get("join")), folder)
        for condition in _as_dict(subset.get("where")).values():
            _resolve_keys(_as_dict(condition), ("in_file", "not_in_file"), folder)

    _resolve_keys(config, ("after",), folder)
    _resolve_keys(_as_dict(config.get("cache")), ("dir",), folder)

    for settings in (config, *map(_as_dict, subsets.values())):
        _resolve_pack_paths(_as_dict(settings.get("pack")), folder)


def _resolve_pack_paths(pack: dict[str, Any], folder: str) -> None:
    for key in ("tokenizer", "template"):
        if isinstance(pack.get(key), str):
            path = _absolute(pack[key], folder)
            if os.path.exists(path):  # or else it is no path at all
                pack[key] = path


def _resolve_shard_paths(sources: dict[str, Any], folder: str) -> None:
    """Resolve the paths of subsets or joins, each of which is a mapping or only its `shards`."""
    for name, source in sources.items():
        if isinstance(source, dict):
            _resolve_keys(source, ("shards", "index"), folder)
            files = _as_dict(source.get("files"))
            _resolve_keys(files, list(files), folder)
        else:
            sources[name] = _absolute(source, folder)


def _resolve_keys(settings: dict[str, Any], keys: Iterable[str], folder: str) -> None:
    for key in keys:
        if key in settings:
            settings[key] = _absolute(settings[key], folder)


def _absolute(value: Any, folder: str) -> Any:
    """Resolve a path, or a list of paths, against `folder`. URLs and commands stay as they are."""
    if isinstance(value, list):
        return [_absolute(item, folder) for item in value]
    if not isinstance(value, str) or not value.strip():
        return value
    value = value.strip()
    if not is_path(value):
        return value
    paths = value.split("::")  # webdataset's way to write a list
    return "::".join(os.path.join(folder, os.path.expanduser(path)) for path in paths)


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
