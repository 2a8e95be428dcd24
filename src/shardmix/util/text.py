"""Bytes as text, and untrusted text made fit for messages."""

import codecs
import difflib
import json
import re
from collections.abc import Iterable

from shardmix.errors import ShardmixError


def encoding_of(head: bytes, *, may_be_binary: bool = False) -> str:
    """Return the codec for a text file that a user saved as UTF-8 or UTF-16.

    The fields of samples do not come here. They are always UTF-8, and anything else is corrupt.

    Args:
        head: The file's first bytes.
        may_be_binary: Accept UTF-16 only after a byte-order mark. Otherwise zero bytes are taken
            as a sign of it too, which would be wrong for a tar or for token ids.
    """
    has_mark = head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if may_be_binary and not has_mark:
        return "utf-8"
    return json.detect_encoding(head)


def to_text(data: bytes, errors: str = "strict") -> str:
    """Decode a whole text file, and drop its byte-order mark."""
    return data.decode(encoding_of(data), errors)


def printable(text: object, limit: int = 300) -> str:
    """Text from shards, made safe for a terminal: control characters escaped and the length capped."""
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text)[: limit + 1])
    return escaped if len(escaped) <= limit else escaped[:limit] + "..."


def redact_urls_in(text: str) -> str:
    """Remove the credentials and query strings of all URLs in a text."""
    text = re.sub(
        r"(?<=://)(?:[^/\s:]*:(?!\d+/)[^\s@]*|[^/\s]*)@", "", text
    )  # a password may hold slashes
    return re.sub(r"(https?://[^\s?]*|://[^\s?]*(?=\?\w+=))\?[^\s'\"]*", r"\1", text)


def describe_error(error: BaseException) -> str:
    """Another library's error as one safe line."""
    text = printable(redact_urls_in(str(error)))
    if isinstance(error, ShardmixError):
        return str(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely one, or else the choices."""
    choices = sorted(known)
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {first_few(choices, 30)}."


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """The first few of many names."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(printable(name) for name in listed[:limit]) + more
