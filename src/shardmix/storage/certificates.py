"""The certificate authorities that HTTPS trusts."""

import functools
import os
import ssl
from typing import Any

from shardmix.errors import ConfigError

_BUNDLE_VARIABLES = ("CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE")
_OPENSSL_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")


def added_bundles() -> dict[str, str]:
    """Return the paths that curl and requests were told to trust, each with its variable."""
    named = {os.environ.get(variable, ""): variable for variable in _BUNDLE_VARIABLES}
    return {path: variable for path, variable in named.items() if os.path.exists(path)}


def tls_context(only: str | None = None) -> ssl.SSLContext:
    """Return a context that trusts the system's authorities and the `added_bundles`.

    Args:
        only: A file or folder of authorities to trust instead.
    """
    environment = tuple(map(os.environ.get, _OPENSSL_VARIABLES + _BUNDLE_VARIABLES))
    return _context(only, environment)


@functools.lru_cache(8)
def _context(only: str | None, environment: tuple[str | None, ...]) -> ssl.SSLContext:
    """Make a context. Loading a bundle is slow, so it is cached until `environment` changes."""
    if only:
        return ssl.create_default_context(**_as_keyword(only))
    context = ssl.create_default_context()
    bundles = added_bundles()
    bundles.pop(ssl.get_default_verify_paths().cafile, None)
    for path, variable in bundles.items():
        try:
            context.load_verify_locations(**_as_keyword(path))
        except OSError:
            raise ConfigError(
                f"{variable} names a file without readable certificates. Correct or unset it"
            ) from None
    return context


def _as_keyword(path: str) -> dict[str, Any]:
    return {"capath": path} if os.path.isdir(path) else {"cafile": path}
