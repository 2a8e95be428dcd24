"""Decodes one sample by the settings of its subset. Batches and `shardmix check` both go through here."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.plan.scales import Size
from shardmix.process.context import DecodeContext, Decoder
from shardmix.process.decoders import decoder_for, kind_of, name_in
from shardmix.process.geometry import Framing, Geometry, Picture
from shardmix.read.fields import Column
from shardmix.util.text import describe_error, printable

_SMALLEST_MAP = 8


class SampleDecoder:
    """For the samples of the config's subset `name`. `warn` is told of each field that loses something, and what.

    `seen` has each field's `DecodeContext.seen`, and may be shared with the decoders of other subsets.
    """

    def __init__(
        self,
        settings: Settings,
        name: str,
        evaluation: bool,
        warn: Callable[[Column, str], None],
        seen: dict[str, dict[str, Any]],
    ) -> None:
        own = settings.for_samples_of(name)
        self._settings, self._decode, self._warn = settings, own.decode or {}, warn
        self._fields, self._seen = list(own.fields or ()), seen
        self._resized = bool(own.resize or settings.scales)
        self._reshaped = self._resized or own.sets_geometry
        self._framing = Framing(own.crop, own.flip, evaluation, settings.subsets[name].split_by == "aspect")
        self._decoders: dict[Column, tuple[Decoder | None, DecodeContext]] = {}

    def decode(
        self, stored: Mapping[Column, Any], size: Size | None, key: int
    ) -> tuple[dict[str, Any], dict[str, Geometry]]:
        """A sample's values, and the geometry of those that are pictures, the first picture's first.

        Pictures are arrays that may be views of any strides. `key` seeds the sample's own generator.
        """
        values: dict[str, Any] = {}
        pictures: list[Column] = []
        for column, data in stored.items():
            decoder, context = self._decoders.get(column) or self._add_decoder(column)
            try:
                value = values[column.name] = decoder(data, context) if decoder else data
            except Exception as error:  # decoders raise all kinds
                raise _failure(column, error) from error
            if type(value) is Picture:
                pictures.append(column)
        if not pictures:
            return values, {}
        if len(pictures) > 1:
            pictures.sort(key=self._rank)
        headers = [values[column.name] for column in pictures]
        geometries = self._framing.geometries(headers, size, key)
        if self._reshaped:
            self._warn_of_arrays_left_behind(stored, values, headers[0])
        for column, picture, geometry in zip(pictures, headers, geometries):
            try:
                values[column.name] = picture.cut(geometry)
            except Exception as error:
                raise _failure(column, error) from error
        return values, {column.name: geometry for column, geometry in zip(pictures, geometries)}

    def _add_decoder(self, column: Column) -> tuple[Decoder | None, DecodeContext]:
        kind, warn = kind_of(column, self._decode, self._reshaped), functools.partial(self._warn, column)
        decoder = decoder_for(column, kind)
        if decoder is None and kind.name == "auto" and name_in(self._decode, column):
            warn("no decoder goes with its extension, so it stays bytes. Give it a kind, such as audio, or a function")
        if len(self._decoders) > 10_000:  # some data has fields of its own in every sample
            self._decoders.clear()
            self._seen.clear()
        seen = self._seen.setdefault(column.name, {})
        context = DecodeContext(
            kind,
            self._settings.limits,
            self._resized,
            self._settings.exact_resize,
            bool(self._settings.pad),
            warn,
            seen,
        )
        self._decoders[column] = decoder, context
        return decoder, context

    def _rank(self, column: Column) -> tuple[int, int, str]:
        """Pictures count in the order of `fields`, or else of `decode`, and then ``jpg`` comes before ``depth.png``."""
        listed = self._fields or list(self._decode)
        name = column.name if self._fields else name_in(self._decode, column)
        return listed.index(name) if name in listed else len(listed), column.field.count("."), column.name

    def _warn_of_arrays_left_behind(self, stored: Mapping[Column, Any], values: dict[str, Any], first: Picture) -> None:
        for column in stored:
            value = values[column.name]
            if type(value) is np.ndarray and (
                _lies_like(value.shape[:2], first) or _lies_like(value.shape[-2:], first)
            ):
                self._warn(
                    column,
                    "it has the shape of the sample's picture, but is not cropped, scaled or flipped with it. If it "
                    "should be, use the kind depth or mask",
                )


def _lies_like(sides: tuple[int, ...], picture: Picture) -> bool:
    """Whether two axes are a picture's, perhaps turned or scaled. Small ones may be a camera's matrix."""
    if len(sides) < 2 or min(sides) < _SMALLEST_MAP:
        return sides == picture.size
    return math.isclose(max(sides) / min(sides), max(picture.size) / min(picture.size), rel_tol=0.02)


def _failure(column: Column, error: Exception) -> ShardmixError:
    kind = ConfigError if isinstance(error, ConfigError) else DataError
    return kind(f"cannot decode {printable(column.field)!r}: {describe_error(error)}")


def describe_field(column: Column) -> str:
    """How messages name a field."""
    stored = "" if column.name == column.field else f" ({printable(column.field)})"
    return f"the field {printable(column.name)!r}{stored}"
