"""The file that keeps one value of all samples of a shard, in the shared index or the user's cache."""

import json
import re
import zlib
from decimal import Decimal
from typing import Any

from shardmix.catalog.selecting.values.paths import PACKINGS
from shardmix.formats.base import ColumnFormat, ShardFormat
from shardmix.storage.storage import digest
from shardmix.util.text_fields import JSON_EXTENSIONS

VERSION = 1
_REVISION = 2  # of the rules by which values are gathered. Files of the first do not state theirs
_DECIMAL = re.compile(r"-?\d+(\.\d+)?(E[-+]\d+)?")


def suffix(path: str) -> str:
    return f"{digest(path)}.values"


def encode(
    found: list[Any], path: str, version_of_shard: object, stamps: list[str] | None = None
) -> bytes:
    """Return the file for some values. `stamps` are the dates of the local files that they were read from."""
    document = {
        "version": VERSION,
        "revision": _REVISION,
        "path": path,
        "of": version_of_shard,
        "values": found,
    }
    if stamps:
        document["stamps"] = stamps
    if Decimal in map(type, found):  # they are written as text, which loses no digit
        document["decimals"] = True
    return zlib.compress(json.dumps(document, default=str).encode())


def decode(
    data: bytes | None,
    path: str,
    version_of_shard: object,
    shard_format: ShardFormat | None = None,
    limit: int = 2**30,
    stamps: list[str] | None = None,
) -> list[Any] | None:
    """Return the values in a file, or None if it is absent, damaged, outdated or of another version of the shard.

    Given the `shard_format`, fewer files of the first revision have to be doubted. Given `stamps`, the file must
    have been written with the same.
    """
    try:
        unpacker = zlib.decompressobj()
        document = json.loads(unpacker.decompress(data or b"", limit))
        current = (document["version"], document["path"], document["of"]) == (
            VERSION,
            path,
            version_of_shard,
        )
        found = list(document["values"])
        if not (current and unpacker.eof) or (stamps and document.get("stamps") != stamps):
            return None
        if "revision" not in document and _may_be_wrong(found, path, shard_format):
            return None
        if document.get("decimals"):
            return [Decimal(value) if isinstance(value, str) else value for value in found]
        return found
    except (zlib.error, ValueError, KeyError, TypeError, ArithmeticError, RecursionError):
        return None


def _may_be_wrong(found: list[Any], path: str, shard_format: ShardFormat | None) -> bool:
    """Tell whether values of the first revision look like what it got wrong.

    It kept Parquet's decimals as text, and found nothing inside maps, JSON texts and compressed fields.
    """
    present = [value for value in found if value is not None]
    if not present:
        parts = path.lower().split(".")
        is_tar = shard_format is not None and not shard_format.has_rows
        in_plain_json = (
            is_tar
            and PACKINGS.keys().isdisjoint(parts)
            and any(part in JSON_EXTENSIONS for part in parts)
        )
        return len(parts) > 1 and not in_plain_json
    has_decimals = shard_format is None or isinstance(shard_format, ColumnFormat)
    is_column = has_decimals and not path.startswith("__")
    return is_column and all(
        isinstance(value, str) and _DECIMAL.fullmatch(value) for value in present
    )
