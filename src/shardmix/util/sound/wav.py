"""Parses the RIFF chunks of a WAV file, and reads uncompressed samples without FFmpeg.

FFmpeg searches the samples of each WAV file for compressed streams, which takes many times longer
than reading them.
"""

import functools
import re
import struct
from typing import NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.util.containers import check_size
from shardmix.util.sound.waveforms import (
    SAMPLE_BYTES,
    CheckBytes,
    Parts,
    Segment,
    Waveform,
    as_floats,
    join_frames,
    new_decoder,
)

# Format tags.
_INTEGERS = 1
_FLOATS = 3
_A_LAW = 6
_MU_LAW = 7
_EXTENSIBLE = 0xFFFE  # the real tag then comes later in the format chunk

_G711_CODECS = {_A_LAW: "pcm_alaw", _MU_LAW: "pcm_mulaw"}
# By the format tag and the bytes of one sample. Samples of three bytes are widened to four.
_DTYPES = {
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
_CHUNK_HEADER_BYTES = 8  # a name and a size
_RIFF_HEADER_BYTES = 12
_METADATA_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_MAX_STRAY_BYTES = 1024


class WavFile(NamedTuple):
    """A WAV file's format chunk and stored samples. If it `is_uncompressed` it is a `Recording`."""

    format_chunk: bytes
    samples: memoryview

    @property
    def is_uncompressed(self) -> bool:
        return self._encoding in _DTYPES and self._channels > 0 and self.rate() > 0

    @property
    def _channels(self) -> int:
        return self._format_field(start=2, size=2)

    @property
    def _encoding(self) -> tuple[int, int]:
        """Return the format tag and the bytes of one sample, which are 0 if samples are padded."""
        tag = self._format_field(start=0, size=2)
        if tag == _EXTENSIBLE:
            tag = self._format_field(start=24, size=2)
        block_align = self._format_field(start=12, size=2)
        bits = self._format_field(start=14, size=2)
        width = (bits + 7) // 8
        is_padded = block_align > width * self._channels
        return tag, 0 if is_padded else width

    @property
    def _length(self) -> int:
        """Return the number of samples per channel."""
        _, width = self._encoding
        return len(self.samples) // (self._channels * width)

    def _format_field(self, start: int, size: int) -> int:
        return int.from_bytes(self.format_chunk[start : start + size], "little")

    def rate(self) -> int:
        return self._format_field(start=4, size=4)

    def seconds(self) -> float:
        return self._length / self.rate()

    def decode(self, check_bytes: CheckBytes) -> list[Segment]:
        check_bytes(SAMPLE_BYTES * self._length * self._channels)
        return [Segment(self.rate(), self._read(0, self._length))]

    def parts(self) -> Parts:
        return Parts(self.rate(), self._channels, self._length, self._read)

    def _read(self, first: int, stop: int) -> Waveform:
        tag, width = self._encoding
        count = (stop - first) * self._channels
        offset = first * self._channels * width
        stored = np.frombuffer(self.samples, np.uint8, count * width, offset)
        if width == 3:
            widened = np.zeros((count, 4), np.uint8)
            for byte in range(3):
                widened[:, byte + 1] = stored[byte::3]
            stored = widened
        elif tag == _FLOATS:
            stored = stored.copy()  # the file's bytes are read-only
        if tag in _G711_CODECS:
            samples = _g711_table(_G711_CODECS[tag]).take(stored)
        else:
            samples = as_floats(stored.view(_DTYPES[tag, width]))
        return samples.reshape(-1, self._channels).T

    def with_repaired_header(self) -> bytes:
        """Return a file of just the format and the samples, with true sizes, for FFmpeg to read."""
        format_chunk = self.format_chunk + bytes(len(self.format_chunk) % 2)
        chunks = struct.pack("<4s4sI", b"WAVE", b"fmt ", len(format_chunk)) + format_chunk
        chunks += struct.pack("<4sI", b"data", len(self.samples))
        riff_header = struct.pack("<4sI", b"RIFF", len(chunks) + len(self.samples))
        return riff_header + chunks + self.samples


@functools.cache
def _g711_table(codec: str) -> Waveform:
    """Return the sample that FFmpeg decodes from each of the 256 bytes of A-law or mu-law."""
    import av

    decoder = new_decoder(codec)
    decoder.sample_rate = 8000
    decoder.layout = av.AudioLayout("mono")
    return join_frames(decoder.decode(av.Packet(bytes(range(256)))))[0]


def is_wav(data: bytes, start: int = 0) -> bool:
    """Tell whether a WAV file begins at `start`."""
    return data.startswith((b"RIFF", b"RF64"), start) and data.startswith(b"WAVE", start + 8)


def wav_files(data: bytes, start: int) -> list[WavFile]:
    """Return the WAV file at `start`, and any that follow it."""
    files = []
    while is_wav(data, start):
        file, start = _read_file(data, start)
        files.append(file)
    return files


def _read_file(data: bytes, start: int) -> tuple[WavFile, int]:
    """Return the file at `start`, and the position of its end."""
    chunks = {}
    position = start + _RIFF_HEADER_BYTES
    while not data.startswith(b"data", position):
        if not _is_chunk(data, position):
            raise DataError("it is corrupt or cut off before its samples")
        name = data[position : position + 4]
        body = position + _CHUNK_HEADER_BYTES
        chunks[name] = data[body : body + _chunk_size(data, position)]
        position = _skip_chunk(data, position)
    if b"fmt " not in chunks:
        raise DataError("it has no format chunk before its samples")

    samples_start = position + _CHUNK_HEADER_BYTES
    size = _chunk_size(data, position)
    if b"ds64" in chunks:  # RF64 keeps its 64-bit sizes there
        size = int.from_bytes(chunks[b"ds64"][8:16], "little")
    check_size(size, len(data) - samples_start)
    size_is_missing = size == 0 and not _is_chunk(data, samples_start)
    samples_end = len(data) if size_is_missing else min(samples_start + size, len(data))
    file = WavFile(chunks[b"fmt "], memoryview(data)[samples_start:samples_end])

    position = _skip_padding(data, samples_end, size)
    declared_end = start + _CHUNK_HEADER_BYTES + _chunk_size(data, start)
    return file, _skip_trailing_chunks(data, position, declared_end)


def _skip_trailing_chunks(data: bytes, position: int, declared_end: int) -> int:
    """Return the position after the chunks that follow the samples.

    Many other bytes after those are an error, since they may be sound that the header omits.
    """
    while _is_chunk(data, position) and not is_wav(data, position):
        position = _skip_chunk(data, position)
    is_corrupt_metadata = declared_end - position > _MAX_STRAY_BYTES  # the header counts it
    if is_corrupt_metadata or is_wav(data, position) or data.startswith(_METADATA_TAGS, position):
        return position
    stray = len(data[position:].strip(b"\0"))
    if stray > _MAX_STRAY_BYTES:
        raise DataError(
            f"its header leaves out its last {stray:,} bytes, which may be sound. "
            "Write the file again"
        )
    return position


def _chunk_size(data: bytes, position: int) -> int:
    return int.from_bytes(data[position + 4 : position + 8], "little")


def _is_chunk(data: bytes, position: int) -> bool:
    """Tell whether a whole chunk with a printable name starts at `position`."""
    if not _CHUNK_NAME.match(data, position):
        return False
    return position + _CHUNK_HEADER_BYTES + _chunk_size(data, position) <= len(data)


def _skip_chunk(data: bytes, position: int) -> int:
    size = _chunk_size(data, position)
    return _skip_padding(data, position + _CHUNK_HEADER_BYTES + size, size)


def _skip_padding(data: bytes, end: int, size: int) -> int:
    """Skip the byte that follows a chunk of odd size. Some writers leave it out."""
    return end + 1 if size % 2 and not _CHUNK_NAME.match(data, end) else end
