"""Finds the frames of an MP3 file among its tags and junk, and has FFmpeg decode just those.

FFmpeg's own demuxer fails on bytes that belong to no frame, and removes the encoder's delay only
from the first of several concatenated files. Counting the frames also gives the exact length
without decoding.

An encoder may write a VBR header (Xing, Info or VBRI) in place of the first frame. It holds no
sound, and declares the number of frames and perhaps the encoder's delay and padding.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmix.errors import DataError
from shardmix.util.sound.waveforms import (
    SAMPLE_BYTES,
    CheckBytes,
    Parts,
    Segment,
    Waveform,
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
_VBRI_START = 36  # within its frame
_BLOCK_FRAMES = 8  # are found by one match, since a step in Python for each frame is slow
# A frame overlaps with the two before it, and their bits may lie in a reservoir of earlier frames.
_OVERLAPPING_FRAMES = 2
_RESERVOIR_BYTES = 2048  # it has 511 at most, but lies between the headers of small frames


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

    data: bytes  # the whole file
    format: _Format
    # Where each block of frames starts and ends in the file, and how many frames it has.
    blocks: list[tuple[int, int, int]] = field(default_factory=list)
    # These three come from the VBR header, if there is one.
    declared_frames: int = 0
    delay: int = 0  # samples that are decoded before the sound
    padding: int = 0  # samples that are decoded after it

    def count_frames(self) -> int:
        return sum(count for _, _, count in self.blocks)

    def rate(self) -> int:
        return self.format.rate

    def seconds(self) -> float:
        return self._length() / self.format.rate

    def _length(self) -> int:
        """Return the number of samples per channel, without the delay and the padding."""
        count = self.count_frames()
        if count + _MAX_MISCOUNT < self.declared_frames:
            raise DataError(
                f"it is corrupt or cut off: it has {count} of its {self.declared_frames} frames"
            )
        padding = self.padding if count >= self.declared_frames else 0
        return max(0, count * self.format.frame_samples - self.delay - padding)

    def decode(self, check_bytes: CheckBytes) -> list[Segment]:
        length = self._length()
        check_bytes(SAMPLE_BYTES * self.format.channels * length)
        waveform = self._decode_blocks(self.blocks)[:, self.delay : self.delay + length]
        return [Segment(self.format.rate, waveform)]

    def parts(self) -> Parts:
        return Parts(self.format.rate, self.format.channels, self._length(), self._read)

    def _read(self, first: int, stop: int) -> Waveform:
        """Decode the blocks that hold some samples, and those before them that they depend on."""
        frame_samples = self.format.frame_samples
        first_frames = [0, *itertools.accumulate(count for _, _, count in self.blocks)]
        first_frame = max(0, (self.delay + first) // frame_samples - _OVERLAPPING_FRAMES)
        first_block = bisect.bisect_right(first_frames, first_frame) - 1
        stop_block = bisect.bisect_left(first_frames, (self.delay + stop) / frame_samples)
        lacking_bytes = _RESERVOIR_BYTES
        while first_block and lacking_bytes > 0:
            first_block -= 1
            start, end, _ = self.blocks[first_block]
            lacking_bytes -= end - start
        waveform = self._decode_blocks(self.blocks[first_block:stop_block])
        shift = self.delay - first_frames[first_block] * frame_samples
        return waveform[:, first + shift : stop + shift]

    def _decode_blocks(self, blocks: list[tuple[int, int, int]]) -> Waveform:
        import av

        data = memoryview(self.data)
        decoder = new_decoder("mp3float")  # it decodes all three layers
        decoded = decoder.decode(av.Packet(b"".join(data[start:end] for start, end, _ in blocks)))
        expected = sum(count for _, _, count in blocks)
        if len(decoded) != expected:
            raise DataError(
                f"it is corrupt: only {len(decoded)} of its {expected} frames can be decoded"
            )
        return join_frames(decoded)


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
    for header, blocks in _blocks_in(data):
        start, _, _ = blocks[0]
        frame = data[start : start + header.frame_bytes]
        if frame.startswith((b"Xing", b"Info"), header.xing_start):
            recordings.append(_from_xing_header(data, header.format, frame[header.xing_start :]))
        elif frame.startswith(b"VBRI", _VBRI_START):  # the header of Fraunhofer's encoder
            declared_frames = int.from_bytes(frame[50:54])
            recordings.append(Mp3Recording(data, header.format, declared_frames=declared_frames))
        elif recordings and recordings[-1].format == header.format:
            recordings[-1].blocks += blocks
        elif recordings and not recordings[-1].blocks:
            # A VBR header may have another format than the frames that it describes.
            recordings[-1].format = header.format
            recordings[-1].blocks += blocks
        else:
            following = Mp3Recording(data, header.format, blocks)
            if recordings:
                _pass_on_declared_frames(recordings[-1], following)
            recordings.append(following)
    if not recordings or not all(recording.blocks for recording in recordings):
        raise DataError("it is empty or cut off")
    return recordings


def _pass_on_declared_frames(previous: Mp3Recording, following: Mp3Recording) -> None:
    """At a change of format, expect the rest of a VBR header's frames in the next recording."""
    missing = previous.declared_frames - previous.count_frames()
    if missing > 0:
        following.declared_frames = missing
        following.padding = previous.padding
        previous.declared_frames = 0
        previous.padding = 0


def _blocks_in(data: bytes) -> Iterator[tuple[_FrameHeader, list[tuple[int, int, int]]]]:
    """Yield the complete frames of one format at a time, with the header of the first.

    Tags and junk are skipped, and a VBR header comes by itself.
    """
    position = _find_sync(data, 0)
    while position < len(data):
        header = _parse_frame_header(data[position : position + 4])
        if header is None:
            position = _find_sync(data, position)
            continue
        match_block = _block_pattern(data[position + 1], header.format, header.xing_start).match
        blocks = []
        while found := match_block(data, position):
            end = found.end()
            blocks.append((position, end, _BLOCK_FRAMES))
            position = end
        if not blocks:
            blocks.append((position, position + header.frame_bytes, 1))
            position += header.frame_bytes
        if position <= len(data):  # a recording of a broadcast may stop in the middle of a frame
            yield header, blocks


@functools.cache
def _block_pattern(second_byte: int, sound_format: _Format, xing_start: int) -> re.Pattern[bytes]:
    """Return what matches `_BLOCK_FRAMES` frames of one format, of which none is a VBR header."""
    is_mono = sound_format.channels == 1
    rests = []  # of a frame from its third byte on, which gives its size
    for third_byte in range(0, 256, 2):  # the lowest bit means nothing
        header = _parse_frame_header(bytes([0xFF, second_byte, third_byte, 0xC0 * is_mono]))
        if header and header.format == sound_format:
            rests.append(
                rf"[\x{third_byte:02x}\x{third_byte + 1:02x}].{{{header.frame_bytes - 3}}}"
            )
    channels = r"(?=.[\xc0-\xff])" if is_mono else r"(?=.[\x00-\xbf])"
    no_vbr_header = rf"(?!.{{{xing_start - 2}}}(?:Xing|Info)|.{{{_VBRI_START - 2}}}VBRI)"
    frame = rf"\xff\x{second_byte:02x}{channels}{no_vbr_header}(?:{'|'.join(rests)})"
    return re.compile(rf"(?:{frame}){{{_BLOCK_FRAMES}}}+".encode(), re.DOTALL)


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


def _from_xing_header(data: bytes, sound_format: _Format, xing: bytes) -> Mp3Recording:
    """Start a recording, with no frames yet, from a Xing or Info header."""
    recording = Mp3Recording(data, sound_format)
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
