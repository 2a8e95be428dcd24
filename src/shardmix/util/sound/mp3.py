"""Finds the frames of an MP3 file among its tags and other bytes, and has FFmpeg decode just those.

FFmpeg's own reader fails on bytes that are no frame, and removes the encoder's delay only from the first of several
joined files. Counting the frames also gives the exact length without decoding.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmix.errors import DataError
from shardmix.util.sound.waveforms import (
    CheckBytes,
    Stretch,
    after_id3_tags,
    new_decoder,
    waveform_of,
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
_RATES = {
    3: (44100, 48000, 32000),
    2: (22050, 24000, 16000),
    0: (11025, 12000, 8000),
}  # by the version's two bits
_FRAME_OR_TAG = re.compile(rb"\xff[\xe0-\xff]|ID3[\x02-\x04]")
_FRAMES_TO_BE_SURE = 3  # in a row, since other bytes look like one frame by chance
_DECODER_DELAY = 529  # samples
_MISCOUNTED_FRAMES = 2  # by some encoders


class _Format(NamedTuple):
    rate: int
    channels: int
    frame_samples: int


class _Header(NamedTuple):
    format: _Format
    frame_bytes: int
    summary_at: int  # where an encoder's summary would start in the frame


@dataclass
class Mp3Recording:
    """Frames of one format, as an encoder wrote them in one go."""

    format: _Format
    frames: list[bytes] = field(default_factory=list)
    declared_frames: int = (
        0  # this and the next two are from the encoder's summary, if there is one
    )
    delay: int = 0  # samples that are decoded before the sound
    padding: int = 0  # and after it

    def rate(self) -> int:
        return self.format.rate

    def seconds(self) -> float:
        return self._length() / self.format.rate

    def _length(self) -> int:
        if len(self.frames) + _MISCOUNTED_FRAMES < self.declared_frames:
            raise DataError(
                f"it is damaged or cut off: it has {len(self.frames)} of its {self.declared_frames} frames"
            )
        padding = self.padding if len(self.frames) >= self.declared_frames else 0
        return max(0, len(self.frames) * self.format.frame_samples - self.delay - padding)

    def decode(self, check_bytes: CheckBytes) -> list[Stretch]:
        import av

        length = self._length()
        check_bytes(4 * self.format.channels * length)
        decoder = new_decoder("mp3float")  # it takes all three layers
        decoded = decoder.decode(av.Packet(b"".join(self.frames)))
        if len(decoded) != len(self.frames):
            raise DataError(
                f"it is damaged: only {len(decoded)} of its {len(self.frames)} frames can be decoded"
            )
        return [
            Stretch(self.format.rate, waveform_of(decoded)[:, self.delay : self.delay + length])
        ]


def is_mp3(data: bytes, start: int) -> bool:
    """Return whether frames follow each other from `start` on."""
    for _ in range(_FRAMES_TO_BE_SURE):
        header = _parse_header(data[start : start + 4])
        if header is None:
            return False
        start += header.frame_bytes
        if start == len(data):
            break
    return True


def mp3_recordings(data: bytes) -> list[Mp3Recording]:
    """Split a file where its format changes, and where the encoder's summary of another file starts."""
    recordings: list[Mp3Recording] = []
    for header, frame in _frames_in(data):
        if frame.startswith((b"Xing", b"Info"), header.summary_at):
            recordings.append(_from_summary(header.format, frame[header.summary_at :]))
        elif frame.startswith(b"VBRI", 36):  # the summary of Fraunhofer's encoder
            recordings.append(
                Mp3Recording(header.format, declared_frames=int.from_bytes(frame[50:54]))
            )
        elif recordings and recordings[-1].format == header.format:
            recordings[-1].frames.append(frame)
        elif (
            recordings and not recordings[-1].frames
        ):  # a summary may have another format than its frames
            recordings[-1].format = header.format
            recordings[-1].frames.append(frame)
        else:
            _carry_count_over(recordings, Mp3Recording(header.format, [frame]))
    if not recordings or not all(recording.frames for recording in recordings):
        raise DataError("it is empty or cut off")
    return recordings


def _carry_count_over(recordings: list[Mp3Recording], following: Mp3Recording) -> None:
    """Add a recording that has no summary. It owes the frames that the summary before it counts beyond its own."""
    if recordings and recordings[-1].declared_frames > len(recordings[-1].frames):
        last = recordings[-1]
        following.declared_frames, following.padding = (
            last.declared_frames - len(last.frames),
            last.padding,
        )
        last.declared_frames = last.padding = 0
    recordings.append(following)


def _frames_in(data: bytes) -> Iterator[tuple[_Header, bytes]]:
    place = _next_frames(data, 0)
    while place < len(data):
        header = _parse_header(data[place : place + 4])
        if header is None:
            place = _next_frames(data, place)
            continue
        end = place + header.frame_bytes
        if end <= len(data):  # a recording of a broadcast stops anywhere
            yield header, data[place:end]
        place = end


def _next_frames(data: bytes, place: int) -> int:
    """Return where frames go on, at or after `place`, or else the file's end."""
    while found := _FRAME_OR_TAG.search(data, place):
        if is_mp3(data, found.start()):
            return found.start()
        after_tags = after_id3_tags(data, found.start())
        place = after_tags if found.start() < after_tags <= len(data) else found.start() + 1
    return len(data)


@functools.lru_cache(4096)
def _parse_header(four_bytes: bytes) -> _Header | None:
    bits = int.from_bytes(four_bytes)
    version, layer = bits >> 19 & 3, 4 - (bits >> 17 & 3)
    bit_rate_index, rate_index, extra_slot = bits >> 12 & 15, bits >> 10 & 3, bits >> 9 & 1
    if (
        bits >> 21 != 0x7FF
        or version not in _RATES
        or layer == 4
        or bit_rate_index in (0, 15)
        or rate_index == 3
    ):
        return None
    is_mpeg1, is_mono = version == 3, bits >> 6 & 3 == 3
    rate = _RATES[version][rate_index]
    bytes_per_second = 125 * _BIT_RATES[is_mpeg1, layer][bit_rate_index - 1]
    samples = 384 if layer == 1 else 1152 if layer == 2 or is_mpeg1 else 576
    slot_bytes = 4 if layer == 1 else 1
    slots = samples * bytes_per_second // (rate * slot_bytes) + extra_slot
    side_information = (17 if is_mono else 32) if is_mpeg1 else (9 if is_mono else 17)
    return _Header(
        _Format(rate, 1 if is_mono else 2, samples), slots * slot_bytes, 4 + side_information
    )


def _from_summary(sound_format: _Format, summary: bytes) -> Mp3Recording:
    """Start a recording from a Xing or Info summary, which takes the place of a first frame."""
    flags = int.from_bytes(summary[4:8])
    recording = Mp3Recording(
        sound_format, declared_frames=int.from_bytes(summary[8:12]) if flags & 1 else 0
    )
    # Each flag stands for an entry: the frames, the bytes, a table for seeking and the quality.
    encoder_at = 8 + sum(size for bit, size in enumerate((4, 4, 100, 4)) if flags >> bit & 1)
    if summary.startswith((b"LAME", b"Lavf", b"Lavc"), encoder_at):
        delay, padding = divmod(int.from_bytes(summary[encoder_at + 21 : encoder_at + 24]), 2**12)
        recording.delay = delay + _DECODER_DELAY
        recording.padding = max(0, padding - _DECODER_DELAY)
    return recording
