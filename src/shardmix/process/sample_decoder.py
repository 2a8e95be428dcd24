"""Decodes one sample by the settings of its subset.

Batches, the inference of kinds and `shardmix check` all decode through this module. A sample's
pictures have to be cropped alike, so decoding takes three steps:

1. `open` decodes the other fields, but reads only the header of each picture.
2. `choose_geometries` decides how each picture is oriented, cropped, resized and flipped.
3. `decode_pictures` decodes each picture straight into its geometry.

`prepare` takes the first two steps, and `decode` takes all three. Boxes, points and intrinsics join
the pictures after the second step. Under `views`, each is then replaced with one for each view.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from shardmix.config.clips import is_read_for_times
from shardmix.config.decoding import LABEL_KINDS, PICTURE_KINDS, Kind, Resize
from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.mixture.inferred_kinds import ImageCheck, InferredKind, InferredKinds
from shardmix.plan.scales import Size
from shardmix.process.ambiguity import Ambiguity, AspectMismatch, OddLabels, unclear_kind_error
from shardmix.process.clips import CLIP, ClipCutter, cut_recordings, start_and_length
from shardmix.process.context import DecodeContext, Decoder
from shardmix.process.decoders import decoder_for, holds_images
from shardmix.process.geometry.chooser import FieldPicture, GeometryChooser, ListIndex
from shardmix.process.geometry.picture import Geometry, Picture
from shardmix.process.inference.array_rules import SCALAR_TYPES, check_later_arrays
from shardmix.process.inference.image_rules import check_later_image, replaces_a_photo
from shardmix.process.inference.image_traits import traits_of
from shardmix.process.kinds import (
    BYTES,
    RGB,
    configured_kind,
    extension_of,
    inner_key_of,
    key_in_decode,
    loads_pickle,
)
from shardmix.process.labels import FieldLabels, attach_labels, check_without_picture
from shardmix.process.media.arrays import ArrayWithUnknownAxes
from shardmix.process.media.labels import StoredLabels
from shardmix.process.views import ViewChooser
from shardmix.read.fields import Column
from shardmix.util.images import is_image
from shardmix.util.text import describe_error, printable

_UNLISTED = math.inf
_MAX_CACHED_FIELDS = 10_000  # some data has new field names in every sample
_TYPES_WITH_GEOMETRY = (Picture, ArrayWithUnknownAxes, StoredLabels)
_TYPES_IN_LISTS_OF_FILES = (*_TYPES_WITH_GEOMETRY, list, bytes, type(None))
_AUDIO_EXTENSIONS = ("wav", "flac", "mp3", "ogg", "opus", "m4a", "aac")
_VIDEO_EXTENSIONS = ("mp4", "mov", "mkv", "webm", "avi")


class _PictureRank(NamedTuple):
    """The sort key of a field among the pictures of its sample."""

    position: float  # in the setting `fields`, or else in `decode`. `_UNLISTED` if it is not there
    dots: int  # so that ``jpg`` comes before ``depth.png``
    name: str


class FieldDecoder(NamedTuple):
    """How one field of a subset is decoded."""

    decoder: Decoder | None  # None if the field stays bytes
    context: DecodeContext  # its kind includes what was inferred
    configured: Kind  # the kind as the setting `decode` has it
    inferred: InferredKind | None
    image_check: ImageCheck
    may_hold_plain_arrays: bool  # those are arrays without a kind, which no geometry is applied to
    rank: _PictureRank


class OpenSample(NamedTuple):
    """A sample of whose pictures only the headers have been read."""

    values: dict[str, Any]  # by the field's name in the batch
    pictures: list[FieldPicture]  # sorted, so that the first is the one that the batch reports on
    array_holders: list[tuple[Column, Any]]  # the values that may hold plain arrays
    labels: list[FieldLabels]


class PreparedSample(NamedTuple):
    """A sample that is decoded except for its pictures, whose geometries have been chosen."""

    values: dict[str, Any]  # by the field's name in the batch
    pictures: list[FieldPicture]
    geometries: list[Geometry]  # one for each picture
    unmoved_labels: Sequence[FieldLabels] = ()  # those of a sample without pictures
    crops: Mapping[str, list[Geometry]] = {}  # by view, those of the first picture
    replaced: Set[str] = frozenset()  # the fields whose views have taken their place


def _pixels_as_they_are(field: FieldPicture | FieldLabels, pixels: Any) -> Any:
    return pixels


class SampleDecoder:
    """Decodes the samples of one subset.

    Args:
        settings: The settings of the mix.
        subset: The subset's name in those settings.
        inferred_kinds: What the subset's first samples have shown about its fields.
        evaluation: True to crop at the centre and never flip.
        find_decoder: Returns a field's decoder, given its configured kind.
        makes_views: False gives each picture once, under its plain name, despite `views`.
    """

    def __init__(
        self,
        settings: Settings,
        subset: str,
        inferred_kinds: InferredKinds,
        evaluation: bool,
        find_decoder: Callable[[Column, Kind], Decoder | None] = decoder_for,
        makes_views: bool = True,
    ) -> None:
        sample_settings = settings.for_samples_of(subset)
        self.configured_kinds = sample_settings.decode or {}
        self.has_geometry = settings.has_geometry(subset)
        self._settings = settings
        self._find_decoder = find_decoder
        self._inferred_kinds = inferred_kinds
        self._picked_fields = list(sample_settings.fields or ())
        self._cutter = None
        if settings.has_clips(subset):
            self._cutter = ClipCutter(evaluation, settings.subsets[subset].expand, settings.limits)
        self._listed_picks = settings.listed_fields_of(subset)
        views = settings.views_of(subset)
        self._may_flip = bool(sample_settings.flip) or any(view.flip for view in views.values())
        self._chooser = GeometryChooser(
            crop=sample_settings.crop,
            flip=sample_settings.flip,
            evaluation=evaluation,
            has_aspect_buckets=settings.subsets[subset].split_by == "aspect",
        )
        self._field_decoders: dict[Column, FieldDecoder] = {}
        self._views = ViewChooser(views, self._chooser) if views and makes_views else None
        # These are renamed for the views also where a sample lacks them.
        self._picked_pictures = [
            name
            for name, pick in (sample_settings.fields or {}).items()
            if self._views and self._is_for_pictures(Column(name=name, field=choices_in(pick)[0]))
        ]

    def decode(
        self,
        stored: Mapping[Column, Any],
        size: Resize | None,
        seed: int = 0,
        entry: int | None = 0,
    ) -> tuple[dict[str, Any], Geometry | None]:
        """Return a sample's values by field, and the geometry of its first picture if it has one.

        `prepare` explains the arguments and the errors.
        """
        sample = self.prepare(stored, size, seed, entry)
        self.decode_pictures(sample, _pixels_as_they_are)
        return sample.values, sample.geometries[0] if sample.geometries else None

    def prepare(
        self, stored: Mapping[Column, Any], size: Resize | None, seed: int, entry: int | None = 0
    ) -> PreparedSample:
        """Open a sample, and choose the geometry of each of its pictures.

        Args:
            stored: The sample's fields as the shard has them.
            size: What to resize pictures to, or None to keep their sizes.
            seed: Seeds the sample's random crop, flip and clip.
            entry: Whose stored times give the clip, under `expand`. With None no clip is cut.

        Raises:
            UnclearKind: A field might get a wrong value, unless the user sets its kind.
            DataError: The sample is corrupt.
        """
        try:
            sample = self.open(stored, seed, entry)
            geometries = self.choose_geometries(sample, size, seed)
            prepared = PreparedSample(sample.values, sample.pictures, geometries)
            if sample.labels:
                prepared = self.with_labels(sample, geometries)
        except Ambiguity as ambiguity:
            raise self._refusal(ambiguity) from None
        return self._in_views(self._views, prepared, stored) if self._views else prepared

    def with_labels(self, sample: OpenSample, geometries: list[Geometry]) -> PreparedSample:
        """Give a sample's labels the geometries of their pictures. May raise `Ambiguity`."""
        if sample.pictures:
            pictures, geometries = attach_labels(sample.labels, sample.pictures, geometries)
            return PreparedSample(sample.values, pictures, geometries)
        for field in sample.labels:
            check_without_picture(field)
        return PreparedSample(sample.values, [], [], sample.labels)

    def decode_pictures(
        self, sample: PreparedSample, store: Callable[[FieldPicture | FieldLabels, Any], Any]
    ) -> None:
        """Decode a sample's pictures into its values. This raises the same errors as `prepare`.

        Args:
            sample: What `prepare` returned.
            store: Gets each decoded picture as a NumPy view, which may have any strides. It
                returns the value that the sample holds for that picture.
        """
        for field, geometry in zip(sample.pictures, sample.geometries):
            try:
                pixels = field.picture.decode(geometry)
            except Ambiguity as ambiguity:
                raise self._refusal(ambiguity.in_field(field.column)) from None
            except Exception as error:
                raise _error_in_field(field.column, error) from error
            _set_picture_value(sample.values, field, store(field, pixels))
        for labels in sample.unmoved_labels:
            as_stored = labels.values.astype(np.float32)
            _set_picture_value(sample.values, labels, store(labels, as_stored))

    def open(
        self, stored: Mapping[Column, Any], seed: int = 0, entry: int | None = None
    ) -> OpenSample:
        """Read the header of each picture, and decode all other fields. May raise `Ambiguity`."""
        if len(self._field_decoders) > _MAX_CACHED_FIELDS:
            self._field_decoders.clear()
        sample = OpenSample({}, [], [], [])
        with_unknown_axes: list[tuple[Column, ListIndex, ArrayWithUnknownAxes]] = []
        if self._cutter:
            decoded, sample.values[CLIP] = self._decode_clips(self._cutter, stored, seed, entry)
        else:
            decoded = self._decode_fields(stored)
        for column, value in decoded.items():
            field = self._field_decoders[column]
            sample.values[column.name] = value
            if type(value) is Picture:
                sample.pictures.append(FieldPicture(column, (), field.context.kind, value))
                continue
            if type(value) in SCALAR_TYPES or field.configured.name == "bytes":
                continue
            found = list(_find_pictures(value))
            for index, item in found:
                if type(item) is Picture:
                    sample.pictures.append(FieldPicture(column, index, field.context.kind, item))
                elif type(item) is StoredLabels:
                    sample.labels.append(FieldLabels(column, index, field.configured, item.values))
                else:
                    with_unknown_axes.append((column, index, item))
            if field.may_hold_plain_arrays and not found:
                sample.array_holders.append((column, value))
        if with_unknown_axes:
            sizes = [field.picture.size for field in sample.pictures]
            for column, index, array in with_unknown_axes:
                sample.pictures.append(_resolve_axes(column, index, array, sizes))
        if len(sample.pictures) > 1:
            self._sort_pictures(sample.pictures)
        return sample

    def choose_geometries(
        self, sample: OpenSample, size: Resize | None, seed: int
    ) -> list[Geometry]:
        """Return the geometry of each picture. `size` and `seed` are those of `prepare`.

        Under `views` these are the geometries for the first crop, followed by those for the others.

        Raises:
            Ambiguity: An image does not fit its inferred kind, or an array without a kind looks
                like a picture and would no longer line up with the others.
        """
        for field in sample.pictures:
            if self._field_decoders[field.column].image_check != "nothing":
                self._check_image(field, sample)
        chooser = self._views or self._chooser
        geometries = chooser.choose(sample.pictures, size, seed) if sample.pictures else []
        if self._settings.keeps_shapes:
            self._check_scaled_sizes(sample.pictures, geometries)
        if sample.array_holders:
            moves_pixels = self.has_geometry or any(each.orientation != 1 for each in geometries)
            if moves_pixels:
                self._check_arrays(sample)
        return geometries

    def field_decoder(self, column: Column) -> FieldDecoder:
        """Return how a field is decoded. May raise `Ambiguity`."""
        if column not in self._field_decoders:
            self._field_decoders[column] = self._new_field_decoder(column)
        return self._field_decoders[column]

    def holds_picture(self, column: Column, data: Any) -> bool:
        """Tell whether `open` would find a picture in a field, without decoding it."""
        kind = configured_kind(column, self.configured_kinds, self.has_geometry)
        if kind.name == "auto":
            return holds_images(column, data)
        return kind.name in PICTURE_KINDS and data is not None

    def holds_labels(self, column: Column) -> bool:
        """Tell whether a field has boxes, points or intrinsics."""
        return configured_kind(column, self.configured_kinds, self.has_geometry).name in LABEL_KINDS

    def check_alone(self, column: Column, data: Any) -> None:
        """Raise what `prepare` would for a field, as far as that shows without the others."""
        try:
            self.open({column: data})
        except Ambiguity as ambiguity:
            raise self._refusal(ambiguity) from None

    def would_unpickle(self, column: Column) -> bool:
        """Tell whether decoding a field would load a pickle, which can run code."""
        kind = configured_kind(column, self.configured_kinds, self.has_geometry)
        return loads_pickle(column, kind)

    def count_clips(self, stored: Mapping[Column, Any]) -> int:
        """Return for how many entries a sample stores the times of a clip, or else 1."""
        if self._cutter is None:
            return 1
        kinds = [self.field_decoder(column).configured for column in _for_the_batch(stored)]
        paths = [path for kind in kinds for path in kind.time_paths]
        return self._cutter.count_entries(stored, paths)

    def _decode_fields(self, stored: Mapping[Column, Any]) -> dict[Column, Any]:
        """Return what each field's decoder makes of it."""
        decoded = {}
        for column, data in stored.items():
            field = self._field_decoders.get(column) or self.field_decoder(column)
            try:
                decoded[column] = field.decoder(data, field.context) if field.decoder else data
            except Exception as error:  # decoders raise exceptions of any type
                raise _error_in_field(column, error) from error
        return decoded

    def _decode_clips(
        self, cutter: ClipCutter, stored: Mapping[Column, Any], seed: int, entry: int | None
    ) -> tuple[dict[Column, Any], Any]:
        """Return the fields with their sounds and videos cut, and the clip's start and length."""
        decoded = self._decode_fields(_for_the_batch(stored))
        clips = cutter.choose(decoded, stored, seed, entry)
        for column, value in decoded.items():
            try:
                decoded[column] = cut_recordings(value, clips)
            except Exception as error:
                raise _error_in_field(column, error) from error
        return decoded, start_and_length(clips)

    def _in_views(
        self,
        views: ViewChooser,
        sample: PreparedSample,
        stored: Iterable[Column],
    ) -> PreparedSample:
        """Replace each of a sample's pictures with one for each view."""
        count = len(sample.pictures)
        followers = [
            (field, sample.geometries[i::count]) for i, field in enumerate(sample.pictures)
        ]
        replaced = {field.column.name for field, _ in followers}
        replaced.update(self._picked_pictures, [each.column.name for each in sample.unmoved_labels])
        for column in stored:
            may_be_empty = isinstance(sample.values.get(column.name), list | None)
            if may_be_empty and self._is_for_pictures(column):
                replaced.add(column.name)
        values = views.renamed(dict.fromkeys(self._picked_pictures) | sample.values, replaced)
        crops = views.by_view(followers[0][1]) if followers else {}
        labels = [each for field in sample.unmoved_labels for each in views.repeated(field)]
        prepared = PreparedSample(values, [], [], labels, crops, replaced)
        for field, of_crops in followers:
            for picture, geometry in views.split(field, of_crops):
                prepared.pictures.append(picture)
                prepared.geometries.append(geometry)
        return prepared

    def _is_for_pictures(self, column: Column) -> bool:
        """Tell whether a field is known to have pictures or labels wherever it has a value."""
        kind = configured_kind(column, self.configured_kinds, self.has_geometry)
        if kind.name != "auto":
            return kind.name in (*PICTURE_KINDS, *LABEL_KINDS)
        inferred = self._inferred_kinds.get(column.name)
        return inferred.kind.name in PICTURE_KINDS if inferred else is_image(extension_of(column))

    def _refusal(self, ambiguity: Ambiguity) -> ShardmixError:
        """Return the error for an ambiguity, with the `decode` line that would settle it."""
        unclear = unclear_kind_error([ambiguity], self.configured_kinds)
        # Labels that a function reads were not checked in the first samples, so all may be odd.
        is_one_odd = isinstance(ambiguity, OddLabels) and not callable(ambiguity.suggestion.read)
        if (is_one_odd or isinstance(ambiguity, AspectMismatch)) and self._settings.tolerant:
            return DataError(str(unclear))
        return unclear

    def _new_field_decoder(self, column: Column) -> FieldDecoder:
        if self._views:
            self._views.check_name(column.name)
        configured = configured_kind(column, self.configured_kinds, self.has_geometry)
        decoder = self._find_decoder(column, configured)
        has_no_decoder = decoder is None and configured.name == "auto"
        if has_no_decoder and key_in_decode(self.configured_kinds, column):
            raise _unknown_extension(column)
        inferred = self._inferred_kinds.get(column.name)
        kind, image_check = _effective_kind(configured, inferred)
        pick = self._listed_picks.get(column.name, "")
        context = DecodeContext(
            kind=kind,
            limits=self._settings.limits,
            exact_resize=self._settings.exact_resize,
            pads=bool(self._settings.pad),
            may_flip=self._may_flip,
            has_clips=self._cutter is not None,
            inner_key=inner_key_of(column, pick),
            is_optional=pick.endswith("?"),
        )
        return FieldDecoder(
            decoder=decoder,
            context=context,
            configured=configured,
            inferred=inferred,
            image_check=image_check,
            may_hold_plain_arrays=configured.name in ("auto", "function"),
            rank=self._rank_of(column),
        )

    def _rank_of(self, column: Column) -> _PictureRank:
        listed = self._picked_fields or list(self.configured_kinds)
        key = column.name if self._picked_fields else key_in_decode(self.configured_kinds, column)
        position = listed.index(key) if key in listed else _UNLISTED
        return _PictureRank(position, column.field.count("."), column.name)

    def _sort_pictures(self, pictures: list[FieldPicture]) -> None:
        """Sort a sample's pictures by their rank.

        Unless the settings list all of them, maps come last. Otherwise, naming only a mask in
        `decode` would make it the first picture.
        """
        decoders = self._field_decoders
        maps_last = any(decoders[field.column].rank.position == _UNLISTED for field in pictures)
        pictures.sort(key=lambda field: (maps_last and field.is_map, decoders[field.column].rank))

    def _check_image(self, field: FieldPicture, sample: OpenSample) -> None:
        """Raise `Ambiguity` for an image under `auto` that does not fit its inferred kind."""
        data = field.picture.image_file
        if data is None or (field.kind.name == "rgb" and field.picture.is_jpeg):
            return
        name = field.column.name
        decoder = self._field_decoders[field.column]
        others = {other.column.name for other in sample.pictures} - {name}
        if decoder.inferred is None and replaces_a_photo(name, others, self._inferred_kinds):
            return
        try:
            check_later_image(
                traits_of(data, decoder.context),
                decoder.context.kind,
                decoder.image_check,
                is_only_picture=not others,
                has_geometry=self.has_geometry,
            )
        except Exception as error:
            raise _error_in_field(field.column, error) from error

    def _check_scaled_sizes(self, pictures: list[FieldPicture], geometries: list[Geometry]) -> None:
        """Raise for a picture so narrow that scaling up its shorter side exceeds the limits."""
        for field, geometry in zip(itertools.cycle(pictures), geometries):
            try:
                self._field_decoders[field.column].context.check_pixels(*geometry.size)
            except DataError as error:
                name = printable(field.column.name)
                raise DataError(f"after resizing {name!r}, {error}. Set resize.max") from None

    def _check_arrays(self, sample: OpenSample) -> None:
        """Raise `Ambiguity` for a plain array that probably needs the sample's geometry."""
        sizes = [field.picture.size for field in sample.pictures]
        for column, value in sample.array_holders:
            decoder = self._field_decoders[column]
            check_later_arrays(column, value, decoder.configured, decoder.inferred, sizes)


def _for_the_batch(stored: Mapping[Column, Any]) -> dict[Column, Any]:
    """Leave out the fields that were read only for the times of a clip."""
    return {column: data for column, data in stored.items() if not is_read_for_times(column.name)}


def _effective_kind(configured: Kind, inferred: InferredKind | None) -> tuple[Kind, ImageCheck]:
    """Return the kind that a field's decoder works with, and how closely its images are checked."""
    if configured.name == "auto":
        if inferred and inferred.kind.name in ("rgb", "depth"):
            return inferred.kind, inferred.image_check
        return RGB, "pixels"  # the first samples had no image in this field
    if configured.name == "audio" and configured.rate is None and inferred:
        return configured.changed(rate=inferred.kind.rate), "nothing"
    return configured, "nothing"


def _find_pictures(value: Any, index: ListIndex = ()) -> Iterator[tuple[ListIndex, Any]]:
    """Yield each picture or `StoredLabels` in a decoded value, with its list index."""
    if type(value) in _TYPES_WITH_GEOMETRY:
        yield index, value
    elif type(value) is list:
        for position, entry in enumerate(value):
            if type(entry) not in _TYPES_IN_LISTS_OF_FILES:
                return  # so that a long list of numbers costs nothing
            yield from _find_pictures(entry, (*index, position))


def _resolve_axes(
    column: Column, index: ListIndex, array: ArrayWithUnknownAxes, picture_sizes: list[Size]
) -> FieldPicture:
    try:
        return FieldPicture(column, index, array.context.kind, array.to_picture(picture_sizes))
    except Exception as error:
        raise _error_in_field(column, error) from error


def _set_picture_value(
    values: dict[str, Any], field: FieldPicture | FieldLabels, value: Any
) -> None:
    """Replace a `Picture` among a sample's values, or in one of their lists, with `value`."""
    if not field.list_index:
        values[field.column.name] = value
        return
    entries = values[field.column.name]
    for position in field.list_index[:-1]:
        entries = entries[position]
    entries[field.list_index[-1]] = value


def _unknown_extension(column: Column) -> Ambiguity:
    extension = extension_of(column)
    if extension in _AUDIO_EXTENSIONS:
        suggestion = BYTES.changed(name="audio")
    elif extension in _VIDEO_EXTENSIONS:
        suggestion = BYTES.changed(name="video")
    else:
        suggestion = BYTES
    return Ambiguity(
        "is named in decode, but no decoder goes with its extension",
        suggestion,
        "It needs a kind or a function, or the kind bytes to stay as it is",
        column,
    )


def _error_in_field(column: Column, error: Exception) -> ShardmixError | Ambiguity:
    """Return a decoder's exception as one of ours that names the field."""
    if isinstance(error, Ambiguity):
        return error.in_field(column)
    error_type = ConfigError if isinstance(error, ConfigError) else DataError
    return error_type(f"cannot decode {printable(column.field)!r}: {describe_error(error)}")
