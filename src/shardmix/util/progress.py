"""Shows on standard error how far long work has come. Short work shows nothing."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

QUIET_SECONDS = 2.0
_LINE_SECONDS = 10.0
_BAR_SECONDS = 0.1


class Progress:
    """One piece of work: a bar in a terminal, and a line now and then in a log.

    Only each machine's first rank shows it, and only if it has a `title`. It draws when `advance` is called and has no
    thread of its own, because processes may be forked while it is shown. Endless work has no `total`, and `detail`
    says more, such as the speed.
    """

    def __init__(
        self, title: str | None, total: int | None, detail: Callable[[], str] | None = None
    ) -> None:
        self._title = title if os.environ.get("LOCAL_RANK", "0") == "0" else None
        self._total, self._done, self._detail = total, 0, detail
        self._due = time.monotonic() + QUIET_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _bars.remove(self)

    def advance(self, done: int) -> None:
        self._done += done
        if self._title is None or time.monotonic() < self._due:
            return
        title = f"{self._title} ({self._detail()})" if self._detail else self._title
        if sys.stderr.isatty():
            _bars.draw(self, title, self._done, self._total)
            self._due = time.monotonic() + _BAR_SECONDS
        else:
            of_total = "" if self._total is None else f"/{self._total:,}"
            sys.stderr.write(f"{title}: {self._done:,}{of_total}\n")
            self._due = time.monotonic() + _LINE_SECONDS


class _Bars:
    """The bars of all threads, since a terminal has room for one live display."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None
        self._tasks: dict[Progress, rich.progress.TaskID] = {}

    def draw(self, work: Progress, title: str, done: int, total: int | None) -> None:
        with self._lock:
            self._display = self._display or _start_display()
            if work not in self._tasks:
                self._tasks[work] = self._display.add_task(title, total=total, completed=done)
            self._display.update(self._tasks[work], description=title, completed=done, refresh=True)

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
