"""Draws the crops of one view side by side, for ``shardmix run --preview``."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image, ImageOps

from shardmix.cli.preview_clips import SHAPE
from shardmix.config.views import name_in_view, view_of

_MOST_CROPS = 16
_GAP = 2  # pixels between two crops

Pictures = dict[str, Image.Image]


def pictures_of_views(
    values: Mapping[str, Any],
    batch: Mapping[str, Any],
    draw: Callable[[Mapping[str, Any]], Pictures],
    side: int,
) -> Pictures:
    """Return a sample's pictures, with a grid of crops for each one that is in a view.

    Args:
        values: The sample's values.
        batch: Its batch, which shows what views there are.
        draw: Returns the pictures among the values of a sample. It gets each crop as one.
        side: The height and width of a grid.
    """
    counts = {
        view_of(name): len(crops[0])
        for name, crops in batch.items()
        if name == name_in_view("__crop__", view_of(name))
    }
    others = {name: value for name, value in values.items() if view_of(name) not in counts}
    grids: Pictures = {}
    for view, count in counts.items():
        crops = [draw(_one_crop(values, view, crop)) for crop in range(min(count, _MOST_CROPS))]
        for name in crops[0]:
            grids[name] = _grid([pictures[name] for pictures in crops], side)
    return grids | draw(others)


def _one_crop(values: Mapping[str, Any], view: str, crop: int) -> dict[str, Any]:
    """Return the fields of a view, as a sample with only this crop would have them."""

    def of_crop(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(of_crop, value))
        return value[crop] if getattr(value, "ndim", 0) and crop < len(value) else None

    return {name: of_crop(value) for name, value in values.items() if view_of(name) == view}


def _grid(crops: list[Image.Image], side: int) -> Image.Image:
    columns = math.ceil(math.sqrt(len(crops)))
    cell = side // columns
    grid = Image.new("RGB", (side, side), "white")
    grid.info[SHAPE] = f"{crops[0].height}x{crops[0].width}"
    for number, crop in enumerate(crops):
        row, column = divmod(number, columns)
        grid.paste(ImageOps.contain(crop, (cell - _GAP,) * 2), (column * cell, row * cell))
    return grid
