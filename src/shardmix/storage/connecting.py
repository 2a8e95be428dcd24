"""Opens a TCP connection to whichever of a host's addresses answers ("Happy Eyeballs", RFC 8305).

`socket.create_connection` gives each address the whole timeout in turn. On a network that silently
drops IPv6, every new connection would then take that long.
"""

import errno
import itertools
import os
import select
import socket
import time
from collections import deque
from typing import Any, NamedTuple

from shardmix.storage.deadline import POLL_SECONDS, Deadline

HEAD_START_SECONDS = 0.25  # that each attempt has before the next address is tried beside it
_MAX_REMEMBERED = 2**10
# Addresses that have lost to one that was tried after them. They come last until they win again.
_slow_addresses: set[Any] = set()


class _Address(NamedTuple):
    """One result of `socket.getaddrinfo`."""

    family: int
    kind: int
    protocol: int
    canonical_name: str
    place: Any  # the IP address and the port


def connect(host: str, port: int, timeout: float) -> socket.socket:
    """Return a socket that is connected to a host, and has `timeout` for each operation.

    If all addresses fail, the last one's error is raised.
    """
    untried = _addresses_of(host, port)
    deadline = Deadline(timeout)
    attempts: dict[socket.socket, _Address] = {}  # those under way, the oldest first
    failure = OSError(f"{host} has no address")
    next_start = 0.0
    try:
        while untried or attempts:
            deadline.check()
            try:
                if untried and time.monotonic() >= next_start:
                    address = untried.popleft()
                    attempts[_start_attempt(address)] = address
                    next_start = time.monotonic() + min(HEAD_START_SECONDS, timeout / 4)
                wait = next_start - time.monotonic() if untried else POLL_SECONDS
                connected = _take_connected(attempts, max(0, wait))
            except OSError as error:
                failure = error
                next_start = 0.0
                continue
            if connected:
                connected.settimeout(timeout)
                return connected
        raise failure
    finally:
        for loser in attempts:
            loser.close()


def _addresses_of(host: str, port: int) -> deque[_Address]:
    """Return a host's addresses in the order to try them. IPv6 and IPv4 take turns."""
    by_family: dict[int, list[_Address]] = {}
    for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        by_family.setdefault(found[0], []).append(_Address(*found))
    turns = itertools.zip_longest(*by_family.values())
    addresses = filter(None, itertools.chain.from_iterable(turns))
    return deque(sorted(addresses, key=lambda address: address.place in _slow_addresses))


def _start_attempt(address: _Address) -> socket.socket:
    attempt = socket.socket(address.family, address.kind, address.protocol)
    attempt.setblocking(False)
    code = attempt.connect_ex(address.place)
    if code not in (0, errno.EINPROGRESS):
        attempt.close()
        raise OSError(code, os.strerror(code))
    return attempt


def _take_connected(attempts: dict[socket.socket, _Address], wait: float) -> socket.socket | None:
    """Remove an attempt that ends within `wait` seconds, and return it or raise its error."""
    poller = select.poll()
    for attempt in attempts:
        poller.register(attempt, select.POLLOUT)
    ended = dict(poller.poll(wait * 1000))
    overtaken: list[Any] = []
    for attempt, address in attempts.items():
        if attempt.fileno() in ended:
            break
        overtaken.append(address.place)
    else:
        return None
    del attempts[attempt]
    if code := attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        attempt.close()
        raise OSError(code, os.strerror(code))
    if len(_slow_addresses) > _MAX_REMEMBERED:
        _slow_addresses.clear()
    _slow_addresses.update(overtaken)
    _slow_addresses.discard(address.place)
    return attempt
