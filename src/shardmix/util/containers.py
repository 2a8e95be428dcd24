"""Opens audio and video files with FFmpeg, by way of PyAV, and picks their tracks and packets."""

import io
import itertools
from typing import Any

import numpy as np

from shardmix.errors import DataError

# Only formats that hold their own data are allowed. A playlist in a shard would make FFmpeg open
# other files and addresses.
_ALLOWED_FORMATS = (
    "mov,matroska,avi,flv,asf,mpeg,mpegts,ogg,gif,apng,h264,hevc,ivf,yuv4mpegpipe,"
    "aac,ac3,eac3,amr,mp3,wav,w64,flac,aiff,au,caf,nistsphere,voc,ircam"
)
_FORMATS_WITH_DURATION = ("mov", "matroska")  # their headers can be trusted to give it
_FORMATS_WITHOUT_PTS = ("avi", "asf", "h264", "hevc")  # they do not say when each frame is shown
_DURATION_TOLERANCE_SECONDS = 0.25
_RIFF_TOLERANCE_BYTES = 64  # some writers count a header's own bytes into a size
_RIFF_UNKNOWN_SIZE = 0x7F000000  # a writer to a pipe puts this or more into the header
# From the signs in a display matrix's rotation to the EXIF orientation with the same effect.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_MATROSKA_SIGNATURE = b"\x1aE\xdf\xa3"
_SIDEWAYS = (5, 6, 7, 8)
RESTART_SECONDS = 1  # time stamps that jump back further belong to another recording
RESTARTED_STAMPS = (
    "its time stamps start again, as in files that were joined end to end. Join them with a muxer"
)


class NoSound(DataError):
    """A file is intact, but has no sound track."""


def open_container(data: bytes, format_name: str | None = None) -> Any:
    """Open a file's bytes as a PyAV container. Without a `format_name`, FFmpeg probes for one."""
    import av

    is_avi = data.startswith(b"RIFF") and data.startswith(b"AVI ", 8)
    if is_avi:
        check_size(int.from_bytes(data[4:8], "little"), len(data))
    options = {"format_whitelist": _ALLOWED_FORMATS, "protocol_whitelist": "none"}
    return av.open(
        io.BytesIO(data), "r", format_name, container_options=options, metadata_errors="ignore"
    )


def is_usual_video(data: bytes) -> bool:
    """Tell whether a file starts as MP4, QuickTime, Matroska and WebM files do."""
    return data.startswith(b"ftyp", 4) or data.startswith(_MATROSKA_SIGNATURE)


def check_size(declared: int, present: int) -> None:
    """Raise `DataError` if a RIFF header declares more bytes than are present."""
    if present + _RIFF_TOLERANCE_BYTES < declared < _RIFF_UNKNOWN_SIZE:
        raise DataError(
            f"it is cut off: its header declares {declared:,} bytes, and it has {present:,}"
        )


def sound_stream(container: Any) -> Any:
    """Return the default audio track, or else the first."""
    if not container.streams.audio:
        raise (NoSound if container.streams.video else DataError)("it has no sound")
    return max(container.streams.audio, key=lambda stream: _has_disposition(stream, "default"))


def video_stream(container: Any) -> Any:
    """Return the default video track, or else the longest, or None if there is none.

    Cover art and still images are chosen only if the file has no other video track.
    """

    def preference(stream: Any) -> tuple[bool, bool, int]:
        return not is_still(stream), _has_disposition(stream, "default"), stream.frames

    return max(container.streams.video, key=preference, default=None)


def is_still(stream: Any) -> bool:
    """Return whether a video track is a single image, such as cover art."""
    return stream.frames == 1 or _has_disposition(stream, "attached_pic")


def _has_disposition(stream: Any, disposition: str) -> bool:
    import av

    return bool(stream.disposition & av.stream.Disposition[disposition])


def read_packets(container: Any) -> list[Any]:
    """Demux the packets of all tracks, without decoding them.

    Raises `DataError` if they end before the duration in the file's header.
    """
    packets = [packet for packet in container.demux() if packet.size]
    if container.duration and container.format.name.startswith(_FORMATS_WITH_DURATION):
        declared_seconds = container.duration / 1e6
        if not _reach(packets, declared_seconds - _DURATION_TOLERANCE_SECONDS):
            raise DataError("it is empty or cut off")
    return packets


def _reach(packets: list[Any], seconds: float) -> bool:
    """Tell whether any packet ends at a time or later, with one packet's duration as a margin."""
    ends = (
        float((packet.pts + 2 * (packet.duration or 0)) * packet.time_base)
        for packet in reversed(packets)
        if packet.pts is not None
    )
    return seconds <= 0 or any(end >= seconds for end in ends)


def packets_of(stream: Any, packets: list[Any]) -> list[Any]:
    """Return one track's packets. Raises `DataError` if it has none, or its last is incomplete."""
    stream_index = stream.index
    track_packets = [packet for packet in packets if packet.stream_index == stream_index]
    if not track_packets or track_packets[-1].is_corrupt:
        raise DataError("it is empty or cut off")
    return track_packets


def from_first_key_frame(packets: list[Any]) -> list[Any]:
    """Drop a video track's packets before its first key frame, since they cannot be decoded."""
    return list(itertools.dropwhile(lambda packet: not packet.is_keyframe, packets))


def shown_stamps(container: Any, packets: list[Any]) -> list[int] | None:
    """Return the sorted presentation time stamps (PTS) of a video, or None if the file has none.

    `packets` must start with a key frame. Frames that an edit list hides are left out. So are those
    that are shown before the key frame: the stream was then cut from a longer one, and they refer
    to frames that were cut away.
    """
    if container.format.name in _FORMATS_WITHOUT_PTS:
        return None
    if any(packet.pts is None for packet in packets):
        return None
    start = packets[0].pts
    return sorted(packet.pts for packet in packets if not packet.is_discard and packet.pts >= start)


def evenly_spaced_stamps(container: Any, stream: Any) -> range | None:
    """Return a video's presentation time stamps, if the header of an MP4 shows a constant rate.

    The header has only totals, so compare the result with the packets that are used.
    """
    has_totals = stream.frames and stream.duration and stream.start_time is not None
    if not (container.format.name.startswith("mov") and has_totals):
        return None
    ticks, rest = divmod(stream.duration, stream.frames)
    if rest or ticks * stream.time_base * (stream.average_rate or 0) != 1:
        return None
    return range(stream.start_time, stream.start_time + stream.duration, ticks)


def first_frame_seconds(container: Any, packets: list[Any]) -> float | None:
    """Return the time at which a file's video starts, or None if it has no moving picture.

    `packets` are those of all tracks.
    """
    stream = video_stream(container)
    if stream is None or is_still(stream):
        return None
    video_packets = [packet for packet in packets if packet.stream_index == stream.index]
    video_packets = from_first_key_frame(video_packets)
    if len(video_packets) < 2:
        return None
    stamps = shown_stamps(container, video_packets)
    key_frame = video_packets[0]
    if stamps:
        first_stamp = stamps[0]
    elif key_frame.pts is None or container.format.name in _FORMATS_WITHOUT_PTS:
        first_stamp = key_frame.dts
    else:  # MPEG files stamp only some frames
        first_stamp = key_frame.pts
    return None if first_stamp is None else float(first_stamp * stream.time_base)


def pixel_aspect(stream: Any) -> float:
    """Return a pixel's width over its height.

    An encoder that rounds a width notes a ratio such as 1280:1281. That counts as square.
    """
    aspect = float(stream.sample_aspect_ratio or 1)
    return 1 if abs(aspect - 1) < 0.01 else aspect


def frame_orientation(frame: Any) -> int | None:
    """Return the EXIF orientation that matches a frame's display matrix, if that turns it."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return None
    rotation = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]  # the top left of the 3 x 3 matrix
    return _ORIENTATIONS.get(tuple(np.sign(rotation).tolist()))


def upright_size(container: Any, stream: Any) -> tuple[int, int]:
    """Return a video's height and width as it is shown. Only its first frame tells them."""
    frame = next(container.decode(stream))
    height = frame.height
    width = max(1, round(frame.width * pixel_aspect(stream)))
    return (width, height) if frame_orientation(frame) in _SIDEWAYS else (height, width)


def video_seconds(container: Any, stream: Any) -> float:
    """Return a video track's duration, from the header if it can be trusted to have that."""
    if stream.duration and container.format.name.startswith(_FORMATS_WITH_DURATION):
        return float(stream.duration * stream.time_base)
    packets = from_first_key_frame(packets_of(stream, read_packets(container)))
    stamps = shown_stamps(container, packets)
    frame_seconds = 1 / (stream.average_rate or stream.guessed_rate)
    if not stamps:
        return float(len(packets) * frame_seconds)
    return float((stamps[-1] - stamps[0]) * stream.time_base + frame_seconds)
