"""How `buffer_bytes` is divided. The readers keep to it, and the report predicts from it."""

from typing import NamedTuple


class Budget(NamedTuple):
    offsets: int
    in_flight: int
    samples: int

    @classmethod
    def of(cls, buffer_bytes: int, fetches: bool) -> "Budget":
        if not fetches:
            return cls(buffer_bytes // 2, 0, 0)
        return cls(buffer_bytes // 32, buffer_bytes // 8, buffer_bytes * 3 // 4)  # the rest is for copies in passing

    def view(self, windows: int) -> tuple[int, int]:
        """The bytes of one chunk, and of all chunks in view, when a process's shuffle windows take `windows`.

        Windows of different subsets drift apart, so somewhat more than one of each should be in view.
        """
        chunk = max(1, min(self.samples // 32, windows // 4))
        return chunk, min(windows * 5 // 4 + 2 * chunk, self.samples * 7 // 8 - chunk)
