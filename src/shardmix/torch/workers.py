"""The Loader's workers. A stock DataLoader runs them, as if they served a map-style dataset.

Its sampler sends each worker tasks through the worker's own queue. An epoch or a position therefore reaches a
persistent worker in turn with the requests for batches, and there is no shared value to race for.
"""

import contextlib
import inspect
import itertools
import multiprocessing.util
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from shardmix.errors import ConfigError, ShardmixError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.epochs import Position
from shardmix.plan.plan import Layout
from shardmix.process.pipeline import BatchReport, stream
from shardmix.storage.deadline import POLL_SECONDS
from shardmix.torch import internals
from shardmix.torch.handover import Arena, Bundle, PackedBundle
from shardmix.util.shared_memory import SharedFile
from shardmix.util.text import describe_error

BUNDLE_BYTES = (
    2**22
)  # a message costs as much as a hundred small samples, so small batches travel together
BUNDLE_BATCHES = 16


class _Start(NamedTuple):
    """A `StreamState` without its mixture, which a worker makes of its own, and the batches that the worker reads."""

    overrides: Overrides
    layout: Layout
    position: Position
    numbers: range
    goes_on: bool  # whether this is a change of the worker's running stream


class _Task(NamedTuple):
    """Asks a worker for its next bundle of batches."""

    batches: int
    start: _Start | None  # in a worker's first task of an iteration, and after each change
    last: bool


class _WorkerDataset(Dataset[Bundle | PackedBundle]):
    """What runs in each worker: its items are tasks, and it answers them from one open stream."""

    def __init__(
        self,
        mixture: Mixture,
        collated: bool,
        collate_fn: Callable[[Any], Any] | None,
        arena: Arena | None,
        lead: int,
    ) -> None:
        self._lead = lead  # the batches that it may have handed over before the user has taken them
        self._changes: deque[tuple[StreamState, range]] = deque(
            maxlen=1
        )  # for the stream to take up
        self._mixture, self._collated, self._collate_fn, self._arena = (
            mixture,
            collated,
            collate_fn,
            arena,
        )
        self._stream: Generator[tuple[Any, BatchReport], None, None] | None = None
        self._stopped: threading.Event | None = None  # of the stream
        self._closes_at_exit = False
        self._cancelled = SharedFile() if arena else None  # gets a byte when the workers are to end

    def __getitem__(self, task: _Task) -> Bundle | PackedBundle:
        worker = get_worker_info() if self._arena else None
        if worker and not self._closes_at_exit:
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)
            threading.Thread(
                target=self._stop_when_cancelled, name="shardmix-watch", daemon=True
            ).start()
            self._closes_at_exit = True
        if task.start:
            overrides, layout, position, numbers, goes_on = task.start
            self._mixture = self._mixture.with_overrides(
                replace(overrides, samples=self._mixture.overrides.samples)
            )
            self.begin(StreamState(self._mixture, layout, position), numbers, goes_on)
        bundle = Bundle([])
        try:
            bundle.batches.extend(itertools.islice(self._stream or (), task.batches))
        except (
            ShardmixError
        ) as error:  # as a value, so that it arrives as it is and after the batches before it
            bundle.error = error
        if task.last:
            self.close()
        return self._arena.pack(bundle, worker.id) if self._arena and worker else bundle

    def begin(
        self, state: StreamState, numbers: range, goes_on: bool
    ) -> Iterator[tuple[Any, BatchReport]]:
        """Open a stream. Or else turn the running one to these batches, so that it keeps what it has read ahead."""
        if (
            goes_on
            and self._stream
            and inspect.getgeneratorstate(self._stream) == inspect.GEN_SUSPENDED
        ):
            self._changes.append((state, numbers))
            return self._stream
        self.close()
        self._stopped = threading.Event()
        self._changes.clear()
        self._stream = stream(
            state,
            numbers,
            self._collated,
            self._collate_fn,
            self._stopped,
            self._changes,
            self._lead,
        )
        return self._stream

    def cancel(self) -> None:
        """Tell the workers to give up. One that waits for a stalled server would not see DataLoader's signal."""
        if self._cancelled:
            os.pwrite(self._cancelled.descriptor, b"!", 0)

    def _stop_when_cancelled(self) -> None:
        assert self._cancelled is not None
        while True:
            time.sleep(POLL_SECONDS)
            if self._stopped and os.pread(self._cancelled.descriptor, 1, 0):
                self._stopped.set()

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None


class _TaskSampler:
    """The tasks for some batches. DataLoader hands them to its workers in turn, from worker 0 on."""

    def __init__(self, workers: int, most_batches: int) -> None:
        self._workers, self._most_batches = workers, most_batches
        self.start: _Start | None = None  # with the batches of all workers. None ends the tasks
        self.first_worker = 0  # the one that reads the first batch

    def __iter__(self) -> Iterator[_Task]:
        return itertools.takewhile(
            lambda _: self.start, itertools.chain.from_iterable(self.rounds())
        )

    def rounds(self) -> Iterator[list[_Task]]:
        """A task for each worker at a time. A worker gets every n-th batch, to stay in its lanes."""
        start, workers = self.start, range(self._workers)
        assert start is not None
        shares = [
            start.numbers[(worker - self.first_worker) % len(workers) :: len(workers)]
            for worker in workers
        ]
        sizes = [
            int(worker >= self.first_worker) for worker in workers
        ]  # small, so that the first batch comes quickly
        starts: list[_Start | None] = [start._replace(numbers=share) for share in shares]
        while any(shares):
            yield [
                _Task(size, own, size >= len(share))
                for size, own, share in zip(sizes, starts, shares)
            ]
            shares = [share[size:] for share, size in zip(shares, sizes)]
            sizes, starts = (
                [min(2 * max(sizes), self._most_batches)] * len(workers),
                [None] * len(workers),
            )


def _as_it_is(bundle: Any) -> Any:
    return bundle


class Workers:
    """The processes that read one mixture for a Loader. `options` are DataLoader's keywords."""

    def __init__(
        self,
        mixture: Mixture,
        collated: bool,
        collate_fn: Callable[[Any], Any] | None,
        options: dict[str, Any],
    ) -> None:
        self.mixture, self._count, self._owner = mixture, options["num_workers"], os.getpid()
        arena = Arena(self._count, options["prefetch_factor"] + 2) if self._count else None
        most_batches = _batches_per_bundle(mixture) if self._count and not collate_fn else 1
        lead = most_batches * (options["prefetch_factor"] + 1) if self._count else 0
        self._dataset = _WorkerDataset(mixture, collated, collate_fn, arena, lead)
        self._tasks = _TaskSampler(max(1, self._count), most_batches)
        # With a generator of its own, starting an iteration draws nothing from the user's. Workers always persist,
        # since a change is a new iteration to the DataLoader, and the Loader ends them itself.
        generator = options["generator"] or torch.Generator()
        options = options | {"generator": generator, "persistent_workers": self._count > 0}
        self._loader = DataLoader(
            self._dataset, batch_size=None, sampler=self._tasks, collate_fn=_as_it_is, **options
        )
        self._bundles: Any = None  # the DataLoader's iterator
        self.user: object = None  # the iteration that they serve
        self._first_number = 0  # the batch that worker 0 began that iteration with
        self._in_hand: list[Bundle] = []  # the bundles that batches are being taken from

    @property
    def _started(self) -> bool:
        return self._count > 0 and self._bundles is not None

    def healthy(self) -> bool:
        return not self._started or internals.workers_alive(self._bundles)

    def batches(
        self, state: StreamState, numbers: range, user: object
    ) -> Iterator[tuple[Any, BatchReport]]:
        """The global batches `numbers`, in their order. They replace those that the same `user` has asked for."""
        goes_on, self.user = self.user is user, user
        if (
            not self._count and not self._loader.pin_memory
        ):  # DataLoader would add nothing but its own time
            return self._dataset.begin(state, numbers, goes_on)
        return self._through_dataloader(state, numbers, goes_on)

    def _through_dataloader(
        self, state: StreamState, numbers: range, goes_on: bool
    ) -> Iterator[tuple[Any, BatchReport]]:
        unused = self._drop_batches() if goes_on else None
        self._first_number = self._first_number if goes_on else numbers.start
        self._tasks.first_worker = (
            (numbers.start - self._first_number) // numbers.step % max(1, self._count)
        )
        overrides = replace(
            state.mixture.overrides, samples={}
        )  # the workers have these long lists already
        self._tasks.start = _Start(overrides, state.layout, state.position, numbers, goes_on)
        try:
            self._bundles = iter(self._loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if "pickle" not in str(error) and "local object" not in str(error):
                raise
            raise ConfigError(
                f"the workers cannot be started ({describe_error(error)}). Unless they are forked, transform and "
                "collate must be functions or objects of a module's top level"
            ) from error
        for tasks in self._tasks.rounds():
            bundles = self._in_hand = []
            for turn, worker in itertools.product(range(tasks[-1].batches), range(len(tasks))):
                if not turn:
                    bundles.append(next(self._bundles))
                bundle = bundles[worker]
                if bundle.batches:
                    batch, report = bundle.batches.pop(0)
                    report.counts["seconds_handing_over"] = 0 if turn else bundle.seconds
                    if unused:
                        report, unused = report.joined(unused), None
                    yield batch, report
                elif bundle.error:
                    raise bundle.error

    def _drop_batches(self) -> list[BatchReport]:
        """Take in what the workers have made ahead. The reports are kept, for their traffic and their warnings."""
        self._tasks.start = None
        for _ in range(self._count * (self._loader.prefetch_factor or 0)):
            # An error belongs to a batch that is no longer wanted. If a worker has died, the next task finds that too.
            with contextlib.suppress(Exception):
                self._in_hand.append(next(self._bundles))
        return [report for bundle in self._in_hand for _, report in bundle.batches]

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked process has dropped its copy of the Loader
            return
        self.user = None
        self._dataset.close()
        self._dataset.cancel()
        if self._started:
            # torch reports a dead worker from a signal handler, wherever we are.
            with contextlib.suppress(RuntimeError):
                internals.shut_down_workers(self._bundles)
        self._bundles = None


def _batches_per_bundle(mixture: Mixture) -> int:
    if not mixture.delivers_bytes:
        return 1  # such batches may be large or slow to make
    spec = mixture.spec
    largest_draw = max(
        int(own.sample_bytes * stored) for own, stored in zip(mixture.subsets, spec.stored_per_draw)
    )
    return max(1, min(BUNDLE_BATCHES, BUNDLE_BYTES // (largest_draw * spec.draws_per_batch)))
