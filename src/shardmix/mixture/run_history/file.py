"""The file of a run's history: JSON Lines that are only ever appended.

Each line has a checksum. One that fails it is passed over, as a killed job may have cut it off. No
answer can be wrong for that, since later lines name those that they build on.
"""

import contextlib
import fcntl
import json
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from shardmix.config.model import Model, checked
from shardmix.config.order import OrderSettings
from shardmix.config.values import Count, Whole
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.mark import Mark
from shardmix.mixture.run_history.numbering import Numbering
from shardmix.mixture.saving import StateKeys
from shardmix.util.text import describe_error
from shardmix.util.urls import is_path, redact_url

VERSION = 1

Kind = Literal["shards", "items", "span", "reached"]
_Body = TypeVar("_Body", bound=Model)

_START = b'{"format":"shardmix-history","version":'
_HEAD = re.compile(re.escape(_START) + rb'(\d{1,9}),(?:"kind":"([a-z]+)","id":"([0-9a-f]+)",)?')
_HEAD_KEYS = ("format", "version", "kind", "id", "crc")


class SpanLine(Model):
    """The start of a span."""

    follows: Mark
    world: Count
    state: StateKeys
    order: OrderSettings
    after: tuple[Whole, Whole] | None = None  # the steps of the earlier run, and of its last epoch
    numbering: Numbering = Numbering()
    # Each subset's name, its name in the config, the id of its items, and whether its access is
    # sequential.
    subsets: Annotated[list[tuple[str, str, str, bool]], Field(min_length=1)]


class Reached(Model):
    """How far the run has come since the last span began. Its keys are those of a `Mark`."""

    delivered_until: Whole
    step: Whole


def _ending(start: bytes | memoryview) -> bytes:
    """Return the end of the line that starts so."""
    return b',"crc":"%08x"}' % zlib.crc32(start)


def _is_whole(line: bytes) -> bool:
    line = line.rstrip(b"\r\n")
    return line.endswith(_ending(memoryview(line)[: -len(_ending(b""))]))


class HistoryFile:
    """Knows where the lines of a history are, and reads or appends one at a time.

    Attributes:
        description: How messages name the file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ConfigError("history should be the path of a file")
        self.description = f"history {redact_url(os.fspath(path))}"
        if not is_path(os.fspath(path)):
            raise ConfigError(
                f"{self.description}: it is appended to, so it must be a local or a mounted file"
            )
        self._path = Path(path).expanduser().absolute()
        self._offsets: dict[tuple[str, str], int] = {}  # by kind and id, of the latest such line
        self._last_span: str | None = None

    def scan(self, may_be_missing: bool = False) -> None:
        """Find the lines that the file has now."""
        self._offsets = {}
        self._last_span = None
        if may_be_missing and not self._path.exists():
            return
        try:
            with self._path.open("rb") as file:
                start = file.read(len(_START)).partition(b"\n")[0].rstrip(b"\0")
                if not _START.startswith(start):
                    raise StateError(f"{self.description}: this file is no history of shardmix")
                offset = file.seek(0)
                for line in file:
                    self._note(line, offset)
                    offset += len(line)
        except OSError as error:
            raise StateError(f"{self.description}: {describe_error(error)}") from None

    def _note(self, line: bytes, offset: int) -> None:
        head = _HEAD.match(line)
        if not head:
            return
        if int(head[1]) > VERSION:
            raise StateError(
                f"{self.description} has format version {int(head[1])}, which needs a newer "
                "shardmix"
            )
        if not head[2] or not _is_whole(line):
            return
        kind, line_id = head[2].decode(), head[3].decode()
        self._offsets[kind, line_id] = offset
        if kind == "span":
            self._last_span = line_id
            self._offsets.pop(("reached", line_id), None)  # that was an earlier attempt's

    def has(self, kind: Kind, line_id: str) -> bool:
        """Tell whether the last scan has found a line, or it was appended since."""
        return (kind, line_id) in self._offsets

    def read(self, kind: Kind, line_id: str, body: type[_Body]) -> _Body:
        """Return the other keys of a line, or raise a StateError."""
        if not self.has(kind, line_id):
            raise StateError(f"{self.description} lacks one of this run's lines, or it is corrupt")
        try:
            with self._path.open("rb") as file:
                file.seek(self._offsets[kind, line_id])
                keys = json.loads(file.readline())
            return checked(body, {key: keys[key] for key in keys.keys() - _HEAD_KEYS})
        except OSError as error:
            raise StateError(f"{self.description}: {describe_error(error)}") from None
        except (ValueError, RecursionError) as error:
            raise self.corrupt(error) from None

    def corrupt(self, reason: object) -> StateError:
        """Return the error for a line that no run can have written."""
        return StateError(f"{self.description} is corrupt: {reason}")

    def last_mark(self) -> Mark:
        """Return how far the file knows that the latest job has come."""
        if self._last_span is None:
            raise StateError(f"{self.description} has no steps yet")
        if not self.has("reached", self._last_span):  # its line was written at its first step
            step = self.read("span", self._last_span, SpanLine).follows.step + 1
            return Mark(self._last_span, step, step)
        reached = self.read("reached", self._last_span, Reached)
        return Mark(self._last_span, reached.delivered_until, reached.step)

    def append(self, kind: Kind, line_id: str, body: Mapping[str, Any]) -> None:
        """Add a line. A span's is on the disk, with all before it, when a checkpoint needs it."""
        keys = json.dumps({"kind": kind, "id": line_id, **body}, separators=(",", ":"))
        start = b"%s%d,%s" % (_START, VERSION, keys[1:-1].encode())
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                # Under tensor parallelism, several processes are rank 0 of the data.
                with contextlib.suppress(OSError):  # some file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - 1))
                # A line that was cut off must not take this one with it.
                separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
                file.write(separator + start + _ending(start) + b"\n")
                file.flush()
                with contextlib.suppress(OSError):  # a forked worker may keep the file open
                    fcntl.flock(file, fcntl.LOCK_UN)
                if kind == "span":
                    os.fsync(file.fileno())
        except OSError as error:
            raise StateError(f"{self.description}: cannot write: {describe_error(error)}") from None
        self._offsets[kind, line_id] = size + len(separator)
