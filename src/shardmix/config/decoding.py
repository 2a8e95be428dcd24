"""The settings `decode`, `crop` and `flip`: what each field becomes, and which part of a picture is kept."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from shardmix.config.model import Model
from shardmix.config.values import Count, Function, Positive, Real, Whole, Word, named, switch, word
from shardmix.util.text import printable, suggest

KindName = Literal[
    "auto", "rgb", "mask", "depth", "flow", "normals", "array", "audio", "video", "bytes"
]
CropName = Literal["center", "random", "random_resized"]
ALL_FIELDS = "*"
MAP_KINDS = ("mask", "depth", "flow", "normals")  # their numbers describe a photo, pixel by pixel
PICTURE_KINDS = ("rgb", *MAP_KINDS, "video")
_PICTURE_OPTIONS = ("read", "axes", "upright", "stretched")
KIND_OPTIONS = {
    "rgb": ("background", *_PICTURE_OPTIONS),
    **dict.fromkeys(MAP_KINDS, _PICTURE_OPTIONS),
    "array": ("read",),
    "audio": ("rate", "mono"),
    "video": ("frames", "fps", *_PICTURE_OPTIONS),
}
CROP_OPTIONS = {"random_resized": ("scale", "ratio")}


def _with_options(
    value: Any, what: str, names: Any, options: Mapping[str, tuple[str, ...]]
) -> dict[str, Any]:
    """The mapping of a setting that is written as a name, or as ``{name: {option: value}}``."""
    if isinstance(value, str):
        value = {value: None}
    if not isinstance(value, Mapping) or len(value) != 1:
        raise ValueError(
            f"give one {what}: {', '.join(get_args(names))}. Its options go under it, as in {{NAME: {{...}}}}"
        )
    [(given, given_options)] = value.items()
    name = "center" if word(given) == "centre" else word(given)
    if name not in get_args(names):
        raise ValueError(f"unknown {what} {printable(given)!r}. {suggest(name, get_args(names))}")
    if given_options and name not in options:
        raise ValueError(f"the {what} {name!r} has no options")
    if not isinstance(given_options or {}, Mapping):
        raise ValueError(
            f"the options of {name!r} are a mapping with the keys {', '.join(options[name])}"
        )
    for key in given_options or ():
        if key not in options[name]:
            raise ValueError(
                f"{name!r} has no option {printable(key)!r}. {suggest(key, options[name])}"
            )
    return {"name": name, **(given_options or {})}


def _colour(value: Any) -> Any:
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


class Kind(Model):
    """What a field is decoded as: a name, ``{name: {options}}``, or a function of its bytes."""

    name: KindName | Literal["function"]
    function: Function | None = None
    read: Function | None = None
    """A function that makes an array of the bytes. The kind gives that array its geometry."""
    axes: Annotated[Literal["chw", "hwc"], Word] | None = None
    """Whether an array has its channels first or last. It also says that the channels of depth are no vectors."""
    upright: bool | None = None
    """Beside a photo with an EXIF turn: true if this was saved upright, and false if it lies as the photo is stored."""
    stretched: bool = False
    """True if this covers the same scene as the sample's photo, although it was saved with another aspect ratio."""
    background: Colour = (255, 255, 255)
    """The colour that transparent pixels are blended over, or none to drop alpha."""
    rate: Annotated[Count, Field(le=2**20)] | None = None
    """Resample to so many samples per second."""
    mono: bool = True
    """False keeps the channels apart."""
    frames: Count | None = None
    """How many frames to take."""
    fps: Positive | None = None
    """Take so many frames per second, from the start."""

    @classmethod
    def longhand(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if isinstance(value, bool):
            return {"name": "auto" if value else "bytes"}
        if callable(value) or (isinstance(value, str) and ":" in value):
            return {"name": "function", "function": value}
        options = _with_options(value, "kind", KindName, KIND_OPTIONS)
        if options.get("background", "") is None:  # other settings take None for their default
            options["background"] = "none"
        return options

    @model_validator(mode="after")
    def _frames_come_from_a_file(self) -> Self:
        if self.read and (self.frames or self.fps):
            raise ValueError(
                "frames and fps cannot go with read. Choose the frames in the function"
            )
        return self

    def changed(self, **options: Any) -> "Kind":
        """Return a copy with another name or other options, which are not validated."""
        return self.model_copy(update=options)

    def __str__(self) -> str:
        """Return the kind as a config writes it."""
        if self.function:
            return _written(self.function)
        given = [
            option for option in KIND_OPTIONS.get(self.name, ()) if option in self.model_fields_set
        ]
        options = ", ".join(f"{option}: {_written(getattr(self, option))}" for option in given)
        return f"{{{self.name}: {{{options}}}}}" if options else self.name


def _written(value: Any) -> str:
    """Return an option's value as YAML."""
    if callable(value):
        return f'"{getattr(value, "__module__", "module")}:{getattr(value, "__qualname__", "function")}"'
    if isinstance(value, tuple):
        return str(list(value))
    return str(value).lower()


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"the lower bound comes first, got {list(bounds)}")
    return bounds


Bounds = Annotated[tuple[Positive, Positive], AfterValidator(_rising)]


class Crop(Model):
    """Which part of a picture is kept: a name, or ``{random_resized: {options}}``."""

    name: CropName
    scale: Bounds = (0.08, 1.0)
    """Bounds on the part of the picture's area."""
    ratio: Bounds | None = None
    """Bounds on the crop's width to height. By default 3/4 to 4/3, and in an aspect bucket so much of its own."""

    @classmethod
    def longhand(cls, value: Any) -> Any:
        return (
            value
            if isinstance(value, cls)
            else _with_options(value, "crop", CropName, CROP_OPTIONS)
        )

    @model_validator(mode="after")
    def _within_the_picture(self) -> Self:
        if self.scale[1] > 1:
            raise ValueError(
                f"scale is a part of the picture's area, and cannot be above 1, got {self.scale[1]}"
            )
        return self


def _kinds(value: Any) -> Any:
    """Each field with its kind. A list of fields stands for `auto`, and true for all fields."""
    if isinstance(value, str):
        on = switch(value)
        value = [value] if on is None else on
    if isinstance(value, int):
        value = [ALL_FIELDS] if value else []
    if isinstance(value, list | tuple | set | frozenset):
        if not all(isinstance(name, str) for name in value):
            raise ValueError(
                "a list holds the names of fields. To give them kinds, write {FIELD: KIND}"
            )
        value = dict.fromkeys(value, "auto")
    if not isinstance(value, Mapping):
        return value
    return {name.strip().lstrip("."): kind for name, kind in named(value).items()}


def _chance(value: Any) -> Any:
    if value is True:
        raise ValueError("give the chance of a flip, such as 0.5")
    return 0 if value is False else value


Decode = Annotated[dict[str, Kind], BeforeValidator(_kinds)]
Chance = Annotated[Real, Field(ge=0, le=1), BeforeValidator(_chance)]
