"""HTTP through fsspec's filesystem, for options that only it knows and for fsspec chains."""

import asyncio
import contextlib
import threading
from collections.abc import Mapping
from http.cookies import SimpleCookie
from typing import Any

from shardmix.config.storage import Network
from shardmix.config.storage_options import options_after_redirect
from shardmix.errors import ConfigError
from shardmix.storage.certificates import added_bundles, tls_context
from shardmix.storage.event_loop import AsyncReply, wait_for
from shardmix.storage.proxy import proxy_named_for
from shardmix.storage.transport import Address, Response, Transport, parse_address, redirect_target

_LAST_CHUNK_SECONDS = 0.5
_HARMLESS_HEADERS = ("range", "accept", "accept-encoding", "user-agent", "host")
# Options with which aiohttp adds credentials to a request after we have last seen it.
_OPAQUE_OPTIONS = ("cookie_jar", "middlewares", "request_class")


def configured_options() -> dict[str, Any]:
    """Return the options that fsspec's configuration has for HTTP and HTTPS."""
    from fsspec.config import conf

    return {**conf.get("http", {}), **conf.get("https", {})}


def headers_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the headers in HTTP's options, both those of the session and those of requests."""
    session_options = options.get("client_kwargs") or {}
    return dict(session_options.get("headers") or {}) | dict(options.get("headers") or {})


class FsspecTransport(Transport):
    """Sends requests with the aiohttp session of fsspec's HTTP filesystem.

    It does not use `cat_file`, which would follow redirects with the credentials, hide the status,
    miss an ignored Range, and throw away the bytes that came before a fault.

    Args:
        options: All of the filesystem's options. Nothing is added from fsspec's configuration.
        network: The timeout.
        is_anonymous: Whether it is for other servers than the options were given for.
    """

    def __init__(
        self, options: Mapping[str, Any], network: Network, is_anonymous: bool = False
    ) -> None:
        import fsspec

        self._options = dict(options)
        self._network = network
        self._anonymous: Transport | None = self if is_anonymous else None
        # A second anonymous transport would be dropped, and close the user's connector as it goes.
        self._anonymous_lock = threading.Lock()
        self._must_check_session = is_anonymous and "get_client" in options
        session_options = options.get("client_kwargs") or {}
        # A cached filesystem would share its session's cookies with another transport.
        overrides = {"client_kwargs": session_options, "skip_instance_cache": True}
        self._fs = fsspec.filesystem("http", **(self._options | overrides))
        # The filesystem has added fsspec's configuration, which may not be for this server.
        self._request_options = {
            name: value for name, value in self._fs.kwargs.items() if name in options
        }
        if added_bundles() and "connector" not in session_options:
            self._request_options.setdefault("ssl", tls_context())
        self._has_proxy_option = "proxy" in options or "proxy" in session_options

    def check_proxy(self, address: Address) -> None:
        self._environment_proxy(address)

    def without_credentials(self) -> Transport:
        with self._anonymous_lock:
            if self._anonymous is None:
                options = options_after_redirect(self._options)
                if options == self._options and "get_client" not in options:
                    return self
                self._anonymous = FsspecTransport(options, self._network, is_anonymous=True)
            return self._anonymous

    def send(
        self, method: str, address: Address, headers: Mapping[str, str], is_redirect: bool
    ) -> Response:
        options = self._request_options | {"headers": headers}
        if is_redirect:
            options.pop("params", None)
        if proxy := self._environment_proxy(address):
            options["proxy"] = proxy
        return wait_for(self._send(method, address.url, options), self._fs.loop)

    def _environment_proxy(self, address: Address) -> str | None:
        """Return the environment's proxy for an address, unless the options name their own."""
        proxy = None if self._has_proxy_option else proxy_named_for(address.url)
        if proxy is None:
            return None
        proxy.require("http", "https")
        return proxy.url

    async def _send(self, method: str, url: str, options: dict[str, Any]) -> Response:
        import aiohttp
        import yarl

        timeout = self._network.timeout
        overrides = {
            "timeout": aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
            "allow_redirects": False,
            "auto_decompress": False,
            "read_bufsize": 2**20,
        }
        session = await self._fs.set_session()
        if self._must_check_session:
            _refuse_session_with_credentials(session)
            self._must_check_session = False  # the cookies that come now are the other servers'
        send = session.get if method == "GET" else session.head
        response = await send(yarl.URL(url, encoded=True), **(options | overrides))
        received = 0

        async def receive(size: int) -> bytes:
            nonlocal received
            part = await response.content.read(size)
            received += len(part)
            if part and body.start + received == body.end and not response.content.is_eof():
                # The connection is kept only after a chunked body's last, empty chunk has come.
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(response.content.wait_eof(), _LAST_CHUNK_SECONDS)
            return part

        body = AsyncReply(self._fs.loop, timeout, receive, response.release)
        # No cookies are passed on, since the session keeps those itself.
        headers = {
            name.decode("latin-1").lower(): value.decode("latin-1")
            for name, value in response.raw_headers
            if name.lower() != b"set-cookie"
        }
        return Response(response.status, headers, body, response.content_length)


def _refuse_session_with_credentials(session: Any) -> None:
    """Refuse a session of `get_client` that has credentials, or code that could add some."""
    import aiohttp

    # aiohttp has no public way to ask for a session's middlewares or its class of requests.
    if (
        type(session) is not aiohttp.ClientSession
        or session.headers
        or session.auth
        or len(session.cookie_jar)
        or session.trace_configs
        or getattr(session, "_middlewares", None)
        or getattr(session, "_request_class", None) is not aiohttp.ClientRequest
    ):
        raise ConfigError(
            "it redirects to another server, which could get the credentials of get_client in "
            "storage_options. Give them as `headers` instead, and make a plain session"
        )


def chain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Prepare the options for an HTTP link of a chain, such as ``simplecache::https://...``.

    There aiohttp follows redirects itself. It would send a session's login and cookies to every
    server, so they are moved to the requests, and a hook removes them on the way to another one.

    Args:
        options: All of the link's options. No credential is added from fsspec's configuration.
    """
    session = {"trust_env": True, **(options.get("client_kwargs") or {})}
    guard = _redirect_guard([name for name in _OPAQUE_OPTIONS if name in {**options, **session}])
    session["trace_configs"] = [*session.get("trace_configs", ()), guard]
    session_login = session.pop("auth", None)

    headers = headers_in(options)
    cookies = SimpleCookie(dict(session.pop("cookies", None) or {}))
    cookies.load(dict(options.get("cookies") or {}))
    if cookies:
        pairs = [f"{name}={cookie.coded_value}" for name, cookie in cookies.items()]
        given = [headers.pop(name) for name in list(headers) if name.lower() == "cookie"]
        headers["Cookie"] = "; ".join(given + pairs)

    prepared = {
        **options,
        "client_kwargs": session,
        "headers": headers,
        "cookies": None,
        "auth": options.get("auth") or session_login,
        "params": options.get("params"),
    }
    if "get_client" in options:
        prepared["get_client"] = _requiring_guard(options["get_client"], guard)
    if added_bundles():
        prepared.setdefault("ssl", tls_context())
    return prepared


def _redirect_guard(opaque_options: list[str]) -> Any:
    """Return aiohttp's hook that keeps credentials from another server, or refuses to go there.

    aiohttp itself drops only Authorization and Cookie, but a key may be in any header.
    """
    import aiohttp

    async def on_redirect(session: Any, context: Any, request: Any) -> None:
        url = str(request.url)
        location = request.response.headers.get("Location") or request.response.headers.get("URI")
        target = redirect_target(url, location or "")
        if parse_address(target).server.name == parse_address(url).server.name:
            return
        if opaque_options or session.auth or _has_cookie_for_all_servers(session):
            option = opaque_options[0] if opaque_options else "get_client"
            raise ConfigError(
                f"it redirects to another server, which could get the credentials of {option} in "
                "storage_options. Give them as `headers` instead"
            )
        for name in list(request.headers):
            if name.lower() not in _HARMLESS_HEADERS:
                request.headers.popall(name, None)

    guard = aiohttp.TraceConfig()
    guard.on_request_redirect.append(on_redirect)
    return guard


def _has_cookie_for_all_servers(session: Any) -> bool:
    return any(not cookie["domain"] for cookie in session.cookie_jar)


def _requiring_guard(get_client: Any, guard: Any) -> Any:
    """Wrap the user's `get_client`, so that a session without the redirect guard is refused."""

    async def get_guarded_client(**keywords: Any) -> Any:
        session = await get_client(**keywords)
        if guard not in getattr(session, "trace_configs", ()):
            await session.close()
            raise ConfigError(
                "get_client in storage_options must pass its keywords on to aiohttp.ClientSession. "
                "They keep its credentials from other servers after a redirect"
            )
        return session

    return get_guarded_client
