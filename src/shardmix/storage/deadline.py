"""When to stop waiting for a server: it is too slow, or the reader that asked has been closed."""

import time
from contextvars import ContextVar

from shardmix.storage.base import Monitor
from shardmix.storage.faults import TransientError

LEAST_BYTES = (
    2**12
)  # what a reply must bring in each `network.timeout`. One that drips is as bad as a silent one
POLL_SECONDS = 0.2
MONITOR: ContextVar[Monitor] = ContextVar("monitor")  # of the reader that is making a request


def check_stopped() -> None:
    if monitor := MONITOR.get(None):
        monitor.raise_if_stopped()


def count(name: str, amount: int = 1) -> None:
    """Report traffic that the reader cannot see, such as a second request within one of its own."""
    if monitor := MONITOR.get(None):
        monitor.add(name, amount)


class Deadline:
    """The time by which a reply's next bytes must have come."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.restart()

    def restart(self) -> None:
        self._due, self._received = time.monotonic() + self._timeout, 0

    def received(self, size: int) -> None:
        self._received += size
        if self._received >= LEAST_BYTES:
            self.restart()

    def check(self) -> None:
        check_stopped()
        if time.monotonic() > self._due:
            raise TransientError("timed out (network.timeout)")
