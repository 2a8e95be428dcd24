"""Reads the length of a FLAC file from its header, and checks the decoded sound against it."""

import contextlib
from typing import NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.util.containers import open_container
from shardmix.util.sound.any_format import SoundTrack
from shardmix.util.sound.seeking import parts_of_track
from shardmix.util.sound.waveforms import (
    SAMPLE_BYTES,
    CheckBytes,
    Parts,
    Recording,
    Segment,
    join_frames,
    new_decoder,
)

_ID3V1_BYTES = 128
_FIRST_BYTE_OF_A_FRAME = 0xFF


def flac_recording(data: bytes) -> Recording:
    """Open a FLAC file by reading its STREAMINFO header."""
    if data.startswith(b"TAG", -_ID3V1_BYTES):
        data = data[:-_ID3V1_BYTES]
    # These 64 bits are the rate (20), the channels (3), the bit depth (5) and the length (36).
    bits = int.from_bytes(data[18:26])
    rate = bits >> 44
    channels = (bits >> 41 & 7) + 1
    length = bits % 2**36
    if not rate or not length:  # an encoder that writes to a pipe cannot know the length
        return SoundTrack(data, "flac")
    return _FlacFile(data, rate, channels, length)


class _FlacFile(NamedTuple):
    """A `Recording` in FLAC whose header declares its length."""

    data: bytes
    sample_rate: int
    channels: int
    length: int  # in samples per channel

    def rate(self) -> int:
        return self.sample_rate

    def seconds(self) -> float:
        return self.length / self.sample_rate

    def decode(self, check_bytes: CheckBytes) -> list[Segment]:
        import av

        segments = None
        with contextlib.suppress(DataError, av.FFmpegError):
            segments = self._decode_as_one_packet(check_bytes)
        if segments is None:
            segments = SoundTrack(self.data, "flac").decode(check_bytes)
        decoded = sum(segment.waveform.shape[1] for segment in segments)
        if decoded != self.length:
            raise DataError(
                f"it is corrupt or cut off: it has {decoded:,} samples, and its header says "
                f"{self.length:,}"
            )
        return segments

    def parts(self) -> Parts | None:
        return parts_of_track(lambda: open_container(self.data, "flac"), lambda _: self.length)

    def _decode_as_one_packet(self, check_bytes: CheckBytes) -> list[Segment] | None:
        """Give the decoder the whole file, so that nobody has to search for the end of each frame.

        That saves a quarter of the time. It fails on bytes that belong to no frame. It also fails
        if the sound might exceed the limit, since the decoder cannot be stopped midway.
        """
        import av

        file_bytes = np.frombuffer(self.data, np.uint8)
        max_frames = int(np.count_nonzero(file_bytes == _FIRST_BYTE_OF_A_FRAME))
        max_frame_samples = int.from_bytes(self.data[10:12])
        check_bytes(SAMPLE_BYTES * self.channels * max_frame_samples * max_frames)
        frames = new_decoder("flac").decode(av.Packet(self.data))
        return [Segment(self.sample_rate, join_frames(frames))] if frames else None
