"""The certificate authorities that HTTPS trusts."""

import functools
import os
import ssl
from typing import Any

from shardmix.errors import ConfigError

_OF_OTHER_CLIENTS = ("CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE")
_OF_OPENSSL = ("SSL_CERT_FILE", "SSL_CERT_DIR")


def added_bundles() -> dict[str, str]:
    """The files or folders that curl and requests were told to trust, each with the variable that names it."""
    named = {os.environ.get(variable, ""): variable for variable in _OF_OTHER_CLIENTS}
    return {place: variable for place, variable in named.items() if os.path.exists(place)}


def tls_context(only: str | None = None) -> ssl.SSLContext:
    """Trusts the system's authorities and the `added_bundles`, or else `only` those in one file or folder."""
    return _context(
        only, tuple(os.environ.get(variable) for variable in (*_OF_OPENSSL, *_OF_OTHER_CLIENTS))
    )


@functools.lru_cache(8)
def _context(only: str | None, environment: tuple[str | None, ...]) -> ssl.SSLContext:
    """Loading a bundle takes long, so a context is kept for as long as the `environment` stays."""
    if only:
        return ssl.create_default_context(**_as_keyword(only))
    context = ssl.create_default_context()
    bundles = added_bundles()
    bundles.pop(ssl.get_default_verify_paths().cafile, None)
    for place, variable in bundles.items():
        try:
            context.load_verify_locations(**_as_keyword(place))
        except OSError:
            raise ConfigError(
                f"{variable} names a file without readable certificates. Correct or unset it"
            ) from None
    return context


def _as_keyword(place: str) -> dict[str, Any]:
    return {"capath": place} if os.path.isdir(place) else {"cafile": place}
