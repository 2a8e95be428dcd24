"""Turns the values of a batch into pictures for a preview.

An image is shown as it is, a mask with a colour for each id, and a depth map as a colour ramp.
"""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from shardmix.config.storage import Limits
from shardmix.util.images import open_image

# A 2-D array that is this narrow and this long is no picture. It may be audio in several channels.
_MAX_AUDIO_CHANNELS = 8
_MIN_AUDIO_LENGTH = 101


def as_picture(value: Any) -> Image.Image | None:
    """Return a value as an RGB image, or None if it is no picture. A video gives its mid frame."""
    if isinstance(value, bytes):
        return _from_file(value)
    if isinstance(value, Image.Image):
        return value.convert("RGB")
    if not isinstance(value, torch.Tensor | np.ndarray):
        return None
    if value.ndim not in (2, 3, 4) or 0 in value.shape:
        return None
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biuf":  # only booleans, integers and floats
            return None
        native_byte_order = value.dtype.newbyteorder("=")  # torch takes no other
        value = torch.as_tensor(value.astype(native_byte_order))
    return _from_tensor(value)


def _from_tensor(pixels: torch.Tensor) -> Image.Image | None:
    """Convert a tensor [H, W], [C, H, W] or [H, W, C], or a video of the latter two."""
    if pixels.ndim == 4:
        pixels = pixels[len(pixels) // 2]
    if pixels.ndim == 2:
        height, width = pixels.shape
        if width <= _MAX_AUDIO_CHANNELS and height >= _MIN_AUDIO_LENGTH:
            return None
        if pixels.dtype == torch.int64:
            return _from_mask(pixels.numpy())
        pixels = pixels[..., None]
    elif len(pixels) <= 3:
        pixels = pixels.permute(1, 2, 0)

    channels = pixels.shape[2]
    if channels > 3:
        return None
    if pixels.dtype == torch.uint8:
        return _from_channels(pixels.numpy())
    return _from_any_range(pixels.double().numpy())


def _from_file(data: bytes) -> Image.Image | None:
    try:
        image = open_image(data)
        if image.width * image.height > Limits().image_pixels:
            return None
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # more than 8 bits for a pixel, as in a depth map
            return _from_any_range(np.asarray(image, float)[..., None])
        return image.convert("RGB")
    except Exception:  # it is no picture, and so will be shown as text
        return None


def _from_mask(ids: Any) -> Image.Image:
    """Hash each id to a colour. An id has the same colour in every sample, and 0 is black."""
    small_ids = ids[..., None] % 65521  # so that the product cannot overflow
    colours = small_ids * np.array([97, 173, 59]) % 251
    return Image.fromarray(colours.astype(np.uint8))


def _from_any_range(values: Any) -> Image.Image:
    """Stretch values [H, W, C] to the range 0 to 255. NaN and infinities become 0."""
    is_finite = np.isfinite(values)
    finite_values = values[is_finite] if is_finite.any() else np.zeros(1)
    low = finite_values.min()
    span = max(finite_values.max() - low, 1e-9)
    fractions = (np.where(is_finite, values, low) - low) / span
    levels = (fractions * 255).astype(np.uint8)
    if levels.shape[2] > 1:
        return _from_channels(levels)
    grey = Image.fromarray(levels[..., 0])
    return ImageOps.colorize(grey, black="#1b1150", mid="#c93f5a", white="#fde96b")


def _from_channels(pixels: Any) -> Image.Image:
    """Make an RGB image of uint8 pixels [H, W, C], by repeating the last channel if C < 3."""
    last = pixels.shape[2] - 1
    rgb = pixels[..., [0, min(1, last), last]]
    return Image.fromarray(np.ascontiguousarray(rgb))
