"""The Mixer: a weighted mix of sharded datasets as one IterableDataset."""

import functools
import multiprocessing
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn, Self

from torch.utils.data import IterableDataset, get_worker_info

from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.subset import Subset
from shardmix.config.values import Count, Whole, label
from shardmix.errors import ConfigError, ShardmixError, StateError
from shardmix.mixture import loading, saving
from shardmix.mixture.cursor import Cursor
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.opening import load_settings
from shardmix.mixture.overrides import Overrides, sample_list
from shardmix.mixture.stream_state import NewRun, StreamState
from shardmix.process.decoders import require_extras
from shardmix.process.pipeline import BatchReport, stream
from shardmix.report import advice
from shardmix.report.epoch import report
from shardmix.report.field_names import examine_fields
from shardmix.report.merged_samples import refuse_merged_samples
from shardmix.report.render import PlanReport
from shardmix.storage.base import warn_once
from shardmix.torch.mailbox import Mailbox
from shardmix.torch.ranks import Ranks


class Mixer(IterableDataset[Any]):
    """A weighted mix of tar, Parquet or JSON Lines shards, as an IterableDataset of whole batches.

    `subsets` maps names to `Subset`s, or to their shards. The other keywords are the keys of a config, which
    docs/config.md lists. `rank` and `world_size` default to torch.distributed, then to torchrun's variables.

    >>> mix = Mixer({"web": Subset("web-{00..99}.tar", weight=3), "art": "art/*.tar"}, batch_size=64)
    >>> for batch in Loader(mix, num_workers=4): ...
    """

    def __init__(
        self,
        subsets: Mapping[str, Subset | Mapping[str, Any] | str | os.PathLike[str] | list[str]],
        batch_size: int | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(subsets, Mapping):
            raise ConfigError(
                'subsets must map names to subsets, as in {"web": Subset(...)}. For a file, use from_config'
            )
        self._setup(
            checked(Settings, {"subsets": subsets, "batch_size": batch_size, **settings}),
            Ranks(rank, world_size),
        )

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str],
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **overrides: Any,
    ) -> Self:
        """Build a mix from a YAML, JSON or TOML file. Each override replaces a top-level key."""
        mixer = cls.__new__(cls)
        mixer._setup(load_settings(path, overrides), Ranks(rank, world_size))
        return mixer

    def _setup(self, settings: Settings, ranks: Ranks) -> None:
        require_extras(settings)
        mixture = Mixture.open(settings, examine_fields)
        self._start, self._ranks = NewRun(mixture), ranks
        self._cursors: weakref.WeakSet[Cursor] = (
            weakref.WeakSet()
        )  # of its Loaders, which are told of each change
        self._mailbox, self._iterations = Mailbox(), 0
        refuse_merged_samples(mixture)
        state = self._start.state(
            ranks.world
        )  # this refuses an epoch of no steps, and builds the draw table
        advice.show(advice.about_new_run(state), *ranks.get())

    def __getstate__(self) -> dict[str, Any]:
        self._ranks.refuse_splitting_again()  # a spawned worker could not tell
        return vars(self) | {"_cursors": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _cursors=weakref.WeakSet())

    def _check_new_run(self, mixture: Mixture) -> None:
        """Unlike a saved state, a new run has nothing to check the ranks' counts against."""
        if not self._ranks.on_one_machine():
            mixture.refuse_local_damage()

    def _new_run(self, workers: int = 0, epochs_later: int = 0) -> StreamState:
        """The start of the epoch that was last named, or of a later one."""
        self._check_new_run(self._start.mixture)
        return replace(self._start, epoch=self._start.epoch + epochs_later).state(
            self._ranks.world, workers
        )

    def _move_start(self, start: NewRun) -> None:
        self._start = start
        self._mailbox.post(
            (start.mixture.overrides, start.epoch, start.applied, start.applied_since)
        )

    def _override(self, call: str, change: Callable[[Overrides], Overrides]) -> None:
        """Make a change here and in each Loader. All are tried first, so a mistake shows now and changes nothing."""
        self._refuse_in_endless_epoch(call)
        world = self._ranks.world

        @functools.cache
        def changed(mixture: Mixture) -> Mixture:
            new = mixture.with_overrides(change(mixture.overrides))
            new.epochs(new.settings.group_size or world).first(
                world
            )  # this refuses an epoch of no steps
            return new

        of_loaders = {cursor: changed(cursor.mixture) for cursor in self._cursors}
        try:
            own = changed(self._start.mixture)
        except ConfigError:
            if not of_loaders:
                raise
            own = next(
                iter(of_loaders.values())
            )  # the change fits only the weights that a Loader has restored
        for cursor, mixture in of_loaders.items():
            cursor.mixture = mixture
        self._move_start(replace(self._start, mixture=own))

    def _refuse_in_endless_epoch(self, call: str) -> None:
        """Refuse a call that would wait for the end of an epoch which has begun and has no end."""
        if not self._start.mixture.spec.stop.endless:
            return
        if self._mailbox.is_being_read() or any(cursor.is_inside_epoch for cursor in self._cursors):
            for_weights = " To change weights from the next step, call loader.reweight." * (
                call == "set_weights"
            )
            raise ConfigError(
                f"{call} acts when an epoch starts, but under stop: never the running epoch does not end.{for_weights} "
                f"To start a new epoch, call set_epoch(epoch + 1), then {call}, and then iterate again"
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that iterating gives. A `Loader` moves on by itself, but a stock DataLoader needs this."""
        start = replace(self._start, epoch=checked(Whole, epoch, "set_epoch"))
        if start.has_new_overrides:  # they start now, unless an iteration has already taken them up
            overrides, taken = start.mixture.overrides, self._mailbox.reply()
            since = taken[1] if taken and taken[0] == overrides else start.epoch
            start = replace(start, applied=overrides, applied_since=since)
        self._move_start(start)
        for cursor in self._cursors:
            cursor.request_epoch(start)

    def set_weights(self, weights: Mapping[str, float | str]) -> None:
        """Change some weights from the next epoch on, in place of any schedule. Call it on every rank.

        Every subset then starts its next pass. `Loader.reweight` acts from the next step, and keeps the passes.
        """
        self._override(
            "set_weights", lambda overrides: overrides.with_weights(weights, "set_weights")
        )

    def update_indices(self, subset: str, samples: Iterable[str] | Iterable[int] | None) -> None:
        """Keep only these samples of a subset from the next epoch on. Call it on every rank.

        `samples` are keys, or indices in stored order. None goes back to the subset as it was configured.
        """
        settings, listed = (
            self._start.mixture.settings,
            None if samples is None else sample_list(samples),
        )
        self._override(
            "update_indices",
            lambda overrides: overrides.with_samples(settings, label(subset), listed),
        )

    def update_scales(
        self,
        min_size: int | tuple[int, int] | None = None,
        max_size: int | tuple[int, int] | None = None,
    ) -> None:
        """Change the bounds of `scales` from the next epoch on, in place of any listed updates.

        A bound that was never passed is the config's first.
        """
        settings = self._start.mixture.settings
        self._override(
            "update_scales", lambda overrides: overrides.with_bounds(settings, min_size, max_size)
        )

    def plan(self, world_size: int | None = None, workers: int = 0) -> PlanReport:
        """Shares, epoch length, coverage, memory, kinds and warnings, without reading a sample. Print it to read it."""
        world = (
            self._ranks.world if world_size is None else checked(Count, world_size, "world_size")
        )
        workers = checked(Whole, workers, "workers")
        return report(self._start.state(world, workers), world, workers)

    def samples(self) -> IterableDataset[dict[str, Any]]:
        """The same samples one at a time, not collated. Workers interleave them."""
        return _Samples(self)

    def __len__(self) -> int:
        """The exact number of batches that this rank gets in a whole epoch."""
        state = self._new_run()
        return state.epoch_steps(
            self._ranks.world_for_length(state.mixture.spec.stop.steps is not None)
        )

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return _Iterator(self, collated=True)

    def state_dict(self) -> NoReturn:
        # There is no load_state_dict, so that StatefulDataLoader does not call this and asks the iterator instead.
        raise StateError(
            "a Mixer cannot tell what was consumed, because workers run ahead. Use shardmix.Loader and its state_dict()"
        )

    def _own_batches(self, iterator: "_Iterator") -> tuple[StreamState, range]:
        """Without a Loader: the start of the named epoch, and the batches that this process reads of it."""
        worker, parent = get_worker_info(), multiprocessing.parent_process()
        self._ranks.refuse_splitting_again()
        if not (worker and worker.id):
            self._ranks.check_start()
        sender = (parent.pid or 0) if worker and parent else os.getpid()
        self._iterations += bool(worker)
        # A new worker's copy of the Mixer is exact, and a persistent one is told what has changed.
        letter = None
        if worker and self._iterations > 1:
            letter = self._mailbox.collect(sender, worker.seed - worker.id, self._iterations)
        if letter:
            overrides, epoch, applied, since = letter
            self._start = NewRun(
                self._start.mixture.with_overrides(overrides), epoch, applied, since
            )
        if self._start.mixture.spec.stop.endless:
            self._mailbox.note_reader(sender, iterator)
        if self._start.has_new_overrides:
            self._mailbox.answer(sender, (self._start.mixture.overrides, self._start.epoch))
        own, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        state = self._new_run(workers)
        return state, state.batch_numbers(*self._ranks.get())[own::workers]


class _Iterator(Iterator[Any]):
    """One process's batches, where there is no Loader. Its state methods serve torchdata's StatefulDataLoader."""

    def __init__(self, mixer: Mixer, collated: bool) -> None:
        self._mixer, self._collated = mixer, collated
        self._stream: Generator[tuple[Any, BatchReport], None, None] | None = None
        self._done = 0
        self._error: ShardmixError | None = None
        try:
            self._state, self._numbers = mixer._own_batches(self)
        except (
            ShardmixError
        ) as error:  # raised from here, it would kill a persistent worker without a word
            self._error = error

    def __next__(self) -> Any:
        if self._error:
            raise self._error
        self._stream = self._stream or stream(
            self._state, self._numbers[self._done :], self._collated
        )
        try:
            batch, batch_report = next(self._stream)
        except StopIteration:
            raise
        except BaseException:  # a caller that goes on gets the same batch again, and loses none
            self._stream = None
            raise
        self._done += 1
        for warning in batch_report.warnings:
            warn_once(*warning)
        return batch

    def state_dict(self) -> dict[str, Any]:
        if self._error:
            raise self._error
        saved = saving.save(self._state, self._mixer._start.mixture)
        return {"run": saved, "stride": self._numbers.step, "done": self._done}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        rank, world = self._mixer._ranks.get()
        run, stride, done = saving.parts_of_iterator_state(saved)
        if self._error or stride != self._numbers.step:
            raise self._error or StateError(
                "this state is from other ranks x workers. Only shardmix.Loader resumes on any"
            )
        worker = get_worker_info()
        start = self._mixer._start
        self._state, latest = loading.load(start.mixture, run, world)
        self._mixer._start = replace(start, mixture=latest)
        own, workers = worker.id if worker else 0, stride // world
        self._numbers = self._state.batch_numbers(rank, world)[own::workers]
        self._done, self._stream = done, None


class _Samples(IterableDataset[dict[str, Any]]):
    """What `Mixer.samples` returns."""

    def __init__(self, mixer: Mixer) -> None:
        self._mixer = mixer

    def set_epoch(self, epoch: int) -> None:
        self._mixer.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (sample for samples in _Iterator(self._mixer, collated=False) for sample in samples)
