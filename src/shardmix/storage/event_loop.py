"""Lets a thread wait for the asynchronous clients that run on fsspec's event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from typing import Any, TypeVar

from shardmix.storage.backend import Reply
from shardmix.storage.deadline import POLL_SECONDS, Deadline, check_stopped

T = TypeVar("T")


def wait_for(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Run a coroutine on the loop. A reader that is closed stops waiting for a stalled server."""
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        while futures.wait([future], POLL_SECONDS).not_done:
            check_stopped()
        return future.result()
    finally:
        future.cancel()


class AsyncReply(Reply):
    """A reply whose body arrives on an event loop.

    Args:
        loop: The loop that the client runs on.
        timeout: The seconds for the `Deadline` of each read.
        receive: Returns the body's next bytes, up to the given number.
        release: Frees the connection. It is called on the loop.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        timeout: float,
        receive: Callable[[int], Awaitable[bytes]],
        release: Callable[[], Any],
    ) -> None:
        super().__init__(0, 0, None)
        self._loop = loop
        self._timeout = timeout
        self._receive = receive
        self._release = release
        self._fault: Exception | None = None

    def read(self, size: int) -> bytes:
        parts = [] if self._fault else wait_for(self._gather(size), self._loop)
        if not parts and self._fault:
            raise self._fault
        return b"".join(parts)

    async def _gather(self, size: int) -> list[bytes]:
        parts = []
        deadline = Deadline(self._timeout)
        try:
            while size > 0 and (part := await self._receive(size)):
                parts.append(part)
                size -= len(part)
                deadline.received(len(part))
                deadline.check()
        except Exception as fault:  # raised by the next read, so that the bytes before it are kept
            self._fault = fault
        return parts

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._release)
