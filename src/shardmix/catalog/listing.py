"""What is known about a list of shards, as arrays, because there can be millions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.formats.base import INDEX_VERSION, RecordLayout, Summary
from shardmix.util.arrays import Bools

ROW = np.dtype(
    [
        ("count", "i8"),
        ("size", "i8"),  # of the file
        ("length", "i8"),  # of its contents, once they are decompressed
        ("mark", "u8"),  # the fingerprint: see `Summary`
        ("part", "u8"),  # names the shard's files in a shared index
        ("group_rows", "i8"),  # see `Summary`
        ("origin", "i4"),  # a position in `Listing.origins`
        ("layout", "i4"),  # a position in the origin's `layouts`, or -1
        ("compressed", "i1"),  # 1, 0, or -1 if that is not known
    ]
)
UNKNOWN = (-1, -1, -1, 0, 0, -1, -1, -1, -1)
_MOST_LISTED_FIELDS = 2**13  # of all layouts together. Some data has new names in every sample
_UNKNOWN_ROW = np.array(UNKNOWN, ROW).tobytes()  # numpy copies records field by field, and slowly


def first_with_samples(rows: NDArray[Any]) -> int:
    """Return the first shard that has samples, or 0 if none has."""
    return int(np.argmax(rows["count"] > 0))


class Origin(NamedTuple):
    """Where a shard's count came from, and where its offsets are.

    Args:
        version: That of its shards' index files.
        layouts: The distinct layouts of their records, as far as they are known up front.
    """

    place: str
    offsets: Literal["index", "cache", "sidecar"] | None = None
    version: int = INDEX_VERSION
    layouts: tuple[RecordLayout, ...] = ()


class LayoutTable:
    """Numbers the distinct layouts of some shards' records. It stays small, however many those are.

    A shard whose layout is listed here is read without a look at its index's header.
    """

    def __init__(self) -> None:
        self._numbers: dict[RecordLayout, int] = {}
        self._fields = 0

    @property
    def layouts(self) -> tuple[RecordLayout, ...]:
        return tuple(self._numbers)

    def number_of(self, layout: RecordLayout | None) -> int:
        """Return a layout's position in `layouts`, or -1 for none and where there is no room."""
        if layout is None:
            return -1
        if layout not in self._numbers:
            if self._fields + len(layout.fields) > _MOST_LISTED_FIELDS:
                return -1
            self._fields += len(layout.fields)
            self._numbers[layout] = len(self._numbers)
        return self._numbers[layout]


@dataclass
class Listing:
    """Some shards with what is known of them so far. Once complete, it becomes a `Catalog`."""

    urls: list[str]
    rows: NDArray[Any]
    origins: list[Origin] = field(default_factory=list)
    excluded: dict[str, set[str]] = field(default_factory=dict)  # barred keys, by URL

    @classmethod
    def of(
        cls, urls: list[str], counts: Sequence[int] | None = None, origin: Origin | None = None
    ) -> "Listing":
        """List shards of which nothing is known, or only the `counts` that an `origin` gives."""
        listing = cls(urls, np.frombuffer(bytearray(_UNKNOWN_ROW * len(urls)), ROW))
        if origin is not None:
            listing.rows["count"] = counts
            listing.rows["origin"] = listing.origin(origin)
        return listing

    @classmethod
    def joined(cls, listings: Sequence["Listing"]) -> "Listing":
        """Concatenate listings."""
        whole = cls.of([url for listing in listings for url in listing.urls])
        start = 0
        for listing in listings:
            whole.adopt(np.arange(start, start + len(listing.urls)), listing, slice(None))
            whole.excluded |= listing.excluded
            start += len(listing.urls)
        return whole

    def origin(self, origin: Origin) -> int:
        """Return an origin's position in `origins`, to which it is added if need be."""
        if origin not in self.origins:
            self.origins.append(origin)
        return self.origins.index(origin)

    def adopt(self, here: Any, other: "Listing", there: Any) -> None:
        """Take over what `other` knows about its shards `there`, which are the shards `here`."""
        self.rows[here] = other.rows[there]
        renumbered = np.array([*map(self.origin, other.origins), -1])  # the last is for -1
        self.rows["origin"][here] = renumbered[other.rows["origin"][there]]

    def only(self, keep: Sequence[bool]) -> "Listing":
        """Return a listing of the shards for which `keep` is true."""
        urls = [url for url, kept in zip(self.urls, keep) if kept]
        return Listing(urls, self.rows[np.array(keep, bool)], self.origins, self.excluded)

    def record(self, summaries: Mapping[int, Summary], origin: Origin) -> None:
        """Note what indexing has found out about some shards."""
        if not summaries:
            return
        table = LayoutTable()
        layouts = [table.number_of(summary.layout) for summary in summaries.values()]
        origin_number = self.origin(origin._replace(layouts=table.layouts))
        for (shard, summary), layout in zip(summaries.items(), layouts):
            facts = summary.samples, summary.size, summary.length, int(summary.mark, 16), 0
            is_compressed = bool(summary.compression)
            self.rows[shard] = (*facts, summary.group_rows, origin_number, layout, is_compressed)

    def is_from_an_index(self) -> Bools:
        """Tell for each shard whether its count came from a shared index."""
        by_origin = [origin.offsets == "index" for origin in self.origins]
        is_indexed: Bools = np.array([*by_origin, False])[self.rows["origin"]]  # the last is for -1
        return is_indexed

    def uncounted(self) -> list[int]:
        """Return the shards that have no count yet."""
        return np.flatnonzero(self.rows["count"] < 0).tolist()

    def excluded_by_shard(self) -> dict[int, set[str]]:
        """Return the `excluded` keys by the number of their shard."""
        if not self.excluded:  # there may be millions of shards
            return {}
        numbered = enumerate(self.urls)
        return {shard: self.excluded[url] for shard, url in numbered if url in self.excluded}
