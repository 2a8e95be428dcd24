"""Reads the kinds `boxes`, `points` and `intrinsics` as arrays, and checks their form.

Datasets write these in several forms, and the numbers alone do not say which. Each kind has a
default form. Values that cannot be in it are refused, unless an option names the form.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.config.decoding import Kind
from shardmix.errors import DataError
from shardmix.process.ambiguity import FUNCTION_PLACEHOLDER, OddLabels
from shardmix.process.context import DecodeContext
from shardmix.process.geometry.coordinates import Coordinates
from shardmix.process.media.arrays import decode_array
from shardmix.util.nesting import parse_json
from shardmix.util.npy import is_npy
from shardmix.util.text import first_few, printable

_SHAPES = {"boxes": "[N, 4]", "points": "[..., 2 or 3]", "intrinsics": "[3, 3]"}
_LIKELY_FRACTION = 1.1  # at most. Labels may reach a little beyond their picture
_LARGEST_FRACTION = 4
_LARGEST_VISIBILITY = 2  # as COCO counts


class StoredLabels(NamedTuple):
    """Labels that wait for their picture's geometry, as `move_coordinates` takes them."""

    values: Coordinates


def open_labels(source: Any, context: DecodeContext) -> StoredLabels | None:
    """Open an npy file, JSON, an array or nested lists as the context's kind. Null is None."""
    kind = context.kind
    source = _parsed(source, kind)
    if context.inner_key and not kind.read:
        source = _value_at(source, context.inner_key, context.is_optional)
    if source is None:
        return None
    values = _as_numbers(source, kind)
    if kind.name == "boxes":
        return StoredLabels(_as_boxes(values, kind))
    if kind.name == "points":
        return StoredLabels(_as_points(values, kind))
    return StoredLabels(_as_cameras(values, kind))


def decode_inner_array(source: Any, context: DecodeContext) -> Any:
    """Decode a key inside a file or a struct as the kind `array`, as for the classes of boxes."""
    source = parse_json(source) if isinstance(source, str) else source
    value = _value_at(source, context.inner_key, context.is_optional)
    if value is None:
        return None
    if type(value) is list and not value:
        return np.zeros(0, np.int64)  # as floats, it would make floats of its batch's integers
    return decode_array(value, context)


def _parsed(source: Any, kind: Kind) -> Any:
    if type(source) is bytes and is_npy(source):
        return np.load(io.BytesIO(source), allow_pickle=False)
    if not isinstance(source, bytes | str):
        return source
    try:
        return parse_json(source)
    except ValueError:
        raise _needs_reader("is neither an npy file nor JSON", kind) from None


def _value_at(value: Any, path: Sequence[str], is_optional: bool) -> Any:
    """Return the value under some keys. A list of objects gives the list of their values."""
    if not path or value is None:
        return value
    if isinstance(value, list):
        entries = [_value_at(entry, path, is_optional) for entry in value]
        return None if entries and all(entry is None for entry in entries) else entries
    keys = value if isinstance(value, Mapping) else {}
    if path[0] not in keys and not is_optional:
        raise DataError(
            f"it has no key {printable(path[0])!r}, but {first_few(keys) or 'none at all'}. End "
            "its value in fields with ? if the key may be absent"
        )
    return _value_at(keys.get(path[0]), path[1:], is_optional)


def _as_numbers(source: Any, kind: Kind) -> Coordinates:
    if isinstance(source, Mapping):
        entries = list(source.values())
        if len(entries) != 1 or not isinstance(entries[0], np.ndarray):  # an npz of one array
            raise OddLabels(
                f"has the keys {first_few(source)}, and {kind.name} are one array",
                kind.changed(read=FUNCTION_PLACEHOLDER),
                "Pick its key in fields, as in {NAME: json.KEY}, or name a function that takes it",
            )
        [source] = entries
    try:
        return np.asarray(source, np.float64)
    except (TypeError, ValueError):
        raise _needs_reader("is not an array of numbers", kind) from None


def _as_boxes(values: Coordinates, kind: Kind) -> Coordinates:
    """Return boxes [..., N, 4] as x0, y0, x1, y1."""
    if values.shape in ((0,), (4,)):
        values = values.reshape(-1, 4)
    if values.shape[-1:] != (4,):
        raise _wrong_shape(values, kind)
    if not np.isfinite(values).all():
        raise DataError("it has a box with a coordinate that is not a number")

    start, end = values[..., :2], values[..., 2:]
    if kind.format == "xywh":
        end = start + end
    elif kind.format == "cxcywh":
        start, end = start - end / 2, start + end / 2
    is_inverted = (end < start).any(-1)
    if is_inverted.any():
        problem = f"has the box {values[is_inverted][0].tolist()}, which ends before it starts"
        if kind.format:
            raise DataError(f"it {problem}")
        units = {"units": "fractions"} if _look_like_fractions(values) else {}
        raise OddLabels(
            f"{problem}, so it is not x0, y0, x1, y1",
            kind.changed(format="xywh", **units),
            "The format xywh is a corner and a size, as in COCO. For a centre and a size, as in "
            "YOLO, write cxcywh. If only this box is corrupt, write xyxy",
        )
    _check_units(values, kind)
    return np.concatenate([start, end], -1)


def _as_points(values: Coordinates, kind: Kind) -> Coordinates:
    if values.shape == (0,):
        return values.reshape(0, 3 if kind.visibility else 2)
    columns = values.shape[-1] if values.ndim else 0
    if columns > 3 and columns % 3 == 0 and kind.visibility is not False:
        if not kind.visibility:
            raise OddLabels(
                f"is an array {list(values.shape)}, and points are {_SHAPES['points']}",
                kind.changed(visibility=True),
                "The option visibility reads each row as x, y, visibility, x, y and so on, as in "
                "COCO. For another form, write {points: {read: FUNCTION}}",
            )
        values = values.reshape(*values.shape[:-1], columns // 3, 3)
    elif columns not in (2, 3):
        raise _wrong_shape(values, kind)
    values = np.atleast_2d(values)

    count = values.shape[-2]
    if values.size and kind.swap and (highest := max(map(max, kind.swap))) >= count:
        raise OddLabels(
            f"has {count} points, and swap names the point {highest}",
            kind.changed(swap=tuple(pair for pair in kind.swap if max(pair) < count)),
            "Points are numbered from 0",
        )
    third = values[..., 2:]
    if kind.visibility is None and ((third < 0) | (third > _LARGEST_VISIBILITY)).any():
        raise OddLabels(
            f"has a third column with values outside 0 to {_LARGEST_VISIBILITY}, so that may not "
            "be the visibility, which is set to 0 outside the crop",
            kind.changed(visibility=False),
            "This keeps the column as it is. If it is the visibility, write true for false",
        )
    _check_units(values[..., :2], kind)
    return values


def _as_cameras(values: Coordinates, kind: Kind) -> Coordinates:
    if values.shape == (9,):
        values = values.reshape(3, 3)
    if values.shape[-2:] != (3, 3):
        raise _wrong_shape(values, kind)
    if not (np.abs(values[..., 2, :] - (0, 0, 1)) < 1e-5).all():
        raise _needs_reader("does not end in the row 0, 0, 1, so it may be transposed", kind)
    _check_units(values[..., :2, 2], kind)
    return values


def _check_units(coordinates: Coordinates, kind: Kind) -> None:
    if kind.units is None and _look_like_fractions(coordinates):
        raise OddLabels(
            "has coordinates only from 0 to 1, which may be fractions of the picture's sides",
            kind.changed(units="fractions"),
            "They then arrive in pixels. If they are pixels already, write pixels for fractions",
        )
    if kind.units == "fractions" and (coordinates > _LARGEST_FRACTION).any():
        raise OddLabels(
            f"has the coordinate {np.nanmax(coordinates):g}, which is no fraction of a side",
            kind.changed(units="pixels"),
            "Fractions go from 0 to 1",
        )


def _look_like_fractions(coordinates: Coordinates) -> bool:
    has_fraction = ((coordinates > 0) & (coordinates < 1)).any()
    return bool(has_fraction and not (coordinates > _LIKELY_FRACTION).any())


def _wrong_shape(values: Coordinates, kind: Kind) -> OddLabels:
    problem = f"is an array {list(values.shape)}, and {kind.name} are {_SHAPES[kind.name]}"
    return _needs_reader(problem, kind)


def _needs_reader(problem: str, kind: Kind) -> OddLabels:
    advice = f"Name a function that makes an array {_SHAPES[kind.name]} of it"
    return OddLabels(problem, kind.changed(read=FUNCTION_PLACEHOLDER), advice)
