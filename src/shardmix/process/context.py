"""The contract of all decoders."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from shardmix.config.decoding import Kind
from shardmix.config.storage import Limits
from shardmix.errors import DataError


class DecodeContext(NamedTuple):
    """What a decoder knows besides the bytes. Each field of a subset has its own."""

    kind: Kind
    limits: Limits
    exact_resize: bool
    pads: bool  # whether arrays of unequal length are padded, and arrive with their lengths
    flips: bool  # whether its subset's pictures may be flipped

    def check_pixels(self, height: int, width: int) -> None:
        if height * width > self.limits.image_pixels:
            raise DataError(f"it has {width} x {height} pixels, above limits.image_pixels")

    def check_bytes(self, size: int) -> None:
        if size > self.limits.decompressed_bytes:
            raise DataError(
                f"it unpacks to more than {self.limits.decompressed_bytes} bytes (limits.decompressed_bytes)"
            )


# From a field's bytes, or from an array that was made of them, to its value or to a `Picture` that waits for its
# sample's geometry. It raises a `Doubt` where a setting has to decide, and may raise anything else for damage.
Decoder: TypeAlias = Callable[[Any, DecodeContext], Any]
