"""Iterates a mix without a Loader: alone, or in a stock DataLoader."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from shardmix.errors import ConfigError, ShardmixError, StateError
from shardmix.mixture import loading, saving
from shardmix.process.pipeline import BatchReport, stream
from shardmix.storage.base import warn_once
from shardmix.torch.core import MixerCore
from shardmix.torch.frameworks import refuse_accelerate_splitting


class MixIterator(Iterator[Any]):
    """This process's batches of the epoch that `Mixer.set_epoch` last named.

    Its state methods serve torchdata's StatefulDataLoader.

    Args:
        core: The Mixer's core.
        collated: False yields each batch as a list of samples.
    """

    def __init__(self, core: MixerCore, collated: bool) -> None:
        self._core = core
        self._collated = collated
        worker = get_worker_info()
        self._worker_id = worker.id if worker else 0
        self._workers = worker.num_workers if worker else 1
        self._stream: Generator[tuple[Any, BatchReport], None, None] | None = None
        self._delivered = 0
        self._error: ShardmixError | None = None
        try:
            self._start_epoch()
        except ShardmixError as error:
            # Raised from `iter()`, it would kill a persistent worker without a message.
            self._error = error

    def _start_epoch(self) -> None:
        core = self._core
        refuse_accelerate_splitting(core.ranks.world)
        if self._worker_id == 0:
            core.ranks.check_start()
        core.sync_with_main_process(self)
        if core.mixture.spec.has_caps and core.new_run.restart_epoch:
            raise ConfigError(
                "max_passes needs a shardmix.Loader if set_weights, update_indices or "
                "update_scales is called between epochs. Only a Loader knows what earlier epochs "
                "have given"
            )
        self._state = core.epoch_start(self._workers)
        self._numbers = self._batch_numbers()

    def _batch_numbers(self) -> range:
        """Return the global batches that this process reads."""
        of_rank = self._state.batch_numbers(*self._core.ranks.get())
        return of_rank[self._worker_id :: self._workers]

    def __next__(self) -> Any:
        if self._error:
            raise self._error
        if self._stream is None:
            self._stream = stream(self._state, self._numbers[self._delivered :], self._collated)
        try:
            batch, report = next(self._stream)
        except StopIteration:
            raise
        except BaseException:
            self._stream = None  # a caller that goes on gets the same batch again, and loses none
            raise
        self._delivered += 1
        for warning in report.warnings:
            warn_once(*warning)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch's start, and how many batches this process has delivered since."""
        if self._error:
            raise self._error
        run = saving.save(self._state, self._core.mixture)
        return {"run": run, "stride": self._numbers.step, "done": self._delivered}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from a `state_dict` that was saved with as many processes as there are now."""
        run, stride, delivered = saving.parts_of_iterator_state(saved)
        if self._error:
            raise self._error
        if stride != self._numbers.step:
            raise StateError(
                f"this state is from {stride} processes (ranks x workers), and there are now "
                f"{self._numbers.step}. Only shardmix.Loader resumes on any number"
            )
        core = self._core
        self._state, mixture = loading.load(core.mixture, run, core.ranks.world)
        core.new_run = replace(core.new_run, mixture=mixture)
        self._numbers = self._batch_numbers()
        self._delivered = delivered
        self._stream = None
