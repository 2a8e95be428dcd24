"""A contact sheet of the first few batches, with each sample labelled by its subset."""

import os
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from shardmix.cli.pictures import as_picture
from shardmix.errors import ConfigError
from shardmix.util.text import describe_error, printable
from shardmix.util.urls import redact_url

BATCHES, COLUMNS = 6, 8
PICTURES = 4  # of one sample
TILE, GAP, LINE = 128, 8, 16
_BLANK = "#f0f1f3"
_COLOURS = (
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
    """One sample on the sheet: its pictures side by side, those in colour first, and its other values."""

    def __init__(self, batch: Mapping[str, Any], row: int) -> None:
        subset, key = batch["__subset__"][row], batch["__key__"][row] if "__key__" in batch else ""
        self.subset, self.key = _first(subset), _first(key)
        values = {
            k: v[row]
            for k, v in batch.items()
            if not k.startswith("__") and hasattr(v, "__getitem__")
        }
        in_order = sorted(
            values, key=lambda name: getattr(values[name], "dtype", torch.uint8) != torch.uint8
        )
        drawn = {
            name: picture
            for name in in_order
            if (picture := as_picture(_first_file(values[name]))) is not None
        }
        self.pictures = dict(list(drawn.items())[:PICTURES])
        self.others = {name: value for name, value in values.items() if name not in drawn}
        self.width = TILE * max(1, len(self.pictures))


class ContactSheet:
    """Collects the first batches of a run, and draws them as one picture."""

    def __init__(self, path: str) -> None:
        if os.path.splitext(path)[1].lower() not in (".png", ".jpg", ".jpeg", ".webp"):
            raise ConfigError("--preview takes a file name that ends in .png, .jpg or .webp")
        self._path, self._batches = path, list[Mapping[str, Any]]()
        self._font = ImageFont.load_default(12)

    def add(self, batch: Any) -> None:
        if not isinstance(batch, Mapping) or "__subset__" not in batch:
            raise ConfigError(
                "--preview needs batches that are dicts with __subset__, and this collate gives others"
            )
        if len(self._batches) < BATCHES:
            self._batches.append(batch)

    def save(self) -> None:
        rows = [
            [_Card(batch, row) for row in range(min(COLUMNS, len(batch["__subset__"])))]
            for batch in self._batches
        ]
        for cards in rows:  # a sample with several pictures takes the room of several
            while (
                len(cards) > 2 and sum(card.width for card in cards) > COLUMNS * (TILE + GAP) + TILE
            ):
                cards.pop()
        width = max(
            [3 * (TILE + GAP), *(sum(card.width + GAP for card in cards) for cards in rows)]
        )
        pitch = TILE + 4 * LINE + 2 * GAP
        sheet = Image.new("RGB", (GAP + width, GAP + len(rows) * pitch), "white")
        names = sorted({_first(name) for batch in self._batches for name in batch["__subset__"]})
        for number, (batch, cards) in enumerate(zip(self._batches, rows)):
            top, left = GAP + number * pitch, GAP
            title = f"batch {number}: {len(cards)} of {len(batch['__subset__'])} samples"
            ImageDraw.Draw(sheet).text((GAP, top), title, "black", self._font)
            for card in cards:
                self._draw(
                    sheet,
                    card,
                    left,
                    top + LINE + 2,
                    _COLOURS[names.index(card.subset) % len(_COLOURS)],
                )
                left += card.width + GAP
        try:
            sheet.save(self._path)
        except OSError as error:
            raise ConfigError(
                f"--preview: cannot write {redact_url(self._path)}: {describe_error(error)}"
            ) from None

    def _draw(self, sheet: Image.Image, card: _Card, left: int, top: int, colour: str) -> None:
        pen, below = ImageDraw.Draw(sheet), top + LINE + TILE
        pen.rectangle((left, top, left + card.width - 1, top + LINE), colour)
        pen.text((left + 3, top + 1), self._fitted(card.subset), "white", self._font)
        tiles = list(map(_tile, card.pictures.values())) or [self._text_tile(card.others)]
        for number, tile in enumerate(tiles):
            x = left + number * TILE
            sheet.paste(tile, (x, top + LINE))
            pen.rectangle((x, top + LINE, x + TILE - 1, below - 1), outline="#cccccc")
        sizes = [f"{picture.height}x{picture.width}" for picture in card.pictures.values()]
        for number, label in enumerate(
            [" ".join([*sizes[:1], card.key]), *list(card.pictures)[1:]]
        ):
            pen.text((left + number * TILE, below + 1), self._fitted(label), "#555555", self._font)
        short = (
            f"{name}: {_text(value)}"
            for name, value in card.others.items()
            if sizes and _is_short(value)
        )
        pen.text((left, below + LINE - 1), self._fitted(next(short, "")), "#555555", self._font)

    def _fitted(self, text: str) -> str:
        text = printable(text, 60)
        while self._font.getlength(text) > TILE - 4:
            text = text[:-4] + "..."
        return text

    def _text_tile(self, values: Mapping[str, Any]) -> Image.Image:
        tile = Image.new("RGB", (TILE, TILE), _BLANK)
        texts = (
            f"{printable(name)}: {_text(value)}"
            for name, value in values.items()
            if value is not None
        )
        lines = [self._fitted(line) for text in texts for line in textwrap.wrap(text, 19)[:4]]
        ImageDraw.Draw(tile).multiline_text(
            (3, 3), "\n".join(lines[:8]), "black", self._font, spacing=3
        )
        return tile


def _first(value: Any) -> str:
    """A packed row has a list in place of a name."""
    return "".join(value[:1]) if isinstance(value, list) else value


def _first_file(value: Any) -> Any:
    """A list of files is shown by its first."""
    return value[0] if isinstance(value, list) and value else value


def _tile(picture: Image.Image) -> Image.Image:
    smooth = Image.Resampling.NEAREST if max(picture.size) < TILE else Image.Resampling.BICUBIC
    return ImageOps.pad(picture, (TILE, TILE), smooth, _BLANK)


def _is_short(value: Any) -> bool:
    """Whether a value can be a picture's caption."""
    return isinstance(value, bytes | str | int | float | dict) or getattr(value, "ndim", None) == 0


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        text = value[:200].decode(errors="replace")
        return f"{len(value):,} bytes" if text.count("\ufffd") > 1 else printable(text)
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.item()) if value.ndim == 0 else f"array {list(value.shape)}"
    return printable(value)
