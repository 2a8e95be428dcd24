"""A subset's `storage_options`, and the one rule for which servers get them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from braceexpand import braceexpand

from shardmix.errors import ConfigError
from shardmix.util import urls
from shardmix.util.text import first_few

# These options of HTTP say how to reach a server, and tell it no secret. Leaving them out could
# bypass a proxy.
_ROUTE_OPTIONS = ("proxy", "proxy_auth", "proxy_headers", "ssl")
_ROUTE_CLIENT_OPTIONS = ("proxy", "proxy_auth", "trust_env", "connector", "connector_owner")


@dataclass(repr=False)
class StorageOptions(Mapping[str, Any]):
    """Options for a filesystem, with the servers that they were given for.

    They may hold keys, so no other server gets them. They are for the servers that the user wrote
    under `shards`. If all of `shards` is local, they are for the server whose shards a local
    manifest lists, and failing that for the server of `files` or `index`. `urls.server_of` says
    what counts as one server.
    """

    given: Mapping[str, Any] = field(default_factory=dict)
    named_servers: frozenset[str] = frozenset()
    index_server: str | None = None
    files_server: str | None = None
    listed_server: str | None = None  # known once the shards have been found
    is_borrowed: bool = False  # by a join, whose manifests do not decide who gets the keys

    @classmethod
    def for_shards(
        cls,
        given: Mapping[str, Any],
        shards: Iterable[str],
        index: str | None = None,
        file_folders: Iterable[str] = (),
    ) -> "StorageOptions":
        """Bind options to the entries of `shards`, as the user wrote them."""
        servers = frozenset(server for entry in shards for server in _servers_in(entry))
        protocols = sorted({urls.protocol_family(server) for server in servers})
        if given and len(protocols) > 1:
            raise ValueError(
                f"these options would go to both {protocols[0]} and {protocols[1]}, and "
                "one's keys are not for the other. Make a subset for each, with its own "
                "storage_options"
            )
        options = cls(dict(given), servers).with_index(index)
        of_files = {urls.server_of(urls.normal(folder)) for folder in file_folders} - {None}
        if servers or not of_files:
            return options
        candidates = sorted(filter(None, {*of_files, options.index_server}))
        if len(candidates) > 1 and options.given != _route_options(given):
            raise ValueError(
                f"files and index name several servers ({first_few(candidates)}), and nothing says "
                "which of them these options are for. Keep them on one server, or give the keys "
                "by the environment"
            )
        return replace(options, files_server=candidates[0] if len(candidates) == 1 else None)

    def with_index(self, index: str | None) -> "StorageOptions":
        """Return a copy that knows the server of the subset's `index`."""
        return replace(self, index_server=urls.server_of(urls.normal(index)) if index else None)

    def borrowed(self) -> "StorageOptions":
        """Return a copy for a join that has no options of its own. It is for the same servers."""
        return replace(self, is_borrowed=True)

    def set_listed_servers(self, servers: set[str]) -> None:
        """Record the servers that the shards, and any manifests that led to them, are on."""
        if self.named_servers or self.is_borrowed:
            return
        if len(servers) > 1 and self.given != _route_options(self.given):
            raise ConfigError(
                f"its manifests name several servers ({first_few(sorted(servers))}), and nothing "
                "says which of them storage_options are for. Make a subset for each server, with "
                "its own storage_options"
            )
        self.listed_server = next(iter(servers)) if len(servers) == 1 else None

    def are_for(self, url: str) -> bool:
        """Return whether the server of a remote address gets these options."""
        server = urls.server_of(url)
        if self.named_servers:
            return server in self.named_servers
        return server == self._unnamed_server

    @property
    def _unnamed_server(self) -> str | None:
        """The server that gets the options if all of `shards` is local."""
        return self.listed_server or self.files_server or self.index_server

    def __getitem__(self, name: str) -> Any:
        return self.given[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.given)

    def __len__(self) -> int:
        return len(self.given)

    def __repr__(self) -> str:
        """Return a text without secrets that is equal only for equal options, as caches need."""
        digest = hashlib.blake2b(ascii(self.given).encode(), digest_size=8).hexdigest()
        servers = sorted(self.named_servers) or self._unnamed_server
        return f"StorageOptions({digest} for {servers})"


def without_http_credentials(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of HTTP for a server that they were not given for.

    A manifest or a setting has led to that server. For a redirect, see `options_after_redirect`.
    """
    if "get_client" in options:
        raise ConfigError(
            "the session of get_client in storage_options may hold keys, which are not for another "
            "server, or a proxy, which must not be left out. Give those as `headers` and `proxy` "
            "instead"
        )
    return _route_options(options)


def options_after_redirect(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of HTTP for another server that a redirect leads to.

    `get_client` stays, since its session may have a proxy. So the caller must make sure that the
    session holds no keys.
    """
    kept = _route_options(options)
    if "get_client" in options:
        kept["get_client"] = options["get_client"]
    return kept


def _route_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of HTTP that name the proxy and the certificates to trust."""
    kept = {name: options[name] for name in _ROUTE_OPTIONS if name in options}
    client = options.get("client_kwargs") or {}
    if kept_of_client := {name: client[name] for name in _ROUTE_CLIENT_OPTIONS if name in client}:
        kept["client_kwargs"] = kept_of_client
    return kept


def _servers_in(entry: str) -> Iterator[str]:
    """Yield the servers that one entry of `shards` names. Braces may be in a host's name too."""
    for url in urls.split_list(entry):
        root = urls.root_of(urls.last_link(url.strip()))
        if urls.is_pipe(url) or "://" not in root:
            continue
        try:
            roots = list(braceexpand(root, escape=False))
        except ValueError:
            # The braces reach into the path. Or they do not match, which is reported later.
            roots = [root]
        for address in roots:
            if server := urls.server_of(urls.normal(address)):
                yield server
