"""An open token file of any layout."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.errors import DataError
from shardmix.formats.tokens.arrays import StoredArray
from shardmix.formats.tokens.documents import Documents, Stretches
from shardmix.util.arrays import Bools


class TokenFile:
    """Reads the ids and the mask of any range of tokens. Several threads may use it at once.

    Opening one reads only sizes and headers, which also give its number of tokens.

    Args:
        ids: All of its tokens.
        mask: A 0 or a 1 for each of them, if it has a mask.
        documents: Where its documents lie, if that is known.
        index_traits: Bytes that change with the file which lists the documents.
        index_bytes: The memory that is held of that file.

    Attributes:
        samples: Its documents or, where those are unknown, stretches of a fixed length.
        header_bytes: What stands before its first token.
        nbytes: About the memory that it takes.
    """

    def __init__(
        self,
        ids: StoredArray,
        mask: StoredArray | None = None,
        documents: Documents | None = None,
        index_traits: Sequence[bytes] = (),
        index_bytes: int = 0,
    ) -> None:
        self._ids = ids
        self._mask = mask
        self._index_traits = index_traits
        self.tokens = ids.length
        self.dtype = ids.dtype
        self.size = ids.file.size
        self.header_bytes = ids.offset
        self.has_mask = mask is not None
        self.documents = documents
        self.samples = documents or Stretches(self.tokens)
        self.nbytes = 2**13 + index_bytes

    def fingerprint(self) -> str:
        """Return a hash of the sizes and first bytes of all its files, which their copies share."""
        parts = [f"{self.dtype.name} {self.tokens}".encode(), self._ids.file.head]
        if self._mask:
            parts.append(self._mask.file.head)
        return hashlib.blake2b(b"\n".join([*parts, *self._index_traits]), digest_size=8).hexdigest()

    def ids(self, start: int, stop: int) -> NDArray[Any]:
        """Return the tokens from `start` up to `stop`, in the stored type."""
        ids = self._ids.read(start, stop)
        if self.dtype.kind == "i" or self.dtype.itemsize == 8:
            signed = ids.view(f"i{self.dtype.itemsize}")
            if signed.min(initial=0) < 0:
                position = int(np.argmax(signed < 0))
                raise DataError(
                    f"its token {start + position:,} has the id {ids[position]}, which no "
                    f"vocabulary has. It is corrupt, or its type is not {self.dtype.name}"
                )
        return ids

    def mask(self, start: int, stop: int) -> Bools:
        """Tell for the tokens from `start` up to `stop` whether they are trained on."""
        assert self._mask is not None
        values = self._mask.read(start, stop).view(f"u{self._mask.dtype.itemsize}")
        if values.max(initial=0) > 1:
            position = start + int(np.argmax(values > 1))
            raise DataError(
                f"{self._mask.file.description} has a value other than 0 and 1, for token "
                f"{position:,}"
            )
        return values.astype(bool)
