"""Collects one quantity over batches."""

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


class Mode(enum.Enum):
    """How the values of many batches are combined."""

    CONCAT = "concat"
    SUM = "sum"
    AVERAGE = "average"


def as_array(value: Any) -> Any:
    """A tensor without its graph, or else a numpy array. It may share memory with `value`."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if (
        isinstance(value, list | tuple)
        and value
        and all(isinstance(item, torch.Tensor) for item in value)
    ):
        if len({item.shape for item in value}) == 1:
            return torch.stack([item.detach() for item in value])
        return np.fromiter((item.detach().to("cpu", copy=True) for item in value), object)
    try:
        array = np.asarray(value)
    except ValueError:  # rows of unequal length
        array = None
    if array is not None and (
        isinstance(value, np.ndarray) or array.dtype.kind in "biufc" or not array.ndim
    ):
        return array
    return np.fromiter(value, object)  # numpy's own text types would cut trailing zero bytes off


def from_all_ranks(own: T, group: Any) -> list[T]:
    """A collective call, unless there is no process group."""
    if not (dist.is_available() and dist.is_initialized()):
        if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise ConfigError(
                "across_ranks needs a process group. Call torch.distributed.init_process_group first"
            )
        return [own]
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, own, group)
    return gathered


class BatchAggregator:
    """Collects per-batch arrays, tensors or numbers.

    ``CONCAT`` joins them along `axis`, 0 by default. ``SUM`` and ``AVERAGE`` reduce over `axis`, all axes by default,
    in 64 bits. The result is a CPU tensor if any input was a tensor, and numpy's otherwise.

    >>> loss = BatchAggregator(BatchAggregator.AVERAGE)
    >>> loss.add([1, 2, 3]); loss.add([6])
    >>> float(loss.get())
    3.0
    """

    CONCAT, SUM, AVERAGE = Mode.CONCAT, Mode.SUM, Mode.AVERAGE

    def __init__(self, mode: Mode | str = Mode.AVERAGE, axis: Axis = None) -> None:
        try:
            self.mode = Mode(mode.lower() if isinstance(mode, str) else mode)
        except ValueError:
            raise ConfigError(
                f"unknown mode {mode!r}. {suggest(mode, (known.value for known in Mode))}"
            ) from None
        axes = (
            (axis,)
            if isinstance(axis, int)
            else tuple(axis)
            if isinstance(axis, list | tuple)
            else ()
        )
        if axis is not None and not (axes and all(isinstance(own, int) for own in axes)):
            raise ConfigError(f"axis must be an integer or a tuple of them, got {axis!r}")
        if self.mode is Mode.CONCAT and len(axes) > 1:
            raise ConfigError(f"CONCAT joins along one axis, got {axis!r}")
        self._axes = axes or ((0,) if self.mode is Mode.CONCAT else None)
        self.reset()

    def reset(self) -> None:
        """Forget all that was added."""
        self._parts: list[Any] = []  # the batches, or else one running total
        self._weight, self._added = 0.0, False

    def add(self, value: Any, weight: float = 1) -> None:
        """Under ``AVERAGE``, each element counts `weight` times. The other modes take no weight."""
        weight = checked(Real, weight, "weight")
        if weight < 0 or (weight != 1 and self.mode is not Mode.AVERAGE):
            raise ConfigError(
                f"weight is for AVERAGE, and must be finite and not negative. Got {weight} for {self.mode.name}"
            )
        array, size = as_array(value), 1
        if self.mode is Mode.CONCAT:
            array = array[None] if not array.ndim else array
            part = array.to("cpu", copy=True) if isinstance(array, torch.Tensor) else array.copy()
        elif 0 in array.shape or not weight:
            part = None
        else:
            part, size = self._reduced(array)
        self._absorb(
            [] if part is None else [part if weight == 1 else part * weight], size * weight
        )

    def _reduced(self, array: Any) -> tuple[Any, int]:
        """The sum over the axes, and how many elements went into each of its entries. Tensors stay on their device."""
        try:
            if isinstance(array, torch.Tensor):
                array = array.cpu() if array.is_mps else array  # which has no float64
                wide = torch.complex128 if array.is_complex() else torch.float64
                total = array.sum(
                    self._axes,
                    dtype=wide if array.is_floating_point() or array.is_complex() else None,
                )
            else:
                kinds = {
                    "b": np.int64,
                    "i": np.int64,
                    "u": np.int64,
                    "f": np.float64,
                    "c": np.complex128,
                }
                total = array.sum(self._axes, kinds[array.dtype.kind])
        except (KeyError, IndexError, ValueError, RuntimeError):
            found = f"{array.dtype} values of shape {list(array.shape)}"
            raise ConfigError(
                f"{self.mode.name} over axis {self._axes} cannot take {found}"
            ) from None
        return total, math.prod(array.shape) // math.prod(total.shape)

    def _absorb(self, parts: list[Any], weight: float) -> None:
        for part in parts:
            if self.mode is Mode.CONCAT:
                self._check_joinable(part)
                self._parts.append(part)
            elif self._parts:
                if part.shape != self._parts[0].shape:
                    raise ConfigError(
                        f"a batch reduces to {list(part.shape)}, earlier ones to {list(self._parts[0].shape)}"
                    )
                total, part = _alike([self._parts[0], part])
                self._parts = [total + part]
            else:
                self._parts = [part]
        self._weight += weight if parts else 0
        self._added = True

    def _check_joinable(self, part: Any) -> None:
        axis = (self._axes or (0,))[0]
        first = next((known for known in self._parts if 0 not in known.shape), part)
        if 0 in part.shape:
            return
        if (
            not -part.ndim <= axis < part.ndim
            or first.ndim != part.ndim
            or (np.delete(first.shape, axis).tolist() != np.delete(part.shape, axis).tolist())
        ):
            raise ConfigError(
                f"CONCAT along axis {axis} cannot join shape {list(part.shape)} to {list(first.shape)}"
            )

    def get(self) -> Any:
        """None before the first `add`. The average of nothing but empty batches is None too, and their sum is 0."""
        if not self._parts:
            return 0 if self._added and self.mode is Mode.SUM else None
        if self.mode is Mode.CONCAT:
            parts = _alike([part for part in self._parts if 0 not in part.shape] or self._parts[:1])
            axis = (self._axes or (0,))[0] if len(parts) > 1 else 0
            return (
                torch.cat(parts, axis)
                if isinstance(parts[0], torch.Tensor)
                else np.concatenate(parts, axis)
            )
        total = _on_cpu(self._parts[0])
        if self.mode is Mode.SUM:
            return copy.deepcopy(total)
        return total / (
            torch.tensor(self._weight, dtype=torch.float64)
            if isinstance(total, torch.Tensor)
            else self._weight
        )

    def merge(self, other: "BatchAggregator") -> None:
        """Take in all that another aggregator of the same kind has collected."""
        if (other.mode, other._axes) != (self.mode, self._axes):
            raise ConfigError("only aggregators with the same mode and axis can be merged")
        if other._added:
            self._absorb(list(other._parts), other._weight)

    def across_ranks(self, group: Any = None) -> Self:
        """A new aggregator with what all ranks have collected, in rank order. Every rank must call this."""
        merged = self._empty()
        for other in from_all_ranks(self, group):
            merged.merge(other)
        return merged

    def _empty(self) -> Self:
        return type(self)(self.mode, self._axes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parts": list(map(_on_cpu, self._parts))}


def _on_cpu(part: Any) -> Any:
    return part.cpu() if isinstance(part, torch.Tensor) else part


def _alike(parts: list[Any]) -> list[Any]:
    """All as tensors on one device, if any is a tensor."""
    device = next((part.device for part in parts if isinstance(part, torch.Tensor)), None)
    if device is None:
        return parts
    try:
        parts = [torch.as_tensor(part, device=device) for part in parts]
    except TypeError:
        raise ConfigError("tensors cannot be joined with values that are not numbers") from None
    # torch would round integers to the floats beside them, however narrow those are.
    rounds = len({part.is_floating_point() for part in parts}) > 1 and not any(
        part.is_complex() for part in parts
    )
    return [part.double() for part in parts] if rounds else parts
