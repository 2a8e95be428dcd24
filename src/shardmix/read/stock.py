"""Keeps what was fetched ahead when the plan changes, since the new plan wants nearly the same samples next."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardmix.read.budget import Budget, Buffer
from shardmix.read.reader import OVERHEAD, Fetched, RawBatch
from shardmix.util.arrays import Ints, objects

_LIFETIME = 8  # views. A sample that no plan has wanted while so many were delivered is dropped
_NOTHING = Fetched(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, object), {})


class Found(NamedTuple):
    """The samples of a chunk that are in stock."""

    places: Ints  # among the chunk's
    rows: Ints  # in the stock
    samples: Fetched

    @property
    def held_bytes(self) -> int:
        return int(self.samples.sizes.sum())


class Stock:
    """Samples in the order of their ids, within the room of `buffer`. `find` may run in another thread than `take`."""

    def __init__(self, budget: Budget, buffer: Buffer) -> None:
        self._budget, self._buffer = budget, buffer
        self._lock = threading.Lock()
        self._set(_NOTHING, _NOTHING.ids)

    def _set(self, samples: Fetched, since: Ints) -> None:
        self._samples = samples
        self._since = since  # how many samples had been delivered when each came
        self._present = np.ones(len(since), bool)
        self._claims = np.zeros(len(since), np.int64)  # by the chunks of the present plan
        self._misses = 0  # samples that were looked for since the last that was there

    def refill(self, fetched: Sequence[Fetched], delivered: int) -> int:
        """Take in more samples at a change of the plan, and return the bytes of the whole stock."""
        fresh = self._since >= delivered - _LIFETIME * self._budget.view_samples
        kept = self._present & (fresh | (self._claims > 0))
        samples = _joined([*fetched, self._samples.only(kept)])
        since = np.concatenate(
            [np.full(len(samples.ids) - kept.sum(), delivered), self._since[kept]]
        )
        rows = np.unique(samples.ids, return_index=True)[1]
        self._set(samples.only(rows), since[rows])
        return int(self._samples.sizes.sum())

    def find(self, ids: Ints) -> Found | None:
        """Set aside those of a chunk's samples that are here."""
        with self._lock:
            if not self._present.any():
                return None
            rows = self._samples.ids[:-1].searchsorted(ids)
            places = np.flatnonzero((self._samples.ids[rows] == ids) & self._present[rows])
            rows = rows[places]
            np.add.at(self._claims, rows, 1)
            self._misses = 0 if len(places) else self._misses + len(ids)
            if (
                self._misses >= self._budget.chunk_samples
            ):  # the plan has gone elsewhere, and needs the room
                self._drop(np.flatnonzero(self._present & (self._claims == 0)))
            return Found(places, rows, self._samples.only(rows)) if len(places) else None

    def take(self, found: Found, start: int, raw: RawBatch) -> None:
        """Fill in those rows of a batch that were found. `start` is the batch's first place in its chunk."""
        own = slice(*found.places.searchsorted([start, start + len(raw.keys)]).tolist())
        rows = (found.places[own] - start).tolist()
        raw.put_keys(rows, found.samples.keys[own].tolist())
        for column, values in found.samples.columns.items():
            if given := {
                row: value for row, value in zip(rows, values[own].tolist()) if value is not None
            }:
                raw.put(column, list(given), list(given.values()))

    def release(self, found: Found, delivered: bool) -> None:
        """End a chunk's claim. Samples that it has delivered are dropped, unless another chunk wants them too."""
        with self._lock:
            np.subtract.at(self._claims, found.rows, 1)
            if delivered:
                self._drop(np.unique(found.rows[self._claims[found.rows] == 0]))

    def _drop(self, rows: Ints) -> None:
        self._present[rows] = False
        for values in self._samples.columns.values():
            values[rows] = None
        self._buffer.release(int(self._samples.sizes[rows].sum()))

    def close(self) -> None:
        with self._lock:
            self._set(_NOTHING, _NOTHING.ids)


def samples_of(ids: Ints, raw: RawBatch, sample_bytes: Ints) -> Fetched:
    """The samples of a batch, apart from its lists, which the next steps may change. Their sizes are estimates."""
    columns = {column: objects(values) for column, values in raw.columns.items()}
    samples = Fetched(ids, sample_bytes[raw.subset] + OVERHEAD, objects(raw.keys), columns)
    whole = (
        samples.only(np.delete(np.arange(len(ids)), list(raw.failures)))
        if raw.failures
        else samples
    )
    return whole.unchangeable()


def _joined(parts: Sequence[Fetched]) -> Fetched:
    columns = {
        column: np.concatenate(
            [part.columns.get(column, np.empty(len(part.ids), object)) for part in parts]
        )
        for column in dict.fromkeys(column for part in parts for column in part.columns)
    }
    ids, sizes, keys = (np.concatenate([part[field] for part in parts]) for field in range(3))
    return Fetched(ids, sizes, keys, columns)
