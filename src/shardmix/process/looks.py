"""What an image looks like: a photo, a map of ids, or measurements. Nothing in a file says which it is."""

import functools

import numpy as np

from shardmix.process import image_files
from shardmix.process.context import DecodeContext
from shardmix.process.doubts import Doubt
from shardmix.process.kinds import DEPTH, MASK, RGB

_FEW_COLOURS = 64
_FEW_LEVELS = (
    192  # of grey or of a palette. Sets of classes reach about as far, and photos use more
)
_MOST_IDS, _FLAT_PART = (
    256,
    0.9,
)  # more values are still ids if so many pixels equal their left neighbour
_PALETTES = ("P", "PA")


class Look:
    """One image file's traits. Those of the header are read at once, and the pixels only when they are asked for."""

    def __init__(self, data: bytes, context: DecodeContext) -> None:
        self._data = data
        self._image = image = image_files.opened(data, context)
        self.is_lossy = image.format in (*image_files.PHOTOGRAPHS, "AVIF") or (
            image.format == "WEBP" and b"VP8L" not in data[:4096]
        )
        self.is_deep = image.mode[0] in "IF" or image_files.has_16_bit_colours(image)
        self.is_grey = image.mode[0] in "1LIF" and image.mode != "LAB"
        self.has_palette = image.mode in _PALETTES

    @functools.cached_property
    def is_animated(self) -> bool:
        return image_files.has_more_frames(self._image, self._data)

    @functools.cached_property
    def _colours(self) -> list[tuple[int, object]] | None:
        """Each colour with its count, or None if there are more than a map of ids has."""
        if self.is_lossy or self.is_deep:
            return None
        try:
            self._image = image_files.loaded(self._image, self._data)
        except Exception:  # decoding it reports the damage
            return None
        return self._image.getcolors(_MOST_IDS)  # type: ignore[return-value]

    @property
    def is_blank(self) -> bool:
        """Whether it is in one colour all over, and so shows nothing of what its field holds."""
        return len(self._colours or ()) == 1 and not (self.is_grey or self.has_palette)

    @functools.cached_property
    def has_few_values(self) -> bool:
        if self._colours is None or self.is_blank:
            return False
        if len(self._colours) <= (
            _FEW_LEVELS if self.is_grey or self.has_palette else _FEW_COLOURS
        ):
            return True
        pixels = np.atleast_3d(np.asarray(self._image))
        return bool((pixels[:, 1:] == pixels[:, :-1]).all(axis=2).mean() >= _FLAT_PART)

    def may_hold_ids(self, reshaped: bool) -> bool:
        """Tell whether it looks like a mask that `rgb` would change: by a filter, or by the colours of its palette."""
        return (reshaped or self.has_palette) and self.has_few_values

    def doubt_of_ids(self) -> Doubt:
        reason = "is lossless and has few values beside another picture, so it may hold ids, which rgb would change"
        if self.is_grey or self.has_palette or self._has_equal_channels():
            return Doubt(reason, MASK, "If it is a picture to look at, write rgb for mask")
        advice = (
            "The kind depth keeps its colours exactly. If it is a picture to look at, write rgb"
        )
        return Doubt(reason, DEPTH.changed(axes="hwc"), advice)

    def _has_equal_channels(self) -> bool:
        return all(
            isinstance(colour, tuple) and len(set(colour[:3])) == 1
            for _, colour in self._colours or ()
        )

    def doubt_of_frames(self) -> Doubt:
        reason = "has several frames, and as an image it would lose all but the first"
        if self._image.format in ("GIF", "PNG"):
            return Doubt(
                reason, RGB.changed(name="video"), "For the first frame alone, write rgb for video"
            )
        return Doubt(
            reason, RGB, "The kind rgb takes the first. For all, write {video: {read: FUNCTION}}"
        )
