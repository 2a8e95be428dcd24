"""The kind `audio`: brings the sound of a file to one rate and one number of channels."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from shardmix.errors import DataError
from shardmix.process.context import DecodeContext
from shardmix.util.sound.files import recordings_in
from shardmix.util.sound.waveforms import Stretch, Waveform

if TYPE_CHECKING:
    import torch


def audio(data: bytes, context: DecodeContext) -> "torch.Tensor":
    import torch  # `plan` asks this module for rates, and starts without torch

    recordings = recordings_in(data)
    stretches: list[Stretch] = []
    size = 0
    for recording in recordings:
        decoded = recording.decode(context.check_bytes)
        size += sum(stretch.waveform.nbytes for stretch in decoded)
        context.check_bytes(size)
        stretches += decoded
    stretches = _mixed_down(stretches) if context.kind.mono else _with_equal_channels(stretches)
    waveform = _at_rate(stretches, context.kind.rate or recordings[0].rate(), context)
    return torch.from_numpy(np.ascontiguousarray(waveform[0] if context.kind.mono else waveform.T))


def stored_rate(data: bytes) -> int:
    """Return the sample rate that decoding gives when no other is asked for, which is that at the file's start."""
    return recordings_in(data)[0].rate()


def _mixed_down(stretches: list[Stretch]) -> list[Stretch]:
    return [Stretch(rate, _mean_of_channels(waveform)) for rate, waveform in stretches]


def _mean_of_channels(waveform: Waveform) -> Waveform:
    if len(waveform) == 1:
        return waveform
    total = (
        waveform[:1] + waveform[1:2]
    )  # many times quicker than NumPy's mean where channels are interleaved
    for channel in waveform[2:]:
        total += channel
    total /= len(waveform)
    return total


def _with_equal_channels(stretches: list[Stretch]) -> list[Stretch]:
    """Give a stretch in mono to all channels of the others. Other layouts do not tell which channel is which."""
    counts = sorted({len(stretch.waveform) for stretch in stretches})
    if len(counts) == 1:
        return stretches
    if counts[:-1] != [1]:
        raise DataError(
            f"it changes between {counts[-2]} and {counts[-1]} channels. Decode it without mono: false"
        )
    return [
        Stretch(rate, np.repeat(waveform, counts[-1] // len(waveform), axis=0))
        for rate, waveform in stretches
    ]


def _at_rate(stretches: list[Stretch], rate: int, context: DecodeContext) -> Waveform:
    import soxr

    context.check_bytes(
        sum(stretch.waveform.nbytes * rate // stretch.rate for stretch in stretches)
    )
    parts = []
    for stored, neighbours in itertools.groupby(stretches, key=lambda stretch: stretch.rate):
        waveform = _joined([stretch.waveform for stretch in neighbours])
        parts.append(waveform if stored == rate else soxr.resample(waveform.T, stored, rate).T)
    return _joined(parts)


def _joined(waveforms: list[Waveform]) -> Waveform:
    return waveforms[0] if len(waveforms) == 1 else np.concatenate(waveforms, axis=1)
