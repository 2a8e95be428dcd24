"""Opens images without decoding them."""

import functools
import io
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL import Image

# Formats that Pillow decodes itself. EPS is left out because Pillow would hand it to Ghostscript, which runs it.
_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "GIF",
    "BMP",
    "TIFF",
    "PPM",
    "JPEG2000",
    "AVIF",
    "ICO",
    "PCX",
    "QOI",
    "SGI",
    "DDS",
    "TGA",
)
_EXTENSIONS = frozenset(
    "jpg jpeg jpe jfif png apng webp gif bmp dib tif tiff ppm pgm pbm pnm pfm jp2 j2k j2c jpc jpf jpx avif ico pcx "  # noqa: SIM905
    "qoi sgi dds tga".split()
)
_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|RIFF....WEBP|GIF8[79]a"
    rb"|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavi[fs]|\0\0\0\x0cjP  ",
    re.DOTALL,
)
_IMAGE_COLUMN = re.compile(r"(?i)(^|[._ ])(image|img|picture|photo)$")
ORIENTATION = 0x0112
_JPEG_SCAN = 0xDA
_JPEG_METADATA = {
    *range(0xE0, 0xEE),
    0xEF,
    0xFE,
}  # comments, and each application's segment but Adobe's colour space
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_pixel_limit_lock = threading.Lock()


def is_image(field: str) -> bool:
    return field.rpartition(".")[2] in _EXTENSIONS


def holds_image(column: str, value: object) -> bool:
    """Whether a row's value is an image: by its first bytes or, since those may be damaged, by its column's name."""
    if not isinstance(value, bytes):
        return False
    return (
        bool(_SIGNATURES.match(value))
        or is_image(column.lower())
        or bool(_IMAGE_COLUMN.search(column))
    )


def open_image(data: bytes) -> "Image.Image":
    """An image of a safe format, whatever its size, and even if its metadata is damaged."""
    try:
        return _open(io.BytesIO(data))
    except Exception:  # Pillow raises all kinds
        return _open(io.BytesIO(without_metadata(data)))


def _open(file: io.BytesIO) -> "Image.Image":
    """The limit on pixels is our own setting, and not Pillow's."""
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(file, formats=_installed_formats())
    except UnidentifiedImageError:
        raise ValueError(
            "not an image of a known format, or of a type of pixel that Pillow reads"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        with (
            _pixel_limit_lock
        ):  # Pillow's limit is global, so it is lifted only for an image that needs it
            limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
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
    """The EXIF orientation in the header, if there is one that can be read. 5 to 8 swap height and width."""
    try:
        found = (
            image.getexif().get(ORIENTATION)
            if "exif" in image.info or comes_upright(image)
            else None
        )
    except Exception:  # damaged metadata must not cost the picture
        return None
    return next((turn for turn in range(1, 9) if turn == found), None)


def comes_upright(image: "Image.Image") -> bool:
    """Whether Pillow applies the orientation itself, to the size and to the pixels."""
    return image.format == "TIFF"


def header_size(data: bytes) -> list[int]:
    """Height and width as the image is shown."""
    image = open_image(data)
    return list(
        image.size
        if orientation(image) in (5, 6, 7, 8) and not comes_upright(image)
        else image.size[::-1]
    )


def jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment before a JPEG's pixels. Nothing for another format."""
    start = 2 if data.startswith(b"\xff\xd8") else len(data)
    while (
        start + 4 <= len(data)
        and data[start] == 0xFF
        and (marker := data[start + 1]) not in (_JPEG_SCAN, 0xFF)
    ):
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        yield marker, start, end
        start = end


def without_metadata(data: bytes) -> bytes:
    """A JPEG or PNG with only the parts that its pixels depend on. Other formats stay as they are."""
    if segments := list(jpeg_segments(data)):
        kept = (data[start:end] for marker, start, end in segments if marker not in _JPEG_METADATA)
        return b"".join([data[:2], *kept, data[segments[-1][2] :]])
    if not data.startswith(_PNG_SIGNATURE):
        return data
    parts, start = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while start < len(data):
        end = (
            start + 12 + int.from_bytes(data[start : start + 4])
        )  # with its length, name and checksum
        if data[start + 4 : start + 8] in _PNG_PIXEL_CHUNKS:
            parts.append(data[start:end])
        start = end
    return b"".join(parts)
