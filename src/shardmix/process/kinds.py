"""Looks up a field's kind in the setting `decode`, and groups the file extensions.

A kind says what a field is decoded to, such as `rgb`, `mask` or `audio`.
"""

from collections.abc import Mapping

from shardmix.config.decoding import ALL_FIELDS, Kind
from shardmix.config.subset import choices_in
from shardmix.errors import ConfigError
from shardmix.read.fields import Column
from shardmix.util.images import is_image
from shardmix.util.text_fields import INTEGER_EXTENSIONS, JSON_EXTENSIONS, TEXT_EXTENSIONS

AUTO = Kind.model_validate("auto")
BYTES = Kind.model_validate("bytes")
RGB = Kind.model_validate("rgb")
MASK = Kind.model_validate("mask")
DEPTH = Kind.model_validate("depth")
ARRAY = Kind.model_validate("array")

NESTED_EXTENSIONS = (*JSON_EXTENSIONS, "mp", "msg", "cbor")  # these hold lists and dicts
ARRAY_EXTENSIONS = ("npy", "npz", "ten", "tb")
# The decoders of webdataset that run no code from the data. A decoder that webdataset adds later
# stays unused until it is listed here.
SAFE_EXTENSIONS = (*TEXT_EXTENSIONS, *INTEGER_EXTENSIONS, *NESTED_EXTENSIONS, *ARRAY_EXTENSIONS)
# Loading a pickle runs code, so it is done only for a field that `decode` names.
PICKLE_EXTENSIONS = ("pkl", "pickle", "pyd", "pth")
WEBDATASET_EXTENSIONS = (*SAFE_EXTENSIONS, *PICKLE_EXTENSIONS)
# The inference of kinds opens none of these. Pickles run code, and the others need torch.
UNOPENED_EXTENSIONS = (*PICKLE_EXTENSIONS, "mp", "msg", "cbor", "ten", "tb")


class UnclearKind(ConfigError):
    """A field can be decoded in several ways, and the setting `decode` has to choose."""


def extension_of(column: Column) -> str:
    """Return the extension that picks a field's decoder, in lower case and without ``.gz``."""
    if column.extension:
        return column.extension
    extension = column.field.lower().removesuffix(".gz").rpartition(".")[2]
    if column.of_row and extension in ("index", "inx", "id"):
        return ""  # a tar's file of that name holds digits, but a table's binary id does not
    return extension


def key_in_decode(decode: Mapping[str, Kind], column: Column) -> str | None:
    """Return the key of `decode` that names a field, or None.

    The field's name in the batch comes before its name in the shard. A tar's names ignore case.
    """
    if column.name in decode:
        return column.name
    for key in decode:
        if key == column.field or (not column.of_row and key.lower() == column.field.lower()):
            return key
    return None


def configured_kind(column: Column, decode: Mapping[str, Kind], has_geometry: bool) -> Kind:
    """Return the kind that the settings give a field, before anything is inferred from data.

    Args:
        column: The field.
        decode: The subset's setting `decode`.
        has_geometry: Whether the subset's pictures are resized, cropped or flipped. An image that
            `decode` leaves out is then `auto`, where it would otherwise stay bytes.
    """
    if key := key_in_decode(decode, column):
        return decode[key]
    extension = extension_of(column)
    if ALL_FIELDS in decode and extension not in PICKLE_EXTENSIONS:
        return decode[ALL_FIELDS]
    # A table's images need no extension.
    may_be_image = is_image(extension) or (column.of_row and extension not in WEBDATASET_EXTENSIONS)
    return AUTO if has_geometry and may_be_image else BYTES


def inner_key_of(column: Column, pick: str) -> tuple[str, ...]:
    """Return the keys inside a field that its value in `fields` names, as json.boxes does."""
    depth = column.field.count(".") + 1
    for choice in choices_in(pick):
        parts = choice.split(".")
        if ".".join(parts[:depth]).lower() == column.field.lower():
            return tuple(parts[depth:])
    return ()


def loads_pickle(column: Column, kind: Kind) -> bool:
    """Tell whether decoding a field as `kind` would make shardmix load a pickle."""
    if kind.read or kind.name in ("bytes", "function", "audio"):
        return False
    return extension_of(column) in PICKLE_EXTENSIONS
