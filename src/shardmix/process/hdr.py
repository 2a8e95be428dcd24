"""Brings the colours of HDR video into the standard range, by one fixed curve for all videos.

Taken as they are, such frames look grey and pale beside others.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from shardmix.process.resampling import Pixels

PQ, HLG = 16, 18  # FFmpeg's numbers for the two transfer functions of HDR
_WHITE_NITS = 203  # of a sheet of paper, in both
_KNEE = 0.75  # of that white. Brighter light is squeezed into the rest of the range
_GAMMA = 2.4
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_mapped(pixels: Pixels, transfer: int) -> Pixels:
    """Map pixels [3, H, W] that have the primaries of BT.2020 to the primaries and the gamma of BT.709."""
    light = np.einsum("ij,jhw->ihw", _BT2020_TO_BT709, _light_of_codes(transfer)[pixels]).clip(
        min=0
    )
    above = np.maximum(light - _KNEE, 0)
    light += (1 - _KNEE) * above / (above + 1 - _KNEE) - above
    return (255 * light.clip(0, 1) ** (1 / _GAMMA)).round().astype(np.uint8)


@functools.cache
def _light_of_codes(transfer: int) -> NDArray[np.float32]:
    """Return the light for each of the 256 codes, as a multiple of white. The formulas are those of BT.2100."""
    signal = np.linspace(0, 1, 256)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (
            1 / 0.1593017578125
        )
    else:
        scene = np.where(
            signal <= 0.5,
            signal**2 / 3,
            (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12,
        )
        nits = 1000 * scene**1.2
    return (nits / _WHITE_NITS).astype(np.float32)
