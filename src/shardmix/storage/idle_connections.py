"""Keeps a process's HTTP connections open between requests.

A route is what two connections must have in common to stand for each other, such as the server.
"""

import contextlib
import os
import time
from collections import deque
from collections.abc import Hashable

from shardmix.storage.connection import Connection

IDLE_SECONDS = 15.0  # after which a firewall or a NAT may have silently dropped a connection

# By process and route, the newest last, each with the time since which it is idle. A child never
# uses its parent's. There is no lock, because the garbage collector may close a reply in any thread
# at any moment.
_idle: dict[int, dict[Hashable, deque[tuple[float, Connection]]]] = {}


def take(route: Hashable) -> Connection | None:
    """Return the connection that was last used on a route, unless it was idle for too long."""
    try:
        since, connection = _idle[os.getpid()][route].pop()
    except (KeyError, IndexError):
        return None
    if time.monotonic() - since <= IDLE_SECONDS:
        return connection
    connection.close()
    drop(route)
    return None


def keep(route: Hashable, connection: Connection, max_idle: int) -> None:
    """Put a connection aside. Past `max_idle` on all routes together, close the oldest one."""
    routes = _idle.setdefault(os.getpid(), {})
    routes.setdefault(route, deque()).append((time.monotonic(), connection))
    queues = list(routes.values())
    if sum(map(len, queues)) > max_idle:
        with contextlib.suppress(IndexError, ValueError):  # other threads were quicker
            oldest_queue = min(filter(None, queues), key=lambda queue: queue[0][0])
            _, oldest = oldest_queue.popleft()
            oldest.close()


def drop(route: Hashable) -> None:
    """Close a route's idle connections."""
    waiting = _idle.get(os.getpid(), {}).pop(route, deque())
    with contextlib.suppress(IndexError):
        while True:
            waiting.pop()[1].close()
