"""The Loader's option `device`: copies each batch there while the one before it is in use."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardmix.errors import ConfigError
from shardmix.process.pipeline import BatchReport
from shardmix.torch.containers import entries_of, with_entries
from shardmix.util.text import describe_error


def checked_device(given: torch.device | str | int | None) -> torch.device | None:
    """Return the device to copy batches to, or None if they stay on the CPU."""
    if given is None:
        return None
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"Loader: device: {describe_error(error)}") from None
    if device.type == "cpu":
        return None
    if device.type == "cuda":
        count = torch.cuda.device_count()  # unlike a first tensor, this does not start CUDA
        if (device.index or 0) >= count:
            raise ConfigError(f"Loader: device is {device}, and torch finds {count} CUDA devices")
        return device
    try:
        torch.empty(0, device=device)
    except Exception as error:  # each backend raises another type
        raise ConfigError(f"Loader: cannot use {device}: {describe_error(error)}") from None
    return device


class _Copy:
    """One batch on its way to a device."""

    def __init__(self, batch: Any, device: torch.device) -> None:
        self._device = device
        self._batch = self._copied(batch)

    def _copied(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._copied_tensor(value)
        if (entries := entries_of(value)) is not None:
            return with_entries(value, {key: self._copied(each) for key, each in entries.items()})
        # Such an object hides its tensors, so it is copied on the caller's stream.
        return value.to(self._device) if callable(getattr(value, "to", None)) else value

    def _copied_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device)

    def result(self) -> Any:
        """Return the batch on the device, for the caller to use at once."""
        return self._batch


class _CudaCopy(_Copy):
    """A copy from pinned memory on a separate stream, which overlaps the caller's kernels."""

    def __init__(self, batch: Any, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self._stream = _copy_stream(index)
        self._tensors: list[torch.Tensor] = []
        super().__init__(batch, self._stream.device)
        self._finished = self._stream.record_event()

    def _copied_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self._stream):
            self._tensors.append(tensor.to(self._device, non_blocking=True))
        return self._tensors[-1]

    def result(self) -> Any:
        callers_stream = torch.cuda.current_stream(self._device)
        callers_stream.wait_event(self._finished)
        # Otherwise a later copy could get a tensor's memory while queued kernels still read it.
        for tensor in self._tensors:
            tensor.record_stream(callers_stream)
        return self._batch


@functools.cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    """Return the one stream for copies to a GPU, since torch keeps freed memory for each stream."""
    return torch.cuda.Stream(index)


class _Ahead(NamedTuple):
    """A batch that has been taken from the workers, and is not yet delivered."""

    copy: _Copy
    report: BatchReport


class DeviceTransfer:
    """Copies the batches of one iteration to a device, each one step before it is due.

    The Loader counts a batch only when it comes out of here, so its position knows of no other.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copy_type = _CudaCopy if device.type == "cuda" else _Copy
        self._ahead: _Ahead | Exception | None = None

    def batches(
        self, source: Iterator[tuple[Any, BatchReport]]
    ) -> Iterator[tuple[Any, BatchReport]]:
        """Yield the same batches on the device. An error comes after all batches before it.

        After `reweight` or `skip` this is called again with another source. The batch that was
        ahead is then dropped, and only its traffic and its warnings count.
        """
        dropped = [self._ahead.report] if isinstance(self._ahead, _Ahead) else []
        self._ahead = self._take(source)
        while (due := self._ahead) is not None:
            if isinstance(due, Exception):
                raise due
            self._ahead = self._take(source)
            yield due.copy.result(), due.report.joined(dropped) if dropped else due.report
            dropped = []

    def _take(self, source: Iterator[tuple[Any, BatchReport]]) -> _Ahead | Exception | None:
        """Start to copy the next batch. Return any error instead, or None after the last batch."""
        try:
            batch, report = next(source)
            return _Ahead(self._copy_type(batch, self._device), report)
        except StopIteration:
            return None
        except Exception as error:
            return error
