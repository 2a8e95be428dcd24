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
    resized: bool  # whether its subset's pictures are brought to a size
    exact_resize: bool
    pads: bool  # whether arrays of unequal length are padded, and arrive with their lengths
    warn: Callable[[str], None]  # says what was lost and names the cure. The user sees each text once
    seen: dict[str, Any]  # to compare a sample with earlier ones. All fields with one name in the batch share it

    def check_pixels(self, height: int, width: int) -> None:
        if height * width > self.limits.image_pixels:
            raise DataError(f"it has {width} x {height} pixels, above limits.image_pixels")

    def check_bytes(self, size: int) -> None:
        if size > self.limits.decompressed_bytes:
            raise DataError(
                f"it unpacks to more than {self.limits.decompressed_bytes} bytes (limits.decompressed_bytes)"
            )


# From a field's bytes to its value, or to a `Picture` that waits for its sample's geometry. It may raise anything.
Decoder: TypeAlias = Callable[[bytes, DecodeContext], Any]
