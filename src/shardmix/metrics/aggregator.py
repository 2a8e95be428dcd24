"""`BatchAggregator`, which collects one quantity over batches."""

import copy
import enum
import math
import os
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from shardmix.config.model import checked
from shardmix.config.values import Real
from shardmix.errors import ConfigError
from shardmix.util.text import suggest

T = TypeVar("T")
Axis = int | Sequence[int] | None

# The 64-bit dtype that each kind of numpy number is summed in.
_SUM_DTYPES = {"b": np.int64, "i": np.int64, "u": np.int64, "f": np.float64, "c": np.complex128}


class Mode(enum.Enum):
    """How the values of many batches are combined."""

    CONCAT = "concat"
    SUM = "sum"
    AVERAGE = "average"


class BatchAggregator:
    """Concatenates, sums or averages per-batch arrays, tensors or numbers.

    It keeps no autograd graph and never changes its inputs. Sums are taken in 64 bits.

    Args:
        mode: ``CONCAT``, ``SUM`` or ``AVERAGE``, as an attribute of this class or as a string.
        axis: For ``CONCAT``, the axis to join along, 0 by default. For the other modes, the axis or
            axes to reduce over, all by default.

    Example:
        >>> loss = BatchAggregator(BatchAggregator.AVERAGE)
        >>> loss.add([1, 2, 3])
        >>> loss.add([6])
        >>> float(loss.get())
        3.0
    """

    CONCAT = Mode.CONCAT
    SUM = Mode.SUM
    AVERAGE = Mode.AVERAGE

    def __init__(self, mode: Mode | str = Mode.AVERAGE, axis: Axis = None) -> None:
        self.mode = _parse_mode(mode)
        self._axes = _parse_axes(axis, self.mode)
        self.reset()

    @property
    def row_axis(self) -> int:
        """The axis of an added value that runs over the batch's rows. ``CONCAT`` joins along it."""
        if self.mode is Mode.CONCAT and self._axes is not None:
            return self._axes[0]
        return 0

    def reset(self) -> None:
        """Forget all that was added."""
        self._parts: list[Any] = []  # under CONCAT the batches, and otherwise one running total
        self._total_weight = 0.0  # what AVERAGE divides by
        self._has_added = False  # true even if all batches were empty

    def empty_copy(self) -> Self:
        """Return a new aggregator with the same mode and axis, to which nothing was added."""
        return type(self)(self.mode, self._axes)

    def add(self, value: Any, weight: float = 1) -> None:
        """Add one batch's value.

        Args:
            value: A tensor, an array, a list or a single number.
            weight: How many times each element counts. Only ``AVERAGE`` takes a weight.
        """
        weight = checked(Real, weight, "weight")
        if weight < 0:
            raise ConfigError(f"weight must not be negative, got {weight}")
        if weight != 1 and self.mode is not Mode.AVERAGE:
            raise ConfigError(f"only AVERAGE takes a weight, but {self.mode.name} got {weight}")
        array = as_array(value)
        if self.mode is Mode.CONCAT:
            self._append(_copy_to_cpu(array if array.ndim else array[None]))
        elif weight and not _is_empty(array):
            total = self._sum(array)
            elements_per_entry = math.prod(array.shape) // math.prod(total.shape)
            self._accumulate(total if weight == 1 else total * weight)
            self._total_weight += elements_per_entry * weight
        self._has_added = True

    def get(self) -> Any:
        """Return the result: a CPU tensor if any input was a tensor, and a numpy value otherwise.

        It is None before the first `add`. If all batches were empty, their sum is 0 and their
        average is None.
        """
        if not self._parts:
            return 0 if self._has_added and self.mode is Mode.SUM else None
        if self.mode is Mode.CONCAT:
            return self._concatenate()
        total = _on_cpu(self._parts[0])
        if self.mode is Mode.SUM:
            return copy.deepcopy(total)
        if isinstance(total, torch.Tensor):
            # Divided by a Python float, an integer tensor would give float32.
            return total / torch.tensor(self._total_weight, dtype=torch.float64)
        return total / self._total_weight

    def merge(self, other: Self) -> None:
        """Add all that `other` has collected. It must have the same mode and axis."""
        if other.mode != self.mode or other._axes != self._axes:
            raise ConfigError("only aggregators with the same mode and axis can be merged")
        for part in list(other._parts):  # a copy, since `other` may be `self`
            if self.mode is Mode.CONCAT:
                self._append(part)
            else:
                self._accumulate(part)
        self._total_weight += other._total_weight
        self._has_added |= other._has_added

    def across_ranks(self, group: Any = None) -> Self:
        """Return a new aggregator with what all ranks have collected, in rank order.

        This is a collective call, so every rank must make it.

        Args:
            group: The process group. By default it is the world.
        """
        merged = self.empty_copy()
        for aggregator in gather_from_ranks(self, group):
            merged.merge(aggregator)
        return merged

    def __getstate__(self) -> dict[str, Any]:
        # A rank that unpickles this must not get tensors on another rank's GPU.
        return vars(self) | {"_parts": [_on_cpu(part) for part in self._parts]}

    def _sum(self, array: Any) -> Any:
        """Sum one batch over the axes, in 64 bits. A tensor's sum stays on its device."""
        try:
            if isinstance(array, torch.Tensor):
                return _sum_tensor(array, self._axes)
            return array.sum(self._axes, _SUM_DTYPES[array.dtype.kind])
        except (KeyError, IndexError, ValueError, RuntimeError):
            axes = "all axes" if self._axes is None else f"the axes {list(self._axes)}"
            raise ConfigError(
                f"cannot take the {self.mode.name} of {array.dtype} values "
                f"of shape {list(array.shape)} over {axes}"
            ) from None

    def _accumulate(self, batch_total: Any) -> None:
        """Add one batch's sum to the running total."""
        if not self._parts:
            self._parts = [batch_total]
            return
        total = self._parts[0]
        if batch_total.shape != total.shape:
            raise ConfigError(
                f"this batch reduces to shape {list(batch_total.shape)}, "
                f"but earlier ones reduced to {list(total.shape)}"
            )
        total, batch_total = _to_common_type([total, batch_total])
        self._parts = [total + batch_total]

    def _append(self, part: Any) -> None:
        """Keep one batch for ``CONCAT``, after checking that its shape fits the earlier ones."""
        if not _is_empty(part):
            first = next((earlier for earlier in self._parts if not _is_empty(earlier)), part)
            if not _can_concatenate(first.shape, part.shape, self.row_axis):
                raise ConfigError(
                    f"CONCAT along axis {self.row_axis} cannot join shape {list(part.shape)} "
                    f"to {list(first.shape)}"
                )
        self._parts.append(part)

    def _concatenate(self) -> Any:
        """Join the batches. Empty ones may have any shape, so they are left out."""
        parts = [part for part in self._parts if not _is_empty(part)]
        parts = _to_common_type(parts or self._parts[:1])
        # A lone part is only copied. If it is empty, it may lack the axis.
        axis = self.row_axis if len(parts) > 1 else 0
        if isinstance(parts[0], torch.Tensor):
            return torch.cat(parts, axis)
        return np.concatenate(parts, axis)


def as_array(value: Any) -> Any:
    """Convert a value to a detached tensor or a numpy array, which may share memory with it.

    Texts, and rows of unequal length, become a 1-D array of objects.
    """
    if isinstance(value, torch.Tensor):
        return value.detach()
    if _is_list_of_tensors(value):
        if len({tensor.shape for tensor in value}) == 1:
            return torch.stack([tensor.detach() for tensor in value])
        return np.fromiter((_copy_to_cpu(tensor.detach()) for tensor in value), object)
    try:
        array = np.asarray(value)
    except ValueError:  # the rows have unequal lengths
        return np.fromiter(value, object)
    is_numeric = array.dtype.kind in _SUM_DTYPES
    if is_numeric or not array.ndim or isinstance(value, np.ndarray):
        return array
    return np.fromiter(value, object)  # numpy's string dtypes would drop trailing zero bytes


def gather_from_ranks(value: T, group: Any) -> list[T]:
    """All-gather a picklable value. In a single process with no process group, return it alone."""
    if dist.is_available() and dist.is_initialized():
        gathered: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(gathered, value, group)
        return gathered
    if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise ConfigError(
            "across_ranks needs a process group. Call torch.distributed.init_process_group first"
        )
    return [value]


def _parse_mode(mode: Mode | str) -> Mode:
    try:
        return Mode(mode.lower() if isinstance(mode, str) else mode)
    except ValueError:
        choices = [known.value for known in Mode]
        raise ConfigError(f"unknown mode {mode!r}. {suggest(mode, choices)}") from None


def _parse_axes(axis: Axis, mode: Mode) -> tuple[int, ...] | None:
    """Return the `axis` argument as a tuple, or None for all axes."""
    if axis is None:
        return (0,) if mode is Mode.CONCAT else None
    if isinstance(axis, int):
        return (axis,)
    is_list_of_ints = isinstance(axis, list | tuple) and all(isinstance(i, int) for i in axis)
    if not is_list_of_ints or not axis:
        raise ConfigError(f"axis must be an integer or a tuple of them, got {axis!r}")
    if mode is Mode.CONCAT and len(axis) > 1:
        raise ConfigError(f"CONCAT joins along one axis, got {axis!r}")
    return tuple(axis)


def _is_list_of_tensors(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, torch.Tensor) for item in value)


def _is_empty(array: Any) -> bool:
    return 0 in array.shape


def _can_concatenate(shape: Sequence[int], other_shape: Sequence[int], axis: int) -> bool:
    """Return whether two shapes both have `axis`, and agree on all other axes."""
    ndim = len(shape)
    if len(other_shape) != ndim or not -ndim <= axis < ndim:
        return False
    return all(shape[i] == other_shape[i] for i in range(ndim) if i != axis % ndim)


def _sum_tensor(tensor: torch.Tensor, axes: tuple[int, ...] | None) -> torch.Tensor:
    if tensor.is_mps:  # Apple's GPUs have no float64
        tensor = tensor.cpu()
    if tensor.is_complex():
        return tensor.sum(axes, dtype=torch.complex128)
    if tensor.is_floating_point():
        return tensor.sum(axes, dtype=torch.float64)
    return tensor.sum(axes)  # torch sums integers and booleans in int64


def _on_cpu(array: Any) -> Any:
    return array.cpu() if isinstance(array, torch.Tensor) else array


def _copy_to_cpu(array: Any) -> Any:
    return array.to("cpu", copy=True) if isinstance(array, torch.Tensor) else array.copy()


def _to_common_type(parts: list[Any]) -> list[Any]:
    """If any part is a tensor, convert all to tensors on its device that combine without loss."""
    device = next((part.device for part in parts if isinstance(part, torch.Tensor)), None)
    if device is None:
        return parts
    try:
        tensors = [torch.as_tensor(part, device=device) for part in parts]
    except TypeError:
        raise ConfigError("tensors cannot be joined with values that are not numbers") from None
    if any(tensor.is_complex() for tensor in tensors):
        return tensors
    # torch would round integers to the dtype of the floats beside them, however narrow that is.
    is_float = [tensor.is_floating_point() for tensor in tensors]
    if any(is_float) and not all(is_float):
        return [tensor.double() for tensor in tensors]
    return tensors
