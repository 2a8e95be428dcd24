"""Finds the samples in a WAV file, and reads those that need no decoder.

FFmpeg searches the plain samples of each WAV file for compressed streams, which takes many times longer than this.
"""

import functools
import re
import struct
from typing import NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.util.containers import check_size
from shardmix.util.sound.waveforms import (
    CheckBytes,
    Stretch,
    Waveform,
    as_floats,
    new_decoder,
    waveform_of,
)

_INTEGERS, _FLOATS, _A_LAW, _MU_LAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE  # format tags
_TELEPHONE_CODECS = {_A_LAW: "pcm_alaw", _MU_LAW: "pcm_mulaw"}
# By the format tag and the bytes of one sample. Samples of three bytes are widened to four.
_TYPES = {
    (_INTEGERS, 1): "u1",
    (_INTEGERS, 2): "<i2",
    (_INTEGERS, 3): "<i4",
    (_INTEGERS, 4): "<i4",
    (_FLOATS, 4): "<f4",
    (_FLOATS, 8): "<f8",
    (_A_LAW, 1): "u1",
    (_MU_LAW, 1): "u1",
}
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_MOST_STRAY_BYTES = 1024


class WavFile(NamedTuple):
    """One WAV file's format chunk and its stored samples. Where it `is_plain`, it is a `Recording`."""

    format_chunk: bytes
    samples: memoryview

    @property
    def is_plain(self) -> bool:
        return self._encoding in _TYPES and self._channels > 0 and self.rate() > 0

    @property
    def _channels(self) -> int:
        return self._number(2, 2)

    @property
    def _encoding(self) -> tuple[int, int]:
        """The format tag, and the bytes of one sample."""
        tag = self._number(24, 2) if self._number(0, 2) == _EXTENSIBLE else self._number(0, 2)
        width = (self._number(14, 2) + 7) // 8
        is_padded = self._number(12, 2) > width * self._channels
        return tag, 0 if is_padded else width

    @property
    def _length(self) -> int:
        return len(self.samples) // (self._channels * self._encoding[1])

    def _number(self, start: int, size: int) -> int:
        return int.from_bytes(self.format_chunk[start : start + size], "little")

    def rate(self) -> int:
        return self._number(4, 4)

    def seconds(self) -> float:
        return self._length / self.rate()

    def decode(self, check_bytes: CheckBytes) -> list[Stretch]:
        tag, width = self._encoding
        count = self._length * self._channels
        check_bytes(4 * count)
        stored = np.frombuffer(self.samples, np.uint8, count * width)
        if width == 3:
            widened = np.zeros((count, 4), np.uint8)
            for byte in range(3):
                widened[:, byte + 1] = stored[byte::3]
            stored = widened
        elif tag == _FLOATS:
            stored = stored.copy()  # the file's bytes cannot be written to
        if tag in _TELEPHONE_CODECS:
            samples = _values_of_codes(_TELEPHONE_CODECS[tag]).take(stored)
        else:
            samples = as_floats(stored.view(_TYPES[tag, width]))
        return [Stretch(self.rate(), samples.reshape(-1, self._channels).T)]

    def with_finished_header(self) -> bytes:
        """Return the file with only these two chunks and their true sizes, for FFmpeg to decode."""
        format_chunk = self.format_chunk + bytes(len(self.format_chunk) % 2)
        chunks = struct.pack("<4s4sI", b"WAVE", b"fmt ", len(format_chunk)) + format_chunk
        chunks += struct.pack("<4sI", b"data", len(self.samples))
        return struct.pack("<4sI", b"RIFF", len(chunks) + len(self.samples)) + chunks + self.samples


@functools.cache
def _values_of_codes(codec: str) -> Waveform:
    """Return what FFmpeg makes of each byte, in a codec that has one byte for each sample."""
    import av

    decoder = new_decoder(codec)
    decoder.sample_rate, decoder.layout = 8000, av.AudioLayout("mono")
    return waveform_of(decoder.decode(av.Packet(bytes(range(256)))))[0]


def is_wav(data: bytes, start: int = 0) -> bool:
    return data.startswith((b"RIFF", b"RF64"), start) and data.startswith(b"WAVE", start + 8)


def wav_files(data: bytes, start: int) -> list[WavFile]:
    """Return the WAV file at `start`, and any that follow it."""
    files = []
    while is_wav(data, start):
        file, start = _read_chunks(data, start)
        files.append(file)
    return files


def _read_chunks(data: bytes, start: int) -> tuple[WavFile, int]:
    """Return the file at `start`, and where it ends."""
    place, chunks = start + 12, {}
    while not data.startswith(b"data", place):
        if not _is_chunk(data, place):
            raise DataError("it is damaged or cut off before its samples")
        size = _size_at(data, place)
        chunks[data[place : place + 4]] = data[place + 8 : place + 8 + size]
        place = _after_padding(data, place + 8 + size, size)
    if b"fmt " not in chunks:
        raise DataError("it has no format chunk before its samples")
    size, first = _size_at(data, place), place + 8
    if b"ds64" in chunks:  # RF64 keeps its sizes there
        size = int.from_bytes(chunks[b"ds64"][8:16], "little")
    check_size(size, len(data) - first)
    was_never_written = size == 0 and not _is_chunk(data, first)
    stop = len(data) if was_never_written else min(first + size, len(data))
    file = WavFile(chunks[b"fmt "], memoryview(data)[first:stop])
    return file, _after_last_chunk(
        data, _after_padding(data, stop, size), start + 8 + _size_at(data, start)
    )


def _after_last_chunk(data: bytes, place: int, declared_end: int) -> int:
    """Skip the chunks behind the samples. Much else there is an error, since it may be sound that the header omits."""
    while _is_chunk(data, place) and not is_wav(data, place):
        size = _size_at(data, place)
        place = _after_padding(data, place + 8 + size, size)
    is_declared = declared_end - place > _MOST_STRAY_BYTES  # damaged metadata
    if not (is_declared or is_wav(data, place) or data.startswith(_TAGS, place)):
        stray = len(data[place:].strip(b"\0"))
        if stray > _MOST_STRAY_BYTES:
            raise DataError(
                f"its header leaves out its last {stray:,} bytes, which may be sound. Write the file anew"
            )
    return place


def _size_at(data: bytes, place: int) -> int:
    return int.from_bytes(data[place + 4 : place + 8], "little")


def _is_chunk(data: bytes, place: int) -> bool:
    return bool(_CHUNK_NAME.match(data, place)) and place + 8 + _size_at(data, place) <= len(data)


def _after_padding(data: bytes, end: int, size: int) -> int:
    """Skip the byte that follows a chunk of odd size. Some writers leave it out."""
    return end + 1 if size % 2 and not _CHUNK_NAME.match(data, end) else end
