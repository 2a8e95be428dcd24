"""A thread that works ahead of delivery, within a budget of bytes."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator

from shardmix.read.chunk import Chunk


def ahead(
    chunks: Iterator[Chunk],
    request: Callable[[Chunk], None],
    crowded: Callable[[], bool],
    reach: int,
    budget: int,
    stopped: threading.Event,
) -> Generator[Chunk, None, None]:
    """Yield `chunks`, each after `request` was called for it with `reach` bytes of later chunks in view.

    A request may fetch anything in view. So the budget counts all chunks from the one being delivered to the
    farthest in view, whether fetched yet or not. Where costs are estimates, `crowded` says when they were too low.
    """
    ready: deque[Chunk | BaseException | None] = deque()
    change = threading.Condition()
    undelivered = 0

    def hand_over(item: Chunk | BaseException | None) -> None:
        nonlocal undelivered
        with change:
            undelivered += item.cost + 1 if isinstance(item, Chunk) else 0
            ready.append(item)
            change.notify_all()

    def scout() -> None:
        in_view: deque[Chunk] = deque()
        cost = 0
        try:
            while True:
                while (cost < reach or not in_view) and not stopped.is_set() and (chunk := next(chunks, None)):
                    in_view.append(chunk)
                    cost += chunk.cost + 2**12
                with change:
                    while (
                        undelivered
                        and (undelivered + cost > budget or len(ready) > 64 or crowded())
                        and not stopped.is_set()
                    ):
                        change.wait()
                if stopped.is_set() or not in_view:
                    return hand_over(None)
                request(in_view[0])
                cost -= in_view[0].cost + 2**12
                hand_over(in_view.popleft())
        except BaseException as error:
            hand_over(error)

    thread = threading.Thread(target=scout, name="shardmix-ahead", daemon=True)
    thread.start()
    try:
        while True:
            with change:
                change.wait_for(lambda: ready)
                item = ready.popleft()
            if item is None:
                return
            if isinstance(item, BaseException):
                raise item
            yield item
            with change:
                undelivered -= item.cost + 1
                change.notify_all()
    finally:
        stopped.set()
        with change:
            change.notify_all()
        if thread is not threading.current_thread():  # the garbage collector may close us from any thread
            thread.join()
