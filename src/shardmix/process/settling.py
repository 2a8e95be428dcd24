"""Settles the kinds of a subset's fields from its first samples, and refuses those that the samples leave open."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardmix.config.decoding import MAP_KINDS, PICTURE_KINDS, Kind
from shardmix.config.settings import Settings
from shardmix.errors import DataError
from shardmix.mixture.inferred_kinds import InferredKind, InferredKinds, Shape
from shardmix.plan.scales import Size
from shardmix.process import shapes
from shardmix.process.decoders import rate_reader_for
from shardmix.process.doubts import Doubt, refusal
from shardmix.process.geometry import same_aspect
from shardmix.process.kinds import ARRAY, DEPTH, ONLY_IF_NAMED, RGB, SAFE_EXTENSIONS, extension_of
from shardmix.process.looks import Look
from shardmix.process.sample_decoder import OpenSample, SampleDecoder, stands_in_for_photo
from shardmix.read.fields import Column
from shardmix.util.images import is_image

_NOT_OPENED = (
    *ONLY_IF_NAMED,
    "mp",
    "msg",
    "cbor",
    "ten",
    "tb",
)  # they run code, or their decoders bring in torch


class FirstSample(NamedTuple):
    """One of a subset's first samples, as it is stored."""

    stored: dict[Column, Any]
    is_exact: bool  # False if a batch would not hold just this, as when its partner in a join was not among the first


class _Image(NamedTuple):
    look: Look
    others: set[str]  # the other fields of its sample that are pictures
    stands_apart: bool  # whether those all have another aspect, and so show something else


class _Arrays(NamedTuple):
    value: Any
    shapes: list[Shape]
    sizes: list[Size]  # of its sample's pictures


class Settler:
    """For one subset of the config. It runs no function of the user's and loads no pickle."""

    def __init__(self, settings: Settings, name: str) -> None:
        self._settings, self._name = settings, name
        self._decoder = SampleDecoder(settings, name, {}, evaluation=True)

    def needs_values(self, column: Column, example: Any) -> bool:
        """Tell whether a field's kind depends on its values. `example` is one of them, or stands in for its type."""
        kind, extension = self._kind_of(column), extension_of(column)
        if kind.name != "auto":
            return kind.name == "audio" and kind.rate is None
        if extension in ("npy", "npz"):
            return self._decoder.reshaped
        if not column.of_row:
            return is_image(extension)
        if type(example) is bytes:
            return extension not in (*SAFE_EXTENSIONS, *ONLY_IF_NAMED)
        return self._decoder.reshaped and (
            _is_nested_list(example) or bool(shapes.shapes_in(example))
        )

    def is_map(self, column: Column) -> bool:
        return self._kind_of(column).name in MAP_KINDS and self._opens(column)

    def is_picture(self, column: Column) -> bool:
        return self._kind_of(column).name in PICTURE_KINDS

    def settle(self, samples: Sequence[FirstSample]) -> InferredKinds:
        """Return the kinds that the samples settle. Damaged files are passed over, since reading reports them."""
        images: defaultdict[Column, list[_Image]] = defaultdict(list)
        arrays: defaultdict[Column, list[_Arrays]] = defaultdict(list)
        rates: defaultdict[Column, list[int]] = defaultdict(list)
        for sample in samples:
            self._note_pictures(sample, images, arrays)
            self._note_rates(sample, rates)
        settled: dict[str, InferredKind] = {}
        doubts: list[Doubt] = []
        for found, settle in (
            (arrays, self._of_arrays),
            (images, self._of_images),
            (rates, self._of_rates),
        ):
            for column, observations in _by_name(found):
                if found is images and _is_odd_photo(column, observations, len(samples), settled):
                    continue  # it is converted, as it would be in a later sample
                result = settle(column, observations)
                if isinstance(result, Doubt):
                    doubts.append(Doubt(result.reason, result.kind, result.advice, column))
                elif result:
                    settled[column.name] = result
        if doubts:
            raise refusal(doubts, self._decoder.kinds)
        self._try_geometries(samples, settled)
        return dict(sorted(settled.items()))

    def _kind_of(self, column: Column) -> Kind:
        try:
            return self._decoder.field_decoder(column).given
        except Doubt as doubt:
            raise refusal([doubt], self._decoder.kinds) from None

    def _opens(self, column: Column) -> bool:
        kind = self._kind_of(column)
        return (
            kind.name in ("auto", *PICTURE_KINDS)
            and not kind.read
            and extension_of(column) not in _NOT_OPENED
        )

    def _note_pictures(
        self,
        sample: FirstSample,
        images: Mapping[Column, list[_Image]],
        arrays: Mapping[Column, list[_Arrays]],
    ) -> None:
        """Add a sample's images and arrays that are under `auto`. Each field is opened apart from the others."""
        opened: dict[Column, OpenSample] = {}
        for column in filter(self._opens, sample.stored):
            with contextlib.suppress(DataError, Doubt):
                opened[column] = self._decoder.open({column: sample.stored[column]})
        sizes = [field.picture.size for one in opened.values() for field in one.pictures]
        pictured = {column for column in sample.stored if self.is_picture(column)}
        pictured |= {column for column, one in opened.items() if one.pictures}
        pictured |= {
            column
            for column in sample.stored
            if is_image(extension_of(column)) and self._opens(column)
        }
        knows_sizes = sample.is_exact and bool(sizes or not pictured)
        for column, one in opened.items():
            if self._kind_of(column).name != "auto":
                continue
            others = {other.name for other in pictured - {column}}
            stands_apart = sample.is_exact and _stands_apart(column, opened)
            images[column].extend(_Image(look, others, stands_apart) for look in self._looks(one))
            if one.loose and knows_sizes and (found := shapes.shapes_in(one.values[column.name])):
                arrays[column].append(_Arrays(one.values[column.name], found, sizes))

    def _looks(self, sample: OpenSample) -> Iterator[Look]:
        for field in sample.pictures:
            assert field.picture.image_file is not None
            try:
                look = Look(
                    field.picture.image_file, self._decoder.field_decoder(field.column).context
                )
            except Exception:  # Pillow raises all kinds
                continue
            yield look

    def _note_rates(self, sample: FirstSample, rates: Mapping[Column, list[int]]) -> None:
        for column, value in sample.stored.items():
            kind = self._kind_of(column)
            if kind.name != "audio" or kind.rate:
                continue
            try:
                found = rate_reader_for(column, kind)(
                    value, self._decoder.field_decoder(column).context
                )
            except Exception:  # decoders raise all kinds
                continue
            rates[column].extend(_numbers_in(found))

    def _of_images(self, column: Column, images: list[_Image]) -> InferredKind | Doubt:
        looks = [image.look for image in images]
        beside = [image.look for image in images if image.others]
        deep = sum(look.is_deep for look in looks)
        others_are_grey = all(
            look.is_deep or (look.is_grey and not look.is_lossy) for look in looks
        )
        if (
            deep and others_are_grey and (beside or 2 * deep > len(looks))
        ):  # tools save small values with 8 bits
            return InferredKind(DEPTH, "header")
        if deep > max(1, len(looks) // 4):
            reason = f"has more than 8 bits in {deep} of its first {len(looks)} pictures, and 8 bits in the others"
            return Doubt(
                reason,
                RGB,
                "The kind rgb scales all to 8 bits. For their stored values, write depth",
            )
        if animated := _most_of(looks, [look for look in looks if look.is_animated]):
            return animated.doubt_of_frames()
        telling = [look for look in beside if not look.is_blank]
        if with_ids := _most_of(
            telling, [look for look in telling if look.may_hold_ids(self._decoder.reshaped)]
        ):
            return with_ids.doubt_of_ids()
        is_independent = sum(image.stands_apart for image in images) > max(1, len(images) // 8)
        kind = (
            RGB.changed(upright=True) if is_independent else RGB
        )  # then another's EXIF turn says nothing about it
        if beside and not telling:
            return InferredKind(kind, "pixels")
        may_be_maps = beside and all(
            not look.is_lossy and (look.is_grey or look.has_few_values) for look in telling
        )
        return InferredKind(kind, "header" if may_be_maps else "nothing")

    def _of_arrays(self, column: Column, arrays: list[_Arrays]) -> InferredKind | Doubt | None:
        def left_behind(one: _Arrays) -> Shape | None:
            return next(
                (shape for shape in one.shapes if _may_be_picture(column, shape, one.sizes)), None
            )

        arrays = [one for one in arrays if one.sizes] or arrays
        shapes_vary = len({frozenset(one.shapes) for one in arrays}) > 1
        suspects = [one for one in arrays if left_behind(one)]
        suspect = _most_of(arrays, suspects)
        if (
            suspect is None and shapes_vary
        ):  # only among arrays of one shape is the very size of a picture chance
            exact = (
                one
                for one in suspects
                if any(shapes.has_size_of(shape, one.sizes) for shape in one.shapes)
            )
            suspect = next(exact, None)
        if suspect is None:
            seen = frozenset(shape for one in arrays for shape in one.shapes)
            return InferredKind(ARRAY, shapes=seen, shapes_vary=shapes_vary)
        if (
            not self._decoder.reshaped
        ):  # only a photo's turn may leave it behind, and each sample shows that
            return None
        shape = left_behind(suspect) or ()
        return shapes.doubt_of_array(
            column, self._kind_of(column), suspect.value, shape, is_alone=not suspect.sizes
        )

    def _of_rates(self, column: Column, rates: list[int]) -> InferredKind | Doubt:
        counts = Counter(rates)
        kind = self._kind_of(column).changed(rate=counts.most_common(1)[0][0])
        if len(counts) == 1:
            return InferredKind(kind)
        reason = f"has the sample rates {', '.join(map(str, sorted(counts)))} in its first samples, and a batch has one"
        return Doubt(reason, kind, "Files of other rates than the one given are resampled")

    def _try_geometries(self, samples: Sequence[FirstSample], settled: InferredKinds) -> None:
        """Refuse now what decoding these samples would refuse."""
        decoder = SampleDecoder(self._settings, self._name, settled, evaluation=True)
        size = self._settings.picture_size(self._name)
        for sample in samples:
            opens = {
                column: value for column, value in sample.stored.items() if self._opens(column)
            }
            if not sample.is_exact or any(
                map(self.is_picture, sample.stored.keys() - opens.keys())
            ):
                continue
            try:
                decoder.geometries(decoder.open(opens), size, key=0)
            except Doubt as doubt:
                raise refusal([doubt], decoder.kinds) from None
            except DataError:
                continue


def _by_name(found: Mapping[Column, list[Any]]) -> list[tuple[Column, list[Any]]]:
    """Join what was found in the fields that have one name in the batch, such as the choices of ``jpg;png``.

    The most frequent come first.
    """
    joined: dict[str, tuple[Column, list[Any]]] = {}
    for column, observations in found.items():
        joined.setdefault(column.name, (column, []))[1].extend(observations)
    return sorted(
        (entry for entry in joined.values() if entry[1]), key=lambda entry: -len(entry[1])
    )


def _is_odd_photo(
    column: Column, images: Sequence[_Image], samples: int, settled: InferredKinds
) -> bool:
    """Tell whether a field is in few of so many `samples`, and there stands in for a photo that is settled."""
    is_rare = len(images) <= max(1, samples // 4) < samples
    return is_rare and all(
        stands_in_for_photo(column.name, image.others, settled) for image in images
    )


def _stands_apart(column: Column, opened: Mapping[Column, OpenSample]) -> bool:
    """Tell whether a field has pictures beside it, and none with the aspect of its own, however they are turned."""
    sides = [sorted(field.picture.size) for field in opened[column].pictures]
    others = [
        sorted(field.picture.size)
        for other in opened.keys() - {column}
        for field in opened[other].pictures
    ]
    return bool(others) and not any(
        itertools.starmap(same_aspect, itertools.product(sides, others))
    )


def _may_be_picture(column: Column, shape: Shape, sizes: Sequence[Size]) -> bool:
    """Tell whether an array may need its sample's geometry. `sizes` are those of the sample's pictures."""
    if not sizes:
        return shapes.may_be_lone_picture(column, shape)
    return shapes.has_shape_of(shape, sizes) or shapes.may_be_stretched_map(column, shape)


def _most_of(everything: Sequence[Any], some: Sequence[Any]) -> Any:
    """Return the first of `some` if they are more than half of `everything`, or half and not just one. Else None."""
    is_most = 2 * len(some) > len(everything) or (
        2 * len(some) == len(everything) and len(some) > 1
    )
    return some[0] if is_most else None


def _is_nested_list(example: Any) -> bool:
    return (
        type(example) is list and len(example) == 1 and type(example[0]) is list and not example[0]
    )


def _numbers_in(found: Any) -> list[int]:
    if isinstance(found, list):
        return [number for entry in found for number in _numbers_in(entry)]
    return [] if found is None else [found]
