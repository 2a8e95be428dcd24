"""Follows the steps that a Loader delivers, and notes each span that they begin."""

import time
from dataclasses import replace
from typing import Any

from shardmix.errors import StateError, warn
from shardmix.mixture.mark import Mark
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.run_history.file import HistoryFile
from shardmix.mixture.run_history.numbering import Numbering
from shardmix.mixture.run_history.spans import KeptSpan, span_line, write_subsets
from shardmix.mixture.run_state import RunState
from shardmix.mixture.stream_state import StreamState

_SECONDS_BETWEEN_NOTES = 60  # of how far the run has come
_NOTED_IN_A_ROW = 10  # of the checkpoints at consecutive steps
# The spans that are kept in memory may have so many lanes times subsets, which is about 16 MB.
_KEPT_CELLS = 2**19
_CELLS_OF_OVERHEAD = 2**9


class Recorder:
    """Gives each span its id, which is the same on every rank. Rank 0 writes it to the file.

    Args:
        file: The history, if the Loader keeps one.
        is_optional: Whether the run goes on, with a warning, if that cannot be written.

    Attributes:
        kept: The latest spans by their ids. They answer where there is no file, or where this rank
            is ahead of rank 0.
    """

    def __init__(self, file: HistoryFile | None, is_optional: bool = False) -> None:
        self.file = file
        self._is_optional = is_optional
        self._numbering = Numbering()
        self.kept: dict[str, KeptSpan] = {}
        self._spans_begun = 0
        self._open: str | None = None  # the span that the latest step was in
        # That span's position at its start or at that of the latest epoch, and the step there.
        self._origin: StreamState | None = None
        self._origin_step = 0
        self._writes = False  # whether the open span has a line from this process
        self._noted: Mark | None = None
        self._next_note = 0.0
        self._saved_in_a_row = range(0)  # the latest consecutive steps that each had a checkpoint

    def close_span(self) -> None:
        """Make the next step begin a span, wherever it lies. That is for a state that is loaded."""
        self._open = None

    def number_steps(self, numbering: Numbering) -> None:
        """Let the steps from the next one on go by other numbers."""
        if not self._numbering.agrees_with(numbering):
            self._numbering = numbering
            self.close_span()

    def before_step(self, run: RunState, rank: int, world: int) -> RunState:
        """Return the run with the span of the step that it is about to count."""
        mark = run.mark
        stream = run.iteration_stream
        if self._continues(mark, stream, world):
            if self._writes and time.monotonic() > self._next_note:
                self.note_progress(mark)
            return run

        self._spans_begun += 1
        span = f"{self._spans_begun}"
        if self.file:
            span, line = span_line(mark, stream, world, self._numbering)
            if rank == 0:
                self._write_span(self.file, span, line, stream.mixture)
        self._keep(span, KeptSpan(mark, world, stream, self._numbering))
        self._open = span
        self._origin = stream
        self._origin_step = mark.step
        return run._replace(mark=mark._replace(span=span))

    def _write_span(
        self, file: HistoryFile, span: str, line: dict[str, Any], mixture: Mixture
    ) -> None:
        try:
            if not self._writes:
                file.scan(may_be_missing=True)
            self._writes = False
            write_subsets(file, mixture)
            file.append("span", span, line)
        except StateError as error:
            if not self._is_optional:
                raise
            warn(f"{error}. After this job, its steps cannot be traced")
            return
        self._writes = True
        self._next_note = time.monotonic() + _SECONDS_BETWEEN_NOTES

    def _continues(self, mark: Mark, stream: StreamState, world: int) -> bool:
        """Tell whether a step follows from the open span. This runs at every step."""
        origin = self._origin
        if origin is None or self._open is None or mark.delivered_until != mark.step:
            return False
        position = stream.position
        is_same_plan = stream.mixture is origin.mixture and stream.layout is origin.layout
        if not is_same_plan or world != self.kept[self._open].world:
            return False
        batches = (mark.step - self._origin_step) * world
        if position.epoch == origin.position.epoch:
            is_next = position.next == origin.position.next + batches
            return is_next and position.change is origin.position.change

        ended = replace(origin.position, next=origin.position.next + batches)
        epochs = origin.epochs
        if epochs.steps_left(ended, world) or epochs.next_epoch(ended, world) != position:
            return False
        self._origin = stream
        self._origin_step = mark.step
        return True

    def _keep(self, span_id: str, span: KeptSpan) -> None:
        """Keep a span, and as many of the earlier ones as take little memory."""
        if self._origin and self._origin.mixture.overrides.samples != span.samples:
            self.kept.clear()  # each list of `update_indices` has arrays of its own
        self.kept.pop(span_id, None)
        self.kept[span_id] = span
        cells = span.lanes_times_subsets + _CELLS_OF_OVERHEAD
        for oldest in list(self.kept)[: -max(1, _KEPT_CELLS // cells)]:
            del self.kept[oldest]

    def note_checkpoint(self, mark: Mark) -> None:
        """Note how far the run has come as a state is saved, unless one is saved at every step."""
        saved = self._saved_in_a_row
        first = saved.start if saved and mark.step in (saved[-1], saved.stop) else mark.step
        self._saved_in_a_row = range(first, mark.step + 1)
        if len(self._saved_in_a_row) <= _NOTED_IN_A_ROW:
            self.note_progress(mark)

    def note_progress(self, mark: Mark) -> None:
        """Write down how far the run has come. Only `shardmix plan` needs that."""
        if not (self.file and self._writes and self._open) or mark == self._noted:
            return
        self._noted = mark
        self._next_note = time.monotonic() + _SECONDS_BETWEEN_NOTES
        try:
            reached = {"delivered_until": mark.delivered_until, "step": mark.step}
            self.file.append("reached", self._open, reached)
        except StateError as error:
            warn(f"{error}. `shardmix plan --history` will not know of the latest steps")
