"""The errors and the warning that users meet."""

import contextlib
import warnings
from collections.abc import Iterator


class ShardmixError(Exception):
    """Base of every error that a user can cause.

    Each takes one message and nothing else, because that is how DataLoader rebuilds a worker's error.
    """


class ConfigError(ShardmixError, ValueError):
    """A setting or an argument is wrong."""


class DataError(ShardmixError):
    """A shard, an index or a sample is missing or damaged. Trying again will not help."""


class BadSample(DataError):
    """Raise this in a transform to mark its sample as damaged. `on_error` then decides what happens."""


class StorageError(ShardmixError):
    """Storage refused a request or kept failing. The data itself may be fine."""


class StateError(ShardmixError):
    """A saved state does not fit this mix."""


class ShardmixWarning(UserWarning):
    """The mix runs, but probably not as intended."""


def warn(message: str) -> None:
    warnings.warn(message, ShardmixWarning, stacklevel=3)


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Say where an error happened, keeping its kind."""
    try:
        yield
    except ShardmixError as error:
        raise type(error)(f"{place}: {error}") from None
