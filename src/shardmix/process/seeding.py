"""Seeds the global random generators for user code, and puts them back afterwards."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """torch's CPU generator, numpy's and `random` get streams that differ from each other."""
    saved = torch.default_generator.get_state(), np.random.get_state(legacy=False), random.getstate()
    torch.default_generator.manual_seed(key)
    np.random.seed([1, key & 0xFFFFFFFF, key >> 32])
    random.seed(key)
    try:
        yield
    finally:
        torch.default_generator.set_state(saved[0])
        np.random.set_state(saved[1])
        random.setstate(saved[2])
