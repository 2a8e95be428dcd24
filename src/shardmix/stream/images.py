"""Images as uint8 CHW tensors, at their own size or scaled to cover a size and cropped at the centre."""

import io
import math

import numpy as np
import torch
from PIL import Image

from shardmix.errors import DataError
from shardmix.shards.images import open_image, orientation

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _open(data: bytes, most_pixels: int) -> Image.Image:
    image = open_image(io.BytesIO(data))
    if image.width * image.height > most_pixels:
        raise DataError(f"it has {image.width} x {image.height} pixels, above limits.image_pixels")
    return image


def _tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _rgb(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(data: bytes, most_pixels: int) -> torch.Tensor:
    """As webdataset's ``torchrgb8``: alpha is dropped, and EXIF orientation is not applied."""
    return _tensor(_rgb(_open(data, most_pixels)))


def resize(data: bytes, size: tuple[int, int], most_pixels: int, exact: bool) -> torch.Tensor:
    """Upright, and filtered bicubically with antialiasing."""
    image = _open(data, most_pixels)
    turn = orientation(image)
    height, width = size[::-1] if turn in (5, 6, 7, 8) else size
    scale = max(height / image.height, width / image.width)
    full = (0.0, 0.0, float(image.width), float(image.height))
    if not exact:  # JPEG decodes at 1/2, 1/4 or 1/8 of its size in much less time
        drafted = image.draft("RGB", (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        full = drafted[1] if drafted else full
    scale = max(height / full[3], width / full[2])
    left, top = max(0, (full[2] - width / scale) / 2), max(0, (full[3] - height / scale) / 2)
    image = _rgb(image).resize((width, height), Image.Resampling.BICUBIC, (left, top, full[2] - left, full[3] - top))
    return _tensor(image.transpose(_UPRIGHT[turn]) if turn in _UPRIGHT else image)
