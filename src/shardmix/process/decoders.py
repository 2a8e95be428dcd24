"""The decoders, and which of them a field gets. Extensions mean what they mean to webdataset."""

import functools
import io
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from shardmix.catalog.images import is_image
from shardmix.config.storage import Limits
from shardmix.errors import ConfigError, DataError
from shardmix.formats.compression import gunzip
from shardmix.plan.scales import Size
from shardmix.process import images
from shardmix.read.fields import Column


class DecodeContext(NamedTuple):
    """What a decoder knows besides the bytes. All fields of a sample get the same."""

    size: Size | None  # that its images are brought to
    exact_resize: bool
    limits: Limits


Decoder: TypeAlias = Callable[[bytes, DecodeContext], Any]  # from a field's bytes to its value. It may raise anything

# The decoders of webdataset that run no code from the data. Any that it gains later stays unused until it is listed.
SAFE_EXTENSIONS = (
    *("txt", "text", "transcript"),
    *("cls", "cls2", "index", "inx", "id"),
    *("json", "jsn", "mp", "msg", "cbor"),
    *("npy", "npz", "ten", "tb"),
)
# Loading these runs code, so only a field that `decode` names is loaded.
ONLY_IF_NAMED = ("pkl", "pickle", "pyd", "pth")


@functools.lru_cache(2**14)
def decoder_for(column: Column, decode: tuple[str, ...], resized: bool) -> Decoder | None:
    """A field's decoder, or None if it stays bytes.

    `decode` is the setting, which lists fields by their name in the shard or in the batch. Images that are `resized`
    are decoded whether it lists them or not.
    """
    field = column.field.removesuffix(".gz")
    extension = field.rpartition(".")[2]
    named = column.name in decode or column.field in map(str.lower, decode)
    if not (named or ("*" in decode and extension not in ONLY_IF_NAMED) or (resized and is_image(field))):
        return None
    decoder: Decoder | None = None
    if is_image(field):
        decoder = _image
    elif extension in SAFE_EXTENSIONS or extension in ONLY_IF_NAMED:
        decoder = functools.partial(_as_webdataset_does, extension)
    return decoder if field == column.field else functools.partial(_gzipped, decoder)


def _image(data: bytes, context: DecodeContext) -> Any:
    if context.size is None:
        return images.decode(data, context.limits.image_pixels)
    return images.resize(data, context.size, context.limits.image_pixels, context.exact_resize)


def _gzipped(inner: Decoder | None, data: bytes, context: DecodeContext) -> Any:
    data = gunzip(data, context.limits.decompressed_bytes)
    return inner(data, context) if inner else data


def _as_webdataset_does(extension: str, data: bytes, context: DecodeContext) -> Any:
    limit = context.limits.decompressed_bytes
    if extension == "npz" and sum(file.file_size for file in zipfile.ZipFile(io.BytesIO(data)).filelist) > limit:
        raise DataError(f"it unpacks to more than {limit} bytes (limits.decompressed_bytes)")
    try:
        return _webdataset_decoders()[extension](data)
    except ModuleNotFoundError as error:
        raise ConfigError(f"decoding .{extension} needs the module {error.name}. Install it") from None


@functools.cache
def _webdataset_decoders() -> dict[str, Callable[[bytes], Any]]:
    from webdataset.autodecode import decoders  # slow to import, and reading bytes does not need it

    return decoders
