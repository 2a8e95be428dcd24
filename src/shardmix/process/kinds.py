"""Which kind the setting `decode` gives a field."""

from collections.abc import Mapping

from shardmix.config.decoding import ALL_FIELDS, Kind
from shardmix.errors import ConfigError
from shardmix.formats.merging import pattern_of
from shardmix.read.fields import Column
from shardmix.util.images import is_image
from shardmix.util.text import printable
from shardmix.util.text_fields import INTEGER_EXTENSIONS, JSON_EXTENSIONS, TEXT_EXTENSIONS

AUTO, BYTES, RGB, MASK, DEPTH, ARRAY = map(
    Kind.model_validate, ("auto", "bytes", "rgb", "mask", "depth", "array")
)

NESTED = (*JSON_EXTENSIONS, "mp", "msg", "cbor")
ARRAYS = ("npy", "npz", "ten", "tb")
# The decoders of webdataset that run no code from the data. Any that it gains later stays unused until it is listed.
SAFE_EXTENSIONS = (*TEXT_EXTENSIONS, *INTEGER_EXTENSIONS, *NESTED, *ARRAYS)
# Loading these runs code, so only a field that `decode` names is loaded.
ONLY_IF_NAMED = ("pkl", "pickle", "pyd", "pth")


class UnclearKind(ConfigError):
    """A field can be decoded in several ways, and the setting `decode` has to choose."""


def extension_of(column: Column) -> str:
    extension = column.field.lower().removesuffix(".gz").rpartition(".")[2]
    return (
        "" if column.of_row and extension in ("index", "inx", "id") else extension
    )  # binary ids are not digits


def name_in(decode: Mapping[str, Kind], column: Column) -> str | None:
    """Return the key of `decode` that names a field: by its name in the batch, or else by that in the shard."""
    if column.name in decode:
        return column.name
    return next(
        (
            key
            for key in decode
            if key == column.field or (key.lower() == column.field.lower() and not column.of_row)
        ),
        None,
    )


def kind_of(column: Column, decode: Mapping[str, Kind], reshaped: bool) -> Kind:
    """Return a field's kind. Images that are `reshaped`, by a size or a flip, are `auto` if `decode` omits them."""
    if name := name_in(decode, column):
        return decode[name]
    extension = extension_of(column)
    if ALL_FIELDS in decode and extension not in ONLY_IF_NAMED:
        return decode[ALL_FIELDS]
    may_be_image = is_image(extension) or (
        column.of_row and extension not in (*SAFE_EXTENSIONS, *ONLY_IF_NAMED)
    )
    return AUTO if reshaped and may_be_image else BYTES


def stem_of(name: str) -> str:
    """Return a field's name without an image's extension. A photo and its mask may share one."""
    return name.rpartition(".")[0] if is_image(name) else name


def series_of(name: str) -> str:
    """Return what a field's name shares with others of its sort: ``0.jpg`` with ``7.png``, and ``jpg`` with ``gif``."""
    return pattern_of(stem_of(name))


def unpickles(column: Column, kind: Kind) -> bool:
    """Tell whether decoding a field would load a pickle."""
    is_ours = kind.name not in ("bytes", "function", "audio") and not kind.read
    return is_ours and extension_of(column) in ONLY_IF_NAMED


def describe_field(column: Column) -> str:
    """Return how messages name a field."""
    stored = "" if column.name == column.field else f" ({printable(column.field)})"
    return f"the field {printable(column.name)!r}{stored}"
