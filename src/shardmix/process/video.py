"""The kind `video`: chooses frames by its options, and makes them RGB of 8 bits."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from shardmix.errors import DataError
from shardmix.process import hdr
from shardmix.process.context import DecodeContext
from shardmix.process.geometry import Geometry, Picture
from shardmix.process.resampling import Pixels, filtered
from shardmix.process.video_frames import PacketWithoutFrame, VideoFrames
from shardmix.util.containers import open_container, video_stream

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
_FULL_RANGE = 2  # as FFmpeg numbers it


def video(data: bytes, context: DecodeContext) -> Picture:
    container = open_container(data)
    stream = video_stream(container)
    if stream is None:
        raise DataError("it has no video")
    if stream.codec_context is None:
        raise DataError("FFmpeg has no decoder for its video")
    context.check_pixels(stream.codec_context.height, stream.codec_context.width)
    frames = VideoFrames(container, stream)
    count, first, others = _start_decoding(frames, context)
    to_rgb, transfer = _converter(first), stream.codec_context.color_trc

    def clip_of(length: int, decoded: Iterator[Any], geometry: Geometry) -> Pixels:
        context.check_bytes(length * 3 * geometry.size[0] * geometry.size[1])
        clip = np.empty((length, 3, *geometry.size), np.uint8)
        for place, frame in zip(clip, decoded, strict=True):
            pixels = filtered(to_rgb(frame), geometry, context.exact_resize)
            place[:] = (
                hdr.tone_mapped(pixels, transfer) if transfer in (hdr.PQ, hdr.HLG) else pixels
            )
        return clip

    def cut(geometry: Geometry) -> Pixels:
        try:
            return clip_of(count, itertools.chain([first], others), geometry)
        except PacketWithoutFrame:
            frames.recount()
            numbers = _chosen_numbers(frames, context)
            return clip_of(len(numbers), frames.decode(numbers), geometry)

    return Picture(
        (first.height, first.width), _turn(first), cut, pixel_aspect=_pixel_aspect(stream)
    )


def _start_decoding(frames: VideoFrames, context: DecodeContext) -> tuple[int, Any, Iterator[Any]]:
    """Return how many frames are chosen, the first of them, and the others as they are decoded."""
    numbers = _chosen_numbers(frames, context)
    decoded = frames.decode(numbers)
    try:
        return len(numbers), next(decoded), decoded
    except PacketWithoutFrame:
        frames.recount()
        return _start_decoding(frames, context)


def _chosen_numbers(frames: VideoFrames, context: DecodeContext) -> list[int]:
    """Return the frames that the kind's options choose. A video that has too few gives those only under `pad`."""
    wanted, fps = context.kind.frames, context.kind.fps
    available = frames.count_at(fps) if fps else len(frames.times)
    if wanted and wanted > available and not context.pads:
        at_fps = f" at {fps:g} fps" if fps else ""
        raise DataError(
            f"it is too short for frames: {wanted}, with {available}{at_fps}. Set pad: true to get the frames that it "
            "has and their number, or lower frames"
        )
    count = min(wanted or available, available)
    context.check_bytes(8 * count)
    if fps:
        return frames.numbers_at(fps, count)
    return np.linspace(0, available - 1, count).round().astype(int).tolist()


def _converter(first: Any) -> Callable[[Any], Pixels]:
    """Return a function from a frame to pixels [H, W, 3] at the size of the first frame."""
    from av.video.reformatter import VideoReformatter

    components = first.format.components
    if len(components) == 1 and components[0].bits >= 16:
        raise DataError(
            f"it has one channel of {components[0].bits} bits, as depth does, and the kind video keeps only 8. To get "
            "its values, give it a function in decode"
        )
    has_alpha = first.format.has_palette or any(component.is_alpha for component in components)
    pixel_format = "rgba" if has_alpha else "rgb24"
    reformatter: Any = VideoReformatter()  # one for all frames, since setting it up takes long

    def to_rgb(frame: Any) -> Pixels:
        # av 14 heeds a frame's range and matrix only if exactly one of the two ranges is named as full.
        full_range = {
            "src_color_range"
            if frame.color_range == _FULL_RANGE
            else "dst_color_range": _FULL_RANGE
        }
        converted = reformatter.reformat(
            frame, first.width, first.height, pixel_format, **full_range
        )
        pixels = converted.to_ndarray()
        return _over_white(pixels) if has_alpha else pixels

    return to_rgb


def _over_white(pixels: Pixels) -> Pixels:
    if pixels[..., 3].min() == 255:
        return pixels[..., :3]
    image = Image.fromarray(pixels)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


def _pixel_aspect(stream: Any) -> float:
    """Encoders note ratios such as 1280:1281 when they round a width. Those count as square."""
    aspect = float(stream.sample_aspect_ratio or 1)
    return 1 if abs(aspect - 1) < 0.01 else aspect


def _turn(frame: Any) -> int | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return (
        _TURNS.get(tuple(np.sign(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]).tolist()))
        if matrix
        else None
    )
