"""Picks a field's decoder. Under the kind `auto`, extensions mean what they mean to webdataset.

A decoder is built from the inside out: the decoder of one file, then gunzip if the field's name
ends in ``.gz``, then the handling of nulls and lists if the field is a table's column.
"""

import io
import zipfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from shardmix.config.decoding import LABEL_KINDS, MAP_KINDS, Kind
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.formats.compression import unpack_whole
from shardmix.process.ambiguity import Ambiguity
from shardmix.process.clips import Clip
from shardmix.process.context import DecodeContext, Decoder
from shardmix.process.kinds import (
    NESTED_EXTENSIONS,
    PICKLE_EXTENSIONS,
    WEBDATASET_EXTENSIONS,
    extension_of,
)
from shardmix.process.media.arrays import decode_array
from shardmix.process.media.labels import decode_inner_array, open_labels
from shardmix.process.media.maps import open_map
from shardmix.process.media.rgb import open_frame_array, open_rgb
from shardmix.read.fields import Column
from shardmix.read.raw_batch import NULL
from shardmix.util.containers import NoSound
from shardmix.util.extras import require_extra
from shardmix.util.images import holds_image, is_image
from shardmix.util.nesting import refuse_deep_nesting
from shardmix.util.npy import is_npy
from shardmix.util.sound.arrays import is_sound_array
from shardmix.util.text import describe_error, printable
from shardmix.util.text_fields import TEXT_FIELD_EXTENSIONS, decode_text_field

# The modules that a kind needs. The extra that installs them has the kind's name.
_EXTRA_MODULES = {"audio": ("soxr", "av"), "video": ("av",)}
# Files that are deserialized first, so that their kind gets the array inside.
_SERIALIZED_EXTENSIONS = (*NESTED_EXTENSIONS, "npz", "ten", "tb", *PICKLE_EXTENSIONS)


def require_extras(settings: Settings) -> None:
    """Raise if a kind in `decode` needs an extra that is not installed."""
    for subset in settings.subsets:
        for name, kind in (settings.for_samples_of(subset).decode or {}).items():
            modules = () if kind.read else _EXTRA_MODULES.get(kind.name, ())
            require_extra(kind.name, f"decode.{printable(name)}: the kind {kind.name}", *modules)


def decoder_for(column: Column, kind: Kind) -> Decoder | None:
    """Return a field's decoder, or None if the field stays bytes.

    Args:
        column: The field.
        kind: Its configured kind. Under `auto`, the decoder takes the inferred kind of an image,
            `rgb` or `depth`, from its context.
    """
    if kind.function:
        decoder = partial(_call_user_function, kind.function)
        return partial(_decode_unless_null, decoder) if column.of_row else decoder
    if kind.name == "bytes":
        return _null_to_none if column.of_row else None
    file_decoder: Decoder | None
    if kind.read:
        file_decoder = partial(_decode_with_reader, kind.read)
    else:
        file_decoder = _with_gunzip(column, _file_decoder(extension_of(column), kind))
    if column.of_row:
        return partial(_decode_row_value, column.field, kind, file_decoder)
    return file_decoder


def holds_images(column: Column, value: Any) -> bool:
    """Tell whether a field of the kind `auto` holds an image, or a list with any."""
    if type(value) is list:
        return _is_list_of_files(value) and any(holds_images(column, entry) for entry in value)
    return holds_image(column.field, value) or holds_image(extension_of(column), value)


def rate_reader_for(column: Column, kind: Kind) -> Decoder:
    """Return a decoder that gives the sample rate of each sound file, instead of its sound."""
    file_decoder = _with_gunzip(column, _read_sample_rate)
    assert file_decoder is not None
    if column.of_row:
        return partial(_decode_row_value, column.field, kind, file_decoder)
    return file_decoder


def _file_decoder(extension: str, kind: Kind) -> Decoder | None:
    if kind.name == "auto":
        if extension in WEBDATASET_EXTENSIONS:
            return partial(_decode_by_extension, extension)
        return _decode_as_kind if is_image(extension) else None
    if extension in _SERIALIZED_EXTENSIONS and kind.name != "audio":
        return partial(_deserialize_and_decode, extension)
    return _decode_as_kind


def _with_gunzip(column: Column, decoder: Decoder | None) -> Decoder | None:
    return partial(_gunzip_and_decode, decoder) if column.field.endswith(".gz") else decoder


def _gunzip_and_decode(decoder: Decoder | None, data: bytes, context: DecodeContext) -> Any:
    data = unpack_whole(data, "gzip", context.limits.decompressed_bytes)
    return decoder(data, context) if decoder else data


def _deserialize_and_decode(extension: str, data: bytes, context: DecodeContext) -> Any:
    return _decode_as_kind(_decode_by_extension(extension, data, context), context)


def _decode_with_reader(read: Callable[[Any], Any], data: Any, context: DecodeContext) -> Any:
    """Decode the array that the function in a kind's option `read` makes of the data."""
    return _decode_as_kind(_call_user_function(read, data, context), context)


def _call_user_function(function: Callable[[Any], Any], data: Any, context: DecodeContext) -> Any:
    try:
        return function(data)
    except Exception as error:  # any exception marks the sample as corrupt
        raise DataError(describe_error(error)) from error


# Decoding by kind. Audio and video are imported late, since pictures do not need their libraries.


def _decode_as_kind(source: Any, context: DecodeContext) -> Any:
    """Decode a file's bytes, or an array that was made from them, as the context's kind."""
    name = context.kind.name
    if name == "rgb":
        return open_rgb(source, context)
    if name in MAP_KINDS:
        return open_map(source, context)
    if name in LABEL_KINDS:
        return open_labels(source, context)
    if name == "array" and context.inner_key and not context.kind.read:
        return decode_inner_array(source, context)
    if name == "array":
        return decode_array(source, context)
    if name == "audio":
        return _decode_audio(source, context)
    return _open_video(source, context)


def _open_video(source: Any, context: DecodeContext) -> Any:
    if type(source) is bytes and not is_npy(source):
        from shardmix.process.media.video import OpenVideo

        video = OpenVideo(source, context)
        return video if context.has_clips else video.cut(Clip())
    if context.kind.frames or context.kind.fps or context.has_clips:
        raise ConfigError(
            "it is an array, and frames, fps and clips are for video files. "
            "Choose its frames in a transform"
        )
    return open_frame_array(source, context)


def _decode_audio(data: Any, context: DecodeContext) -> Any:
    try:
        return _open_sound(data, context)
    except NoSound as error:
        if context.is_optional:
            return None
        raise DataError(
            f"{error}. To allow a mute video, end the sound's value in fields with ?"
        ) from None


def _open_sound(data: Any, context: DecodeContext) -> Any:
    from shardmix.process.media.audio import OpenSound, decode_audio

    if context.kind.rate is None:
        raise Ambiguity(
            "is in none of the subset's first samples, so its sample rate could not be inferred",
            context.kind.changed(rate=_read_sample_rate(data, context)),
            "Files of other rates than the one given are resampled",
        )
    return OpenSound(data, context) if context.has_clips else decode_audio(data, context)


def _read_sample_rate(data: Any, context: DecodeContext) -> int:
    from shardmix.process.media.audio import stored_rate

    return stored_rate(data)


# Decoding by extension.


def _decode_by_extension(extension: str, data: bytes, context: DecodeContext) -> Any:
    """Decode a file as webdataset does, but within our limits and without a byte-order mark."""
    if extension in TEXT_FIELD_EXTENSIONS:
        return decode_text_field(extension, data)
    if extension == "npy":
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    if extension == "npz":
        members = zipfile.ZipFile(io.BytesIO(data)).filelist
        context.check_bytes(sum(member.file_size for member in members))
        return dict(np.load(io.BytesIO(data), allow_pickle=False))
    try:
        value = _webdataset_decoders()[extension](data)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"decoding .{extension} needs the module {error.name}. Install it"
        ) from None
    if extension in NESTED_EXTENSIONS:
        refuse_deep_nesting(value)
    return value


@cache
def _webdataset_decoders() -> dict[str, Callable[[bytes], Any]]:
    # webdataset is slow to import, and the usual extensions do not need it.
    from webdataset.autodecode import decoders

    return decoders


# The values in a table's rows, which may be null, lists, or Python values that need no decoding.


def _decode_row_value(
    field: str, kind: Kind, file_decoder: Decoder | None, value: Any, context: DecodeContext
) -> Any:
    """Decode one value of a column.

    Bytes are decoded like a tar's files, except that images need no extension. A list of files
    becomes a list of their values.
    """
    if value is NULL or value is None:
        return None
    if type(value) is bytes:
        if file_decoder:
            return file_decoder(value, context)
        return _decode_as_kind(value, context) if holds_image(field, value) else value
    if type(value) is list and _is_list_of_files(value):
        return [_decode_row_value(field, kind, file_decoder, entry, context) for entry in value]
    if _is_path_without_bytes(value):
        raise DataError(
            "it has only the path of its file, which is not embedded. "
            "To get the path, use the kind bytes"
        )
    if kind.name == "auto":
        return value
    if kind.name == "audio" and file_decoder and is_sound_array(value):
        return file_decoder(value, context)
    if kind.name == "audio" and type(value) is list and any(map(is_sound_array, value)):
        return [_decode_row_value(field, kind, file_decoder, entry, context) for entry in value]
    if kind.read:
        return _decode_with_reader(kind.read, value, context)
    if kind.name == "array" or kind.name in LABEL_KINDS:
        return _decode_as_kind(value, context)
    if isinstance(value, list) and all(entry is None for entry in value):
        return value  # a list of files that has none
    if kind.name != "audio" and isinstance(value, list | np.ndarray):
        return _decode_as_kind(value, context)
    raise DataError(
        f"the kind {kind.name} needs a file's bytes, and it holds a {type(value).__name__}"
    )


def _is_list_of_files(entries: list[Any]) -> bool:
    """Tell whether a list holds files, or lists of files.

    A column has one type, so the first entry that is neither null nor empty decides.
    """
    for entry in entries:
        if type(entry) is list and entry:
            return _is_list_of_files(entry)
        if entry is not None and type(entry) is not list:
            return type(entry) is bytes or _is_path_without_bytes(entry)
    return False


def _is_path_without_bytes(value: Any) -> bool:
    """Tell whether a value is the struct in which `datasets` refers to a file outside the table.

    A struct that does embed its file arrives here as just the bytes.
    """
    return type(value) is dict and value.keys() == {"bytes", "path"}


def _decode_unless_null(decoder: Decoder, value: Any, context: DecodeContext) -> Any:
    return None if value is NULL else decoder(value, context)


def _null_to_none(value: Any, context: DecodeContext) -> Any:
    return None if value is NULL else value
