"""Opens audio and video files with FFmpeg, which the package av brings along, and picks their tracks."""

import io
import itertools
from typing import Any

from shardmix.errors import DataError

# Only formats that hold their own data. A playlist in a shard would have FFmpeg open other files and addresses.
_FORMATS = (
    "mov,matroska,avi,flv,asf,mpeg,mpegts,ogg,gif,apng,h264,hevc,ivf,yuv4mpegpipe,"
    "aac,ac3,eac3,amr,mp3,wav,w64,flac,aiff,au,caf,nistsphere,voc,ircam"
)
_KNOW_THEIR_LENGTH = ("mov", "matroska")
_UNTIMED = ("avi", "asf", "h264", "hevc")  # formats that do not say when each frame is shown
_SLACK_SECONDS = 0.25
_SLACK_BYTES = 64  # some writers count a header's own bytes into a size
_UNKNOWN_SIZE = 0x7F000000  # and above: what writers to a pipe put into a RIFF header
RESTART_SECONDS = 1  # time stamps that go back further are those of another recording
RESTARTED_STAMPS = (
    "its time stamps start again, as in files that were joined end to end. Join them with a muxer"
)


def open_container(data: bytes, format_name: str | None = None) -> Any:
    """Open a file's bytes. Giving FFmpeg's name for their format spares it the guessing."""
    import av

    if data.startswith(b"RIFF") and data.startswith(b"AVI ", 8):
        check_size(int.from_bytes(data[4:8], "little"), len(data))
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    return av.open(
        io.BytesIO(data), "r", format_name, container_options=options, metadata_errors="ignore"
    )


def check_size(declared: int, present: int) -> None:
    """Raise if a RIFF header declares more bytes than are present."""
    if present + _SLACK_BYTES < declared < _UNKNOWN_SIZE:
        raise DataError(
            f"it is cut off: its header declares {declared:,} bytes, and it has {present:,}"
        )


def sound_stream(container: Any) -> Any:
    """Return the sound track that is marked as the default, or else the first."""
    if not container.streams.audio:
        raise DataError("it has no sound")
    return max(container.streams.audio, key=lambda stream: _is_marked(stream, "default"))


def video_stream(container: Any) -> Any:
    """Return the default video track, or else the longest. Covers and stills come last. None if there is no track."""

    def rank(stream: Any) -> tuple[bool, bool, int]:
        return not is_still(stream), _is_marked(stream, "default"), stream.frames

    return max(container.streams.video, key=rank, default=None)


def is_still(stream: Any) -> bool:
    return stream.frames == 1 or _is_marked(stream, "attached_pic")


def _is_marked(stream: Any, disposition: str) -> bool:
    import av

    return bool(stream.disposition & av.stream.Disposition[disposition])


def read_packets(container: Any) -> list[Any]:
    """Return all tracks' packets, still compressed. A file that ends before the time in its header is an error."""
    packets = [packet for packet in container.demux() if packet.size]
    if container.duration and container.format.name.startswith(_KNOW_THEIR_LENGTH):
        timed = (packet for packet in packets if packet.pts is not None)
        end = max(
            (
                float((packet.pts + 2 * (packet.duration or 0)) * packet.time_base)
                for packet in timed
            ),
            default=0,
        )
        if end + _SLACK_SECONDS < container.duration / 1e6:
            raise DataError("it is empty or cut off")
    return packets


def packets_of(stream: Any, packets: list[Any]) -> list[Any]:
    """Return one track's packets. It is an error if it has none, or if the last is incomplete."""
    index = stream.index
    found = [packet for packet in packets if packet.stream_index == index]
    if not found or found[-1].is_corrupt:
        raise DataError("it is empty or cut off")
    return found


def from_first_key_frame(packets: list[Any]) -> list[Any]:
    """Drop the packets of a video track that come before anything that can be decoded."""
    return list(itertools.dropwhile(lambda packet: not packet.is_keyframe, packets))


def shown_stamps(container: Any, packets: list[Any]) -> list[int] | None:
    """Return the time stamps of a video's frames in the order in which they are shown. None if the file has none.

    `packets` start with a key frame. Frames that an edit list hides are left out. So are those that are shown before
    the key frame: the stream was then cut from a longer one, and they refer to what came before.
    """
    if container.format.name in _UNTIMED or any(packet.pts is None for packet in packets):
        return None
    start = packets[0].pts
    return sorted(packet.pts for packet in packets if not packet.is_discard and packet.pts >= start)


def first_frame_seconds(container: Any, packets: list[Any]) -> float | None:
    """Return the time at which a file's video starts, from all tracks' packets. None if it has no moving picture."""
    stream = video_stream(container)
    if stream is None or is_still(stream):
        return None
    packets = from_first_key_frame(
        [packet for packet in packets if packet.stream_index == stream.index]
    )
    if len(packets) < 2:
        return None
    stamps = shown_stamps(container, packets)
    key_frame = packets[0]
    if stamps:
        first = stamps[0]
    elif key_frame.pts is None or container.format.name in _UNTIMED:
        first = key_frame.dts
    else:  # MPEG files stamp only some frames
        first = key_frame.pts
    return None if first is None else float(first * stream.time_base)
