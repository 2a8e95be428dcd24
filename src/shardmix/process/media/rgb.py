"""The kind `rgb`: three channels of 8 bits, which are resized with an antialiasing filter."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from shardmix.errors import DataError
from shardmix.process.ambiguity import Ambiguity
from shardmix.process.context import DecodeContext
from shardmix.process.geometry.picture import (
    Geometry,
    Picture,
    Pixels,
    common_downscale,
    single_view,
)
from shardmix.process.geometry.resampling import resample_filtered
from shardmix.process.media import jpeg
from shardmix.process.media.arrays import ArrayWithUnknownAxes, is_image_file, open_array_as_picture
from shardmix.process.media.image_files import JPEG_FORMATS, Values, load_pixels, open_within_limits
from shardmix.util.images import comes_upright, orientation


def open_rgb(source: Any, context: DecodeContext) -> Picture | ArrayWithUnknownAxes:
    """Open an image file or an array. Of an animation, this takes the first frame."""
    header = jpeg.read_header(source) if type(source) is bytes else None
    if header is not None and not context.exact_resize:
        return _open_jpeg(source, header, context)
    if not is_image_file(source):
        return open_array_as_picture(source, context, partial(_picture_of_array, context))
    image = open_within_limits(source, context)
    decode_views = partial(_decode_with_pillow, image, source, context)
    return Picture(
        size=(image.height, image.width),
        orientation=orientation(image),
        decode=single_view(decode_views),
        comes_upright=comes_upright(image),
        image_file=source,
        decode_views=decode_views,
    )


def open_frame_array(source: Any, context: DecodeContext) -> Picture | ArrayWithUnknownAxes:
    """Open an array of frames as the kind `video`. Each frame is treated as `rgb`."""

    def make_picture(frames: Values) -> Picture:
        def decode_views(geometries: Sequence[Geometry]) -> list[Pixels]:
            by_frame = [_decode_array(frame, context, geometries) for frame in frames]
            return [np.stack(clip) for clip in zip(*by_frame)]

        return Picture(frames.shape[2:], None, single_view(decode_views), decode_views=decode_views)

    return open_array_as_picture(source, context, make_picture)


def _open_jpeg(data: bytes, header: jpeg.JpegHeader, context: DecodeContext) -> Picture:
    """Open a JPEG for the fast decoder. Pillow takes over if that fails."""
    context.check_pixels(*header.size)

    def decode_views(geometries: Sequence[Geometry]) -> list[Pixels]:
        if decoded := jpeg.decode(data, header, geometries):
            pixels, downscale = decoded
            return [
                resample_filtered(pixels, each, exact=False, downscale=downscale)
                for each in geometries
            ]
        return _decode_with_pillow(open_within_limits(data, context), data, context, geometries)

    return Picture(
        size=header.size,
        orientation=jpeg.read_orientation(data, header),
        decode=single_view(decode_views),
        image_file=data,
        decode_views=decode_views,
    )


def _decode_with_pillow(
    image: Image.Image, data: bytes, context: DecodeContext, geometries: Sequence[Geometry]
) -> list[Pixels]:
    downscale = 1
    if image.format in JPEG_FORMATS and not context.exact_resize:
        downscale = _request_downscale(image, common_downscale(geometries))
    image = load_pixels(image, data)
    if image.mode[0] in "IF":
        # Pillow's conversion of integers and floats would clip all but the darkest pixels to white.
        image = Image.fromarray(_to_uint8(np.asarray(image), 65535, context))
    pixels = np.asarray(_to_opaque_rgb(image, context))
    return [resample_filtered(pixels, each, context.exact_resize, downscale) for each in geometries]


def _request_downscale(image: Image.Image, factor: int) -> int:
    """Ask Pillow to shrink a JPEG while it decodes it, and return the factor that it will use."""
    full_width = image.width
    draft = image.draft("RGB", (image.width // factor, image.height // factor))
    if not draft:
        return 1
    _, (_, _, draft_width, _) = draft
    return round(full_width / draft_width)


def _picture_of_array(context: DecodeContext, values: Values) -> Picture:
    decode_views = partial(_decode_array, values, context)
    return Picture(values.shape[1:], None, single_view(decode_views), decode_views=decode_views)


def _decode_array(
    values: Values, context: DecodeContext, geometries: Sequence[Geometry]
) -> list[Pixels]:
    """Convert values [C, H, W] to RGB of 8 bits, and apply each geometry."""
    channels = len(values)
    if channels not in (1, 3, 4):
        raise DataError(
            f"it has {channels} channels, and a photo has 1, 3 or 4. "
            "The kind depth keeps any number"
        )
    is_uint16 = values.dtype.kind == "u" and values.itemsize == 2
    values = _to_uint8(values, 65535 if is_uint16 else 255, context)
    image = Image.fromarray(values[0] if channels == 1 else values.transpose(1, 2, 0))
    pixels = np.asarray(_to_opaque_rgb(image, context))
    return [resample_filtered(pixels, each, context.exact_resize) for each in geometries]


def _to_uint8(values: Values, integer_white: int, context: DecodeContext) -> Pixels:
    """Scale values to 8 bits, by a factor that depends only on their type and not on their range.

    White is `integer_white` among integers, and 1 among floats.
    """
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind in "iu":
        white = integer_white
        scaled = values // ((white + 1) // 256)
    else:
        white = 1
        scaled = np.rint(values * np.float32(255))
    is_in_range = scaled.min() >= 0 and scaled.max() <= 255  # false for NaN too
    if not is_in_range:
        raise Ambiguity(
            f"has values from {values.min():g} to {values.max():g}, and a photo of {values.dtype} "
            f"has 0 to {white}",
            context.kind.changed(name="depth"),
            "The kind depth keeps them. To scale them yourself, write {rgb: {read: FUNCTION}}",
        )
    return scaled.astype(np.uint8)


def _to_opaque_rgb(image: Image.Image, context: DecodeContext) -> Image.Image:
    """Convert an image to RGB, and blend transparent pixels over the kind's `background`."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        background = context.kind.background
        if background and image.getchannel("A").getextrema() != (255, 255):
            image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image if image.mode == "RGB" else image.convert("RGB")
