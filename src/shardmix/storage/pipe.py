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
    """The output of a ``pipe:`` address. A command that fails is run again, and read on from the byte reached."""

    def __init__(self, url: str, network: Network, monitor: Monitor) -> None:
        self._url, self._network, self._monitor = url, network, monitor
        self._command: _Command | None = None
        self._given = self._checksum = 0  # how many bytes have been read, and their CRC-32

    def read(self, size: int) -> bytes:
        data = retrying(lambda: self._read(size), self._network, self._monitor)
        self._given, self._checksum = self._given + len(data), zlib.crc32(data, self._checksum)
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
        left, checksum = self._given, 0
        while left and (data := command.read(left)):
            left, checksum = left - len(data), zlib.crc32(data, checksum)
        if left or checksum != self._checksum:
            raise StorageError("the command failed, and gave other bytes when it was run again")

    def close(self) -> None:
        if self._command:
            self._command.close()
        self._command = None


class _Command:
    """One run of a command."""

    def __init__(self, url: str, timeout: float, monitor: Monitor) -> None:
        self._timeout, self._monitor = timeout, monitor
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        self._process = subprocess.Popen(
            url.removeprefix("pipe:"),
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            process_group=0,
        )
        assert self._process.stdout is not None
        self._output = self._process.stdout
        self._ready = selectors.PollSelector()
        self._ready.register(self._output, selectors.EVENT_READ)

    def read(self, size: int) -> bytes:
        deadline = time.monotonic() + self._timeout
        while not self._ready.select(0.1):
            self._monitor.raise_if_stopped()
            if time.monotonic() > deadline:
                raise TransientError(
                    f"the command wrote nothing for {self._timeout:g} s (network.timeout)"
                )
        data = os.read(self._output.fileno(), min(size, 2**16))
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
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 4096))
            lines = self._errors.read().decode(errors="replace").strip().splitlines()
            cause = "".join(f": {printable(redact_urls_in(line))}" for line in lines[-1:])
            kind = StorageError if status in _NOT_RUNNABLE else TransientError
            raise kind(f"the command failed with status {status}{cause}")

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._output.close()
        self._errors.close()
