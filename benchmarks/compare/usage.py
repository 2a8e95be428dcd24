"""CPU time and memory of a process together with its descendants."""

from contextlib import suppress

import psutil


def _tree(pid: int | None) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def cpu_seconds(pid: int | None = None) -> float:
    """User and system time, including that of descendants which have ended."""
    total = 0.0
    for process in _tree(pid):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory_bytes(pid: int | None = None) -> int:
    """Summed PSS, which counts a shared page once. Mapped files count, and the rest of the page cache does not."""
    total = 0
    for process in _tree(pid):
        with suppress(psutil.Error):
            info = process.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total
