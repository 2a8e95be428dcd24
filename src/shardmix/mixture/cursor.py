"""A Loader's place in the stream."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardmix.mixture import saving
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import NewRun, StreamState


class Cursor:
    """The position of one Loader, and the changes that wait for its next epoch. Each Loader has its own.

    It is the one thing here that changes: the mixture and the state that it points to are frozen. `world` and `workers`
    are passed to each call, because a Loader is often made before the process group is.
    """

    def __init__(self, start: NewRun) -> None:
        self._start = start
        self.state: StreamState | None = None  # after the last batch delivered. None until the first start
        self._after_epoch = False  # whether that batch was its epoch's last
        self._restored_epochs: tuple[int, ...] = ()  # naming one of these keeps the position that was just loaded
        self._named_finished_epoch = False  # then the next iteration is empty
        self._requested_epoch: int | None = None

    @property
    def mixture(self) -> Mixture:
        """The mixture with the latest overrides, which the next epoch takes up."""
        return self._start.mixture

    @mixture.setter
    def mixture(self, mixture: Mixture) -> None:
        self._start = replace(self._start, mixture=mixture)

    def current(self, world: int, workers: int) -> StreamState:
        """Where the next batch comes from."""
        if self.state is None:
            return self._start.state(world, workers)
        return self.state.at_next_batch(self.mixture, world)

    def begin(self, world: int, workers: int) -> StreamState | None:
        """The state for a new iteration, which alone moves the cursor from now on. None if it has nothing to give."""
        self.state = replace(self.current(world, workers))  # a new object, as `advance` goes by identity
        if self._named_finished_epoch:
            self._restored_epochs, self._named_finished_epoch = (), False
            return None
        return self.state

    def advance(self, state: StreamState, world: int, ends_epoch: bool) -> StreamState:
        """An iteration's state after one more step. The cursor follows, unless it was sent elsewhere meanwhile."""
        advanced = state.advanced(world)
        if self.state is state:
            self.state, self._after_epoch, self._named_finished_epoch = advanced, ends_epoch, False
            self._restored_epochs = ()
        return advanced

    def seek_epoch(self, epoch: int, world: int, workers: int) -> bool:
        """Go to the start of an epoch, unless it is the one that was just restored. Returns whether it went."""
        self._requested_epoch = None
        if epoch in self._restored_epochs:
            self._named_finished_epoch = epoch < self.current(world, workers).position.epoch
            return False
        self._start = replace(self._start, epoch=epoch)
        if self.state is not None:
            target = self.state.seek_epoch(epoch, self.mixture, world)
            if target.position != self.state.position:  # otherwise an iteration that is about to begin stays in charge
                self.state = target
        self._restored_epochs, self._after_epoch, self._named_finished_epoch = (), False, False
        return True

    def request_epoch(self, start: NewRun) -> None:
        """Note that `set_epoch` was called on the Mixer. The Loader acts on it when it is next used."""
        self._start = replace(self._start, applied=start.applied, applied_since=start.applied_since)
        self._requested_epoch = start.epoch

    def take_requested_epoch(self) -> int | None:
        epoch, self._requested_epoch = self._requested_epoch, None
        return epoch

    def save(self, world: int, workers: int) -> dict[str, Any]:
        return saving.save(self.current(world, workers), self.mixture, self._after_epoch)

    def load(self, saved: Mapping[str, Any], world: int, new_weights: bool) -> None:
        self.state, self.mixture, self._after_epoch = saving.load(self.mixture, saved, world, new_weights)
        self._requested_epoch, self._named_finished_epoch = None, False
        saved_in, upcoming = self.state.position.epoch, self.current(world, 0).position.epoch
        finished = saved_in - self._after_epoch
        self._restored_epochs = finished, saved_in, upcoming
