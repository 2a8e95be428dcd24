"""Reads a sound that is stored as numbers: the ``{array, sampling_rate}`` of Hugging Face."""

from typing import Any, NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.util.sound.waveforms import SAMPLE_BYTES, CheckBytes, Parts, Segment, Waveform

_MOST_CHANNELS = 64


def is_sound_array(value: Any) -> bool:
    """Tell whether a table's value is a sound's samples with their rate."""
    return type(value) is dict and "array" in value and "sampling_rate" in value


class SoundArray(NamedTuple):
    """A `Recording` whose samples are a list [T], or one such list for each channel."""

    channels: list[Any]
    sample_rate: int

    @classmethod
    def of(cls, value: dict[str, Any]) -> "SoundArray":
        samples, rate = value["array"], value["sampling_rate"]
        if type(rate) not in (int, float) or not 0 < rate <= 2**20 or rate % 1:
            raise DataError("its sampling_rate is not a whole number above 0")
        if not isinstance(samples, list | memoryview | np.ndarray) or not len(samples):
            raise DataError("its array has no samples")
        channels = list(samples) if np.ndim(samples[0]) else [samples]
        if len(channels) > _MOST_CHANNELS or len(set(map(len, channels))) > 1:
            raise DataError("its array is neither [T] nor [channels, T]")
        return cls(channels, int(rate))

    def rate(self) -> int:
        return self.sample_rate

    def seconds(self) -> float:
        return len(self.channels[0]) / self.sample_rate

    def decode(self, check_bytes: CheckBytes) -> list[Segment]:
        length = len(self.channels[0])
        check_bytes(SAMPLE_BYTES * len(self.channels) * length)
        return [Segment(self.sample_rate, self._read(0, length))]

    def parts(self) -> Parts:
        return Parts(self.sample_rate, len(self.channels), len(self.channels[0]), self._read)

    def _read(self, first: int, stop: int) -> Waveform:
        samples = np.array([channel[first:stop] for channel in self.channels])
        if samples.ndim != 2 or samples.dtype.kind not in "iuf":
            raise DataError("its array holds more than numbers")
        if samples.dtype.kind != "f" and np.abs(samples).max(initial=0) > 1:
            raise DataError(
                "its array holds integers, and nothing says which of them is full scale. Give the "
                "field a function that scales them"
            )
        return samples.astype(np.float32, copy=False)
