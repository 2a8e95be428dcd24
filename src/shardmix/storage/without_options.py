"""Asks a server that the storage options are not for, and says so when it refuses."""

import contextlib
from collections.abc import Iterator, Mapping

from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import AccessDenied, NotFound, Stat
from shardmix.storage.faults import classified

WHY = (
    "This server got none of the storage_options, since they may hold keys and are only for the servers that `shards` "
    "names. Name its shards there, in a subset or join with its own storage_options, or use a local copy of the file"
)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        fault = classified(error)
        if isinstance(fault, AccessDenied | NotFound):  # some servers hide what needs a login
            raise type(fault)(f"{fault}. {WHY}") from None
        raise


class WithoutOptions(Backend):
    """Passes each request on to a backend that was made without the options."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        with _explained():
            return self._backend.get(url, start, end, total)

    def stat(self, url: str) -> Stat:
        with _explained():
            return self._backend.stat(url)

    def check_route(self, url: str) -> None:
        self._backend.check_route(url)

    def is_immutable(self, url: str) -> bool:
        return self._backend.is_immutable(url)

    def commit_of(self, repository: str) -> str | None:
        with _explained():
            return self._backend.commit_of(repository)

    def put(self, url: str, data: bytes) -> None:
        with _explained():
            self._backend.put(url, data)

    def commit(self, files: Mapping[str, bytes]) -> None:
        with _explained():
            self._backend.commit(files)

    def glob(self, pattern: str) -> list[str]:
        with _explained():
            return self._backend.glob(pattern)
