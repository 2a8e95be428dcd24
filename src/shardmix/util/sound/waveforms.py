"""What all readers of sound files give."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Waveform: TypeAlias = NDArray[np.float32]  # [C, T]
CheckBytes: TypeAlias = Callable[[int], None]  # raises if so many bytes of samples are too many

_ID3_HEADER_BYTES = 10


class Stretch(NamedTuple):
    """Sound at one rate and with one number of channels."""

    rate: int
    waveform: Waveform


class Recording(Protocol):
    """A sound file, or one of several that were joined end to end."""

    def rate(self) -> int:
        """Return the sample rate at its start."""

    def seconds(self) -> float:
        """Return the length of what `decode` gives, without decoding it all where the format allows that."""

    def decode(self, check_bytes: CheckBytes) -> list[Stretch]:
        """Return its sound. `check_bytes` is asked before much memory is taken."""


def as_floats(samples: NDArray[Any]) -> Waveform:
    """Scale integers so that their type's range becomes -1 to 1. The result is a new array unless it is float32."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    floats = samples.astype(np.float32)
    half_range = 2 ** (8 * samples.itemsize - 1)
    if samples.dtype.kind == "u":
        floats -= half_range
    floats *= 1 / half_range
    return floats


def after_id3_tags(data: bytes, place: int = 0) -> int:
    """Return where the ID3v2 tags end that start at `place`. Any sound file may have some in front."""
    while data.startswith((b"ID3\2", b"ID3\3", b"ID3\4"), place):
        size = 0
        for byte in data[place + 6 : place + _ID3_HEADER_BYTES]:
            size = size << 7 | byte & 0x7F
        place += _ID3_HEADER_BYTES + size
    return place


def new_decoder(codec: str) -> Any:
    """Return FFmpeg's decoder for packets that come from no container."""
    import av

    decoder = av.CodecContext.create(codec, "r")
    set_up(decoder)
    return decoder


def set_up(decoder: Any) -> None:
    decoder.thread_count = 1  # the workers are the parallelism
    if decoder.name == "flac":
        decoder.options = {
            "err_detect": "crccheck+explode"
        }  # or it ignores the checksums of its frames


def waveform_of(frames: list[Any]) -> Waveform:
    """Join decoded frames of av that have one rate, layout and sample format."""
    import av

    queue = av.AudioFifo()  # much quicker than an array for each frame
    for frame in frames:
        frame.pts = None  # or the queue refuses time stamps that were rounded
        queue.write(frame)
    joined: Any = queue.read()
    channels = joined.layout.nb_channels
    if (
        joined.format.is_planar and channels >= 8
    ):  # av reads past its list of so many planes, and may crash
        [joined] = av.AudioResampler(joined.format.packed).resample(joined)
    samples = as_floats(joined.to_ndarray())
    return samples if joined.format.is_planar else samples.reshape(-1, channels).T
