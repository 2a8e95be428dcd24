"""The third step: the user's transform, with the global random generators seeded for it."""

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shardmix.errors import ConfigError, ShardmixError
from shardmix.process.decoding import Sample, describe_sample
from shardmix.util.text import describe_error


def transformed(transform: Callable[[Sample], Any], sample: Sample, flags: Sample) -> Sample:
    """What a transform makes of a sample. Its `flags` and its origin stay, even if the transform drops them."""
    try:
        result = transform(dict(sample))
    except Exception as error:
        failure = ShardmixError(f"{describe_sample(sample)}: the transform raised {describe_error(error)}")
        failure.add_note("".join(traceback.format_tb(error.__traceback__)[1:]))  # a cause does not survive pickling
        raise failure from error
    if not isinstance(result, Mapping):
        raise ConfigError(
            f"{describe_sample(sample)}: the transform returned {type(result).__name__}, and must return the sample "
            "as a dict. To leave samples out, use where. For another kind of batch, use collate"
        )
    origin = {name: sample[name] for name in ("__key__", "__url__", "__subset__")}
    return {**flags, **origin, **result}


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seed torch's CPU generator, numpy's and `random`, each with its own stream, and put them back afterwards."""
    of_torch, of_python = torch.default_generator.get_state(), random.getstate()
    of_numpy = np.random.get_state(legacy=False)
    torch.default_generator.manual_seed(key)
    np.random.seed([1, key & 0xFFFFFFFF, key >> 32])
    random.seed(key)
    try:
        yield
    finally:
        torch.default_generator.set_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
