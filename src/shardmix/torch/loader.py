"""The Loader: a DataLoader that knows its position, and resumes from it on any number of ranks and workers."""

import inspect
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch.utils.data import DataLoader, Sampler

from shardmix.config.model import checked
from shardmix.config.values import Whole
from shardmix.errors import ConfigError, StateError, warn
from shardmix.mixture import state
from shardmix.mixture.cursor import Run
from shardmix.report import advice
from shardmix.torch.mixer import Mixer
from shardmix.torch.stats import Books
from shardmix.torch.workers import Workers
from shardmix.util.text import suggest

_OF_THE_MIX = {
    "batch_size": "Set batch_size on the Mixer",
    "shuffle": "Set shuffle on the Mixer",
    "drop_last": "Set drop_last on the Mixer",
    "sampler": "The Mixer chooses the samples",
    "batch_sampler": "The Mixer makes the batches",
}
_PASSED_ON = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator",
    "prefetch_factor", "persistent_workers", "pin_memory_device",
)  # fmt: skip


class _Iteration:
    def __init__(self, run: Run | None) -> None:
        self.run, self.started = run, False  # no run, for an epoch with nothing left


class _EpochSetter(Sampler[None]):
    """Stands as ``loader.sampler``, where Lightning and many training loops look for `set_epoch`."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = weakref.ref(loader)

    def set_epoch(self, epoch: int) -> None:
        if loader := self._loader():
            loader._set_epoch_of_pending_iteration(epoch)


def _refuse_rebuilding(batch: Any) -> NoReturn:
    """Stands as ``loader.collate_fn``, which only a DataLoader that was built from a Loader's attributes calls."""
    raise ConfigError(
        "a shardmix.Loader was rebuilt as another DataLoader, which would split the data again and lose the position. "
        "With Accelerate, leave the loader out of prepare() and pass it to register_for_checkpointing()"
    )


class Loader(DataLoader[Any]):
    """A DataLoader for a `Mixer`. It takes DataLoader's keywords, except those that belong to the mix.

    An epoch is finished once its last batch is delivered, and the next ``iter()`` starts the next one. After a
    ``break`` or an error, it goes on from the last batch delivered.

    >>> loader = Loader(mix, num_workers=4)
    >>> for epoch in range(loader.epoch, 10):
    ...     loader.set_epoch(epoch)
    ...     for batch in loader:
    ...         state = loader.state_dict()
    """

    def __init__(self, dataset: Mixer, **options: Any) -> None:
        if not isinstance(dataset, Mixer):
            raise ConfigError(
                f"Loader takes a Mixer, not a {type(dataset).__name__}. For other data use get_data_loader"
            )
        known = inspect.signature(DataLoader.__init__).parameters.keys() - {"self", "dataset"}
        for name, value in options.items():
            if name in _OF_THE_MIX and value is not None:
                raise ConfigError(f"Loader does not take {name}. {_OF_THE_MIX[name]}")
            if name == "in_order" and not value:
                raise ConfigError(
                    "Loader does not take in_order=False, since a position means nothing without an order"
                )
            if name not in known:
                raise ConfigError(f"Loader has no option {name!r}. {suggest(name, known - _OF_THE_MIX.keys())}")
        try:
            super().__init__(dataset, batch_size=None, **{k: v for k, v in options.items() if k not in _OF_THE_MIX})
        except (ValueError, TypeError) as error:
            raise ConfigError(f"Loader: {error}") from None
        if (self.timeout and not self.num_workers) or self.prefetch_factor == 0:
            raise ConfigError("Loader: timeout needs num_workers, and prefetch_factor must be at least 1")
        self._mixer, self._mix, self._after = dataset, dataset._mix, options.get("collate_fn")
        self._after = None if self._after is _refuse_rebuilding else self._after
        self.collate_fn = _refuse_rebuilding
        self._saver = state.Saver(self._mix)
        self._run: Run | None = None  # None until the first start, when the lanes are decided
        self._first_epoch, self._epochs_set = dataset._epoch, dataset._epochs_set
        self._restored: set[int] = set()  # epochs whose naming keeps the position
        self._after_epoch = self._nothing_left = False
        self._owner: _Iteration | None = None  # the iteration that moves the position
        self._workers: Workers | None = None
        self._user: object = None  # the iteration that has the workers
        self._books = Books(self._mix)
        vars(self)["sampler"] = _EpochSetter(self)  # DataLoader forbids the plain assignment

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_workers", "_owner", "_user", "sampler"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, sampler=_EpochSetter(self))

    def _current(self) -> Run:
        """Where the next batch comes from."""
        if self._epochs_set != self._mixer._epochs_set:  # someone called set_epoch on the mix
            self.set_epoch(self._mixer._epoch)
        if self._run is None:
            return self._mixer._start(self.num_workers, epoch=self._first_epoch)
        return self._mix.settled(self._run, self._mixer._ranks.get()[1])

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._current().position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the epoch that was just restored keeps the position."""
        epoch = checked(Whole, epoch, "set_epoch")
        self._epochs_set = self._mixer._epochs_set
        if epoch in self._restored:
            self._nothing_left = epoch < self.epoch
            return
        self._first_epoch = epoch
        if self._run is not None:
            before, self._run = self._run, self._mix.sought(self._run, epoch, self._mixer._ranks.get()[1])
            if self._run.position != before.position:  # an iteration that has begun keeps its own way
                self._owner = None
        self._restored, self._after_epoch, self._nothing_left = set(), False, False
        self._books.substituted.clear()

    def _set_epoch_of_pending_iteration(self, epoch: int) -> None:
        """Lightning names the epoch after it has called iter(), and before it takes the first batch."""
        pending = self._owner
        self.set_epoch(epoch)
        if pending and not pending.started:
            pending.run, self._owner = self._begin(), pending

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain JSON data. It is the same on every rank."""
        return self._saver.save(self._current(), self._after_epoch)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, new_weights: bool = False) -> None:
        """Go on from a saved position, on any number of ranks and workers.

        A state from other data or settings is refused. With `new_weights`, this mix's weights and subsets take over
        from that position, and every subset starts its next pass.
        """
        rank, world = self._mixer._ranks.get()
        self._run, self._after_epoch = state.load(self._mix, state_dict, world, new_weights)
        self._epochs_set, self._nothing_left, self._owner = self._mixer._epochs_set, False, None
        self._restored = {self._run.position.epoch - self._after_epoch, self._run.position.epoch, self.epoch}
        for message in advice.about_resume(self._mix, self._current(), world, self.num_workers) if rank == 0 else ():
            warn(message)

    def stats(self) -> dict[str, float]:
        """Totals for this rank since the loader was made, as a flat dict for any logger."""
        return self._books.totals()

    def __len__(self) -> int:
        """The exact number of batches that this rank gets in a whole epoch, also after a resume."""
        return self._mix.epoch_steps(self._current(), self._mixer._ranks.get()[1])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._owner = _Iteration(self._begin())
        return self._iterate(self._owner)

    def _begin(self) -> Run | None:
        self._run = self._current()
        if self._nothing_left:
            self._restored, self._nothing_left = set(), False
            return None
        return self._run

    def _iterate(self, token: _Iteration) -> Iterator[Any]:
        run, token.started = token.run, True
        if run is None:
            return
        rank, world = self._mixer._ranks.get()
        numbers = self._mix.numbers(run, rank, world)
        workers, left = self._hire(run, token), len(numbers)
        keep = self.persistent_workers
        try:
            asked = time.perf_counter()
            for batch, report in workers.batches(run, numbers):
                self._books.record(report, time.perf_counter() - asked, run.position.epoch)
                run, left = run.moved(world), left - 1
                if self._owner is token:
                    self._run, self._after_epoch, self._nothing_left = run, not left, False
                    self._restored.clear()
                yield batch
                if not left:
                    break
                if self._user is not token:
                    raise StateError("this iteration has ended, because the loader was iterated again")
                asked = time.perf_counter()
        except GeneratorExit:
            raise
        except BaseException:
            keep = False
            raise
        finally:
            if self._user is token and not keep:
                self._dismiss()

    def _hire(self, run: Run, token: object) -> Workers:
        workers = self._workers
        if workers is None or not (self.persistent_workers and workers.edits == run.edits and workers.healthy()):
            self._dismiss()
            self._mix.prepare_for_workers(run)
            options = {name: getattr(self, name) for name in _PASSED_ON}
            workers = self._workers = Workers(self._mix, run.edits, self._after, options)
        self._user = token
        return workers

    def _dismiss(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()
