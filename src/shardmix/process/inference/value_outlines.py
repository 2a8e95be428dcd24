"""Records what decoders make of a value, so that kinds can be inferred without the value.

A value is decoded once, as under the kind `auto`. What comes out is kept without its content: the
headers and traits of images, the shapes and types of arrays, and the rates of sounds. The inference
then runs as it always does, on stand-ins that are made from those facts. Where the facts do not
settle what a field's kind would make of the value, `answers_for` says so, and the value is read.

The facts are a dict, with these keys where they apply:

- ``auto``: the decoded value as JSON. Strings, numbers and the keys of dicts are blanked, and an
  object has one key that names its type. Only the arrays of an npz file keep their names.
- ``rates``: the sample rates.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmix.catalog.outlines import ValueOutline
from shardmix.config.decoding import MAP_KINDS, Kind
from shardmix.config.storage import Limits
from shardmix.process import decoders
from shardmix.process.context import DecodeContext, Decoder
from shardmix.process.geometry.picture import Geometry, Picture
from shardmix.process.inference.array_rules import array_shapes_in
from shardmix.process.inference.image_traits import ImageTraits, OutlinedImage, are_traits
from shardmix.process.kinds import AUTO, RGB, UNOPENED_EXTENSIONS, extension_of
from shardmix.process.media import image_files, maps
from shardmix.process.media.arrays import ArrayWithUnknownAxes
from shardmix.process.media.rgb import open_rgb
from shardmix.read.fields import Column

_MOST_ENTRIES = 2**12  # of the lists and dicts in one value
_MOST_DEPTH = 32  # of their nesting
_MOST_ELEMENTS = 2**40  # of an array or a picture
_NUMBER_TYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16)")
_AUDIO = Kind.model_validate("audio")
_SOUND_SIGNATURES = re.compile(
    rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe0-\xff]|....ftypM4A", re.DOTALL
)


def facts_about(column: Column, value: Any, limits: Limits) -> dict[str, Any]:
    """Decode a value, and return the facts about it. It runs no code from the data."""
    context = DecodeContext(RGB, limits, exact_resize=False, pads=False, may_flip=False)
    facts = {}
    # Decoders raise exceptions of any type. The fact is then left out, and reading decides.
    if extension_of(column) not in UNOPENED_EXTENSIONS:
        with contextlib.suppress(Exception):
            decoder = decoders.decoder_for(column, AUTO)
            facts["auto"] = _outline(decoder(value, context) if decoder else value, context)
    if _are_sounds(value):
        with contextlib.suppress(Exception):
            facts["rates"] = decoders.rate_reader_for(column, _AUDIO)(value, context)
    return facts


def _are_sounds(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and all(map(_are_sounds, value))
    return type(value) is bytes and bool(_SOUND_SIGNATURES.match(value))


def _outline(decoded: Any, context: DecodeContext) -> Any:
    """Return a decoded value as JSON. One with neither pictures nor arrays is an empty string."""
    if not _has_pictures(decoded) and not array_shapes_in(decoded):
        return ""
    return _without_content(decoded, context, itertools.count())


def _has_pictures(value: Any) -> bool:
    if type(value) is list:
        return any(map(_has_pictures, value))
    return type(value) in (Picture, ArrayWithUnknownAxes)


def _without_content(value: Any, context: DecodeContext, entries: Iterator[int]) -> Any:
    if next(entries) > _MOST_ENTRIES:
        raise ValueError("it is too large")
    if value is None:
        return None
    if type(value) is int:
        return _blank_integer(value)
    if type(value) in (bool, float, str):
        return type(value)()
    if type(value) is list:
        return [_without_content(entry, context, entries) for entry in value]
    if type(value) is dict and all(type(key) is str for key in value):
        blanks = [_without_content(entry, context, entries) for entry in value.values()]
        # A refusal lists the arrays of an npz file. Any other keys may be content, such as names.
        is_npz = all(type(entry) is np.ndarray for entry in value.values())
        keys = list(value) if is_npz else map(str, range(len(value)))
        return {"dict": dict(zip(keys, blanks))}
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return {"array": [value.dtype.str, value.shape]}
    if type(value) is Picture and value.image_file is not None:
        return {"image": _image_facts(value, value.image_file, context)}
    raise ValueError("nothing can stand in for it")


def _blank_integer(value: int) -> int:
    """Return a fixed number that gives an array the same type: int64, uint64 or object."""
    if -(2**63) <= value < 2**63:
        return 0
    return 2**63 if 0 < value < 2**64 else 2**64


def _image_facts(picture: Picture, data: bytes, context: DecodeContext) -> dict[str, Any]:
    header = picture.size, picture.orientation, picture.comes_upright
    # Maps and `exact_resize` have Pillow read a JPEG's header, and a broken one may differ there.
    by_pillow = open_rgb(data, context._replace(exact_resize=True))
    assert isinstance(by_pillow, Picture)
    if (by_pillow.size, by_pillow.orientation, by_pillow.comes_upright) != header:
        raise ValueError("its header has two readings")
    channels = None  # if it cannot be a map
    with contextlib.suppress(Exception):
        channels = image_files.count_channels(image_files.open_losslessly(data, context))
    return {"header": header, "channels": channels, "traits": ImageTraits(data, context).facts()}


def answers_for(outline: ValueOutline, column: Column, kind: Kind) -> bool:
    """Tell whether an outline settles how its value opens as `auto` or as a kind of picture."""
    if "auto" not in outline.decoding or not _is_well_formed(outline.decoding["auto"]):
        return False
    stored = outline.decoding["auto"]
    images = [entry["image"] for entry in _leaves(stored) if _is_a(entry, "image")]
    opens_as_map = all(image["channels"] for image in images)
    if kind.name == "auto":  # which may become `depth`
        return opens_as_map or not any(image["traits"]["may_be_depth"] for image in images)
    if kind.name not in ("rgb", *MAP_KINDS):
        return False
    if not images:
        return _is_a(stored, "array") or (_is_a(stored, "dict") and extension_of(column) == "npz")
    has_only_images = all(entry is None or _is_a(entry, "image") for entry in _leaves(stored))
    return has_only_images and (kind.name == "rgb" or opens_as_map)


def has_rates(outline: ValueOutline) -> bool:
    """Tell whether an outline has the sample rates of its value's sounds."""
    if "rates" not in outline.decoding or not _is_well_formed(outline.decoding["rates"]):
        return False
    rates = _leaves(outline.decoding["rates"])
    return all(rate is None or (type(rate) is int and 0 < rate < 2**31) for rate in rates)


def _is_well_formed(stored: Any, depth: int = 0) -> bool:
    """Tell whether `_without_content` could have given this. Anyone may have written the file."""
    if depth > _MOST_DEPTH or (type(stored) is dict and len(stored) != 1):
        return False
    match stored:
        case list(entries):
            return all(_is_well_formed(entry, depth + 1) for entry in entries)
        case {"dict": dict(named)}:
            return _is_well_formed(list(named.values()), depth)
        case {"array": [str(dtype), list(shape)]}:
            return bool(_NUMBER_TYPE.fullmatch(dtype)) and _is_shape(shape)
        case {"image": dict(facts)}:
            return _are_image_facts(facts)
    return type(stored) is not dict


def _are_image_facts(facts: dict[str, Any]) -> bool:
    match facts:
        case {
            "header": [[height, width], None | int() as orientation, bool()],
            "channels": None | int(),
            "traits": dict(traits),
        }:
            has_size = _is_shape([height, width]) and height * width > 0
            return has_size and orientation in (None, *range(1, 9)) and are_traits(traits)
    return False


def _is_shape(sides: list[Any]) -> bool:
    if len(sides) > _MOST_DEPTH or not all(type(side) is int and side >= 0 for side in sides):
        return False
    return math.prod(filter(None, sides)) <= _MOST_ELEMENTS


def _leaves(stored: Any) -> list[Any]:
    if type(stored) is list:
        return [leaf for entry in stored for leaf in _leaves(entry)]
    return [stored]


def _is_a(stored: Any, type_name: str) -> bool:
    return type(stored) is dict and type_name in stored


def decoder_for(column: Column, kind: Kind) -> Decoder | None:
    """Return a field's decoder, which also takes an outline that `answers_for` the kind."""
    decoder = decoders.decoder_for(column, kind)
    if decoder is None:
        return None

    def decode(value: Any, context: DecodeContext) -> Any:
        if type(value) is not ValueOutline:
            return decoder(value, context)
        stored = value.decoding["auto"]
        stand_in = _stand_in(stored, context)
        if kind.name == "auto" or not (_is_a(stored, "array") or _is_a(stored, "dict")):
            return stand_in
        return (open_rgb if kind.name == "rgb" else maps.open_map)(stand_in, context)

    return decode


def _stand_in(stored: Any, context: DecodeContext) -> Any:
    """Return a value that the inference cannot tell from the one that was outlined."""
    if type(stored) is list:
        return [_stand_in(entry, context) for entry in stored]
    if _is_a(stored, "dict"):
        return {key: _stand_in(entry, context) for key, entry in stored["dict"].items()}
    if _is_a(stored, "array"):
        dtype, shape = stored["array"]
        return np.broadcast_to(np.zeros((), dtype), shape)
    if not _is_a(stored, "image"):
        return stored
    image = stored["image"]
    if context.kind.name in MAP_KINDS:
        maps.check_channels(image["channels"], context)
    size, orientation, comes_upright = image["header"]
    return Picture(
        size=tuple(size),
        orientation=orientation,
        decode=_refuse_to_decode,
        comes_upright=comes_upright,
        image_file=OutlinedImage.of(image["traits"]),
    )


def _refuse_to_decode(geometry: Geometry) -> Any:
    raise TypeError("an outline has no pixels")
