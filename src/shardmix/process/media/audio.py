"""The kind `audio`: decodes a sound file to one sample rate and one number of channels."""

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from shardmix.errors import DataError
from shardmix.process.clips import Clip, OpenMedia
from shardmix.process.context import DecodeContext
from shardmix.util.arrays import Floats, ceil_div
from shardmix.util.sound.files import Sound, parts_of, recordings_in
from shardmix.util.sound.waveforms import SAMPLE_BYTES, Parts, Segment, Waveform

if TYPE_CHECKING:
    import torch

_FILTER_SAMPLES = 256  # at the lower rate. The resampler's filter reaches less far to each side


def decode_audio(data: Sound, context: DecodeContext) -> "torch.Tensor":
    """Decode a file to float32 samples: [T], or [T, C] under ``mono: false``."""
    return _as_tensor(_decode_whole(data, context), context)


class OpenSound(OpenMedia):
    """A sound whose clip is what `decode_audio` gives for that time. Its kind has a rate."""

    def __init__(self, data: Sound, context: DecodeContext) -> None:
        assert context.kind.rate is not None
        self.context = context
        self._data = data
        self._rate = context.kind.rate
        self._parts = parts_of(data)
        self._whole: Waveform | None = None
        if self._parts:
            self._length = math.floor(self._parts.length * self._rate / self._parts.rate + 0.5)
        else:
            self._whole = _decode_whole(data, context)
            self._length = self._whole.shape[1]
        self.seconds = self._length / self._rate

    def steps_per_second(self) -> float:
        return self._rate

    def latest_start(self, seconds: Floats) -> Floats:
        return (self._length - np.rint(seconds * self._rate)) / self._rate

    def cut(self, clip: Clip) -> "torch.Tensor":
        first = min(round(clip.start * self._rate), self._length)
        stop = self._length
        if clip.seconds is not None:
            stop = min(stop, first + round(clip.seconds * self._rate))
        waveform = None
        if self._parts and 0 < stop - first < self._length:
            waveform = self._decode_part(self._parts, first, stop)
        if waveform is None:
            whole = _decode_whole(self._data, self.context) if self._whole is None else self._whole
            part = whole[:, first:stop]
            # Timestamps are rounded, so after a gap the length by them may be a few samples off.
            waveform = np.pad(part, ((0, 0), (0, stop - first - part.shape[1])))
        return _as_tensor(waveform, self.context)

    def _decode_part(self, parts: Parts, first: int, stop: int) -> Waveform | None:
        """Decode and resample a part with a margin, from a time that both rates sample."""
        rate = self._rate
        common = math.gcd(rate, parts.rate)
        margin = (
            0 if rate == parts.rate else ceil_div(_FILTER_SAMPLES * rate, min(rate, parts.rate))
        )
        periods = max(0, first - margin) // (rate // common)
        stored_first = periods * (parts.rate // common)
        stored_stop = min(parts.length, ceil_div((stop + margin) * parts.rate, rate))
        self.context.check_bytes(SAMPLE_BYTES * parts.channels * (stored_stop - stored_first))
        stored = parts.read(stored_first, stored_stop)
        if stored is None:
            return None
        segment = Segment(parts.rate, stored)
        if self.context.kind.mono:
            segment = _downmix(segment)
        skipped = periods * (rate // common)
        return _resample_and_join([segment], rate, self.context)[
            :, first - skipped : stop - skipped
        ]


def _as_tensor(waveform: Waveform, context: DecodeContext) -> "torch.Tensor":
    import torch  # only here, so that `shardmix plan` can ask for sample rates without it

    return torch.from_numpy(np.ascontiguousarray(waveform[0] if context.kind.mono else waveform.T))


def _decode_whole(data: Sound, context: DecodeContext) -> Waveform:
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
    return _resample_and_join(segments, kind.rate or recordings[0].rate(), context)


def stored_rate(data: Sound) -> int:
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
