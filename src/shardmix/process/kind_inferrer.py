"""Collects what a subset's first samples hold in each field, and infers the fields' kinds."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from shardmix.catalog.outlines import ValueOutline
from shardmix.config.decoding import LABEL_KINDS, MAP_KINDS, PICTURE_KINDS, Kind
from shardmix.config.settings import Settings
from shardmix.errors import DataError
from shardmix.mixture.inferred_kinds import InferredKind, InferredKinds
from shardmix.process.ambiguity import Ambiguity, unclear_kind_error
from shardmix.process.decoders import rate_reader_for
from shardmix.process.geometry.picture import same_aspect
from shardmix.process.inference import value_outlines
from shardmix.process.inference.array_rules import (
    ArrayObservation,
    array_shapes_in,
    infer_array_kind,
)
from shardmix.process.inference.image_rules import (
    ImageObservation,
    infer_image_kind,
    is_rare_photo_variant,
)
from shardmix.process.inference.image_traits import ImageTraits, traits_of
from shardmix.process.kinds import UNOPENED_EXTENSIONS, WEBDATASET_EXTENSIONS, extension_of
from shardmix.process.sample_decoder import OpenSample, SampleDecoder
from shardmix.read.fields import Column
from shardmix.util.images import is_image

T = TypeVar("T")


class FirstSample(NamedTuple):
    """One of a subset's first samples, as it is stored."""

    stored: dict[Column, Any]
    # False if no batch would hold these fields together, as when a sample's partner in a join was
    # not among the join's first samples, and another took its place.
    is_exact: bool


class _Observations:
    """What the first samples hold, by field."""

    def __init__(self) -> None:
        self.images: defaultdict[Column, list[ImageObservation]] = defaultdict(list)
        self.arrays: defaultdict[Column, list[ArrayObservation]] = defaultdict(list)
        self.sample_rates: defaultdict[Column, list[int]] = defaultdict(list)


class KindInferrer:
    """Infers the kinds of a subset's fields. It runs no function of the user's, and no pickle.

    Args:
        settings: The settings of the mix.
        subset: The subset's name in those settings.
    """

    def __init__(self, settings: Settings, subset: str) -> None:
        self._settings = settings
        self._subset = subset
        self._decoder = self._new_decoder({})

    def _new_decoder(self, inferred: InferredKinds) -> SampleDecoder:
        return SampleDecoder(
            self._settings,
            self._subset,
            inferred,
            evaluation=True,
            find_decoder=value_outlines.decoder_for,
        )

    def needs_values(self, column: Column, example: Any) -> bool:
        """Tell whether a field's values have to be read to infer its kind.

        Args:
            column: The field.
            example: One of its values, or a placeholder of the same type. That of a column of
                nested lists is ``[[]]``.
        """
        kind = self._configured_kind(column)
        if kind.name in LABEL_KINDS:  # the values may show another form than the default
            names_form = kind.units and (kind.format or kind.name != "boxes")
            return not names_form and self._can_open(column)
        if kind.name != "auto":
            return kind.name == "audio" and kind.rate is None
        extension = extension_of(column)
        if extension in ("npy", "npz"):
            return self._decoder.has_geometry
        if not column.of_row:
            return is_image(extension)
        if type(example) is bytes:
            return extension not in WEBDATASET_EXTENSIONS  # it may be an image
        if not self._decoder.has_geometry:
            return False
        return _is_placeholder_of_nested_lists(example) or bool(array_shapes_in(example))

    def is_configured_map(self, column: Column) -> bool:
        """Tell whether `decode` makes a field a map or labels that open without the user's code."""
        kind = self._configured_kind(column)
        return kind.name in (*MAP_KINDS, *LABEL_KINDS) and self._can_open(column)

    def is_configured_picture(self, column: Column) -> bool:
        """Tell whether `decode` gives a field one of the kinds of pictures."""
        return self._configured_kind(column).name in PICTURE_KINDS

    def can_use(self, column: Column, outline: ValueOutline) -> bool:
        """Tell whether `infer` gives the same for a value's outline as for the value."""
        kind = self._configured_kind(column)
        if kind.name == "audio" and not kind.rate:
            return value_outlines.has_rates(outline)
        return not self._can_open(column) or value_outlines.answers_for(outline, column, kind)

    def infer(self, samples: Sequence[FirstSample]) -> InferredKinds:
        """Return the kinds that the samples show. Corrupt files are left for reading to report.

        Raises:
            UnclearKind: The samples leave some kinds open. The one error names all those fields.
        """
        observations = _Observations()
        for sample in samples:
            self._observe_images_and_arrays(sample, observations)
            self._observe_sample_rates(sample, observations)

        has_geometry = self._decoder.has_geometry
        inferred: dict[str, InferredKind] = {}
        ambiguities: list[Ambiguity] = []
        for column, arrays in _merge_by_name(observations.arrays):
            configured = self._configured_kind(column)
            with _collect_ambiguity(column, ambiguities):
                if kind := infer_array_kind(column, configured, arrays, has_geometry):
                    inferred[column.name] = kind
        for column, images in _merge_by_name(observations.images):
            if is_rare_photo_variant(column.name, images, len(samples), inferred):
                continue  # it is converted to `rgb`, as it would be in a later sample
            with _collect_ambiguity(column, ambiguities):
                inferred[column.name] = infer_image_kind(images, has_geometry)
        for column, rates in _merge_by_name(observations.sample_rates):
            with _collect_ambiguity(column, ambiguities):
                inferred[column.name] = _infer_sample_rate(self._configured_kind(column), rates)
        if ambiguities:
            raise unclear_kind_error(ambiguities, self._decoder.configured_kinds)
        self._check_geometries(samples, inferred)
        return dict(sorted(inferred.items()))

    def _configured_kind(self, column: Column) -> Kind:
        try:
            return self._decoder.field_decoder(column).configured
        except Ambiguity as ambiguity:
            raise unclear_kind_error([ambiguity], self._decoder.configured_kinds) from None

    def _can_open(self, column: Column) -> bool:
        """Tell whether a field may take a geometry, and opens without the user's code or torch."""
        kind = self._configured_kind(column)
        if kind.name not in ("auto", *PICTURE_KINDS, *LABEL_KINDS) or kind.read:
            return False
        return extension_of(column) not in UNOPENED_EXTENSIONS

    def _observe_images_and_arrays(self, sample: FirstSample, observations: _Observations) -> None:
        """Record the images and arrays in a sample's fields under `auto`."""
        # Each field is opened alone, so that one that fails does not hide the others.
        opened: dict[Column, OpenSample] = {}
        for column in filter(self._can_open, sample.stored):
            with contextlib.suppress(DataError, Ambiguity):
                opened[column] = self._decoder.open({column: sample.stored[column]})
        picture_columns = self._picture_columns(sample, opened)
        sizes = [field.picture.size for each in opened.values() for field in each.pictures]
        # An array can be judged only if the sizes beside it are known, or there are no pictures.
        can_judge_arrays = sample.is_exact and bool(sizes or not picture_columns)

        for column, field in opened.items():
            if self._configured_kind(column).name != "auto":
                continue
            other_pictures = {other.name for other in picture_columns - {column}}
            has_unique_aspect = sample.is_exact and _has_unique_aspect(column, opened)
            observations.images[column] += [
                ImageObservation(traits, other_pictures, has_unique_aspect)
                for traits in self._read_traits(field)
            ]
            if field.array_holders and can_judge_arrays:
                value = field.values[column.name]
                if shapes := array_shapes_in(value):
                    observations.arrays[column].append(ArrayObservation(value, shapes, sizes))

    def _picture_columns(
        self, sample: FirstSample, opened: Mapping[Column, OpenSample]
    ) -> set[Column]:
        """Return a sample's fields that are pictures, including those that were not opened."""
        columns = {column for column, field in opened.items() if field.pictures}
        for column in sample.stored:
            is_image_file = is_image(extension_of(column)) and self._can_open(column)
            if is_image_file or self.is_configured_picture(column):
                columns.add(column)
        return columns

    def _read_traits(self, opened: OpenSample) -> Iterator[ImageTraits]:
        """Yield the traits of each image in a field under `auto`, and skip corrupt ones."""
        for field in opened.pictures:
            assert field.picture.image_file is not None
            context = self._decoder.field_decoder(field.column).context
            try:
                traits = traits_of(field.picture.image_file, context)
            except Exception:  # Pillow raises exceptions of any type
                continue
            yield traits

    def _observe_sample_rates(self, sample: FirstSample, observations: _Observations) -> None:
        """Record the rate of each sound file in a sample's fields that have no rate set."""
        for column, value in sample.stored.items():
            kind = self._configured_kind(column)
            if kind.name != "audio" or kind.rate:
                continue
            if type(value) is ValueOutline:
                observations.sample_rates[column] += _flatten_rates(value.decoding["rates"])
                continue
            read_rates = rate_reader_for(column, kind)
            try:
                rates = read_rates(value, self._decoder.field_decoder(column).context)
            except Exception:  # decoders raise exceptions of any type
                continue
            observations.sample_rates[column] += _flatten_rates(rates)

    def _check_geometries(self, samples: Sequence[FirstSample], inferred: InferredKinds) -> None:
        """Raise now what choosing the geometries of these samples would raise in a batch."""
        decoder = self._new_decoder(inferred)
        size = self._settings.picture_size(self._subset)
        for sample in samples:
            stored = sample.stored
            openable = {column: stored[column] for column in stored if self._can_open(column)}
            misses_a_picture = any(map(self.is_configured_picture, stored.keys() - openable.keys()))
            try:
                # The form of labels shows without their picture too.
                decoder.open(
                    {each: stored[each] for each in filter(decoder.holds_labels, openable)}
                )
                if misses_a_picture or not sample.is_exact:
                    continue
                opened = decoder.open(openable)
                geometries = decoder.choose_geometries(opened, size, seed=0)
                if opened.labels and opened.pictures:
                    decoder.with_labels(opened, geometries)
            except Ambiguity as ambiguity:
                raise unclear_kind_error([ambiguity], decoder.configured_kinds) from None
            except DataError:
                continue


def _infer_sample_rate(configured: Kind, rates: list[int]) -> InferredKind:
    """Return a field's kind with the one rate of its first files, or raise `Ambiguity`."""
    counts = Counter(rates)
    [(most_common, _)] = counts.most_common(1)
    kind = configured.changed(rate=most_common)
    if len(counts) == 1:
        return InferredKind(kind)
    listed = ", ".join(map(str, sorted(counts)))
    raise Ambiguity(
        f"has the sample rates {listed} in its first samples, and a batch has one",
        kind,
        "Files of other rates than the one given are resampled",
    )


@contextlib.contextmanager
def _collect_ambiguity(column: Column, ambiguities: list[Ambiguity]) -> Iterator[None]:
    """Catch an `Ambiguity` about a field, and add it to `ambiguities`."""
    try:
        yield
    except Ambiguity as ambiguity:
        ambiguities.append(ambiguity.in_field(column))


def _merge_by_name(by_column: Mapping[Column, list[T]]) -> list[tuple[Column, list[T]]]:
    """Merge the observations of fields with one name in the batch, as the pick ``jpg;png`` has.

    Fields with the most observations come first, and those with none are left out.
    """
    by_name: dict[str, tuple[Column, list[T]]] = {}
    for column, observations in by_column.items():
        _, merged = by_name.setdefault(column.name, (column, []))
        merged.extend(observations)
    observed = [(column, merged) for column, merged in by_name.values() if merged]
    return sorted(observed, key=lambda entry: -len(entry[1]))


def _has_unique_aspect(column: Column, opened: Mapping[Column, OpenSample]) -> bool:
    """Tell whether other fields have pictures, and none has this field's aspect, even if turned."""

    def sorted_sides(of_column: Column) -> list[list[int]]:
        return [sorted(field.picture.size) for field in opened[of_column].pictures]

    sizes = sorted_sides(column)
    other_sizes = [sides for other in opened if other != column for sides in sorted_sides(other)]
    if not other_sizes:
        return False
    return not any(same_aspect(size, other) for size in sizes for other in other_sizes)


def _is_placeholder_of_nested_lists(example: Any) -> bool:
    """Tell whether a value is ``[[]]``, without `==`, which an array answers element by element."""
    if type(example) is not list or len(example) != 1:
        return False
    return type(example[0]) is list and not example[0]


def _flatten_rates(rates: Any) -> list[int]:
    """Return the rates of a field, which holds one file, None, or nested lists of those."""
    if isinstance(rates, list):
        return [rate for entry in rates for rate in _flatten_rates(entry)]
    return [] if rates is None else [rates]
