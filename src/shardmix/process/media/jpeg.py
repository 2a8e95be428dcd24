"""The fast decoder for ordinary JPEGs.

It decodes at the smallest DCT scale that has enough pixels for the crop, and stops below the crop.
A file with several scans, such as a progressive one, is always decoded to its end.
"""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import simplejpeg

from shardmix.plan.scales import Size
from shardmix.process.geometry.fast_resize import filter_stop
from shardmix.process.geometry.picture import Geometry, Pixels, common_downscale
from shardmix.process.geometry.resampling import PREFERS_RGBX
from shardmix.util.arrays import ceil_div
from shardmix.util.images import EXIF_ORIENTATION, jpeg_segments, open_image, orientation

_PROGRESSIVE_MARKER = 0xC2
_START_OF_FRAME_MARKERS = (0xC0, 0xC1, _PROGRESSIVE_MARKER)  # after baseline and extended
_FRAME_HEADER = struct.Struct(">4xBHHB")  # the bits of a value, height, width and channels
_HEIGHT_OFFSET = 5  # within the frame's header
_APP1_MARKER = 0xE1  # for EXIF and XMP
_START_OF_SCAN = b"\xff\xda"
_SCAN_CHANNELS_OFFSET = 4  # within the scan's header
_END_OF_IMAGE = b"\xff\xd9"

_EXIF_SIGNATURE = b"Exif\0\0"
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_ENTRY_BYTES = 12
_UPRIGHT_ENTRY = (EXIF_ORIENTATION, 3, 1, 1)  # its tag, the type short, the count and the value

_COLOUR_SPACE = "RGBX" if PREFERS_RGBX else "RGB"
# Decoded below the rows that the filter reads, since their chroma is blended with the next rows'.
_SPARE_ROWS = 2
# Stopping early causes the first of these. Many phones write files that cause the second.
_HARMLESS_WARNING = re.compile("extraneous bytes before marker|Invalid SOS parameters")
_UNWRITTEN = b"\x01\xfe\x02"  # marks the buffer's end. A pixel of this colour only costs time


class JpegHeader(NamedTuple):
    """What `read_orientation` and `decode` need to know about a JPEG."""

    size: Size
    height_position: int  # where the two bytes of the height are in the file
    app1_segments: list[bytes]  # their contents
    has_one_scan: bool


def read_header(data: bytes) -> JpegHeader | None:
    """Return the header of a grey or colour JPEG of 8 bits, and None for any other file."""
    frame_start = None
    app1_segments = []
    scan_start = 0
    for marker, start, end in jpeg_segments(data):
        scan_start = end
        if marker == _APP1_MARKER:
            app1_segments.append(data[start + 4 : end])
        elif marker in _START_OF_FRAME_MARKERS and start + _FRAME_HEADER.size <= end <= len(data):
            frame_start = start
    if frame_start is None:
        return None
    bits, height, width, channels = _FRAME_HEADER.unpack_from(data, frame_start)
    if bits != 8 or channels not in (1, 3) or not height or not width:
        return None
    is_progressive = data[frame_start + 1] == _PROGRESSIVE_MARKER
    has_one_scan = not is_progressive and _is_scan_of_all(data, scan_start, channels)
    return JpegHeader((height, width), frame_start + _HEIGHT_OFFSET, app1_segments, has_one_scan)


def _is_scan_of_all(data: bytes, start: int, channels: int) -> bool:
    """Tell whether a scan begins at `start`, and has all of the picture's `channels`."""
    has_all_channels = data.startswith(bytes([channels]), start + _SCAN_CHANNELS_OFFSET)
    return data.startswith(_START_OF_SCAN, start) and has_all_channels


def read_orientation(data: bytes, header: JpegHeader) -> int | None:
    """Return the EXIF orientation that Pillow reads, or None if there is none.

    Pillow takes as long for that as a small picture takes to decode. So it is not asked about the
    two usual cases: the file says once that it is upright, or it names no orientation at all.
    """
    segments = header.app1_segments
    exif_segments = [each for each in segments if each.startswith(_EXIF_SIGNATURE)]
    if not exif_segments:
        return None
    entries = _orientation_entries(exif_segments[0].removeprefix(_EXIF_SIGNATURE))
    if entries == [_UPRIGHT_ENTRY]:
        return 1
    if entries == [] and len(segments) == 1:  # XMP in another segment might name one
        return None
    return orientation(open_image(data))


def _orientation_entries(exif: bytes) -> list[tuple[int, ...]] | None:
    """Return the orientation entries in EXIF's first directory, or None if that is malformed."""
    order = _BYTE_ORDERS.get(exif[:4])
    if order is None:
        return None
    try:
        [directory] = struct.unpack_from(f"{order}I", exif, 4)
        [count] = struct.unpack_from(f"{order}H", exif, directory)
        [table] = struct.unpack_from(f"{count * _ENTRY_BYTES}s", exif, directory + 2)
    except struct.error:
        return None
    entries = struct.iter_unpack(f"{order}HHIH2x", table)
    return [entry for entry in entries if entry[0] == EXIF_ORIENTATION]


def decode(
    data: bytes, header: JpegHeader, geometries: Sequence[Geometry]
) -> tuple[Pixels, int] | None:
    """Return the stored pixels [H, W, 3 or 4] that some crops need, and their downscale factor.

    The pixels are the same as Pillow's. Return None for a file with a flaw, so that Pillow decides
    whether it can be read.
    """
    downscale = common_downscale(geometries)
    height, width = header.size
    filter_bottom = max([_filter_bottom(geometry, downscale) for geometry in geometries])
    needed_rows = (filter_bottom + _SPARE_ROWS) * downscale
    # Only the first warning is reported, and stopping early causes one. It would hide that the file
    # is cut off, or that a later scan, which adds to every row, is corrupt.
    allow_warnings = header.has_one_scan and data.endswith(_END_OF_IMAGE)
    if needed_rows < height and allow_warnings:
        height = needed_rows
        data = _with_height(data, header, height)
    scaled_size = (ceil_div(height, downscale), ceil_div(width, downscale))
    pixels = _decode_to_size(data, scaled_size, downscale, allow_warnings)
    return None if pixels is None else (pixels, downscale)


def _filter_bottom(geometry: Geometry, downscale: int) -> int:
    """Return the first row of the downscaled picture that resizing a crop does not read."""
    box, size = geometry.in_stored_orientation()
    box = box.downscaled(downscale)
    return filter_stop(box.top, box.height, size[0], geometry.bilinear)


def _with_height(data: bytes, header: JpegHeader, height: int) -> bytes:
    """Return a JPEG whose header gives a smaller height, which makes the decoder stop early."""
    before = memoryview(data)[: header.height_position]
    after = memoryview(data)[header.height_position + 2 :]
    return b"".join([before, height.to_bytes(2), after])


def _decode_to_size(data: bytes, size: Size, downscale: int, allow_warnings: bool) -> Pixels | None:
    """Decode a JPEG at the scale at which it has `size`. Return None if that fails.

    simplejpeg's lenient mode is no way to pass over warnings. It also ignores a fatal error that
    follows one, and then returns memory that it never wrote. Its strict mode names that error, and
    leaves the pixels in our buffer after a mere warning.
    """
    pixels = np.empty((*size, len(_COLOUR_SPACE)), np.uint8)
    last_pixel = pixels.data.cast("B")[-len(_UNWRITTEN) :]
    last_pixel[:] = _UNWRITTEN
    min_height, min_width = size if downscale > 1 else (0, 0)  # 0 asks for the full scale
    try:
        return simplejpeg.decode_jpeg(
            data, _COLOUR_SPACE, min_height=min_height, min_width=min_width, buffer=pixels
        )
    except ValueError as error:
        is_harmless = allow_warnings and _HARMLESS_WARNING.search(str(error))
        return pixels if is_harmless and last_pixel != _UNWRITTEN else None
