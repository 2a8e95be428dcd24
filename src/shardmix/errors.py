"""The errors and the warning that users meet, and how untrusted text is shown in them."""

import difflib
import re
import warnings
from collections.abc import Iterable


class ShardmixError(Exception):
    """Base of every error that a user can cause.

    Each takes one message and nothing else, because that is how DataLoader rebuilds a worker's error.
    """


class ConfigError(ShardmixError, ValueError):
    """A setting or an argument is wrong."""


class DataError(ShardmixError):
    """A shard, an index or a sample is missing or damaged. Trying again will not help."""


class StorageError(ShardmixError):
    """Storage refused a request or kept failing. The data itself may be fine."""


class StateError(ShardmixError):
    """A saved state does not fit this mix."""


class ShardmixWarning(UserWarning):
    """The mix runs, but probably not as intended."""


def warn(message: str) -> None:
    warnings.warn(message, ShardmixWarning, stacklevel=3)


def plain(text: object, limit: int = 300) -> str:
    """Text from shards, made safe for a terminal: control characters escaped and the length capped."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text)[: limit + 1])
    return shown if len(shown) <= limit else shown[:limit] + "..."


def shown(url: str) -> str:
    """A shard's address without passwords, signatures, or the arguments of a command."""
    if url.startswith("pipe:"):
        program = re.match(r"""\s*(?:\w+=(?:"[^"]*"|'[^']*'|\S)*\s+)*([\w./-]*)""", url[5:])
        shards = re.findall(r"[^\s/'\"=]+\.(?:tar|tgz|tzst)[\w.]*", url)
        return plain(" ... ".join([f"pipe:{program[1] if program else ''}", *shards[-1:]]))
    return plain(without_secrets(url), 1000)


def without_secrets(url: str) -> str:
    """One URL without its credentials and query string. Unlike in `scrub`, it may hold spaces."""
    return scrub(re.sub(r"(?s)(https?://[^?]*|://[^?]*(?=\?\w+=))\?.*", r"\1", url))


def scrub(text: str) -> str:
    """Remove the credentials and query strings of all URLs in a text."""
    text = re.sub(r"(?<=://)(?:[^/\s:]*:(?!\d+/)[^\s@]*|[^/\s]*)@", "", text)  # a password may hold slashes
    return re.sub(r"(https?://[^\s?]*|://[^\s?]*(?=\?\w+=))\?[^\s'\"]*", r"\1", text)


def cause(error: BaseException) -> str:
    """Another library's error as one safe line."""
    text = plain(scrub(str(error)))
    if isinstance(error, ShardmixError):
        return str(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def nearest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely one, or else the choices."""
    choices = sorted(known)
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {some(choices, 30)}."


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few of many names."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(plain(name) for name in listed[:limit]) + more
