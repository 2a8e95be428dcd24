"""The Loader: a DataLoader that knows its position, and resumes on any ranks and workers."""

import inspect
import itertools
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch.utils.data import DataLoader, Sampler

from shardmix.config.model import checked
from shardmix.config.normalize import Normalize
from shardmix.config.values import Location, Whole, label
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.mark import Mark
from shardmix.mixture.run_history.file import HistoryFile
from shardmix.mixture.run_history.numbering import Numbering
from shardmix.mixture.run_history.recorder import Recorder
from shardmix.mixture.run_state import RunState
from shardmix.mixture.saving import SavedRun
from shardmix.mixture.stream_state import StreamState
from shardmix.mixture.used_collecting import save_used
from shardmix.report import advice
from shardmix.report.past import Past
from shardmix.torch.device import DeviceTransfer, checked_device
from shardmix.torch.frameworks import refuse_lightning_prefetch, refuse_rebuilt_loader
from shardmix.torch.mixer import Mixer
from shardmix.torch.normalizing import Normalizer
from shardmix.torch.stats import LoaderStats
from shardmix.torch.workers import Workers
from shardmix.util.text import suggest

# DataLoader's keywords that belong to the mix, each with what to do instead.
MIXER_KEYWORDS = {
    "batch_size": "Set batch_size on the Mixer",
    "shuffle": "Set shuffle on the Mixer",
    "drop_last": "Set drop_last on the Mixer",
    "sampler": "The Mixer chooses the samples",
    "batch_sampler": "The Mixer makes the batches",
}

# After so many iterations of a run that has ended, the caller is taken to be in an endless loop.
_MOST_EMPTY_ITERATIONS = 10_000

_Steps = Annotated[Whole, Field(lt=2**32)]  # more would overflow the plan's arithmetic


class Loader(DataLoader[Any]):
    """A DataLoader for a `Mixer`, which can save its position and resume from it.

    An epoch is finished once its last batch is delivered, and the next iteration starts the next
    epoch. After a ``break`` or an error, the next iteration goes on after the last batch delivered.

    >>> loader = Loader(mix, num_workers=4)
    >>> for epoch in range(loader.epoch, 10):
    ...     loader.set_epoch(epoch)
    ...     for batch in loader:
    ...         state = loader.state_dict()

    Args:
        dataset: The mix.
        history: A file to which rank 0 appends each start and change of the run, for `steps_of`
            and ``shardmix plan --history``. Give it on every rank, and again at every resume.
        device: Deliver tensors on this device, such as "cuda". Each batch is copied there while
            the one before it is in use, for CUDA from pinned memory.
        normalize: Make the fields of the kinds rgb and video floats, on the device. It is
            "imagenet", or a mapping such as {"mean": 0.5, "std": 0.5}.
        num_workers: The processes that read and decode for this rank. 0 does it in this process.
        collate_fn: A function that is applied to each finished batch, in the worker. To build
            batches from samples yourself, pass `collate` to the Mixer.
        pin_memory: Copy each batch's tensors into pinned memory, for faster transfer to a GPU.
        timeout: Seconds to wait for a worker's batch before raising. 0 waits for ever.
        worker_init_fn: A function that each worker calls with its id, before it reads.
        multiprocessing_context: How workers are started: fork, spawn, forkserver, or a context.
        generator: The source of the workers' base seed. The Mixer's `seed` decides the order.
        prefetch_factor: The batches, or bundles of small batches, that each worker makes ahead.
            By default 2.
        persistent_workers: Keep the workers running from one iteration to the next.
        pin_memory_device: The device to pin memory for, as in DataLoader.
        in_order: Must be True, since a position means nothing without an order.
        **unsupported: Refused. That includes `batch_size`, `shuffle`, `drop_last`, `sampler` and
            `batch_sampler`, which belong to the mix, unless they are None.
    """

    _collated = True  # False passes lists of samples to `collate_fn`

    def __init__(
        self,
        dataset: Mixer,
        *,
        history: str | os.PathLike[str] | None = None,
        device: torch.device | str | int | None = None,
        normalize: Literal["imagenet"] | Mapping[str, Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: Literal[True] = True,
        **unsupported: None,
    ) -> None:
        if not isinstance(dataset, Mixer):
            raise ConfigError(
                f"Loader takes a Mixer, not a {type(dataset).__name__}. For other data use "
                "get_data_loader"
            )
        _refuse_keywords(unsupported)
        if not in_order:
            raise ConfigError(
                "Loader does not take in_order=False, since a position means nothing without an "
                "order"
            )
        self._device = checked_device(device)
        self._normalizer: Normalizer | None = None
        if normalize is not None:
            options: Normalize = checked(Normalize, normalize, "Loader: normalize")
            self._normalizer = Normalizer(options, dataset.core.mixture.settings)
        is_for_cuda = self._device is not None and self._device.type == "cuda"
        try:
            super().__init__(
                dataset,
                batch_size=None,
                num_workers=num_workers,
                collate_fn=refuse_rebuilt_loader,
                pin_memory=pin_memory or is_for_cuda,
                timeout=timeout,
                worker_init_fn=worker_init_fn,
                multiprocessing_context=multiprocessing_context,
                generator=generator,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                pin_memory_device=pin_memory_device,
            )
        except (ValueError, TypeError) as error:
            raise ConfigError(f"Loader: {error}") from None
        if timeout and not num_workers:
            raise ConfigError("Loader: timeout needs num_workers of at least 1")
        if prefetch_factor == 0:
            raise ConfigError("Loader: prefetch_factor must be at least 1")
        self._user_collate_fn = None if collate_fn is refuse_rebuilt_loader else collate_fn
        self._core = dataset.core
        self._history = None if history is None else HistoryFile(history)
        self._stats = LoaderStats(self._core.mixture)
        self._empty_iterations = 0
        self._set_up()

    def _set_up(self, run: RunState | None = None) -> None:
        """Create the parts that a copy of this Loader must not share."""
        self._holder = self._core.new_holder(run)
        self._recorder = Recorder(self._history)
        self._workers: Workers | None = None
        self._close_workers: Callable[[], object] = lambda: None
        # DataLoader forbids the plain assignment.
        vars(self)["sampler"] = _EpochSetter(self._set_epoch_of_pending_iteration)

    def __getstate__(self) -> tuple[dict[str, Any], RunState]:
        not_shared = dict.fromkeys(
            ("_holder", "_recorder", "_workers", "_close_workers", "sampler")
        )
        return vars(self) | not_shared, self._holder.state

    def __setstate__(self, state: tuple[dict[str, Any], RunState]) -> None:
        attributes, run = state
        vars(self).update(attributes)
        self._set_up(run)

    @property
    def _world(self) -> int:
        return self._core.ranks.world

    def _synced_run(self) -> RunState:
        """Return the run's state, after following any `set_epoch` that was called on the Mixer."""
        epoch = self._holder.state.requested_epoch
        if epoch is not None:
            self._holder.update(lambda run: run._replace(requested_epoch=None))
            self.set_epoch(epoch)
        run = self._holder.state
        if run.stream is None:
            self._core.check_new_run(run.mixture)
        return run

    def _current(self) -> StreamState:
        """Return the position that the next batch comes from."""
        return self._synced_run().current(self._world, self.num_workers)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It is 1 once a stop in tokens or samples is reached."""
        state = self._current()
        return 1 if state.has_ended else state.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the one that was just restored keeps the position."""
        number: int = checked(Whole, epoch, "set_epoch")
        run = self._holder.update(lambda run: run.at_epoch(number, self._world, self.num_workers))
        if number not in run.restored_epochs:
            self._stats.reset_substitutions()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered, as plain JSON data.

        It is the same on every rank.
        """
        return self._saved(delivered=0)

    def _saved(self, delivered: int) -> dict[str, Any]:
        run = self._synced_run()
        self._recorder.note_checkpoint(run.mark)
        return run.save(self._world, self.num_workers, delivered, self._history is not None)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, adapt: bool = False) -> None:
        """Go on from a saved position, on any number of ranks and workers.

        The Mixer and its other Loaders stay as they are.

        Args:
            state_dict: What `state_dict` has returned.
            adapt: This mix's weights, subsets, added shards, batch size and lanes take over from
                that position, and every subset goes on with its pass.

        Raises:
            StateError: The state is from other data or settings.
        """
        saved = SavedRun.parse(state_dict)
        rank, world = self._core.ranks.get()
        workers = self.num_workers
        self._holder.update(lambda run: run.loaded(saved, world, workers, adapt))
        self._recorder.close_span()
        advice.show(advice.about_resume(self._current(), world, workers), rank, world)
        self._after_load(saved)

    def _after_load(self, saved: SavedRun) -> None:
        """Restore what a subclass has added to the state."""

    def save_used(self, path: str | os.PathLike[str]) -> None:
        """Write which stored samples each subset's unfinished pass has used, on all ranks together.

        A mix with ``after=path`` goes on from there, whatever its settings and shards. The file is
        the same from every rank, so one of them is enough. No sample is read for this.

        Args:
            path: A path or a URL. A file that is there is replaced.
        """
        stream = self._current()
        mark = self._holder.state.mark
        # A mark that was only loaded still names the history of the run that saved it.
        is_known = self._history or (mark.span and not self._recorder.kept)
        address: str = checked(Location, path, "save_used")
        save_used(stream, self._world, address, mark if is_known else None)
        self._recorder.note_progress(mark)

    def reweight(self, weights: Mapping[str, float | str]) -> None:
        """Change some weights from the next step on, in place of any schedule.

        Call it on every rank at the same step. Every subset goes on with its pass, also after some
        time at weight 0. The Mixer and its other Loaders stay as they are.

        Args:
            weights: By subset, a number or a fixed share such as "25%". Others keep their weights.
        """
        self._synced_run()
        self._holder.update(lambda run: run.reweighted(weights, self._world, self.num_workers))

    def skip(self, steps: int) -> None:
        """Pass over some steps without reading them, across epochs too.

        Call it on every rank at the same step. Their samples count as used. A running iteration
        goes on after them, or ends if its epoch has.
        """
        self._synced_run()
        count: int = checked(_Steps, steps, "skip")
        run = self._holder.update(lambda run: run.skipped(count, self._world, self.num_workers))
        self._recorder.note_progress(run.mark)

    def steps_of(self, subset: str, key: str, *, since: int = 0) -> list[int]:
        """Return the steps so far in which any rank had a sample, without replaying the run.

        Steps count from 0 across epochs and resumes, and skipped ones count too. The answer is the
        plan's: it has padding and each piece of a packed document, and knows of no substitution.

        Args:
            subset: The subset's name.
            key: The sample's ``__key__``. It need not be selected any more.
            since: The first step to look at.

        Raises:
            ConfigError: The subset's shards have no such key.
            StateError: Some of the steps cannot be traced, as those before a resume cannot without
                `history`.
        """
        run = self._holder.state
        if self._history:
            self._history.scan(may_be_missing=True)
        first: int = checked(Whole, since, "steps_of: since")
        past = Past(run.mixture, run.mark, self._history, self._recorder.kept, first)
        steps, untraced = past.steps_of(label(subset), label(key))
        if untraced:
            cure = f"For the later steps alone, pass since={untraced[-1].steps.stop}"
            raise StateError(f"{untraced[-1]}. {cure}")
        return steps

    def progress(self) -> dict[str, dict[str, float | None]]:
        """Return what each subset has given in the whole run, on all ranks together.

        It is worked out from the position, so it is the same on every rank, and goes on through
        resumes and changes. Skipped steps count, and batches that only pad an epoch do not.

        Returns:
            By subset, its `samples`, `tokens` and `passes`. Tokens are the packed rows times their
            length, and None without `pack`. Packed rows and buckets' batches count as the mean
            number of samples, so those are exact only at the end of a pass. A number is None if
            the run went on from a state of version 1 or 2 that does not imply it.
        """
        return self._current().progress()

    def stats(self) -> dict[str, float]:
        """Return this rank's totals since the loader was made, as a flat dict for any logger."""
        return self._stats.totals(self._holder.state.mixture)

    def __len__(self) -> int:
        """Return the exact number of this rank's batches in a whole epoch, also after a resume."""
        return self._core.epoch_length(self._current())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Return an iterator of this rank's remaining batches in the epoch.

        Any earlier iterator of this Loader is then over.
        """
        iteration = self._holder.state.iteration + 1
        self._place_iteration(iteration)
        return self._iterate(iteration)

    def _place_iteration(self, iteration: int) -> None:
        self._synced_run()
        self._holder.update(
            lambda run: run.with_iteration(iteration, self._world, self.num_workers)
        )

    def _set_epoch_of_pending_iteration(self, epoch: int) -> None:
        """Go to an epoch, and take along an iteration that has not delivered anything yet.

        Lightning names the epoch after it has called ``iter()``.
        """
        run = self._holder.state
        self.set_epoch(epoch)
        if run.is_pending and run.detached is None:
            self._place_iteration(run.iteration)

    def _iterate(self, iteration: int) -> Iterator[Any]:
        """Yield an iteration's batches. Then end the workers, unless they persist."""
        if self._holder.state.iteration != iteration:
            raise _iterated_again()
        run = self._holder.update(lambda run: run._replace(is_pending=False))
        if run.is_empty:
            return
        if run.iteration_stream.has_ended:
            self._count_empty_iteration()
            return
        keep_workers = self.persistent_workers
        try:
            yield from self._deliver(run)
        except GeneratorExit:
            raise
        except BaseException:
            keep_workers = False
            raise
        finally:
            latest = self._holder.state
            self._recorder.note_progress(latest.mark)
            is_taken_over = latest.iteration != iteration and not latest.is_pending
            if not (keep_workers or is_taken_over):
                self._stop_workers()

    def _count_empty_iteration(self) -> None:
        """Keep a loop such as ``while True: yield from loader`` from spinning for ever."""
        self._empty_iterations += 1
        if self._empty_iterations > _MOST_EMPTY_ITERATIONS:
            stop = self._holder.state.mixture.spec.stop
            raise ConfigError(
                f"the run has reached {stop.describe()}, and the loader is iterated again and "
                "again. One for loop gives the whole run, so leave out the loop around it"
            )

    def _deliver(self, run: RunState) -> Iterator[Any]:
        """Yield the batches of the iteration that `run` has just started, and count each."""
        self._core.ranks.check_start()
        if run.iteration_stream.mixture.spec.stop.endless:
            refuse_lightning_prefetch()
        rank, world = self._core.ranks.get()
        holder = self._holder
        iteration = run.iteration
        epoch = run.iteration_stream.position.epoch
        continues = False
        transfer = DeviceTransfer(self._device) if self._device else None

        def count_step(run: RunState) -> RunState:
            run = self._recorder.before_step(run, rank, world)
            return run.advanced(world, ends_epoch=not steps_left)

        # This goes round again whenever `reweight` or `skip` has moved the iteration.
        while (state := run.iteration_stream).position.epoch == epoch:
            numbers = state.batch_numbers(rank, world)
            steps_left = len(numbers)
            if not steps_left:
                return
            revision = run.revision
            asked_at = time.perf_counter()
            workers = self._workers_for(state, may_reuse=continues or self.persistent_workers)
            batches = workers.batches(state, numbers, continues)
            if transfer:
                batches = transfer.batches(batches)
            for batch, report in batches:
                if self._normalizer:
                    batch = self._normalizer.normalized(batch, report.photos)
                self._stats.record(report, time.perf_counter() - asked_at, epoch)
                steps_left -= 1
                holder.update(count_step)
                yield batch
                if not steps_left:
                    return
                run = holder.state
                if run.iteration != iteration:
                    raise _iterated_again()
                if run.revision != revision:
                    break
                asked_at = time.perf_counter()
            continues = True

    def _workers_for(self, state: StreamState, may_reuse: bool) -> Workers:
        """Return the present workers if they can read this state's samples, or else new ones."""
        if may_reuse and self._workers and self._workers.can_read(state.mixture):
            return self._workers
        self._stop_workers()
        state.build_draw_tables()
        self._workers = Workers(
            state.mixture,
            self._collated,
            self._user_collate_fn,
            self,
            taken_early=1 if self._device else 0,
        )
        finalizer = weakref.finalize(self, self._workers.close)  # also when the Loader is dropped
        finalizer.atexit = False  # torch ends its workers at exit
        self._close_workers = finalizer
        return self._workers

    def _stop_workers(self) -> None:
        self._close_workers()
        self._workers = None


class _EpochSetter(Sampler[None]):
    """A Loader's `sampler`, where Lightning and many training loops look for `set_epoch`."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch = weakref.WeakMethod(set_epoch)  # so that a dropped Loader ends at once

    def set_epoch(self, epoch: int) -> None:
        if set_epoch := self._set_epoch():
            set_epoch(epoch)


def epoch_after_epoch(loader: Loader) -> Generator[Any, None, None]:
    """Yield a Loader's batches across its epochs, until a stop in tokens or samples is reached."""
    while not loader._current().has_ended:  # noqa: SLF001
        yield from Loader.__iter__(loader)


def _iterated_again() -> StateError:
    return StateError("this iteration has ended, because the loader was iterated again")


def _refuse_keywords(keywords: Mapping[str, object]) -> None:
    """Refuse the keywords that a Loader does not take. Those of the mix may be None."""
    for name, value in keywords.items():
        if name not in MIXER_KEYWORDS:
            known = inspect.signature(Loader).parameters.keys() - {"dataset", "unsupported"}
            raise ConfigError(f"Loader has no option {name!r}. {suggest(name, known)}")
        if value is not None:
            raise ConfigError(f"Loader does not take {name}. {MIXER_KEYWORDS[name]}")


class SampleListLoader(Loader):
    """The Loader of `shardmix.huggingface.Trainer`. Its `collate_fn` gets lists of samples."""

    _collated = False

    def keep_history(self, path: str | os.PathLike[str], past: Mark) -> None:
        """Keep a history if the file can be written, in which the next steps follow a mark."""
        self._history = HistoryFile(path)
        self._recorder = Recorder(self._history, is_optional=True)
        self._holder.update(lambda run: run._replace(mark=past))

    def number_steps(self, numbering: Numbering) -> None:
        """Let the next steps go by a numbering, whose `step` counts from the next one."""
        next_step = self._holder.state.mark.step
        self._recorder.number_steps(numbering._replace(step=next_step + numbering.step))

    def steps_left(self) -> int:
        """Return the number of this rank's batches from here to the end of the epoch."""
        return self._current().steps_left(self._world)

    def finish(self) -> None:
        """Note the last step, and end the workers now, even if they are persistent."""
        self._recorder.note_progress(self._holder.state.mark)
        self._stop_workers()


class FixedLengthLoader(Loader):
    """The Loader of `get_data_loader`, with iterations of one length that run across epochs.

    Args:
        dataset: The mix.
        batches: The length of each iteration.
        **options: The keywords of `Loader`.
    """

    def __init__(self, dataset: Mixer, batches: int, **options: Any) -> None:
        super().__init__(dataset, **options)
        self._batches = batches
        self._delivered = 0  # the batches of the present iteration
        self._resumes = False  # whether the next iteration finishes one that was saved

    def __len__(self) -> int:
        return self._batches

    def set_epoch(self, epoch: int) -> None:
        """Go to an epoch only if it lies ahead, since an iteration may have passed its start."""
        stream = self._holder.state.stream
        if stream is None or epoch > stream.position.epoch:
            super().set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self._resumes:
            self._delivered = 0
        self._resumes = False
        return self._deliver_across_epochs(self._batches - self._delivered)

    def _deliver_across_epochs(self, count: int) -> Iterator[Any]:
        for batch in itertools.islice(epoch_after_epoch(self), count):
            self._delivered = (self._delivered + 1) % self._batches
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return self._saved(self._delivered)

    def _after_load(self, saved: SavedRun) -> None:
        self._delivered = min(saved.era.delivered, self._batches)
        self._resumes = True
