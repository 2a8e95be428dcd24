"""The kind `audio`: decodes a sound file to one sample rate and one number of channels."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from shardmix.errors import DataError
from shardmix.process.context import DecodeContext
from shardmix.util.sound.files import recordings_in
from shardmix.util.sound.waveforms import Segment, Waveform

if TYPE_CHECKING:
    import torch


def decode_audio(data: bytes, context: DecodeContext) -> "torch.Tensor":
    """Decode a file to float32 samples: [T], or [T, C] under ``mono: false``."""
    import torch  # only here, so that `shardmix plan` can ask for sample rates without it

    recordings = recordings_in(data)
    segments: list[Segment] = []
    decoded_bytes = 0
    for recording in recordings:
        decoded = recording.decode(context.check_bytes)
        decoded_bytes += sum(segment.waveform.nbytes for segment in decoded)
        context.check_bytes(decoded_bytes)
        segments += decoded

    kind = context.kind
    segments = list(map(_downmix, segments)) if kind.mono else _upmix_mono_segments(segments)
    waveform = _resample_and_join(segments, kind.rate or recordings[0].rate(), context)
    return torch.from_numpy(np.ascontiguousarray(waveform[0] if kind.mono else waveform.T))


def stored_rate(data: bytes) -> int:
    """Return the sample rate at the start of a file, which decoding keeps if no other is set."""
    return recordings_in(data)[0].rate()


def _downmix(segment: Segment) -> Segment:
    """Average the channels. On interleaved samples this is many times quicker than `np.mean`."""
    waveform = segment.waveform
    if len(waveform) == 1:
        return segment
    total = waveform[:1] + waveform[1:2]
    for channel in waveform[2:]:
        total += channel
    total /= len(waveform)
    return Segment(segment.rate, total)


def _upmix_mono_segments(segments: list[Segment]) -> list[Segment]:
    """Copy each mono segment to as many channels as the other segments have.

    Any other change of channels is an error, since nothing says which channels correspond.
    """
    counts = sorted({len(segment.waveform) for segment in segments})
    if len(counts) == 1:
        return segments
    if counts[:-1] != [1]:
        raise DataError(
            f"it changes between {counts[-2]} and {counts[-1]} channels. "
            "Decode it without mono: false"
        )
    return [
        Segment(rate, np.repeat(waveform, counts[-1] // len(waveform), axis=0))
        for rate, waveform in segments
    ]


def _resample_and_join(segments: list[Segment], rate: int, context: DecodeContext) -> Waveform:
    """Return one waveform at `rate`. Neighbouring segments of one rate are resampled together."""
    import soxr

    context.check_bytes(sum(segment.waveform.nbytes * rate // segment.rate for segment in segments))
    parts = []
    for source_rate, neighbours in itertools.groupby(segments, key=lambda segment: segment.rate):
        waveform = _concatenate([segment.waveform for segment in neighbours])
        if source_rate != rate:
            waveform = soxr.resample(waveform.T, source_rate, rate).T
        parts.append(waveform)
    return _concatenate(parts)


def _concatenate(waveforms: list[Waveform]) -> Waveform:
    """Join waveforms in time, without copying a single one."""
    return waveforms[0] if len(waveforms) == 1 else np.concatenate(waveforms, axis=1)
