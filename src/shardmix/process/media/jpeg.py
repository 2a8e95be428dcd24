"""The fast decoder for ordinary JPEGs.

It decodes at the smallest DCT scale that has enough pixels for the crop, and stops below the crop.
"""

import math
from typing import NamedTuple

import simplejpeg

from shardmix.plan.scales import Size
from shardmix.process.geometry.picture import Geometry, downscale_factor
from shardmix.process.geometry.resampling import Pixels
from shardmix.util.arrays import ceil_div
from shardmix.util.images import jpeg_segments

_START_OF_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_EXIF_MARKER = 0xE1
_END_OF_IMAGE = b"\xff\xd9"
# Decoded below a crop, for the filter and for the chroma, which several rows share.
_SPARE_ROWS = 16


class JpegHeader(NamedTuple):
    """What `decode` needs to know about a JPEG."""

    size: Size
    height_position: int  # where the two bytes of the height are in the file
    has_exif: bool


def read_header(data: bytes) -> JpegHeader | None:
    """Return the header of a grey or colour JPEG of 8 bits, and None for any other file."""
    frame_start = None
    has_exif = False
    for marker, start, end in jpeg_segments(data):
        has_exif |= marker == _EXIF_MARKER and data.startswith(b"Exif", start + 4)
        if marker in _START_OF_FRAME_MARKERS and start + 10 <= end <= len(data):
            frame_start = start
    if frame_start is None:
        return None
    bits = data[frame_start + 4]
    height = int.from_bytes(data[frame_start + 5 : frame_start + 7])
    width = int.from_bytes(data[frame_start + 7 : frame_start + 9])
    channels = data[frame_start + 9]
    if bits != 8 or channels not in (1, 3) or not height or not width:
        return None
    return JpegHeader((height, width), frame_start + 5, has_exif)


def decode(data: bytes, header: JpegHeader, geometry: Geometry) -> tuple[Pixels, int] | None:
    """Return the stored pixels [H, W, 3] that a geometry needs, and their downscale factor.

    The pixels are the same as Pillow's. Return None for a file with any flaw, since Pillow can
    read many of those.
    """
    box, size = geometry.in_stored_orientation()
    downscale = downscale_factor(box, size)
    height, width = header.size
    # The filter reads two rows of the result beyond the crop.
    filter_bottom = math.ceil(box.top + box.height * (1 + 2 / size[0]))
    needed_rows = filter_bottom + 2 * downscale + _SPARE_ROWS
    # Given a smaller height, the decoder stops early. It then warns about the bytes that are left
    # over, just as it warns about a truncated file. So the end marker must show that this is whole.
    stops_early = needed_rows < height and data.endswith(_END_OF_IMAGE)
    if stops_early:
        height = needed_rows
        before = memoryview(data)[: header.height_position]
        after = memoryview(data)[header.height_position + 2 :]
        data = b"".join([before, height.to_bytes(2), after])
    min_height = min_width = 0  # which asks for the full scale
    if downscale > 1:
        min_height = ceil_div(height, downscale)
        min_width = ceil_div(width, downscale)
    try:
        pixels = simplejpeg.decode_jpeg(
            data, "RGB", min_height=min_height, min_width=min_width, strict=not stops_early
        )
    except ValueError:
        return None
    return pixels, downscale
