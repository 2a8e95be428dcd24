"""Recognizes images and reads their headers, without decoding their pixels."""

import functools
import io
import re
import struct
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL import Image

# The formats that Pillow decodes itself, with their extensions. EPS is left out because Pillow
# would hand it to Ghostscript, which runs it.
_FORMATS = {
    "JPEG": ("jpg", "jpeg", "jpe", "jfif"),
    "PNG": ("png", "apng"),
    "WEBP": ("webp",),
    "GIF": ("gif",),
    "BMP": ("bmp", "dib"),
    "TIFF": ("tif", "tiff"),
    "PPM": ("ppm", "pgm", "pbm", "pnm", "pfm"),
    "JPEG2000": ("jp2", "j2k", "j2c", "jpc", "jpf", "jpx"),
    "AVIF": ("avif",),
    "ICO": ("ico",),
    "PCX": ("pcx",),
    "QOI": ("qoi",),
    "SGI": ("sgi",),
    "DDS": ("dds",),
    "TGA": ("tga",),
}
_EXTENSIONS = frozenset(extension for listed in _FORMATS.values() for extension in listed)
_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|RIFF....WEBP|GIF8[79]a"
    rb"|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavi[fs]|\0\0\0\x0cjP  ",
    re.DOTALL,
)
_IMAGE_COLUMN = re.compile(r"(?i)(^|[._ ])(image|img|picture|photo)$")

EXIF_ORIENTATION = 0x0112
_SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap height and width

JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_START_OF_SCAN = 0xDA
_JPEG_SEGMENT_HEADER = struct.Struct(">BBH")  # 0xFF, the marker, and the length of the rest
# The markers of comments, and of each application's segment except Adobe's colour space.
_JPEG_METADATA = {*range(0xE0, 0xEE), 0xEF, 0xFE}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_CHUNK_OVERHEAD = 12  # bytes of a chunk's length, name and checksum

_pixel_limit_lock = threading.Lock()


def is_image(field: str) -> bool:
    """Tell whether a field's name has an image's extension."""
    return field.rpartition(".")[2] in _EXTENSIONS


def holds_image(column: str, value: object) -> bool:
    """Tell whether a table's value is an image.

    Its first bytes decide or, since those may be corrupt, its column's name.
    """
    if not isinstance(value, bytes):
        return False
    return bool(
        _SIGNATURES.match(value) or is_image(column.lower()) or _IMAGE_COLUMN.search(column)
    )


def open_image(data: bytes) -> "Image.Image":
    """Open an image of a safe format, whatever its size, and even if its metadata is corrupt."""
    try:
        return _open(io.BytesIO(data))
    except Exception:  # Pillow raises all kinds
        return _open(io.BytesIO(without_metadata(data)))


def _open(file: io.BytesIO) -> "Image.Image":
    """Open an image regardless of Pillow's limit on pixels, since we have a setting for that."""
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(file, formats=_installed_formats())
    except UnidentifiedImageError:
        raise ValueError(
            "not an image of a known format, or of a type of pixel that Pillow reads"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        # Pillow's limit is global, so it is lifted only for an image that needs it.
        with _pixel_limit_lock:
            limit = Image.MAX_IMAGE_PIXELS
            Image.MAX_IMAGE_PIXELS = None
            try:
                return Image.open(file, formats=_installed_formats())
            finally:
                Image.MAX_IMAGE_PIXELS = limit


@functools.cache
def _installed_formats() -> list[str]:
    from PIL import Image

    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def orientation(image: "Image.Image") -> int | None:
    """Return the EXIF orientation in the header, from 1 to 8, or None if none can be read."""
    if "exif" not in image.info and not comes_upright(image):
        return None
    try:
        stored = image.getexif().get(EXIF_ORIENTATION)
    except Exception:  # corrupt metadata must not cost the picture
        return None
    return next((valid for valid in range(1, 9) if valid == stored), None)


def comes_upright(image: "Image.Image") -> bool:
    """Tell whether Pillow applies the orientation itself, to the size and to the pixels."""
    return image.format == "TIFF"


def header_size(data: bytes) -> list[int]:
    """Return an image's height and width as it is shown, which is after its EXIF orientation."""
    image = open_image(data)
    width, height = image.size
    if orientation(image) in _SIDEWAYS and not comes_upright(image):
        return [width, height]
    return [height, width]


def jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, start and end of each segment before a JPEG's pixels, if it is a JPEG."""
    if not data.startswith(JPEG_SIGNATURE):
        return
    start = len(JPEG_SIGNATURE)
    last_start = len(data) - _JPEG_SEGMENT_HEADER.size
    while start <= last_start:
        prefix, marker, length = _JPEG_SEGMENT_HEADER.unpack_from(data, start)
        if prefix != 0xFF or marker in (_JPEG_START_OF_SCAN, 0xFF):
            return
        end = start + 2 + length
        yield marker, start, end
        start = end


def without_metadata(data: bytes) -> bytes:
    """Strip a JPEG or PNG down to what its pixels depend on. Other formats stay as they are."""
    if segments := list(jpeg_segments(data)):
        kept = [data[start:end] for marker, start, end in segments if marker not in _JPEG_METADATA]
        _, _, pixels_start = segments[-1]
        return b"".join([JPEG_SIGNATURE, *kept, data[pixels_start:]])
    if not data.startswith(_PNG_SIGNATURE):
        return data
    parts = [_PNG_SIGNATURE]
    start = len(_PNG_SIGNATURE)
    while start < len(data):
        end = start + _PNG_CHUNK_OVERHEAD + int.from_bytes(data[start : start + 4])
        if data[start + 4 : start + 8] in _PNG_PIXEL_CHUNKS:
            parts.append(data[start:end])
        start = end
    return b"".join(parts)
