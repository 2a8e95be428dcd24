"""`decode`, `resize`, `crop` and `flip`: what each field becomes, and how pictures are cut."""

import json
from collections.abc import Container, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from shardmix.config.clips import RANDOM, TIME_OPTIONS, LaterTime, Time, is_path
from shardmix.config.model import Model
from shardmix.config.values import (
    Count,
    Function,
    Positive,
    Real,
    Size,
    Whole,
    Word,
    named,
    switch,
    word,
)
from shardmix.util.text import printable, suggest

KindName = Literal[
    "auto",
    "rgb",
    "mask",
    "depth",
    "flow",
    "normals",
    "array",
    "audio",
    "video",
    "bytes",
    "boxes",
    "points",
    "intrinsics",
]
CropName = Literal["center", "random", "random_resized", "none"]
ALL_FIELDS = "*"
PHOTO_KINDS = ("rgb", "video")  # these have colours of 8 bits
MAP_KINDS = ("mask", "depth", "flow", "normals")  # these have a value for each pixel of a photo
PICTURE_KINDS = ("rgb", *MAP_KINDS, "video")
RAGGED_KINDS = ("boxes", "points")  # samples have different numbers of these
LABEL_KINDS = (*RAGGED_KINDS, "intrinsics")  # these have coordinates in a picture

# The options that each kind and each crop takes.
_PICTURE_OPTIONS = ("read", "axes", "upright", "stretched")
_LABEL_OPTIONS = ("units", "of", "upright", "read")
KIND_OPTIONS = {
    "rgb": ("background", *_PICTURE_OPTIONS),
    **dict.fromkeys(MAP_KINDS, _PICTURE_OPTIONS),
    "boxes": ("format", *_LABEL_OPTIONS),
    "points": ("swap", "visibility", "origin", *_LABEL_OPTIONS),
    "intrinsics": ("frame", "origin", *_LABEL_OPTIONS),
    "array": ("read",),
    "audio": ("rate", "mono", *TIME_OPTIONS),
    "video": ("frames", "fps", "stride", *TIME_OPTIONS, *_PICTURE_OPTIONS),
}
CROP_OPTIONS = {"center": ("fraction",), "random_resized": ("scale", "ratio")}


def _name_and_options(
    value: Any, what: str, names: Sequence[str], known_options: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """Turn ``NAME`` or ``{NAME: {option: value}}`` into ``{name: NAME, option: value}``.

    Args:
        value: What the user wrote.
        what: What error messages call it: "kind" or "crop".
        names: The valid names.
        known_options: The valid options of each name that has any.
    """
    if isinstance(value, str):
        value = {value: None}
    if not isinstance(value, Mapping) or len(value) != 1:
        raise ValueError(
            f"give one {what}: {', '.join(names)}. Its options go under it, as in {{NAME: {{...}}}}"
        )

    [(written_name, options)] = value.items()
    name = word(written_name)
    if name == "centre":
        name = "center"
    if name not in names:
        raise ValueError(f"unknown {what} {printable(written_name)!r}. {suggest(name, names)}")
    if not options:
        return {"name": name}

    if name not in known_options:
        raise ValueError(f"the {what} {name!r} has no options")
    valid_keys = known_options[name]
    if not isinstance(options, Mapping):
        raise ValueError(
            f"the options of {name!r} must be a mapping with the keys {', '.join(valid_keys)}"
        )
    for key in options:
        if key not in valid_keys:
            raise ValueError(
                f"{name!r} has no option {printable(key)!r}. {suggest(key, valid_keys)}"
            )
    return {"name": name, **options}


def _colour(value: Any) -> Any:
    """Turn a string such as ``white`` or ``#ff8000`` into its channels, and ``none`` into None."""
    from PIL import ImageColor

    if not isinstance(value, str):
        return value
    return None if word(value) == "none" else ImageColor.getrgb(value.strip())


_Channel = Annotated[Whole, Field(le=255)]
Colour = Annotated[
    tuple[_Channel, _Channel, _Channel] | None,
    BeforeValidator(_colour),
    WithJsonSchema({"type": ["string", "array", "null"]}),
]


def _check_pairs(pairs: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
    if len({point for pair in pairs for point in pair}) < 2 * len(pairs):
        raise ValueError("each point may be named only once")
    return pairs


class Kind(Model):
    """What a field is decoded as: a name, ``{name: {options}}``, or a function of its bytes."""

    name: KindName | Literal["function"]
    function: Function | None = None
    read: Function | None = None
    """A function that turns the bytes into an array, which is then treated as this kind."""
    axes: Annotated[Literal["chw", "hwc"], Word] | None = None
    """Whether an array has its channels first or last. For depth, it also confirms that several
    channels are not the components of vectors, and so are flipped and turned as plain values."""
    upright: bool | None = None
    """For a picture or labels beside a photo with an EXIF rotation: true if it was saved upright,
    and false if it was saved in the photo's stored orientation."""
    stretched: bool = False
    """True if this covers the same scene as the sample's photo, but has another aspect ratio."""
    background: Colour = (255, 255, 255)
    """The colour that transparent pixels are blended over, or none to drop alpha."""
    of: Annotated[str, Field(min_length=1)] | None = None
    """The field of the picture in whose pixels these labels are. By default the sample's photo."""
    units: Annotated[Literal["pixels", "fractions"], Word] | None = None
    """Whether coordinates are stored in pixels, the default, or in fractions of the picture's
    sides. They arrive in pixels."""
    format: Annotated[Literal["xyxy", "xywh", "cxcywh"], Word] | None = None
    """How boxes are stored: as two corners, the default, as a corner and a size, or as a centre
    and a size. They arrive as two corners."""
    swap: Annotated[tuple[tuple[Whole, Whole], ...], AfterValidator(_check_pairs)] = ()
    """The pairs of points that a flip exchanges, such as the left and the right eye."""
    visibility: bool | None = None
    """Whether a third column is the points' visibility, which is set to 0 outside the crop. It is
    by default. True also reads flat rows of x, y and visibility."""
    origin: Annotated[Literal["corner", "center"], Word] = "corner"
    """Whether (0, 0) is the corner of the first pixel, or its centre as in OpenCV."""
    frame: Annotated[Literal["stored", "delivered"], Word] = "stored"
    """Whether a camera projects the scene as it is stored, or turned and flipped with the picture.
    Only the latter keeps its focal lengths positive."""
    rate: Annotated[Count, Field(le=2**20)] | None = None
    """Resample to this many samples per second."""
    mono: bool = True
    """True mixes the channels of a sound into one, and false keeps them apart."""
    frames: Count | None = None
    """How many frames to take."""
    fps: Positive | None = None
    """Take this many frames per second, from the start."""
    stride: Count | None = None
    """Take every so many of the stored frames."""
    start: Time | None = None
    """Where the clip starts: random, a number of seconds, or a stored value such as json.start."""
    seconds: LaterTime | None = None
    """How long the clip is: a number, or a stored value."""
    end: LaterTime | None = None
    """Where the clip ends, in place of seconds: a number, or a stored value."""

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if isinstance(value, bool):
            return {"name": "auto" if value else "bytes"}
        names_function = isinstance(value, str) and ":" in value
        if callable(value) or names_function:
            return {"name": "function", "function": value}
        settings = _name_and_options(value, "kind", get_args(KindName), KIND_OPTIONS)
        # Here None means no background, whereas `Model` would replace it with the default.
        if "background" in settings and settings["background"] is None:
            settings["background"] = "none"
        return settings

    @model_validator(mode="after")
    def _check_frames_come_from_file(self) -> Self:
        if self.read and (self.frames or self.fps):
            option = "frames" if self.frames else "fps"
            raise ValueError(f"{option} cannot go with read. Choose the frames in the function")
        return self

    @model_validator(mode="after")
    def _check_clip(self) -> Self:
        if self.read and self.has_clip:
            raise ValueError("a clip cannot go with read. Choose the frames in the function")
        if self.stride and self.fps:
            raise ValueError("stride and fps both say how far apart the frames are. Set only one")
        if self.end and self.seconds:
            raise ValueError("end and seconds both say how long the clip is. Set only one")
        if isinstance(self.start, float) and isinstance(self.end, float) and self.end <= self.start:
            raise ValueError(f"end must come after start, got {self.end:g} and {self.start:g}")
        return self

    @property
    def is_timed(self) -> bool:
        """Whether this is a sound or a video, which its sample's clip applies to."""
        return self.name in ("audio", "video")

    @property
    def has_clip(self) -> bool:
        """Whether its options choose a stretch of time for its sample."""
        return self.start is not None or bool(self.seconds or self.end or self.stride)

    @property
    def time_paths(self) -> list[str]:
        """The stored values that its options name."""
        return [str(time) for time in (self.start, self.seconds, self.end) if is_path(time)]

    def changed(self, **options: Any) -> "Kind":
        """Return a copy with another name or other options, which are not validated."""
        return self.model_copy(update=options)

    def __str__(self) -> str:
        """Return the kind as a config writes it."""
        if self.function:
            return _as_yaml(self.function)
        options = [
            f"{option}: {_as_yaml(getattr(self, option))}"
            for option in KIND_OPTIONS.get(self.name, ())
            if option in self.model_fields_set
        ]
        if not options:
            return self.name
        return _braced(f"{self.name}: {_braced(', '.join(options))}")


def check_clips(decode: Mapping[str, Kind], functions: Container[str]) -> None:
    """Refuse a subset's kinds if they leave a clip open, given the names in its `values`."""
    timed = {field: kind for field, kind in decode.items() if kind.is_timed}
    is_random = any(kind.start == RANDOM for kind in timed.values())
    if is_random and not any(kind.seconds or kind.frames for kind in timed.values()):
        raise ValueError("start: random needs the clip's length. Set seconds, or a video's frames")
    for field, kind in timed.items():
        setting = f"decode.{printable(field)}"
        if is_random and kind.end and kind.start in (None, RANDOM):
            raise ValueError(f"{setting}: end cannot go with start: random. Set seconds")
        if kind.read and any(other.has_clip for other in timed.values()):
            raise ValueError(
                f"{setting}: read gives frames without times, so they cannot follow the sample's "
                "clip. Cut both in a transform"
            )
        for path in filter(functions.__contains__, kind.time_paths):
            raise ValueError(
                f"{setting}: a clip's times are read with each sample, so they must be stored, "
                f"and values.{printable(path)} is a function"
            )


def _braced(text: str) -> str:
    return "{" + text + "}"


def _as_yaml(value: Any) -> str:
    if callable(value):
        module = getattr(value, "__module__", "module")
        name = getattr(value, "__qualname__", "function")
        return f'"{module}:{name}"'
    if isinstance(value, tuple):
        return json.dumps(value)
    if isinstance(value, str) and not (value.isalpha() and value.islower()):  # a field's name
        return value if value.startswith('"') else json.dumps(value)
    return value if isinstance(value, str) else str(value).lower()


def _check_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"the lower bound comes first, got {list(bounds)}")
    return bounds


Bounds = Annotated[tuple[Positive, Positive], AfterValidator(_check_ascending)]


class Crop(Model):
    """Which part of a picture is kept: a name, or ``{name: {options}}``."""

    name: CropName
    fraction: Annotated[Positive, Field(le=1)] | None = None
    """The part of the shorter side that a crop at the centre keeps. 0.875 with a size of 224
    resizes that side to 256 and keeps the central 224, as ImageNet's evaluation does."""
    scale: Bounds = (0.08, 1.0)
    """The smallest and the largest fraction of the picture's area that the crop covers."""
    ratio: Bounds | None = None
    """Bounds on the crop's width / height. The default is 3/4 to 4/3, and in an aspect bucket those
    times the bucket's ratio."""

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        return _name_and_options(value, "crop", get_args(CropName), CROP_OPTIONS)

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        largest = self.scale[1]
        if largest > 1:
            raise ValueError(
                f"scale is a fraction of the picture's area, and cannot be above 1, got {largest}"
            )
        return self

    @property
    def is_random(self) -> bool:
        return self.name in ("random", "random_resized")

    @property
    def has_shape_of_size(self) -> bool:
        """Whether the size that pictures are scaled to gives the crop its shape."""
        return self.name == "random" or self.fraction is not None


class ShortSide(Model):
    """A `resize` that keeps each picture's shape."""

    short: Count
    """The length that the shorter side is scaled to."""
    max: Count | None = None
    """The most that the longer side may have. A picture that would exceed it is scaled less."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max and self.max < self.short:
            raise ValueError(f"max limits the longer side, so it cannot be below {self.short}")
        return self

    def size_for(self, height: float, width: float) -> tuple[int, int]:
        """Return the height and width that a picture or a crop is scaled to."""
        scale = self.short / min(height, width)
        if self.max:
            scale = min(scale, self.max / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))


def _size_or_short_side(value: Any, _: Any) -> Any:
    """Validate only the form that was written, so that errors do not speak of the other."""
    if isinstance(value, Mapping | ShortSide):
        return ShortSide.model_validate(value)
    return TypeAdapter(Size).validate_python(value)


def _kind_of_each_field(value: Any) -> Any:
    """Expand the short forms of `decode` into a mapping from field to kind.

    True stands for all fields, and fields that are only named get the kind `auto`.
    """
    if isinstance(value, str):
        is_on = switch(value)
        value = [value] if is_on is None else is_on
    if isinstance(value, int):  # which includes True and False
        value = [ALL_FIELDS] if value else []
    if isinstance(value, list | tuple | set | frozenset):
        if not all(isinstance(name, str) for name in value):
            raise ValueError(
                "a list may hold only the names of fields. To give them kinds, write {FIELD: KIND}"
            )
        value = dict.fromkeys(value, "auto")
    if not isinstance(value, Mapping):
        return value
    return {name.strip().lstrip("."): kind for name, kind in named(value).items()}


def _flip_probability(value: Any) -> Any:
    if value is True:
        raise ValueError("give the chance of a flip, such as 0.5")
    return 0 if value is False else value


Decode = Annotated[dict[str, Kind], BeforeValidator(_kind_of_each_field)]
Resize = Annotated[Size | ShortSide, WrapValidator(_size_or_short_side)]
Chance = Annotated[Real, Field(ge=0, le=1), BeforeValidator(_flip_probability)]
