"""The process that does the TLS: what it passes on, how its faults look, and that it never stays behind."""

import contextlib
import itertools
import multiprocessing
import os
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shardmix
from shardmix.config.storage import Network, StorageConfig
from shardmix.storage import tls_relay
from shardmix.storage.certificates import trusted
from shardmix.storage.connection import Connection
from shardmix.storage.faults import TransientError
from shardmix.storage.storage import Storage
from tests.support.clouds import scripted
from tests.support.server import Server, self_signed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems have no relay")
DATA = os.urandom(3_000_000)
GET = b"GET /a.tar HTTP/1.1\r\nhost: tests\r\n\r\n"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls") / "server.pem")


@pytest.fixture
def server(tmp_path, certificate, monkeypatch):
    (tmp_path / "a.tar").write_bytes(DATA)
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    with Server(tmp_path, certificate).running() as running:
        yield running


def read(server, start=0, end=None):
    storage = Storage({}, StorageConfig(network=Network(retries=0)))
    return storage.read_range(f"{server.url}/a.tar", start, end or len(DATA))


def connection_to(server):
    return contextlib.closing(Connection("127.0.0.1", server.server_port, trusted(), 60, None))


def relay():
    return psutil.Process(tls_relay._relays[os.getpid()]._process.pid)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def kill_relay():
    process = relay()
    process.kill()
    wait_until(lambda: has_ended(process))


def test_many_threads_get_their_own_bytes_and_decrypt_none_of_them(server, monkeypatch):
    monkeypatch.delattr("shardmix.storage.connection.context_for")
    ranges = [(start * 1000, start * 1000 + size) for start, size in enumerate([1, 2**14, 2**17 + 1, 2**21] * 4)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda ends: read(server, *ends), ranges)) == [DATA[start:end] for start, end in ranges]


def test_a_reply_that_nobody_reads_holds_up_no_other_and_stays_with_the_server(server, tmp_path):
    os.truncate(tmp_path / "a.tar", 2**28)
    with connection_to(server) as paused:
        paused.request(GET)
        before = relay().memory_info().rss
        for _ in range(3):
            assert read(server) == DATA
        assert relay().memory_info().rss - before < 2**22
        assert paused.read(len(DATA)) == DATA


def test_closed_connections_leave_no_socket_in_the_relay(server):
    read(server, 0, 1)
    before = relay().num_fds()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        Connection(*silent.getsockname(), trusted(), 60, None).close()  # in its handshake
        with connection_to(server) as half_read:
            half_read.request(GET)
        read(server, 0, 1)
        wait_until(lambda: relay().num_fds() <= before)


@pytest.mark.parametrize(
    ("end", "has_relay"),
    [*itertools.product(["closed", "reset", "corrupt"], [True, False]), ("relay killed", True)],
)
def test_only_the_server_can_end_a_reply_that_has_no_length(tmp_path, certificate, monkeypatch, end, has_relay):
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    if not has_relay:
        monkeypatch.setattr(tls_relay, "hand_over", lambda *_: None)
    has_begun = threading.Event()

    def answer(handler):
        handler.reply(200, None, Connection="close")
        handler.wfile.write(b"start")
        has_begun.wait()
        if end == "reset":
            handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(handler.connection.detach())
        elif end == "corrupt":
            os.write(handler.connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
        return True

    with scripted(answer)(tmp_path, certificate=certificate) as server, connection_to(server) as connection:
        connection.request(GET)
        assert connection.read(5) == b"start"
        if end == "relay killed":
            kill_relay()
        has_begun.set()
        if end == "closed":
            assert connection.read(5) == b""
        else:
            with pytest.raises((ssl.SSLError, ConnectionError)):
                connection.read(5)


def test_a_server_that_never_shakes_hands_times_out_and_gets_no_request(server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        connection = Connection(*silent.getsockname(), trusted(), 0.1, None)
        with contextlib.closing(connection), pytest.raises(TransientError, match="timed out"):
            connection.request(GET)
        with silent.accept()[0] as accepted, accepted.makefile("rb") as received:
            assert b"a.tar" not in received.read()


def test_a_relay_that_was_killed_is_replaced_without_a_retry(server):
    assert read(server) == DATA
    first = relay()
    kill_relay()
    assert read(server) == DATA
    assert relay() != first


def test_a_change_of_the_trusted_certificates_reaches_a_running_relay(server, monkeypatch, tmp_path):
    assert read(server, 0, 9) == DATA[:9]
    server.hang_up()
    server.forget()
    monkeypatch.setenv("SSL_CERT_FILE", self_signed(tmp_path / "other.pem"))
    with pytest.raises(shardmix.StorageError, match=r"access denied .*certificate verify failed: self.signed"):
        read(server)
    assert not server.requests


def test_a_worker_has_a_relay_of_its_own_and_leaves_no_zombie(server):
    assert read(server) == DATA
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    worker = context.Process(target=lambda: results.put((read(server) == DATA, relay().pid)), daemon=True)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    is_right, workers_relay = results.get()
    assert is_right
    assert not psutil.pid_exists(workers_relay)
    assert read(server) == DATA


def test_a_worker_that_is_forked_while_the_relay_starts_does_not_hold_that_up(server, monkeypatch):
    context = multiprocessing.get_context("fork")
    worker = context.Process(target=time.sleep, args=(600,), daemon=True)
    forker = threading.Thread(target=worker.start)
    start_child = subprocess._fork_exec

    def start_child_beside_a_fork(*arguments):
        forker.start()
        forker.join(0.3)
        return start_child(*arguments)

    monkeypatch.setattr(subprocess, "_fork_exec", start_child_beside_a_fork)
    monkeypatch.setattr(tls_relay, "_relays", {})
    with ThreadPoolExecutor(1) as pool:
        try:
            assert pool.submit(read, server).result(30) == DATA
        finally:
            forker.join()
            worker.kill()
            worker.join()


JOB = """
import os, sys
from shardmix.storage import tls_relay
relay = tls_relay._Relay()
relay.control()
if os.fork():  # the child keeps the control socket open
    print(relay._process.pid, flush=True)
sys.stdin.read()
"""


def test_a_relay_is_out_of_the_reach_of_ctrl_c_and_ends_with_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", JOB], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        jobs_relay = psutil.Process(int(job.stdout.readline()))
        assert os.getpgid(jobs_relay.pid) != os.getpgid(job.pid)
        job.kill()
        wait_until(lambda: has_ended(jobs_relay))


@pytest.mark.parametrize("program", ["app", "python-that-is-missing", "python-that-fails"])
def test_without_a_relay_this_process_decrypts_and_says_so(server, tmp_path, monkeypatch, program):
    (tmp_path / "python-that-fails").symlink_to(shutil.which("false"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / program))
    monkeypatch.setattr(tls_relay, "_relays", {})
    with pytest.warns(shardmix.ShardmixWarning, match="cannot start the process that decrypts HTTPS"):
        assert read(server) == DATA
    server.hang_up()
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    with pytest.raises(shardmix.StorageError, match="certificate verify failed"):
        read(server)


def test_a_program_that_has_replaced_the_ssl_context_keeps_its_own_checks(server, monkeypatch):
    class Stricter(ssl.SSLContext):
        def wrap_socket(self, *args, **named):
            raise ssl.SSLCertVerificationError(1, "not pinned")

    monkeypatch.setattr(tls_relay, "ssl", types.SimpleNamespace(SSLContext=Stricter))
    monkeypatch.setattr("shardmix.storage.connection.context_for", lambda trust: Stricter(ssl.PROTOCOL_TLS_CLIENT))
    with pytest.raises(shardmix.StorageError, match="not pinned"):
        read(server)
