"""When to stop waiting for a server: it is too slow, or the reader has been closed."""

import time
from contextvars import ContextVar

from shardmix.storage.base import Monitor
from shardmix.storage.faults import TransientError

# What a reply must bring in each `network.timeout`, since one that trickles may never end.
_MIN_BYTES = 2**12
POLL_SECONDS = 0.2
MONITOR: ContextVar[Monitor] = ContextVar("monitor")  # of the reader that is making a request


def check_stopped() -> None:
    """Raise `StorageError` if the reader that is making this request has been closed."""
    if monitor := MONITOR.get(None):
        monitor.raise_if_stopped()


def count(name: str, amount: int = 1) -> None:
    """Count traffic that the reader cannot see, such as the request after a redirect."""
    if monitor := MONITOR.get(None):
        monitor.add(name, amount)


class Deadline:
    """The time by which a reply's next bytes must have come."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.restart()

    def restart(self) -> None:
        """Allow the whole timeout again, from now."""
        self._due = time.monotonic() + self._timeout
        self._received = 0

    def received(self, size: int) -> None:
        """Count bytes that have come. Enough of them restart the timeout."""
        self._received += size
        if self._received >= _MIN_BYTES:
            self.restart()

    def check(self) -> None:
        """Raise if the time is up, or if the reader has been closed."""
        check_stopped()
        if time.monotonic() > self._due:
            raise TransientError("timed out (network.timeout)")
