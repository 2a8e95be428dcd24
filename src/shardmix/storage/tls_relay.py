"""Has a small process of our own do the TLS, so that reading HTTPS takes the GIL as rarely as HTTP.

Python's `ssl` returns one record of 16 KB at a time, and must win the GIL back after each. Beside a
busy thread that takes 5 ms. So each process that reads HTTPS starts one *relay*. It connects to the
server itself, and passes that socket to the relay together with one end of a Unix socket pair. The
relay does the handshake, checks the certificate, and from then on moves plain bytes to and from the
pair. It knows nothing of HTTP, and no other process can reach it.

When the server's side ends, the relay shuts the pair for reading, and keeps the cause for
`fault_of`. A relay ends with its parent, and has no file or name that could be left behind.
"""

import array
import contextlib
import json
import multiprocessing.util
import os
import socket
import ssl
import subprocess
import sys
import threading

from shardmix.storage import tls_relay_program
from shardmix.storage.deadline import MONITOR, POLL_SECONDS, Deadline
from shardmix.storage.faults import TransientError
from shardmix.storage.tls_relay_program import FAULT_TYPES, MAX_MESSAGE_BYTES, READY, Trust
from shardmix.util.text import describe_error

_START_SECONDS = 60  # a cluster's shared disk may be slow to start thousands of interpreters
_PAIR_BUFFER_BYTES = 2**18
_RELAY_ENDED = "the process that decrypts HTTPS has ended"

# `Popen` waits until a pipe is closed, which a worker that is forked meanwhile would keep open.
_no_fork = threading.Lock()
os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_no_fork.release
)


class _Relay:
    """One process's relay. It is started when it is first needed, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._may_start = True
        # Unlike atexit, this also runs in a forked worker. A container's first process often reaps
        # no orphans, so that each epoch's workers would otherwise leave zombies.
        multiprocessing.util.Finalize(None, self._stop_for_good, exitpriority=0)

    def control(self) -> socket.socket | None:
        """Return the socket that takes connections, or None if no relay can run."""
        process = self._process
        has_died = process is not None and process.poll() is not None
        with self._lock:
            if has_died and self._process is process:
                self._stop()
            if self._control is None and self._may_start:
                try:
                    self._start()
                except (OSError, EOFError, TransientError) as error:
                    if self._may_start:  # or else this process is exiting, and has stopped it
                        _warn_of_slow_tls(error)
                    self._may_start = False
            return self._control

    def _start(self) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with _no_fork, theirs:
                self._process = subprocess.Popen(
                    _command(),
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    process_group=0,  # Ctrl-C is for the parent, which may catch it and read on
                )
            if _receive(ours, Deadline(_START_SECONDS)) != READY:
                raise EOFError("it ended at once")
        except BaseException:
            ours.close()
            self._stop()
            raise
        self._control = ours

    def _stop(self) -> None:
        control, self._control = self._control, None
        process, self._process = self._process, None
        if control:
            control.close()
        if process:
            process.kill()
            process.wait()

    def _stop_for_good(self) -> None:
        self._may_start = False
        self._stop()


_relays: dict[int, _Relay] = {}  # by process, since a child never uses its parent's


def hand_over(connected: socket.socket, host: str, trust: Trust) -> socket.socket | None:
    """Give a new connection to the relay, and return the socket for its plain bytes.

    A request may be written at once. The relay holds it back until the server has been verified.
    The caller then closes `connected`. Return None if this process must do the TLS itself.
    """
    # Packages such as truststore replace this class to verify in their own way.
    if sys.platform != "linux" or ssl.SSLContext.__module__ != "ssl":
        return None
    process = os.getpid()
    relay = _relays.get(process) or _relays.setdefault(process, _Relay())
    control = relay.control()
    if control is None:
        return None
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _PAIR_BUFFER_BYTES)
        try:
            _send_sockets(control, json.dumps([host, trust]).encode(), theirs, connected)
        except OSError:  # it has just died, or is so far behind that no more sockets may wait
            ours.close()
            return None
    return ours


def fault_of(plain: socket.socket, deadline: Deadline) -> Exception | None:
    """Return why a socket from `hand_over` has no more bytes, or None if the server closed it.

    The relay must say so, since its own death looks like the end of a reply too.
    """
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            try:
                _send_sockets(plain, b"?", theirs)
            except ConnectionError:
                return ConnectionError(_RELAY_ENDED)
        answer = _receive(ours, deadline)
    if not answer:
        return ConnectionError(_RELAY_ENDED)
    if (fault := json.loads(answer)) is None:
        return None
    number, errno, text = fault
    # With its errno, a missing bundle would become a FileNotFoundError, as a missing shard is.
    return OSError(text) if FAULT_TYPES[number] is OSError else FAULT_TYPES[number](errno, text)


def _command() -> list[str]:
    """Return the command that starts a relay without site-packages."""
    is_python = os.path.basename(sys.executable or "").lower().startswith("python")
    if not is_python or getattr(sys, "frozen", False):  # it would start the user's program again
        raise OSError("sys.executable is not a Python interpreter")
    ignores_environment = ["-E"] if sys.flags.ignore_environment else []
    options = ["-S", "-P", *ignores_environment]
    return [sys.executable, *options, tls_relay_program.__file__, str(os.getpid())]


def _send_sockets(channel: socket.socket, message: bytes, *sockets: socket.socket) -> None:
    # `socket.send_fds` drops its flags.
    descriptors = array.array("i", [passed.fileno() for passed in sockets])
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)
    channel.sendmsg([message], [rights], socket.MSG_NOSIGNAL)


def _receive(channel: socket.socket, deadline: Deadline) -> bytes:
    """Return the relay's next message, or nothing if it has ended."""
    channel.settimeout(POLL_SECONDS)
    while True:
        deadline.check()
        with contextlib.suppress(TimeoutError):
            return channel.recv(MAX_MESSAGE_BYTES)


def _warn_of_slow_tls(error: Exception) -> None:
    if monitor := MONITOR.get(None):
        monitor.warn(
            "tls relay",
            f"cannot start the process that decrypts HTTPS ({describe_error(error)}). The samples "
            "are right, but fetching is several times slower beside busy Python threads",
        )
