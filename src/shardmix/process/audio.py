"""The kind `audio`. libsndfile reads sound files, and FFmpeg the sound in MP4, WebM and other containers."""

import io

import numpy as np
import torch
from numpy.typing import NDArray

from shardmix.errors import DataError
from shardmix.process.containers import open_container
from shardmix.process.context import DecodeContext

Waveform = NDArray[np.float32]  # [T, C]

IN_CONTAINERS = ("m4a", "aac", "mp4", "mov", "3gp", "webm", "weba", "mka", "mkv", "avi", "wma", "ac3", "amr")
_BLOCK = 2**20  # samples. A header may claim any length, so memory is taken only as they come


def audio(extension: str, data: bytes, context: DecodeContext) -> torch.Tensor:
    import soxr

    kind = context.kind
    waveform, rate = (_from_container if extension in IN_CONTAINERS else _from_sound_file)(data, context)
    if kind.mono:
        waveform = waveform[:, 0] if waveform.shape[1] == 1 else waveform.mean(axis=1)
    if kind.rate and kind.rate != rate:
        context.check_bytes(waveform.nbytes * kind.rate // rate)
        waveform = soxr.resample(waveform, rate, kind.rate)
    elif not kind.rate and context.seen.setdefault("rate", rate) != rate:
        context.warn("its files have different sample rates. To give them one, use the kind {audio: {rate: 16000}}")
    return torch.from_numpy(np.ascontiguousarray(waveform))


def _from_sound_file(data: bytes, context: DecodeContext) -> tuple[Waveform, int]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            blocks = [file.read(_BLOCK, "float32", always_2d=True)]
            while len(blocks[-1]) == _BLOCK:
                context.check_bytes(blocks[0].nbytes * len(blocks))
                blocks.append(file.read(_BLOCK, "float32", always_2d=True))
            context.check_bytes(sum(block.nbytes for block in blocks))
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks), file.samplerate
    except soundfile.LibsndfileError as error:  # its own text has the address of a Python object
        raise DataError(f"it is not whole audio of a known format ({error.error_string})") from None


def _from_container(data: bytes, context: DecodeContext) -> tuple[Waveform, int]:
    import av

    with open_container(data) as container:
        if not container.streams.audio:
            raise DataError("it has no sound")
        to_floats, parts, size = av.AudioResampler("fltp"), [], 0
        for frame in container.decode(audio=0):
            parts += to_floats.resample(frame)
            size += 4 * frame.samples * len(frame.layout.channels)
            context.check_bytes(size)
        parts += to_floats.resample(None)
    if not parts:
        raise DataError("it has no sound")
    return np.concatenate([part.to_ndarray() for part in parts], axis=1, dtype=np.float32).T, parts[0].sample_rate
