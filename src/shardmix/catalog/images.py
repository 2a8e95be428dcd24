"""Opens images without decoding them."""

import functools
import threading
from typing import IO, TYPE_CHECKING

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
ORIENTATION = 0x0112
_pixel_limit_lock = threading.Lock()


def is_image(field: str) -> bool:
    return field.rpartition(".")[2] in _EXTENSIONS


def open_image(file: IO[bytes]) -> "Image.Image":
    """An image of a safe format, whatever its size: the limit on pixels is our own setting, and not Pillow's."""
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(file, formats=_installed_formats())
    except UnidentifiedImageError:
        raise ValueError("not an image of a known format") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        with _pixel_limit_lock:  # Pillow's limit is global, so it is lifted only for an image that needs it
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


def orientation(image: "Image.Image") -> int:
    """The EXIF orientation in the header. 5 to 8 swap height and width."""
    return image.getexif().get(ORIENTATION, 1) if "exif" in image.info else 1


def header_size(file: IO[bytes]) -> list[int]:
    """Height and width as the image is shown."""
    image = open_image(file)
    return list(image.size if orientation(image) in (5, 6, 7, 8) else image.size[::-1])
