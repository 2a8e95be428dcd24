"""Runs the user's transform, and seeds the global random generators for it."""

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
    """Return the transformed sample. Fields such as ``__key__`` stay, even if it drops them."""
    try:
        result = transform(dict(sample))
    except BadSample as error:
        message = f"{describe_sample(sample)}: the transform refused it: {printable(error)}"
        raise BadSample(message) from error
    except Exception as error:
        message = f"{describe_sample(sample)}: the transform raised {describe_error(error)}"
        failure = ShardmixError(message)
        # An exception's cause is lost when a worker pickles it, so the traceback goes into a note.
        users_frames = traceback.format_tb(error.__traceback__)[1:]
        failure.add_note("".join(users_frames))
        raise failure from error
    if not isinstance(result, Mapping):
        raise ConfigError(
            f"{describe_sample(sample)}: the transform returned {type(result).__name__}, and must "
            "return the sample as a dict. To leave samples out, use where. For another kind of "
            "batch, use collate"
        )
    kept = {name: sample[name] for name in sample if _is_ours(name)}
    return {**kept, **result}


def _is_ours(name: str) -> bool:
    """Tell whether a name is one such as ``__key__``, or ``__crop__.global`` for a view."""
    return name.startswith("__") and (name.endswith("__") or "__." in name)


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seed the global generators of torch (CPU), NumPy and `random`, and restore them afterwards.

    Each gets a different stream from the 64-bit `key`.
    """
    torch_state = torch.default_generator.get_state()
    numpy_state = np.random.get_state(legacy=False)
    python_state = random.getstate()
    torch.default_generator.manual_seed(key)
    np.random.seed([1, key & 0xFFFFFFFF, key >> 32])  # without the 1, it would equal `random`
    random.seed(key)
    try:
        yield
    finally:
        torch.default_generator.set_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
