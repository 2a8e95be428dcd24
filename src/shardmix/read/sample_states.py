"""The `ReadBuffer`'s bookkeeping: a map from sample ids to their states, kept in arrays.

A dict would cost more for each sample than reading a short text does.
"""

import numpy as np

from shardmix.util.arrays import Ints

MISSING, REQUESTED, HELD, FAILED = range(4)
NOT_DUE = np.iinfo(np.int64).max  # as `due`: the sample is in no chunk of the lookahead

_UNKNOWN = 0  # the slot of every id that has none. It counts as failed, so that nobody reads it
_COLUMNS = ("ids", "references", "due", "state", "nbytes", "slab", "row")


class SampleStates:
    """Gives each sample a slot, which is its position in the following arrays.

    A sample keeps its slot for as long as it is referenced or is not `MISSING`.

    Attributes:
        ids: The sample's id.
        references: How many times the planned batches want it.
        due: The number of the first chunk in the lookahead that wants it.
        state: `MISSING`, `REQUESTED`, `HELD` or `FAILED`.
        nbytes: What it is expected to take in memory.
        slab: The number of the slab that holds it, or 0.
        row: Its position in that slab.
    """

    def __init__(self) -> None:
        self.ids = np.array([NOT_DUE])
        self.references = np.zeros(1, np.int64)
        self.due = np.array([NOT_DUE])
        self.state = np.array([FAILED], np.int8)
        self.nbytes = np.zeros(1, np.int64)
        self.slab = np.zeros(1, np.int64)
        self.row = np.zeros(1, np.int32)
        # The last entry is above every id, so a binary search always ends on an entry.
        self._sorted_ids = np.array([NOT_DUE])
        self._sorted_slots = np.array([_UNKNOWN])
        self._free_slots = np.empty(0, np.int64)

    def find(self, ids: Ints) -> Ints:
        """Return the slots of some ids. It is quickest if they rise."""
        entries = self._sorted_ids.searchsorted(ids)
        return np.where(self._sorted_ids[entries] == ids, self._sorted_slots[entries], _UNKNOWN)

    def between(self, first_id: int, stop_id: int) -> Ints:
        """Return the slots of all known ids in a range, in stored order."""
        first, stop = self._sorted_ids.searchsorted([first_id, stop_id]).tolist()
        return self._sorted_slots[first:stop]

    def find_or_add(self, ids: Ints) -> Ints:
        """Return the slots of distinct, rising ids. Those that are unknown become `MISSING`."""
        if len(self._free_slots) < len(ids):
            self._make_room(len(ids))
        entries = self._sorted_ids.searchsorted(ids)
        is_new = self._sorted_ids[entries] != ids
        slots = self._sorted_slots[entries]
        if not is_new.any():  # as after a change of plan
            return slots
        new_ids = ids[is_new]
        new_slots, self._free_slots = np.split(self._free_slots, [len(new_ids)])
        self.ids[new_slots] = new_ids
        self.due[new_slots] = NOT_DUE
        self._sorted_ids = np.insert(self._sorted_ids, entries[is_new], new_ids)
        self._sorted_slots = np.insert(self._sorted_slots, entries[is_new], new_slots)
        slots[is_new] = new_slots
        return slots

    def _make_room(self, count: int) -> None:
        """Free the slots that are no longer needed, and add more if those are few."""
        is_needed = (self.references > 0) | (self.state != MISSING)
        kept = is_needed[self._sorted_slots]
        self._sorted_ids = self._sorted_ids[kept]
        self._sorted_slots = self._sorted_slots[kept]
        capacity = max(len(is_needed), len(self._sorted_ids) * 3 // 2 + count)
        added = capacity - len(is_needed)
        if added:
            for name in _COLUMNS:
                setattr(self, name, np.pad(getattr(self, name), (0, added)))
        self._free_slots = np.flatnonzero(~np.pad(is_needed, (0, added)))
