"""What the kinds of storage share: their interface, their errors and their counters."""

import abc
import io
import threading
from collections.abc import Callable
from typing import NamedTuple

from shardmix.errors import DataError, StorageError, warn


class NotFound(DataError):
    """There is no such file."""


class AccessDenied(StorageError):
    """Storage refuses this request, and will again."""


class Hidden(AccessDenied):
    """A refusal that a file which is not there would get too. Buckets answer so to those who may not list them."""


class Stat(NamedTuple):
    """What tells one version of a file from another."""

    size: int  # -1 if unknown
    stamp: str  # changes when the file is replaced: a modification time or an ETag


class Source(abc.ABC):
    """A file's bytes, read from front to back."""

    @abc.abstractmethod
    def read(self, size: int) -> bytes:
        """Some bytes: about `size`, or a whole piece as it came from a server. Empty only at the end."""

    def skip(self, size: int) -> None:
        """Pass over bytes, by reading them if there is no better way. Going past the end shows in the next read."""
        while size > 0 and (passed := self.read(min(size, 2**20))):
            size -= len(passed)

    @abc.abstractmethod
    def close(self) -> None: ...


class BytesSource(Source):
    """Bytes in memory as a source."""

    def __init__(self, data: bytes) -> None:
        self._file = io.BytesIO(data)

    def read(self, size: int) -> bytes:
        return self._file.read(size)

    def close(self) -> None:
        pass


def changed(detail: str) -> DataError:
    return DataError(f"it has changed since it was indexed ({detail}). Run `shardmix index` again")


DAMAGE_TOPIC = "damage "  # and a shard: the topic of a warning that it was read past


class Monitor:
    """Counts traffic, passes each kind of warning on once, and tells waiting threads when to give up."""

    def __init__(
        self,
        on_warning: Callable[[str, str], None] | None = None,
        stopped: threading.Event | None = None,
    ) -> None:
        self.stopped = stopped or threading.Event()
        self._counts: dict[str, float] = {}
        self._lock = threading.Lock()
        self._on_warning = on_warning or warn_once
        self._warned: set[str] = set()

    def add(self, name: str, amount: float = 1) -> None:
        with self._lock:
            self._counts[name] = self._counts.get(name, 0) + amount

    def take(self) -> dict[str, float]:
        """The counts since the last call."""
        with self._lock:
            counts, self._counts = self._counts, {}
        return counts

    def raise_if_stopped(self) -> None:
        if self.stopped.is_set():
            raise StorageError("reading was stopped")

    def damaged(self, place: str, error: Exception) -> None:
        """Report damage that `on_error: substitute` reads past."""
        self.warn(DAMAGE_TOPIC + place, f"{error}. Reading on, because of on_error: substitute")

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._on_warning(topic, message)


_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warn(message)
