"""Chooses the backend for a URL, and keeps one for each process."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from shardmix.config.storage import Network
from shardmix.config.storage_options import StorageOptions, route_options
from shardmix.errors import ConfigError
from shardmix.storage.backend import Backend
from shardmix.storage.clouds import Azure, Gcs
from shardmix.storage.event_loop import Aiohttp
from shardmix.storage.filesystem import Filesystem
from shardmix.storage.http import Http
from shardmix.storage.hub import Hub
from shardmix.storage.s3 import S3
from shardmix.storage.without_options import WithoutOptions
from shardmix.util import urls
from shardmix.util.extras import missing_extra
from shardmix.util.text import describe_error

_BACKENDS: dict[str, type[Filesystem]] = {"s3": S3, "gs": Gcs, "az": Azure, "hf": Hub}
_EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure", "hf": "hf"}

# A filesystem does not survive a fork, and dropping an inherited one stalls the child. So each process builds its
# own, and those of its parent stay in here untouched.
_backends: dict[tuple[int, str, str], Backend] = {}
_locks: dict[int, threading.Lock] = {}


def backend_for(url: str, options: StorageOptions, network: Network) -> Backend:
    """The backend for an address. It has the options only if they are for that address's server."""
    import fsspec.config

    is_http, given = urls.is_http(url), dict(options)
    configured = (
        {**fsspec.config.conf.get("http", {}), **fsspec.config.conf.get("https", {})}
        if is_http
        else {}
    )
    usable = offered = configured | given
    if not options.are_for(url):
        if is_http and "get_client" in offered:
            raise ConfigError(
                "the session of get_client in storage_options may hold keys, which are not for this server, or a "
                "proxy, which must not be left out. Give those as `headers` and `proxy` instead"
            )
        usable = route_options(offered) if is_http else {}
    key = (os.getpid(), urls.root_of(url), repr((usable, network)))
    with _locks.setdefault(key[0], threading.Lock()):
        if key not in _backends:
            _backends[key] = _new_backend(url, usable, network)
    return _backends[key] if usable == offered else WithoutOptions(_backends[key])


def _new_backend(url: str, options: Mapping[str, Any], network: Network) -> Backend:
    protocol = url.partition("://")[0] if urls.is_http(url) else url.rpartition("://")[0]
    try:
        if urls.is_http(url):
            if options.keys() <= {"headers"}:
                return Http(options.get("headers") or {}, network)
            return Aiohttp(options, network)
        return _BACKENDS.get(urls.protocol_family(protocol), Filesystem)(url, options, network)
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
