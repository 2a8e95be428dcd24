"""The certificate authorities that HTTPS trusts."""

import functools
import os
import ssl

from shardmix.errors import ConfigError
from shardmix.storage.tls_relay_program import OPENSSL_VARIABLES, Trust, as_keyword, context_for
from shardmix.util.text import printable

_BUNDLE_VARIABLES = ("CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE")


def added_bundles() -> dict[str, str]:
    """Return the paths that curl and requests were told to trust, each with its variable."""
    named = {os.environ.get(variable, ""): variable for variable in _BUNDLE_VARIABLES}
    return {path: variable for path, variable in named.items() if os.path.exists(path)}


def trusted(only: str | None = None) -> Trust:
    """Return the system's authorities and the `added_bundles`.

    Args:
        only: A file or folder of authorities to trust instead.
    """
    environment = tuple(map(os.environ.get, OPENSSL_VARIABLES + _BUNDLE_VARIABLES))
    return _trusted(only, environment)


def tls_context() -> ssl.SSLContext:
    """Return a context for other HTTP clients, with the authorities that are `trusted`."""
    return context_for(trusted())


@functools.lru_cache(8)
def _trusted(only: str | None, environment: tuple[str | None, ...]) -> Trust:
    """Check the bundles. Loading one is slow, so this is cached until `environment` changes."""
    variables = environment[: len(OPENSSL_VARIABLES)]
    if only:
        if not os.path.exists(only):
            raise ConfigError(
                f"the certificate bundle {printable(only)} does not exist. Correct AWS_CA_BUNDLE, "
                "REQUESTS_CA_BUNDLE or the option `verify`"
            )
        return Trust(os.path.abspath(only), (), variables)
    bundles = added_bundles()
    bundles.pop(ssl.get_default_verify_paths().cafile, None)
    for path, variable in bundles.items():
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(**as_keyword(path))
        except OSError:
            raise ConfigError(
                f"{variable} names a file without readable certificates. Correct or unset it"
            ) from None
    return Trust(None, tuple(map(os.path.abspath, bundles)), variables)
