"""Every use of torch's private names.

Only `root_mesh` has a fallback, so a release of torch that drops one fails here with a clear error.
"""

from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory as _pin_memory


def antialiased_resize(bilinear: bool) -> Any:
    """Return an operator behind `interpolate`, which itself takes a size or scales but not both."""
    if bilinear:
        return torch.ops.aten._upsample_bilinear2d_aa.default
    return torch.ops.aten._upsample_bicubic2d_aa.default


def pin_memory(batch: Any) -> Any:
    """Pin the tensors in a batch of any shape, as DataLoader does."""
    return _pin_memory(batch)


def root_mesh(mesh: Any) -> Any:
    """Return the DeviceMesh that one was sliced from. Older releases of torch do not tell."""
    return mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else mesh


def workers_alive(iterator: Any) -> bool:
    """Return whether all worker processes of a DataLoader's iterator are running."""
    return all(process.is_alive() for process in iterator._workers)


def shut_down_workers(iterator: Any) -> None:
    """End the workers of a DataLoader's iterator now, and not only when it is collected."""
    iterator._shutdown_workers()
