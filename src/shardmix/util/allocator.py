"""Allocates memory in ways that suit glibc's malloc, whose defaults would cost time and memory."""

import ctypes
import functools
import mmap

import numpy as np

_MIN_MMAP_BYTES = 2**21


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
