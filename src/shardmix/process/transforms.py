"""The user's transform, with the global random generators seeded for it."""

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shardmix.errors import BadSample, ConfigError, ShardmixError
from shardmix.process.collate import Sample
from shardmix.process.decoding import describe_sample
from shardmix.util.text import describe_error, printable


def transformed(transform: Callable[[Sample], Any], sample: Sample) -> Sample:
    """What a transform makes of a sample. The fields of the form ``__name__`` stay, even if it drops them."""
    try:
        result = transform(dict(sample))
    except BadSample as error:
        raise BadSample(
            f"{describe_sample(sample)}: the transform refused it: {printable(error)}"
        ) from error
    except Exception as error:
        failure = ShardmixError(
            f"{describe_sample(sample)}: the transform raised {describe_error(error)}"
        )
        failure.add_note(
            "".join(traceback.format_tb(error.__traceback__)[1:])
        )  # a cause does not survive pickling
        raise failure from error
    if not isinstance(result, Mapping):
        raise ConfigError(
            f"{describe_sample(sample)}: the transform returned {type(result).__name__}, and must return the sample "
            "as a dict. To leave samples out, use where. For another kind of batch, use collate"
        )
    return {
        **{
            name: value
            for name, value in sample.items()
            if name.startswith("__") and name.endswith("__")
        },
        **result,
    }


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
