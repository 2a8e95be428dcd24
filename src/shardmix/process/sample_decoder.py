"""Decodes one sample by the settings of its subset. Batches, settling and `shardmix check` all go through here."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from shardmix.config.decoding import Kind
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.mixture.inferred_kinds import ImageCheck, InferredKind, InferredKinds
from shardmix.plan.scales import Size
from shardmix.process import shapes
from shardmix.process.arrays import WaitingArray
from shardmix.process.context import DecodeContext, Decoder
from shardmix.process.decoders import decoder_for
from shardmix.process.doubts import Doubt, MisfitDoubt, refusal
from shardmix.process.framing import FieldPicture, Framing
from shardmix.process.geometry import Geometry, Picture
from shardmix.process.kinds import (
    BYTES,
    DEPTH,
    RGB,
    extension_of,
    kind_of,
    name_in,
    series_of,
    stem_of,
    unpickles,
)
from shardmix.process.looks import Look
from shardmix.read.fields import Column
from shardmix.util.text import describe_error, printable

_UNLISTED = math.inf
_JPEG_START = b"\xff\xd8"
_IN_LISTS_OF_FILES = (Picture, WaitingArray, list, bytes, type(None))
_SOUNDS = ("wav", "flac", "mp3", "ogg", "opus", "m4a", "aac")
_VIDEOS = ("mp4", "mov", "mkv", "webm", "avi")


class FieldDecoder(NamedTuple):
    """How one field of a subset is decoded."""

    decoder: Decoder | None
    context: DecodeContext  # its kind is the settled one
    given: Kind  # as `decode` has it
    settled: InferredKind | None
    watch: ImageCheck
    may_hold_arrays: bool  # that have no kind
    rank: tuple[float, int, str]  # among its sample's pictures


class OpenSample(NamedTuple):
    """A sample whose pictures wait for their geometry."""

    values: dict[str, Any]  # by the names in the batch
    pictures: list[FieldPicture]  # the first picture first
    loose: list[tuple[Column, Any]]  # values that may hold arrays, which no geometry reaches


class SampleDecoder:
    """For the samples of the config's subset `name`, whose first samples have `settled` some kinds.

    It refuses a sample that would get a wrong value, by an `UnclearKind`. Damage is a `DataError`.
    """

    def __init__(
        self, settings: Settings, name: str, settled: InferredKinds, evaluation: bool
    ) -> None:
        subset = settings.for_samples_of(name)
        self._settings, self._settled = settings, settled
        self._fields, self._flips = list(subset.fields or ()), bool(subset.flip)
        self._framing = Framing(
            subset.crop, subset.flip, evaluation, settings.subsets[name].split_by == "aspect"
        )
        self._decoders: dict[Column, FieldDecoder] = {}
        self.kinds = subset.decode or {}
        self.reshaped = settings.has_geometry(name)

    def decode(
        self,
        stored: Mapping[Column, Any],
        size: Size | None,
        key: int = 0,
        place: Callable[[FieldPicture, Any], Any] = lambda picture, pixels: pixels,
    ) -> tuple[dict[str, Any], Geometry | None]:
        """Return a sample's values, and the geometry of its first picture.

        `key` seeds the sample's own generator. `place` gets each decoded picture as a view of any strides, and returns
        what stands for it in the sample.
        """
        try:
            sample = self.open(stored)
            geometries = self.geometries(sample, size, key)
            for field, geometry in zip(sample.pictures, geometries):
                try:
                    pixels = field.picture.cut(geometry)
                except Exception as error:
                    raise _failure(field.column, error) from error
                _put(sample.values, field, place(field, pixels))
        except Doubt as doubt:
            refused = refusal([doubt], self.kinds)
            is_passed_over = isinstance(doubt, MisfitDoubt) and self._settings.tolerant
            raise DataError(str(refused)) if is_passed_over else refused from None
        return sample.values, geometries[0] if geometries else None

    def would_unpickle(self, column: Column) -> bool:
        """Tell whether decoding a field would load a pickle, which can run code."""
        return unpickles(column, kind_of(column, self.kinds, self.reshaped))

    def open(self, stored: Mapping[Column, Any]) -> OpenSample:
        """Decode all but the pictures, of which only the headers are read. This may raise a `Doubt`."""
        if len(self._decoders) > 10_000:  # some data has fields of its own in every sample
            self._decoders.clear()
        sample = OpenSample({}, [], [])
        waiting: list[tuple[Column, tuple[int, ...], WaitingArray]] = []
        for column, data in stored.items():
            field = self._decoders.get(column) or self.field_decoder(column)
            try:
                value = sample.values[column.name] = (
                    field.decoder(data, field.context) if field.decoder else data
                )
            except Exception as error:  # decoders raise all kinds
                raise _failure(column, error) from error
            if type(value) is Picture:
                sample.pictures.append(FieldPicture(column, (), field.context.kind, value))
            elif type(value) not in shapes.PLAIN_TYPES:
                found = [] if field.given.name == "bytes" else list(_pictures_in(value))
                for place, entry in found:
                    if type(entry) is Picture:
                        sample.pictures.append(
                            FieldPicture(column, place, field.context.kind, entry)
                        )
                    else:
                        waiting.append((column, place, entry))
                if field.may_hold_arrays and not found:
                    sample.loose.append((column, value))
        if waiting:
            sizes = [field.picture.size for field in sample.pictures]
            sample.pictures.extend(_with_axes(*entry, sizes) for entry in waiting)
        if len(sample.pictures) > 1:
            self._put_in_order(sample.pictures)
        return sample

    def geometries(self, sample: OpenSample, size: Size | None, key: int) -> list[Geometry]:
        """Return the geometry of each picture, or raise a `Doubt` if a field would get a wrong value under them."""
        for field in sample.pictures:
            if self._decoders[field.column].watch != "nothing":
                self._check_image(field, sample)
        geometries = self._framing.geometries(sample.pictures, size, key) if sample.pictures else []
        if sample.loose and (self.reshaped or any(geometry.turn != 1 for geometry in geometries)):
            for column, value in sample.loose:
                self._check_arrays(column, value, sample)
        return geometries

    def field_decoder(self, column: Column) -> FieldDecoder:
        """Return how a field is decoded. This may raise a `Doubt`."""
        if column in self._decoders:
            return self._decoders[column]
        given = kind = kind_of(column, self.kinds, self.reshaped)
        settled = self._settled.get(column.name)
        watch: ImageCheck = "nothing"
        if given.name == "auto":
            is_settled_picture = settled is not None and settled.kind.name in ("rgb", "depth")
            kind, watch = (
                (settled.kind, settled.image_check)
                if settled and is_settled_picture
                else (RGB, "pixels")
            )
        elif given.name == "audio" and given.rate is None and settled:
            kind = given.changed(rate=settled.kind.rate)
        decoder = decoder_for(column, given)
        if decoder is None and given.name == "auto" and name_in(self.kinds, column):
            raise _doubt_of_extension(column)
        settings = self._settings
        context = DecodeContext(
            kind, settings.limits, settings.exact_resize, bool(settings.pad), self._flips
        )
        may_hold_arrays = given.name in ("auto", "function")
        self._decoders[column] = FieldDecoder(
            decoder, context, given, settled, watch, may_hold_arrays, self._rank(column)
        )
        return self._decoders[column]

    def _put_in_order(self, pictures: list[FieldPicture]) -> None:
        """Pictures count in the order of `fields`, or else of `decode`, and then ``jpg`` comes before ``depth.png``.

        Maps come last unless all pictures are listed, so that giving a mask its kind does not make it the first.
        """
        are_all_listed = all(self._decoders[field.column].rank[0] < _UNLISTED for field in pictures)
        pictures.sort(
            key=lambda field: (
                not are_all_listed and field.is_map,
                self._decoders[field.column].rank,
            )
        )

    def _rank(self, column: Column) -> tuple[float, int, str]:
        listed = self._fields or list(self.kinds)
        name = column.name if self._fields else name_in(self.kinds, column)
        return (
            listed.index(name) if name in listed else _UNLISTED,
            column.field.count("."),
            column.name,
        )

    def _check_image(self, field: FieldPicture, sample: OpenSample) -> None:
        """Refuse an image under `auto` that is unlike those by which its field's kind was settled."""
        data, decoder = field.picture.image_file, self._decoders[field.column]
        if data is None or (field.kind.name == "rgb" and data.startswith(_JPEG_START)):
            return
        others = {other.column.name for other in sample.pictures} - {field.column.name}
        if decoder.settled is None and stands_in_for_photo(
            field.column.name, others, self._settled
        ):
            return
        try:
            doubt = self._doubt_of_image(Look(data, decoder.context), decoder, is_alone=not others)
        except Exception as error:
            raise _failure(field.column, error) from error
        if doubt:
            raise _failure(field.column, doubt)

    def _doubt_of_image(self, look: Look, field: FieldDecoder, is_alone: bool) -> Doubt | None:
        if field.context.kind.name == "depth":
            if look.is_deep or (look.is_grey and not look.is_lossy):
                return None
            reason = "is a photo of 8 bits, but the subset's first samples have more bits and made it depth"
            return Doubt(reason, RGB, "To keep the stored values of all, write depth for rgb")
        if look.is_deep:
            reason = "has more than 8 bits, which the subset's first samples did not show"
            return Doubt(
                reason, DEPTH, "If it holds ids, write mask for depth, and for a photo write rgb"
            )
        needs_pixels = field.watch == "pixels" or look.has_palette
        return (
            look.doubt_of_ids()
            if needs_pixels and not is_alone and look.may_hold_ids(self.reshaped)
            else None
        )

    def _check_arrays(self, column: Column, value: Any, sample: OpenSample) -> None:
        """Refuse an array that should have gone through the sample's geometry."""
        field = self._decoders[column]
        settled = field.settled if field.settled and field.settled.kind.name == "array" else None
        sizes = [other.picture.size for other in sample.pictures]
        for shape in shapes.shapes_in(value):
            if settled and (shape in settled.shapes or shapes.is_like_any(shape, settled.shapes)):
                continue
            # Of shapes that vary, as those of outlines do, some have the aspect of their photo by chance.
            is_written_out = field.given.name == "auto" and shapes.is_written_out(column, value)
            if is_written_out or (settled and settled.shapes_vary):
                is_left_behind = shapes.has_size_of(shape, sizes)
            elif sizes:
                is_left_behind = shapes.has_shape_of(shape, sizes)
            else:
                is_left_behind = not settled and shapes.may_be_lone_picture(column, shape)
            if is_left_behind:
                raise shapes.doubt_of_array(column, field.given, value, shape, is_alone=not sizes)


def stands_in_for_photo(name: str, others: Collection[str], settled: InferredKinds) -> bool:
    """Tell whether a picture's field is a settled photo's but for its extension or number, as an odd PNG's is.

    `others` are the other pictures of its sample. Beside ``jpg``, a ``png`` is something else.
    """
    photos = {series_of(field) for field, found in settled.items() if found.kind.name == "rgb"}
    return series_of(name) in photos and stem_of(name) not in map(stem_of, others)


def _pictures_in(value: Any, place: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Yield each `Picture` or `WaitingArray` of a decoded value, with its place in a list of files."""
    if type(value) in (Picture, WaitingArray):
        yield place, value
    elif type(value) is list:
        for number, entry in enumerate(value):
            if type(entry) not in _IN_LISTS_OF_FILES:  # so a long list of numbers costs nothing
                return
            yield from _pictures_in(entry, (*place, number))


def _with_axes(
    column: Column, place: tuple[int, ...], array: WaitingArray, sizes: list[Size]
) -> FieldPicture:
    try:
        return FieldPicture(column, place, array.context.kind, array.resolved(sizes))
    except Exception as error:
        raise _failure(column, error) from error


def _put(values: dict[str, Any], field: FieldPicture, value: Any) -> None:
    """Put a value in the place of a picture."""
    if not field.place:
        values[field.column.name] = value
        return
    entries = values[field.column.name]
    for number in field.place[:-1]:
        entries = entries[number]
    entries[field.place[-1]] = value


def _doubt_of_extension(column: Column) -> Doubt:
    extension = extension_of(column)
    likely = "audio" if extension in _SOUNDS else "video" if extension in _VIDEOS else "bytes"
    return Doubt(
        "is named in decode, but no decoder goes with its extension",
        BYTES.changed(name=likely),
        "It needs a kind or a function, or the kind bytes to stay as it is",
        column,
    )


def _failure(column: Column, error: Exception) -> ShardmixError | Doubt:
    if isinstance(error, Doubt):
        return Doubt(error.reason, error.kind, error.advice, column)
    kind = ConfigError if isinstance(error, ConfigError) else DataError
    return kind(f"cannot decode {printable(column.field)!r}: {describe_error(error)}")
