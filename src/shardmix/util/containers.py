"""Opens audio and video files: with libsndfile, or with FFmpeg, which the package av brings along."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from shardmix.errors import DataError

# Only formats that hold their own data. A playlist in a shard would have FFmpeg open other files and addresses.
_FORMATS = "mov,matroska,avi,flv,asf,mpeg,mpegts,ogg,gif,apng,h264,hevc,ivf,yuv4mpegpipe,aac,ac3,amr,mp3,wav,flac"
_KNOW_THEIR_LENGTH = ("mov", "matroska", "flac")
_SLACK_SECONDS = 0.25


@contextlib.contextmanager
def sound_file(data: bytes) -> Iterator[Any]:
    """A plain sound file in libsndfile, which is the quicker, or None if FFmpeg has to read it.

    A fault of libsndfile within the block just ends it, so that FFmpeg may try.
    """
    import soundfile

    file = None
    with contextlib.suppress(soundfile.LibsndfileError):
        file = soundfile.SoundFile(io.BytesIO(data))
    with contextlib.suppress(soundfile.LibsndfileError), contextlib.nullcontext() if file is None else file:
        yield None if file is None or file.format == "MP3" else file  # it only guesses the length of an MP3


def open_container(data: bytes) -> Any:
    import av

    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    return av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore")


def packets_of(container: Any, stream: Any) -> list[Any]:
    """A stream's packets, still compressed. A file that ends before the time in its header is an error."""
    everything = [packet for packet in container.demux() if packet.size]
    own = [packet for packet in everything if packet.stream.index == stream.index]
    cut_off = not own or own[-1].is_corrupt
    if container.duration and container.format.name.startswith(_KNOW_THEIR_LENGTH) and not cut_off:
        timed = (packet for packet in everything if packet.pts is not None)
        end = max((float((packet.pts + 2 * (packet.duration or 0)) * packet.time_base) for packet in timed), default=0)
        cut_off = end + _SLACK_SECONDS < container.duration / 1e6
    if cut_off:
        raise DataError("it is empty or cut off")
    return own


def sound_seconds(data: bytes) -> float:
    """Return the length of a sound."""
    with sound_file(data) as file:
        if file is not None and file.frames < 2**62:
            return file.frames / file.samplerate
    with open_container(data) as container:
        stream = container.streams.audio[0]
        return float(sum(packet.duration or 0 for packet in packets_of(container, stream)) * stream.time_base)
