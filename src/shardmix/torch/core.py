"""What lies behind a Mixer's public methods. Other modules of shardmix reach it as `mix.core`."""

import functools
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from shardmix.errors import ConfigError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.run_state import RunState
from shardmix.mixture.stream_state import NewRun, StreamState
from shardmix.torch.channel import FirstUse, RunUpdate, WorkerChannel
from shardmix.torch.frameworks import refuse_accelerate_splitting
from shardmix.torch.ranks import Ranks


class RunHolder:
    """The one holder of a Loader's `RunState`. The Loader and its Mixer both update it."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        # A thread may iterate while another calls the Mixer. A signal handler may save a state.
        self._lock = threading.RLock()

    def update(self, change: Callable[[RunState], RunState]) -> RunState:
        """Replace the state by `change(state)`, and return that. After an error it is unchanged."""
        with self._lock:
            state = self.state = change(self.state)
        return state


class MixerCore:
    """Starts the runs of one Mixer, and passes later calls on the Mixer on to them.

    It has no position. Each Loader has that in a `RunHolder`.

    Attributes:
        new_run: The mixture with the latest overrides, and the epoch that `set_epoch` last named.
        ranks: This process's rank and world size.
    """

    def __init__(self, mixture: Mixture, ranks: Ranks) -> None:
        self.new_run = NewRun(mixture)
        self.ranks = ranks
        self._holders: weakref.WeakSet[RunHolder] = weakref.WeakSet()  # of its Loaders
        self._channel = WorkerChannel()
        self._worker_iterations = 0  # counted only in the copy of a stock DataLoader's worker

    def __getstate__(self) -> dict[str, Any]:
        refuse_accelerate_splitting(self.ranks.world)  # a spawned worker could not tell
        return vars(self) | {"_holders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _holders=weakref.WeakSet())

    @property
    def mixture(self) -> Mixture:
        """The mixture with the latest overrides."""
        return self.new_run.mixture

    def new_holder(self, state: RunState | None = None) -> RunHolder:
        """Return a holder that follows the calls on this Mixer. By default it has a new run."""
        holder = RunHolder(state or RunState.start(self.new_run))
        self._holders.add(holder)
        return holder

    def check_new_run(self, mixture: Mixture) -> None:
        """Refuse a run whose ranks may have different counts. A saved state would show that."""
        if not self.ranks.on_one_machine():
            mixture.refuse_corrupt_local_shards()

    def epoch_start(self, workers: int = 0, epochs_later: int = 0) -> StreamState:
        """Return the start of the epoch that was last named, or of a later one."""
        self.check_new_run(self.mixture)
        new_run = replace(self.new_run, epoch=self.new_run.epoch + epochs_later)
        return new_run.state(self.ranks.world, workers)

    def epoch_length(self, state: StreamState) -> int:
        """Return the number of batches that this rank gets in the whole epoch of a state."""
        has_fixed_steps = state.mixture.spec.stop.steps is not None
        return state.epoch_steps(self.ranks.world_for_length(has_fixed_steps))

    def set_epoch(self, epoch: int) -> None:
        """Name the epoch for new runs. Each Loader goes there when it is next used."""
        new_run = replace(self.new_run, epoch=epoch)
        if new_run.has_new_overrides:
            # They start with this epoch, unless an iteration has already used them.
            overrides = new_run.mixture.overrides
            first_use = self._channel.take_first_use()
            since = first_use.epoch if first_use and first_use.overrides == overrides else epoch
            new_run = replace(new_run, applied=overrides, applied_since=since)
        self._publish(new_run)
        for holder in self._holders:
            holder.update(lambda run: run.with_requested_epoch(new_run))

    def override(self, call: str, change: Callable[[Overrides], Overrides]) -> None:
        """Change the overrides of the Mixer and of each of its Loaders, from the next epoch on.

        All are tried first, so that a mistake shows now and changes nothing.

        Args:
            call: The Mixer's method that was called, for messages.
            change: A function from the present overrides to the new ones.
        """
        self._refuse_in_endless_epoch(call)
        world = self.ranks.world

        @functools.cache
        def changed(mixture: Mixture) -> Mixture:
            new = mixture.with_overrides(change(mixture.overrides))
            group_size = new.settings.group_size or world
            new.epochs(group_size).first(world)  # this refuses an epoch of no steps
            return new

        of_loaders = {holder: changed(holder.state.mixture) for holder in self._holders}
        try:
            of_mixer = changed(self.mixture)
        except ConfigError:
            if not of_loaders:
                raise
            # The change fits only the weights that a Loader has restored.
            of_mixer = next(iter(of_loaders.values()))
        for holder, mixture in of_loaders.items():
            holder.update(functools.partial(RunState.with_mixture, mixture=mixture))
        self._publish(replace(self.new_run, mixture=of_mixer))

    def _refuse_in_endless_epoch(self, call: str) -> None:
        """Refuse a call that would wait for an epoch which does not come."""
        stop = self.mixture.spec.stop
        if not (stop.endless or stop.amount):
            return
        in_loader = any(holder.state.is_inside_epoch for holder in self._holders)
        if not (in_loader or self._channel.has_readers()):
            return
        cause = "the running epoch does not end"
        cure = (
            f"To start a new epoch, call set_epoch(epoch + 1), then {call}, and then iterate again"
        )
        if stop.amount:
            cause = "the running epoch is the only one"
            cure = "To change the data or the settings, go on by save_used and after"
        if call == "set_weights":
            cure = f"To change weights from the next step, call loader.reweight. {cure}"
        raise ConfigError(
            f"{call} acts when an epoch starts, but under {stop.describe()} {cause}. {cure}"
        )

    def _publish(self, new_run: NewRun) -> None:
        """Make this the start of new runs, here and in a stock DataLoader's workers."""
        self.new_run = new_run
        overrides = new_run.mixture.overrides
        self._channel.publish(
            RunUpdate(overrides, new_run.epoch, new_run.applied, new_run.applied_since)
        )

    def sync_with_main_process(self, iterator: object) -> None:
        """Exchange news with the main process, as an `iterator` starts without a Loader."""
        worker = get_worker_info()
        parent = multiprocessing.parent_process()
        main_pid = (parent.pid or 0) if worker and parent else os.getpid()
        if worker:
            self._worker_iterations += 1
            # A new worker's copy of the Mixer is exact. A persistent one's may be out of date.
            if self._worker_iterations > 1:
                base_seed = worker.seed - worker.id  # the same in all workers of one DataLoader
                self._apply(self._channel.update_for(main_pid, base_seed, self._worker_iterations))
        stop = self.mixture.spec.stop
        if stop.endless or stop.amount:
            self._channel.add_reader(main_pid, iterator)
        if self.new_run.has_new_overrides:
            first_use = FirstUse(self.mixture.overrides, self.new_run.epoch)
            self._channel.report_first_use(main_pid, first_use)

    def _apply(self, update: RunUpdate | None) -> None:
        if update:
            mixture = self.mixture.with_overrides(update.overrides)
            self.new_run = NewRun(mixture, update.epoch, update.applied, update.applied_since)
