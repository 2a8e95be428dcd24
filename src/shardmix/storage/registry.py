"""Chooses the backend for a URL, and keeps one for each process."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from shardmix.config.storage import Network
from shardmix.config.storage_options import StorageOptions, without_http_credentials
from shardmix.errors import ConfigError
from shardmix.storage.backend import Backend
from shardmix.storage.clouds import Azure, Gcs
from shardmix.storage.filesystem import Filesystem
from shardmix.storage.fsspec_http import FsspecTransport, configured_options, headers_in
from shardmix.storage.http import Http
from shardmix.storage.hub import Hub
from shardmix.storage.proxy import PROXY_VARIABLES
from shardmix.storage.s3 import S3
from shardmix.storage.socket_transport import SocketTransport
from shardmix.util import urls
from shardmix.util.extras import missing_extra
from shardmix.util.text import describe_error

_BACKENDS: dict[str, type[Filesystem]] = {"s3": S3, "gs": Gcs, "az": Azure, "hf": Hub}
_EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure", "hf": "hf"}

# A filesystem does not survive a fork, and dropping an inherited one stalls the child. So each
# process builds its own, and those of its parent stay in here untouched.
_backends: dict[tuple[int, str, Network, str], Backend] = {}
_locks: dict[int, threading.Lock] = {}


def backend_for(url: str, options: StorageOptions, network: Network) -> Backend:
    """Return the backend for an address. It gets the options only if they are for that server."""
    # Threads that start with different submodules of fsspec would deadlock on their imports.
    import fsspec  # noqa: F401

    allowed, lacks_options = _allowed_options(url, options)
    process = os.getpid()
    # A backend keeps the proxies that it found, and the environment may name others by now.
    proxies = [os.environ.get(name) for name in PROXY_VARIABLES]
    key = (process, urls.root_of(url), network, repr((allowed, lacks_options, proxies)))
    with _locks.setdefault(process, threading.Lock()):
        if key not in _backends:
            backend = _new_backend(url, allowed, network)
            backend.lacks_options = lacks_options
            _backends[key] = backend
    return _backends[key]


def _allowed_options(url: str, options: StorageOptions) -> tuple[dict[str, Any], bool]:
    """Return the options that an address's server may get, and whether any were left out.

    For HTTP they include those in fsspec's configuration, which follow the same rule.
    """
    link = urls.last_link(url)
    protocol = link.partition("://")[0]
    offered = dict(options)
    if urls.is_http(url):
        offered = configured_options() | offered
    elif urls.is_http(link):  # a chain has each link's options under the name of its protocol
        offered[protocol] = configured_options() | dict(offered.get(protocol, {}))
    if options.are_for(url):
        return offered, False

    allowed = {}
    if urls.is_http(url):
        allowed = without_http_credentials(offered)
    elif urls.is_http(link):
        allowed = {protocol: without_http_credentials(offered[protocol])}
    return allowed, allowed != offered


def _new_backend(url: str, options: Mapping[str, Any], network: Network) -> Backend:
    protocol = url.partition("://")[0] if urls.is_http(url) else url.rpartition("://")[0]
    try:
        if not urls.is_http(url):
            return _BACKENDS.get(urls.protocol_family(protocol), Filesystem)(url, options, network)
        if options.keys() <= {"headers"}:
            return Http(SocketTransport(network), headers_in(options))
        return Http(FsspecTransport(options, network), headers_in(options))
    except ImportError as error:
        if extra := _EXTRAS.get(urls.protocol_family(urls.last_link(url))):
            raise missing_extra(extra, f"{protocol}://", error) from None
        raise ConfigError(
            f"the backend for {protocol}:// is not installed. {describe_error(error)}"
        ) from None
    except ConfigError:
        raise
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"cannot open {protocol}:// with these storage_options: {describe_error(error)}"
        ) from None
