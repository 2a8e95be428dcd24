"""Hands batches from workers to the main process through shared memory, instead of through a pipe.

A worker pickles a bundle straight into one of its slots and sends only the slot's number. The main process copies
it out on arrival, so a batch that the user keeps is never overwritten.
"""

import io
import mmap
import os
import pickle
import resource
import time
import uuid
import weakref
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from shardmix.process.pipeline import BatchReport
from shardmix.storage.base import warn_once
from shardmix.torch.internals import pin_memory
from shardmix.util.allocator import keep_freed_memory
from shardmix.util.shared_memory import SharedFile, memory_file
from shardmix.util.text import describe_error

SLOT = 2**30  # of address space. Memory is taken only as it is written
_PART_OF_LIMIT = (
    16  # under a limit on address space, as by `ulimit -v`, all slots take so small a part of it
)
_HEADER = 64  # a slot's first byte says whether it is in use
_arenas: "weakref.WeakValueDictionary[str, Arena]" = weakref.WeakValueDictionary()


class Bundle:
    """Some batches of one worker, and the error that came after them, if any."""

    def __init__(
        self, batches: list[tuple[Any, BatchReport]], error: Exception | None = None
    ) -> None:
        self.batches, self.error = batches, error
        self.seconds = 0.0  # spent on packing and unpacking

    def pin_memory(self) -> "Bundle":
        """Called by DataLoader. Its own walk would visit every byte string of every list."""
        self.batches = [(_pinned(batch), report) for batch, report in self.batches]
        return self


def _pinned(batch: Any) -> Any:
    if type(batch) is not dict:
        return pin_memory(batch)
    unpinned = (
        name
        for name, value in batch.items()
        if type(value) is list and set(map(type, value)) <= {bytes, str}
    )
    return batch | {name: pin_memory(batch[name]) for name in batch.keys() - set(unpinned)}


class _Pickler(pickle.Pickler):
    """Writes tensors as their bytes. torch's own way would put each into /dev/shm."""

    def reducer_override(self, value: Any) -> Any:
        if (
            type(value) is not torch.Tensor
            or value.requires_grad
            or not value.is_cpu
            or value.is_nested
        ):
            return NotImplemented
        if value.layout != torch.strided or value.is_quantized or not value.numel():
            return NotImplemented
        flat = value.resolve_conj().resolve_neg().contiguous().as_strided((value.numel(),), (1,))
        return _tensor, (
            pickle.PickleBuffer(flat.view(torch.uint8).numpy().data),
            value.dtype,
            tuple(value.shape),
        )


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)


class PackedBundle:
    """What a worker sends in place of a bundle. It unpickles as that bundle."""

    def __init__(self, *place: Any) -> None:
        self.place = place


def _unpack(name: str, start: int, content: int | bytes, seconds: float) -> Bundle:
    started, arena = time.perf_counter(), _arenas.get(name)
    if isinstance(content, bytes):
        bundle: Bundle = pickle.loads(content)
    elif arena is None:  # the loader is gone, and this is being thrown away
        return Bundle([])
    else:
        with memoryview(arena.memory) as view:
            bundle = pickle.loads(view[start + _HEADER : start + _HEADER + content])
        arena.memory[start] = 0
    bundle.seconds = seconds + time.perf_counter() - started
    return bundle


ForkingPickler.register(PackedBundle, lambda packed: (_unpack, packed.place))


def _slot_bytes(count: int) -> int:
    """The size of each of so many slots. A bundle that is larger goes through the pipe."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return SLOT
    pages = limit // _PART_OF_LIMIT // count // mmap.ALLOCATIONGRANULARITY
    return min(SLOT, max(1, pages) * mmap.ALLOCATIONGRANULARITY)


class Arena:
    """The shared memory of a Loader, with some `slots` for each of its `workers`.

    Where it cannot be had, bundles go through the pipe, with a warning.
    """

    def __init__(self, workers: int, slots: int) -> None:
        self._name, self._slots = uuid.uuid4().hex, slots
        self._slot_bytes = _slot_bytes(workers * slots)
        self._file: SharedFile | None = None
        self._memory: mmap.mmap | None = None
        self._mapped_slots: dict[int, mmap.mmap] = {}  # in a worker
        try:
            os.close(memory_file())  # a SharedFile would fall back on the disk
            self._file = SharedFile()
            os.ftruncate(self._file.descriptor, workers * slots * self._slot_bytes)
            self._memory = self.memory
        except OSError as error:
            self._file = None
            warn_once(
                "handover",
                f"shared memory is not available ({describe_error(error)}), so batches take a slower way",
            )
        _arenas[self._name] = self
        keep_freed_memory()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory": None}

    @property
    def memory(self) -> mmap.mmap:
        assert self._file is not None
        if self._memory is None:
            self._memory = mmap.mmap(self._file.descriptor, 0)
        return self._memory

    def _slot(self, start: int) -> mmap.mmap:
        """One slot as a file to pickle into. It stays mapped, as touching its pages anew would be slow."""
        assert self._file is not None
        if start not in self._mapped_slots:
            self._mapped_slots[start] = mmap.mmap(
                self._file.descriptor, self._slot_bytes, offset=start
            )
        return self._mapped_slots[start]

    def _free_slots(self, worker: int) -> Iterator[int]:
        """The starts of a worker's slots that the main process has emptied."""
        if self._file is None:
            return
        for number in range(worker * self._slots, (worker + 1) * self._slots):
            if not self.memory[number * self._slot_bytes]:
                yield number * self._slot_bytes

    def pack(self, bundle: Bundle, worker: int) -> PackedBundle:
        started = time.perf_counter()
        for start in self._free_slots(worker):
            try:
                slot = self._slot(start)
            except OSError:  # the address space is used up
                break
            slot.seek(_HEADER)
            try:
                _Pickler(slot, 5).dump(bundle)
            except ValueError:  # it does not fit
                break
            self.memory[start] = 1
            return PackedBundle(
                self._name, start, slot.tell() - _HEADER, time.perf_counter() - started
            )
        file = io.BytesIO()
        _Pickler(file, 5).dump(bundle)
        return PackedBundle(self._name, 0, file.getvalue(), time.perf_counter() - started)
