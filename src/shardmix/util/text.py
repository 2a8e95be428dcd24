"""Decodes text files, and makes untrusted text safe and short enough for messages."""

import codecs
import difflib
import json
import re
from collections.abc import Iterable

from shardmix.errors import ShardmixError

# The "user:password@" or "user@" of a URL. A password may hold slashes, but ":8080/" is a port.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s:]*:(?!\d+/)[^\s@]*|[^/\s]*)@")
# A URL, as group 1, and its query. Outside HTTP, a "?" is a wildcard unless "name=" follows it.
_URL_WITH_QUERY = re.compile(r"(https?://[^\s?]*|://[^\s?]*(?=\?\w+=))\?[^\s'\"]*")
_MAX_CHOICES = 30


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
    """Make untrusted text safe for a terminal: escape control characters, and cap its length."""
    escaped = str(text)[: limit + 1]
    if not escaped.isprintable():
        escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in escaped)
    return escaped if len(escaped) <= limit else escaped[:limit] + "..."


def redact_urls_in(text: str) -> str:
    """Remove the credentials and query strings of all URLs in a text."""
    return _URL_WITH_QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def describe_error(error: BaseException) -> str:
    """Return an error as text for a message.

    Another library's error becomes one line, with its type and without any secrets of URLs.
    """
    if isinstance(error, ShardmixError):
        return str(error)
    text = printable(redact_urls_in(str(error)))
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the closest known name, or else lists the choices."""
    choices = sorted(known)
    closest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    if closest:
        return f"Did you mean {closest[0]!r}?"
    return f"Choose from: {first_few(choices, _MAX_CHOICES)}."


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """List at most `limit` names and count the rest, as in "a, b and 3 more"."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(printable(name) for name in listed[:limit]) + more
