"""Reads the length of a FLAC file from its header, and holds the decoded sound to it."""

import contextlib
from typing import NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.util.sound.track import SoundTrack
from shardmix.util.sound.waveforms import CheckBytes, Recording, Stretch, new_decoder, waveform_of

_ID3V1_BYTES = 128


class _FlacFile(NamedTuple):
    data: bytes
    sample_rate: int
    channels: int
    length: int

    def rate(self) -> int:
        return self.sample_rate

    def seconds(self) -> float:
        return self.length / self.sample_rate

    def decode(self, check_bytes: CheckBytes) -> list[Stretch]:
        import av

        stretches = None
        with contextlib.suppress(DataError, av.FFmpegError):
            stretches = self._decode_at_once(check_bytes)
        if stretches is None:
            stretches = SoundTrack(self.data, "flac").decode(check_bytes)
        decoded = sum(stretch.waveform.shape[1] for stretch in stretches)
        if decoded != self.length:
            raise DataError(
                f"it is damaged or cut off: it has {decoded:,} samples, and its header says {self.length:,}"
            )
        return stretches

    def _decode_at_once(self, check_bytes: CheckBytes) -> list[Stretch] | None:
        """Give the decoder the whole file, which spares the search for each frame's end and a quarter of the time.

        It fails on bytes that are no frame, and on a file that might be too large, since it cannot be stopped midway.
        """
        import av

        most_frames = np.count_nonzero(
            np.frombuffer(self.data, np.uint8) == 0xFF
        )  # each starts with this byte
        longest_frame = int.from_bytes(self.data[10:12])
        check_bytes(4 * self.channels * longest_frame * int(most_frames))
        frames = new_decoder("flac").decode(av.Packet(self.data))
        return [Stretch(self.sample_rate, waveform_of(frames))] if frames else None


def flac_recording(data: bytes) -> Recording:
    if data.startswith(b"TAG", -_ID3V1_BYTES):
        data = data[:-_ID3V1_BYTES]
    bits = int.from_bytes(
        data[18:26]
    )  # 20 for the rate, 3 for the channels, 5 for their depth and 36 for the length
    rate, channels, length = bits >> 44, (bits >> 41 & 7) + 1, bits % 2**36
    if not rate or not length:  # an encoder that writes to a pipe cannot know the length
        return SoundTrack(data, "flac")
    return _FlacFile(data, rate, channels, length)
