"""What is known about a list of shards, as arrays, because there can be millions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.formats.base import Summary

ROW = np.dtype(
    [
        ("count", "i8"),
        ("size", "i8"),  # of the file
        ("length", "i8"),  # of its contents, once they are decompressed
        ("mark", "u8"),  # see Summary
        ("part", "u8"),  # names the shard's files in a shared index
        ("origin", "i4"),
        ("compressed", "i1"),
    ]
)
UNKNOWN = (-1, -1, -1, 0, 0, -1, -1)


def first_with_samples(rows: NDArray[Any]) -> int:
    return int(np.argmax(rows["count"] > 0))


class Origin(NamedTuple):
    """Where a shard's count came from, and where its offsets are."""

    place: str
    offsets: Literal["index", "cache", "sidecar"] | None = None


@dataclass
class Listing:
    """Some shards with what is known of them so far. A subset's listing becomes its `Catalog` once all are counted."""

    urls: list[str]
    rows: NDArray[Any]
    origins: list[Origin] = field(default_factory=list)
    excluded: dict[str, set[str]] = field(
        default_factory=dict
    )  # keys that a sidecar bars, by shard

    @classmethod
    def of(
        cls, urls: list[str], counts: Sequence[int] | None = None, origin: Origin | None = None
    ) -> "Listing":
        listing = cls(urls, np.full(len(urls), np.array(UNKNOWN, ROW)))
        if origin is not None:
            listing.rows["count"], listing.rows["origin"] = counts, listing.origin(origin)
        return listing

    @classmethod
    def joined(cls, listings: Sequence["Listing"]) -> "Listing":
        whole = cls.of([url for listing in listings for url in listing.urls])
        start = 0
        for listing in listings:
            whole.adopt(np.arange(start, start + len(listing.urls)), listing, slice(None))
            whole.excluded |= listing.excluded
            start += len(listing.urls)
        return whole

    def origin(self, origin: Origin) -> int:
        if origin not in self.origins:
            self.origins.append(origin)
        return self.origins.index(origin)

    def adopt(self, here: Any, other: "Listing", there: Any) -> None:
        """Take over what another listing knows about some shards."""
        self.rows[here] = other.rows[there]
        self.rows["origin"][here] = np.array([*map(self.origin, other.origins), -1])[
            other.rows["origin"][there]
        ]

    def only(self, keep: Sequence[bool]) -> "Listing":
        urls = [url for url, kept in zip(self.urls, keep) if kept]
        return Listing(urls, self.rows[np.array(keep, bool)], self.origins, self.excluded)

    def record(self, number: int, summary: Summary, origin: Origin) -> None:
        facts = summary.samples, summary.size, summary.length, int(summary.mark, 16), 0
        self.rows[number] = (*facts, self.origin(origin), bool(summary.compression))

    def uncounted(self) -> list[int]:
        return np.flatnonzero(self.rows["count"] < 0).tolist()
