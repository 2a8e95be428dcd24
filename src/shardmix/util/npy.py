"""Inspects numpy's .npy files without loading their arrays."""

from typing import IO, Any

import numpy as np
from numpy.lib import format as npy


def is_npy(data: bytes) -> bool:
    """Return whether the bytes start like an .npy file."""
    return data.startswith(npy.MAGIC_PREFIX)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the array's shape and dtype, and leave the file at the array's first value."""
    version = npy.read_magic(file)
    if version == (1, 0):
        shape, _, dtype = npy.read_array_header_1_0(file)
    else:
        shape, _, dtype = npy.read_array_header_2_0(file)
    return shape, dtype
