"""Reads the length of a FLAC file from its header, and checks the decoded sound against it.

It also finds the frames of a part by their numbers, which is quicker than FFmpeg's search.
"""

import bisect
import contextlib
import math
import re
from typing import NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.util.arrays import ceil_div
from shardmix.util.containers import open_container
from shardmix.util.sound.any_format import SoundTrack
from shardmix.util.sound.seeking import parts_of_track
from shardmix.util.sound.waveforms import (
    SAMPLE_BYTES,
    CheckBytes,
    Parts,
    Recording,
    Segment,
    Waveform,
    join_frames,
    new_decoder,
)

_ID3V1_BYTES = 128
_FIRST_BYTE_OF_A_FRAME = 0xFF
_NUMBERED_FRAME = b"\xff\xf8"  # starts each frame of a file whose frames have one size
_STREAMINFO = slice(8, 42)
_ONLY_STREAMINFO = b"fLaC\x80\0\0\x22"  # goes before it, in a file without other metadata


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
        start = _skip_metadata(self.data)
        frame_samples = int.from_bytes(self.data[10:12])
        has_one_size = frame_samples == int.from_bytes(self.data[8:10]) > 0
        if has_one_size and self.data.startswith(_NUMBERED_FRAME, start):
            frames = _NumberedFrames(self.data, start, frame_samples, self.length)
            return Parts(self.sample_rate, self.channels, self.length, frames.read)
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


def _skip_metadata(data: bytes) -> int:
    """Return where the first frame starts."""
    position = len(b"fLaC")
    is_last = False
    while not is_last and position < len(data):
        is_last = data[position] >= 0x80
        position += 4 + int.from_bytes(data[position + 1 : position + 4])
    return position


class _NumberedFrames:
    """The frames of a file, which start at `start` and of which all but the last have one size.

    Other bytes may look like a frame's header. The decoder's checksums then refuse the part.
    """

    def __init__(self, data: bytes, start: int, frame_samples: int, length: int) -> None:
        self._data = data
        self._start = start
        self._frame_samples = frame_samples
        self._length = length
        # Of a header's first four bytes, only the half that says how channels are coded varies.
        first_header = data[start : start + 4]
        fourth_bytes = bytes(range(first_header[-1] % 16, 256, 16))
        pattern = re.escape(first_header[:3]) + b"[" + re.escape(fourth_bytes) + b"]"
        self._find_header = re.compile(pattern).search

    def read(self, first: int, stop: int) -> Waveform | None:
        """Return some samples, or None if the frames that should hold them do not."""
        import av

        size = self._frame_samples
        # A last frame that is short has another header, so it is reached from the one before.
        first_frame = max(0, min(first // size, self._length // size - 1))
        stop_frame = ceil_div(stop, size)
        start, number = self._frame_from(first_frame)
        end, next_number = self._frame_from(stop_frame)
        if next_number == math.inf:
            stop_frame = ceil_div(self._length, size)
        part = self._data[start:end]
        may_be_larger = (
            part.count(_NUMBERED_FRAME) > 2 * (stop_frame - first_frame) + len(part) // 1024
        )
        if number != first_frame or may_be_larger:
            return None
        with contextlib.suppress(av.FFmpegError):
            packet = av.Packet(_ONLY_STREAMINFO + self._data[_STREAMINFO] + part)
            frames = new_decoder("flac").decode(packet)
            skipped = first_frame * size
            decoded = sum(frame.samples for frame in frames)
            if skipped + decoded == min(self._length, stop_frame * size):
                return join_frames(frames)[:, first - skipped : stop - skipped]
        return None

    def _frame_from(self, number: float) -> tuple[int, float]:
        """Return the position and the number of the first frame that has at least this number."""
        positions = range(self._start, len(self._data))
        found = bisect.bisect_left(positions, number, key=lambda at: self._next_frame(at)[1])
        return self._next_frame(self._start + found)

    def _next_frame(self, position: int) -> tuple[int, float]:
        """Return the position and the number of the next frame, or the file's end and infinity."""
        header = self._find_header(self._data, position)
        if header is None or header.end() == len(self._data):
            return len(self._data), math.inf
        # The number is coded as in UTF-8: the leading ones of its first byte count its bytes.
        first_byte = self._data[header.end()]
        leading_ones = 8 - (first_byte ^ 0xFF).bit_length()
        number = first_byte & 0x7F >> leading_ones
        for byte in self._data[header.end() + 1 : header.end() + leading_ones]:
            number = number << 6 | byte & 0x3F
        return header.start(), number
