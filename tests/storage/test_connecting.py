"""A host with several addresses, of which some are dead."""

import contextvars
import socket
import threading

import pytest

import shardmix
from shardmix.storage import connecting
from shardmix.storage.base import Monitor
from shardmix.storage.deadline import MONITOR
from shardmix.storage.faults import TransientError
from tests.support.clouds import scripted
from tests.support.data import all_keys, everything, write_subset

NEVER = {"network": {"timeout": 3600, "retries": 0}}  # so waiting for a dead address would hang the test


def connect(timeout, monitor=None):
    def for_reader():
        MONITOR.set(monitor or Monitor())
        return connecting.connect("localhost", 1, timeout)

    return contextvars.Context().run(for_reader)


@pytest.fixture
def dead():
    """An address that drops packets, as a listener does whose queue is full."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        yield listener.getsockname()


@pytest.fixture
def refusing():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()


@pytest.fixture
def resolve_to(monkeypatch):
    """Gives every name these addresses, and returns the list of those that are then tried."""
    tried, start = [], connecting._start_attempt

    def resolve(*places):
        found = [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", place) for place in places]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **named: found)
        return tried

    monkeypatch.setattr(connecting, "_slow_addresses", set())
    monkeypatch.setattr(connecting, "_start_attempt", lambda address: tried.append(address.place) or start(address))
    return resolve


def test_dead_and_refusing_addresses_are_passed_over(server, tmp_path, resolve_to, dead, refusing):
    write_subset(tmp_path, "a", [3])
    resolve_to(dead, refusing, server.server_address)
    assert everything(f"http://localhost:{server.server_port}/a-000.tar", NEVER) == all_keys("a", 3)


def test_a_proxy_may_have_a_dead_address_too(tmp_path, monkeypatch, resolve_to, dead):
    write_subset(tmp_path, "a", [3])

    def relay(handler):
        handler.path = handler.path.removeprefix("http://localhost")

    with scripted(relay)(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", f"http://localhost:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", "")
        resolve_to(dead, proxy.server_address)
        assert everything("http://localhost/a-000.tar", NEVER) == all_keys("a", 3)


def test_a_dead_address_is_waited_for_once_and_tried_again_when_the_other_fails(resolve_to, dead):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        alive = listener.getsockname()
        tried = resolve_to(dead, alive)
        for _ in range(3):
            connect(3600).close()
    assert tried == [dead, alive, alive, alive]
    with pytest.raises(TransientError, match="timed out"):
        connect(0.3)
    assert tried[4:] == [alive, dead]


def test_the_error_of_a_host_that_refuses_is_raised(resolve_to, refusing):
    resolve_to(refusing, refusing)
    with pytest.raises(ConnectionRefusedError):
        connect(3600)


def test_ipv6_and_ipv4_take_turns(monkeypatch):
    families = [socket.AF_INET6] * 3 + [socket.AF_INET] * 2
    found = [(family, socket.SOCK_STREAM, 0, "", (str(number), 1)) for number, family in enumerate(families)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **named: found)
    assert [address.place[0] for address in connecting._addresses_of("localhost", 1)] == list("03142")


def test_a_closed_reader_stops_connecting(resolve_to, dead):
    resolve_to(dead)
    monitor = Monitor()
    threading.Timer(0.05, monitor.stopped.set).start()
    with pytest.raises(shardmix.StorageError, match="stopped"):
        connect(3600, monitor)
