"""Hands batches from workers to the main process through shared memory, instead of through a pipe.

A worker pickles a bundle straight into one of its slots, and sends only the slot's address. The
main process copies it out on arrival, so a batch that the user keeps is never overwritten.

Pictures can be decoded straight into the slot, ahead of the pickle, which then leaves them out.
"""

import contextlib
import io
import math
import mmap
import os
import pickle
import resource
import time
import uuid
import weakref
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardmix.process.pipeline import BatchReport
from shardmix.process.torch_internals import pin_memory
from shardmix.storage.base import warn_once
from shardmix.util.allocator import keep_freed_memory
from shardmix.util.arrays import ceil_div
from shardmix.util.shared_memory import SharedFile, memory_file
from shardmix.util.text import describe_error

SLOT = 2**30  # bytes of address space. Memory is taken only as it is written
# Under a limit on address space, as by `ulimit -v`, all slots together take the limit over this.
_LIMIT_DIVISOR = 16
_HEADER = 64  # bytes at the start of a slot. The first says whether the slot is in use
_ALIGNMENT = 64  # of arrays in a slot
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


def _tensor(
    data: bytearray | NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]
) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)


@dataclass(slots=True)
class PackedBundle:
    """What a worker sends in place of a bundle. It unpickles as that bundle."""

    arena_name: str
    start: int  # of the slot
    content: slice | bytes  # where the pickle is in the slot, or else the pickle itself
    buffers: list[slice]  # where the buffers are that the pickle leaves out
    seconds: float  # spent on packing


def _reduce(packed: PackedBundle) -> tuple[Any, ...]:
    fields = (packed.arena_name, packed.start, packed.content, packed.buffers, packed.seconds)
    return _unpack, fields


def _unpack(
    arena_name: str, start: int, content: slice | bytes, buffers: list[slice], seconds: float
) -> Bundle:
    """Copy a bundle out of its slot, and free the slot."""
    started = time.perf_counter()
    arena = _arenas.get(arena_name)
    if isinstance(content, bytes):
        bundle: Bundle = pickle.loads(content)
    elif arena is None:  # the loader is gone, and this is being thrown away
        return Bundle([])
    else:
        with memoryview(arena.memory)[start:] as slot:
            # malloc maps fresh pages for each copy of over 32 MiB. NumPy asks for huge ones, and so
            # spares most of the page faults that a bytearray would take.
            copies = [np.array(slot[place]) for place in buffers]
            bundle = pickle.loads(slot[content], buffers=copies)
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


def _address_of(buffer: memoryview | mmap.mmap) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


class _OpenSlot:
    """A free slot that a worker is filling: first with any arrays, and then with one pickle.

    Args:
        start: Where the slot is in the arena.
        memory: The slot alone.
    """

    def __init__(self, start: int, memory: mmap.mmap) -> None:
        self.start = start
        self._memory = memory
        self._arrays_end = _HEADER

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """Return an array in the slot, or None if it does not fit."""
        offset = ceil_div(self._arrays_end, _ALIGNMENT) * _ALIGNMENT
        end = offset + math.prod(shape) * dtype.itemsize
        if end > len(self._memory):
            return None
        self._arrays_end = end
        return np.ndarray(shape, dtype, self._memory, offset)

    def dump(self, bundle: Bundle) -> tuple[slice, list[slice]] | None:
        """Pickle a bundle after the arrays, and leave out the buffers that lie among those.

        Return the places of the pickle and of those buffers, or None if the pickle does not fit.
        """
        address = _address_of(self._memory)
        left_out = []

        def is_pickled(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            offset = _address_of(data) - address
            if not 0 < offset < self._arrays_end:
                return True
            left_out.append(slice(offset, offset + len(data)))
            return False

        callback = is_pickled if self._arrays_end > _HEADER else None
        self._memory.seek(self._arrays_end)
        try:
            _Pickler(self._memory, 5, buffer_callback=callback).dump(bundle)
        except ValueError:
            return None
        return slice(self._arrays_end, self._memory.tell()), left_out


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
        self._open_slot: _OpenSlot | None = None  # a worker's slot for its next bundle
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

    def _slot_for_next_bundle(self, worker: int) -> _OpenSlot | None:
        """Return the open slot, or else open one that the main process has emptied, if any."""
        if self._open_slot or self._file is None:
            return self._open_slot
        for number in range(worker * self._slots, (worker + 1) * self._slots):
            start = number * self._slot_bytes
            if not self.memory[start]:
                with contextlib.suppress(OSError):  # the address space is used up
                    self._open_slot = _OpenSlot(start, self._slot(start))
                break
        return self._open_slot

    def allocate(self, worker: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return an array for a worker's next bundle, which `pack` may not have to copy.

        Its memory is reused for later bundles, so it must not be read or written after `pack`.
        """
        slot = self._slot_for_next_bundle(worker)
        array = slot.allocate(shape, dtype) if slot else None
        return np.empty(shape, dtype) if array is None else array

    def pack(self, bundle: Bundle, worker: int) -> PackedBundle:
        """Pickle a bundle into a free slot of a worker, or else into bytes for the pipe."""
        started = time.perf_counter()
        slot = self._slot_for_next_bundle(worker)
        self._open_slot = None
        if slot and (places := slot.dump(bundle)):
            self.memory[slot.start] = 1
            return PackedBundle(self._name, slot.start, *places, time.perf_counter() - started)
        file = io.BytesIO()
        _Pickler(file, 5).dump(bundle)
        return PackedBundle(self._name, 0, file.getvalue(), [], time.perf_counter() - started)
