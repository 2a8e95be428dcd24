"""Draws a strip of a video's frames and a sound's waveform, for ``shardmix run --preview``."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from shardmix.cli.pictures import as_picture
from shardmix.config.decoding import Kind

SHAPE = "shape"  # the key in a picture's `info` of what to show in place of its size
_BACKGROUND = "#f0f1f3"
_WAVE_COLOUR = "#1f6fb2"
_AXIS_COLOUR = "#cccccc"
_MAX_CHANNELS = 8

Pictures = dict[str, Image.Image]


class ClipPainter:
    """Draws the sounds and videos of one sample.

    Args:
        values: The sample's values. A transform may have changed what their kinds gave.
        kind_of: Returns a field's kind.

    Attributes:
        values: The same, with sounds and videos cut to their lengths before padding.
    """

    def __init__(self, values: Mapping[str, Any], kind_of: Callable[[str], Kind]) -> None:
        self.values = dict(values)
        self._sounds: dict[str, torch.Tensor] = {}
        self._videos: dict[str, torch.Tensor] = {}
        for field, value in values.items():
            if isinstance(value, list) and value:  # a list of files is shown by its first
                value = value[0]
            if not (isinstance(value, torch.Tensor) and value.ndim and value.numel()):
                continue
            kind = kind_of(field).name
            if kind == "audio" and value.ndim <= 2 and value[0].numel() <= _MAX_CHANNELS:
                self.values[field] = self._sounds[field] = self._unpadded(field, value)
            elif kind == "video" and value.ndim == 4:
                self.values[field] = self._videos[field] = self._unpadded(field, value)

    def _unpadded(self, field: str, value: torch.Tensor) -> torch.Tensor:
        return value[: max(1, int(self.values.get(f"{field}_lengths", len(value))))]

    def paint(self, pictures: Pictures, side: int) -> Pictures:
        """Return a sample's pictures with a strip for each video, and then its waveforms."""
        painted: Pictures = {}
        for field, picture in pictures.items():
            if field in self._videos:
                painted |= _strip(field, self._videos[field], middle=picture)
            elif field not in self._sounds:
                painted[field] = picture
        return painted | {field: _waveform(sound, side) for field, sound in self._sounds.items()}


def _strip(field: str, frames: torch.Tensor, middle: Image.Image) -> Pictures:
    """Return up to five frames from the first to the last. The `middle` one has its labels."""
    count = len(frames)
    strip: Pictures = {}
    for index in sorted({0, count // 4, count // 2, 3 * count // 4, count - 1}):
        picture = middle if index == count // 2 else as_picture(frames[index])
        strip[f"{field}, frame {index}" if index else field] = picture or middle
    return strip


def _waveform(sound: torch.Tensor, side: int) -> Image.Image:
    """Draw the range of the samples under each column. The height spans -1 to 1."""
    samples = np.nan_to_num(sound.reshape(len(sound), -1).float().numpy()).clip(-1, 1)
    firsts = np.arange(side) * len(samples) // side
    lows = np.minimum.reduceat(samples.min(axis=1), firsts)
    highs = np.maximum.reduceat(samples.max(axis=1), firsts)
    middle = (side - 1) / 2
    picture = Image.new("RGB", (side, side), _BACKGROUND)
    picture.info[SHAPE] = str(list(sound.shape))
    pen = ImageDraw.Draw(picture)
    pen.line((0, middle, side, middle), _AXIS_COLOUR)
    for column, (low, high) in enumerate(zip(lows.tolist(), highs.tolist())):
        pen.line((column, middle * (1 - high), column, middle * (1 - low)), _WAVE_COLOUR)
    return picture
