"""Decodes a part of a sound track after a seek, with the samples that a whole decoding has there.

After a seek, only a packet's timestamp says where its samples belong. So the track's first packets
are decoded as they always are, and their last frame is the *anchor*: it ties the timestamps to the
positions of samples, whatever the encoder's delay, the edit list and the video's start are.

Where timestamps cannot place a packet to the sample, the answer is None, and the caller decodes the
whole track. That also leaves it to the whole decoding to say what is wrong with a corrupt file.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardmix.errors import DataError
from shardmix.util.containers import is_still, sound_stream, video_stream
from shardmix.util.sound.track import ROUNDING_SECONDS, FrameRun, TrackReader
from shardmix.util.sound.waveforms import Parts, Waveform, join_frames

# The timestamps of these formats count samples. In those after them, they are a clock's readings.
_FORMATS_THAT_COUNT = ("flac", "ogg")
_PCM_FORMATS_THAT_COUNT = ("aiff", "au", "nistsphere", "w64", "caf")
_FORMATS_WITH_A_CLOCK = ("mov", "matroska")
_HEAD_PACKETS = 4  # an encoder's delay lies within so many
_HEAD_FRAMES = 2  # of video, from a key frame on
_REORDERED_FRAMES = 16  # the most that H.264 and HEVC decode before one that is shown earlier
_TAIL_PACKETS = 2
_UNSEEKABLE_FRAMES = 12
# A lossy decoder needs some sound before a part to reach the state that it would have had there.
_PRE_ROLL_SECONDS = 0.3
_HE_AAC_PRE_ROLL_SECONDS = 1  # the header of its high band comes only now and then
_OVERLAP_SECONDS = 0.1  # the frames of Vorbis and plain AAC depend only on the one before
_MISSING_SECONDS = 0.25  # a track that ends earlier than its header says may be cut off

_has_data = operator.attrgetter("size")  # an empty packet ends the file


class _Unplaceable(Exception):
    """The timestamps do not say exactly where some samples belong."""


def parts_of_track(
    open_file: Callable[[], Any], length_in: Callable[[Any], int] | None = None
) -> Parts | None:
    """Return the parts of a file's sound, or None if only a whole decoding gives them.

    Args:
        open_file: Returns the file as a new container.
        length_in: Returns the number of samples in such a container, if a header has it.
    """
    import av

    container = open_file()
    sound_stream(container)  # which raises if there is none
    with contextlib.suppress(_Unplaceable, DataError, av.FFmpegError):
        track = _SeekableTrack(container, open_file)
        length = length_in(container) if length_in else track.find_length()
        return Parts(track.rate, track.channels, length, track.read)
    return None


class _SeekableTrack:
    """A sound track whose first packets have been decoded. Positions count samples from zero."""

    def __init__(self, container: Any, open_file: Callable[[], Any]) -> None:
        self._open_file = open_file
        self._container = container
        self._stream = sound_stream(container)
        self._decoder = self._stream.codec_context
        if self._decoder is None:
            raise _Unplaceable
        name = container.format.name
        is_counted_pcm = name in _PCM_FORMATS_THAT_COUNT and self._decoder.name.startswith("pcm_")
        self._counts_samples = is_counted_pcm or name in _FORMATS_THAT_COUNT
        if not (self._counts_samples or name.startswith(_FORMATS_WITH_A_CLOCK)):
            raise _Unplaceable

        self._is_vorbis_in_ogg = name == "ogg" and self._decoder.name == "vorbis"

        self._unread: Iterator[Any] | None = container.demux()  # None after a seek
        self._reader = TrackReader(container, self._first_packets(self._unread))
        runs = self._reader.decode_start()
        if len(runs) > 1 or runs[0].frames[-1].pts is None:
            raise _Unplaceable
        [head] = runs
        self.rate = head.rate
        self.channels = head.channels
        self._head = head
        self._head_stop = head.leading_silence - head.trim_start + head.decoded
        anchor = head.frames[-1]
        self._anchor_stamp: int = self._restamped(anchor, self._reader.packets[-1]).pts
        self._anchor_position = self._head_stop - anchor.samples
        self._frame_samples: int = anchor.samples
        self._frame_format = _format_of(anchor)
        self._samples_per_tick = float(self._stream.time_base * self.rate)
        self._pre_roll = round(self._pre_roll_seconds() * self.rate)

    def _first_packets(self, packets: Iterator[Any]) -> list[Any]:
        """Read the packets of all tracks, until they show where the sound and the video start."""
        video = video_stream(self._container)
        video_index = None if video is None or is_still(video) else video.index
        sounds_lacking = _HEAD_PACKETS
        frames_lacking = 0 if video_index is None else _HEAD_FRAMES
        has_key_frame = False
        read = []
        for packet in packets:
            if not packet.size:  # the file has ended
                break
            read.append(packet)
            if packet.stream_index == video_index:
                if packet.is_keyframe and packet.is_discard:  # an edit list hides the first frames
                    frames_lacking = _REORDERED_FRAMES
                has_key_frame = has_key_frame or packet.is_keyframe
                frames_lacking -= has_key_frame and not packet.is_discard
            elif packet.stream_index == self._stream.index:
                sounds_lacking -= not packet.is_discard
            if sounds_lacking <= 0 and frames_lacking <= 0:
                return read
        raise _Unplaceable

    def _pre_roll_seconds(self) -> float:
        codec = self._decoder.codec
        if codec.lossless and not codec.lossy:
            return 0
        profile = self._decoder.profile or ""
        if self._decoder.name == "vorbis" or (self._decoder.name, profile) == ("aac", "LC"):
            return _OVERLAP_SECONDS
        return _HE_AAC_PRE_ROLL_SECONDS if "HE" in profile else _PRE_ROLL_SECONDS

    def find_length(self) -> int:
        """Return the number of samples in the whole track, by decoding its last packets."""
        stream = self._stream
        if stream.duration:
            last_stamp = (stream.start_time or 0) + stream.duration
        elif self._container.duration:
            last_stamp = self._container.duration / 1e6 / float(stream.time_base)
        else:
            raise _Unplaceable
        declared = self._rough_position(last_stamp)
        missing = _MISSING_SECONDS * self.rate
        tail = list(self._packets_from(declared - missing))[-_TAIL_PACKETS:]
        start, frames = self._decode_after_seek(iter(tail), stop=None)
        start_seconds = float(frames[0].pts * stream.time_base)
        samples = sum(frame.samples for frame in frames)
        run = FrameRun(self.rate, self.channels, start_seconds, decoded=samples)
        if stream.duration:
            self._reader.trim_mp4_padding(run, tail[-1])
        length = start + run.length
        if length < declared - (1 if self._counts_samples else missing) or tail[-1].is_corrupt:
            raise _Unplaceable
        return length

    def read(self, first: int, stop: int) -> Waveform | None:
        """Return the samples from `first` up to `stop`, or None. It may be called once."""
        import av

        with contextlib.suppress(_Unplaceable, av.FFmpegError):
            lead_in = self._pre_roll and self._pre_roll + 2 * self._frame_samples
            if first - lead_in > self._head_stop:
                start, frames = self._decode_after_seek(self._packets_from(first - lead_in), stop)
                if start > first - self._pre_roll // 2:
                    return None
            elif self._unread:
                start, frames = self._decode_from_start(self._unread, stop)
            else:  # a decoder that has been flushed does not start as a new one does
                return _SeekableTrack(self._open_file(), self._open_file).read(first, stop)
            waveform = join_frames(frames)[:, max(0, first - start) : max(0, stop - start)]
            if first < start:  # the sound begins after the video
                waveform = np.pad(waveform, ((0, 0), (min(start, stop) - first, 0)))
            if waveform.shape[1] == stop - first:
                return waveform
        return None

    def _decode_from_start(self, packets: Iterator[Any], stop: int) -> tuple[int, list[Any]]:
        """Go on after the first packets, with those of all tracks that follow them."""
        index = self._stream.index
        of_track = (packet for packet in packets if packet.stream_index == index and packet.size)
        frames = self._head.frames
        if stop > self._head_stop:
            decoded = self._frames_of(of_track)
            frames = frames + self._following_frames(decoded, self._head_stop, stop)
        return self._head_stop - self._head.decoded, frames

    def _packets_from(self, position: float) -> Iterator[Any]:
        """Seek, and return the packets from the last that starts at or before a position."""
        self._unread = None
        stream = self._stream
        stamp = round(
            self._anchor_stamp + (position - self._anchor_position) / self._samples_per_tick
        )
        self._seek_before(stamp)
        packets = itertools.takewhile(_has_data, self._container.demux(stream))
        earlier: list[Any] = []
        for packet in packets:
            if packet.pts is None:
                raise _Unplaceable
            if packet.pts > stamp:
                return itertools.chain(earlier, [packet], packets)
            earlier = [packet]
        return iter(earlier)

    def _seek_before(self, stamp: int) -> None:
        import av

        stream = self._stream
        if self._container.format.name.startswith("matroska"):
            # Its index lists only the video's key frames, and sound may be stored ahead of those.
            seconds = float(stamp * stream.time_base) - _MISSING_SECONDS
            self._container.seek(max(0, int(seconds * 1e6)))
            return
        try:
            self._container.seek(stamp, stream=stream)
        except av.FFmpegError:  # it cannot find the last frames of a FLAC file
            earlier = stamp - round(
                _UNSEEKABLE_FRAMES * self._frame_samples / self._samples_per_tick
            )
            self._container.seek(max(0, earlier), stream=stream)

    def _decode_after_seek(self, packets: Iterator[Any], stop: int | None) -> tuple[int, list[Any]]:
        """Decode packets up to a position, and return the first frame's position and all frames."""
        self._decoder.flush_buffers()
        decoded = self._frames_of(packets)
        if self._pre_roll:  # the first frame may lack a part, or come from the state before
            next(decoded, None)
        first = next(decoded, None)
        if first is None or first.pts is None:
            raise _Unplaceable
        start = self._position(first.pts)
        return start, self._following_frames(itertools.chain([first], decoded), start, stop)

    def _frames_of(self, packets: Iterator[Any]) -> Iterator[Any]:
        decode = self._decoder.decode
        if not self._is_vorbis_in_ogg:
            return itertools.chain.from_iterable(map(decode, packets))
        return (self._restamped(frame, packet) for packet in packets for frame in decode(packet))

    def _restamped(self, frame: Any, packet: Any) -> Any:
        """Correct a frame of Vorbis. Where its size changes, only its packet's end is right."""
        if self._is_vorbis_in_ogg and packet.pts is not None:
            frame.pts = packet.pts + (packet.duration or 0) - frame.samples
        return frame

    def _following_frames(self, decoded: Iterator[Any], start: int, stop: int | None) -> list[Any]:
        """Take frames up to a position, and check that they follow each other from `start` on."""
        frames = []
        end = start
        for frame in decoded:
            frames.append(frame)
            end += frame.samples
            if stop is not None and end >= stop:
                break
        if not frames or frames[-1].pts is None:
            raise _Unplaceable
        last = frames[-1]
        if self._position(last.pts) != end - last.samples:
            raise _Unplaceable
        if not _format_of(frames[0]) == _format_of(last) == self._frame_format:
            raise _Unplaceable
        return frames

    def _rough_position(self, stamp: float) -> float:
        return self._anchor_position + (stamp - self._anchor_stamp) * self._samples_per_tick

    def _position(self, stamp: int) -> int:
        """Return the position of a frame's first sample.

        A clock's reading is rounded, and may jitter. It counts only if it lies a whole number of
        frames after the anchor.
        """
        rough = self._rough_position(stamp)
        if self._counts_samples:
            return round(rough)
        frames = round((rough - self._anchor_position) / self._frame_samples)
        position = self._anchor_position + frames * self._frame_samples
        is_rounded = self._samples_per_tick > 1
        tolerance = ROUNDING_SECONDS * self.rate if is_rounded else 0.5
        if abs(position - rough) > tolerance or (is_rounded and self._decoder.name == "vorbis"):
            raise _Unplaceable  # the frames of Vorbis have several sizes
        return position


def _format_of(frame: Any) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name
