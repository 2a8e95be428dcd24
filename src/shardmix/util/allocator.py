"""Allocates memory in ways that suit glibc's malloc, whose defaults would cost time and memory."""

import ctypes
import functools
import math
import mmap
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_MIN_MMAP_BYTES = 2**21
_MOST_SPARE_BLOCKS = 4


@functools.cache
def keep_freed_memory() -> None:
    """Keep malloc from handing each batch's memory back to the kernel.

    Without this, every image of every batch lands on fresh pages, and the page faults cost more
    than the copy. glibc trims its heap whenever 128 KiB at the top are free. Once a large block has
    been freed, its dynamic threshold keeps up to twice that block's size instead.

    So this allocates a large block and frees it. The block is never touched and takes no memory.
    It has no effect on other allocators, or on one that the user has tuned.

    The threshold never falls, and a forked child inherits it, so only the first call does anything.
    A second block would come from the heap, and be filled with zeros there.
    """
    bytes(2**24)


def return_freed_memory() -> None:
    """Have malloc hand all freed memory back to the kernel. It has no effect without glibc.

    glibc keeps what a thread has freed in that thread's arena. Each epoch starts new threads, which
    get other arenas, so each would leave a buffer's worth of memory behind.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def room_for(size: int) -> memoryview:
    """Allocate an uninitialized buffer of `size` bytes for `read_into`.

    Call this in the thread that wants the bytes, not in the one that fetches them. glibc gives each
    thread its own arena and keeps much of each arena's peak. With dozens of fetching threads, those
    peaks would add up to more than the whole read buffer.
    """
    return np.empty(size, np.uint8).data


def mapped_room(size: int) -> memoryview:
    """Allocate a buffer like `room_for`, for a caller that is itself one of many threads.

    A large buffer is mapped, so it goes back to the system as soon as it is dropped.
    """
    if size < _MIN_MMAP_BYTES:
        return room_for(size)
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))


class ArrayRecycler:
    """Allocates large arrays in the memory of earlier ones that nothing refers to any more.

    malloc maps fresh pages for each block of over 32 MiB, and the kernel's filling them with zeros
    costs as much as writing them. A copy of this starts empty.
    """

    def __init__(self) -> None:
        self._spare: deque[memoryview] = deque(maxlen=_MOST_SPARE_BLOCKS)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayRecycler, ()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Return an uninitialized array, as `np.empty` does."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _MIN_MMAP_BYTES:
            return np.empty(shape, dtype)
        block = self._take_spare(size) or room_for(size)
        # Views of this array refer to it and not to the block, since that is no array.
        array = np.frombuffer(block[:size], dtype)
        weakref.finalize(array, self._spare.append, block).atexit = False
        return array.reshape(shape)

    def _take_spare(self, size: int) -> memoryview | None:
        """Remove and return a spare block that is large enough, and at most twice that."""
        for _ in range(len(self._spare)):  # another thread may append meanwhile
            block = self._spare.popleft()
            if size <= len(block) <= 2 * size:
                return block
            self._spare.append(block)
        return None
