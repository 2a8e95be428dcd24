"""Assembles a raw batch into the batch that the user gets. There is one way for each `Entry`."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

from shardmix.mixture.mixture import Mixture
from shardmix.plan import packing
from shardmix.process.collate import PictureRows, Sample, collate_columns, collate_row
from shardmix.process.padding import pad, pad_pictures, refuse_unpadded_pictures
from shardmix.process.sample_steps import SampleSteps
from shardmix.read.raw_batch import RawBatch

T = TypeVar("T")


class Assembler(ABC):
    """Makes the batches of one stream.

    Args:
        mixture: The subsets and their settings.
        steps: Finishes single samples.
        collated: If False, a batch is a list of its entries.

    Attributes:
        batches_ahead: How many batches `started_ahead` takes before they are due.
    """

    batches_ahead = 0

    def __init__(self, mixture: Mixture, steps: SampleSteps, collated: bool) -> None:
        self._mixture = mixture
        self._settings = mixture.settings
        self._steps = steps
        self._collated = collated

    def started_ahead(self, raw_batches: Iterator[RawBatch]) -> Iterator[RawBatch]:
        """Return the same batches, and start any work on them that threads can do early."""
        return raw_batches

    @abstractmethod
    def assemble(self, raw: RawBatch) -> Any:
        """Return the finished batch."""

    @abstractmethod
    def delivered(self, raw: RawBatch) -> list[str]:
        """Return the subset of each entry of a batch that is not padding."""

    def close(self) -> None:  # noqa: B027 (most have nothing to release)
        """Stop any threads."""

    def _pad(
        self, samples: list[Sample], pictures: PictureRows, length_field: str | None = None
    ) -> None:
        """Apply the setting `pad` to samples that are collated together."""
        pad(
            samples,
            self._settings.fills,
            pictures.picture_axes,
            length_field,
            pictures.label_kinds,
            self._settings.view_names,
        )
        if self._settings.pads_pictures:
            pad_pictures(samples, self._settings.fills, pictures.picture_axes)


class SampleAssembler(Assembler):
    """Makes batches in which each entry is a sample."""

    def assemble(self, raw: RawBatch) -> Any:
        steps = self._steps
        if not self._collated:
            return steps.finished(raw)
        if self._mixture.delivers_bytes and not raw.failures:
            return collate_columns(steps.decoder.undecoded(raw) | steps.flags(raw))
        pictures = steps.picture_rows(raw)
        samples = steps.finished(raw, pictures)
        if self._settings.pad:
            length_field = self._mixture.subsets[raw.subset[0]].sample_settings.length
            self._pad(samples, pictures, length_field)
        elif self._settings.keeps_shapes and not self._settings.collate:
            refuse_unpadded_pictures(samples, pictures.picture_axes)
        if self._settings.collate:
            return self._settings.collate(samples)
        return pictures.collate(samples, is_padded=bool(self._settings.pad))

    def delivered(self, raw: RawBatch) -> list[str]:
        if self._steps.pads:
            return list(itertools.compress(raw.names, ~raw.pad))
        return raw.names.copy()


class RowAssembler(Assembler):
    """The base of those that make batches in which each entry is a packed row."""

    def delivered(self, raw: RawBatch) -> list[str]:
        is_padding = raw.pad.tolist()
        return [raw.names[first] for first in row_bounds(raw)[:-1] if not is_padding[first]]


class SampleRowAssembler(RowAssembler):
    """Makes batches in which each entry is a row of whole samples, for `pack.by`."""

    def assemble(self, raw: RawBatch) -> Any:
        settings = self._settings
        pictures = PictureRows(len(raw.keys)) if self._collated and settings.pad else None
        rows = in_rows(row_bounds(raw), self._steps.finished(raw, pictures))
        if not self._collated:
            return rows
        if pictures:
            for samples in rows:
                self._pad(samples, pictures)
        return (settings.collate or _collate_rows)(rows)


def _collate_rows(rows: list[list[Sample]]) -> dict[str, list[Any]]:
    """Collate each row by itself, and list each field's results by row."""
    collated_rows = list(map(collate_row, rows))
    names = dict.fromkeys(itertools.chain(*collated_rows))
    return {name: [row.get(name) for row in collated_rows] for name in names}


def row_bounds(raw: RawBatch) -> list[int]:
    """Return where each packed row starts among a batch's samples, followed by the end."""
    rows = raw.pieces[:, packing.ROW].tolist()
    if len(rows) == rows[-1] + 1:  # each row has one sample
        return list(range(len(rows) + 1))
    return [bisect.bisect_left(rows, row) for row in range(rows[-1] + 2)]


def in_rows(bounds: list[int], values: list[T]) -> list[list[T]]:
    """Cut a list with a value for each sample into a list for each row, at its `row_bounds`."""
    return [values[start:stop] for start, stop in itertools.pairwise(bounds)]
