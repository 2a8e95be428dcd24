"""The Loader's workers. An inner DataLoader runs them, as if they served a map-style dataset.

Its sampler sends each worker tasks through the worker's own queue. An epoch or a position therefore
reaches a persistent worker in turn with the requests for batches, and there is no shared value to
race for.
"""

import contextlib
import functools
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

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from shardmix.errors import ConfigError, ShardmixError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.epochs import Position
from shardmix.plan.plan import Layout
from shardmix.process import torch_internals
from shardmix.process.collate import Allocator
from shardmix.process.pipeline import BatchReport, stream
from shardmix.storage.deadline import POLL_SECONDS
from shardmix.torch.handover import Arena, Bundle, PackedBundle
from shardmix.util.shared_memory import SharedFile
from shardmix.util.text import describe_error

# A message costs as much as a hundred small samples, so small batches travel together in a bundle.
BUNDLE_BYTES = 2**22
BUNDLE_BATCHES = 16


class _Assignment(NamedTuple):
    """The batches that a worker is to read, and what it needs to rebuild their `StreamState`."""

    overrides: Overrides
    layout: Layout
    position: Position
    numbers: range
    continues: bool  # whether this changes the worker's running stream, or else opens a new one


class _Task(NamedTuple):
    """Asks a worker for its next bundle of batches."""

    batches: int
    assignment: _Assignment | None  # in a worker's first task of an iteration, and after a change
    is_last: bool


class _WorkerDataset(Dataset[Bundle | PackedBundle]):
    """What runs in each worker. Its indices are tasks, and it answers them from one open stream.

    Args:
        mixture: The mixture to read.
        collated: False makes each batch a list of samples.
        collate_fn: The Loader's function, which gets each finished batch.
        arena: The shared memory for handing bundles over. None if there are no worker processes.
        batches_ahead: The most batches that are handed over before the user has taken them.
    """

    def __init__(
        self,
        mixture: Mixture,
        collated: bool,
        collate_fn: Callable[[Any], Any] | None,
        arena: Arena | None,
        batches_ahead: int,
    ) -> None:
        self._mixture = mixture
        self._collated = collated
        self._collate_fn = collate_fn
        self._arena = arena
        self._batches_ahead = batches_ahead
        self._stream: Generator[tuple[Any, BatchReport], None, None] | None = None
        self._changes: deque[tuple[StreamState, range]] = deque(maxlen=1)  # the stream takes these
        self._stop_stream: threading.Event | None = None
        self._cancel_flag = SharedFile() if arena else None  # gets a byte when workers are to end
        self._is_set_up = False

    def __getitem__(self, task: _Task) -> Bundle | PackedBundle:
        worker = get_worker_info() if self._arena else None
        if worker and not self._is_set_up:
            self._set_up_worker()
        if task.assignment:
            self._accept(task.assignment)
        bundle = Bundle([])
        try:
            bundle.batches.extend(itertools.islice(self._stream or (), task.batches))
        except ShardmixError as error:
            # Sent as a value, it arrives unchanged and after the batches before it.
            bundle.error = error
        if task.is_last:
            self.close()
        return self._arena.pack(bundle, worker.id) if self._arena and worker else bundle

    def _set_up_worker(self) -> None:
        """Make this worker process close its stream at exit, and stop it on `cancel`."""
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)
        threading.Thread(target=self._watch_cancel_flag, name="shardmix-watch", daemon=True).start()
        self._is_set_up = True

    def _accept(self, assignment: _Assignment) -> None:
        overrides = replace(assignment.overrides, samples=self._mixture.overrides.samples)
        self._mixture = self._mixture.with_overrides(overrides)
        state = StreamState(self._mixture, assignment.layout, assignment.position)
        self.read(state, assignment.numbers, assignment.continues)

    def read(
        self, state: StreamState, numbers: range, continues: bool
    ) -> Iterator[tuple[Any, BatchReport]]:
        """Return a stream of these global batches.

        If it `continues` the running stream, that one is reused and keeps what it has read ahead.
        """
        running = self._stream
        if continues and running and inspect.getgeneratorstate(running) == inspect.GEN_SUSPENDED:
            self._changes.append((state, numbers))
            return running
        self.close()
        self._stop_stream = threading.Event()
        self._changes.clear()
        self._stream = stream(
            state,
            numbers,
            self._collated,
            self._collate_fn,
            self._stop_stream,
            self._changes,
            self._batches_ahead,
            self._picture_allocator(),
        )
        return self._stream

    def _picture_allocator(self) -> Allocator:
        """Return what gives pictures their memory. A worker decodes them into its next slot."""
        worker = get_worker_info()
        if self._arena and worker:
            return functools.partial(self._arena.allocate, worker.id)
        return np.empty

    def cancel(self) -> None:
        """Tell the workers to stop. One that waits for a server would miss DataLoader's signal."""
        if self._cancel_flag:
            os.pwrite(self._cancel_flag.descriptor, b"!", 0)

    def _watch_cancel_flag(self) -> None:
        assert self._cancel_flag is not None
        while True:
            time.sleep(POLL_SECONDS)
            if self._stop_stream and os.pread(self._cancel_flag.descriptor, 1, 0):
                self._stop_stream.set()

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None


class _TaskSampler:
    """The tasks for some batches. DataLoader hands them to its workers in turn, from worker 0 on.

    Attributes:
        assignment: The batches of all workers together. Setting it to None ends the tasks.
        first_worker: The worker that reads the first of those batches.
    """

    def __init__(self, workers: int, bundle_batches: int) -> None:
        self._workers = workers
        self._bundle_batches = bundle_batches
        self.assignment: _Assignment | None = None
        self.first_worker = 0

    def __iter__(self) -> Iterator[_Task]:
        tasks = itertools.chain.from_iterable(self.rounds())
        return itertools.takewhile(lambda _: self.assignment is not None, tasks)

    def rounds(self) -> Iterator[list[_Task]]:
        """Yield one task for each worker at a time.

        A worker gets every n-th batch, so that it stays in its lanes. Bundles start with one batch,
        so that the first batch comes quickly, and double in size from round to round.
        """
        assignment = self.assignment
        assert assignment is not None
        count = self._workers
        shares = []
        tasks = []
        for worker in range(count):
            share = assignment.numbers[(worker - self.first_worker) % count :: count]
            size = 1 if worker >= self.first_worker else 0
            shares.append(share)
            tasks.append(_Task(size, assignment._replace(numbers=share), size >= len(share)))
        size = 1
        while any(shares):
            yield tasks
            shares = [share[task.batches :] for share, task in zip(shares, tasks)]
            size = min(2 * size, self._bundle_batches)
            tasks = [_Task(size, None, size >= len(share)) for share in shares]


def _identity(bundle: Any) -> Any:
    return bundle


class Workers:
    """The processes that read one mixture for a Loader. With `num_workers=0` that is this process.

    Args:
        mixture: The mixture to read.
        collated: False makes each batch a list of samples.
        collate_fn: The user's function, which gets each finished batch.
        options: The DataLoader whose settings the workers take. No reference to it is kept.
        taken_early: How many batches the Loader takes from here before it delivers them.
    """

    def __init__(
        self,
        mixture: Mixture,
        collated: bool,
        collate_fn: Callable[[Any], Any] | None,
        options: DataLoader[Any],
        taken_early: int,
    ) -> None:
        self._mixture = mixture
        self._count = options.num_workers
        self._owner_pid = os.getpid()
        arena = None
        bundle_batches = 1
        batches_ahead = taken_early
        if self._count:
            assert options.prefetch_factor is not None
            arena = Arena(self._count, options.prefetch_factor + 2)
            bundle_batches = 1 if collate_fn else _batches_per_bundle(mixture)
            batches_ahead += bundle_batches * (options.prefetch_factor + 1)
        self._dataset = _WorkerDataset(mixture, collated, collate_fn, arena, batches_ahead)
        self._tasks = _TaskSampler(max(1, self._count), bundle_batches)
        self._loader = DataLoader(
            self._dataset,
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_identity,
            num_workers=self._count,
            pin_memory=options.pin_memory,
            pin_memory_device=options.pin_memory_device,
            timeout=options.timeout,
            worker_init_fn=options.worker_init_fn,
            multiprocessing_context=options.multiprocessing_context,
            prefetch_factor=options.prefetch_factor,
            # Without a generator, starting an iteration would draw from torch's global one.
            generator=options.generator or torch.Generator(),
            # Each change is a new iteration to this DataLoader. The Loader ends the workers itself.
            persistent_workers=self._count > 0,
        )
        self._bundles: Any = None  # the DataLoader's iterator
        self._first_number = 0  # the batch that worker 0 began the Loader's iteration with
        self._open_bundles: list[Bundle] = []  # the bundles that batches are being taken from

    @property
    def _has_processes(self) -> bool:
        return self._count > 0 and self._bundles is not None

    def can_read(self, mixture: Mixture) -> bool:
        """Return whether these workers have the samples of a mixture, and none has died."""
        if not self._mixture.reads_like(mixture):
            return False
        return not self._has_processes or torch_internals.workers_alive(self._bundles)

    def batches(
        self, state: StreamState, numbers: range, continues: bool
    ) -> Iterator[tuple[Any, BatchReport]]:
        """Yield some global batches in their order, each with its report.

        Args:
            state: The position of the first batch.
            numbers: The global batches.
            continues: Whether they replace the rest of the last call's batches, within one
                iteration of the Loader. The workers then keep what they have read ahead.
        """
        if not self._count and not self._loader.pin_memory:
            return self._dataset.read(state, numbers, continues)  # DataLoader would only add time
        return self._through_dataloader(state, numbers, continues and self._bundles is not None)

    def _through_dataloader(
        self, state: StreamState, numbers: range, continues: bool
    ) -> Iterator[tuple[Any, BatchReport]]:
        dropped_reports = self._drop_prefetched() if continues else []
        self._assign(state, numbers, continues)
        for tasks in self._tasks.rounds():
            bundles = self._open_bundles = []
            # The workers take turns, and the last one always has a task of full size.
            for turn, worker in itertools.product(range(tasks[-1].batches), range(len(tasks))):
                if turn == 0:
                    bundles.append(next(self._bundles))
                bundle = bundles[worker]
                if bundle.batches:
                    batch, report = bundle.batches.pop(0)
                    report.counts["seconds_handing_over"] = 0 if turn else bundle.seconds
                    if dropped_reports:
                        report = report.joined(dropped_reports)
                        dropped_reports = []
                    yield batch, report
                elif bundle.error:
                    raise bundle.error

    def _assign(self, state: StreamState, numbers: range, continues: bool) -> None:
        """Send the workers their first tasks for these batches, and start them if need be."""
        if not continues:
            self._first_number = numbers.start
        steps_so_far = (numbers.start - self._first_number) // numbers.step
        self._tasks.first_worker = steps_so_far % max(1, self._count)
        # The workers have the long lists of `update_indices` already.
        overrides = replace(state.mixture.overrides, samples={})
        self._tasks.assignment = _Assignment(
            overrides, state.layout, state.position, numbers, continues
        )
        try:
            self._bundles = iter(self._loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if "pickle" not in str(error) and "local object" not in str(error):
                raise
            raise ConfigError(
                f"the workers cannot be started ({describe_error(error)}). Unless they are forked, "
                "transform and collate must be functions or objects of a module's top level"
            ) from error

    def _drop_prefetched(self) -> list[BatchReport]:
        """Discard the batches that were made ahead, and return their reports.

        Those still count, for their traffic and their warnings.
        """
        self._tasks.assignment = None
        for _ in range(self._count * (self._loader.prefetch_factor or 0)):
            # An error belongs to a batch that is no longer wanted. If a worker has died, the next
            # task finds that too.
            with contextlib.suppress(Exception):
                self._open_bundles.append(next(self._bundles))
        return [report for bundle in self._open_bundles for _, report in bundle.batches]

    def close(self) -> None:
        """End the workers, and release all that their streams hold."""
        if os.getpid() != self._owner_pid:  # a forked process has dropped its copy of the Loader
            return
        self._dataset.close()
        self._dataset.cancel()
        if self._has_processes:
            # torch reports a dead worker from a signal handler, wherever we are.
            with contextlib.suppress(RuntimeError):
                torch_internals.shut_down_workers(self._bundles)
        self._bundles = None


def _batches_per_bundle(mixture: Mixture) -> int:
    if not mixture.delivers_bytes:
        return 1  # decoded or transformed batches may be large, or slow to make
    spec = mixture.spec
    largest_draw = max(
        int(subset.sample_bytes * samples)
        for subset, samples in zip(mixture.subsets, spec.stored_per_draw)
    )
    largest_batch = largest_draw * spec.draws_per_batch
    return max(1, min(BUNDLE_BATCHES, BUNDLE_BYTES // largest_batch))
