"""Shows on standard error how far long work has come. Short work shows nothing."""

import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

QUIET_SECONDS = 2.0
_LINE_SECONDS = 10.0
_BAR_SECONDS = 0.1


class Progress:
    """One piece of work: a bar in a terminal, and a line now and then in a log.

    Only each machine's first rank shows it, and only if it has a `title`. It draws when `advance` is called and has no
    thread of its own, because processes may be forked while it is shown.
    """

    def __init__(self, title: str | None, total: int) -> None:
        self._title = title if os.environ.get("LOCAL_RANK", "0") == "0" else None
        self._total, self._done = total, 0
        self._due = time.monotonic() + QUIET_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _bars.remove(self)

    def advance(self, done: int) -> None:
        self._done += done
        if self._title is None or time.monotonic() < self._due:
            return
        if sys.stderr.isatty():
            _bars.draw(self, self._title, self._done, self._total)
            self._due = time.monotonic() + _BAR_SECONDS
        else:
            sys.stderr.write(f"{self._title}: {self._done:,}/{self._total:,}\n")
            self._due = time.monotonic() + _LINE_SECONDS


class _Bars:
    """The bars of all threads, since a terminal has room for one live display."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None
        self._tasks: dict[Progress, rich.progress.TaskID] = {}

    def draw(self, work: Progress, title: str, done: int, total: int) -> None:
        with self._lock:
            self._display = self._display or _start_display()
            if work not in self._tasks:
                self._tasks[work] = self._display.add_task(title, total=total, completed=done)
            self._display.update(self._tasks[work], completed=done, refresh=True)

    def remove(self, work: Progress) -> None:
        if work not in self._tasks:
            return
        with self._lock:
            assert self._display is not None
            self._display.remove_task(self._tasks.pop(work))
            if not self._tasks:
                self._display.stop()
                self._display = None


def _start_display() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    display.start()
    return display


_bars = _Bars()
