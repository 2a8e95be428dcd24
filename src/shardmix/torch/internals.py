"""Every use of torch's private names.

None has a fallback, so a release of torch that drops one fails here with a clear error.
"""

from typing import Any

from torch.utils.data._utils.pin_memory import pin_memory as _pin_memory


def pin_memory(batch: Any) -> Any:
    """Pin the tensors in a batch of any shape, as DataLoader does."""
    return _pin_memory(batch)


def workers_alive(iterator: Any) -> bool:
    """Return whether all worker processes of a DataLoader's iterator are running."""
    return all(process.is_alive() for process in iterator._workers)


def shut_down_workers(iterator: Any) -> None:
    """End the workers of a DataLoader's iterator now, and not only when it is collected."""
    iterator._shutdown_workers()
