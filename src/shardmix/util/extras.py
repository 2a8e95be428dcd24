"""Says which of shardmix's extras to install, where something needs one."""

import importlib

from shardmix.errors import ConfigError
from shardmix.util.text import describe_error


def missing_extra(extra: str, purpose: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"{purpose} needs shardmix's {extra} extra. Install shardmix[{extra}] ({describe_error(error)})"
    )


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Import some modules of an extra, or say that `purpose` needs it."""
    try:
        for module in modules:
            importlib.import_module(module)
    except (ImportError, OSError) as error:  # the second is for a missing shared library
        raise missing_extra(extra, purpose, error) from None
