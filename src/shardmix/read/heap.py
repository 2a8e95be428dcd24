"""Keeps the C allocator from handing each batch's memory back to the kernel."""


def keep_freed_memory() -> None:
    """Without this, every image of every batch lands on fresh pages, and the page faults cost more than the copy.

    glibc trims its heap whenever 128 KiB at its top are free, until it has seen a large block freed. From then on it
    keeps up to twice that block's size. The block is never touched, so it takes no memory, and allocators that were
    tuned by the user, or are not glibc's, ignore it.
    """
    bytes(2**24)
