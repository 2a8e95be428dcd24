"""The Loader's workers. A stock DataLoader runs them, as if they served a map-style dataset.

Its sampler sends each worker orders through the worker's own queue. An epoch or a position therefore reaches a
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
from shardmix.mixture.cursor import Mix, Run
from shardmix.mixture.overrides import Edits
from shardmix.plan.epochs import Position
from shardmix.plan.plan import Layout
from shardmix.process.pipeline import Report, stream
from shardmix.storage.deadline import POLL_SECONDS
from shardmix.torch.handover import Arena, Packed, Parcel
from shardmix.util.shared_memory import SharedFile
from shardmix.util.text import describe_error

PARCEL_BYTES = 2**22  # a message costs as much as a hundred small samples, so small batches travel together
PARCEL_BATCHES = 16


class _Order(NamedTuple):
    batches: int
    start: tuple[Layout, Position, range] | None  # in a worker's first order of an iteration
    last: bool


class _Work(Dataset[Parcel | Packed]):
    def __init__(self, mix: Mix, edits: Edits, after: Callable[[Any], Any] | None, arena: Arena | None) -> None:
        self._mix, self._edits, self._after, self._arena = mix, edits, after, arena
        self._stream: Generator[tuple[Any, Report], None, None] | None = None
        self._stopped: threading.Event | None = None  # of the stream
        self._closes_at_exit = False
        self._dismissal = SharedFile() if arena else None  # gets a byte when the workers are to end

    def __getitem__(self, order: _Order) -> Parcel | Packed:
        worker = get_worker_info() if self._arena else None
        if worker and not self._closes_at_exit:
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)
            threading.Thread(target=self._stop_when_dismissed, name="shardmix-watch", daemon=True).start()
            self._closes_at_exit = True
        if order.start:
            self.begin(*order.start)
        parcel = Parcel([])
        try:
            parcel.batches.extend(itertools.islice(self._stream or (), order.batches))
        except ShardmixError as error:  # as a value, so that it arrives as it is and after the batches before it
            parcel.error = error
        if order.last:
            self.close()
        return self._arena.pack(parcel, worker.id) if self._arena and worker else parcel

    def begin(self, layout: Layout, position: Position, numbers: range) -> Iterator[tuple[Any, Report]]:
        self.close()
        self._stopped, run = threading.Event(), Run(self._edits, layout, position)
        self._stream = stream(self._mix, run, numbers, after=self._after, stopped=self._stopped)
        return self._stream

    def dismiss(self) -> None:
        """Tell the workers to give up. One that waits for a stalled server would not see DataLoader's signal."""
        if self._dismissal:
            os.pwrite(self._dismissal.descriptor, b"!", 0)

    def _stop_when_dismissed(self) -> None:
        assert self._dismissal is not None
        while True:
            time.sleep(POLL_SECONDS)
            if self._stopped and os.pread(self._dismissal.descriptor, 1, 0):
                self._stopped.set()

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None


class _Orders:
    """DataLoader deals these to its workers in turn, from worker 0 on."""

    def __init__(self) -> None:
        self.make: Callable[[], Iterator[_Order]] = lambda: iter(())

    def __iter__(self) -> Iterator[_Order]:
        return self.make()


def _as_it_is(parcel: Any) -> Any:
    return parcel


class Workers:
    """The processes for one set of edits. `options` are DataLoader's keywords."""

    def __init__(self, mix: Mix, edits: Edits, after: Callable[[Any], Any] | None, options: dict[str, Any]) -> None:
        self.edits, self._count = edits, options["num_workers"]
        arena = Arena(self._count, options["prefetch_factor"] + 2) if self._count else None
        self._work, self._orders = _Work(mix, edits, after, arena), _Orders()
        self._per_parcel = _batches_per_parcel(mix, edits) if self._count and not after else 1
        # With a generator of its own, starting an iteration draws nothing from the user's.
        options = options | {"generator": options["generator"] or torch.Generator()}
        self._loader = DataLoader(self._work, batch_size=None, sampler=self._orders, collate_fn=_as_it_is, **options)
        self._parcels: Any = None

    def healthy(self) -> bool:
        return all(process.is_alive() for process in getattr(self._parcels, "_workers", ()))

    def batches(self, run: Run, numbers: range) -> Iterator[tuple[Any, Report]]:
        """Worker w reads every count-th batch from the w-th on, so that it stays in its own lanes."""
        if not self._count and not self._loader.pin_memory:  # DataLoader would add nothing but its own time
            return self._work.begin(run.layout, run.position, numbers)
        return self._through_workers(run, numbers)

    def _through_workers(self, run: Run, numbers: range) -> Iterator[tuple[Any, Report]]:
        count = max(1, self._count)
        shares = [numbers[worker::count] for worker in range(count)]

        def rounds() -> Iterator[list[_Order]]:
            done, size = 0, 1  # parcels start small, so that the first batch comes quickly
            while done < len(shares[0]):
                starts = [(run.layout, run.position, share) if not done else None for share in shares]
                yield [_Order(size, start, done + size >= len(share)) for start, share in zip(starts, shares)]
                done, size = done + size, min(2 * size, self._per_parcel)

        self._orders.make = lambda: itertools.chain.from_iterable(rounds())
        try:
            self._parcels = iter(self._loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if "pickle" not in str(error) and "local object" not in str(error):
                raise
            raise ConfigError(
                f"the workers cannot be started ({describe_error(error)}). Unless they are forked, transform and collate must "
                "be functions or objects of a module's top level"
            ) from error
        for orders in rounds():
            parcels: list[Parcel] = []
            for turn, worker in itertools.product(range(orders[0].batches), range(count)):
                if not turn:
                    parcels.append(next(self._parcels))
                parcel = parcels[worker]
                if parcel.batches:
                    batch, report = parcel.batches.pop(0)
                    report.counts["seconds_handing_over"] = 0 if turn else parcel.seconds
                    yield batch, report
                elif parcel.error:
                    raise parcel.error

    def close(self) -> None:
        self._work.close()
        self._work.dismiss()
        with contextlib.suppress(RuntimeError):  # torch reports a dead worker from a signal handler, wherever we are
            getattr(self._parcels, "_shutdown_workers", lambda: None)()
        self._parcels = None


def _batches_per_parcel(mix: Mix, edits: Edits) -> int:
    blend, settings = mix.blend(edits), mix.settings
    handling = [settings.for_samples_of(name) for name in settings.subsets]
    if settings.collate or settings.scales or any(own.transform or own.resize or own.decode for own in handling):
        return 1  # such batches may be large or slow to make
    largest = max(part.catalog.sample_bytes * int(n) for part, n in zip(blend.parts, blend.spec.samples_per_draw))
    return max(1, min(PARCEL_BATCHES, PARCEL_BYTES // (largest * blend.spec.draws_per_batch)))
