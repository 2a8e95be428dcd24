"""Decodes the fields that hold a text, an integer or JSON, for batches and for per-sample values.

Extensions mean what they mean to webdataset.
"""

from typing import Any

from shardmix.util.nesting import parse_json

TEXT_EXTENSIONS = ("txt", "text", "transcript")
INTEGER_EXTENSIONS = ("cls", "cls2", "index", "inx", "id")
JSON_EXTENSIONS = ("json", "jsn")
TEXT_FIELD_EXTENSIONS = frozenset((*TEXT_EXTENSIONS, *INTEGER_EXTENSIONS, *JSON_EXTENSIONS))


def decode_text(data: bytes) -> str:
    """Decode a field as UTF-8. Unlike webdataset, drop a byte-order mark."""
    return data.decode().removeprefix("\ufeff")  # the codec utf-8-sig is written in Python


def decode_text_field(extension: str, data: bytes) -> Any:
    """Decode a field with one of `TEXT_FIELD_EXTENSIONS`.

    Raises:
        ValueError: It is not what its extension says.
        DataError: Its JSON is nested too deeply.
    """
    if extension in JSON_EXTENSIONS:
        return parse_json(data)
    text = decode_text(data)
    return int(text) if extension in INTEGER_EXTENSIONS else text
