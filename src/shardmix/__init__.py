"""Mix weighted tar, Parquet, Arrow and JSON Lines shards into one exact, resumable stream.

The public names are those in `__all__`. They are imported on first use, so that the command line
starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardmix.errors import (
    BadSample,
    ConfigError,
    DataError,
    ShardmixError,
    ShardmixWarning,
    StateError,
    StorageError,
)

if TYPE_CHECKING:
    from shardmix.config.subset import Subset
    from shardmix.metrics.aggregator import BatchAggregator
    from shardmix.metrics.named import BatchAggregatorDict
    from shardmix.process.collate import collate
    from shardmix.process.flattening import flatten
    from shardmix.samplers.construction import get_sampler_by_name
    from shardmix.samplers.factory import get_data_loader
    from shardmix.samplers.mixing import MixedBatchSampler, StratifiedSubsetsBatchSampler
    from shardmix.samplers.sharded import ShardedSampler
    from shardmix.torch.loader import Loader
    from shardmix.torch.mixer import Mixer

__version__ = "0.1.0"
__all__ = [
    "BadSample",
    "BatchAggregator",
    "BatchAggregatorDict",
    "ConfigError",
    "DataError",
    "Loader",
    "MixedBatchSampler",
    "Mixer",
    "ShardedSampler",
    "ShardmixError",
    "ShardmixWarning",
    "StateError",
    "StorageError",
    "StratifiedSubsetsBatchSampler",
    "Subset",
    "collate",
    "flatten",
    "get_data_loader",
    "get_sampler_by_name",
]

_MODULE_OF = {
    "BatchAggregator": "metrics.aggregator",
    "BatchAggregatorDict": "metrics.named",
    "Loader": "torch.loader",
    "MixedBatchSampler": "samplers.mixing",
    "Mixer": "torch.mixer",
    "ShardedSampler": "samplers.sharded",
    "StratifiedSubsetsBatchSampler": "samplers.mixing",
    "Subset": "config.subset",
    "collate": "process.collate",
    "flatten": "process.flattening",
    "get_data_loader": "samplers.factory",
    "get_sampler_by_name": "samplers.construction",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'shardmix' has no attribute {name!r}")
        return getattr(importlib.import_module(f"shardmix.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
