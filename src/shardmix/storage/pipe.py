"""Shards that a shell command writes to its standard output."""

import contextlib
import os
import selectors
import signal
import subprocess
import tempfile
import time
import zlib

from shardmix.config.storage import Network
from shardmix.errors import StorageError
from shardmix.storage.base import Monitor, Source
from shardmix.storage.faults import TransientError
from shardmix.storage.remote import retrying
from shardmix.util.text import printable, redact_urls_in

_NOT_RUNNABLE = (126, 127)  # the shell's statuses for a command that it cannot find or start


class PipeSource(Source):
    """The output of a ``pipe:`` address.

    A command that fails is run again, and read on from the byte reached.
    """

    def __init__(self, url: str, network: Network, monitor: Monitor) -> None:
        self._url = url
        self._network = network
        self._monitor = monitor
        self._command: _Command | None = None
        self._position = 0
        self._checksum = 0  # the CRC-32 of all bytes before the position

    def read(self, size: int) -> bytes:
        data = retrying(lambda: self._read(size), self._network, self._monitor)
        self._position += len(data)
        self._checksum = zlib.crc32(data, self._checksum)
        return data

    def _read(self, size: int) -> bytes:
        try:
            if self._command is None:
                self._command = _Command(self._url, self._network.timeout, self._monitor)
                self._catch_up(self._command)
            return self._command.read(size)
        except BaseException:
            self.close()
            raise

    def _catch_up(self, command: "_Command") -> None:
        """Skip the bytes that an earlier run gave, and check that they are the same."""
        remaining = self._position
        checksum = 0
        while remaining and (data := command.read(remaining)):
            remaining -= len(data)
            checksum = zlib.crc32(data, checksum)
        if remaining or checksum != self._checksum:
            raise StorageError("the command failed, and gave other bytes when it was run again")

    def close(self) -> None:
        if self._command:
            self._command.close()
        self._command = None


class _Command:
    """One run of a command."""

    def __init__(self, url: str, timeout: float, monitor: Monitor) -> None:
        self._timeout = timeout
        self._monitor = monitor
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        self._process = subprocess.Popen(
            url.removeprefix("pipe:"),
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            process_group=0,
        )
        assert self._process.stdout is not None
        self._stdout = self._process.stdout
        self._selector = selectors.PollSelector()
        self._selector.register(self._stdout, selectors.EVENT_READ)

    def read(self, size: int) -> bytes:
        deadline = time.monotonic() + self._timeout
        while not self._selector.select(0.1):
            self._monitor.raise_if_stopped()
            if time.monotonic() > deadline:
                raise TransientError(
                    f"the command wrote nothing for {self._timeout:g} s (network.timeout)"
                )
        data = os.read(self._stdout.fileno(), min(size, 2**16))
        self._monitor.add("bytes_fetched", len(data))
        if not data:
            self._check_exit()
        return data

    def _check_exit(self) -> None:
        try:
            status = self._process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            raise TransientError(
                "the command closed its output but did not exit (network.timeout)"
            ) from None
        if status:
            stderr_size = self._stderr.seek(0, os.SEEK_END)
            self._stderr.seek(max(0, stderr_size - 4096))
            lines = self._stderr.read().decode(errors="replace").strip().splitlines()
            cause = f": {printable(redact_urls_in(lines[-1]))}" if lines else ""
            error_type = StorageError if status in _NOT_RUNNABLE else TransientError
            raise error_type(f"the command failed with status {status}{cause}")

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._stdout.close()
        self._stderr.close()
