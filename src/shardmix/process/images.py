"""The kind `rgb`: three channels of 8 bits, which are filtered when they are scaled."""

import functools
from typing import Any

import numpy as np
from PIL import Image

from shardmix.errors import DataError
from shardmix.process import arrays, jpeg
from shardmix.process.arrays import WaitingArray
from shardmix.process.context import DecodeContext
from shardmix.process.doubts import Doubt
from shardmix.process.geometry import Geometry, Picture, reduction
from shardmix.process.image_files import PHOTOGRAPHS, Values, loaded, opened
from shardmix.process.resampling import Pixels, filtered
from shardmix.util.images import comes_upright, open_image, orientation


def rgb(source: Any, context: DecodeContext) -> Picture | WaitingArray:
    """Open an image file or an array. Of an animation, this is the first frame."""
    header = jpeg.read_header(source) if type(source) is bytes else None
    if header is not None and not context.exact_resize:
        return _jpeg(source, header, context)
    if not arrays.is_image_file(source):
        return arrays.picture_of(source, context, functools.partial(_of_array, context))
    image = opened(source, context)
    cut = functools.partial(_by_pillow, image, source, context)
    return Picture(
        (image.height, image.width), orientation(image), cut, comes_upright(image), source
    )


def clip(source: Any, context: DecodeContext) -> Picture | WaitingArray:
    """The kind `video`, for frames that are an array already."""

    def of_frames(frames: Values) -> Picture:
        def cut(geometry: Geometry) -> Pixels:
            return np.stack([_cut_array(frame, context, geometry) for frame in frames])

        return Picture(frames.shape[2:], None, cut)

    return arrays.picture_of(source, context, of_frames)


def _jpeg(data: bytes, header: jpeg.JpegHeader, context: DecodeContext) -> Picture:
    context.check_pixels(*header.size)

    def cut(geometry: Geometry) -> Pixels:
        if found := jpeg.decode(data, header, geometry):
            return filtered(found[0], geometry, exact=False, reduced=found[1])
        return _by_pillow(opened(data, context), data, context, geometry)

    return Picture(
        header.size, orientation(open_image(data)) if header.has_exif else None, cut, False, data
    )


def _by_pillow(
    image: Image.Image, data: bytes, context: DecodeContext, geometry: Geometry
) -> Pixels:
    reduced = 1
    if image.format in PHOTOGRAPHS and not context.exact_resize:
        width, factor = image.width, reduction(*geometry.as_stored())
        drafted = image.draft("RGB", (image.width // factor, image.height // factor))
        reduced = round(width / drafted[1][2]) if drafted else 1
    image = loaded(image, data)
    if (
        image.mode[0] in "IF"
    ):  # Pillow's own conversion would clip all but the darkest pixels to white
        image = Image.fromarray(_in_8_bits(np.asarray(image), 65535, context))
    return filtered(np.asarray(_opaque(image, context)), geometry, context.exact_resize, reduced)


def _of_array(context: DecodeContext, values: Values) -> Picture:
    return Picture(values.shape[1:], None, functools.partial(_cut_array, values, context))


def _cut_array(values: Values, context: DecodeContext, geometry: Geometry) -> Pixels:
    if len(values) not in (1, 3, 4):
        raise DataError(
            f"it has {len(values)} channels, and a photo has 1, 3 or 4. The kind depth keeps any number"
        )
    is_16_bits = values.dtype.kind == "u" and values.itemsize == 2
    pixels = _in_8_bits(values, 65535 if is_16_bits else 255, context)
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    return filtered(np.asarray(_opaque(image, context)), geometry, context.exact_resize)


def _in_8_bits(values: Values, whole_white: int, context: DecodeContext) -> Pixels:
    """Scale by a factor that the type alone decides. White is 1 among floats, and `whole_white` among integers."""
    if values.dtype == np.uint8:
        return values
    is_whole = values.dtype.kind in "iu"
    scaled = values // ((whole_white + 1) // 256) if is_whole else np.rint(values * np.float32(255))
    if not (scaled.min() >= 0 and scaled.max() <= 255):  # which NaN fails too
        raise Doubt(
            f"has values from {values.min():g} to {values.max():g}, and a photo of {values.dtype} has 0 to "
            f"{whole_white if is_whole else 1}",
            context.kind.changed(name="depth"),
            "The kind depth keeps them. To scale them yourself, write {rgb: {read: FUNCTION}}",
        )
    return scaled.astype(np.uint8)


def _opaque(image: Image.Image, context: DecodeContext) -> Image.Image:
    if image.has_transparency_data:
        image, background = image.convert("RGBA"), context.kind.background
        if background and image.getchannel("A").getextrema() != (255, 255):
            image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image if image.mode == "RGB" else image.convert("RGB")
