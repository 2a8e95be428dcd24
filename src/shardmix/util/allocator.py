"""Works with the habits of glibc's allocator, which would otherwise cost time and memory."""

import mmap

import numpy as np

_SMALLEST_MAP = 2**18


def keep_freed_memory() -> None:
    """Keep the allocator from handing each batch's memory back to the kernel.

    Without this, every image of every batch lands on fresh pages, and the page faults cost more than the copy.
    glibc trims its heap whenever 128 KiB at its top are free, until it has seen a large block freed. From then on it
    keeps up to twice that block's size. The block is never touched, so it takes no memory, and allocators that were
    tuned by the user, or are not glibc's, ignore it.
    """
    bytes(2**24)


def room_for(size: int) -> memoryview:
    """Memory for `read_into`, to be taken by the thread that wants the bytes and not by the one that fetches them.

    glibc gives each thread an arena of its own, and keeps much of each arena's peak. With dozens of threads that fetch,
    those peaks would add up to more than the whole buffer.
    """
    return np.empty(size, np.uint8).data


def mapped_room(size: int) -> memoryview:
    """The same for a thread that is one of many. The memory goes back to the system as soon as it is dropped."""
    return (
        room_for(size)
        if size < _SMALLEST_MAP
        else memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    )
