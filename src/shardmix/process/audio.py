"""The kind `audio`. libsndfile is the quicker for plain sound files, and FFmpeg reads all others."""

import numpy as np
import torch
from numpy.typing import NDArray

from shardmix.errors import DataError
from shardmix.process.context import DecodeContext
from shardmix.util.containers import open_container, packets_of, sound_file

Waveform = NDArray[np.float32]  # [T, C]

_UNKNOWN_SIZE = 0x7F000000  # and above: what writers to a pipe put into a WAV's header
_BLOCK = 2**20  # samples. A header may claim any length, so memory is taken only as they come


def audio(data: bytes, context: DecodeContext) -> torch.Tensor:
    import soxr

    kind = context.kind
    waveform, rate = _from_sound_file(data, context) or _from_container(data, context)
    if kind.mono:
        waveform = waveform[:, 0] if waveform.shape[1] == 1 else waveform.mean(axis=1)
    if kind.rate and kind.rate != rate:
        context.check_bytes(waveform.nbytes * kind.rate // rate)
        waveform = soxr.resample(waveform, rate, kind.rate)
    rates, asked = context.seen.setdefault("rates", set()), context.seen.setdefault("asked", set())
    rates.add(kind.rate or rate)
    asked.add(kind.rate)
    if len(rates) > 1 and None in asked:  # rates that were all asked for may differ
        context.warn(
            "its files have different sample rates, or others than the same field of another subset. To give them "
            "one, use the kind {audio: {rate: 16000}}"
        )
    return torch.from_numpy(np.ascontiguousarray(waveform))


def stored_rate(data: bytes) -> int:
    """Return the sample rate that decoding gives when no other is asked for."""
    with sound_file(data) as file:
        if file is not None:
            return file.samplerate
    with open_container(data) as container:
        if not container.streams.audio:
            raise DataError("it has no sound")
        return container.streams.audio[0].rate


def _from_sound_file(data: bytes, context: DecodeContext) -> tuple[Waveform, int] | None:
    if data.startswith(b"RIFF") and len(data) + 64 < int.from_bytes(data[4:8], "little") < _UNKNOWN_SIZE:
        raise DataError("it is cut off")
    with sound_file(data) as file:
        if file is not None:
            blocks = [file.read(_BLOCK, "float32", always_2d=True)]
            while len(blocks[-1]) == _BLOCK:
                context.check_bytes(blocks[0].nbytes * len(blocks))
                blocks.append(file.read(_BLOCK, "float32", always_2d=True))
            context.check_bytes(sum(block.nbytes for block in blocks))
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks), file.samplerate
    return None


def _from_container(data: bytes, context: DecodeContext) -> tuple[Waveform, int]:
    import av

    with open_container(data) as container:
        if not container.streams.audio:
            raise DataError("it has no sound")
        to_floats, parts, size = av.AudioResampler("fltp"), [], 0
        stream = container.streams.audio[0]
        for frame in (own for packet in [*packets_of(container, stream), None] for own in stream.decode(packet)):
            parts += to_floats.resample(frame)
            size += 4 * frame.samples * len(frame.layout.channels)
            context.check_bytes(size)
        parts += to_floats.resample(None)
    if not parts:
        raise DataError("it has no sound")
    return np.concatenate([part.to_ndarray() for part in parts], axis=1, dtype=np.float32).T, parts[0].sample_rate
