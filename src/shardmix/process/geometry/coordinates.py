"""Applies a `Geometry` to coordinates: boxes, points and camera matrices.

x points right and y down, and (0, 0) is the top left corner of the first pixel. So a picture of
width W spans 0 to W, and a flip takes x to W - x.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmix.config.decoding import Kind
from shardmix.process.geometry.picture import Geometry, oriented_size

Coordinates: TypeAlias = NDArray[np.float64]


def move_coordinates(values: Coordinates, kind: Kind, geometry: Geometry) -> NDArray[np.float32]:
    """Return labels in pixels of the delivered picture. `values` stays as it is.

    Args:
        values: Boxes [..., 4] as x0, y0, x1, y1, points [..., 2 or 3], or cameras [..., 3, 3], all
            in the picture as it is stored.
        kind: Which of those they are, with its options.
        geometry: What is done to the picture.
    """
    matrix = _matrix_of(geometry) @ _to_pixels(kind, geometry)
    if kind.name == "boxes":
        moved = _move_boxes(values, matrix, geometry)
    elif kind.name == "points":
        moved = _move_points(values, matrix, kind, geometry)
    else:
        moved = _move_cameras(values, matrix, kind, geometry)
    return moved.astype(np.float32)


def _turn_and_flip(geometry: Geometry) -> NDArray[np.float32]:
    """Return the matrix [3, 3] that takes stored directions to delivered ones."""
    return geometry.reorient_vectors(np.eye(3, dtype=np.float32))


def _shift(x: float, y: float) -> Coordinates:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def _matrix_of(geometry: Geometry) -> Coordinates:
    """Return the matrix that takes (x, y, 1) from the stored picture to the delivered one.

    Seen from the crop's centre, a turn and a flip only exchange axes and change signs.
    """
    crop, _ = geometry.in_stored_orientation()
    height, width = geometry.size
    from_centre = _shift(-crop.left - crop.width / 2, -crop.top - crop.height / 2)
    scale = np.diag([width / geometry.box.width, height / geometry.box.height, 1])
    return _shift(width / 2, height / 2) @ scale @ _turn_and_flip(geometry) @ from_centre


def _to_pixels(kind: Kind, geometry: Geometry) -> Coordinates:
    """Return the matrix that takes a kind's stored coordinates to pixels from the corner."""
    if kind.units == "fractions":
        height, width = oriented_size(geometry.upright_size, geometry.orientation)
        return np.diag([width, height, 1.0])
    return _shift(_origin_of(kind), _origin_of(kind))


def _origin_of(kind: Kind) -> float:
    """Return how far a kind's (0, 0) is from the picture's corner, on each axis."""
    return 0.5 if kind.origin == "center" else 0


def _apply(matrix: Coordinates, points: Coordinates) -> Coordinates:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def _move_boxes(boxes: Coordinates, matrix: Coordinates, geometry: Geometry) -> Coordinates:
    """Move and clip boxes. One that the crop leaves out ends at its edge, with no area."""
    height, width = geometry.size
    corners = _apply(matrix, boxes.reshape(-1, 2, 2))
    corners = np.sort(corners, axis=1).clip(0, (width, height))
    return corners.reshape(boxes.shape)


def _move_points(
    points: Coordinates, matrix: Coordinates, kind: Kind, geometry: Geometry
) -> Coordinates:
    """Move points without clipping them. Those that the crop leaves out lose their visibility."""
    height, width = geometry.size
    places = _apply(matrix, points[..., :2])
    moved = points.copy()
    moved[..., :2] = places - _origin_of(kind)
    if points.shape[-1] == 3 and kind.visibility is not False:
        rounded = places.astype(np.float32)  # so that a point on the edge stays on it
        is_inside = ((rounded >= -1e-6) & (rounded <= (width, height))).all(-1)
        moved[..., 2] = np.where(is_inside, points[..., 2], 0)
    is_mirrored = matrix[0, 0] * matrix[1, 1] < matrix[0, 1] * matrix[1, 0]
    if kind.swap and is_mirrored and points.size:
        left, right = np.transpose(kind.swap)
        moved[..., left, :], moved[..., right, :] = moved[..., right, :], moved[..., left, :]
    return moved


def _move_cameras(
    cameras: Coordinates, matrix: Coordinates, kind: Kind, geometry: Geometry
) -> Coordinates:
    """Return matrices that project each point of the scene to where the picture now shows it."""
    moved = _shift(-_origin_of(kind), -_origin_of(kind)) @ matrix @ cameras
    if kind.frame == "delivered":  # the scene turns and flips too, so this undoes that first
        moved = moved @ _turn_and_flip(geometry).T
    return moved
