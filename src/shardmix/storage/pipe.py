"""Shards that a shell command writes to its standard output."""

import contextlib
import os
import selectors
import signal
import subprocess
import tempfile
import time

from shardmix.errors import StorageError
from shardmix.storage.base import Monitor, Source
from shardmix.util.text import printable, redact_urls_in


class PipeSource(Source):
    """Runs the command of a ``pipe:`` address, and reads its output."""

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
            if time.monotonic() > deadline or self._monitor.stopped.is_set():
                raise StorageError(f"the command wrote nothing for {self._timeout:g} s (network.timeout)")
        data = os.read(self._output.fileno(), min(size, 2**16))
        self._monitor.add("bytes_fetched", len(data))
        if not data:
            self._check_exit()
        return data

    def _check_exit(self) -> None:
        try:
            status = self._process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            raise StorageError("the command closed its output but did not exit (network.timeout)") from None
        if status:
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 4096))
            lines = self._errors.read().decode(errors="replace").strip().splitlines()
            raise StorageError(
                ": ".join(
                    [f"the command failed with status {status}", *map(printable, map(redact_urls_in, lines[-1:]))]
                )
            )

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._output.close()
        self._errors.close()
