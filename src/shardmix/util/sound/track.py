"""Decodes a file's sound track with FFmpeg, and aligns the samples with their timestamps.

In a video, time zero is the first frame. Sound that starts later gets silence in front, and sound
from before that frame is dropped. In any file, a gap in the timestamps becomes silence.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardmix.errors import DataError
from shardmix.util.containers import (
    RESTART_SECONDS,
    RESTARTED_STAMPS,
    first_frame_seconds,
    packets_of,
    read_packets,
    sound_stream,
)
from shardmix.util.sound.waveforms import (
    SAMPLE_BYTES,
    CheckBytes,
    Segment,
    configure_decoder,
    join_frames,
)

# In all other formats, FFmpeg makes the timestamps up.
_FORMATS_WITH_TIMESTAMPS = ("mov", "matroska", "mpeg", "flv", "asf", "avi", "ogg")
_FORMATS_WITH_SAMPLE_COUNT = ("aiff", "au", "nistsphere")
_JITTER_SECONDS = 0.04  # timestamps may be this far off before they count as a gap or an overlap
ROUNDING_SECONDS = 0.002  # many containers keep their times in milliseconds
_MAX_PADDING_SECONDS = 0.5
_EDGE_PACKETS = 4  # an encoder's delay and padding lie within so many packets of each end


def _no_limit(size: int) -> None:
    """Accept an allocation of any size."""


@dataclass
class FrameRun:
    """Decoded frames of one format that follow each other without a gap."""

    rate: int
    channels: int
    start: float | None  # the first frame's timestamp in seconds, if the file has timestamps
    frames: list[Any] = field(default_factory=list)
    # These four count samples.
    decoded: int = 0
    leading_silence: int = 0
    trim_start: int = 0
    trim_end: int = 0

    @property
    def length(self) -> int:
        """Return the number of samples after trimming, with the silence in front."""
        return self.leading_silence + max(0, self.decoded - self.trim_start - self.trim_end)

    def continues_at(self, time: float | None) -> bool:
        """Tell whether a frame that starts at `time` follows this run without a gap or overlap."""
        if time is None or self.start is None:
            return True
        return abs(self.start + self.decoded / self.rate - time) <= _JITTER_SECONDS

    def to_segment(self) -> Segment:
        """Join the frames, trim them, and put the silence in front."""
        stop = max(0, self.decoded - self.trim_end)
        waveform = join_frames(self.frames)[:, self.trim_start : stop]
        if self.leading_silence:
            waveform = np.pad(waveform, ((0, 0), (self.leading_silence, 0)))
        return Segment(self.rate, waveform)


class TrackReader:
    """Reads the packets of an open file's sound track. It can decode them once, into runs.

    Args:
        container: The open file.
        first_packets: Those of all tracks that have been read, if only the start is wanted.
    """

    def __init__(self, container: Any, first_packets: list[Any] | None = None) -> None:
        self.stream = sound_stream(container)
        self._format = container.format.name
        self._decoder = self.stream.codec_context
        # FFmpeg's G.726 decoder turns the G.721 and G.723 files of libsndfile into noise.
        if self._decoder is None or "g726" in self._decoder.name:
            raise DataError("FFmpeg has no decoder for its sound")
        configure_decoder(self._decoder)
        is_pcm = self._decoder.name.startswith("pcm_")
        self._is_counted_pcm = is_pcm and self._format in _FORMATS_WITH_SAMPLE_COUNT
        packets_of_all_tracks = first_packets or read_packets(container)
        self.packets = packets_of(self.stream, packets_of_all_tracks)
        self._video_start = first_frame_seconds(container, packets_of_all_tracks)
        self._seconds_per_tick = float(self.stream.time_base)

    def decode_runs(
        self, check_bytes: CheckBytes = _no_limit, keep_frames: bool = True
    ) -> list[FrameRun]:
        """Decode the whole track into runs that are aligned in time.

        Args:
            check_bytes: Called with the size of the sound as that grows.
            keep_frames: False to count the samples without keeping them.
        """
        import av

        packets = self.packets
        if self._is_counted_pcm:
            # FFmpeg cuts raw samples into very small packets, and one large one decodes faster.
            packets = [av.Packet(b"".join(packets))]
        runs = self._decode([*packets, None], check_bytes, keep_frames)
        self._align(runs)
        self._finish(runs[-1])
        check_bytes(sum(SAMPLE_BYTES * run.channels * run.length for run in runs))
        return runs

    def decode_start(self) -> list[FrameRun]:
        """Decode the first packets into aligned runs, and leave the decoder ready for the next."""
        runs = self._decode(self.packets, _no_limit, keep_frames=True)
        self._align(runs)
        return runs

    def measure_from_ends(self) -> list[FrameRun] | None:
        """Return runs of the right length, but decode only the track's first and last packets.

        The packets between those are counted by their timestamps. Return None unless these show
        that all of them have the same number of samples.
        """
        audible = [index for index, packet in enumerate(self.packets) if not packet.is_discard]
        if len(audible) <= 2 * _EDGE_PACKETS or self._is_counted_pcm:
            return self.decode_runs()
        head_stop = audible[_EDGE_PACKETS]
        tail_start = audible[-_EDGE_PACKETS]
        head = self.packets[:head_stop]
        middle = self.packets[head_stop:tail_start]
        tail = self.packets[tail_start:]
        if any(packet.pts is None for packet in self.packets[head_stop - 1 :]):
            return None
        if self._is_aac_with_several_rates():
            return None
        timestamps = [packet.pts for packet in (head[-1], *middle, tail[0])]

        # Decode the tail as if it followed the head directly.
        middle_ticks = tail[0].pts - middle[0].pts
        _shift_timestamps(tail, -middle_ticks)
        runs = self._decode([*head, *tail, None], _no_limit, keep_frames=True)
        _shift_timestamps(tail, middle_ticks)

        # The last packet of the head shows how many samples each one in the middle should have.
        run = runs[0]
        frames_of_last_packet = [frame for frame in run.frames if frame.pts == timestamps[0]]
        if len(runs) > 1 or len(frames_of_last_packet) != 1:
            return None
        packet_samples = frames_of_last_packet[0].samples
        times = (np.array(timestamps) - timestamps[0]) * self._seconds_per_tick
        expected_times = np.arange(len(times)) * packet_samples / run.rate
        if np.abs(times - expected_times).max() > ROUNDING_SECONDS:
            return None
        run.decoded += len(middle) * packet_samples
        self._align(runs)
        self._finish(run)
        return runs

    def _is_aac_with_several_rates(self) -> bool:
        """Tell whether raw AAC changes its rate, which its timestamps do not show.

        The third byte of each packet has the true rate.
        """
        return self._format == "aac" and len({memoryview(packet)[2] for packet in self.packets}) > 1

    def _decode(
        self, packets: list[Any], check_bytes: CheckBytes, keep_frames: bool
    ) -> list[FrameRun]:
        """Decode packets, and start a new run where the format changes or the timestamps jump.

        None in place of a packet flushes the decoder.
        """
        is_flac_in_ogg = self._format == "ogg" and self._decoder.name == "flac"
        has_timestamps = self._format.startswith(_FORMATS_WITH_TIMESTAMPS) and not is_flac_in_ogg
        runs: list[FrameRun] = []
        previous_format = None
        kept_bytes = 0
        for packet in packets:
            for frame in self._decoder.decode(packet):
                frame_format = (frame.sample_rate, frame.layout, frame.format.name)
                time = None
                if has_timestamps and frame.pts is not None:
                    time = frame.pts * self._seconds_per_tick
                if frame_format != previous_format or not runs[-1].continues_at(time):
                    runs.append(FrameRun(frame.sample_rate, frame.layout.nb_channels, time))
                previous_format = frame_format
                run = runs[-1]
                run.decoded += frame.samples
                if keep_frames:
                    run.frames.append(frame)
                    kept_bytes += SAMPLE_BYTES * run.channels * frame.samples
            check_bytes(kept_bytes)
        if not runs:
            raise DataError("it has no sound")
        return runs

    def _align(self, runs: list[FrameRun]) -> None:
        """Give each run the silence or the trimming that makes it start at its timestamp."""
        has_video = self._video_start is not None
        filled_until = self._video_start if has_video else runs[0].start  # in seconds
        previous_end = None
        for run in runs:
            if run.start is not None and filled_until is not None:
                restarts = previous_end is not None and run.start < previous_end - RESTART_SECONDS
                if restarts and has_video:
                    raise DataError(RESTARTED_STAMPS)
                gap = run.start - filled_until
                tolerance = ROUNDING_SECONDS if run is runs[0] else _JITTER_SECONDS
                if restarts:
                    filled_until = run.start
                elif gap > tolerance:
                    run.leading_silence = round(gap * run.rate)
                elif has_video and -gap > tolerance:
                    run.trim_start = round(-gap * run.rate)
                previous_end = run.start + run.decoded / run.rate
            if filled_until is not None:
                filled_until += run.length / run.rate

    def _finish(self, last: FrameRun) -> None:
        """Hold the track's last run against the end that the file declares."""
        if self.stream.duration:
            self._check_sample_count(last)
            self.trim_mp4_padding(last, self.packets[-1])

    def _check_sample_count(self, last: FrameRun) -> None:
        """Raise if raw samples stop before the count in the file's header."""
        declared = self.stream.duration
        if self._is_counted_pcm and last.decoded + 1 < declared:
            raise DataError(f"it is cut off: it has {last.decoded:,} of its {declared:,} samples")

    def trim_mp4_padding(self, last: FrameRun, packet: Any) -> None:
        """Trim what lies after the end that an MP4 file declares, given its last run and packet."""
        stream = self.stream
        if not self._format.startswith("mov") or last.start is None or packet.pts is None:
            return
        end = ((stream.start_time or 0) + stream.duration) * self._seconds_per_tick
        end_of_packets = (packet.pts + (packet.duration or 0)) * self._seconds_per_tick
        if abs(end - end_of_packets) < ROUNDING_SECONDS:
            end = end_of_packets  # which is more precise than the edit list
        excess = last.start + last.decoded / last.rate - end
        is_rounding = self._decoder.codec.lossless and excess < ROUNDING_SECONDS
        if 0 < excess < _MAX_PADDING_SECONDS and not is_rounding:
            last.trim_end = round(excess * last.rate)


def _shift_timestamps(packets: list[Any], ticks: int) -> None:
    for packet in packets:
        packet.pts += ticks
