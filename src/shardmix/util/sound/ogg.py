"""Checks the pages of an Ogg file, splits a chain of files into its links, and gives each its declared length.

FFmpeg alone skips damaged pages without an error, goes on into the next link only if that has the same format, and
ends a short Vorbis file at the wrong sample.
"""

import struct
import zlib
from typing import Any, NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.util.containers import open_container
from shardmix.util.sound.track import SoundTrack, TrackReader
from shardmix.util.sound.waveforms import CheckBytes, Recording, Stretch

_PAGE_HEADER = struct.Struct("<4sxBqIIIB")
_CHECKSUM = slice(22, 26)
_STARTS_A_TRACK = 2  # among a page's flags
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_VORBIS, _OPUS = b"\1vorbis", b"OpusHead"
_OPUS_RATES = (
    8000,
    12000,
    16000,
    24000,
    48000,
)  # it encodes at these, and counts and decodes at the last
_MOST_EXCESS_SECONDS = 0.5


class OggLink(NamedTuple):
    """One complete file of a chain. With one track of Vorbis or Opus, it is a `Recording`."""

    data: bytes
    tracks: int
    first_packet: bytes  # names the codec of the first track
    positions: list[int]  # the granule position of each page of sound: the samples up to its end

    def rate(self) -> int:
        """For Opus, that is the lowest of its rates that holds the sound which was encoded."""
        source_rate = int.from_bytes(
            self.first_packet[12:16], "little"
        )  # both codecs have it there
        if self.first_packet.startswith(_VORBIS):
            return source_rate
        return next((rate for rate in _OPUS_RATES if 0 < source_rate <= rate), _OPUS_RATES[-1])

    def seconds(self) -> float:
        with open_container(self.data, "ogg") as container:
            stream = container.streams.audio[0]
            packets = container.demux() if len(self.positions) == 1 else ()
            return self._length(stream, [packet for packet in packets if packet.size]) / stream.rate

    def decode(self, check_bytes: CheckBytes) -> list[Stretch]:
        import av

        with open_container(self.data, "ogg") as container:
            reader = TrackReader(container)
            length = self._length(reader.stream, reader.packets)
            reader.packets[-1] = av.Packet(
                bytes(reader.packets[-1])
            )  # without FFmpeg's note of where to end
            runs = reader.runs(check_bytes)
        last, excess = runs[-1], sum(run.length for run in runs) - length
        if excess > min(last.decoded, _MOST_EXCESS_SECONDS * last.rate):
            raise DataError("it has more sound than its pages declare. Write the file anew")
        check_bytes(4 * last.channels * length)
        last.trimmed = max(0, excess)
        stretches = [run.stretch() for run in runs]
        if excess < 0:  # a gap within its last page
            stretches.append(Stretch(last.rate, np.zeros((last.channels, -excess), np.float32)))
        return stretches

    def _length(self, stream: Any, packets: list[Any]) -> int:
        """Return the number of samples at the decoder's rate. It is a whole number at `rate` too.

        A piece of a longer stream does not count from zero. FFmpeg finds its start unless it has only one page, so
        `packets` are needed only then.
        """
        delay = (
            int.from_bytes(self.first_packet[10:12], "little")
            if self.first_packet.startswith(_OPUS)
            else 0
        )
        end = max(self.positions, default=0) - max(0, stream.start_time or 0)
        if len(self.positions) == 1 and packets:
            durations = [
                packet.duration or 0 for packet in packets[:-1]
            ]  # FFmpeg fits the last to the position
            if end - sum(durations) > _MOST_EXCESS_SECONDS * stream.rate:
                end = sum(durations) + max(durations, default=delay)
        length = max(0, end - delay)
        return length - length % (stream.rate // self.rate())


def ogg_recordings(data: bytes, start: int) -> list[Recording]:
    return [
        link
        if link.tracks == 1 and link.first_packet.startswith((_VORBIS, _OPUS))
        else SoundTrack(link.data, "ogg")
        for link in _links(data, start)
    ]


def _links(data: bytes, start: int) -> list[OggLink]:
    """Return the links from `start` on. Bytes behind the last page are ignored."""
    links: list[OggLink] = []
    positions: list[int] = []
    tracks, first_packet = 0, b""
    place, is_at_first_pages = start, True
    while (place := data.find(b"OggS\0", place)) >= 0:
        flags, position, body, end = _checked_page(data, place)
        if flags & _STARTS_A_TRACK and not is_at_first_pages:
            links.append(OggLink(data[start:place], tracks, first_packet, positions))
            start, tracks, positions = place, 0, []
        is_at_first_pages = bool(flags & _STARTS_A_TRACK)
        if is_at_first_pages:
            first_packet = first_packet if tracks else data[body:end]
            tracks += 1
        if position > 0:
            positions.append(position)
        place = end
    return [*links, OggLink(data[start:], tracks, first_packet, positions)]


def _checked_page(data: bytes, start: int) -> tuple[int, int, int, int]:
    """Return a page's flags, its granule position, and where its body starts and ends."""
    table = start + _PAGE_HEADER.size
    if table > len(data):
        raise DataError("it is cut off")
    _, flags, position, _, _, _, segments = _PAGE_HEADER.unpack_from(data, start)
    body = table + segments
    end = body + sum(data[table:body])
    if end > len(data):
        raise DataError("it is cut off")
    # Ogg's checksum is zlib's with the bits of each byte in the other order, and without zlib's two inversions.
    page = bytearray(data[start:end].translate(_REVERSED_BITS))
    stored, page[_CHECKSUM] = int.from_bytes(page[_CHECKSUM]), bytes(4)
    if zlib.crc32(page, 0xFFFFFFFF) ^ 0xFFFFFFFF != stored:
        raise DataError(f"it is damaged: the page at byte {start} has a wrong checksum")
    return flags, position, body, end
