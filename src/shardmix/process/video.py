"""The kind `video`. Only the frames that are wanted are decoded, and those that they are predicted from."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmix.errors import DataError
from shardmix.process.context import DecodeContext
from shardmix.process.geometry import Geometry, Picture
from shardmix.process.resampling import Pixels, filtered
from shardmix.util.arrays import Floats
from shardmix.util.containers import open_container, packets_of

# From the signs in a display matrix to the EXIF orientation with the same effect.
_TURNS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_UNTIMED = ("avi", "asf", "h264", "hevc")  # formats that do not say when each frame is shown
_USUAL_FPS = 25


def video(data: bytes, context: DecodeContext) -> Picture:
    count, frames = _chosen_frames(data, context)
    first = next(frames)
    if first.format.components[0].bits > 8:
        context.warn("it has more than 8 bits, which are reduced to 8. To keep its values, use a function")

    def cut(geometry: Geometry) -> Pixels:
        context.check_bytes(count * 3 * geometry.size[0] * geometry.size[1])
        clip = np.empty((count, 3, *geometry.size), np.uint8)
        for place, frame in zip(clip, itertools.chain([first], frames), strict=True):
            pixels = frame.to_ndarray(format="rgb24", width=first.width, height=first.height)
            place[:] = filtered(pixels, geometry, context.exact_resize)
        return clip

    return Picture((first.height, first.width), _turn(first), cut)


def _chosen_frames(data: bytes, context: DecodeContext) -> tuple[int, Iterator[Any]]:
    """How many frames the kind's options choose, and those frames as they are decoded."""
    container = open_container(data)
    if not container.streams.video:
        raise DataError("it has no video")
    stream = max(container.streams.video, key=lambda own: own.frames)  # another may be a cover or a still
    decoder = stream.codec_context
    context.check_pixels(decoder.height, decoder.width)
    decoder.thread_count = 1  # the workers are the parallelism
    packets = list(itertools.dropwhile(lambda packet: not packet.is_keyframe, packets_of(container, stream)))
    if not packets:
        raise DataError("it has no key frame")
    frame_seconds = 1 / float(stream.average_rate or _USUAL_FPS)
    if container.format.name in _UNTIMED or any(packet.pts is None for packet in packets):
        times = np.arange(len(packets), dtype=np.float64) * frame_seconds
        if all(packet.dts is not None for packet in packets):  # these show where frames were dropped
            times = np.array(sorted(packet.dts - packets[0].dts for packet in packets)) * float(stream.time_base)
        numbers = _numbers(times, frame_seconds, context)
        return len(numbers), _in_order(stream, packets, numbers)
    # A stream that was cut from a longer one may start with frames that refer to what came before.
    stamps = np.array(
        sorted(packet.pts for packet in packets if not packet.is_discard and packet.pts >= packets[0].pts)
    )
    numbers = _numbers((stamps - stamps[0]) * float(stream.time_base), frame_seconds, context)
    return len(numbers), _by_stamps(stream, packets, stamps[numbers].tolist())


def _turn(frame: Any) -> int | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return _TURNS.get(tuple(np.sign(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]).tolist())) if matrix else None


def _numbers(times: Floats, frame_seconds: float, context: DecodeContext) -> list[int]:
    """The frames to take, of those that are shown at `times`. One may come several times."""
    frames, fps = context.kind.frames, context.kind.fps
    if fps is None:
        return np.linspace(0, len(times) - 1, frames or len(times)).round().astype(int).tolist()
    available = max(1, int(np.ceil((times[-1] + frame_seconds * 0.9) * fps)))
    if frames and frames > available:
        context.warn(
            "it is too short for its frames at its fps, so the last frame is repeated. Lower frames or raise fps"
        )
    context.check_bytes(8 * (frames or available))
    # Containers round their times, often to milliseconds.
    return (times.searchsorted(np.arange(frames or available) / fps + frame_seconds / 10, "right") - 1).tolist()


def _in_order(stream: Any, packets: list[Any], numbers: list[int]) -> Iterator[Any]:
    """Decode from the start, up to the last of some frames."""
    decoded = (frame for packet in [*packets, None] for frame in stream.decode(packet))
    frame, reached = None, -1
    for number in numbers:
        while reached < number:
            frame, reached = next(decoded, None), reached + 1
        if frame is None:
            raise DataError(f"its frame {number} cannot be decoded")
        yield frame


def _by_stamps(stream: Any, packets: list[Any], stamps: list[int]) -> Iterator[Any]:
    """Decode the frames with some time stamps, each from the key frame before it or from the last one wanted."""
    decoder, wanted, fed = stream.codec_context, set(stamps), 0
    keys = sorted((packet.pts, place) for place, packet in enumerate(packets) if packet.is_keyframe)

    def decoded_from(start: int) -> Iterator[Any]:
        nonlocal fed
        decoder.flush_buffers()
        for fed in range(start, len(packets)):
            decoder.skip_frame = "DEFAULT" if packets[fed].pts in wanted else "NONREF"
            yield from decoder.decode(packets[fed])
        yield from decoder.decode(None)

    frame, decoded = None, None
    for stamp in stamps:
        before = bisect.bisect_right(keys, (stamp, len(packets)))
        start = keys[before - 1][1] if before else 0
        if frame is None or frame.pts != stamp:
            if decoded is None or start > fed:
                decoded = decoded_from(start)
            frame = next((own for own in decoded if own.pts == stamp), None)
        if frame is None:
            raise DataError(f"its frame at {float(stamp * stream.time_base):.2f} s cannot be decoded")
        yield frame
