"""Chooses how each field is decoded. Extensions mean what they mean to webdataset."""

import functools
import io
import zipfile
from collections.abc import Callable
from typing import Any

from shardmix.catalog.images import is_image
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.formats.compression import gunzip
from shardmix.process import images
from shardmix.read.fields import Column

Decoder = Callable[[bytes], Any]
PICKLES = ("pkl", "pickle", "pyd", "pth")  # loading these runs code, so only a field that is named is loaded


def decoder_for(
    settings: Settings, decode: tuple[str, ...], column: Column, size: tuple[int, int] | None
) -> Decoder | None:
    """None leaves the bytes as they are. `decode` lists fields, by their name in the shard or in the batch."""
    limits, field = settings.limits, column.field.removesuffix(".gz")
    named = column.name in decode or column.field in map(str.lower, decode)
    extension = field.rpartition(".")[2]
    inner: Decoder | None
    if is_image(field) and size:
        inner = functools.partial(
            images.resize, size=size, most_pixels=limits.image_pixels, exact=settings.exact_resize
        )
    elif not named and ("*" not in decode or extension in PICKLES):
        return None
    elif is_image(field):
        inner = functools.partial(images.decode, most_pixels=limits.image_pixels)
    else:
        inner = _by_extension(extension, limits.decompressed_bytes)
    if field == column.field:
        return inner
    return lambda data: (inner or bytes)(gunzip(data, limits.decompressed_bytes))


def _by_extension(extension: str, limit: int) -> Decoder | None:
    from webdataset.autodecode import decoders  # slow to import, and reading bytes does not need it

    load = decoders.get(extension)

    def checked(data: bytes) -> Any:
        if extension == "npz" and sum(file.file_size for file in zipfile.ZipFile(io.BytesIO(data)).filelist) > limit:
            raise DataError(f"it unpacks to more than {limit} bytes (limits.decompressed_bytes)")
        try:
            return load(data)
        except ModuleNotFoundError as error:
            raise ConfigError(f"decoding .{extension} needs the module {error.name}. Install it") from None

    return load and checked
