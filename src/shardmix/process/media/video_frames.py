"""Decodes chosen frames of a video, and no others but those that they are predicted from."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardmix.errors import DataError
from shardmix.util.arrays import Floats, Ints
from shardmix.util.containers import (
    RESTART_SECONDS,
    RESTARTED_STAMPS,
    evenly_spaced_stamps,
    from_first_key_frame,
    packets_of,
    read_packets,
    shown_stamps,
)

_DEFAULT_FPS = 25
_CHECKED_PACKETS = 4
_REORDERED_FRAMES = 16  # the most that are decoded before one that is shown earlier


class PacketWithoutFrame(Exception):
    """The frames were counted without decoding them, and one has turned out not to be there."""


class VideoFrames:
    """Gives the frames of one video track by their index.

    To count the frames without decoding them, each packet is taken for one frame. That is rarely
    wrong: MPEG-4 has packets which say that the picture stays as it is, and VP8 has frames that are
    never shown. `decode` then raises `PacketWithoutFrame`. Call `recount`, and choose again.

    A clip from an MP4 file at a constant rate needs even less. The header counts the frames, and
    only the packets around the clip are read. If they disagree with it, the same steps follow.

    Args:
        open_stream: Opens the file anew, and returns its container and its video track.
        is_for_clip: False reads all packets at once, which also shows a file that is cut off.

    Attributes:
        stream: The video track.
        times: When each frame is shown, in seconds after the first.
        seconds_per_frame: How long a frame is shown, on average.
        seconds: When the last frame ends.
        tolerance: By how many seconds a frame's time may be off.
    """

    def __init__(self, open_stream: Callable[[], tuple[Any, Any]], is_for_clip: bool) -> None:
        self._open_stream = open_stream
        self._open()
        self._seconds_per_tick = float(self.stream.time_base)
        self.seconds_per_frame = 1 / float(self.stream.average_rate or _DEFAULT_FPS)
        self.tolerance = self.seconds_per_frame / 10  # containers round their times
        self._is_recounted = False
        self._packets: list[Any] = []  # of the whole track. It is empty while the header counts
        # The presentation timestamp (pts) of each frame, or None if the file has none.
        self._timestamps: Sequence[int] | None = None
        stamps = evenly_spaced_stamps(self._container, self.stream) if is_for_clip else None
        if stamps is None:
            self._count_packets()
        elif self._starts_with(stamps):
            self._timestamps = stamps
            ticks = np.arange(len(stamps), dtype=np.float64) * stamps.step
            self.times: Floats = ticks * self._seconds_per_tick
            self.seconds: float = len(stamps) * self.seconds_per_frame
        else:
            self._open()
            self._count_packets()

    def _starts_with(self, stamps: range) -> bool:
        """Read the first packets, and tell whether they start and go on as some timestamps do."""
        packets = list(itertools.islice(self._container.demux(self.stream), _CHECKED_PACKETS))
        if not all(packet.size and not packet.is_discard for packet in packets):
            return False
        steps = {later.dts - earlier.dts for earlier, later in itertools.pairwise(packets)}
        return packets[0].is_keyframe and packets[0].pts == stamps.start and steps == {stamps.step}

    def _open(self) -> None:
        self._container, self.stream = self._open_stream()
        self._decoder = self.stream.codec_context
        self._decoder.thread_count = 1  # the loader's workers already run in parallel

    def _count_packets(self) -> None:
        """Read all packets of the track, and take each for a frame."""
        container = self._container
        self._packets = from_first_key_frame(packets_of(self.stream, read_packets(container)))
        if not self._packets:
            raise DataError("it has no key frame")
        self._refuse_restarted_timestamps()
        self._timestamps = shown_stamps(container, self._packets)
        if self._timestamps is None:
            self.times = self._times_from_decoding_order()
            for index, packet in enumerate(self._packets):
                packet.pts = index  # so that each frame tells which packet it came from
        elif self._timestamps:
            self.times = self._seconds_after_first(self._timestamps)
        else:
            raise DataError("its edit list shows none of its frames")
        self.seconds = float(self.times[-1]) + self.seconds_per_frame

    def shown_at(self, moments: Floats) -> Ints:
        """Return the index of the frame that is on show at each moment."""
        return self.times.searchsorted(moments + self.tolerance, "right") - 1

    def decode(self, indices: list[int]) -> Iterator[Any]:
        """Yield the frames at some ascending indices, which may repeat."""
        timestamps = self._timestamps
        if isinstance(timestamps, range):
            return self._decode_around(timestamps, indices)
        if timestamps is None or self._is_recounted or len(set(timestamps)) < len(timestamps):
            return self._decode_sequentially(indices)
        return self._decode_by_seeking(self._packets, [timestamps[index] for index in indices])

    def recount(self) -> None:
        """Count the frames in the next surer way: by their packets, and then by decoding all."""
        if not self._packets:
            self._open()
            self._count_packets()
            return
        timestamps = sorted(frame.pts for frame in self._decode_packets(self._packets))
        if not timestamps:
            raise DataError("none of its frames can be decoded")
        if self._timestamps is None:  # each frame's pts is then the index of its packet
            times = self.times[timestamps]
            self.times = times - times[0]
        else:
            self.times = self._seconds_after_first(timestamps)
        self._is_recounted = True

    def _seconds_after_first(self, timestamps: Sequence[int]) -> Floats:
        return (np.array(timestamps) - timestamps[0]) * self._seconds_per_tick

    def _refuse_restarted_timestamps(self) -> None:
        shown = [packet for packet in self._packets if not packet.is_discard]
        timestamps = np.array([packet.dts for packet in shown if packet.dts is not None])
        if (np.diff(timestamps) * self._seconds_per_tick < -RESTART_SECONDS).any():
            raise DataError(RESTARTED_STAMPS)

    def _times_from_decoding_order(self) -> Floats:
        """Return the frames' times from the decoding timestamps, which show dropped frames too."""
        timestamps = [packet.dts for packet in self._packets]
        if None in timestamps:
            return np.arange(len(timestamps), dtype=np.float64) * self.seconds_per_frame
        return (np.sort(timestamps) - timestamps[0]) * self._seconds_per_tick

    def _decode_packets(self, packets: Iterable[Any]) -> Iterator[Any]:
        """Reset the decoder, and yield all frames of some packets."""
        self._decoder.flush_buffers()
        self._decoder.skip_frame = "DEFAULT"
        for packet in itertools.chain(packets, [None]):
            yield from self._frames_of(packet)

    def _frames_of(self, packet: Any) -> Iterator[Any]:
        """Give the decoder a packet, or None to flush it, and yield the frames that come out."""
        for frame in self._decoder.decode(packet):
            if self._timestamps and frame.pts is not None and frame.pts < self._timestamps[0]:
                continue  # it lies before the first frame that is shown
            if frame.is_corrupt:
                raise DataError("it is corrupt: a frame can be decoded only in part")
            yield frame

    def _decode_sequentially(self, indices: list[int]) -> Iterator[Any]:
        """Yield the frames at some indices, by decoding from the start up to the last of them."""
        last_index = indices[-1]
        packets_fed = 0
        frames_decoded = 0

        def needed_packets() -> Iterator[Any]:
            nonlocal packets_fed
            for packet in self._packets:
                if frames_decoded > last_index:
                    break
                packets_fed += 1
                yield packet

        repeats = Counter(indices)
        for frame in self._decode_packets(needed_packets()):
            yield from [frame] * repeats[frames_decoded]
            frames_decoded += 1
        if not self._is_recounted and frames_decoded != packets_fed:
            raise PacketWithoutFrame
        if frames_decoded <= last_index:
            raise DataError(f"its frame {last_index} cannot be decoded")

    def _decode_around(self, stamps: range, indices: list[int]) -> Iterator[Any]:
        """Yield the frames at some indices, by reading only the packets around them."""
        expected = stamps[indices[0] : indices[-1] + 1]
        # FFmpeg seeks by the order of decoding, and so may find a key frame that is shown too late.
        for margin in (0, _REORDERED_FRAMES * stamps.step):
            self._container.seek(max(stamps.start, expected.start - margin), stream=self.stream)
            packets = self._read_up_to(expected[-1])
            if packets and packets[0].is_keyframe and packets[0].pts <= expected.start:
                break
        else:
            raise PacketWithoutFrame
        found = [packet.pts for packet in packets if expected.start <= packet.pts <= expected[-1]]
        if sorted(found) != list(expected) or packets[-1].is_corrupt:
            raise PacketWithoutFrame
        yield from self._decode_by_seeking(packets, [stamps[index] for index in indices])

    def _read_up_to(self, timestamp: int) -> list[Any]:
        """Read the next packets, as long as one may be shown at or before a timestamp."""
        packets = []
        for packet in self._container.demux(self.stream):
            if not packet.size or packet.dts is None or packet.dts > timestamp:
                break
            packets.append(packet)
        return packets

    def _decode_by_seeking(self, packets: list[Any], timestamps: list[int]) -> Iterator[Any]:
        """Yield the frames with some timestamps, and skip ahead to key frames where that helps.

        The decoder also skips the unwanted frames that no other frame is predicted from.
        """
        wanted = set(timestamps)
        key_frames = sorted(
            (packet.pts, index) for index, packet in enumerate(packets) if packet.is_keyframe
        )
        last_fed = 0  # the index of the packet that the decoder got last

        def decode_from(start: int) -> Iterator[Any]:
            nonlocal last_fed
            self._decoder.flush_buffers()
            for index in range(start, len(packets)):
                last_fed = index
                packet = packets[index]
                self._decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                yield from self._frames_of(packet)
            yield from self._frames_of(None)

        def key_frame_before(timestamp: int) -> int:
            count = bisect.bisect_right(key_frames, (timestamp, len(packets)))
            return key_frames[count - 1][1] if count else 0

        frame = None
        frames = None
        for timestamp in timestamps:
            if frame is None or frame.pts != timestamp:
                start = key_frame_before(timestamp)
                if frames is None or start > last_fed:
                    frames = decode_from(start)
                frame = next((each for each in frames if each.pts == timestamp), None)
            if frame is None:
                raise PacketWithoutFrame
            yield frame
