"""Decodes a file's sound track with FFmpeg, and puts each sample at its time.

In a video, time zero is the first frame: sound that starts later gets silence in front, and sound from before it is
left out. A gap in the time stamps becomes silence in any file.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardmix.errors import DataError
from shardmix.util.containers import (
    RESTART_SECONDS,
    RESTARTED_STAMPS,
    first_frame_seconds,
    open_container,
    packets_of,
    read_packets,
    sound_stream,
)
from shardmix.util.sound.waveforms import CheckBytes, Stretch, set_up, waveform_of

_STAMPED = (
    "mov",
    "matroska",
    "mpeg",
    "flv",
    "asf",
    "avi",
    "ogg",
)  # in other formats FFmpeg makes the stamps up
_COUNT_THEIR_SAMPLES = ("aiff", "au", "nistsphere")
_JITTER_SECONDS = 0.04  # by which stamps may stray before they count as a gap or an overlap
_ROUNDING_SECONDS = 0.002  # many containers keep their times in milliseconds
_MOST_PADDING_SECONDS = 0.5
_EDGE_PACKETS = 4  # at each end. An encoder's delay and padding lie within them


@dataclass
class Run:
    """Decoded frames of one format that follow each other without a gap."""

    rate: int
    channels: int
    start: float | None  # by its first time stamp, in seconds
    frames: list[Any] = field(default_factory=list)
    decoded: int = 0  # samples
    silence: int = 0  # samples to put in front
    skipped: int = 0  # samples to leave out at its start
    trimmed: int = 0  # and at its end

    @property
    def length(self) -> int:
        return self.silence + max(0, self.decoded - self.skipped - self.trimmed)

    def goes_on_at(self, time: float | None) -> bool:
        return (
            time is None
            or self.start is None
            or abs(self.start + self.decoded / self.rate - time) <= _JITTER_SECONDS
        )

    def stretch(self) -> Stretch:
        waveform = waveform_of(self.frames)[:, self.skipped : max(0, self.decoded - self.trimmed)]
        return Stretch(
            self.rate, np.pad(waveform, ((0, 0), (self.silence, 0))) if self.silence else waveform
        )


class SoundTrack:
    """The default sound track of any file that FFmpeg reads, as a `Recording`."""

    def __init__(self, data: bytes, format_name: str | None = None) -> None:
        self._data, self._format_name = data, format_name

    def rate(self) -> int:
        with open_container(self._data, self._format_name) as container:
            for frame in container.decode(
                sound_stream(container)
            ):  # a header may give another rate than the frames
                return frame.sample_rate
        raise DataError("it has no sound")

    def seconds(self) -> float:
        with open_container(self._data, self._format_name) as container:
            runs = TrackReader(container).runs_from_its_ends()
        if runs is None:
            with open_container(self._data, self._format_name) as container:
                runs = TrackReader(container).runs(keep_frames=False)
        rates = sorted({run.rate for run in runs})
        return sum(sum(run.length for run in runs if run.rate == rate) / rate for rate in rates)

    def decode(self, check_bytes: CheckBytes) -> list[Stretch]:
        with open_container(self._data, self._format_name) as container:
            return [run.stretch() for run in TrackReader(container).runs(check_bytes)]


class TrackReader:
    """Reads the packets of an open file's sound track, and decodes them once, into runs that are placed in time."""

    def __init__(self, container: Any) -> None:
        self.stream = sound_stream(container)
        self._decoder, self._format = self.stream.codec_context, container.format.name
        if (
            self._decoder is None or "g726" in self._decoder.name
        ):  # it gives noise for libsndfile's G.721 and G.723
            raise DataError("FFmpeg has no decoder for its sound")
        set_up(self._decoder)
        self._counts_its_samples = (
            self._format in _COUNT_THEIR_SAMPLES and self._decoder.name.startswith("pcm_")
        )
        everything = read_packets(container)
        self.packets = packets_of(self.stream, everything)
        self._first_frame = first_frame_seconds(container, everything)
        self._tick = float(self.stream.time_base)

    def runs(
        self, check_bytes: CheckBytes = lambda size: None, keep_frames: bool = True
    ) -> list[Run]:
        import av

        packets = self.packets
        if (
            self._counts_its_samples
        ):  # plain samples need no packets, and FFmpeg cuts them into very small ones
            packets = [av.Packet(b"".join(packets))]
        runs = self._decode(packets, check_bytes, keep_frames)
        self._place(runs)
        check_bytes(sum(4 * run.channels * run.length for run in runs))
        return runs

    def runs_from_its_ends(self) -> list[Run] | None:
        """Measure the track by decoding only its first and last packets. None unless all between have one length."""
        shown = [place for place, packet in enumerate(self.packets) if not packet.is_discard]
        if len(shown) <= 2 * _EDGE_PACKETS or self._counts_its_samples:
            return self.runs()
        first, last = shown[_EDGE_PACKETS], shown[-_EDGE_PACKETS]
        stamps = [packet.pts for packet in self.packets[first - 1 :]]
        if None in stamps or self._changes_its_rate_unstamped():
            return None
        left_out = stamps[last - first + 1] - stamps[1]
        tail = self.packets[last:]
        _move(tail, -left_out)
        runs = self._decode(self.packets[:first] + tail, lambda size: None, keep_frames=True)
        sizes = [frame.samples for frame in runs[0].frames if frame.pts == stamps[0]]
        if len(runs) > 1 or len(sizes) != 1:
            return None
        times = (np.array(stamps[: last - first + 2]) - stamps[0]) * self._tick
        if (
            np.abs(times - np.arange(len(times)) * sizes[0] / runs[0].rate).max()
            > _ROUNDING_SECONDS
        ):
            return None
        _move(tail, left_out)
        runs[0].decoded += (last - first) * sizes[0]
        self._place(runs)
        return runs

    def _changes_its_rate_unstamped(self) -> bool:
        """Raw AAC is stamped as if it kept its first rate. The third byte of each packet has the true one."""
        return self._format == "aac" and len({memoryview(packet)[2] for packet in self.packets}) > 1

    def _decode(self, packets: list[Any], check_bytes: CheckBytes, keep_frames: bool) -> list[Run]:
        """Start a new run wherever the format changes or the stamps jump."""
        is_stamped = self._format.startswith(_STAMPED) and (self._format, self._decoder.name) != (
            "ogg",
            "flac",
        )
        runs: list[Run] = []
        last_format, size = None, 0
        for packet in [*packets, None]:
            for frame in self._decoder.decode(packet):
                frame_format = frame.sample_rate, frame.layout, frame.format.name
                time = frame.pts * self._tick if is_stamped and frame.pts is not None else None
                if frame_format != last_format or not runs[-1].goes_on_at(time):
                    runs.append(Run(frame.sample_rate, frame.layout.nb_channels, time))
                last_format, run = frame_format, runs[-1]
                run.decoded += frame.samples
                if keep_frames:
                    run.frames.append(frame)
                    size += 4 * run.channels * frame.samples
            check_bytes(size)
        if not runs:
            raise DataError("it has no sound")
        return runs

    def _place(self, runs: list[Run]) -> None:
        """Set each run's silence, and what is left out of it."""
        has_frames = self._first_frame is not None
        time = self._first_frame if has_frames else runs[0].start  # up to which there is sound
        previous_end = None
        for run in runs:
            if run.start is not None and time is not None:
                restarts = previous_end is not None and run.start < previous_end - RESTART_SECONDS
                if restarts and has_frames:
                    raise DataError(RESTARTED_STAMPS)
                gap = run.start - time
                tolerance = _ROUNDING_SECONDS if run is runs[0] else _JITTER_SECONDS
                if restarts:
                    time = run.start
                elif gap > tolerance:
                    run.silence = round(gap * run.rate)
                elif has_frames and -gap > tolerance:
                    run.skipped = round(-gap * run.rate)
                previous_end = run.start + run.decoded / run.rate
            if time is not None:
                time += run.length / run.rate
        self._fit_to_declared_end(runs[-1])

    def _fit_to_declared_end(self, last: Run) -> None:
        """Remove the padding that an MP4 file declares, and notice plain samples that stop before their count."""
        stream, packet = self.stream, self.packets[-1]
        if not stream.duration:
            return
        if self._counts_its_samples and last.decoded + 1 < stream.duration:
            raise DataError(
                f"it is cut off: it has {last.decoded:,} of its {stream.duration:,} samples"
            )
        if self._format.startswith("mov") and last.start is not None and packet.pts is not None:
            end = ((stream.start_time or 0) + stream.duration) * self._tick
            packets_end = (packet.pts + (packet.duration or 0)) * self._tick
            if abs(end - packets_end) < _ROUNDING_SECONDS:  # an edit list is the less precise
                end = packets_end
            excess = last.start + last.decoded / last.rate - end
            is_rounding = self._decoder.codec.lossless and excess < _ROUNDING_SECONDS
            if 0 < excess < _MOST_PADDING_SECONDS and not is_rounding:
                last.trimmed = round(excess * last.rate)


def _move(packets: list[Any], ticks: int) -> None:
    for packet in packets:
        packet.pts += ticks
