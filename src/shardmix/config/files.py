"""Loads a config file: variables, relative paths and overrides."""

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


def read(path: str | os.PathLike[str], without: Iterable[str] = ()) -> dict[str, Any]:
    """A file's settings with their variables expanded, leaving some keys out."""
    path, left_out = os.path.expanduser(os.fspath(path)), {*without, "$schema"}
    try:
        with open(path, "rb") as file:
            config = parse(file.read(), path)
        if not isinstance(config, dict):
            raise ValueError("a config is a mapping of settings")
        return _expand({key: value for key, value in config.items() if key not in left_out}, "")
    except OSError as error:
        raise ConfigError(f"cannot read the config {redact_url(path)}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{redact_url(path)}: {error}") from None


def load(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Settings:
    config = read(path, overrides or ())
    _anchor(config, os.path.dirname(os.path.abspath(os.path.expanduser(path))))
    try:
        return checked(Settings, {**config, **(overrides or {})})
    except ConfigError as error:
        raise ConfigError(f"{redact_url(os.fspath(path))}: {error}") from None


def _expand(value: Any, where: str) -> Any:
    def variable(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise ValueError(f"{where}: the variable {match[1]} is not set, or is empty")
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {key: _expand(item, f"{where}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, where) for item in value]
    return re.sub(r"\$\{(\w+)\}", variable, value) if isinstance(value, str) else value


def _anchor(config: dict[str, Any], folder: str) -> None:
    """Make the config's relative paths start at its folder."""

    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(item) for item in value]
        if not isinstance(value, str) or not value.strip():
            return value
        value = value.strip()
        if not is_path(value):
            return value
        return "::".join(
            os.path.join(folder, os.path.expanduser(part)) for part in value.split("::")
        )

    def entries(value: Any) -> dict[str, Any]:
        return value if isinstance(value, dict) else {}

    def anchor_shards(sources: dict[str, Any]) -> None:
        for name, source in sources.items():
            if isinstance(source, dict):
                source.update(
                    {key: absolute(source[key]) for key in ("shards", "index") if key in source}
                )
            else:
                sources[name] = absolute(source)

    anchor_shards(entries(config.get("subsets")))
    for subset in map(entries, entries(config.get("subsets")).values()):
        anchor_shards(entries(subset.get("join")))
        for condition in map(entries, entries(subset.get("where")).values()):
            for key in condition.keys() & {"in_file", "not_in_file"}:
                condition[key] = absolute(condition[key])
    pack = entries(config.get("pack"))
    if isinstance(pack.get("tokenizer"), str) and os.path.exists(
        absolute(pack["tokenizer"])
    ):  # or else it is a name
        pack["tokenizer"] = absolute(pack["tokenizer"])
    if isinstance(config.get("cache"), dict):
        config["cache"]["dir"] = absolute(config["cache"].get("dir"))
