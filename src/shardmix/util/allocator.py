"""Works with the habits of glibc's allocator, which would otherwise cost time and memory."""

import numpy as np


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
