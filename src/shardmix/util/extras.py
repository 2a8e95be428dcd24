"""Tells the user which of shardmix's extras to install when an optional dependency is missing."""

import importlib

from shardmix.errors import ConfigError
from shardmix.util.text import describe_error


def missing_extra(extra: str, purpose: str, error: Exception) -> ConfigError:
    """Return the error which says that `purpose` needs an extra, whose import raised `error`."""
    return ConfigError(
        f"{purpose} needs shardmix's {extra} extra. "
        f"Install shardmix[{extra}] ({describe_error(error)})"
    )


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Import the `modules` of an extra, or raise a `ConfigError` that says `purpose` needs it."""
    try:
        for module in modules:
            importlib.import_module(module)
    except (ImportError, OSError) as error:  # OSError means that a shared library is missing
        raise missing_extra(extra, purpose, error) from None
