"""Decodes chosen frames of a video. Only those are decoded, and the frames that they are predicted from."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shardmix.errors import DataError
from shardmix.util.arrays import Floats
from shardmix.util.containers import (
    RESTART_SECONDS,
    RESTARTED_STAMPS,
    from_first_key_frame,
    packets_of,
    read_packets,
    shown_stamps,
)

_USUAL_FPS = 25


class PacketWithoutFrame(Exception):
    """The frames were counted by their packets, and one of those turned out to hold none."""


class VideoFrames:
    """The frames of one video track, by their number.

    Each packet is taken for one frame. That is wrong for a few: MPEG-4 has packets which say that the picture stays as
    it is, and VP8 has frames that are never shown. `decode` then raises `PacketWithoutFrame`, and `recount` helps.
    """

    def __init__(self, container: Any, stream: Any) -> None:
        self._decoder, self._tick = stream.codec_context, float(stream.time_base)
        self._decoder.thread_count = 1  # the workers are the parallelism
        self._packets = from_first_key_frame(packets_of(stream, read_packets(container)))
        if not self._packets:
            raise DataError("it has no key frame")
        self._refuse_restarted_stamps()
        self._stamps = shown_stamps(container, self._packets)
        self._is_recounted = False
        self._frame_seconds = 1 / float(stream.average_rate or _USUAL_FPS)
        if self._stamps is None:
            self.times = self._times_as_stored()
            for place, packet in enumerate(self._packets):
                packet.pts = place  # so that each frame tells which packet it came from
        elif self._stamps:
            self.times = (np.array(self._stamps) - self._stamps[0]) * self._tick
        else:
            raise DataError("its edit list shows none of its frames")
        self._end = self.times[-1] + 0.9 * self._frame_seconds

    def numbers_at(self, fps: float, count: int) -> list[int]:
        """Return the frame that is on show at each of the first `count` moments, with `fps` of them in a second."""
        moments = np.arange(count) / fps + self._frame_seconds / 10  # containers round their times
        return (self.times.searchsorted(moments, "right") - 1).tolist()

    def count_at(self, fps: float) -> int:
        """Return how many such moments there are before the video ends."""
        return max(1, int(np.ceil(self._end * fps)))

    def decode(self, numbers: list[int]) -> Iterator[Any]:
        """Yield the frames with some rising numbers. One may come several times."""
        if self._stamps is None or self._is_recounted or len(set(self._stamps)) < len(self._stamps):
            return self._in_order(numbers)
        return self._by_stamps([self._stamps[number] for number in numbers])

    def recount(self) -> None:
        """Decode the whole track, and keep the times of only those packets that give a frame."""
        stamps = sorted(frame.pts for frame in self._all_frames(self._packets))
        if not stamps:
            raise DataError("none of its frames can be decoded")
        if self._stamps is None:
            self.times = self.times[stamps] - self.times[stamps[0]]
        else:
            self.times = (np.array(stamps) - stamps[0]) * self._tick
        self._is_recounted = True

    def _refuse_restarted_stamps(self) -> None:
        stamps = np.array(
            [
                packet.dts
                for packet in self._packets
                if packet.dts is not None and not packet.is_discard
            ]
        )
        if (np.diff(stamps) * self._tick < -RESTART_SECONDS).any():
            raise DataError(RESTARTED_STAMPS)

    def _times_as_stored(self) -> Floats:
        stamps = [packet.dts for packet in self._packets]  # these show where frames were dropped
        if None in stamps:
            return np.arange(len(stamps), dtype=np.float64) * self._frame_seconds
        return (np.sort(stamps) - stamps[0]) * self._tick

    def _all_frames(self, packets: Iterable[Any]) -> Iterator[Any]:
        self._decoder.flush_buffers()
        self._decoder.skip_frame = "DEFAULT"
        for packet in itertools.chain(packets, [None]):
            yield from self._frames_of(packet)

    def _frames_of(self, packet: Any) -> Iterator[Any]:
        for frame in self._decoder.decode(packet):
            if self._stamps and frame.pts is not None and frame.pts < self._stamps[0]:
                continue
            if frame.is_corrupt:
                raise DataError("it is damaged: a frame can be decoded only in part")
            yield frame

    def _in_order(self, numbers: list[int]) -> Iterator[Any]:
        """Decode from the start, up to the last of some frames."""
        fed = decoded = 0

        def needed_packets() -> Iterator[Any]:
            nonlocal fed
            for packet in self._packets:
                if decoded > numbers[-1]:
                    break
                fed += 1
                yield packet

        uses = Counter(numbers)
        for frame in self._all_frames(needed_packets()):
            yield from [frame] * uses[decoded]
            decoded += 1
        if not self._is_recounted and decoded != fed:
            raise PacketWithoutFrame
        if decoded <= numbers[-1]:
            raise DataError(f"its frame {numbers[-1]} cannot be decoded")

    def _by_stamps(self, stamps: list[int]) -> Iterator[Any]:
        """Decode the frames with some time stamps, each from the key frame before it or from the last one wanted."""
        packets, wanted, fed = self._packets, set(stamps), 0
        keys = sorted(
            (packet.pts, place) for place, packet in enumerate(packets) if packet.is_keyframe
        )

        def decoded_from(start: int) -> Iterator[Any]:
            nonlocal fed
            self._decoder.flush_buffers()
            for fed in range(start, len(packets)):
                self._decoder.skip_frame = "DEFAULT" if packets[fed].pts in wanted else "NONREF"
                yield from self._frames_of(packets[fed])
            yield from self._frames_of(None)

        frame, decoded = None, None
        for stamp in stamps:
            before = bisect.bisect_right(keys, (stamp, len(packets)))
            start = keys[before - 1][1] if before else 0
            if frame is None or frame.pts != stamp:
                if decoded is None or start > fed:
                    decoded = decoded_from(start)
                frame = next((candidate for candidate in decoded if candidate.pts == stamp), None)
            if frame is None:
                raise PacketWithoutFrame
            yield frame
