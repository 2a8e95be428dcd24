"""Hands batches from workers to the main process through shared memory, instead of through a pipe.

A worker pickles a bundle straight into one of its slots, and sends only the slot's address. The
main process copies it out on arrival, so a batch that the user keeps is never overwritten.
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
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from shardmix.process.pipeline import BatchReport
from shardmix.storage.base import warn_once
from shardmix.torch.internals import pin_memory
from shardmix.util.allocator import keep_freed_memory
from shardmix.util.shared_memory import SharedFile, memory_file
from shardmix.util.text import describe_error

SLOT = 2**30  # bytes of address space. Memory is taken only as it is written
# Under a limit on address space, as by `ulimit -v`, all slots together take the limit over this.
_LIMIT_DIVISOR = 16
_HEADER = 64  # bytes at the start of a slot. The first says whether the slot is in use
_arenas: "weakref.WeakValueDictionary[str, Arena]" = weakref.WeakValueDictionary()


class Bundle:
    """Some batches of one worker, and the error that came after them, if any."""

    def __init__(
        self, batches: list[tuple[Any, BatchReport]], error: Exception | None = None
    ) -> None:
        self.batches = batches
        self.error = error
        self.seconds = 0.0  # spent on packing and unpacking

    def pin_memory(self) -> "Bundle":
        """Pin the batches' tensors for DataLoader, which would itself visit every byte string."""
        self.batches = [(_pinned(batch), report) for batch, report in self.batches]
        return self


def _pinned(batch: Any) -> Any:
    if type(batch) is not dict:
        return pin_memory(batch)
    return {
        name: value if _is_string_list(value) else pin_memory(value)
        for name, value in batch.items()
    }


def _is_string_list(value: Any) -> bool:
    """Return whether a field is a list of only bytes or strings, and so has nothing to pin."""
    return type(value) is list and set(map(type, value)) <= {bytes, str}


class _Pickler(pickle.Pickler):
    """Writes tensors as their bytes. torch's own way would put each into /dev/shm."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not _is_plain(value):
            return NotImplemented
        flat = value.resolve_conj().resolve_neg().contiguous().as_strided((value.numel(),), (1,))
        data = pickle.PickleBuffer(flat.view(torch.uint8).numpy().data)
        return _tensor, (data, value.dtype, tuple(value.shape))


def _is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor can be rebuilt from its bytes, its dtype and its shape alone."""
    if tensor.requires_grad or not tensor.is_cpu or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.layout == torch.strided and tensor.numel() > 0


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)


@dataclass(slots=True)
class PackedBundle:
    """What a worker sends in place of a bundle. It unpickles as that bundle."""

    arena_name: str
    start: int  # of the slot
    content: int | bytes  # the length of the pickle in the slot, or else the pickle itself
    seconds: float  # spent on packing


def _reduce(packed: PackedBundle) -> tuple[Any, ...]:
    return _unpack, (packed.arena_name, packed.start, packed.content, packed.seconds)


def _unpack(arena_name: str, start: int, content: int | bytes, seconds: float) -> Bundle:
    """Copy a bundle out of its slot, and free the slot."""
    started = time.perf_counter()
    arena = _arenas.get(arena_name)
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


ForkingPickler.register(PackedBundle, _reduce)


def _slot_bytes(count: int) -> int:
    """Return the size of each of so many slots. A bundle that is larger goes through the pipe."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return SLOT
    pages = limit // _LIMIT_DIVISOR // count // mmap.ALLOCATIONGRANULARITY
    return min(SLOT, max(1, pages) * mmap.ALLOCATIONGRANULARITY)


class Arena:
    """The shared memory of a Loader, with some `slots` for each of its `workers`.

    Where it cannot be had, bundles go through the pipe, with a warning.
    """

    def __init__(self, workers: int, slots: int) -> None:
        self._name = uuid.uuid4().hex
        self._slots = slots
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
                f"shared memory is not available ({describe_error(error)}), so batches go through "
                "a pipe, which is slower",
            )
        _arenas[self._name] = self
        keep_freed_memory()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory": None}

    @property
    def memory(self) -> mmap.mmap:
        """All slots, which each process maps at its first use."""
        assert self._file is not None
        if self._memory is None:
            self._memory = mmap.mmap(self._file.descriptor, 0)
        return self._memory

    def _slot(self, start: int) -> mmap.mmap:
        """Return a slot as a file to pickle into. It stays mapped, since page faults are slow."""
        assert self._file is not None
        if start not in self._mapped_slots:
            self._mapped_slots[start] = mmap.mmap(
                self._file.descriptor, self._slot_bytes, offset=start
            )
        return self._mapped_slots[start]

    def _free_slots(self, worker: int) -> Iterator[int]:
        """Yield the starts of a worker's slots that the main process has emptied."""
        if self._file is None:
            return
        for number in range(worker * self._slots, (worker + 1) * self._slots):
            if not self.memory[number * self._slot_bytes]:
                yield number * self._slot_bytes

    def pack(self, bundle: Bundle, worker: int) -> PackedBundle:
        """Pickle a bundle into a free slot of a worker, or else into bytes for the pipe."""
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
            size = slot.tell() - _HEADER
            return PackedBundle(self._name, start, size, time.perf_counter() - started)
        file = io.BytesIO()
        _Pickler(file, 5).dump(bundle)
        return PackedBundle(self._name, 0, file.getvalue(), time.perf_counter() - started)
