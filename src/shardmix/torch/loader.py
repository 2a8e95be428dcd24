"""The Loader: a DataLoader that knows its position, and resumes from it on any number of ranks and workers."""

import contextlib
import copy
import inspect
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NoReturn

from pydantic import Field
from torch.utils.data import DataLoader, Sampler

from shardmix.config.model import checked
from shardmix.config.values import Whole
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.cursor import Cursor
from shardmix.mixture.saving import SavedRun
from shardmix.mixture.stream_state import StreamState
from shardmix.report import advice
from shardmix.torch.mixer import Mixer
from shardmix.torch.stats import LoaderStats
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
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
)

_Steps = Annotated[Whole, Field(lt=2**32)]  # more would take positions past the plan's arithmetic


class _Iteration:
    """One call of ``iter(loader)``, with the state of its next batch. That is None for an epoch with nothing left."""

    def __init__(self, state: StreamState | None) -> None:
        self.state, self.started = state, False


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


def _refuse_lightning_fetching_ahead() -> None:
    """Lightning takes a batch ahead from a loader without a length. Only the call stack shows that it does."""
    for frame, _ in traceback.walk_stack(None):
        is_fetcher = frame.f_code.co_qualname.startswith("_PrefetchDataFetcher.")
        if is_fetcher and frame.f_globals["__name__"].endswith(".loops.fetchers"):
            raise ConfigError(
                "Lightning fetches ahead of a mix with stop: never, so its checkpoints would have the wrong position. "
                "Set stop: {steps: N}, where N may be the length of the whole run"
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

    _collated = True  # or else `collate_fn` gets lists of samples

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
                raise ConfigError(
                    f"Loader has no option {name!r}. {suggest(name, known - _OF_THE_MIX.keys())}"
                )
        try:
            super().__init__(
                dataset,
                batch_size=None,
                **{k: v for k, v in options.items() if k not in _OF_THE_MIX},
            )
        except (ValueError, TypeError) as error:
            raise ConfigError(f"Loader: {error}") from None
        if (self.timeout and not self.num_workers) or self.prefetch_factor == 0:
            raise ConfigError(
                "Loader: timeout needs num_workers, and prefetch_factor must be at least 1"
            )
        collate_fn = options.get("collate_fn")
        self._user_collate_fn = None if collate_fn is _refuse_rebuilding else collate_fn
        self.collate_fn = _refuse_rebuilding
        self._mixer, self._cursor = dataset, Cursor(dataset._start)
        self._stats = LoaderStats(self._cursor.mixture)
        self._attach()

    def _attach(self) -> None:
        """Set up what belongs to this very object, and so is not pickled."""
        self._mixer._cursors.add(self._cursor)
        self._iteration: _Iteration | None = None  # the latest
        self._workers: Workers | None = None
        self._stop_workers: Callable[[], object] = lambda: None
        vars(self)["sampler"] = _EpochSetter(self)  # DataLoader forbids the plain assignment

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_iteration", "_workers", "_stop_workers", "sampler"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _cursor=copy.copy(state["_cursor"]))
        self._attach()

    @property
    def _world(self) -> int:
        return self._mixer._ranks.world

    def _ready_cursor(self) -> Cursor:
        """The cursor, once it has caught up with a `set_epoch` that was called on the Mixer."""
        if (epoch := self._cursor.take_requested_epoch()) is not None:
            self.set_epoch(epoch)
        if self._cursor.state is None:
            self._mixer._check_new_run(self._cursor.mixture)
        return self._cursor

    def _current(self) -> StreamState:
        """Where the next batch comes from."""
        return self._ready_cursor().current(self._world, self.num_workers)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._current().position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the epoch that was just restored keeps the position."""
        if self._cursor.seek_epoch(
            checked(Whole, epoch, "set_epoch"), self._world, self.num_workers
        ):
            self._stats.substituted.clear()

    def _set_epoch_of_pending_iteration(self, epoch: int) -> None:
        """Lightning names the epoch after it has called iter(), and before it takes the first batch."""
        latest = self._iteration
        pending = (
            latest
            and not latest.started
            and (latest.state is None or latest.state is self._cursor.state)
        )
        self.set_epoch(epoch)
        if latest and pending:
            latest.state = self._ready_cursor().begin(self._world, self.num_workers)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain JSON data. It is the same on every rank."""
        return self._ready_cursor().save(self._world, self.num_workers)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, new_weights: bool = False, adapt: bool = False
    ) -> None:
        """Go on from a saved position, on any number of ranks and workers.

        A state from other data or settings is refused. With `adapt`, this mix's weights, subsets, added shards, batch
        size and lanes take over from that position, and every subset goes on with its pass. With `new_weights`, its
        weights and subsets do, and every subset starts a new pass. The Mixer and its other Loaders stay as they are.
        """
        if adapt and new_weights:
            raise ConfigError(
                "pass adapt, which keeps the passes, or new_weights, which starts new ones, but not both"
            )
        self._load(SavedRun.parse(state_dict), new_weights, adapt)

    def _load(self, saved: SavedRun, new_weights: bool, adapt: bool) -> None:
        rank, world = self._mixer._ranks.get()
        self._cursor.load(saved, world, self.num_workers, new_weights, adapt)
        self._iteration = None
        advice.show(advice.about_resume(self._current(), world, self.num_workers), rank, world)

    def reweight(self, weights: Mapping[str, float | str]) -> None:
        """Change some weights from the next step on, in place of any schedule. Call it on every rank at the same step.

        Every subset goes on with its pass, also after some time at weight 0. The Mixer and its other Loaders stay as
        they are.
        """
        with self._iteration_following():
            self._cursor.reweight(weights, self._world, self.num_workers)

    def skip(self, steps: int) -> None:
        """Pass over steps without reading them, across epochs too. Call it on every rank at the same step.

        Their samples count as used. A running iteration goes on after them, or ends if its epoch has.
        """
        with self._iteration_following():
            self._cursor.skip(checked(_Steps, steps, "skip"), self._world, self.num_workers)

    @contextlib.contextmanager
    def _iteration_following(self) -> Iterator[None]:
        """Takes the iteration that is in charge of the cursor along to wherever that is moved."""
        cursor, iteration = self._ready_cursor(), self._iteration
        in_charge = (
            iteration is not None
            and iteration.state is not None
            and iteration.state is cursor.state
        )
        yield
        if iteration and in_charge:
            iteration.state = cursor.state

    def stats(self) -> dict[str, float]:
        """Totals for this rank since the loader was made, as a flat dict for any logger."""
        return self._stats.totals(self._cursor.mixture)

    def __len__(self) -> int:
        """The exact number of batches that this rank gets in a whole epoch, also after a resume."""
        state = self._current()
        return state.epoch_steps(
            self._mixer._ranks.world_for_length(state.mixture.spec.stop.steps is not None)
        )

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._iteration = _Iteration(self._ready_cursor().begin(self._world, self.num_workers))
        return self._iterate(self._iteration)

    def _iterate(self, iteration: _Iteration) -> Iterator[Any]:
        state, iteration.started = iteration.state, True
        if state is None:
            return
        self._mixer._ranks.check_start()
        if state.mixture.spec.stop.endless:
            _refuse_lightning_fetching_ahead()
        rank, world = self._mixer._ranks.get()
        epoch, workers, keep_workers = state.position.epoch, None, self.persistent_workers
        try:
            # This goes round again whenever `reweight` or `skip` has moved the iteration.
            while (
                state
                and state.position.epoch == epoch
                and (numbers := state.batch_numbers(rank, world))
            ):
                asked, left = time.perf_counter(), len(numbers)
                workers = self._start_workers(state, iteration)
                for batch, report in workers.batches(state, numbers, iteration):
                    self._stats.record(report, time.perf_counter() - asked, epoch)
                    left -= 1
                    state = iteration.state = self._cursor.advance(
                        state, world, ends_epoch=not left
                    )
                    yield batch
                    if not left:
                        return
                    if workers.user is not iteration:
                        raise StateError(
                            "this iteration has ended, because the loader was iterated again"
                        )
                    if iteration.state is not state:
                        break
                    asked = time.perf_counter()
                state = iteration.state
        except GeneratorExit:
            raise
        except BaseException:
            keep_workers = False
            raise
        finally:
            if workers and workers.user is iteration and not keep_workers:
                self._stop_workers()
                self._workers = None

    def _start_workers(self, state: StreamState, iteration: _Iteration) -> Workers:
        """New workers, or else the persistent ones or this iteration's, if they are well and read the same samples."""
        workers = self._workers
        reusable = workers and (self.persistent_workers or workers.user is iteration)
        if workers and reusable and workers.mixture.reads_like(state.mixture) and workers.healthy():
            return workers
        self._stop_workers()
        state.build_draw_tables()
        options = {name: getattr(self, name) for name in _PASSED_ON}
        self._workers = Workers(state.mixture, self._collated, self._user_collate_fn, options)
        self._stop_workers = weakref.finalize(
            self, self._workers.close
        )  # also when the Loader is dropped
        self._stop_workers.atexit = False  # torch ends its workers at exit
        return self._workers
