"""The quick way through an ordinary JPEG: at the smallest scale that serves the crop, and no further down than it."""

import math
from typing import NamedTuple

import simplejpeg

from shardmix.plan.scales import Size
from shardmix.process.geometry import Geometry, reduction
from shardmix.process.resampling import Pixels
from shardmix.util.arrays import ceil_div
from shardmix.util.images import jpeg_segments

_FRAMES = (0xC0, 0xC1, 0xC2)  # the markers of baseline, extended and progressive images
_EXIF = 0xE1
_END = b"\xff\xd9"
_SPARE_ROWS = 16  # below a crop, for the filter and for the colours, which are stored for several rows together


class JpegHeader(NamedTuple):
    """What decoding needs to know of a JPEG."""

    size: Size
    height_at: int  # the place of the height's two bytes in the file
    has_exif: bool


def read_header(data: bytes) -> JpegHeader | None:
    """None for anything but a grey or colour JPEG of 8 bits."""
    frame, has_exif = None, False
    for marker, start, end in jpeg_segments(data):
        has_exif |= marker == _EXIF and data.startswith(b"Exif", start + 4)
        if marker in _FRAMES and start + 10 <= end <= len(data):
            frame = start
    if frame is None:
        return None
    bits, channels = data[frame + 4], data[frame + 9]
    size = int.from_bytes(data[frame + 5 : frame + 7]), int.from_bytes(data[frame + 7 : frame + 9])
    return (
        JpegHeader(size, frame + 5, has_exif)
        if bits == 8 and channels in (1, 3) and all(size)
        else None
    )


def decode(data: bytes, header: JpegHeader, geometry: Geometry) -> tuple[Pixels, int] | None:
    """The stored pixels that a geometry needs, and how many times they are reduced. They are those of Pillow.

    None for a file with any flaw, as Pillow reads many of those.
    """
    box, size = geometry.as_stored()
    reduced, (height, width) = reduction(box, size), header.size
    needed = math.ceil(box.top + box.height * (1 + 2 / size[0])) + 2 * reduced + _SPARE_ROWS
    # Under a smaller height the decoder stops early. It then complains of the bytes that are left over, and would not
    # tell that from a file that is cut off, so the end marker must be there.
    stops_early = needed < height and data.endswith(_END)
    if stops_early:
        height, view = needed, memoryview(data)
        data = b"".join(
            [view[: header.height_at], height.to_bytes(2), view[header.height_at + 2 :]]
        )
    least = (ceil_div(height, reduced), ceil_div(width, reduced)) if reduced > 1 else (0, 0)
    try:
        pixels = simplejpeg.decode_jpeg(
            data, "RGB", min_height=least[0], min_width=least[1], strict=not stops_early
        )
    except ValueError:
        return None
    return pixels, reduced
