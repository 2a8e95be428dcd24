"""Decodes the kind `array`, and opens an array as the source of a picture."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.plan.scales import Size
from shardmix.process.ambiguity import FUNCTION_PLACEHOLDER, Ambiguity
from shardmix.process.context import DecodeContext
from shardmix.process.geometry.picture import Picture, same_aspect
from shardmix.process.media import image_files
from shardmix.process.media.image_files import Values
from shardmix.util.npy import is_npy
from shardmix.util.text import first_few

_FLO_SIGNATURE = b"PIEH"  # of a .flo file, the Middlebury format for optical flow
_USUAL_CHANNELS = {"flow": (2,), "normals": (3,), "rgb": (1, 3, 4), "video": (1, 3, 4)}
_MAX_LIKELY_CHANNELS = 4


class ArrayWithUnknownAxes(NamedTuple):
    """An array that may be CHW or HWC. The sizes of its sample's other pictures may tell which."""

    values: Values
    context: DecodeContext
    make_picture: Callable[[Values], Picture]  # takes the values as [..., C, H, W]

    def to_picture(self, picture_sizes: Sequence[Size]) -> Picture:
        """Decide the order of the axes, given the sizes of the sample's other pictures."""
        axes = (
            self.context.kind.axes
            or self._axes_by_picture_sizes(picture_sizes)
            or self._axes_by_channel_count()
        )
        values = self.values if axes == "chw" else np.moveaxis(self.values, -1, -3)
        _check_size(values, self.context)
        return self.make_picture(values)

    def _axes_by_picture_sizes(self, picture_sizes: Sequence[Size]) -> str | None:
        """Return the order in which the array has a picture's size, or else its aspect ratio.

        Return None if both orders fit, or neither.
        """
        sizes = [*picture_sizes, *((width, height) for height, width in picture_sizes)]

        def has_aspect_of_a_picture(sides: Sequence[int]) -> bool:
            may_be_channels = min(sides) <= _MAX_LIKELY_CHANNELS
            return not may_be_channels and any(same_aspect(sides, size) for size in sizes)

        sides_by_axes = {"chw": self.values.shape[-2:], "hwc": self.values.shape[-3:-1]}
        exact = [axes for axes, sides in sides_by_axes.items() if sides in sizes]
        scaled = [axes for axes, sides in sides_by_axes.items() if has_aspect_of_a_picture(sides)]
        fitting = exact or scaled
        return fitting[0] if len(fitting) == 1 else None

    def _axes_by_channel_count(self) -> str:
        """Return the only order that gives a usual number of channels, or raise `Ambiguity`."""
        kind = self.context.kind
        first = self.values.shape[-3]
        last = self.values.shape[-1]
        for usual in (_USUAL_CHANNELS.get(kind.name, (1,)), range(1, _MAX_LIKELY_CHANNELS + 1)):
            if (first in usual) != (last in usual):
                return "chw" if first in usual else "hwc"
        reason = (
            f"is an array {list(self.values.shape)}, and no picture of the sample shows which of "
            "its axes has the channels"
        )
        if first < last:
            advice = "If they are the last axis, write hwc for chw"
            raise Ambiguity(reason, kind.changed(axes="chw"), advice)
        advice = "If they are the first axis, write chw for hwc"
        raise Ambiguity(reason, kind.changed(axes="hwc"), advice)


def decode_array(source: Any, context: DecodeContext) -> Any:
    """Decode the kind `array`. A mapping, such as that of an npz file, stays a mapping."""
    if isinstance(source, Mapping):
        return source
    if not is_image_file(source):
        return _to_numpy(source)
    image = image_files.open_losslessly(source, context)
    return image_files.stored_values(image, source).copy()  # Pillow's memory is read-only


def is_image_file(source: Any) -> bool:
    """Tell whether a decoder's input is for Pillow, and is not an array or a file of one."""
    return type(source) is bytes and not is_npy(source) and not source.startswith(_FLO_SIGNATURE)


def open_array_as_picture(
    source: Any, context: DecodeContext, make_picture: Callable[[Values], Picture]
) -> Picture | ArrayWithUnknownAxes:
    """Check that an array can be a picture, and return that picture if its axes are clear.

    Args:
        source: An array, nested lists, the bytes of an npy or flo file, or a mapping with one of
            these as its only entry.
        context: The field's settings.
        make_picture: Takes the values as [C, H, W], or those of a video as [T, C, H, W].
    """
    if isinstance(source, Mapping):
        source = _only_entry(source, context)
    values = _to_numpy(source)
    is_video = context.kind.name == "video"
    frame_axes = values.ndim - 1 if is_video else values.ndim
    if frame_axes not in (2, 3) or values.dtype.kind not in "biuf":
        expected = "[T, H, W, C] or [T, C, H, W]" if is_video else "[H, W], [H, W, C] or [C, H, W]"
        raise DataError(
            f"it is an array {list(values.shape)} of {values.dtype}, and not {expected} of numbers"
        )
    if frame_axes == 3:
        return ArrayWithUnknownAxes(values, context, make_picture)
    _check_size(values, context)
    return make_picture(np.expand_dims(values, -3))


def _check_size(values: Values, context: DecodeContext) -> None:
    height, width = values.shape[-2:]
    if not height or not width:
        raise DataError("it is an array with no pixels")
    context.check_pixels(height, width)


def _only_entry(entries: Mapping[Any, Any], context: DecodeContext) -> Any:
    if len(entries) != 1:
        raise Ambiguity(
            f"holds {first_few(entries) or 'nothing'}, and a picture is one array",
            context.kind.changed(read=FUNCTION_PLACEHOLDER),
            "Name a function that takes that array from its bytes. To have several, pick the file "
            "once for each in fields",
        )
    [entry] = entries.values()
    return entry


def _to_numpy(source: Any) -> Values:
    """Return the array in the bytes of an npy or flo file, or in anything that NumPy converts."""
    if type(source) is bytes and is_npy(source):
        return np.load(io.BytesIO(source), allow_pickle=False)
    if type(source) is bytes and source.startswith(_FLO_SIGNATURE):
        width, height = np.frombuffer(source, "<u4", count=2, offset=4).tolist()
        return np.frombuffer(source, "<f4", offset=12).reshape(height, width, 2).copy()
    values = np.asarray(source)
    if values.dtype.kind not in "biufc":
        raise DataError(f"it holds a {type(source).__name__} that is not an array of numbers")
    return values
