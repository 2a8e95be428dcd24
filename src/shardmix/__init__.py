"""Mix weighted WebDataset tar shards into one exact, resumable PyTorch stream.

The public names are those listed here. They are imported on first use, so that the CLI starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardmix.errors import ConfigError, DataError, ShardmixError, ShardmixWarning, StateError, StorageError

if TYPE_CHECKING:
    from shardmix.config.subset import Subset
    from shardmix.torch.loader import Loader
    from shardmix.torch.mixer import Mixer

__version__ = "0.1.0"
__all__ = [
    "ConfigError",
    "DataError",
    "Loader",
    "Mixer",
    "ShardmixError",
    "ShardmixWarning",
    "StateError",
    "StorageError",
    "Subset",
]

_HOMES = {
    "Loader": "torch.loader",
    "Mixer": "torch.mixer",
    "Subset": "config.subset",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardmix' has no attribute {name!r}")
        return getattr(importlib.import_module(f"shardmix.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
