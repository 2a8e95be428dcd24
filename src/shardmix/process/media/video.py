"""The kind `video`: chooses frames by the options `frames` and `fps`, and converts them to RGB."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from shardmix.errors import DataError
from shardmix.process.context import DecodeContext
from shardmix.process.geometry.picture import Geometry, Picture, Pixels
from shardmix.process.geometry.resampling import resample_filtered
from shardmix.process.media.hdr import HDR_TRANSFERS, tone_map
from shardmix.process.media.video_frames import PacketWithoutFrame, VideoFrames
from shardmix.util.containers import frame_orientation, open_container, pixel_aspect, video_stream

_FULL_RANGE = 2  # FFmpeg's number for colours that use all of 0 to 255


def open_video(data: bytes, context: DecodeContext) -> Picture:
    """Open a video file, whose picture decodes to uint8 [T, 3, H, W].

    The first frame is decoded now, since only a frame has the true size and orientation.
    """
    container = open_container(data)
    stream = video_stream(container)
    if stream is None:
        raise DataError("it has no video")
    if stream.codec_context is None:
        raise DataError("FFmpeg has no decoder for its video")
    context.check_pixels(stream.codec_context.height, stream.codec_context.width)
    video = VideoFrames(container, stream)
    frame_count, first_frame, later_frames = _start_decoding(video, context)
    to_rgb = _rgb_converter(first_frame)
    transfer = stream.codec_context.color_trc

    def make_clip(length: int, frames: Iterator[Any], geometry: Geometry) -> Pixels:
        height, width = geometry.size
        context.check_bytes(length * 3 * height * width)
        clip = np.empty((length, 3, height, width), np.uint8)
        for target, frame in zip(clip, frames, strict=True):
            pixels = resample_filtered(to_rgb(frame), geometry, context.exact_resize)
            target[:] = tone_map(pixels, transfer) if transfer in HDR_TRANSFERS else pixels
        return clip

    def decode(geometry: Geometry) -> Pixels:
        try:
            return make_clip(frame_count, itertools.chain([first_frame], later_frames), geometry)
        except PacketWithoutFrame:
            video.recount()
            indices = _choose_frames(video, context)
            return make_clip(len(indices), video.decode(indices), geometry)

    size = (first_frame.height, first_frame.width)
    return Picture(size, frame_orientation(first_frame), decode, pixel_aspect=pixel_aspect(stream))


def _start_decoding(video: VideoFrames, context: DecodeContext) -> tuple[int, Any, Iterator[Any]]:
    """Return the number of chosen frames, the first one, and an iterator that decodes the rest."""
    indices = _choose_frames(video, context)
    frames = video.decode(indices)
    try:
        return len(indices), next(frames), frames
    except PacketWithoutFrame:
        video.recount()
        return _start_decoding(video, context)


def _choose_frames(video: VideoFrames, context: DecodeContext) -> list[int]:
    """Return the indices of the frames to decode. Too short a video is an error without `pad`."""
    wanted = context.kind.frames
    fps = context.kind.fps
    available = video.count_at_fps(fps) if fps else len(video.times)
    if wanted and wanted > available and not context.pads:
        at_fps = f" at {fps:g} fps" if fps else ""
        raise DataError(
            f"it is too short for frames: {wanted}, with {available}{at_fps}. Set pad: true to get "
            "the frames that it has and their number, or lower frames"
        )
    count = min(wanted or available, available)
    context.check_bytes(8 * count)  # for the indices themselves
    if fps:
        return video.indices_at_fps(fps, count)
    return np.linspace(0, available - 1, count).round().astype(int).tolist()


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
