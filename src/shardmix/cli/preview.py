"""Draws the contact sheet of ``shardmix run --preview``.

It has a row for each of the first few batches, and in it a card for each of the first few samples.
"""

import functools
import itertools
import os
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from shardmix.cli.pictures import as_picture
from shardmix.cli.preview_clips import SHAPE, ClipPainter
from shardmix.cli.preview_labels import LabelPainter
from shardmix.cli.preview_views import pictures_of_views
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError
from shardmix.util.text import describe_error, printable
from shardmix.util.urls import redact_url

_MAX_BATCHES = 6
_MAX_CARDS = 8  # in a row
_MAX_PICTURES = 4  # on a card

# Sizes in pixels. A tile is the square that holds one picture.
_TILE = 128
_GAP = 8
_LINE_HEIGHT = 16
_ROW_HEIGHT = _TILE + 4 * _LINE_HEIGHT + 2 * _GAP  # two lines of text above the tiles, two below
_MIN_ROW_WIDTH = 3 * (_TILE + _GAP)
_MAX_ROW_WIDTH = _MAX_CARDS * (_TILE + _GAP) + _TILE

_BACKGROUND = "#f0f1f3"
_CAPTION_COLOUR = "#555555"
_SUBSET_COLOURS = (
    "#1f6fb2",
    "#c8650f",
    "#2b8a3e",
    "#b8312f",
    "#7a4fa8",
    "#7b5445",
    "#b83f94",
    "#5c6670",
    "#80801a",
    "#128a99",
)


class _Card:
    """One sample on the sheet, with its pictures side by side and its other values as text."""

    def __init__(self, batch: Mapping[str, Any], row: int, settings: Settings) -> None:
        self.subset = _first_name(batch["__subset__"][row])
        self.key = _first_name(batch["__key__"][row]) if "__key__" in batch else ""
        if getattr(batch.get("__entry__"), "ndim", 0) == 1:  # a packed row has a list
            self.key += f" #{int(batch['__entry__'][row])}"
        values = {
            field: column[row]
            for field, column in batch.items()
            if not field.startswith("__") and hasattr(column, "__getitem__")
        }
        painter = LabelPainter(settings, self.subset)
        clips = ClipPainter(values, painter.kind_of)
        draw = functools.partial(_pictures_among, painter=painter)
        pictures = pictures_of_views(clips.values, batch, draw, _TILE)
        self.pictures = clips.paint(dict(list(pictures.items())[:_MAX_PICTURES]), _TILE)
        self.other_values = {
            field: value for field, value in values.items() if field not in pictures
        }
        self.width = _TILE * max(1, len(self.pictures))

    def tile_labels(self) -> list[str]:
        """Return the size and the key for the first tile, and the field's name for the others."""
        if not self.pictures:
            return [self.key]
        first_field, *other_fields = self.pictures
        first = self.pictures[first_field]
        shape = first.info.get(SHAPE) or f"{first.height}x{first.width}"
        return [f"{shape} {self.key}", *other_fields]

    def caption(self) -> str:
        """Return the first short value that is no picture, such as a label or a text."""
        for field, value in self.other_values.items():
            if _is_short(value):
                return f"{field}: {_as_text(value)}"
        return ""


class ContactSheet:
    """Collects the first batches of a run, and saves them as one picture at `path`."""

    def __init__(self, path: str) -> None:
        if os.path.splitext(path)[1].lower() not in (".png", ".jpg", ".jpeg", ".webp"):
            raise ConfigError("--preview takes a file name that ends in .png, .jpg or .webp")
        self._path = path
        self._batches: list[Mapping[str, Any]] = []
        self._font = ImageFont.load_default(12)

    def add(self, batch: Any) -> None:
        """Keep a batch for the sheet, if there is still room."""
        if not isinstance(batch, Mapping) or "__subset__" not in batch:
            raise ConfigError(
                "--preview needs batches that are dicts with __subset__. Have collate keep that "
                "key, or remove collate from the config"
            )
        if len(self._batches) < _MAX_BATCHES:
            self._batches.append(batch)

    def save(self, settings: Settings) -> None:
        """Draw the sheet and write its file. The mix's settings tell the kinds of fields."""
        sheet = self._draw_sheet(settings)
        try:
            sheet.save(self._path)
        except OSError as error:
            cause = describe_error(error)
            raise ConfigError(
                f"--preview: cannot write {redact_url(self._path)}: {cause}"
            ) from None

    def _draw_sheet(self, settings: Settings) -> Image.Image:
        rows = [_cards_that_fit(batch, settings) for batch in self._batches]
        row_widths = [sum(card.width + _GAP for card in cards) for cards in rows]
        width = _GAP + max([_MIN_ROW_WIDTH, *row_widths])
        height = _GAP + len(rows) * _ROW_HEIGHT
        sheet = Image.new("RGB", (width, height), "white")

        colours = self._colour_of_each_subset()
        for number, (batch, cards) in enumerate(zip(self._batches, rows)):
            top = _GAP + number * _ROW_HEIGHT
            title = f"batch {number}: {len(cards)} of {len(batch['__subset__'])} samples"
            ImageDraw.Draw(sheet).text((_GAP, top), title, "black", self._font)
            left = _GAP
            for card in cards:
                self._draw_card(sheet, card, left, top + _LINE_HEIGHT + 2, colours[card.subset])
                left += card.width + _GAP
        return sheet

    def _colour_of_each_subset(self) -> dict[str, str]:
        names = {_first_name(name) for batch in self._batches for name in batch["__subset__"]}
        return dict(zip(sorted(names), itertools.cycle(_SUBSET_COLOURS)))

    def _draw_card(self, sheet: Image.Image, card: _Card, left: int, top: int, colour: str) -> None:
        pen = ImageDraw.Draw(sheet)
        tile_top = top + _LINE_HEIGHT
        tile_bottom = tile_top + _TILE

        def write(x: int, y: int, text: str, text_colour: str) -> None:
            pen.text((x, y), self._fit_to_tile(text), text_colour, self._font)

        pen.rectangle((left, top, left + card.width - 1, tile_top), colour)
        write(left + 3, top + 1, card.subset, "white")

        if card.pictures:
            tiles = [_picture_tile(picture) for picture in card.pictures.values()]
        else:
            tiles = [self._text_tile(card.other_values)]
        for number, (tile, label) in enumerate(zip(tiles, card.tile_labels())):
            x = left + number * _TILE
            sheet.paste(tile, (x, tile_top))
            pen.rectangle((x, tile_top, x + _TILE - 1, tile_bottom - 1), outline="#cccccc")
            write(x, tile_bottom + 1, label, _CAPTION_COLOUR)
        if card.pictures:
            write(left, tile_bottom + _LINE_HEIGHT - 1, card.caption(), _CAPTION_COLOUR)

    def _fit_to_tile(self, text: str) -> str:
        text = printable(text, 60)
        while self._font.getlength(text) > _TILE - 4:
            text = text[:-4] + "..."
        return text

    def _text_tile(self, values: Mapping[str, Any]) -> Image.Image:
        """Return a tile that lists the values of a sample without pictures."""
        lines = []
        for field, value in values.items():
            if value is not None:
                wrapped = textwrap.wrap(f"{printable(field)}: {_as_text(value)}", 19)
                lines += wrapped[:4]
        text = "\n".join(map(self._fit_to_tile, lines[:8]))
        tile = Image.new("RGB", (_TILE, _TILE), _BACKGROUND)
        ImageDraw.Draw(tile).multiline_text((3, 3), text, "black", self._font, spacing=3)
        return tile


def _cards_that_fit(batch: Mapping[str, Any], settings: Settings) -> list[_Card]:
    """Return the cards of a batch's first samples. Wide cards leave room for fewer, down to two."""
    count = min(_MAX_CARDS, len(batch["__subset__"]))
    cards = [_Card(batch, row, settings) for row in range(count)]
    while len(cards) > 2 and sum(card.width for card in cards) > _MAX_ROW_WIDTH:
        cards.pop()
    return cards


def _pictures_among(values: Mapping[str, Any], painter: LabelPainter) -> dict[str, Image.Image]:
    """Return those of a sample's values that are pictures, with photos before masks and depth."""

    def is_not_8_bit(field: str) -> bool:
        return getattr(values[field], "dtype", torch.uint8) != torch.uint8

    pictures = {}
    for field in sorted(values, key=is_not_8_bit):
        value = values[field]
        if isinstance(value, list) and value:  # a list of files is shown by its first
            value = value[0]
        picture = None if painter.is_label(field) else as_picture(value)
        if picture is not None:
            pictures[field] = picture
    return painter.paint(pictures, values)


def _first_name(name: str | list[str]) -> str:
    """Return a sample's key or subset. A packed row has a list of them, and gives the first."""
    if isinstance(name, list):
        return name[0] if name else ""
    return name


def _picture_tile(picture: Image.Image) -> Image.Image:
    is_enlarged = max(picture.size) < _TILE
    resampling = Image.Resampling.NEAREST if is_enlarged else Image.Resampling.BICUBIC
    return ImageOps.pad(picture, (_TILE, _TILE), resampling, _BACKGROUND)


def _is_short(value: Any) -> bool:
    """Return whether a value can be a caption, which an array or a list cannot."""
    return isinstance(value, bytes | str | int | float | dict) or getattr(value, "ndim", None) == 0


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        text = value[:200].decode(errors="replace")
        is_binary = text.count("\ufffd") > 1  # one may come from cutting a character in two
        return f"{len(value):,} bytes" if is_binary else printable(text)
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.item()) if value.ndim == 0 else f"array {list(value.shape)}"
    return printable(value)
