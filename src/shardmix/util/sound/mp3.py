"""Finds the frames of an MP3 file among its tags and junk, and has FFmpeg decode just those.

FFmpeg's own demuxer fails on bytes that belong to no frame, and removes the encoder's delay only
from the first of several concatenated files. Counting the frames also gives the exact length
without decoding.

An encoder may write a VBR header (Xing, Info or VBRI) in place of the first frame. It holds no
sound, and declares the number of frames and perhaps the encoder's delay and padding.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmix.errors import DataError
from shardmix.util.sound.waveforms import (
    SAMPLE_BYTES,
    CheckBytes,
    Segment,
    join_frames,
    new_decoder,
    skip_id3_tags,
)

# In kbit/s, by whether it is MPEG-1 and by the layer.
_LOW_BIT_RATES = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_BIT_RATES = {
    (True, 1): (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW_BIT_RATES,
    (False, 3): _LOW_BIT_RATES,
}
# By the two bits of the version.
_SAMPLE_RATES = {
    3: (44100, 48000, 32000),  # MPEG-1
    2: (22050, 24000, 16000),  # MPEG-2
    0: (11025, 12000, 8000),  # MPEG-2.5
}
_FRAME_OR_TAG = re.compile(rb"\xff[\xe0-\xff]|ID3[\x02-\x04]")
_FRAMES_TO_SYNC = 3  # must follow each other, since junk can look like one frame by chance
_DECODER_DELAY = 529  # samples
_MAX_MISCOUNT = 2  # some encoders declare this many frames more than they write
# The optional fields of a Xing header: the frames, the bytes, a seek table and the quality.
_XING_FIELD_BYTES = (4, 4, 100, 4)


class _Format(NamedTuple):
    rate: int
    channels: int
    frame_samples: int


class _FrameHeader(NamedTuple):
    format: _Format
    frame_bytes: int
    xing_start: int  # where in the frame a Xing or Info header would start


@dataclass
class Mp3Recording:
    """A `Recording` of frames with one format, which an encoder wrote in one go."""

    format: _Format
    frames: list[bytes] = field(default_factory=list)
    # These three come from the VBR header, if there is one.
    declared_frames: int = 0
    delay: int = 0  # samples that are decoded before the sound
    padding: int = 0  # samples that are decoded after it

    def rate(self) -> int:
        return self.format.rate

    def seconds(self) -> float:
        return self._length() / self.format.rate

    def _length(self) -> int:
        """Return the number of samples per channel, without the delay and the padding."""
        count = len(self.frames)
        if count + _MAX_MISCOUNT < self.declared_frames:
            raise DataError(
                f"it is corrupt or cut off: it has {count} of its {self.declared_frames} frames"
            )
        padding = self.padding if count >= self.declared_frames else 0
        return max(0, count * self.format.frame_samples - self.delay - padding)

    def decode(self, check_bytes: CheckBytes) -> list[Segment]:
        import av

        length = self._length()
        check_bytes(SAMPLE_BYTES * self.format.channels * length)
        decoder = new_decoder("mp3float")  # it decodes all three layers
        decoded = decoder.decode(av.Packet(b"".join(self.frames)))
        if len(decoded) != len(self.frames):
            raise DataError(
                f"it is corrupt: only {len(decoded)} of its {len(self.frames)} frames "
                "can be decoded"
            )
        waveform = join_frames(decoded)[:, self.delay : self.delay + length]
        return [Segment(self.format.rate, waveform)]


def is_mp3(data: bytes, start: int) -> bool:
    """Tell whether several MP3 frames follow each other from `start` on."""
    for _ in range(_FRAMES_TO_SYNC):
        header = _parse_frame_header(data[start : start + 4])
        if header is None:
            return False
        start += header.frame_bytes
        if start == len(data):
            break
    return True


def mp3_recordings(data: bytes) -> list[Mp3Recording]:
    """Split a file into recordings: at each VBR header, and wherever the format changes."""
    recordings: list[Mp3Recording] = []
    for header, frame in _frames_in(data):
        if frame.startswith((b"Xing", b"Info"), header.xing_start):
            recordings.append(_from_xing_header(header.format, frame[header.xing_start :]))
        elif frame.startswith(b"VBRI", 36):  # the header of Fraunhofer's encoder
            declared_frames = int.from_bytes(frame[50:54])
            recordings.append(Mp3Recording(header.format, declared_frames=declared_frames))
        elif recordings and recordings[-1].format == header.format:
            recordings[-1].frames.append(frame)
        elif recordings and not recordings[-1].frames:
            # A VBR header may have another format than the frames that it describes.
            recordings[-1].format = header.format
            recordings[-1].frames.append(frame)
        else:
            following = Mp3Recording(header.format, [frame])
            if recordings:
                _pass_on_declared_frames(recordings[-1], following)
            recordings.append(following)
    if not recordings or not all(recording.frames for recording in recordings):
        raise DataError("it is empty or cut off")
    return recordings


def _pass_on_declared_frames(previous: Mp3Recording, following: Mp3Recording) -> None:
    """At a change of format, expect the rest of a VBR header's frames in the next recording."""
    missing = previous.declared_frames - len(previous.frames)
    if missing > 0:
        following.declared_frames = missing
        following.padding = previous.padding
        previous.declared_frames = 0
        previous.padding = 0


def _frames_in(data: bytes) -> Iterator[tuple[_FrameHeader, bytes]]:
    """Yield each complete frame with its header, and skip tags and junk."""
    position = _find_sync(data, 0)
    while position < len(data):
        header = _parse_frame_header(data[position : position + 4])
        if header is None:
            position = _find_sync(data, position)
            continue
        end = position + header.frame_bytes
        if end <= len(data):  # a recording of a broadcast may stop in the middle of a frame
            yield header, data[position:end]
        position = end


def _find_sync(data: bytes, position: int) -> int:
    """Return where the next frames start, at or after `position`, or else the end of the file."""
    while found := _FRAME_OR_TAG.search(data, position):
        candidate = found.start()
        if is_mp3(data, candidate):
            return candidate
        after_tags = skip_id3_tags(data, candidate)
        position = after_tags if candidate < after_tags <= len(data) else candidate + 1
    return len(data)


@functools.lru_cache(4096)
def _parse_frame_header(four_bytes: bytes) -> _FrameHeader | None:
    """Return what the first bytes of a frame say, or None if they are not a valid header."""
    bits = int.from_bytes(four_bytes)
    sync_word = bits >> 21
    version = bits >> 19 & 3
    layer = 4 - (bits >> 17 & 3)
    bit_rate_index = bits >> 12 & 15
    rate_index = bits >> 10 & 3
    padding_slots = bits >> 9 & 1
    is_mono = bits >> 6 & 3 == 3
    if sync_word != 0x7FF or version not in _SAMPLE_RATES or layer == 4:
        return None
    if bit_rate_index in (0, 15) or rate_index == 3:
        return None

    is_mpeg1 = version == 3
    rate = _SAMPLE_RATES[version][rate_index]
    if layer == 1:
        samples = 384
    elif layer == 2 or is_mpeg1:
        samples = 1152
    else:
        samples = 576
    sound_format = _Format(rate, 1 if is_mono else 2, samples)

    bytes_per_second = 125 * _BIT_RATES[is_mpeg1, layer][bit_rate_index - 1]
    slot_bytes = 4 if layer == 1 else 1
    slots = samples * bytes_per_second // (rate * slot_bytes) + padding_slots
    mono_side_info, stereo_side_info = (17, 32) if is_mpeg1 else (9, 17)
    side_info_bytes = mono_side_info if is_mono else stereo_side_info
    return _FrameHeader(sound_format, slots * slot_bytes, xing_start=4 + side_info_bytes)


def _from_xing_header(sound_format: _Format, xing: bytes) -> Mp3Recording:
    """Start a recording, with no frames yet, from a Xing or Info header."""
    recording = Mp3Recording(sound_format)
    flags = int.from_bytes(xing[4:8])  # one bit for each optional field that is present
    if flags & 1:
        recording.declared_frames = int.from_bytes(xing[8:12])
    field_bytes = sum(size for bit, size in enumerate(_XING_FIELD_BYTES) if flags >> bit & 1)
    lame_tag = xing[8 + field_bytes :]
    if lame_tag.startswith((b"LAME", b"Lavf", b"Lavc")):
        delay, padding = divmod(int.from_bytes(lame_tag[21:24]), 2**12)  # 12 bits each
        recording.delay = delay + _DECODER_DELAY
        recording.padding = max(0, padding - _DECODER_DELAY)
    return recording
