"""Tone-maps HDR video to the standard range, with one fixed curve for all videos.

Without that, HDR frames look grey and pale beside others.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from shardmix.process.geometry.picture import Pixels
from shardmix.util.arrays import Floats

# FFmpeg's numbers for the two transfer functions of HDR.
_PQ = 16  # perceptual quantizer
_HLG = 18  # hybrid log-gamma
HDR_TRANSFERS = (_PQ, _HLG)

_REFERENCE_WHITE_NITS = 203  # the brightness of a sheet of paper, under both transfer functions
_KNEE = 0.75  # of reference white. Brighter light is compressed into the rest of the range
_GAMMA = 2.4
_BT2020_TO_BT709 = np.array(
    [
        [1.6605, -0.5876, -0.0728],
        [-0.1246, 1.1329, -0.0083],
        [-0.0182, -0.1006, 1.1187],
    ],
    np.float32,
)


def tone_map(pixels: Pixels, transfer: int) -> Pixels:
    """Convert pixels [3, H, W] from BT.2020 to the primaries and the gamma of BT.709.

    Light above the knee is compressed by Reinhard's curve.

    Args:
        pixels: The frame, still encoded by its transfer function.
        transfer: One of `HDR_TRANSFERS`.
    """
    light = _linear_light_table(transfer)[pixels]
    light = np.einsum("ij,jhw->ihw", _BT2020_TO_BT709, light).clip(min=0)
    above_knee = np.maximum(light - _KNEE, 0)
    compressed = (1 - _KNEE) * above_knee / (above_knee + 1 - _KNEE)
    light += compressed - above_knee
    return (255 * light.clip(0, 1) ** (1 / _GAMMA)).round().astype(np.uint8)


@functools.cache
def _linear_light_table(transfer: int) -> NDArray[np.float32]:
    """Return the light that each of the 256 pixel values stands for, in reference whites."""
    signal = np.linspace(0, 1, 256, dtype=np.float64)
    nits = _pq_to_nits(signal) if transfer == _PQ else _hlg_to_nits(signal)
    return (nits / _REFERENCE_WHITE_NITS).astype(np.float32)


def _pq_to_nits(signal: Floats) -> Floats:
    """Apply the EOTF of PQ, with the constants of BT.2100."""
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _hlg_to_nits(signal: Floats) -> Floats:
    """Apply the EOTF of HLG for a display of 1,000 nits, with the constants of BT.2100."""
    dark = signal**2 / 3
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return 1000 * np.where(signal <= 0.5, dark, bright) ** 1.2
