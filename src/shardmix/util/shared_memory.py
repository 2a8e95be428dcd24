"""Memory that worker processes share, under fork, spawn and forkserver alike.

It lives in anonymous files (memfd), so the size of /dev/shm does not limit it, and a killed job
leaves nothing behind.
"""

import ctypes
import mmap
import os
import pickle
import tempfile
import weakref
from multiprocessing import context, reduction
from typing import Any

_MFD_CLOEXEC = 1
_ALIGNMENT = 64  # bytes, for the start of each array


def starting_a_process() -> bool:
    """Return whether the current pickling is for a new process, which can inherit descriptors."""
    return context.get_spawning_popen() is not None


def memory_file() -> int:
    """Create a memfd and return its descriptor. Raises OSError on a system that has none."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("shardmix")
    # conda-forge builds Python for an old libc without this call, but the libc at run time has it.
    try:
        memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create
    except AttributeError:
        raise OSError("this system has no memfd_create") from None
    descriptor = memfd_create(b"shardmix", _MFD_CLOEXEC)
    if descriptor < 0:
        errno = ctypes.get_errno()
        raise OSError(errno, os.strerror(errno))
    return descriptor


def _anonymous_file() -> int:
    """Return the descriptor of a new memfd, or else that of an unlinked temporary file."""
    try:
        return memory_file()
    except OSError:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
        return descriptor


class SharedFile:
    """An anonymous file in memory, which a process's workers inherit.

    Args:
        inherited: Only unpickling passes this. It is the parent's descriptor, as a `DupFd`.
    """

    def __init__(self, inherited: Any = None) -> None:
        self.descriptor: int = _anonymous_file() if inherited is None else inherited.detach()
        finalizer = weakref.finalize(self, os.close, self.descriptor)
        # An iterator that is open at exit is closed after the atexit handlers, and uses the file.
        finalizer.atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (reduction.DupFd(self.descriptor),)


class SharedPickle:
    """A pickled object whose arrays each spawned process maps read-only, instead of copying them.

    The arrays are written to a `SharedFile`, as the out-of-band buffers of pickle's protocol 5.
    """

    def __init__(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        self._file = SharedFile()
        self._spans: list[tuple[int, int]] = []  # the start and size of each buffer in the file
        with open(self._file.descriptor, "wb", closefd=False) as file:
            for buffer in buffers:
                start = file.tell()
                size = file.write(buffer.raw())
                self._spans.append((start, size))
                padding = _ALIGNMENT - file.tell() % _ALIGNMENT
                file.write(bytes(padding))

    def load(self) -> Any:
        """Unpickle the object. Its arrays are read-only views of the shared file."""
        if not self._spans:  # an empty file cannot be mapped
            return pickle.loads(self._pickled)
        mapped = memoryview(mmap.mmap(self._file.descriptor, 0, prot=mmap.PROT_READ))
        buffers = [mapped[start : start + size] for start, size in self._spans]
        return pickle.loads(self._pickled, buffers=buffers)
