"""Chooses the backend for a URL, and keeps one for each process."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from shardmix.config.access import Network
from shardmix.errors import ConfigError, cause
from shardmix.storage import urls
from shardmix.storage.generic import Backend
from shardmix.storage.streaming import S3, Http

_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
    "hf": "hf",
}

# A filesystem does not survive a fork, and dropping an inherited one stalls the child. So each process builds its
# own, and those of its parent stay in here untouched.
_backends: dict[tuple[int, str, str], Backend] = {}
_locks: dict[int, threading.Lock] = {}


def backend(url: str, options: Mapping[str, Any], network: Network) -> Backend:
    protocol = url.rpartition("://")[0]
    # Some filesystems are bound to a host, or to an archive that the URL names.
    root = url if "::" in url and not urls.is_http(url) else "/".join(url.split("/")[:3])
    key = (os.getpid(), root, repr((options, network)))
    with _locks.setdefault(key[0], threading.Lock()):
        if key not in _backends:
            kind = Http if urls.is_http(url) else S3 if protocol in ("s3", "s3a") else Backend
            try:
                _backends[key] = kind(root if kind is Http else url, options, network)
            except ImportError as error:
                extra = _EXTRAS.get(protocol.rpartition("::")[2])
                cure = f"Install shardmix with its {extra} extra: shardmix[{extra}]" if extra else cause(error)
                raise ConfigError(f"the backend for {protocol}:// is not installed. {cure}") from None
            except (ValueError, TypeError) as error:
                raise ConfigError(f"cannot open {protocol}:// with these storage_options: {cause(error)}") from None
    return _backends[key]
