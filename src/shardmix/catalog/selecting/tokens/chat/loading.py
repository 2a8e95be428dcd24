"""Finds the chat templates of `pack.template`, or else the tokenizer's, as transformers does."""

import os
from typing import Any

from shardmix.catalog.selecting.tokens.loading import read_config, read_file
from shardmix.config.lengths import Pack, is_jinja
from shardmix.errors import ConfigError, errors_at
from shardmix.util.text import describe_error, printable, to_text

DEFAULT = "default"
TOOL_USE = "tool_use"  # the name of a template that takes the default's place where there are tools

_FILES = {DEFAULT: "chat_template.jinja", TOOL_USE: "additional_chat_templates/tool_use.jinja"}


def template_sources(pack: Pack) -> dict[str, str]:
    """Return the Jinja texts of `DEFAULT` and of `TOOL_USE`, as far as there are any."""
    if pack.template is None:
        with errors_at("pack.tokenizer"):
            return _of_tokenizer(pack.tokenizer)
    if is_jinja(pack.template):
        return {DEFAULT: pack.template}
    with errors_at("pack.template"):
        if os.path.isfile(pack.template) and not pack.template.endswith(".json"):
            return {DEFAULT: _read_template(pack.template)}
        is_file_name = pack.template.endswith((".jinja", ".jinja2", ".j2", ".txt"))
        if not is_file_name and (sources := _of_tokenizer(pack.template)):
            return sources
        raise ConfigError(
            f"{printable(pack.template)!r} is no Jinja text, no file with one, and no tokenizer "
            "that has a chat template"
        )


def _read_template(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return _as_source(file.read())
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {printable(path)!r} ({describe_error(error)})") from None


def _as_source(data: bytes) -> str:
    return to_text(data).replace("\r\n", "\n")


def _of_tokenizer(given: Any) -> dict[str, str]:
    if not isinstance(given, str):
        return _by_name(getattr(given, "chat_template", None))
    in_files = {name: read_file(given, file, _as_source) for name, file in _FILES.items()}
    if any(in_files.values()):
        return _by_name(in_files)
    return _by_name(read_config(given, "tokenizer_config.json").get("chat_template"))


def _by_name(saved: Any) -> dict[str, str]:
    """Return the templates of a tokenizer's `chat_template`, which may name several."""
    if isinstance(saved, list):
        saved = {entry.get("name"): entry.get("template") for entry in saved}
    elif not isinstance(saved, dict):
        saved = {DEFAULT: saved}
    return {name: saved[name] for name in _FILES if saved.get(name)}
