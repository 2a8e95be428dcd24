"""Shows the progress of slow work on standard error. Work that ends quickly shows nothing."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

QUIET_SECONDS = 2.0  # nothing is shown for this long after the start
_SECONDS_BETWEEN_LOG_LINES = 10.0
_SECONDS_BETWEEN_REDRAWS = 0.1

_latest_log_lines: dict[str | None, float] = {}  # when each was written, by title


class Progress:
    """The progress of one task: a bar in a terminal, or a line now and then in a log.

    Only local rank 0 shows it. It is drawn when `advance` is called and has no thread of its own,
    because processes may be forked while it is shown.

    Args:
        title: The label. With None, nothing is shown.
        total: The number of steps, or None for endless work.
        detail: Returns more text for the label, such as the speed.
    """

    def __init__(
        self, title: str | None, total: int | None, detail: Callable[[], str] | None = None
    ) -> None:
        is_first_local_rank = os.environ.get("LOCAL_RANK", "0") == "0"
        self._title = title if is_first_local_rank else None
        self._total = total
        self._detail = detail
        self._done = 0
        self._start_time = time.monotonic()
        self._next_draw_time = self._start_time + QUIET_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _bars.remove(self)

    def advance(self, steps: int) -> None:
        """Count finished steps, and redraw if that is due. With 0 steps, this only redraws."""
        self._done += steps
        if self._title is None or time.monotonic() < self._next_draw_time:
            return
        title = f"{self._title} ({self._detail()})" if self._detail else self._title
        if sys.stderr.isatty():
            _bars.draw(self, title, self._done, self._total)
            self._next_draw_time = time.monotonic() + _SECONDS_BETWEEN_REDRAWS
        else:
            self._log(title)

    def _log(self, title: str) -> None:
        """Write a line, unless a task with this title that runs beside this one just has."""
        now = time.monotonic()
        self._next_draw_time = now + _SECONDS_BETWEEN_LOG_LINES
        latest = _latest_log_lines.get(self._title, -math.inf)
        if latest > max(self._start_time, now - _SECONDS_BETWEEN_LOG_LINES):
            return
        _latest_log_lines[self._title] = now
        of_total = "" if self._total is None else f"/{self._total:,}"
        sys.stderr.write(f"{title}: {self._done:,}{of_total}\n")


class _Bars:
    """Draws the bars of all threads together, since a terminal has room for one live display."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None
        self._task_ids: dict[Progress, rich.progress.TaskID] = {}

    def draw(self, progress: Progress, title: str, done: int, total: int | None) -> None:
        """Add or update a bar. The first one starts the display."""
        with self._lock:
            if self._display is None:
                self._display = _start_display()
            task_id = self._task_ids.get(progress)
            if task_id is None:
                task_id = self._display.add_task(title, total=total, completed=done)
                self._task_ids[progress] = task_id
            self._display.update(task_id, description=title, completed=done, refresh=True)

    def remove(self, progress: Progress) -> None:
        """Remove a bar, if it was ever drawn. The last one stops the display."""
        if progress not in self._task_ids:
            return
        with self._lock:
            assert self._display is not None
            self._display.remove_task(self._task_ids.pop(progress))
            if not self._task_ids:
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
