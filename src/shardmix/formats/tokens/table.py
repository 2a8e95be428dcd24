"""Holds the documents that a cursor has read from a token file, in the file's own type."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.config.lengths import IGNORED_LABEL, LABELS
from shardmix.formats.tables import ALL
from shardmix.util.arrays import Bools, Ints, starts_of


class TokenTable:
    """A `SampleTable` whose samples are ranges of one array. Several may have the same range.

    So a long document is held once, however many of its pieces a batch takes.

    Args:
        fields: Those of ``input_ids`` and ``labels`` that it gives.
        ids: The tokens.
        mask: Whether each is trained on, if `labels` are among the fields.
        starts: Each sample's first token.
        stops: The end of each sample.
    """

    def __init__(
        self,
        fields: tuple[str, ...],
        ids: NDArray[Any],
        mask: Bools | None,
        starts: Ints,
        stops: Ints,
    ) -> None:
        self.fields = fields
        self.ids = ids
        self.mask = mask
        self.starts = starts
        self.stops = stops

    @property
    def layout(self) -> Hashable:
        return self.fields, self.ids.dtype

    @property
    def nbytes(self) -> int:
        mask_bytes = 0 if self.mask is None else self.mask.nbytes
        return self.ids.nbytes + mask_bytes + self.starts.nbytes + self.stops.nbytes

    @property
    def lengths(self) -> Ints:
        """The number of tokens in each sample."""
        return self.stops - self.starts

    def __len__(self) -> int:
        return len(self.starts)

    def split_by_fields(self) -> Iterator[tuple[Ints, "TokenTable"]]:
        yield np.arange(len(self)), self

    def keys(self, positions: slice = ALL) -> None:
        return None

    def values(self, field: str, positions: slice = ALL, compact: bool = False) -> list[Any]:
        """Return each sample's ids or labels as an int64 array, or if `compact` as a memoryview."""
        spans = zip(self.starts[positions].tolist(), self.stops[positions].tolist())
        if field == LABELS:
            labels = [self._labels(start, stop) for start, stop in spans]
            return [array.data for array in labels] if compact else labels
        if compact:
            ids = self.ids.data
            return [ids[start:stop] for start, stop in spans]
        return [self.ids[start:stop].astype(np.int64) for start, stop in spans]

    def _labels(self, start: int, stop: int) -> Ints:
        assert self.mask is not None
        return labels_of(self.ids[start:stop], self.mask[start:stop])

    def concatenated(self, following: Sequence["TokenTable"]) -> "TokenTable":
        tables = [self, *following]
        shifts = starts_of([len(table.ids) for table in tables])
        masks = [table.mask for table in tables if table.mask is not None]
        return TokenTable(
            self.fields,
            np.concatenate([table.ids for table in tables]),
            np.concatenate(masks) if masks else None,
            np.concatenate([table.starts + shift for table, shift in zip(tables, shifts)]),
            np.concatenate([table.stops + shift for table, shift in zip(tables, shifts)]),
        )

    def take(self, positions: Ints, following: Sequence["TokenTable"] = ()) -> "TokenTable":
        if following:
            return self.concatenated(following).take(positions)
        starts, stops = self.starts[positions], self.stops[positions]
        # Ranges that touch or are equal form a run, which is copied at once.
        order = np.argsort(starts, kind="stable")
        sorted_starts = starts[order]
        reach = np.maximum.accumulate(stops[order])
        is_first = np.ones(len(order), bool)
        is_first[1:] = sorted_starts[1:] > reach[:-1]
        run_starts = sorted_starts[is_first]
        run_stops = reach[np.roll(is_first, -1)]
        run_shifts = starts_of(run_stops - run_starts)[:-1] - run_starts
        shifts = np.empty(len(order), np.int64)
        shifts[order] = run_shifts[np.cumsum(is_first) - 1]

        spans = list(zip(run_starts.tolist(), run_stops.tolist()))
        mask = None if self.mask is None else _joined(self.mask, spans)
        ids = _joined(self.ids, spans)
        return TokenTable(self.fields, ids, mask, starts + shifts, stops + shifts)


def labels_of(ids: NDArray[Any] | memoryview, mask: Bools) -> Ints:
    """Return some ids as int64, with the ignored label wherever their mask is false."""
    return np.where(mask, np.asarray(ids, np.int64), IGNORED_LABEL)


def _joined(values: NDArray[Any], spans: list[tuple[int, int]]) -> NDArray[Any]:
    """Copy some ranges of an array into a new one. Slicing a view is quicker than slicing it."""
    view = values.data
    return np.frombuffer(b"".join([view[start:stop] for start, stop in spans]), values.dtype)
