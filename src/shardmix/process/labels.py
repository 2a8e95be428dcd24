"""Gives boxes, points and intrinsics the geometry of the picture that they describe.

`media/labels.py` reads them, and `geometry/coordinates.py` moves them. Here each finds its picture,
and is checked against it. From then on it is decoded like one more picture of its sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.config.decoding import Kind
from shardmix.plan.scales import Size
from shardmix.process.ambiguity import Ambiguity, OddLabels
from shardmix.process.geometry.chooser import FieldPicture, ListIndex
from shardmix.process.geometry.coordinates import Coordinates, move_coordinates
from shardmix.process.geometry.picture import Geometry, Picture, oriented_size
from shardmix.read.fields import Column
from shardmix.util.text import first_few, printable

# These are fractions of a picture's side.
_MARGIN = 0.02  # by which a label may reach beyond its picture, and still count as inside
_FAR_FROM_CENTRE = 0.2  # for a principal point. That of a picture of half the size is at 0.25


class FieldLabels(NamedTuple):
    """Labels, with the field that they belong to."""

    column: Column
    list_index: ListIndex
    kind: Kind
    values: Coordinates


def attach_labels(
    labels: Sequence[FieldLabels], pictures: list[FieldPicture], geometries: list[Geometry]
) -> tuple[list[FieldPicture], list[Geometry]]:
    """Return a sample's pictures and geometries, with its labels after the pictures.

    Args:
        labels: The sample's labels.
        pictures: Its pictures. There is at least one.
        geometries: One for each picture. Under `views`, that many for each crop in turn.

    Raises:
        Ambiguity: It is unclear which picture some labels describe, or they do not fit it.
    """
    owners = [_owner_of(field, pictures, geometries) for field in labels]
    attached = [
        _as_picture(field, pictures[owner], geometries[owner])
        for field, owner in zip(labels, owners)
    ]
    all_geometries = []
    for start in range(0, len(geometries), len(pictures)):
        of_crop = geometries[start : start + len(pictures)]
        all_geometries += of_crop + [of_crop[owner] for owner in owners]
    return pictures + attached, all_geometries


def check_without_picture(field: FieldLabels) -> None:
    """Raise for labels that cannot arrive as they are stored, in a sample without pictures."""
    if field.kind.units == "fractions":
        raise OddLabels(
            "is in fractions, and its sample has no decoded picture that gives their size",
            Kind.model_validate("array"),
            "Decode the picture too. The kind array leaves the fractions as they are",
            field.column,
        )


def _owner_of(field: FieldLabels, pictures: list[FieldPicture], geometries: list[Geometry]) -> int:
    """Return the number of the picture that labels describe: the one in `of`, or else a photo."""
    names = [picture.column.name for picture in pictures]
    if field.kind.of and field.kind.of not in names:
        raise OddLabels(
            f"belongs to {printable(field.kind.of)!r}, but the pictures of its sample are "
            f"{first_few(dict.fromkeys(names))}",
            field.kind.changed(of=names[0]),
            "The option of takes a picture's name in the batch",
            field.column,
        )
    numbers = range(len(pictures))
    if field.kind.of:
        candidates = [i for i in numbers if names[i] == field.kind.of]
    else:
        candidates = [i for i in numbers if not pictures[i].is_map] or list(numbers)
    if field.list_index:  # a list of files goes with a list of pictures, entry by entry
        paired = [i for i in candidates if pictures[i].list_index == field.list_index]
        candidates = paired or candidates

    # Pictures of one size and turn get the same geometry, so it does not matter which is meant.
    if len({(geometries[i].upright_size, geometries[i].orientation) for i in candidates}) == 1:
        return candidates[0]
    candidate_names = list(dict.fromkeys(names[i] for i in candidates))
    if len(candidate_names) > 1:
        raise Ambiguity(
            f"may belong to any of {first_few(candidate_names)}, which differ in size or turn",
            field.kind.changed(of=candidate_names[0]),
            "The option of names the picture in whose pixels it is",
            field.column,
        )
    raise Ambiguity(
        f"may belong to any picture in {printable(candidate_names[0])!r}, which differ in size or "
        "turn",
        Kind.model_validate("array"),
        "Store a list with a file of labels for each picture. The kind array leaves it as it is",
        field.column,
    )


def _as_picture(field: FieldLabels, owner: FieldPicture, first: Geometry) -> FieldPicture:
    """Check labels against their picture, and return a picture that decodes to them."""
    orientation = first.orientation
    if field.kind.upright:
        orientation = 1
    elif owner.picture.comes_upright:  # its decoder turns the pixels, but not the labels
        orientation = owner.picture.orientation or 1
    stored_size = oriented_size(first.upright_size, orientation)
    if field.kind.units != "fractions" and field.values.size:
        _check_turn(field, owner, stored_size, first.upright_size)
        _check_scale(field, owner, stored_size)

    def decode(geometry: Geometry) -> NDArray[np.float32]:
        geometry = geometry._replace(orientation=orientation)
        return move_coordinates(field.values, field.kind, geometry)

    picture = Picture(stored_size, orientation=None, decode=decode)
    return FieldPicture(field.column, field.list_index, field.kind, picture)


def _places_in(field: FieldLabels, size: Size) -> Coordinates:
    """Return the x and y of all corners, points or principal points, in fractions of a size."""
    values = field.values
    if field.kind.name == "intrinsics":
        values = values[..., :2, 2]
    elif field.kind.name == "points":
        values = values[..., :2]
    return values.reshape(-1, 2) / (size[1], size[0])


def _check_turn(field: FieldLabels, owner: FieldPicture, stored: Size, upright: Size) -> None:
    """Raise if labels fit a picture only after its quarter turn."""
    if stored == upright or field.kind.upright is not None:
        return
    in_stored = _places_in(field, stored)
    in_upright = _places_in(field, upright)
    if field.kind.name == "intrinsics":
        seems_upright = np.abs(in_upright - 0.5).max() + _MARGIN < np.abs(in_stored - 0.5).max()
    else:
        seems_upright = (in_stored > 1 + _MARGIN).any() and not (in_upright > 1 + _MARGIN).any()
    if seems_upright:
        raise Ambiguity(
            f"fits {printable(owner.column.name)!r} as its EXIF orientation shows it, "
            f"{list(upright)}, and not as it is stored",
            field.kind.changed(upright=True),
            "If it is in the stored pixels after all, and so needs the turn, write false for true",
            field.column,
        )


def _check_scale(field: FieldLabels, owner: FieldPicture, size: Size) -> None:
    """Raise if labels seem to be for a picture of another size."""
    if field.kind.units:
        return
    places = _places_in(field, size)
    if field.kind.name == "intrinsics":
        problem = "has its principal point far from the centre of"
        is_odd = (np.abs(places - 0.5) > _FAR_FROM_CENTRE).all(-1)
    else:
        problem = "lies mostly outside"
        starts = places[::2] if field.kind.name == "boxes" else places
        is_odd = (starts > 1 + _MARGIN).any(-1)
    if is_odd.mean() > 0.5:
        raise OddLabels(
            f"{problem} {printable(owner.column.name)!r}, which has the shape {list(size)}, so it "
            "may be for a picture of another size",
            field.kind.changed(units="pixels"),
            "The option units: pixels says that it is right. If it is in the pixels of another of "
            "the sample's pictures, name that with the option of. Otherwise scale it with read",
            field.column,
        )
