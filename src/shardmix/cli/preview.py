"""A contact sheet of the first few batches, with each sample labelled by its subset."""

import io
import os
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from shardmix.catalog.images import open_image
from shardmix.config.storage import Limits
from shardmix.errors import ConfigError
from shardmix.util.text import describe_error, printable
from shardmix.util.urls import redact_url

BATCHES, COLUMNS = 6, 8
TILE, GAP, LINE = 128, 8, 16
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


class ContactSheet:
    """Collects the first batches of a run, and draws them as one picture."""

    def __init__(self, path: str) -> None:
        if os.path.splitext(path)[1].lower() not in (".png", ".jpg", ".jpeg", ".webp"):
            raise ConfigError("--preview takes a file name that ends in .png, .jpg or .webp")
        self._path, self._batches = path, list[Mapping[str, Any]]()
        self._font = ImageFont.load_default(12)

    def add(self, batch: Any) -> None:
        if not isinstance(batch, Mapping) or "__subset__" not in batch:
            raise ConfigError("--preview needs batches that are dicts with __subset__, and this collate gives others")
        if len(self._batches) < BATCHES:
            self._batches.append(batch)

    def save(self) -> None:
        columns = min(COLUMNS, max((len(batch["__subset__"]) for batch in self._batches), default=1))
        pitch = TILE + 4 * LINE + 2 * GAP
        sheet = Image.new("RGB", (GAP + max(columns, 3) * (TILE + GAP), GAP + len(self._batches) * pitch), "white")
        pen = ImageDraw.Draw(sheet)
        names = sorted({name for batch in self._batches for name in batch["__subset__"]})
        for number, batch in enumerate(self._batches):
            top, subsets = GAP + number * pitch, batch["__subset__"]
            pen.text(
                (GAP, top),
                f"batch {number}: {min(columns, len(subsets))} of {len(subsets)} samples",
                "black",
                self._font,
            )
            for row, name in enumerate(subsets[:columns]):
                left, y = GAP + row * (TILE + GAP), top + LINE + 2
                values = {k: v[row] for k, v in batch.items() if not k.startswith("__") and hasattr(v, "__getitem__")}
                tile, size = self._tile(values)
                pen.rectangle((left, y, left + TILE - 1, y + LINE), _COLOURS[names.index(name) % len(_COLOURS)])
                pen.text((left + 3, y + 1), self._fitted(name), "white", self._font)
                sheet.paste(tile, (left, y + LINE))
                pen.rectangle((left, y + LINE, left + TILE - 1, y + LINE + TILE - 1), outline="#cccccc")
                key = batch["__key__"][row] if "__key__" in batch else ""
                pen.text((left, y + LINE + TILE + 1), self._fitted(f"{size} {key}".strip()), "#555555", self._font)
                caption = next((f"{k}: {_text(v)}" for k, v in values.items() if size and _is_short(v)), "")
                pen.text((left, y + 2 * LINE + TILE - 1), self._fitted(caption), "#555555", self._font)
        try:
            sheet.save(self._path)
        except OSError as error:
            raise ConfigError(f"--preview: cannot write {redact_url(self._path)}: {describe_error(error)}") from None

    def _fitted(self, text: str) -> str:
        text = printable(text, 60)
        while self._font.getlength(text) > TILE - 4:
            text = text[:-4] + "..."
        return text

    def _tile(self, values: Mapping[str, Any]) -> tuple[Image.Image, str]:
        """The sample's first picture and its size, or else its fields as text."""
        tile = Image.new("RGB", (TILE, TILE), "#f0f1f3")
        picture = next((found for found in map(_picture, values.values()) if found is not None), None)
        if picture is not None:
            smooth = Image.Resampling.NEAREST if max(picture.size) < TILE else Image.Resampling.BICUBIC
            return ImageOps.pad(picture, tile.size, smooth, "#f0f1f3"), f"{picture.height}x{picture.width}"
        texts = (f"{printable(name)}: {_text(value)}" for name, value in values.items() if value is not None)
        lines = [self._fitted(line) for text in texts for line in textwrap.wrap(text, 19)[:4]]
        ImageDraw.Draw(tile).multiline_text((3, 3), "\n".join(lines[:8]), "black", self._font, spacing=3)
        return tile, ""


def _picture(value: Any) -> Image.Image | None:
    if isinstance(value, bytes):
        try:
            image = open_image(io.BytesIO(value))
            small = image.width * image.height <= Limits().image_pixels
            return ImageOps.exif_transpose(image).convert("RGB") if small else None
        except Exception:  # not a picture, so it is shown as text
            return None
    if isinstance(value, Image.Image):
        return value.convert("RGB")
    if not isinstance(value, torch.Tensor | np.ndarray) or value.ndim not in (2, 3) or 0 in value.shape:
        return None
    pixels = torch.as_tensor(value)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels.permute(1, 2, 0) if len(pixels) in (1, 3) else pixels
    if pixels.shape[2] not in (1, 3):
        return None
    if pixels.dtype != torch.uint8:  # normalised values, stretched to fill the range
        pixels = pixels.float().nan_to_num() - pixels.float().nan_to_num().min()
        pixels = (pixels / pixels.max().clamp(min=1e-9) * 255).to(torch.uint8)
    return Image.fromarray(pixels.expand(-1, -1, 3).contiguous().numpy())


def _is_short(value: Any) -> bool:
    """Whether a value can be a picture's caption."""
    if isinstance(value, bytes):
        return _picture(value) is None
    return isinstance(value, str | int | float | dict) or getattr(value, "ndim", None) == 0


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        text = value[:200].decode(errors="replace")
        return f"{len(value):,} bytes" if text.count("\ufffd") > 1 else printable(text)
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.item()) if value.ndim == 0 else f"array {list(value.shape)}"
    return printable(value)
