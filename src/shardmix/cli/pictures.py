"""Makes a batch's values fit to look at: images as they are, masks in a colour for each id, and depth as a ramp."""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from shardmix.config.storage import Limits
from shardmix.util.images import open_image

_NARROWEST = 9  # a longer and thinner array is no picture. It may be audio in several channels


def as_picture(value: Any) -> Image.Image | None:
    """None for a value that is no picture. Of a video, it is the middle frame."""
    if isinstance(value, bytes):
        return _from_file(value)
    if isinstance(value, Image.Image):
        return value.convert("RGB")
    if (
        not isinstance(value, torch.Tensor | np.ndarray)
        or value.ndim not in (2, 3, 4)
        or 0 in value.shape
    ):
        return None
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        return None
    pixels = torch.as_tensor(
        value.astype(value.dtype.newbyteorder("=")) if isinstance(value, np.ndarray) else value
    )
    pixels = pixels[len(pixels) // 2] if pixels.ndim == 4 else pixels
    if pixels.ndim == 2 and pixels.shape[1] < _NARROWEST and len(pixels) > 100:
        return None
    if pixels.ndim == 2 and pixels.dtype == torch.int64:
        return _mask(pixels.numpy())
    pixels = (
        pixels[..., None]
        if pixels.ndim == 2
        else pixels.permute(1, 2, 0)
        if len(pixels) <= 3
        else pixels
    )
    if pixels.shape[2] > 3:
        return None
    if pixels.dtype == torch.uint8:
        return Image.fromarray(pixels[..., [0, 1 % pixels.shape[2], -1]].contiguous().numpy())
    return _stretched(pixels.double().numpy())


def _from_file(data: bytes) -> Image.Image | None:
    try:
        image = open_image(data)
        if image.width * image.height > Limits().image_pixels:
            return None
        image = ImageOps.exif_transpose(image)
        return (
            _stretched(np.asarray(image, float)[..., None])
            if image.mode[0] in "IF"
            else image.convert("RGB")
        )
    except Exception:  # not a picture, so it is shown as text
        return None


def _mask(ids: Any) -> Image.Image:
    """An id has the same colour in every sample, and 0 is black."""
    return Image.fromarray(
        (ids[..., None] % 65521 * np.array([97, 173, 59]) % 251).astype(np.uint8)
    )


def _stretched(values: Any) -> Image.Image:
    """Values [H, W, C] of any range, from their lowest to their highest. Those that are not finite are the lowest."""
    finite = np.isfinite(values)
    low, high = (values[finite].min(), values[finite].max()) if finite.any() else (0, 0)
    levels = ((np.where(finite, values, low) - low) / max(high - low, 1e-9) * 255).astype(np.uint8)
    if levels.shape[2] == 1:
        return ImageOps.colorize(Image.fromarray(levels[..., 0]), "#1b1150", "#fde96b", "#c93f5a")
    return Image.fromarray(np.ascontiguousarray(levels[..., [0, 1, -1]]))
