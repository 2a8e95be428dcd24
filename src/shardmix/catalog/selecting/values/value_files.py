"""The file that keeps one value of all samples of a shard, in the shared index or the user's cache.

Released versions have written these files, so their names and their format must not change.
"""

import json
import re
import zlib
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any, TypeAlias

from shardmix.catalog.selecting.values.arrays import Unusable
from shardmix.catalog.selecting.values.base import SampleValue
from shardmix.catalog.selecting.values.file_fields import COMPRESSIONS
from shardmix.formats.base import ShardFormat
from shardmix.storage.storage import Storage, digest
from shardmix.util.text_fields import JSON_EXTENSIONS

FileCheck: TypeAlias = Callable[[list[Any]], bool]

VERSION = 1
_REVISION = 2  # of the rules by which values are gathered. Files of the first do not state theirs
_MOST_BYTES = 2**30  # of a file's JSON
_DECIMAL = re.compile(r"-?\d+(\.\d+)?(E[-+]\d+)?")

# Only a file whose cache key ends in this may hold `Unusable`. That is written as a number or, for
# a corrupt field, as a prefix and the error's message.
WITH_UNUSABLE = " or its fault"
_UNUSABLE_NUMBER = -1
_CORRUPT_PREFIX = "damaged: "


def suffix(cache_key: str) -> str:
    """Return the end of the name of a value's file."""
    return f"{digest(cache_key)}.values"


def encode_results(value: SampleValue, results: list[Any], shard_version: object) -> bytes:
    """Return the file for a value that has just been gathered."""
    files = value.file_sizes.entries() if value.file_sizes else None
    return encode(results, value.cache_key, shard_version, files=files)


def file_check(value: SampleValue, storage: Storage) -> FileCheck | None:
    """Return what `decode` needs for a value that may have been gathered from loose files."""
    if value.file_sizes is None:
        return None
    return partial(value.file_sizes.confirm, folders=value.file_folders, storage=storage)


def encode(
    values: list[Any],
    cache_key: str,
    shard_version: object,
    stamps: list[str] | None = None,
    files: list[Any] | None = None,
) -> bytes:
    """Return the content of a value's file.

    Args:
        values: One for each sample.
        cache_key: Names the value.
        shard_version: Anything that fits in JSON and changes with the shard.
        stamps: The dates of local files that the values depend on.
        files: What was seen of the loose files that they were gathered from.
    """
    if cache_key.endswith(WITH_UNUSABLE):
        values = list(map(_write_unusable, values))
    document = {
        "version": VERSION,
        "revision": _REVISION,
        "path": cache_key,
        "of": shard_version,
        "values": values,
    }
    if stamps:
        document["stamps"] = stamps
    if files:
        document["files"] = files
    if Decimal in map(type, values):  # they are written as text, which loses no digit
        document["decimals"] = True
    return zlib.compress(json.dumps(document, default=str).encode())


def decode(
    data: bytes | None,
    cache_key: str,
    shard_version: object,
    shard_format: ShardFormat | None = None,
    stamps: list[str] | None = None,
    check_files: FileCheck | None = None,
) -> list[Any] | None:
    """Return the values in a file, or None if it is absent, corrupt or out of date.

    Args:
        data: The file's content, if there is a file.
        cache_key: As it was given to `encode`.
        shard_version: The same.
        shard_format: If it is given, fewer files of the first revision have to be distrusted.
        stamps: If there are any, the file must have been written with the same.
        check_files: Tells whether the `files` that were given to `encode` are still the same.
    """
    try:
        unpacker = zlib.decompressobj()
        document = json.loads(unpacker.decompress(data or b"", _MOST_BYTES))
        identity = (document["version"], document["path"], document["of"])
        if identity != (VERSION, cache_key, shard_version) or not unpacker.eof:
            return None
        if stamps and document.get("stamps") != stamps:
            return None
        if check_files and not check_files(document.get("files", [])):
            return None
        values = list(document["values"])
        if "revision" not in document and _may_be_wrong(values, cache_key, shard_format):
            return None
        if cache_key.endswith(WITH_UNUSABLE):
            values = list(map(_read_unusable, values))
        if document.get("decimals"):
            values = [Decimal(value) if isinstance(value, str) else value for value in values]
        return values
    except (zlib.error, ValueError, KeyError, TypeError, ArithmeticError, RecursionError):
        return None


def _write_unusable(value: Any) -> Any:
    if type(value) is not Unusable:
        return value
    return _UNUSABLE_NUMBER if value.error is None else _CORRUPT_PREFIX + value.error


def _read_unusable(stored: Any) -> Any:
    if isinstance(stored, str) and stored.startswith(_CORRUPT_PREFIX):
        return Unusable(stored.removeprefix(_CORRUPT_PREFIX))
    return Unusable() if stored == _UNUSABLE_NUMBER else stored


def _may_be_wrong(values: list[Any], cache_key: str, shard_format: ShardFormat | None) -> bool:
    """Tell whether values of the first revision look like what that revision got wrong.

    It found nothing inside maps, JSON texts and compressed fields, and kept Parquet's decimals as
    text.
    """
    format_name = shard_format.name if shard_format else None
    present = [value for value in values if value is not None]
    if not present:
        parts = cache_key.lower().split(".")
        is_json = any(part in JSON_EXTENSIONS for part in parts)
        is_compressed = any(part in COMPRESSIONS for part in parts)
        was_looked_into = format_name == "tar" and is_json and not is_compressed
        return len(parts) > 1 and not was_looked_into
    if format_name not in (None, "parquet") or cache_key.startswith("__"):
        return False
    return all(isinstance(value, str) and _DECIMAL.fullmatch(value) for value in present)
