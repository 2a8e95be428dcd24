"""The Hugging Face Hub. Its client lists and commits, and ranges go the plain HTTP way with its token."""

import contextlib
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
from shardmix.storage.filesystem import LISTING_TIMEOUTS, Filesystem
from shardmix.storage.http import Http
from shardmix.storage.proxy import proxy_named_for
from shardmix.util import urls
from shardmix.util.caches import SharedCache

_Listing: TypeAlias = dict[
    str, Stat | None
]  # by path. That of a folder ends in a slash, and has None
_REMEMBERED_SECONDS = 600
_COMMIT_TIMEOUTS = 60  # a commit uploads each of its files
_LISTED_PATHS = 2**18  # that are remembered
_COMMIT = re.compile("[0-9a-f]{40}")
_TYPES = {"datasets": "dataset", "spaces": "space", "models": "model"}


class _Place(NamedTuple):
    """Where the Hub has said that a file's bytes are, and the client that may ask there."""

    url: str
    client: Http
    since: float


def _keywords_for(repository: str) -> dict[str, Any]:
    """How the Hub's client names a repository and its revision."""
    path, _, revision = repository.removeprefix("hf://").partition("@")
    *kind, owner, name = path.split("/")
    repo_type = _TYPES[kind[0]] if kind else "model"
    return {
        "repo_id": f"{owner}/{name}",
        "repo_type": repo_type,
        "revision": unquote(revision) or None,
    }


class Hub(Filesystem):
    """The Hub rations its requests, and redirects each to a signed URL. So that URL is kept for a while."""

    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        from huggingface_hub.utils import build_hf_headers

        super().__init__(url, options, network)
        self._with_token, self._without = (
            Http(build_hf_headers(token=self.fs.token), network),
            Http({}, network),
        )
        self._places: SharedCache[_Place] = SharedCache(2**14)
        self._listings: SharedCache[_Listing] = SharedCache(
            _LISTED_PATHS, lambda paths: 1 + len(paths)
        )

    def _connect(self, url: str) -> Any:
        filesystem = self._open(url, self._options)[0]
        if proxy := proxy_named_for(filesystem.endpoint):
            proxy.require("http")
        return filesystem

    def is_immutable(self, url: str) -> bool:
        return bool(_COMMIT.fullmatch((urls.hub_repository(url) or "").partition("@")[2]))

    def commit_of(self, repository: str) -> str | None:
        from huggingface_hub import HfApi

        if repository.startswith("hf://buckets/") or self.is_immutable(repository):
            return None
        api = HfApi(self.fs.endpoint, self.fs.token)
        return self.timed(lambda: api.repo_info(**_keywords_for(repository))).sha

    def glob(self, pattern: str) -> list[str]:
        """A commit never changes, so each of its folders is listed once, however many subsets look into it."""
        from fsspec.utils import glob_translate

        repository = urls.hub_repository(pattern)
        if repository is None or not self.is_immutable(repository):
            return super().glob(pattern)
        path = pattern.removeprefix(f"{repository}/")
        folder = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        rest = path.removeprefix(f"{folder}/")
        listed = self._listing(repository, folder, recursive="/" in rest or "**" in rest)
        fits = re.compile(glob_translate(path)).match
        return [f"{repository}/{found}" for found in listed if fits(found.removesuffix("/"))]

    def stat(self, url: str) -> Stat:
        repository = urls.hub_repository(url)
        if repository is None or not self.is_immutable(repository):
            return super().stat(url)
        path = url.removeprefix(f"{repository}/")
        found = self._listing(repository, path.rpartition("/")[0]).get(path)
        if found is None:
            raise NotFound("there is no such file")
        return found

    def _listing(self, repository: str, folder: str, recursive: bool = False) -> _Listing:
        """What is in a folder of a commit. Its parent's listing tells whether it is there at all."""

        def ask() -> _Listing:
            return self.timed(
                lambda: self._list_anew(repository, folder, recursive), timeouts=LISTING_TIMEOUTS
            )

        if folder and f"{folder}/" not in self._listing(repository, folder.rpartition("/")[0]):
            return {}
        return self._listings.get((repository, folder, recursive), ask)

    def _list_anew(self, repository: str, folder: str, recursive: bool) -> _Listing:
        """A recursive listing also leaves that of each folder in the cache."""
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        api = HfApi(self.fs.endpoint, self.fs.token)
        by_folder: defaultdict[str, _Listing] = defaultdict(dict)
        for entry in api.list_repo_tree(
            path_in_repo=folder, recursive=recursive, **_keywords_for(repository)
        ):
            listing = by_folder[entry.path.rpartition("/")[0]]
            if isinstance(entry, RepoFile):
                listing[entry.path] = Stat(entry.size, entry.blob_id)
            else:
                listing[f"{entry.path}/"] = None
        if recursive:
            for parent, listing in by_folder.items():
                self._listings.get((repository, parent, False), listing.copy)
        return {path: stat for listing in by_folder.values() for path, stat in listing.items()}

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        asked, reply = time.monotonic(), None
        place = self._places.get(url, lambda: self._resolve(url))
        if place.since >= asked:
            reply = place.client.get(place.url, start, end, total)
        elif asked - place.since < _REMEMBERED_SECONDS:
            with contextlib.suppress(AccessDenied, NotFound):  # it has expired
                reply = place.client.get(place.url, start, end, total)
            count("requests", int(reply is None))
        if reply is None:
            if (
                self._places.get(url, lambda: self._resolve(url)) is place
            ):  # or else another thread has renewed it
                self._places.forget(url)
            return self.get(url, start, end, total)
        reply.is_immutable = self.is_immutable(url)
        return reply

    def _resolve(self, url: str) -> _Place:
        """It is asked without a range, since a URL that was signed for a range serves no other."""
        from huggingface_hub import hf_hub_url

        file = self._locate(url)
        if hasattr(file, "repo_id"):
            within = {
                "repo_type": file.repo_type,
                "revision": file.revision,
                "endpoint": self.fs.endpoint,
            }
            address = hf_hub_url(file.repo_id, file.path_in_repo, **within)
        else:
            address = f"{self.fs.endpoint}/buckets/{file.bucket_id}/resolve/{quote(file.path)}"
        found = self._with_token.locate(address)
        count("requests")
        is_on_the_hub = urls.server_of(found) == urls.server_of(address)
        return _Place(found, self._with_token if is_on_the_hub else self._without, time.monotonic())

    def _locate(self, url: str) -> Any:
        return self.timed(lambda: self.fs.resolve_path(url))

    def commit(self, files: Mapping[str, bytes]) -> None:
        from huggingface_hub import CommitOperationAdd, HfApi

        first = self._locate(next(iter(files)))
        if not hasattr(first, "repo_id"):
            return super().commit(files)
        added = [
            CommitOperationAdd(self._locate(url).path_in_repo, data) for url, data in files.items()
        ]
        api, place = (
            HfApi(self.fs.endpoint, self.fs.token),
            {"repo_type": first.repo_type, "revision": first.revision},
        )
        self.timed(
            lambda: api.create_commit(
                first.repo_id, added, commit_message="Add a shardmix index", **place
            ),
            sum(map(len, files.values())),
            _COMMIT_TIMEOUTS,
        )
        self.fs.invalidate_cache()
