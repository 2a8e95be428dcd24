"""Which decoder a field gets. Under the kind `auto`, extensions mean what they mean to webdataset."""

import functools
import io
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

from shardmix.catalog.images import holds_image, is_image
from shardmix.catalog.values import INTEGER_EXTENSIONS
from shardmix.config.decoding import ALL_FIELDS, Kind
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.formats.compression import unpack_whole
from shardmix.process import audio, images, labels, video
from shardmix.process.context import DecodeContext, Decoder
from shardmix.read.fields import Column
from shardmix.read.reader import NULL
from shardmix.util.extras import require_extra
from shardmix.util.text import describe_error, printable

AUTO, BYTES = Kind.model_validate("auto"), Kind.model_validate("bytes")

_TEXTS = ("txt", "text", "transcript")
# The decoders of webdataset that run no code from the data. Any that it gains later stays unused until it is listed.
SAFE_EXTENSIONS = (*_TEXTS, *INTEGER_EXTENSIONS, "json", "jsn", "mp", "msg", "cbor", "npy", "npz", "ten", "tb")
# Loading these runs code, so only a field that `decode` names is loaded.
ONLY_IF_NAMED = ("pkl", "pickle", "pyd", "pth")

_OF_KINDS: dict[str, Decoder] = {
    "rgb": images.rgb,
    "mask": labels.mask,
    "depth": labels.depth,
    "audio": audio.audio,
    "video": video.video,
}
_EXTRAS = {"audio": ("soundfile", "soxr", "av"), "video": ("av",)}  # each kind's extra has its name


def require_extras(settings: Settings) -> None:
    """Name an extra that a kind in `decode` needs, and that is not installed."""
    for subset in settings.subsets:
        for name, kind in (settings.for_samples_of(subset).decode or {}).items():
            require_extra(kind.name, f"decode.{printable(name)}: the kind {kind.name}", *_EXTRAS.get(kind.name, ()))


def extension_of(column: Column) -> str:
    extension = column.field.lower().removesuffix(".gz").rpartition(".")[2]
    return "" if column.of_row and extension in ("index", "inx", "id") else extension  # binary ids are not digits


def name_in(decode: Mapping[str, Kind], column: Column) -> str | None:
    """The key of `decode` that names a field: by its name in the batch, or else by that in the shard."""
    if column.name in decode:
        return column.name
    return next(
        (key for key in decode if key == column.field or (key.lower() == column.field.lower() and not column.of_row)),
        None,
    )


def kind_of(column: Column, decode: Mapping[str, Kind], reshaped: bool) -> Kind:
    """A field's kind. Images that are `reshaped`, by a size or a flip, are decoded even if `decode` leaves them out."""
    if name := name_in(decode, column):
        return decode[name]
    if ALL_FIELDS in decode and extension_of(column) not in ONLY_IF_NAMED:
        return decode[ALL_FIELDS]
    extension = extension_of(column)
    may_be_image = is_image(extension) or (column.of_row and extension not in (*SAFE_EXTENSIONS, *ONLY_IF_NAMED))
    return AUTO if reshaped and may_be_image else BYTES


def unpickles(column: Column, decode: Mapping[str, Kind]) -> bool:
    return extension_of(column) in ONLY_IF_NAMED and kind_of(column, decode, reshaped=False).name == "auto"


def decoder_for(column: Column, kind: Kind) -> Decoder | None:
    """A field's decoder, or None if it stays bytes."""
    decoder = _of_bytes(column, kind)
    return functools.partial(_of_row, column.field, decoder) if column.of_row else decoder


def _of_row(field: str, decoder: Decoder | None, value: Any, context: DecodeContext) -> Any:
    """A row's bytes are decoded like a tar's, and images among them need no extension. Other values are ready."""
    kind = context.kind
    if value is NULL:
        return None
    if decoder and (type(value) is bytes or kind.function):
        return decoder(value, context)
    if kind.name == "auto" and holds_image(field, value):
        return images.rgb(value, context)
    if kind.name != "bytes" and isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        raise DataError("it has only the path of its file, which is not embedded. To get the path, use the kind bytes")
    if kind.name in ("auto", "bytes"):
        return value
    raise DataError(f"the kind {kind.name} needs a file's bytes, and it holds a {type(value).__name__}")


def _of_bytes(column: Column, kind: Kind) -> Decoder | None:
    if kind.name == "bytes":
        return None
    if kind.function:
        return functools.partial(_by_function, kind.function)
    extension, decoder = extension_of(column), _OF_KINDS.get(kind.name)
    if kind.name == "auto" and is_image(extension):
        decoder = images.rgb
    elif kind.name == "auto" and extension in (*SAFE_EXTENSIONS, *ONLY_IF_NAMED):
        decoder = functools.partial(_as_webdataset_does, extension)
    return functools.partial(_gzipped, decoder) if column.field.endswith(".gz") else decoder


def _by_function(function: Callable[[bytes], Any], data: bytes, context: DecodeContext) -> Any:
    try:
        return function(data)
    except Exception as error:  # of whatever kind, it marks the sample as damaged
        raise DataError(describe_error(error)) from error


def _gzipped(inner: Decoder | None, data: bytes, context: DecodeContext) -> Any:
    data = unpack_whole(data, "gzip", context.limits.decompressed_bytes)
    return inner(data, context) if inner else data


def _as_webdataset_does(extension: str, data: bytes, context: DecodeContext) -> Any:
    if extension in _TEXTS or extension in INTEGER_EXTENSIONS:  # webdataset would keep a byte-order mark
        text = data.decode("utf-8-sig")
        return text if extension in _TEXTS else int(text)
    if extension == "npz":
        context.check_bytes(sum(file.file_size for file in zipfile.ZipFile(io.BytesIO(data)).filelist))
    try:
        return _webdataset_decoders()[extension](data)
    except ModuleNotFoundError as error:
        raise ConfigError(f"decoding .{extension} needs the module {error.name}. Install it") from None


@functools.cache
def _webdataset_decoders() -> dict[str, Callable[[bytes], Any]]:
    from webdataset.autodecode import decoders  # slow to import, and reading bytes does not need it

    return decoders
