"""Verifies the pages of an Ogg file, splits a chained file into links, and gives each its length.

FFmpeg alone skips corrupt pages without an error, continues into the next link only if that has
the same format, and ends a short Vorbis file at the wrong sample.
"""

import struct
import zlib
from typing import Any, NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.util.containers import open_container
from shardmix.util.sound.any_format import SoundTrack
from shardmix.util.sound.seeking import parts_of_track
from shardmix.util.sound.track import TrackReader
from shardmix.util.sound.waveforms import SAMPLE_BYTES, CheckBytes, Parts, Recording, Segment

_PAGE_HEADER = struct.Struct("<4sxBqIIIB")
_CHECKSUM = slice(22, 26)  # within a page
_BEGINNING_OF_STREAM = 2  # the flag of a track's first page
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_VORBIS = b"\1vorbis"
_OPUS = b"OpusHead"
# Opus encodes at one of these rates, but always counts and decodes at the last.
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
_MAX_EXCESS_SECONDS = 0.5


class OggLink(NamedTuple):
    """One complete file in a chain. With one track of Vorbis or Opus, it is a `Recording`."""

    data: bytes
    tracks: int
    first_packet: bytes  # the first track's identification header, which names its codec
    granule_positions: list[int]  # for each page of sound, the number of samples up to its end

    def rate(self) -> int:
        """Return the sample rate. For Opus, that is its lowest rate at or above the source's."""
        # The headers of both codecs have the source's rate at the same position.
        source_rate = int.from_bytes(self.first_packet[12:16], "little")
        if self.first_packet.startswith(_VORBIS):
            return source_rate
        return next((rate for rate in _OPUS_RATES if 0 < source_rate <= rate), _OPUS_RATES[-1])

    def seconds(self) -> float:
        with open_container(self.data, "ogg") as container:
            stream = container.streams.audio[0]
            packets = []
            if len(self.granule_positions) == 1:
                packets = [packet for packet in container.demux() if packet.size]
            return self._declared_length(stream, packets) / stream.rate

    def decode(self, check_bytes: CheckBytes) -> list[Segment]:
        import av

        with open_container(self.data, "ogg") as container:
            reader = TrackReader(container)
            length = self._declared_length(reader.stream, reader.packets)
            # A copy of the last packet lacks FFmpeg's side data, which says where to trim it.
            reader.packets[-1] = av.Packet(bytes(reader.packets[-1]))
            runs = reader.decode_runs(check_bytes)
        last = runs[-1]
        excess = sum(run.length for run in runs) - length
        if excess > min(last.decoded, _MAX_EXCESS_SECONDS * last.rate):
            raise DataError("it has more sound than its pages declare. Write the file again")
        check_bytes(SAMPLE_BYTES * last.channels * length)
        last.trim_end = max(0, excess)
        segments = [run.to_segment() for run in runs]
        if excess < 0:  # there is a gap within the last page
            silence = np.zeros((last.channels, -excess), np.float32)
            segments.append(Segment(last.rate, silence))
        return segments

    def parts(self) -> Parts | None:
        if len(self.granule_positions) < 2:
            return None
        return parts_of_track(
            lambda: open_container(self.data, "ogg"),
            lambda container: self._declared_length(container.streams.audio[0], []),
        )

    def _declared_length(self, stream: Any, packets: list[Any]) -> int:
        """Return the number of samples at the decoder's rate. It is a whole number at `rate` too.

        An excerpt of a longer stream does not count its samples from zero. FFmpeg finds its start
        unless it has only one page, so `packets` are needed only in that case.
        """
        pre_skip = 0  # the samples that Opus decodes before the sound starts
        if self.first_packet.startswith(_OPUS):
            pre_skip = int.from_bytes(self.first_packet[10:12], "little")
        end = max(self.granule_positions, default=0) - max(0, stream.start_time or 0)
        if len(self.granule_positions) == 1 and packets:
            # The last duration tells nothing, since FFmpeg fits it to the granule position.
            durations = [packet.duration or 0 for packet in packets[:-1]]
            if end - sum(durations) > _MAX_EXCESS_SECONDS * stream.rate:
                end = sum(durations) + max(durations, default=pre_skip)
        length = max(0, end - pre_skip)
        return length - length % (stream.rate // self.rate())


def ogg_recordings(data: bytes, start: int, verify: bool = True) -> list[Recording]:
    """Return a recording for each link of the Ogg file at `start`, and `verify` its checksums."""
    recordings: list[Recording] = []
    for link in _split_into_links(data, start, verify):
        if link.tracks == 1 and link.first_packet.startswith((_VORBIS, _OPUS)):
            recordings.append(link)
        else:
            recordings.append(SoundTrack(link.data, "ogg"))
    return recordings


def _split_into_links(data: bytes, start: int, verify: bool) -> list[OggLink]:
    """Return the links from `start` on. Bytes after the last page are ignored.

    A link begins with the first pages of all its tracks. Any later first page begins a new link.
    """
    links: list[OggLink] = []
    granule_positions: list[int] = []
    tracks = 0
    first_packet = b""
    is_in_first_pages = True
    position = start
    while (position := data.find(b"OggS\0", position)) >= 0:
        starts_a_track, granule_position, body_start, end = _read_page(data, position)
        if verify:
            _verify_checksum(data, position, end)
        if starts_a_track and not is_in_first_pages:
            links.append(OggLink(data[start:position], tracks, first_packet, granule_positions))
            start = position
            tracks = 0
            granule_positions = []
        is_in_first_pages = starts_a_track
        if starts_a_track:
            if tracks == 0:
                first_packet = data[body_start:end]
            tracks += 1
        if granule_position > 0:
            granule_positions.append(granule_position)
        position = end
    return [*links, OggLink(data[start:], tracks, first_packet, granule_positions)]


def _read_page(data: bytes, start: int) -> tuple[bool, int, int, int]:
    """Return whether a page starts a track, its granule position, its body's start and its end."""
    table_start = start + _PAGE_HEADER.size  # of the table with the size of each segment
    if table_start > len(data):
        raise DataError("it is cut off")
    _, flags, granule_position, _, _, _, segment_count = _PAGE_HEADER.unpack_from(data, start)
    body_start = table_start + segment_count
    end = body_start + sum(data[table_start:body_start])
    if end > len(data):
        raise DataError("it is cut off")
    return bool(flags & _BEGINNING_OF_STREAM), granule_position, body_start, end


def _verify_checksum(data: bytes, start: int, end: int) -> None:
    # Ogg's CRC-32 is zlib's with the bits of each byte reversed, and without zlib's two inversions.
    page = bytearray(data[start:end].translate(_REVERSED_BITS))
    stored_checksum = int.from_bytes(page[_CHECKSUM])
    page[_CHECKSUM] = bytes(4)
    if zlib.crc32(page, 0xFFFFFFFF) ^ 0xFFFFFFFF != stored_checksum:
        raise DataError(f"it is corrupt: the page at byte {start} has a wrong checksum")
