"""The Loader's workers. A stock DataLoader runs them, as if they served a map-style dataset.

Its sampler sends each worker tasks through the worker's own queue. An epoch or a position therefore reaches a
persistent worker in turn with the requests for batches, and there is no shared value to race for.
"""

import contextlib
import itertools
import multiprocessing.util
import os
import pickle
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from shardmix.errors import ConfigError, ShardmixError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.epochs import Position
from shardmix.plan.plan import Layout
from shardmix.process.pipeline import BatchReport, stream
from shardmix.storage.deadline import POLL_SECONDS
from shardmix.torch import internals
from shardmix.torch.handover import Arena, Bundle, PackedBundle
from shardmix.util.shared_memory import SharedFile
from shardmix.util.text import describe_error

BUNDLE_BYTES = 2**22  # a message costs as much as a hundred small samples, so small batches travel together
BUNDLE_BATCHES = 16


class _Task(NamedTuple):
    """Asks a worker for its next bundle of batches."""

    batches: int
    start: tuple[Layout, Position, range] | None  # in a worker's first task of an iteration, with its batch numbers
    last: bool


class _WorkerDataset(Dataset[Bundle | PackedBundle]):
    """What runs in each worker: its items are tasks, and it answers them from one open stream."""

    def __init__(
        self, mixture: Mixture, collated: bool, collate_fn: Callable[[Any], Any] | None, arena: Arena | None
    ) -> None:
        self._mixture, self._collated, self._collate_fn, self._arena = mixture, collated, collate_fn, arena
        self._stream: Generator[tuple[Any, BatchReport], None, None] | None = None
        self._stopped: threading.Event | None = None  # of the stream
        self._closes_at_exit = False
        self._cancelled = SharedFile() if arena else None  # gets a byte when the workers are to end

    def __getitem__(self, task: _Task) -> Bundle | PackedBundle:
        worker = get_worker_info() if self._arena else None
        if worker and not self._closes_at_exit:
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)
            threading.Thread(target=self._stop_when_cancelled, name="shardmix-watch", daemon=True).start()
            self._closes_at_exit = True
        if task.start:
            self.begin(*task.start)
        bundle = Bundle([])
        try:
            bundle.batches.extend(itertools.islice(self._stream or (), task.batches))
        except ShardmixError as error:  # as a value, so that it arrives as it is and after the batches before it
            bundle.error = error
        if task.last:
            self.close()
        return self._arena.pack(bundle, worker.id) if self._arena and worker else bundle

    def begin(self, layout: Layout, position: Position, numbers: range) -> Iterator[tuple[Any, BatchReport]]:
        self.close()
        self._stopped, state = threading.Event(), StreamState(self._mixture, layout, position)
        self._stream = stream(state, numbers, self._collated, self._collate_fn, self._stopped)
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
    """The tasks of one iteration. DataLoader hands them to its workers in turn, from worker 0 on."""

    def __init__(self, workers: int, most_batches: int) -> None:
        self._workers, self._most_batches = workers, most_batches
        self.state: StreamState | None = None
        self.numbers = range(0)

    def __iter__(self) -> Iterator[_Task]:
        return itertools.chain.from_iterable(self.rounds())

    def rounds(self) -> Iterator[list[_Task]]:
        """A task for each worker at a time. Worker w gets every n-th batch from the w-th on, to stay in its lanes."""
        assert self.state is not None
        layout, position = self.state.layout, self.state.position
        shares = [self.numbers[worker :: self._workers] for worker in range(self._workers)]
        done, size = 0, 1  # bundles start small, so that the first batch comes quickly
        while done < len(shares[0]):
            yield [
                _Task(size, None if done else (layout, position, share), last=done + size >= len(share))
                for share in shares
            ]
            done, size = done + size, min(2 * size, self._most_batches)


def _as_it_is(bundle: Any) -> Any:
    return bundle


class Workers:
    """The processes that read one mixture for a Loader. `options` are DataLoader's keywords."""

    def __init__(
        self, mixture: Mixture, collated: bool, collate_fn: Callable[[Any], Any] | None, options: dict[str, Any]
    ) -> None:
        self.mixture, self._count, self._owner = mixture, options["num_workers"], os.getpid()
        arena = Arena(self._count, options["prefetch_factor"] + 2) if self._count else None
        self._dataset = _WorkerDataset(mixture, collated, collate_fn, arena)
        most_batches = _batches_per_bundle(mixture) if self._count and not collate_fn else 1
        self._tasks = _TaskSampler(max(1, self._count), most_batches)
        # With a generator of its own, starting an iteration draws nothing from the user's.
        options = options | {"generator": options["generator"] or torch.Generator()}
        self._loader = DataLoader(self._dataset, batch_size=None, sampler=self._tasks, collate_fn=_as_it_is, **options)
        self._bundles: Any = None  # the DataLoader's iterator
        self.user: object = None  # the iteration that they serve

    @property
    def _started(self) -> bool:
        return self._count > 0 and self._bundles is not None

    def healthy(self) -> bool:
        return not self._started or internals.workers_alive(self._bundles)

    def batches(self, state: StreamState, numbers: range) -> Iterator[tuple[Any, BatchReport]]:
        """The global batches `numbers`, in their order."""
        if not self._count and not self._loader.pin_memory:  # DataLoader would add nothing but its own time
            return self._dataset.begin(state.layout, state.position, numbers)
        return self._through_dataloader(state, numbers)

    def _through_dataloader(self, state: StreamState, numbers: range) -> Iterator[tuple[Any, BatchReport]]:
        self._tasks.state, self._tasks.numbers = state, numbers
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
            bundles: list[Bundle] = []
            for turn, worker in itertools.product(range(tasks[0].batches), range(len(tasks))):
                if not turn:
                    bundles.append(next(self._bundles))
                bundle = bundles[worker]
                if bundle.batches:
                    batch, report = bundle.batches.pop(0)
                    report.counts["seconds_handing_over"] = 0 if turn else bundle.seconds
                    yield batch, report
                elif bundle.error:
                    raise bundle.error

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
    largest_draw = max(subset.sample_bytes * int(n) for subset, n in zip(mixture.subsets, spec.samples_per_draw))
    return max(1, min(BUNDLE_BATCHES, BUNDLE_BYTES // (largest_draw * spec.draws_per_batch)))
