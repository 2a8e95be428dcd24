"""Images as uint8 CHW tensors, at their own size or scaled to cover a size and cropped at the centre."""

import io
import math

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn.functional import interpolate

from shardmix.catalog.images import open_image, orientation
from shardmix.errors import DataError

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
    """Upright, and filtered bicubically with antialiasing. `exact` gives what Pillow's ``ImageOps.fit`` gives."""
    image = _open(data, most_pixels)
    turn = orientation(image)
    if image.mode.startswith("I;16"):  # converting would clip all but the darkest pixels to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if exact:
        upright = _rgb(image).transpose(_UPRIGHT[turn]) if turn in _UPRIGHT else _rgb(image)
        return _tensor(ImageOps.fit(upright, size[::-1], Image.Resampling.BICUBIC))
    height, width = size[::-1] if turn in (5, 6, 7, 8) else size
    scale = max(height / image.height, width / image.width)
    # JPEG decodes at 1/2, 1/4 or 1/8 of its size in much less time. Its last pixels may then be partial ones.
    drafted = image.draft("RGB", (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    full_width, full_height = drafted[1][2:] if drafted else image.size
    step = min(full_height / height, full_width / width)  # source pixels per pixel of the result
    top, left = max(0, (full_height - height * step) / 2), max(0, (full_width - width * step) / 2)
    image = _rgb(image)
    rows, columns = _aligned(top, height, step), _aligned(left, width, step)
    if rows and columns:
        source = _tensor(image)[None, :, rows[0], columns[0]]
        # torch's kernel is several times faster than Pillow's. The nudge keeps the size from being rounded down.
        scaled = interpolate(source, scale_factor=(1 + 1e-9) / step, mode="bicubic", antialias=True)
        result = scaled[0, :, rows[1], columns[1]]
    if not (rows and columns) or result.shape[1:] != (height, width):
        box = (left, top, full_width - left, full_height - top)
        result = _tensor(image.resize((width, height), Image.Resampling.BICUBIC, box))
    if turn in _UPRIGHT:
        return _tensor(Image.fromarray(result.permute(1, 2, 0).numpy()).transpose(_UPRIGHT[turn]))
    return result


def _aligned(start: float, size: int, step: float) -> tuple[slice, slice] | None:
    """Whole source pixels to scale and the part of the result to keep, for a crop that starts between pixels.

    Scaling a few more pixels than are kept usually brings the start close to a whole one. None where it does not.
    """
    for extra in range(min(8, int(start / step)) + 1):
        first = start - extra * step
        if abs(first - round(first)) < 0.1 * min(step, 1):
            return slice(round(first), math.ceil(start + (size + 2) * step) + 2), slice(extra, extra + size)
    return None
