"""Adds up the samples and the bytes of the lookahead, as chunks enter and leave it."""

from collections import deque
from typing import NamedTuple

import numpy as np

from shardmix.read.sample_states import SampleStates
from shardmix.util.arrays import Ints

_NONE = np.empty(0, np.int64)


class _Counted(NamedTuple):
    samples: int
    unshared_bytes: float
    shared_slots: Ints


class LookaheadSize:
    """The totals of some consecutive chunks.

    The entries of one sample are spread over the chunks of a whole window, while the buffer holds
    that sample once. So it counts once here, for as long as any of the chunks has it.

    Attributes:
        samples: The samples of the chunks' batches, in which each entry counts.
        nbytes: What they take in memory.
    """

    def __init__(self) -> None:
        self.samples = 0
        self.nbytes = 0.0
        self._chunks: deque[_Counted] = deque()
        self._shared = SampleStates()  # its references count chunks

    def __len__(self) -> int:
        return len(self._chunks)

    def append(self, samples: int, nbytes: float, ids: Ints = _NONE, sizes: Ints = _NONE) -> None:
        """Count one more chunk.

        Args:
            samples: The samples of its batches.
            nbytes: What they would take if none came twice.
            ids: Numbers that tell those stored samples apart which may come again.
            sizes: The part of `nbytes` that each of those has.
        """
        slots = _NONE
        if len(ids):
            shared = self._shared
            distinct, first = np.unique(ids, return_index=True)
            slots = shared.find_or_add(distinct)
            is_new = shared.references[slots] == 0
            shared.references[slots] += 1
            shared.nbytes[slots[is_new]] = sizes[first[is_new]]
            self.nbytes += int(shared.nbytes[slots[is_new]].sum())
        chunk = _Counted(samples, nbytes - int(sizes.sum()), slots)
        self._chunks.append(chunk)
        self.samples += chunk.samples
        self.nbytes += chunk.unshared_bytes

    def drop_first(self) -> None:
        """Stop counting the earliest chunk."""
        samples, unshared_bytes, slots = self._chunks.popleft()
        shared = self._shared
        shared.references[slots] -= 1
        unused = slots[shared.references[slots] == 0]
        self.samples -= samples
        self.nbytes -= unshared_bytes + int(shared.nbytes[unused].sum())
