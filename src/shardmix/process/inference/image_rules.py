"""Infers whether a field's images are `rgb` or `depth`, and checks later images against that.

A mask is never inferred, since it looks just like a drawing. The user is asked instead.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardmix.config.decoding import Kind
from shardmix.formats.merging import pattern_of
from shardmix.mixture.inferred_kinds import ImageCheck, InferredKind, InferredKinds
from shardmix.process.ambiguity import Ambiguity
from shardmix.process.inference.image_traits import ImageTraits
from shardmix.process.inference.voting import is_majority
from shardmix.process.kinds import DEPTH, MASK, RGB
from shardmix.util.images import is_image


class ImageObservation(NamedTuple):
    """One image in a subset's first samples."""

    traits: ImageTraits
    other_pictures: set[str]  # the names of its sample's other fields that are pictures
    has_unique_aspect: bool  # whether those all have other aspect ratios, and so show other scenes


def infer_image_kind(observations: Sequence[ImageObservation], has_geometry: bool) -> InferredKind:
    """Return the kind of a field from its first images, or raise `Ambiguity`.

    Args:
        observations: The field's first images.
        has_geometry: Whether the subset's pictures are resized, cropped or flipped.
    """
    images = [observation.traits for observation in observations]
    # Only an image beside another picture can be that picture's mask or depth.
    accompanied = [observation.traits for observation in observations if observation.other_pictures]

    over_8_bits = sum(image.has_over_8_bits for image in images)
    all_may_be_depth = all(image.may_be_depth for image in images)
    if over_8_bits and all_may_be_depth and (accompanied or 2 * over_8_bits > len(images)):
        return InferredKind(DEPTH, image_check="header")
    if over_8_bits > max(1, len(images) // 4):
        raise Ambiguity(
            f"has more than 8 bits in {over_8_bits} of its first {len(images)} pictures, "
            "and 8 bits in the others",
            RGB,
            "The kind rgb scales all to 8 bits. For their stored values, write depth",
        )

    animated = [image for image in images if image.is_animated]
    if is_majority(len(animated), len(images)):
        raise _animation_ambiguity(animated[0])

    informative = [image for image in accompanied if not image.is_blank]
    masks = [image for image in informative if _is_mask_that_rgb_would_change(image, has_geometry)]
    if is_majority(len(masks), len(informative)):
        raise _mask_ambiguity(masks[0])

    # The EXIF orientation of a picture of another scene says nothing about this one.
    unique_aspects = sum(observation.has_unique_aspect for observation in observations)
    shows_another_scene = unique_aspects > max(1, len(images) // 8)
    kind = RGB.changed(upright=True) if shows_another_scene else RGB
    if not accompanied:
        return InferredKind(kind, image_check="nothing")
    if not informative:
        return InferredKind(kind, image_check="pixels")
    may_be_maps = all(_may_be_map(image) for image in informative)
    return InferredKind(kind, image_check="header" if may_be_maps else "nothing")


def check_later_image(
    image: ImageTraits,
    kind: Kind,
    image_check: ImageCheck,
    is_only_picture: bool,
    has_geometry: bool,
) -> None:
    """Raise `Ambiguity` if an image after the first samples does not fit its inferred kind.

    Args:
        image: The image.
        kind: What it is about to be decoded as, which is `rgb` or `depth`.
        image_check: Under "header", the pixels are read only if the image has a palette.
        is_only_picture: Whether no other field of its sample is a picture.
        has_geometry: Whether the subset's pictures are resized, cropped or flipped.
    """
    if kind.name == "depth":
        if image.may_be_depth:
            return
        raise Ambiguity(
            "is a photo of 8 bits, but the subset's first samples have more bits and made it depth",
            RGB,
            "To keep the stored values of all, write depth for rgb",
        )
    if image.has_over_8_bits:
        raise Ambiguity(
            "has more than 8 bits, which the subset's first samples did not show",
            DEPTH,
            "If it holds ids, write mask for depth, and for a photo write rgb",
        )
    reads_pixels = image_check == "pixels" or image.has_palette
    if reads_pixels and not is_only_picture and _is_mask_that_rgb_would_change(image, has_geometry):
        raise _mask_ambiguity(image)


def is_rare_photo_variant(
    name: str, observations: Sequence[ImageObservation], sample_count: int, inferred: InferredKinds
) -> bool:
    """Tell whether a field is in few of `sample_count` samples, and replaces a photo in each."""
    few = max(1, sample_count // 4)
    if not len(observations) <= few < sample_count:
        return False
    return all(replaces_a_photo(name, each.other_pictures, inferred) for each in observations)


def replaces_a_photo(name: str, other_pictures: Collection[str], inferred: InferredKinds) -> bool:
    """Tell whether a field is a photo under another extension or number, like a PNG among JPEGs.

    A ``png`` beside a ``jpg`` in one sample replaces nothing, and may be its mask.

    Args:
        name: The field's name in the batch.
        other_pictures: The names of the other pictures in its sample.
        inferred: The kinds of the subset's fields, as far as they are known.
    """
    photos = [field for field, found in inferred.items() if found.kind.name == "rgb"]
    if _name_pattern(name) not in map(_name_pattern, photos):
        return False
    return _stem(name) not in map(_stem, other_pictures)


def _stem(name: str) -> str:
    """Return a field's name without an image extension. A photo and its mask may share that."""
    return name.rpartition(".")[0] if is_image(name) else name


def _name_pattern(name: str) -> str:
    """Return a key that ``0.jpg`` shares with ``7.png``, and ``jpg`` with ``gif``."""
    return pattern_of(_stem(name))


def _may_be_map(image: ImageTraits) -> bool:
    return not image.is_lossy and (image.is_grey or image.has_few_values)


def _is_mask_that_rgb_would_change(image: ImageTraits, has_geometry: bool) -> bool:
    """Tell whether an image looks like a mask, and `rgb` would filter it or apply its palette."""
    return (has_geometry or image.has_palette) and image.has_few_values


def _mask_ambiguity(image: ImageTraits) -> Ambiguity:
    reason = (
        "is lossless and has few values beside another picture, so it may hold ids, "
        "which rgb would change"
    )
    if image.is_grey or image.has_palette or image.has_equal_channels:
        return Ambiguity(reason, MASK, "If it is a picture to look at, write rgb for mask")
    advice = "The kind depth keeps its colours exactly. If it is a picture to look at, write rgb"
    return Ambiguity(reason, DEPTH.changed(axes="hwc"), advice)


def _animation_ambiguity(image: ImageTraits) -> Ambiguity:
    reason = "has several frames, and as an image it would lose all but the first"
    if image.format in ("GIF", "PNG"):  # the kind `video` reads these two
        advice = "For the first frame alone, write rgb for video"
        return Ambiguity(reason, RGB.changed(name="video"), advice)
    advice = "The kind rgb takes the first. For all, write {video: {read: FUNCTION}}"
    return Ambiguity(reason, RGB, advice)
