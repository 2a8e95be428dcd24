"""Reads the traits that tell a photo from a mask or a depth map. No file says which it is."""

import functools
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from shardmix.process.context import DecodeContext
from shardmix.process.media import image_files

# A mask has at most so many values. Sets of classes are about this large, and photos use more.
_MAX_COLOURS = 64
_MAX_GREYS_OR_PALETTE_ENTRIES = 192
# It may have up to this many, if that fraction of its pixels equal their left neighbour.
_MAX_VALUES_IF_FLAT = 256
_FLAT_FRACTION = 0.9
# What an outline keeps of an image, with the type of each.
_TRAITS: dict[str, type] = {
    "format": str,
    "has_equal_channels": bool,
    "has_few_values": bool,
    "has_over_8_bits": bool,
    "has_palette": bool,
    "is_animated": bool,
    "is_blank": bool,
    "is_grey": bool,
    "is_lossy": bool,
    "may_be_depth": bool,
}


class ImageTraits:
    """The traits of one image file. The header is read at once, and the pixels only on demand."""

    def __init__(self, data: bytes, context: DecodeContext) -> None:
        image = image_files.open_within_limits(data, context)
        self._data = data
        self._image = image
        self.format = image.format
        is_lossy_webp = image.format == "WEBP" and b"VP8L" not in data[:4096]
        self.is_lossy = is_lossy_webp or image.format in (*image_files.JPEG_FORMATS, "AVIF")
        # Pillow's modes start with 1 for bits, L for bytes, I for integers and F for floats.
        self.has_over_8_bits = image.mode[0] in "IF" or image_files.has_16_bit_colours(image)
        self.is_grey = image.mode[0] in "1LIF" and image.mode != "LAB"
        self.has_palette = image.mode in ("P", "PA")

    def facts(self) -> dict[str, Any]:
        """Return all traits by their names."""
        return {name: getattr(self, name) for name in _TRAITS}

    @property
    def may_be_depth(self) -> bool:
        """Tell whether it fits a field of depth. Tools save small depths as grey with 8 bits."""
        return self.has_over_8_bits or (self.is_grey and not self.is_lossy)

    @functools.cached_property
    def is_animated(self) -> bool:
        return image_files.has_more_frames(self._image, self._data)

    @property
    def is_blank(self) -> bool:
        """Tell whether it is a colour image of one colour, which says nothing about its field."""
        return len(self._colours or ()) == 1 and not (self.is_grey or self.has_palette)

    @functools.cached_property
    def has_few_values(self) -> bool:
        """Tell whether it is lossless and has as few distinct values as a mask has."""
        if self._colours is None or self.is_blank:
            return False
        limit = _MAX_GREYS_OR_PALETTE_ENTRIES if self.is_grey or self.has_palette else _MAX_COLOURS
        if len(self._colours) <= limit:
            return True
        pixels = np.atleast_3d(np.asarray(self._image))
        equals_left_neighbour = (pixels[:, 1:] == pixels[:, :-1]).all(axis=2)
        return bool(equals_left_neighbour.mean() >= _FLAT_FRACTION)

    @property
    def has_equal_channels(self) -> bool:
        """Tell whether an image with few values is grey, although it is stored in colour."""
        colours = self._colours or ()
        return all(isinstance(colour, tuple) and len(set(colour[:3])) == 1 for colour in colours)

    @functools.cached_property
    def _colours(self) -> list[object] | None:
        """Return the distinct pixel values, or None if the image cannot be a mask of 8 bits."""
        if self.is_lossy or self.has_over_8_bits:
            return None
        try:
            self._image = image_files.load_pixels(self._image, self._data)
        except Exception:  # a corrupt file is reported when it is decoded
            return None
        counted = self._image.getcolors(_MAX_VALUES_IF_FLAT)
        return None if counted is None else [colour for _, colour in counted]


def are_traits(facts: dict[str, Any]) -> bool:
    """Tell whether some stored facts have the form that `ImageTraits.facts` gives."""
    return facts.keys() == _TRAITS.keys() and all(
        isinstance(facts[name], kind) for name, kind in _TRAITS.items()
    )


class OutlinedImage(bytes):
    """Stands in for an image file, with only its traits. A JPEG keeps its signature too."""

    facts: dict[str, Any]

    @classmethod
    def of(cls, facts: dict[str, Any]) -> "OutlinedImage":
        image = cls(b"\xff\xd8" if facts["format"] in image_files.JPEG_FORMATS else b"")
        image.facts = facts
        return image


def traits_of(data: bytes, context: DecodeContext) -> ImageTraits:
    """Return the traits of an image file, or of what stands in for one."""
    if isinstance(data, OutlinedImage):
        return cast(ImageTraits, SimpleNamespace(**data.facts))
    return ImageTraits(data, context)
