"""The exceptions and the warning that shardmix raises."""

import contextlib
import warnings
from collections.abc import Iterator


class ShardmixError(Exception):
    """The base class of every error that a user can cause.

    Each takes a message as its only argument, since DataLoader rebuilds a worker's error that way.
    """


class ConfigError(ShardmixError, ValueError):
    """A setting or an argument is wrong."""


class DataError(ShardmixError):
    """A shard, an index or a sample is missing or corrupt. Trying again will not help."""


class BadSample(DataError):
    """Raise this in a transform to reject a sample. `on_error` then decides what happens."""


class StorageError(ShardmixError):
    """Storage refused a request or kept failing. The data itself may be fine."""


class StateError(ShardmixError):
    """A saved state does not fit this mix."""


class ShardmixWarning(UserWarning):
    """The mix runs, but probably not as intended."""


def warn(message: str) -> None:
    """Issue a `ShardmixWarning` that points at the caller of the function that calls this."""
    warnings.warn(message, ShardmixWarning, stacklevel=3)


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Put `place` before the message of any `ShardmixError` from the block, keeping its type."""
    try:
        yield
    except ShardmixError as error:
        raise type(error)(f"{place}: {error}") from None
