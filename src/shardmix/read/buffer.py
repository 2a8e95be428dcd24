"""The one place where fetched samples wait for their batches."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmix.errors import ShardmixError, StorageError
from shardmix.formats.tables import SampleBlock, SampleTable
from shardmix.read.fields import Column
from shardmix.read.sample_states import FAILED, HELD, MISSING, NOT_DUE, REQUESTED, SampleStates
from shardmix.util.arrays import Ints, places_by_value, sorted_distinct, starts_of


class Taken(NamedTuple):
    """Samples that have the same columns, as `ReadBuffer.take` hands them out."""

    positions: Ints  # among those that were asked for. They rise
    columns: tuple[Column, ...]
    table: SampleTable


@dataclass(slots=True)
class _Slab:
    slots: Ints  # for each row of the table. A sample may have several rows
    columns: tuple[Column, ...]
    table: SampleTable
    nbytes: int
    in_use: int  # how many samples are held here


class ReadBuffer:
    """Holds fetched samples by their ids, counts the references to them, and keeps to a `limit`.

    A sample goes through these steps:

    1. `want` adds a reference, and returns the sample's slot, by which later calls name it.
    2. `schedule` says which chunk it is due in. From then on a fetcher may read it.
    3. A fetcher calls `put`, or `fail`. If it reads in another thread, it calls `request` first.
    4. `take` waits for the sample and hands it out.
    5. `release` removes the reference. With the last one the sample is freed.

    A change of plan only removes all references, by `reset`. The samples stay as spares, since the
    new plan usually wants them next.

    Samples are held in tables, called slabs, whose memory is freed only as a whole. So each slab
    has samples of one chunk, and one that is half unused is replaced by a smaller copy.

    Any thread may call any method.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.is_interrupted = False
        self._states = SampleStates()
        self._slabs: dict[int, _Slab] = {}
        self._slab_numbers = itertools.count(1)
        self._errors: dict[int, ShardmixError] = {}  # by slot
        self._used_bytes = 0
        self._requested_chunks = 0
        self._has_spares = False
        self._are_spares_expired = False
        self._fatal: BaseException | None = None
        self._changed = threading.Condition()

    # What the plan wants.

    def want(self, ids: Ints) -> tuple[Ints, Ints]:
        """Add a reference for each of some ids, which may repeat.

        Returns:
            The slot of each, and the distinct ids that nobody has wanted or fetched so far.
        """
        distinct, inverse, counts = np.unique(ids, return_inverse=True, return_counts=True)
        with self._changed:
            states = self._states
            slots = states.find_or_add(distinct)
            is_new = (states.references[slots] == 0) & (states.state[slots] == MISSING)
            states.references[slots] += counts
        return slots[inverse], distinct[is_new]

    def schedule(self, slots: Ints, chunk: int) -> None:
        """Say that some wanted samples are due in the chunk of this number, or earlier."""
        with self._changed:
            self._states.due[slots] = np.minimum(self._states.due[slots], chunk)

    def release(self, slots: Ints) -> None:
        """Remove a reference for each slot, and free the samples that have none left."""
        with self._changed:
            np.subtract.at(self._states.references, slots, 1)
            self._free(slots[self._states.references[slots] == 0])

    def withdraw(self, slots: Ints) -> None:
        """Remove a reference for each slot. The samples that have none left stay as spares."""
        with self._changed:
            states = self._states
            np.subtract.at(states.references, slots, 1)
            is_forgotten = (states.references[slots] == 0) & (states.state[slots] == MISSING)
            states.due[slots[is_forgotten]] = NOT_DUE
            self._has_spares = True

    def reset(self) -> None:
        """Remove all references, and end an interruption. Requests under way still arrive."""
        with self._changed:
            self._states.references[:] = 0
            self._states.due[:] = NOT_DUE
            self._free(np.array(list(self._errors), np.int64))
            self._requested_chunks = 0
            self._has_spares = True
            self._are_spares_expired = False
            self.is_interrupted = False

    def expire_spares(self) -> None:
        """Say that the plan has had time to want the spares, so that the others may make room."""
        with self._changed:
            self._are_spares_expired = True
            self._changed.notify_all()

    # What fetchers ask and bring.

    def expect(self, ids: Ints, nbytes: Ints) -> None:
        """Record what some wanted samples will take in memory."""
        with self._changed:
            slots = self._states.find(ids)
            is_unrequested = self._states.state[slots] != REQUESTED  # or its room is set aside
            self._states.nbytes[slots[is_unrequested]] = nbytes[is_unrequested]

    def expected_bytes(self, slots: Ints) -> int:
        return int(self.expected_sizes(slots).sum())

    def expected_sizes(self, slots: Ints) -> Ints:
        with self._changed:
            return self._states.nbytes[slots]

    def missing_among(self, slots: Ints) -> Ints:
        """Return the distinct ids of those samples that are neither here nor on their way."""
        with self._changed:
            return sorted_distinct(self._states.ids[slots[self._states.state[slots] == MISSING]])

    def missing_between(self, first_id: int, stop_id: int, last_chunk: int) -> Ints:
        """Return the missing ids in a range that are due up to the chunk of this number."""
        with self._changed:
            states = self._states
            slots = states.between(first_id, stop_id)
            is_wanted = (states.state[slots] == MISSING) & (states.due[slots] <= last_chunk)
            return states.ids[slots[is_wanted]]

    def due_if_missing(self, ids: Ints) -> Ints:
        """Return the chunk that each sample is due in, or `NOT_DUE` if it need not be read."""
        with self._changed:
            slots = self._states.find(ids)
            return np.where(self._states.state[slots] == MISSING, self._states.due[slots], NOT_DUE)

    def request(self, ids: Ints) -> None:
        """Set room aside for samples that the caller will `put` or `fail` without further help."""
        with self._changed:
            slots = self._states.find(ids)
            slots = slots[self._states.state[slots] == MISSING]
            self._states.state[slots] = REQUESTED
            self._used_bytes += int(self._states.nbytes[slots].sum())

    def put(self, block: SampleBlock, columns: tuple[Column, ...]) -> None:
        """Keep some samples, whose table has the field of each of the `columns`."""
        with self._changed:
            due = self._states.due[self._states.find(block.ids)]
        rows_by_chunk = [rows for _, rows in places_by_value(due)]
        tables = [block.table]
        if len(rows_by_chunk) != 1:  # copying takes a while, so it is done without the lock
            tables = [block.table.take(rows) for rows in rows_by_chunk]
        with self._changed:
            slots = self._states.find(block.ids)
            is_awaited = self._states.state[slots] < HELD
            are_all_awaited = is_awaited.all()
            self._arrive(slots[is_awaited], HELD)
            for rows, table in zip(rows_by_chunk, tables):
                if not are_all_awaited:
                    table = table.take(np.flatnonzero(is_awaited[rows]))
                    rows = rows[is_awaited[rows]]
                if len(rows):
                    self._store(slots[rows], columns, table, len(rows))

    def fail(self, ids: Ints, error: ShardmixError) -> None:
        """Say why some samples cannot be read. Those that are here already stay."""
        with self._changed:
            slots = self._states.find(ids)
            slots = slots[self._states.state[slots] < HELD]
            self._arrive(slots, FAILED)
            self._errors.update(dict.fromkeys(slots.tolist(), error))

    def _arrive(self, slots: Ints, state: int) -> None:
        requested = slots[self._states.state[slots] == REQUESTED]
        self._used_bytes -= int(self._states.nbytes[requested].sum())
        self._states.state[slots] = state
        # A request of an earlier plan may bring what nobody wants.
        self._has_spares |= not self._states.references[slots].all()
        self._changed.notify_all()

    # Delivery.

    def take(self, slots: Ints) -> tuple[list[Taken], dict[int, ShardmixError]]:
        """Wait for some wanted samples, and return them and the errors, by position in `slots`."""
        with self._changed:
            while not self._fatal and (self._states.state[slots] < HELD).any():
                self._changed.wait()
            self._raise_if_fatal()
            failed = np.flatnonzero(self._states.state[slots] == FAILED).tolist()
            errors = {position: self._errors[int(slots[position])] for position in failed}
            groups = self._slabs_of(slots)
        taken = [_gathered(groups.pop(layout)) for layout in list(groups)]
        with self._changed:
            self._raise_if_fatal()
            # The copies become the samples' slabs, so that memory does not hold them twice.
            for positions, columns, table in taken:
                distinct = self._leave_slabs(slots[positions])
                self._store(slots[positions], columns, table, distinct)
        return taken, errors

    def _slabs_of(self, slots: Ints) -> dict[Hashable, list[tuple[_Slab, Ints, Ints]]]:
        """Group the slabs of some samples by layout, each with the rows and their positions."""
        rows = self._states.row[slots].astype(np.int64)
        groups: dict[Hashable, list[tuple[_Slab, Ints, Ints]]] = defaultdict(list)
        for number, positions in places_by_value(self._states.slab[slots]):
            if slab := self._slabs.get(number):
                layout = slab.columns, slab.table.layout
                groups[layout].append((slab, rows[positions], positions))
        return groups

    # Memory.

    def _store(
        self, slots: Ints, columns: tuple[Column, ...], table: SampleTable, distinct: int
    ) -> None:
        number = next(self._slab_numbers)
        slab = self._slabs[number] = _Slab(slots, columns, table, table.nbytes, distinct)
        self._used_bytes += slab.nbytes
        self._states.slab[slots] = number
        self._states.row[slots] = np.arange(len(slots))

    def _free(self, slots: Ints) -> None:
        states = self._states
        for slot in slots[states.state[slots] == FAILED].tolist():
            self._errors.pop(slot, None)
        states.state[slots[states.state[slots] >= HELD]] = MISSING
        states.due[slots] = NOT_DUE
        self._leave_slabs(slots)

    def _leave_slabs(self, slots: Ints) -> int:
        """Take samples out of their slabs, and return how many distinct ones they are."""
        states = self._states
        # Of a slot that repeats, only one position can be written. That finds it without a sort.
        positions = np.arange(len(slots))
        states.row[slots] = positions
        slots = slots[states.row[slots] == positions]
        numbers, counts = np.unique(states.slab[slots], return_counts=True)
        states.slab[slots] = 0
        for number, count in zip(numbers.tolist(), counts.tolist()):
            if slab := self._slabs.get(number):
                slab.in_use -= count
                if 2 * slab.in_use <= len(slab.slots):
                    self._replace_by_copy(number)
        self._changed.notify_all()
        return len(slots)

    def _replace_by_copy(self, number: int) -> None:
        """Drop a slab, and keep a copy of its rows that are still in use."""
        slab = self._slabs.pop(number)
        self._used_bytes -= slab.nbytes
        if slab.in_use:
            slots = sorted_distinct(slab.slots[self._states.slab[slab.slots] == number])
            table = slab.table.take(self._states.row[slots].astype(np.int64))
            self._store(slots, slab.columns, table, len(slots))

    def wait_for_room(self, nbytes: int) -> bool:
        """Wait until so many more bytes fit, and tell whether they do.

        Waiting only helps while the consumer has chunks to deliver. Otherwise it is waiting for
        the caller, who should then read what is due, and no more.
        """
        with self._changed:
            while not self._fits(nbytes) and self._requested_chunks and not self._fatal:
                if self.is_interrupted:
                    return True
                if self._has_spares and self._are_spares_expired:
                    self._free_spares(nbytes)
                else:
                    self._changed.wait()
            self._raise_if_fatal()
            if self._has_spares and not self._fits(nbytes):
                self._free_spares(nbytes + self._limit // 8)
            return self._fits(nbytes)

    def has_room_for(self, slots: Ints) -> bool:
        """Tell whether those of some samples that are missing would fit now."""
        with self._changed:
            missing = slots[self._states.state[slots] == MISSING]
            return not len(missing) or self._fits(int(self._states.nbytes[missing].sum()))

    def _fits(self, nbytes: int) -> bool:
        return self._used_bytes + nbytes <= self._limit

    def _free_spares(self, nbytes: int) -> None:
        """Free samples that nobody wants until so many bytes fit, the latest to arrive first."""
        for number, slab in reversed(list(self._slabs.items())):
            if self._fits(nbytes):
                return
            is_here = self._states.slab[slab.slots] == number
            self._free(slab.slots[is_here & (self._states.references[slab.slots] == 0)])
        self._has_spares = False

    def charge(self, nbytes: int) -> None:
        """Count other memory against the samples' room. A negative amount gives room back."""
        with self._changed:
            self._used_bytes += nbytes
            self._changed.notify_all()

    def count_requested_chunks(self, change: int) -> None:
        """Count the chunks that are fully requested but not yet delivered."""
        with self._changed:
            self._requested_chunks += change
            self._changed.notify_all()

    # Stopping.

    def interrupt(self) -> None:
        """End all waiting for room until `reset`. Fetchers stop as soon as they can."""
        with self._changed:
            self.is_interrupted = True
            self._changed.notify_all()

    def abort(self, error: BaseException) -> None:
        """Have every call that waits, now or later, raise an error."""
        with self._changed:
            self._fatal = self._fatal or error
            self._changed.notify_all()

    def _raise_if_fatal(self) -> None:
        if self._fatal:
            raise self._fatal

    def close(self) -> None:
        with self._changed:
            self.abort(StorageError("reading was stopped"))
            self._slabs.clear()


def _gathered(parts: list[tuple[_Slab, Ints, Ints]]) -> Taken:
    """Copy some rows of slabs of one layout into one table, in the order of their positions."""
    tables = []
    rows_in_tables = []
    for slab, rows, _ in parts:
        if 2 * len(rows) < len(slab.table):  # concatenating would copy much that is not wanted
            tables.append(slab.table.take(rows))
            rows_in_tables.append(np.arange(len(rows)))
        else:
            tables.append(slab.table)
            rows_in_tables.append(rows)
    first_rows = starts_of(list(map(len, tables)))[:-1]
    all_rows = np.concatenate(rows_in_tables) + np.repeat(
        first_rows, list(map(len, rows_in_tables))
    )
    positions = np.concatenate([positions for _, _, positions in parts])
    order = np.argsort(positions)
    return Taken(positions[order], parts[0][0].columns, tables[0].take(all_rows[order], tables[1:]))
