"""The Hugging Face Hub. Its client lists and commits, and our HTTP client reads with its token."""

import contextlib
import functools
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, unquote

from shardmix.config.storage import Network
from shardmix.storage.backend import Reply
from shardmix.storage.base import AccessDenied, NotFound, Stat
from shardmix.storage.deadline import count
from shardmix.storage.filesystem import LISTING_TIMEOUTS, Filesystem, folder_before_wildcards
from shardmix.storage.http import Http
from shardmix.storage.proxy import proxy_named_for
from shardmix.storage.socket_transport import SocketTransport
from shardmix.util import urls
from shardmix.util.caches import SharedCache

# By path. A folder's path ends in a slash, and has None.
_Listing: TypeAlias = dict[str, Stat | None]
_LOCATION_SECONDS = 600  # for which a signed URL is used
_MAX_LOCATIONS = 2**14
_MAX_LISTED_PATHS = 2**18
_COMMIT_TIMEOUTS = 60  # a commit uploads each of its files
_COMMIT = re.compile("[0-9a-f]{40}")
_REPO_TYPES = {"datasets": "dataset", "spaces": "space", "models": "model"}


class _Location(NamedTuple):
    """Where the Hub has said that a file's bytes are, and the client that may ask there."""

    url: str
    client: Http
    resolved_at: float


class Hub(Filesystem):
    """The backend for ``hf://``.

    The Hub rations its requests, and redirects each to a signed URL. So that URL is kept a while.
    """

    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        from huggingface_hub.utils import build_hf_headers

        super().__init__(url, options, network)
        transport = SocketTransport(network)
        self._with_token = Http(transport, build_hf_headers(token=self.fs.token))
        self._without_token = Http(transport, {})
        self._locations: SharedCache[_Location] = SharedCache(_MAX_LOCATIONS)
        self._listings: SharedCache[_Listing] = SharedCache(
            _MAX_LISTED_PATHS, lambda paths: 1 + len(paths)
        )

    def is_immutable(self, url: str) -> bool:
        revision = (urls.hub_repository(url) or "").partition("@")[2]
        return bool(_COMMIT.fullmatch(revision))

    def commit_of(self, repository: str) -> str | None:
        if repository.startswith("hf://buckets/") or self.is_immutable(repository):
            return None
        api = self._api()
        return self._timed(lambda: api.repo_info(**_repository_keywords(repository))).sha

    def glob(self, pattern: str) -> list[str]:
        """Match a pattern. A commit never changes, so each of its folders is listed only once."""
        from fsspec.utils import glob_translate

        repository = urls.hub_repository(pattern)
        if repository is None or not self.is_immutable(repository):
            return super().glob(pattern)
        path_pattern = pattern.removeprefix(f"{repository}/")
        folder = folder_before_wildcards(path_pattern)
        rest = path_pattern.removeprefix(f"{folder}/")
        listing = self._listing(repository, folder, recursive="/" in rest or "**" in rest)
        matches = re.compile(glob_translate(path_pattern)).match
        return [f"{repository}/{path}" for path in listing if matches(path.removesuffix("/"))]

    def stat(self, url: str) -> Stat:
        repository = urls.hub_repository(url)
        if repository is None or not self.is_immutable(repository):
            return super().stat(url)
        path = url.removeprefix(f"{repository}/")
        stat = self._listing(repository, path.rpartition("/")[0]).get(path)
        if stat is None:
            raise NotFound("there is no such file")
        return stat

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        now = time.monotonic()
        resolve = functools.partial(self._resolve, url)
        location = self._locations.get(url, resolve)
        reply = None
        if location.resolved_at >= now:  # it is new, so a refusal is final
            reply = location.client.get(location.url, start, end, total)
        elif now - location.resolved_at < _LOCATION_SECONDS:
            with contextlib.suppress(AccessDenied, NotFound):  # its signature has expired
                reply = location.client.get(location.url, start, end, total)
            count("requests", int(reply is None))
        if reply is None:
            is_renewed = self._locations.get(url, resolve) is not location  # by another thread
            if not is_renewed:
                self._locations.forget(url)
            return self.get(url, start, end, total)
        reply.is_immutable = self.is_immutable(url)
        return reply

    def commit(self, files: Mapping[str, bytes]) -> None:
        from huggingface_hub import CommitOperationAdd

        first = self._parse_path(next(iter(files)))
        if not hasattr(first, "repo_id"):  # a bucket has no commits
            super().commit(files)
            return
        operations = [
            CommitOperationAdd(self._parse_path(url).path_in_repo, data)
            for url, data in files.items()
        ]
        create_commit = functools.partial(
            self._api().create_commit,
            first.repo_id,
            operations,
            commit_message="Add a shardmix index",
            repo_type=first.repo_type,
            revision=first.revision,
        )
        self._timed(create_commit, sum(map(len, files.values())), _COMMIT_TIMEOUTS)
        self.fs.invalidate_cache()

    def _connect(self, url: str) -> Any:
        filesystem = self._url_to_fs(url)[0]
        if proxy := proxy_named_for(filesystem.endpoint):
            proxy.require("http")
        return filesystem

    def _api(self) -> Any:
        from huggingface_hub import HfApi

        return HfApi(self.fs.endpoint, self.fs.token)

    def _listing(self, repository: str, folder: str, recursive: bool = False) -> _Listing:
        """Return what is in a folder of a commit. Its parent's listing tells whether it exists."""
        if folder and f"{folder}/" not in self._listing(repository, folder.rpartition("/")[0]):
            return {}
        fetch = functools.partial(self._fetch_listing, repository, folder, recursive)
        return self._listings.get(
            (repository, folder, recursive), lambda: self._timed(fetch, timeouts=LISTING_TIMEOUTS)
        )

    def _fetch_listing(self, repository: str, folder: str, recursive: bool) -> _Listing:
        """Ask the Hub for a listing. A recursive one also caches that of each folder in it."""
        from huggingface_hub.hf_api import RepoFile

        entries = self._api().list_repo_tree(
            path_in_repo=folder, recursive=recursive, **_repository_keywords(repository)
        )
        by_folder: defaultdict[str, _Listing] = defaultdict(dict)
        for entry in entries:
            listing = by_folder[entry.path.rpartition("/")[0]]
            if isinstance(entry, RepoFile):
                listing[entry.path] = Stat(entry.size, entry.blob_id)
            else:
                listing[f"{entry.path}/"] = None
        if recursive:
            for parent, listing in by_folder.items():
                self._listings.get((repository, parent, False), listing.copy)
        return {path: stat for listing in by_folder.values() for path, stat in listing.items()}

    def _resolve(self, url: str) -> _Location:
        """Ask where a file's bytes are, without a range: a URL signed for one serves no other."""
        from huggingface_hub import hf_hub_url

        file = self._parse_path(url)
        if hasattr(file, "repo_id"):
            hub_url = hf_hub_url(
                file.repo_id,
                file.path_in_repo,
                repo_type=file.repo_type,
                revision=file.revision,
                endpoint=self.fs.endpoint,
            )
        else:
            hub_url = f"{self.fs.endpoint}/buckets/{file.bucket_id}/resolve/{quote(file.path)}"
        final_url = self._with_token.locate(hub_url)
        count("requests")
        is_on_the_hub = urls.server_of(final_url) == urls.server_of(hub_url)
        client = self._with_token if is_on_the_hub else self._without_token
        return _Location(final_url, client, time.monotonic())

    def _parse_path(self, url: str) -> Any:
        """Split an address into its repository or bucket and its path. This may ask the Hub."""
        return self._timed(lambda: self.fs.resolve_path(url))


def _repository_keywords(repository: str) -> dict[str, Any]:
    """Return the keywords by which the Hub's client names a repository and its revision."""
    path, _, revision = repository.removeprefix("hf://").partition("@")
    *kind, owner, name = path.split("/")
    return {
        "repo_id": f"{owner}/{name}",
        "repo_type": _REPO_TYPES[kind[0]] if kind else "model",
        "revision": unquote(revision) or None,
    }
