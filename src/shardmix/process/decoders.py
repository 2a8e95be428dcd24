"""Which decoder a field gets. Under the kind `auto`, extensions mean what they mean to webdataset."""

import functools
import io
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from shardmix.config.decoding import MAP_KINDS, Kind
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.formats.compression import unpack_whole
from shardmix.process import arrays, images, labels
from shardmix.process.context import DecodeContext, Decoder
from shardmix.process.doubts import Doubt
from shardmix.process.kinds import NESTED, ONLY_IF_NAMED, SAFE_EXTENSIONS, extension_of
from shardmix.read.fields import Column
from shardmix.read.reader import NULL
from shardmix.util.extras import require_extra
from shardmix.util.images import holds_image, is_image
from shardmix.util.nesting import refuse_deep_nesting
from shardmix.util.npy import is_npy
from shardmix.util.text import describe_error, printable
from shardmix.util.text_fields import TEXT_FIELD_EXTENSIONS, decode_text_field

_EXTRAS = {"audio": ("soxr", "av"), "video": ("av",)}  # each kind's extra has its name
_CONTAINERS = (
    *NESTED,
    "npz",
    "ten",
    "tb",
    *ONLY_IF_NAMED,
)  # are unpacked before a kind gets the array inside


def require_extras(settings: Settings) -> None:
    """Name an extra that a kind in `decode` needs, and that is not installed."""
    for subset in settings.subsets:
        for name, kind in (settings.for_samples_of(subset).decode or {}).items():
            modules = () if kind.read else _EXTRAS.get(kind.name, ())
            require_extra(kind.name, f"decode.{printable(name)}: the kind {kind.name}", *modules)


def decoder_for(column: Column, kind: Kind) -> Decoder | None:
    """Return a field's decoder, or None if it stays bytes.

    Under `auto`, images are decoded as the kind in the decoder's context, which is `rgb` or `depth`.
    """
    if kind.function:
        by_function = functools.partial(_by_function, kind.function)
        return functools.partial(_unless_null, by_function) if column.of_row else by_function
    if kind.name == "bytes":
        return functools.partial(_unless_null, _unchanged) if column.of_row else None
    if kind.read:
        of_file: Decoder | None = functools.partial(_by_reader, kind.read)
    else:
        of_file = _unpacking(column, _of_file(extension_of(column), kind))
    return functools.partial(_of_row, column.field, kind, of_file) if column.of_row else of_file


def rate_reader_for(column: Column, kind: Kind) -> Decoder:
    """Return a decoder that gives the stored sample rate of each sound file of a field, in place of its sound."""
    of_file = _unpacking(column, _stored_rate)
    assert of_file is not None
    return functools.partial(_of_row, column.field, kind, of_file) if column.of_row else of_file


def _of_file(extension: str, kind: Kind) -> Decoder | None:
    if kind.name == "auto":
        if extension in (*SAFE_EXTENSIONS, *ONLY_IF_NAMED):
            return functools.partial(_as_webdataset_does, extension)
        return _as_kind if is_image(extension) else None
    if extension in _CONTAINERS and kind.name != "audio":
        return functools.partial(_from_container, extension)
    return _as_kind


def _unpacking(column: Column, decoder: Decoder | None) -> Decoder | None:
    return functools.partial(_gzipped, decoder) if column.field.endswith(".gz") else decoder


def _as_kind(source: Any, context: DecodeContext) -> Any:
    """Decode a file's bytes, or an array that was made of them, as the context's kind."""
    name = context.kind.name
    if name == "rgb":
        return images.rgb(source, context)
    if name in MAP_KINDS:
        return labels.map_of(source, context)
    if name == "array":
        return arrays.array(source, context)
    if name == "audio":
        return _audio(source, context)
    if type(source) is not bytes or is_npy(source):
        return _clip(source, context)
    from shardmix.process.video import (
        video,  # sound and video bring in libraries that pictures do not need
    )

    return video(source, context)


def _clip(source: Any, context: DecodeContext) -> Any:
    if context.kind.frames or context.kind.fps:
        raise ConfigError(
            "it is an array, and frames and fps are for video files. Choose its frames in a transform"
        )
    return images.clip(source, context)


def _audio(data: bytes, context: DecodeContext) -> Any:
    from shardmix.process.audio import audio

    if context.kind.rate is None:
        raise Doubt(
            "is in none of the subset's first samples, so they could not settle its sample rate",
            context.kind.changed(rate=_stored_rate(data, context)),
            "Files of other rates than the one given are resampled",
        )
    return audio(data, context)


def _stored_rate(data: bytes, context: DecodeContext) -> int:
    from shardmix.process.audio import stored_rate

    return stored_rate(data)


def _of_row(
    field: str, kind: Kind, of_file: Decoder | None, value: Any, context: DecodeContext
) -> Any:
    """A row's bytes are decoded like a tar's, and images among them need no extension. Other values are ready."""
    if value is NULL or value is None:
        return None
    if type(value) is bytes:
        if of_file:
            return of_file(value, context)
        return _as_kind(value, context) if holds_image(field, value) else value
    if type(value) is list and _holds_files(value):
        return [_of_row(field, kind, of_file, entry, context) for entry in value]
    if _is_path_only(value):
        raise DataError(
            "it has only the path of its file, which is not embedded. To get the path, use the kind bytes"
        )
    if kind.name == "auto":
        return value
    if kind.read:
        return _by_reader(kind.read, value, context)
    if kind.name == "array":
        return _as_kind(value, context)
    if isinstance(value, list) and not any(
        entry is not None for entry in value
    ):  # a list of no files
        return value
    if kind.name != "audio" and isinstance(value, list | np.ndarray):
        return _as_kind(value, context)
    raise DataError(
        f"the kind {kind.name} needs a file's bytes, and it holds a {type(value).__name__}"
    )


def _holds_files(entries: list[Any]) -> bool:
    """Tell whether a list holds files, or lists of them. A column has one type, so the first entry stands for all."""
    for entry in entries:
        if type(entry) is list and entry:
            return _holds_files(entry)
        if entry is not None and type(entry) is not list:
            return type(entry) is bytes or _is_path_only(entry)
    return False


def _is_path_only(value: Any) -> bool:
    return type(value) is dict and value.keys() == {"bytes", "path"}


def _unless_null(decoder: Decoder, value: Any, context: DecodeContext) -> Any:
    return None if value is NULL else decoder(value, context)


def _unchanged(value: Any, context: DecodeContext) -> Any:
    return value


def _by_function(function: Callable[[Any], Any], data: Any, context: DecodeContext) -> Any:
    try:
        return function(data)
    except Exception as error:  # of whatever kind, it marks the sample as damaged
        raise DataError(describe_error(error)) from error


def _by_reader(read: Callable[[Any], Any], data: Any, context: DecodeContext) -> Any:
    return _as_kind(_by_function(read, data, context), context)


def _from_container(extension: str, data: bytes, context: DecodeContext) -> Any:
    return _as_kind(_as_webdataset_does(extension, data, context), context)


def _gzipped(inner: Decoder | None, data: bytes, context: DecodeContext) -> Any:
    data = unpack_whole(data, "gzip", context.limits.decompressed_bytes)
    return inner(data, context) if inner else data


def _as_webdataset_does(extension: str, data: bytes, context: DecodeContext) -> Any:
    if extension in TEXT_FIELD_EXTENSIONS:
        return decode_text_field(extension, data)
    if extension == "npy":
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    if extension == "npz":
        context.check_bytes(
            sum(file.file_size for file in zipfile.ZipFile(io.BytesIO(data)).filelist)
        )
        return dict(np.load(io.BytesIO(data), allow_pickle=False))
    try:
        value = _webdataset_decoders()[extension](data)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"decoding .{extension} needs the module {error.name}. Install it"
        ) from None
    if extension in NESTED:
        refuse_deep_nesting(value)
    return value


@functools.cache
def _webdataset_decoders() -> dict[str, Callable[[bytes], Any]]:
    from webdataset.autodecode import (
        decoders,  # slow to import, and the usual extensions do not need it
    )

    return decoders
