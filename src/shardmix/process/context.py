"""The interface of all decoders."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from shardmix.config.decoding import Kind
from shardmix.config.storage import Limits
from shardmix.errors import DataError


class DecodeContext(NamedTuple):
    """The settings that a decoder needs. There is one context for each field of each subset."""

    kind: Kind
    limits: Limits
    exact_resize: bool
    pads: bool  # whether the setting `pad` is on, so that lengths may differ within a batch
    may_flip: bool  # whether the subset's pictures may be flipped
    has_clips: bool = False  # whether a sound or a video is left open until its clip is chosen
    inner_key: tuple[str, ...] = ()  # the keys that lead to labels inside a file or a struct
    is_optional: bool = False  # whether the field's value in `fields` ends in ?

    def check_pixels(self, height: int, width: int) -> None:
        """Raise if a picture has more pixels than the limits allow."""
        if height * width > self.limits.image_pixels:
            raise DataError(f"it has {width} x {height} pixels, above limits.image_pixels")

    def check_bytes(self, size: int) -> None:
        """Raise if a decoded value would take more bytes than the limits allow."""
        limit = self.limits.decompressed_bytes
        if size > limit:
            raise DataError(f"it unpacks to more than {limit} bytes (limits.decompressed_bytes)")


# A decoder takes a field's bytes, or an array that was made from them. It returns the field's
# value, or a `Picture` that is decoded once the sample's geometry is known. It raises `Ambiguity`
# where a setting has to decide, and may raise any other exception for corrupt data.
Decoder: TypeAlias = Callable[[Any, DecodeContext], Any]
