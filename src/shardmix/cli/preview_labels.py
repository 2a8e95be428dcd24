"""Draws boxes, points and flow, for ``shardmix run --preview``."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from shardmix.config.decoding import LABEL_KINDS, MAP_KINDS, Kind
from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.config.views import view_of
from shardmix.mixture.mixture import configured_name
from shardmix.process.collate import is_array
from shardmix.process.kinds import configured_kind
from shardmix.read.fields import Column

_BOX_COLOUR = "#00e676"
_POINT_COLOURS = ("#ff1744", "#2979ff", "#ffea00", "#d500f9", "#00e5ff", "#ff9100")
_STROKES_PER_SIDE = 100  # so that a line is about one pixel wide in a tile

Pictures = dict[str, Image.Image]


class LabelPainter:
    """Draws the labels of one subset's samples. `subset` is its name in a batch."""

    def __init__(self, settings: Settings, subset: str) -> None:
        name = configured_name(settings, subset)
        samples = settings.for_samples_of(name) if name else settings  # a collate may rename it
        self._decode = samples.decode or {}
        self._picks = samples.fields or {}
        self._view_names = settings.view_names

    def is_label(self, field: str) -> bool:
        """Tell whether a field holds coordinates, and so is no picture despite its shape."""
        return self.kind_of(field).name in LABEL_KINDS

    def paint(self, pictures: Pictures, values: Mapping[str, Any]) -> Pictures:
        """Return a sample's pictures with flow in colours, and with its labels drawn on them."""
        painted = dict(pictures)
        arrays = {field: _first_of(value) for field, value in values.items()}
        arrays = {field: np.asarray(value) for field, value in arrays.items() if is_array(value)}
        for field in pictures.keys() & arrays.keys():
            if self.kind_of(field).name == "flow" and arrays[field].shape[:-2] == (2,):
                painted[field] = _flow_in_colours(arrays[field])
        for field, array in arrays.items():
            kind = self.kind_of(field)
            picture = self._picture_under(kind, painted)
            if picture and kind.name == "boxes" and array.shape[-1:] == (4,):
                _draw_boxes(picture, array)
            elif picture and kind.name == "points" and array.shape[-1:] in ((2,), (3,)):
                _draw_points(picture, array, kind)
        return painted

    def _picture_under(self, kind: Kind, pictures: Pictures) -> Image.Image | None:
        named = [field for field in pictures if self._without_view(field) == kind.of]
        photos = [field for field in pictures if self.kind_of(field).name not in MAP_KINDS]
        return next((pictures[field] for field in [*named, *photos, *pictures]), None)

    def _without_view(self, field: str) -> str:
        return field.rpartition(".")[0] if view_of(field) in self._view_names else field

    def kind_of(self, field: str) -> Kind:
        """Return the kind that `decode` gives a field of the batch."""
        name = self._without_view(field)
        column = Column(name, choices_in(self._picks.get(name, name))[0])
        return configured_kind(column, self._decode, has_geometry=False)


def _first_of(value: Any) -> Any:
    """Return the first of a list of files, which is the one that the sheet shows."""
    return value[0] if isinstance(value, list) and value else value


def _stroke_for(picture: Image.Image) -> int:
    return max(1, round(max(picture.size) / _STROKES_PER_SIDE))


def _draw_boxes(picture: Image.Image, boxes: Any) -> None:
    """Outline each box that has an area. Padding has none, nor has a box outside the crop."""
    pen = ImageDraw.Draw(picture)
    for left, top, right, bottom in boxes.reshape(-1, 4).tolist():
        if right > left and bottom > top:
            corners = (left, top, max(left, right - 1), max(top, bottom - 1))
            pen.rectangle(corners, outline=_BOX_COLOUR, width=_stroke_for(picture))


def _draw_points(picture: Image.Image, points: Any, kind: Kind) -> None:
    """Draw a dot for each visible point. Its number gives its colour, so a swap can be seen."""
    if not points.size:
        return
    pen = ImageDraw.Draw(picture)
    radius = 2 * _stroke_for(picture)
    for figure in np.atleast_2d(points).reshape(-1, *points.shape[-2:]).tolist():
        for (x, y, *third), colour in zip(figure, itertools.cycle(_POINT_COLOURS)):
            is_hidden = third == [0] and kind.visibility is not False
            is_padding = x == y == 0
            is_inside = 0 <= x <= picture.width and 0 <= y <= picture.height
            if is_inside and not is_hidden and not is_padding:
                pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)


def _flow_in_colours(flow: Any) -> Image.Image:
    """Show the direction of flow [2, H, W] as hue and its length as saturation.

    Motion to the right is red, to the left cyan, and no motion is white.
    """
    x, y = np.nan_to_num(flow.astype(np.float64), posinf=0, neginf=0)
    length = np.hypot(x, y)
    longest = max(np.percentile(length, 99), 1e-9)  # files mark unknown flow with huge values
    hue = np.arctan2(y, x) / (2 * np.pi) % 1
    channels = np.dstack([hue, np.minimum(length / longest, 1), np.ones_like(hue)])
    pixels = (channels * 255).astype(np.uint8)
    return Image.frombytes("HSV", pixels.shape[1::-1], pixels.tobytes()).convert("RGB")
