"""The Hugging Face Hub. Its client lists and commits, and ranges go the plain HTTP way with its token."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

from cachetools import TTLCache

from shardmix.config.storage import Network
from shardmix.errors import ShardmixError
from shardmix.storage.backend import Reply
from shardmix.storage.deadline import count
from shardmix.storage.filesystem import Filesystem
from shardmix.storage.http import Http

_REMEMBERED_SECONDS = 600
_COMMIT_TIMEOUTS = 60  # a commit uploads each of its files


class Hub(Filesystem):
    """The Hub rations its requests, and redirects each to a signed URL. So that URL is kept for a while."""

    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        from huggingface_hub.utils import build_hf_headers

        super().__init__(url, options, network)
        self._with_token, self._without = Http(build_hf_headers(token=self.fs.token), network), Http({}, network)
        self._signed: TTLCache[str, str] = TTLCache(2**14, _REMEMBERED_SECONDS)
        self._lock = threading.Lock()

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        from huggingface_hub import hf_hub_url

        with self._lock:
            signed = self._signed.get(url)
        reply = None
        if signed:
            with contextlib.suppress(ShardmixError):  # it has expired
                reply = self._without.get(signed, start, end, total)
            count("requests", int(reply is None))
        if reply is None:
            file = self._locate(url)
            if not hasattr(file, "repo_id"):  # a bucket
                return super().get(url, start, end, total)
            place = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": self.fs.endpoint}
            reply = self._with_token.get(hf_hub_url(file.repo_id, file.path_in_repo, **place), start, end, total)
            if reply.moved_to:
                with self._lock:
                    self._signed[url] = reply.moved_to
        reply.tag = ""  # it is not the stamp that `stat` gives
        return reply

    def _locate(self, url: str) -> Any:
        return self.timed(lambda: self.fs.resolve_path(url))

    def commit(self, files: Mapping[str, bytes]) -> None:
        from huggingface_hub import CommitOperationAdd, HfApi

        first = self._locate(next(iter(files)))
        if not hasattr(first, "repo_id"):
            return super().commit(files)
        added = [CommitOperationAdd(self._locate(url).path_in_repo, data) for url, data in files.items()]
        api, place = HfApi(self.fs.endpoint, self.fs.token), {"repo_type": first.repo_type, "revision": first.revision}
        self.timed(
            lambda: api.create_commit(first.repo_id, added, commit_message="Add a shardmix index", **place),
            sum(map(len, files.values())),
            _COMMIT_TIMEOUTS,
        )
        self.fs.invalidate_cache()
