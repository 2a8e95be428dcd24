"""Parses the files that describe shards, such as manifests and logs, with errors that name them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shardmix.config.text import parse
from shardmix.errors import DataError, ShardmixError, errors_at
from shardmix.formats.compression import without_encoding
from shardmix.storage.storage import Storage
from shardmix.util.text import printable, to_text
from shardmix.util.urls import redact_url

TEXT_LIST_SUFFIXES = (".txt", ".lst", ".list")


def decompress(storage: Storage, data: bytes) -> bytes:
    """Undo any compression that a small file was stored or sent with."""
    return without_encoding(data, storage.limits.decompressed_bytes)


def parse_file(storage: Storage, data: bytes, name: str) -> Any:
    """Parse JSON, YAML or a text list, as the file's `name` says.

    A text list has one shard on each line, and may have comments. It becomes a list of strings.
    """
    data = decompress(storage, data)
    if not name.lower().endswith(TEXT_LIST_SUFFIXES):
        return parse(data, name)
    lines = map(str.strip, to_text(data).splitlines())
    return [line for line in lines if line and not line.startswith("#")]


@contextlib.contextmanager
def parse_errors(url: str, error_type: type[DataError] = DataError) -> Iterator[None]:
    """Turn the errors that a malformed file causes into an `error_type` that names the file."""
    with errors_at(redact_url(url)):
        try:
            yield
        except ShardmixError:
            raise
        except ValueError as error:
            raise error_type(printable(error)) from None
        except KeyError as error:
            raise error_type(f"the key {printable(error)} is missing") from None
        except OverflowError:
            raise error_type("a number in it is too large") from None
        except IndexError:
            raise error_type("a list in it is too short") from None
        except (TypeError, AttributeError) as error:
            raise error_type(f"a value in it has the wrong type: {printable(error)}") from None


def warn_of_unusable(storage: Storage, topic: str, error: Exception) -> None:
    """Warn, once for each `topic`, that another tool's counts or indexes cannot be used.

    This is no error, because they can be worked out from the shards. That only takes time.
    """
    message = f"{error}. Going on without that file, which may take longer"
    storage.monitor.warn(f"unusable {topic}", message)
