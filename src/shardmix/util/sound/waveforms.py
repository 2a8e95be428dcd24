"""The types and helpers that the readers of all sound formats share."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Waveform: TypeAlias = NDArray[np.float32]  # [channels, time]

# Called with a number of bytes before they are allocated. It raises if they are over the limit.
CheckBytes: TypeAlias = Callable[[int], None]

SAMPLE_BYTES = 4  # of one float32 in a waveform
_ID3_HEADER_BYTES = 10


class Segment(NamedTuple):
    """A part of a recording with one sample rate and one number of channels."""

    rate: int
    waveform: Waveform


class Parts(NamedTuple):
    """A recording of which any part can be decoded without the rest."""

    rate: int  # of the decoded samples
    channels: int
    length: int  # in samples per channel
    # Takes a first and a stop, and may be called once. It returns those samples of a whole
    # decoding, or None if it turns out that only a whole decoding can give them.
    read: Callable[[int, int], Waveform | None]


class Recording(Protocol):
    """A sound file, or one of several that were concatenated."""

    def rate(self) -> int:
        """Return the sample rate at the start of the recording."""

    def seconds(self) -> float:
        """Return the duration of what `decode` gives, decoding as little as the format allows."""

    def decode(self, check_bytes: CheckBytes) -> list[Segment]:
        """Return the sound, and call `check_bytes` before each large allocation."""

    def parts(self) -> Parts | None:
        """Return a way to decode a part of the sound, if its format has one."""


def as_floats(samples: NDArray[Any]) -> Waveform:
    """Convert samples to float32, scaling the range of an integer type to -1 to 1.

    The result is a new array, unless the samples are float32 already.
    """
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    floats = samples.astype(np.float32)
    half_range = 2 ** (8 * samples.itemsize - 1)
    if samples.dtype.kind == "u":
        floats -= half_range
    floats *= 1 / half_range
    return floats


def skip_id3_tags(data: bytes, position: int = 0) -> int:
    """Return the position after any ID3v2 tags at `position`. Any format may start with some."""
    while data.startswith((b"ID3\2", b"ID3\3", b"ID3\4"), position):
        size = 0  # a "synchsafe" integer, which has seven bits in each byte
        for byte in data[position + 6 : position + _ID3_HEADER_BYTES]:
            size = size << 7 | byte & 0x7F
        position += _ID3_HEADER_BYTES + size
    return position


def new_decoder(codec: str) -> Any:
    """Return an FFmpeg decoder for packets that do not come from a container."""
    import av

    decoder = av.CodecContext.create(codec, "r")
    configure_decoder(decoder)
    return decoder


def configure_decoder(decoder: Any) -> None:
    """Make an FFmpeg decoder use one thread, and verify the checksums of FLAC frames."""
    decoder.thread_count = 1  # the loader's workers already run in parallel
    if decoder.name == "flac":
        decoder.options = {"err_detect": "crccheck+explode"}


def join_frames(frames: list[Any]) -> Waveform:
    """Concatenate PyAV audio frames that share one rate, channel layout and sample format."""
    import av

    queue = av.AudioFifo()  # much quicker than making an array of each frame
    for frame in frames:
        frame.pts = None  # the queue would reject timestamps that were rounded
        queue.write(frame)
    joined: Any = queue.read()
    channels = joined.layout.nb_channels
    if joined.format.is_planar and channels >= 8:
        # With this many planes, PyAV reads past the end of its list of them, and may crash.
        [joined] = av.AudioResampler(joined.format.packed).resample(joined)
    samples = as_floats(joined.to_ndarray())
    return samples if joined.format.is_planar else samples.reshape(-1, channels).T
