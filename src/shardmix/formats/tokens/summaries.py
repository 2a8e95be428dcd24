"""What a token file's `Summary` says, so that a catalog knows it without opening the file.

Its `length` counts each token as the int64 that a batch has. The last digit of its fingerprint
tells which companions it has.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.formats.tokens.file import TokenFile
from shardmix.util.arrays import Bools, Ints

TOKEN_BYTES = 8
_HAS_DOCUMENTS, _HAS_MASK, _IS_SET = 1, 2, 8  # the last keeps a fingerprint from being 0


def fingerprint_of(file: TokenFile) -> str:
    """Return a file's `Summary.mark`."""
    flags = _IS_SET + _HAS_DOCUMENTS * (file.documents is not None) + _HAS_MASK * file.has_mask
    return f"{file.fingerprint()[:-1]}{flags:x}"


def tokens_in(rows: NDArray[Any]) -> Ints:
    """Return the number of tokens in each shard, given the `rows` of a catalog."""
    return rows["length"].clip(0) // TOKEN_BYTES


def knows_documents(rows: NDArray[Any]) -> Bools:
    """Tell for each shard of a catalog whether its samples are documents, and not stretches."""
    return rows["mark"] & np.uint64(_HAS_DOCUMENTS) != 0


def has_mask(rows: NDArray[Any]) -> Bools:
    """Tell for each shard of a catalog whether it has a mask."""
    return rows["mark"] & np.uint64(_HAS_MASK) != 0
