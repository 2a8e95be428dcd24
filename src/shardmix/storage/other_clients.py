"""Keeps the clients of fsspec's filesystems from going around a proxy, and from passing headers on in a redirect."""

from collections.abc import Mapping
from typing import Any

from shardmix.storage.certificates import added_bundles, tls_context
from shardmix.storage.http import redirected
from shardmix.storage.proxy import proxy_named_for
from shardmix.util import urls

_WITHOUT_NETWORK = (
    "memory",
    "file",
    "local",
    "data",
    "zip",
    "tar",
    "libarchive",
    "dir",
    "reference",
)
_OVER_HTTPS = ("s3", "gs", "az", "hf")
_HARMLESS_HEADERS = ("range", "accept", "accept-encoding", "user-agent", "host")


def guarded_options(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with what aiohttp needs for that. In a chain, each protocol's options stand under its name."""
    link = urls.last_link(url)
    protocol, family = link.partition("://")[0], urls.protocol_family(link)
    if family not in ("gs", "http"):
        return dict(options)
    of_link = dict(options if link == url else options.get(protocol, {}))
    if family == "gs":
        of_link["session_kwargs"] = {"trust_env": True, **of_link.get("session_kwargs", {})}
    else:
        session = {"trust_env": True, **of_link.get("client_kwargs", {})}
        of_link["client_kwargs"] = session | {
            "trace_configs": [*session.get("trace_configs", ()), _redirect_guard()]
        }
        if added_bundles():
            of_link.setdefault("ssl", tls_context())
    return of_link if link == url else {**options, protocol: of_link}


def _redirect_guard() -> Any:
    """aiohttp drops only Authorization and Cookie on the way to another server, and a key may be in any header."""
    import aiohttp

    async def drop_headers(session: Any, context: Any, step: Any) -> None:
        target = redirected(str(step.url), step.response.headers.get("Location", ""))
        if urls.server_of(target) != urls.server_of(str(step.url)):
            for name in [name for name in step.headers if name.lower() not in _HARMLESS_HEADERS]:
                step.headers.popall(name, None)

    guard = aiohttp.TraceConfig()
    guard.on_request_redirect.append(drop_headers)
    return guard


def require_usable_proxy(url: str, options: Mapping[str, Any]) -> None:
    """Refuse if the environment has a proxy for an address that the filesystem's client would not use.

    Those that speak HTTP read only `http_proxy` and `https_proxy`, and know only proxies of the kind http://.
    """
    family = urls.protocol_family(url)
    if family in _WITHOUT_NETWORK or "proxy" in options.get("session_kwargs", {}):
        return
    if family in _OVER_HTTPS:  # in a chain, where its endpoint is not known
        url = "https://" + url.partition("://")[2]
    proxy = proxy_named_for(url)
    if proxy is None:
        return
    protocol = url.partition("://")[0]
    if not urls.is_http(url):
        proxy.refuse(
            f"is set, but the client for {protocol}:// may not use that proxy",
            f"Unset {proxy.variable}",
        )
    proxy.require("http")
    if proxy.variable == "all_proxy":
        proxy.refuse(
            "is set, but this storage's client does not read it",
            f"Run export {protocol}_proxy=$all_proxy",
        )
