"""Memory that worker processes share, under fork, spawn and forkserver alike.

It lives in files that have no name, so /dev/shm's size does not limit it and a killed job leaves nothing behind.
"""

import ctypes
import mmap
import os
import pickle
import tempfile
import weakref
from multiprocessing import context, reduction
from typing import Any

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def starting_a_process() -> bool:
    """Whether the object being pickled is on its way to a new process, which can inherit descriptors."""
    return context.get_spawning_popen() is not None


def memory_file() -> int:
    """The descriptor of a new file in memory, or an OSError where the system has none."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("shardmix")
    try:  # conda-forge builds Python for an old libc, and the one that it runs on has the call
        create = ctypes.CDLL(None, use_errno=True).memfd_create
    except AttributeError:
        raise OSError("this system has no memfd_create") from None
    if (descriptor := create(b"shardmix", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class SharedFile:
    """A file in memory without a name, which a process's workers inherit."""

    def __init__(self, inherited: Any = None) -> None:
        if inherited is not None:
            self.descriptor: int = inherited.detach()
        else:
            try:
                self.descriptor = memory_file()
            except OSError:
                self.descriptor, path = tempfile.mkstemp()
                os.unlink(path)
        closing = weakref.finalize(self, os.close, self.descriptor)
        closing.atexit = False  # an iteration that is still open at exit is closed later than that, and uses the file

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (reduction.DupFd(self.descriptor),)


class SharedPickle:
    """An object whose arrays every spawned process maps, read-only, instead of receiving a copy."""

    def __init__(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
        self._file, self._spans = SharedFile(), []
        with open(self._file.descriptor, "wb", closefd=False) as file:
            for buffer in buffers:
                self._spans.append((file.tell(), file.write(buffer.raw())))
                file.write(bytes(64 - file.tell() % 64))

    def load(self) -> Any:
        view = memoryview(
            mmap.mmap(self._file.descriptor, 0, prot=mmap.PROT_READ) if self._spans else b""
        )
        return pickle.loads(
            self._pickled, buffers=[view[start : start + size] for start, size in self._spans]
        )
