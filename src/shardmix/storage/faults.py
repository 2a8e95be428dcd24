"""Tells faults that may pass from those that will not, whichever client raised them."""

import re

from shardmix.errors import ShardmixError
from shardmix.storage.base import AccessDenied, NotFound
from shardmix.util.text import describe_error


class TransientError(Exception):
    """A fault that may be gone on the next try."""


def status_error(status: int) -> Exception:
    if status in (404, 410):
        return NotFound(f"not found (HTTP {status})")
    if status in (401, 403):
        return AccessDenied(
            f"access denied (HTTP {status}). Check the credentials, or whether a signed URL has expired"
        )
    if status >= 500 or status in (408, 425, 429):
        return TransientError(f"the server is unavailable (HTTP {status})")
    return AccessDenied(f"the server refused the request (HTTP {status})")


def classified(error: Exception) -> Exception:
    """Any client's error as one of ours, or as `TransientError`."""
    if isinstance(error, ShardmixError | TransientError):
        return error
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict) and (status := response.get("ResponseMetadata", {}).get("HTTPStatusCode")):
        timed_out = response.get("Error", {}).get("Code") == "RequestTimeout"
        return status_error(408 if timed_out else status)
    if isinstance(error, FileNotFoundError | IsADirectoryError):
        return NotFound("not found")
    if isinstance(error, PermissionError) or re.search("Credential|Certificate", type(error).__name__):
        return AccessDenied(f"access denied ({describe_error(error)}). Check the credentials in storage_options")
    if isinstance(error, ValueError | TypeError | NotImplementedError) or "Validation" in type(error).__name__:
        return AccessDenied(
            f"the request could not be made ({describe_error(error)}). Check the URL and storage_options"
        )
    return TransientError("timed out (network.timeout)" if "Timeout" in type(error).__name__ else describe_error(error))
