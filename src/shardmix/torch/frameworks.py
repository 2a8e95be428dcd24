"""Refuses the ways in which Accelerate and Lightning would lose samples or the position."""

import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

from shardmix.errors import ConfigError


def _calling_modules(*class_names: str) -> Iterator[str]:
    """Yield the module of each method on the call stack that belongs to a class of these names."""
    prefixes = tuple(f"{name}." for name in class_names)
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_qualname.startswith(prefixes):
            yield frame.f_globals["__name__"]


def refuse_accelerate_splitting(world: int) -> None:
    """Refuse to let Accelerate divide a mix among the ranks. Only the call stack shows that."""
    if world == 1:
        return
    if "accelerate.data_loader" in _calling_modules("DataLoaderDispatcher", "IterableDatasetShard"):
        raise ConfigError(
            "Accelerate would divide this mix among the ranks, but each rank's mix is its own "
            "share already, so data would be lost. Use shardmix.Loader and leave it out of "
            "prepare(), or use shardmix.huggingface.Trainer in place of transformers' own"
        )


def refuse_lightning_prefetch() -> None:
    """Refuse to let Lightning take a batch early, as it does from a loader without a length.

    Only the call stack shows that it does.
    """
    modules = _calling_modules("_PrefetchDataFetcher")
    if any(module.endswith(".loops.fetchers") for module in modules):
        raise ConfigError(
            "Lightning fetches ahead of a mix with stop: never, so its checkpoints would have the "
            "wrong position. Set stop: {steps: N}, where N may be the length of the whole run"
        )


def refuse_rebuilt_loader(batch: Any) -> NoReturn:
    """Refuse to deliver a batch. This is each Loader's `collate_fn` attribute.

    A Loader never calls it. A DataLoader that was built from a Loader's attributes does.
    """
    raise ConfigError(
        "a shardmix.Loader was rebuilt as another DataLoader, which would split the data again and "
        "lose the position. With Accelerate, leave the loader out of prepare() and pass it to "
        "register_for_checkpointing()"
    )
