"""Looks at numpy's npy files without loading their arrays."""

from typing import IO, Any

import numpy as np
from numpy.lib import format as npy


def is_npy(data: bytes) -> bool:
    return data.startswith(npy.MAGIC_PREFIX)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The array's shape and type. The file is left at its first value."""
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read(file)
    return shape, dtype
