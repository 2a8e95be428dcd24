"""Opens images without decoding them."""

import struct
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


def is_image(field: str) -> bool:
    return field.rpartition(".")[2] in _EXTENSIONS


def open_image(file: IO[bytes]) -> "Image.Image":
    """`Image.open`, but by content alone and without Pillow's global pixel limit: ours is a setting."""
    from PIL import Image

    head = file.read(16)
    for name in _FORMATS:
        if name not in Image.OPEN:
            Image.preinit() if name in ("JPEG", "PNG") else Image.init()
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and (accepts is None or accepts(head) is True):
            file.seek(0)
            try:
                return factory(file, "")
            except (SyntaxError, IndexError, TypeError, struct.error):
                continue
    raise ValueError("not an image of a known format")


def orientation(image: "Image.Image") -> int:
    """The EXIF orientation in the header. 5 to 8 swap height and width."""
    return image.getexif().get(ORIENTATION, 1) if "exif" in image.info else 1


def header_size(file: IO[bytes]) -> list[int]:
    """Height and width as the image is shown."""
    image = open_image(file)
    return list(image.size if orientation(image) in (5, 6, 7, 8) else image.size[::-1])
