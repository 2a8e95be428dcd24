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
    """A refusal that an absent file would get too, as from a bucket that we may not list."""


class Stat(NamedTuple):
    """What tells one version of a file from another."""

    size: int  # -1 if unknown
    stamp: str  # changes when the file is replaced: a modification time or an ETag


class Source(abc.ABC):
    """A file's bytes, read from front to back."""

    @abc.abstractmethod
    def read(self, size: int) -> bytes:
        """Return about `size` bytes, or a server's whole piece. Return none only at the end."""

    def skip(self, size: int) -> None:
        """Pass over bytes, by default by reading them. Going past the end is not an error."""
        while size > 0 and (passed := self.read(min(size, 2**20))):
            size -= len(passed)

    @abc.abstractmethod
    def close(self) -> None:
        """Free any connection or command."""


class BytesSource(Source):
    """Bytes in memory as a source."""

    def __init__(self, data: bytes) -> None:
        self._file = io.BytesIO(data)

    def read(self, size: int) -> bytes:
        return self._file.read(size)

    def close(self) -> None:
        pass


def changed(detail: str) -> DataError:
    """Return the error for a shard that no longer matches its index."""
    return DataError(f"it has changed since it was indexed ({detail}). Run `shardmix index` again")


def check_size(expected: int | None, actual: int | None) -> None:
    """Raise `DataError` if a shard's size has changed. None or -1 is a size that is not known."""
    if expected not in (None, -1, actual) and actual not in (None, -1):
        raise changed(f"{expected} bytes then, {actual} now")


DAMAGE_TOPIC = "damage "  # followed by a shard, the topic of the warning that it is corrupt


class Monitor:
    """Counts a reader's traffic, passes on its warnings, and tells its threads when to stop.

    Args:
        on_warning: Called with the topic and the message, once for each topic.
        stopped: The event that is set when the reader is closed.
    """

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
        """Add to a counter, such as ``requests`` or ``bytes_fetched``."""
        with self._lock:
            self._counts[name] = self._counts.get(name, 0) + amount

    def take(self) -> dict[str, float]:
        """Return the counters, and reset them."""
        with self._lock:
            counts, self._counts = self._counts, {}
        return counts

    def raise_if_stopped(self) -> None:
        """Raise `StorageError` if the reader has been closed."""
        if self.stopped.is_set():
            raise StorageError("reading was stopped")

    def damaged(self, place: str, error: Exception) -> None:
        """Warn of corrupt data that `on_error: substitute` reads past."""
        self.warn(DAMAGE_TOPIC + place, f"{error}. Reading on, because of on_error: substitute")

    def warn(self, topic: str, message: str) -> None:
        """Pass a warning on, unless this monitor has had one on the same topic."""
        if topic not in self._warned:
            self._warned.add(topic)
            self._on_warning(topic, message)


_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Warn, unless this process has already warned on the same topic."""
    if topic not in _warned:
        _warned.add(topic)
        warn(message)
