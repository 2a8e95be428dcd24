"""Messages between a Mixer and the workers of a stock DataLoader. A `Loader` needs none of this.

Each worker has a copy of the Mixer. A persistent worker's copy never sees `set_epoch` or
`set_weights`, and a stock DataLoader has no way to send it anything.
"""

import contextlib
import fcntl
import os
import pickle
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmix.mixture.overrides import Overrides
from shardmix.util.shared_memory import SharedFile, starting_a_process


class RunUpdate(NamedTuple):
    """A `NewRun` with only the overrides of its mixture, from which a worker rebuilds that."""

    overrides: Overrides
    epoch: int
    applied: Overrides
    applied_since: int


class FirstUse(NamedTuple):
    """The epoch in which an iteration has started to use some new overrides."""

    overrides: Overrides
    epoch: int


@dataclass
class _Messages:
    """What one main process and its workers have told each other."""

    latest: RunUpdate | None = None
    # By DataLoader: the number of its present iteration, and the update that this iteration uses.
    pinned: dict[int, tuple[int, RunUpdate | None]] = field(default_factory=dict)
    first_use: FirstUse | None = None
    readers: set[tuple[int, int]] = field(default_factory=set)  # each a pid and an iterator's id


class WorkerChannel:
    """A shared file with the messages of a Mixer and its workers.

    Messages are kept by the pid of their main process, since ranks that were forked from one parent
    share the file.
    """

    def __init__(self, file: SharedFile | None = None) -> None:
        self._file = file or SharedFile()

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerChannel, (self._file if starting_a_process() else None,)

    @contextlib.contextmanager
    def _messages_of(self, main_pid: int) -> Iterator[_Messages]:
        """Lock the file, yield the messages of a main process, and write them back."""
        descriptor = self._file.descriptor
        fcntl.lockf(descriptor, fcntl.LOCK_EX)  # the kernel releases it if this process dies
        try:
            data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
            by_process = pickle.loads(data) if data else {}
            yield by_process.setdefault(main_pid, _Messages())
            size = os.pwrite(descriptor, pickle.dumps(by_process), 0)
            os.ftruncate(descriptor, size)
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)

    def publish(self, update: RunUpdate) -> None:
        """Tell this process's workers where their next iteration starts."""
        with self._messages_of(os.getpid()) as messages:
            messages.latest = update
            messages.readers.clear()

    def update_for(self, main_pid: int, loader_id: int, iteration: int) -> RunUpdate | None:
        """Return the latest update, as the first worker of this iteration saw it."""
        with self._messages_of(main_pid) as messages:
            pinned_iteration, update = messages.pinned.get(loader_id, (None, None))
            if pinned_iteration != iteration:
                update = messages.latest
                messages.pinned[loader_id] = iteration, update
        return update

    def report_first_use(self, main_pid: int, first_use: FirstUse) -> None:
        """Tell the main process that an iteration has started with new overrides."""
        with self._messages_of(main_pid) as messages:
            messages.first_use = first_use

    def take_first_use(self) -> FirstUse | None:
        """Remove and return what `report_first_use` last told this process."""
        with self._messages_of(os.getpid()) as messages:
            first_use = messages.first_use
            messages.first_use = None
        return first_use

    def add_reader(self, main_pid: int, iterator: object) -> None:
        """Note that an iterator reads the mix, until it or its process ends, or until `publish`."""
        reader = os.getpid(), id(iterator)
        with self._messages_of(main_pid) as messages:
            messages.readers.add(reader)
        weakref.finalize(iterator, self._remove_reader, main_pid, reader).atexit = False

    def _remove_reader(self, main_pid: int, reader: tuple[int, int]) -> None:
        with self._messages_of(main_pid) as messages:
            messages.readers.discard(reader)

    def has_readers(self) -> bool:
        """Return whether an iterator that was passed to `add_reader` still reads this mix."""
        with self._messages_of(os.getpid()) as messages:
            readers = messages.readers
        return any(_is_running(pid) for pid, _ in readers)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # signal 0 only checks that the process exists
    except OSError:
        return False
    return True
