"""A Loader's place in the stream."""

from dataclasses import replace
from typing import Any

from shardmix.mixture import changing, loading, saving
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import NewRun, StreamState


class Cursor:
    """The position of one Loader, and the changes that wait for its next epoch. Each Loader has its own.

    It is the one thing here that changes: the mixture and the state that it points to are frozen. `world` and `workers`
    are passed to each call, because a Loader is often made before the process group is.
    """

    def __init__(self, start: NewRun) -> None:
        self._start = start
        self.state: StreamState | None = (
            None  # after the last batch delivered. None until the first start
        )
        self._after_epoch = False  # whether that batch was its epoch's last
        self._restored_epochs = range(
            0
        )  # naming one of these keeps the position that was just loaded or skipped to
        self._named_finished_epoch: int | None = None  # then the next iteration is empty
        self._requested_epoch: int | None = None

    @property
    def mixture(self) -> Mixture:
        """The mixture with the latest overrides, which the next epoch takes up."""
        return self._start.mixture

    @mixture.setter
    def mixture(self, mixture: Mixture) -> None:
        self._start = replace(self._start, mixture=mixture)

    @property
    def is_inside_epoch(self) -> bool:
        """Whether the epoch of the next batch has begun, so that new overrides would wait for its end."""
        if self.state is None or self._requested_epoch not in (None, *self._restored_epochs):
            return False
        return self.state.position.next > self.state.position.start

    def current(self, world: int, workers: int) -> StreamState:
        """Where the next batch comes from."""
        if self.state is None:
            return self._start.state(world, workers)
        return self.state.at_next_batch(self.mixture, world)

    def begin(self, world: int, workers: int) -> StreamState | None:
        """The state for a new iteration, which alone moves the cursor from now on. None if it has nothing to give."""
        self.state = replace(
            self.current(world, workers)
        )  # a new object, as `advance` goes by identity
        if self._named_finished_epoch is not None:
            self._restored_epochs = range(
                self._named_finished_epoch + 1, self._restored_epochs.stop
            )
            self._named_finished_epoch = None
            return None
        return self.state

    def advance(self, state: StreamState, world: int, ends_epoch: bool) -> StreamState:
        """An iteration's state after one more step. The cursor follows, unless it was sent elsewhere meanwhile."""
        advanced = state.advanced(world)
        if self.state is state:
            self.state, self._after_epoch, self._named_finished_epoch = advanced, ends_epoch, None
            self._restored_epochs = range(0)
        return advanced

    def seek_epoch(self, epoch: int, world: int, workers: int) -> bool:
        """Go to the start of an epoch, unless it is the one that was just restored. Returns whether it went."""
        self._requested_epoch = None
        if epoch in self._restored_epochs:
            self._named_finished_epoch = (
                epoch if epoch < self.current(world, workers).position.epoch else None
            )
            return False
        self._start = replace(self._start, epoch=epoch)
        if self.state is not None:
            target = self.state.seek_epoch(epoch, self.mixture, world)
            if (
                target.position != self.state.position
            ):  # otherwise an iteration that is about to begin stays in charge
                self.state = target
        self._restored_epochs, self._after_epoch, self._named_finished_epoch = range(0), False, None
        return True

    def request_epoch(self, start: NewRun) -> None:
        """Note that `set_epoch` was called on the Mixer. The Loader acts on it when it is next used."""
        self._start = replace(self._start, applied=start.applied, applied_since=start.applied_since)
        self._requested_epoch = start.epoch

    def take_requested_epoch(self) -> int | None:
        epoch, self._requested_epoch = self._requested_epoch, None
        return epoch

    def reweight(self, weights: Any, world: int, workers: int) -> None:
        """Go on with other weights from the next batch. An error leaves all as it was."""
        before = self.current(world, workers)
        state, self.mixture = changing.reweighted(before, self.mixture, weights, world)
        if state is not before and (
            self.state is not None or state.position.change
        ):  # else a new run starts with them
            self.state = state
            self._after_epoch |= not state.steps_left(world)
            if self._restored_epochs:
                self._keep_position(self._restored_epochs.start, world)

    def skip(self, steps: int, world: int, workers: int) -> None:
        """Move on as if so many steps had been delivered."""
        if steps:
            before = self.current(world, workers)
            self.state = before.skipped(steps, self.mixture, world)
            self._after_epoch = not self.state.steps_left(world)
            self._keep_position(min([before.position.epoch, *self._restored_epochs[:1]]), world)

    def _keep_position(self, first_epoch: int, world: int) -> None:
        """A loop names each epoch from `first_epoch` on before it iterates, and that must not move the cursor."""
        self._restored_epochs = range(first_epoch, self.current(world, 0).position.epoch + 1)

    def save(self, world: int, workers: int, delivered: int = 0) -> dict[str, Any]:
        return saving.save(self.current(world, workers), self.mixture, self._after_epoch, delivered)

    def load(
        self, saved: saving.SavedRun, world: int, workers: int, new_weights: bool, adapt: bool
    ) -> None:
        if adapt:
            self.state = loading.adapt(self.mixture, saved, world, workers)
            self.mixture = self.state.mixture
        else:
            self.state, self.mixture = loading.load(self.mixture, saved, world, new_weights)
        self._after_epoch, self._requested_epoch, self._named_finished_epoch = (
            saved.keys.after_epoch,
            None,
            None,
        )
        self._keep_position(self.state.position.epoch - self._after_epoch, world)
