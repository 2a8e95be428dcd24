"""Makes values of the small files of a tar's sample, with the decoders that batches use."""

import json
from dataclasses import dataclass
from typing import Any

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.compression import unpack_whole
from shardmix.util.text_fields import (
    INTEGER_EXTENSIONS,
    JSON_EXTENSIONS,
    TEXT_FIELD_EXTENSIONS,
    decode_text,
    decode_text_field,
)

# The compression that a field's last extension stands for.
COMPRESSIONS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd", "xz": "xz", "bz2": "bzip2"}


@dataclass(frozen=True)
class Binary:
    """Stands for a file that is intact but holds no values, such as a JPEG."""


def decode_files(field: str, files: list[bytes], limits: Limits) -> list[Any]:
    """Return the content of each file of a field, or `Binary`, or a `DataError`."""
    stem, _, extension = field.rpartition(".")
    compression = COMPRESSIONS.get(extension)
    if compression:
        extension = stem.rpartition(".")[2]

    def decode(data: bytes) -> Any:
        try:
            if compression:
                data = unpack_whole(data, compression, limits.decompressed_bytes)
            if extension in JSON_EXTENSIONS:
                return decode_text_field(extension, data)
            return _decode_label(extension, data)
        except DataError as error:
            return error.with_traceback(None)
        except UnicodeDecodeError:
            return DataError("it is not UTF-8") if extension in TEXT_FIELD_EXTENSIONS else Binary()
        except json.JSONDecodeError as error:
            return DataError(f"it is not JSON ({error})")
        except ValueError:
            return DataError("it has a number of too many digits")

    return list(map(decode, files))


def _decode_label(extension: str, data: bytes) -> int | str:
    """Decode a file as text. Unlike in a batch, its extension may be any, and a class a name."""
    text = decode_text(data).strip()
    if extension in INTEGER_EXTENSIONS and text.removeprefix("-").isdecimal():
        return int(text)
    return text
