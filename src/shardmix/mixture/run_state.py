"""A Loader's position as one frozen value, and the calls that lead from one value to the next."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shardmix.errors import ConfigError
from shardmix.mixture import changing, loading, saving
from shardmix.mixture.mark import Mark
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import NewRun, StreamState
from shardmix.util.arrays import ceil_div

_NO_EPOCHS = range(0)
_FIRST_MARK = Mark()


class RunState(NamedTuple):
    """All that a Loader knows about its position. Each change returns a new `RunState`.

    `world` and `workers` are passed to each call, because a Loader is often made before the process
    group is. This is a NamedTuple since one is made at every step, and a dataclass is slower.

    Attributes:
        new_run: Where the run starts, and the mixture with the latest overrides.
        stream: The position after the last batch delivered. None until the run has started.
        after_epoch: Whether that batch was the last of its epoch.
        restored_epochs: The epochs that `set_epoch` may name without moving the position, because
            that was just loaded or skipped to.
        finished_epoch: The one of those that was last named, if it lies behind the position. The
            next iteration is then empty.
        requested_epoch: The epoch of a `Mixer.set_epoch` that the Loader has yet to follow.
        iteration: The number of the latest iteration. Only that one may deliver batches.
        is_pending: Whether that iteration has yet to be asked for its first batch.
        is_empty: Whether it is to deliver nothing, because it is that of a `finished_epoch`.
        revision: Counts the calls of `reweight` and `skip` that a running iteration must follow.
        detached: The position of the latest iteration, if `set_epoch` or a load has moved `stream`
            away from it. That iteration then finishes its epoch without moving `stream`.
        mark: The steps so far, and the span of the history that they end in.
    """

    new_run: NewRun
    stream: StreamState | None = None
    after_epoch: bool = False
    restored_epochs: range = _NO_EPOCHS
    finished_epoch: int | None = None
    requested_epoch: int | None = None
    iteration: int = 0
    is_pending: bool = False
    is_empty: bool = False
    revision: int = 0
    detached: StreamState | None = None
    mark: Mark = _FIRST_MARK

    @classmethod
    def start(cls, new_run: NewRun) -> "RunState":
        """Return the state before the first step. Under `after`, steps count on."""
        used_file = new_run.mixture.opener.after
        if used_file is None:
            return cls(new_run)
        steps = used_file.run.step
        return cls(new_run, mark=used_file.run.mark or Mark(None, steps, steps))

    @property
    def mixture(self) -> Mixture:
        """The mixture with the latest overrides, which apply from the next epoch on."""
        return self.new_run.mixture

    @property
    def is_inside_epoch(self) -> bool:
        """Whether the next batch's epoch has begun, so that new overrides must wait for its end."""
        if self.stream is None:
            return False
        epoch = self.requested_epoch
        if epoch is not None and epoch not in self.restored_epochs and not self._lacks_epoch(epoch):
            return False
        return self.stream.position.next > self.stream.position.start

    def _lacks_epoch(self, epoch: int) -> bool:
        """Tell whether this is a later epoch of a run that stops at some tokens or samples."""
        return bool(epoch and self.mixture.spec.stop.amount)

    @property
    def iteration_stream(self) -> StreamState:
        """The position from which the latest iteration goes on."""
        stream = self.detached or self.stream
        assert stream is not None
        return stream

    def current(self, world: int, workers: int) -> StreamState:
        """Return the position that the next batch comes from."""
        if self.stream is None:
            return self.new_run.state(world, workers)
        return self.stream.at_next_batch(self.mixture, world)

    def save(self, world: int, workers: int, delivered: int, with_mark: bool) -> dict[str, Any]:
        """Return the position as plain JSON data."""
        stream = self.current(world, workers)
        mark = self.mark if with_mark else None
        return saving.save(stream, self.mixture, self.after_epoch, delivered, mark)

    def with_mixture(self, mixture: Mixture) -> "RunState":
        """Use another mixture from the next epoch on."""
        return self._replace(new_run=replace(self.new_run, mixture=mixture))

    def with_iteration(self, iteration: int, world: int, workers: int) -> "RunState":
        """Place an iteration at the next batch, and make it the latest."""
        if self.stream is None and self.new_run.epoch and self.mixture.opener.after:
            raise ConfigError(
                f"set_epoch({self.new_run.epoch}) would skip the samples that were left unused. A "
                "run with after counts its epochs from 0, so start the loop at loader.epoch"
            )
        restored_epochs = self.restored_epochs
        if self.finished_epoch is not None:
            restored_epochs = range(self.finished_epoch + 1, restored_epochs.stop)
        return self._replace(
            stream=self.current(world, workers),
            restored_epochs=restored_epochs,
            finished_epoch=None,
            iteration=iteration,
            is_pending=True,
            is_empty=self.finished_epoch is not None,
            detached=None,
        )

    def advanced(self, world: int, ends_epoch: bool) -> "RunState":
        """Count one step that the latest iteration has delivered."""
        step = self.mark.step + 1
        mark = Mark(self.mark.span, step, step)
        if self.detached is not None:
            return self._replace(detached=self.detached.advanced(world), mark=mark)
        assert self.stream is not None
        return RunState(  # `_replace` would take several times as long
            new_run=self.new_run,
            stream=self.stream.advanced(world),
            after_epoch=ends_epoch,
            requested_epoch=self.requested_epoch,
            iteration=self.iteration,
            revision=self.revision,
            mark=mark,
        )

    def with_requested_epoch(self, new_run: NewRun) -> "RunState":
        """Note that `Mixer.set_epoch` has made this the Mixer's `new_run`."""
        updated = replace(
            self.new_run, applied=new_run.applied, applied_since=new_run.applied_since
        )
        return self._replace(new_run=updated, requested_epoch=new_run.epoch)

    def at_epoch(self, epoch: int, world: int, workers: int) -> "RunState":
        """Go to the start of an epoch, unless it is one of the `restored_epochs`.

        A run that has only one epoch goes on where it is, whichever later one a loop names.
        """
        if self._lacks_epoch(epoch):
            return self._replace(requested_epoch=None)
        if epoch in self.restored_epochs:
            is_finished = epoch < self.current(world, workers).position.epoch
            finished_epoch = epoch if is_finished else None
            return self._replace(requested_epoch=None, finished_epoch=finished_epoch)
        run = self._replace(
            new_run=replace(self.new_run, epoch=epoch),
            after_epoch=False,
            restored_epochs=_NO_EPOCHS,
            finished_epoch=None,
            requested_epoch=None,
        )
        if self.stream is None:
            return run
        target = self.stream.seek_epoch(epoch, self.mixture, world)
        if target.position == self.stream.position:
            return run
        return run._replace(stream=target, detached=self.detached or self.stream)

    def reweighted(
        self, weights: Mapping[str, float | str], world: int, workers: int
    ) -> "RunState":
        """Go on with other weights from the next batch."""
        before = self.current(world, workers)
        stream, mixture = changing.reweighted(before, self.mixture, weights, world)
        run = self.with_mixture(mixture)
        if stream.mixture.overrides == before.mixture.overrides:
            return run  # these weights are in force already
        if self.stream is None and not stream.position.change:
            return run  # nothing is used yet, so the run just starts with these weights
        run = run._replace(
            stream=stream,
            after_epoch=self.after_epoch or not stream.steps_left(world),
            revision=self.revision + 1,
        )
        if self.restored_epochs:
            return _restored_since(self.restored_epochs.start, run, world)
        return run

    def skipped(self, steps: int, world: int, workers: int) -> "RunState":
        """Move on as if so many steps had been delivered."""
        if not steps:
            return self
        before = self.current(world, workers)
        if self.mixture.spec.stop.amount:
            steps = min(steps, before.steps_left(world))
        stream = before.skipped(steps, self.mixture, world)
        run = self._replace(
            stream=stream,
            after_epoch=not stream.steps_left(world),
            revision=self.revision + 1,
            mark=self.mark._replace(step=self.mark.step + steps),
        )
        first_epoch = before.position.epoch
        if self.restored_epochs:
            first_epoch = min(first_epoch, self.restored_epochs.start)
        return _restored_since(first_epoch, run, world)

    def loaded(self, saved: saving.SavedRun, world: int, workers: int, adapt: bool) -> "RunState":
        """Go to a saved position. `Loader.load_state_dict` explains `adapt`."""
        if adapt:
            stream = loading.adapt(self.mixture, saved, world, workers)
            mixture = stream.mixture
        else:
            stream, mixture = loading.load(self.mixture, saved, world)
        after_epoch = saved.keys.after_epoch
        # A state that was saved without a history knows only the steps that a schedule counts.
        steps = ceil_div(saved.keys.clock + saved.keys.next, saved.keys.group)
        run = self.with_mixture(mixture)._replace(
            stream=stream,
            after_epoch=after_epoch,
            finished_epoch=None,
            requested_epoch=None,
            detached=self.detached or self.stream,
            mark=saved.era.mark or Mark(None, steps, steps),
        )
        first_epoch = stream.position.epoch - 1 if after_epoch else stream.position.epoch
        return _restored_since(first_epoch, run, world)


def _restored_since(first_epoch: int, run: RunState, world: int) -> RunState:
    """Let a training loop name each epoch from `first_epoch` on without moving the position."""
    next_epoch = run.current(world, 0).position.epoch
    return run._replace(restored_epochs=range(first_epoch, next_epoch + 1))
