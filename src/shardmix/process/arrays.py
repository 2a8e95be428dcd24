"""Arrays as the source of a picture, and the kind `array`."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.errors import DataError
from shardmix.plan.scales import Size
from shardmix.process import image_files
from shardmix.process.context import DecodeContext
from shardmix.process.doubts import Doubt
from shardmix.process.geometry import Picture, same_aspect
from shardmix.process.image_files import Values
from shardmix.util.npy import is_npy
from shardmix.util.text import first_few

_MIDDLEBURY_FLOW = b"PIEH"
_USUAL_CHANNELS = {"flow": (2,), "normals": (3,), "rgb": (1, 3, 4), "video": (1, 3, 4)}


class WaitingArray(NamedTuple):
    """An array whose channels may be its first or its last axis. The sample's other pictures may tell which."""

    values: Values
    context: DecodeContext
    finish: Callable[[Values], Picture]  # gets the values with their channels before their rows

    def resolved(self, sizes: Sequence[Size]) -> Picture:
        """Return the picture, given the sizes of the sample's others."""
        axes = (
            self.context.kind.axes
            or _axes_by_pictures(self.values, sizes)
            or self._axes_by_channels()
        )
        values = self.values if axes == "chw" else np.moveaxis(self.values, -1, -3)
        _check_size(values, self.context)
        return self.finish(values)

    def _axes_by_channels(self) -> str:
        kind, first, last = self.context.kind, self.values.shape[-3], self.values.shape[-1]
        for usual in (_USUAL_CHANNELS.get(kind.name, (1,)), (1, 2, 3, 4)):
            if (first in usual) != (last in usual):
                return "chw" if first in usual else "hwc"
        likely, other = ("chw", "hwc") if first < last else ("hwc", "chw")
        raise Doubt(
            f"is an array {list(self.values.shape)}, and no picture of the sample shows which of its axes has the "
            "channels",
            kind.changed(axes=likely),
            f"If they are the {'last' if likely == 'chw' else 'first'} axis, write {other} for {likely}",
        )


def array(source: Any, context: DecodeContext) -> Any:
    """The kind `array`. A mapping, such as an npz, stays a mapping."""
    if isinstance(source, Mapping):
        return source
    if not is_image_file(source):
        return _numbers_in(source)
    image = image_files.opened(source, context)
    image_files.refuse_inexact(image, source)
    refuse_more_frames(image, source, context)
    return image_files.stored_values(image, source).copy()  # Pillow's memory is read-only


def is_image_file(source: Any) -> bool:
    return type(source) is bytes and not is_npy(source) and not source.startswith(_MIDDLEBURY_FLOW)


def refuse_more_frames(image: Any, data: bytes, context: DecodeContext) -> None:
    if image_files.has_more_frames(image, data):
        raise Doubt(
            "has several pages or frames, and all but the first would be lost",
            context.kind.changed(read='"module:function"'),
            "Name a function that makes one array of its bytes",
        )


def picture_of(
    source: Any, context: DecodeContext, finish: Callable[[Values], Picture]
) -> Picture | WaitingArray:
    """Return the picture that `finish` makes of an array as [C, H, W], or of a video's as [T, C, H, W]."""
    if isinstance(source, Mapping):
        source = _only_entry(source, context)
    values, is_video = _numbers_in(source), context.kind.name == "video"
    if values.ndim - is_video not in (2, 3) or values.dtype.kind not in "biuf":
        wanted = "[T, H, W, C] or [T, C, H, W]" if is_video else "[H, W], [H, W, C] or [C, H, W]"
        raise DataError(
            f"it is an array {list(values.shape)} of {values.dtype}, and not {wanted} of numbers"
        )
    if values.ndim - is_video == 3:
        return WaitingArray(values, context, finish)
    _check_size(values, context)
    return finish(np.expand_dims(values, -3))


def _check_size(values: Values, context: DecodeContext) -> None:
    if not all(values.shape[-2:]):
        raise DataError("it is an array with no pixels")
    context.check_pixels(*values.shape[-2:])


def _only_entry(entries: Mapping[Any, Any], context: DecodeContext) -> Any:
    if len(entries) != 1:
        raise Doubt(
            f"holds {first_few(entries) or 'nothing'}, and a picture is one array",
            context.kind.changed(read='"module:function"'),
            "Name a function that takes that array from its bytes. To have several, pick the file once for each in "
            "fields",
        )
    [entry] = entries.values()
    return entry


def _numbers_in(source: Any) -> Values:
    if type(source) is bytes and is_npy(source):
        return np.load(io.BytesIO(source), allow_pickle=False)
    if type(source) is bytes and source.startswith(_MIDDLEBURY_FLOW):
        width, height = np.frombuffer(source, "<u4", 2, 4).tolist()
        return np.frombuffer(source, "<f4", offset=12).reshape(height, width, 2).copy()
    values = np.asarray(source)
    if values.dtype.kind not in "biufc":
        raise DataError(f"it holds a {type(source).__name__} that is no array of numbers")
    return values


def _axes_by_pictures(values: Values, sizes: Sequence[Size]) -> str | None:
    """Return the order under which an array has a picture's size, or else its aspect, if only one order has."""
    sides = {"chw": values.shape[-2:], "hwc": values.shape[-3:-1]}
    either_way = [*sizes, *((width, height) for height, width in sizes)]
    exact = [axes for axes in sides if sides[axes] in either_way]
    scaled = [
        axes
        for axes in sides
        if min(sides[axes]) > 4 and any(same_aspect(sides[axes], s) for s in either_way)
    ]
    fitting = exact or scaled
    return fitting[0] if len(fitting) == 1 else None
