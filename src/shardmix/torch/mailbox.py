"""Carries `set_epoch` and overrides to a stock DataLoader's persistent workers, which never see attributes change."""

import contextlib
import fcntl
import os
import pickle
import weakref
from collections.abc import Iterator
from typing import Any

from shardmix.util.shared_memory import SharedFile, starting_a_process

_READERS = "readers"


class Mailbox:
    """A shared file with a Mixer's latest letter to its workers, and their answer.

    Letters are filed under the sender's process, since ranks that one parent started share the box.
    """

    def __init__(self, file: SharedFile | None = None) -> None:
        self._file = file or SharedFile()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, (self._file if starting_a_process() else None,)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[dict[Any, Any]]:
        descriptor = self._file.descriptor
        fcntl.lockf(descriptor, fcntl.LOCK_EX)  # released by the kernel if the holder dies
        try:
            data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
            letters = pickle.loads(data) if data else {}
            yield letters
            os.ftruncate(descriptor, os.pwrite(descriptor, pickle.dumps(letters), 0))
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)

    def post(self, letter: Any) -> None:
        with self._opened() as letters:
            letters[os.getpid()] = letter
            letters.pop((os.getpid(), _READERS), None)

    def collect(self, sender: int, loader: int, iteration: int) -> Any:
        """The sender's latest letter. All workers of an iteration get the one that the first of them saw."""
        with self._opened() as letters:
            seen = letters.get((sender, loader))
            if seen is None or seen[0] != iteration:
                seen = letters[sender, loader] = iteration, letters.get(sender)
            return seen[1]

    def answer(self, sender: int, reply: Any) -> None:
        with self._opened() as letters:
            letters[sender, None] = reply

    def reply(self) -> Any:
        """The latest answer to this process. It is given out once."""
        with self._opened() as letters:
            return letters.pop((os.getpid(), None), None)

    def note_reader(self, sender: int, iterator: object) -> None:
        """Note that an iterator reads the sender's mix, until it or its process ends, or a letter is posted."""
        reader = os.getpid(), id(iterator)
        with self._opened() as letters:
            letters.setdefault((sender, _READERS), set()).add(reader)
        weakref.finalize(iterator, self._forget_reader, sender, reader).atexit = False

    def _forget_reader(self, sender: int, reader: tuple[int, int]) -> None:
        with self._opened() as letters:
            letters.get((sender, _READERS), set()).discard(reader)

    def is_being_read(self) -> bool:
        """Whether an iterator that `note_reader` was told of still reads this process's mix."""
        with self._opened() as letters:
            readers = letters.get((os.getpid(), _READERS), ())
        return any(_is_running(process) for process, _ in readers)


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)  # the signal 0 only asks
    except OSError:
        return False
    return True
