"""The kind `video`: chooses frames by `frames`, `fps` and `stride`, and converts them to RGB."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from shardmix.errors import DataError
from shardmix.process.clips import Clip, OpenMedia
from shardmix.process.context import DecodeContext
from shardmix.process.geometry.picture import Geometry, Picture, Pixels, single_view
from shardmix.process.geometry.resampling import resample_filtered
from shardmix.process.media.hdr import HDR_TRANSFERS, tone_map
from shardmix.process.media.video_frames import PacketWithoutFrame, VideoFrames
from shardmix.util.arrays import Floats
from shardmix.util.containers import frame_orientation, open_container, pixel_aspect, video_stream

_FULL_RANGE = 2  # FFmpeg's number for colours that use all of 0 to 255
_FLOAT_ERROR = 1e-9
_RECOUNTS = 2  # the ways of counting frames that `VideoFrames.recount` goes through


class OpenVideo(OpenMedia):
    """A video file whose frames have been counted. A clip of it decodes to uint8 [T, 3, H, W]."""

    def __init__(self, data: bytes, context: DecodeContext) -> None:
        self.context = context
        self._video = VideoFrames(lambda: _open_stream(data, context), context.has_clips)
        self.seconds = self._video.seconds

    def steps_per_second(self) -> float:
        return 1 / self._video.seconds_per_frame

    def frame_times(self) -> Floats:
        return self._video.times

    def latest_start(self, seconds: Floats) -> Floats:
        return self.seconds - seconds + self._video.tolerance

    def seconds_of_frames(self, starts: Floats, is_alone: bool) -> Floats | None:
        kind = self.context.kind
        video = self._video
        if kind.frames and kind.fps:
            return np.full(len(starts), kind.frames / kind.fps)
        if not kind.frames or not (kind.stride or is_alone):
            return None
        count = kind.frames * (kind.stride or 1)
        firsts = video.shown_at(starts)
        lasts = np.minimum(firsts + count, len(video.times) - 1)
        beyond_the_end = (firsts + count - lasts) * video.seconds_per_frame
        seconds = video.times[lasts] + beyond_the_end - video.times[firsts]
        # At a constant rate all clips get one length, so that their sounds can be stacked.
        usual = count * video.seconds_per_frame
        return np.where(np.abs(seconds - usual) <= video.tolerance, usual, seconds)

    def cut(self, clip: Clip) -> Picture:
        return _open_clip(self._video, clip, self.context)


def _open_stream(data: bytes, context: DecodeContext) -> tuple[Any, Any]:
    """Return a file's container and its video track."""
    container = open_container(data)
    stream = video_stream(container)
    if stream is None:
        raise DataError("it has no video")
    if stream.codec_context is None:
        raise DataError("FFmpeg has no decoder for its video")
    context.check_pixels(stream.codec_context.height, stream.codec_context.width)
    return container, stream


def _open_clip(video: VideoFrames, clip: Clip, context: DecodeContext) -> Picture:
    """Decode a clip's first frame, since only a frame has the true size and orientation."""
    frame_count, first_frame, later_frames = _start_decoding(video, clip, context)
    stream = video.stream
    to_rgb = _rgb_converter(first_frame)
    transfer = stream.codec_context.color_trc

    def convert(length: int, frames: Iterator[Any], geometries: Sequence[Geometry]) -> list[Pixels]:
        shapes = [(length, 3, *geometry.size) for geometry in geometries]
        context.check_bytes(sum(map(math.prod, shapes)))
        views = [np.empty(shape, np.uint8) for shape in shapes]
        for number, frame in zip(range(length), frames, strict=True):
            rgb = to_rgb(frame)
            for view, geometry in zip(views, geometries):
                pixels = resample_filtered(rgb, geometry, context.exact_resize)
                view[number] = tone_map(pixels, transfer) if transfer in HDR_TRANSFERS else pixels
        return views

    def decode_views(geometries: Sequence[Geometry]) -> list[Pixels]:
        count, frames = frame_count, itertools.chain([first_frame], later_frames)
        for _ in range(_RECOUNTS):
            with contextlib.suppress(PacketWithoutFrame):
                return convert(count, frames, geometries)
            video.recount()
            indices = _choose_frames(video, clip, context)
            count, frames = len(indices), itertools.chain(video.decode(indices))
        return convert(count, frames, geometries)

    size = (first_frame.height, first_frame.width)
    return Picture(
        size,
        frame_orientation(first_frame),
        single_view(decode_views),
        pixel_aspect=pixel_aspect(stream),
        decode_views=decode_views,
    )


def _start_decoding(
    video: VideoFrames, clip: Clip, context: DecodeContext
) -> tuple[int, Any, Iterator[Any]]:
    """Return the number of chosen frames, the first one, and an iterator that decodes the rest."""
    indices = _choose_frames(video, clip, context)
    frames = video.decode(indices)
    try:
        return len(indices), next(frames), frames
    except PacketWithoutFrame:
        video.recount()
        return _start_decoding(video, clip, context)


def _choose_frames(video: VideoFrames, clip: Clip, context: DecodeContext) -> list[int]:
    """Return the indices of the frames to decode. Too short a video is an error without `pad`."""
    kind = context.kind
    if kind.fps:
        seconds = min(clip.seconds or math.inf, video.seconds - video.tolerance - clip.start)
        count = _count_frames(max(1, math.ceil(seconds * kind.fps - _FLOAT_ERROR)), context)
        return video.shown_at(clip.start + np.arange(count) / kind.fps).tolist()
    stored = _frames_within(video, clip)[:: kind.stride]
    count = _count_frames(len(stored), context)
    if kind.stride:
        return list(stored[:count])
    return (stored.start + np.linspace(0, len(stored) - 1, count).round().astype(int)).tolist()


def _frames_within(video: VideoFrames, clip: Clip) -> range:
    """Return the indices of a clip's frames, from the one that is on show at its start."""
    first = int(video.shown_at(np.array(clip.start))) if clip.start else 0
    if clip.seconds is None:
        return range(first, len(video.times))
    # Counting from the first frame's own time gives clips of one length as many frames each.
    start = max(video.times[first], clip.start - video.seconds_per_frame)
    stop = int(video.times.searchsorted(start + clip.seconds - video.tolerance))
    return range(first, max(first + 1, stop))


def _count_frames(available: int, context: DecodeContext) -> int:
    """Return how many of the frames that are available are taken."""
    kind = context.kind
    if kind.frames and kind.frames > available and not context.pads:
        spacing = f" at {kind.fps:g} fps" if kind.fps else ""
        spacing += f" at a stride of {kind.stride}" if kind.stride else ""
        raise DataError(
            f"it is too short for frames: {kind.frames}, with {available}{spacing}. Set pad: true "
            "to get the frames that it has and their number, or lower frames"
        )
    count = min(kind.frames or available, available)
    context.check_bytes(8 * count)  # for the indices themselves
    return count


def _rgb_converter(first_frame: Any) -> Callable[[Any], Pixels]:
    """Return a function that converts a frame to pixels [H, W, 3] at the first frame's size."""
    from av.video.reformatter import VideoReformatter

    components = first_frame.format.components
    if len(components) == 1 and components[0].bits >= 16:
        raise DataError(
            f"it has one channel of {components[0].bits} bits, as depth does, and the kind video "
            "keeps only 8. To get its values, give it a function in decode"
        )
    has_alpha = first_frame.format.has_palette or any(each.is_alpha for each in components)
    pixel_format = "rgba" if has_alpha else "rgb24"
    reformatter: Any = VideoReformatter()  # one for all frames, since setting it up is slow

    def to_rgb(frame: Any) -> Pixels:
        # PyAV 14 uses a frame's range and matrix only if exactly one of the two ranges is full.
        full_side = "src_color_range" if frame.color_range == _FULL_RANGE else "dst_color_range"
        converted = reformatter.reformat(
            frame, first_frame.width, first_frame.height, pixel_format, **{full_side: _FULL_RANGE}
        )
        pixels = converted.to_ndarray()
        return _blend_over_white(pixels) if has_alpha else pixels

    return to_rgb


def _blend_over_white(rgba: Pixels) -> Pixels:
    if rgba[..., 3].min() == 255:
        return rgba[..., :3]
    image = Image.fromarray(rgba)
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image))[..., :3]
