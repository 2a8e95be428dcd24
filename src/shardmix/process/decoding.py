"""The first step: from a batch's bytes to its decoded samples."""

import functools
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardmix.errors import DataError, ShardmixError
from shardmix.process.collate import PictureRows, Sample
from shardmix.process.framing import FieldPicture
from shardmix.process.geometry import Geometry
from shardmix.process.sample_decoder import SampleDecoder
from shardmix.read.reader import NULL, RawBatch, has_marker
from shardmix.read.shards import ShardTable
from shardmix.util.text import printable
from shardmix.util.urls import redact_url


class Decoding:
    """Decodes each sample by the settings of its subset, and reports the picked fields that samples lack."""

    def __init__(self, shards: ShardTable) -> None:
        mixture = shards.mixture
        self._shards, self._catalog_of = shards, shards.catalog_of.tolist()
        names = {subset.catalog.name for subset in mixture.subsets}
        self._reports_geometry = any(map(mixture.settings.has_geometry, names))
        self._picks_fields = any(picker.choices for picker in shards.pickers)
        self._decoders: dict[int, SampleDecoder] = {}  # by catalog

    def samples(self, raw: RawBatch, key: int, rows: PictureRows | None = None) -> list[Sample]:
        """A sample for each row. Those that cannot be decoded are added to the batch's failures.

        `key` seeds the batch's crops and flips. Pictures are written into `rows`, if there are any.
        """
        samples = []
        for row, subset in enumerate(raw.subset.tolist()):
            catalog = self._catalog_of[subset]
            sample = origin_of(raw, row)
            sample |= dict.fromkeys(
                self._shards.pickers[catalog].choices
            )  # these are None where it lacks them
            samples.append(sample)
            if row in raw.failures:
                continue
            stored = {
                column: values[row]
                for column, values in raw.columns.items()
                if values[row] is not None
            }
            size = (
                raw.scale.size
                if raw.scale
                else self._shards.subsets[subset].shown_as(raw.sample[row]).resize
            )
            place = functools.partial(_placed, rows, row)
            try:
                values, geometry = self._decoder(catalog).decode(
                    stored, size, key << 32 | row, place
                )
            except ShardmixError as error:
                raw.failures[row] = type(error)(f"{describe_sample(sample)}: {error}")
                continue
            sample |= values
            if self._reports_geometry:
                _add_geometry(sample, geometry, rows, row)
        return samples

    def _decoder(self, catalog: int) -> SampleDecoder:
        if catalog not in self._decoders:
            mixture, name = self._shards.mixture, self._shards.catalogs[catalog].name
            settled = mixture.opener.inferred_kinds.get(name, {})
            self._decoders[catalog] = SampleDecoder(
                mixture.settings, name, settled, mixture.spec.stop.each_once
            )
        return self._decoders[catalog]

    def undecoded(self, raw: RawBatch) -> dict[str, list[Any]]:
        """The same values by field, for a batch that stays bytes. No dict is made for each sample then."""
        columns = {"__key__": raw.keys, "__url__": raw.urls, "__subset__": raw.names} | _by_name(
            raw
        )
        for subset in set(raw.subset.tolist()) if self._picks_fields else ():
            for name in self._shards.pickers[self._catalog_of[subset]].choices:
                if name not in columns:
                    columns[name] = [None] * len(raw.keys)
        return columns

    def find_missing_fields(self, raw: RawBatch) -> None:
        """Count the fields that were picked without a ``?`` and are not there. Under `substitute` they are damage."""
        if not self._picks_fields:
            return
        shards, columns, missing = self._shards, _by_name(raw), defaultdict(list)
        catalogs = shards.catalog_of[raw.subset]
        for catalog in set(catalogs.tolist()):
            for name in shards.pickers[catalog].required:
                values = columns.get(name)
                if values is None or has_marker(values, None):
                    for row in np.flatnonzero(catalogs == catalog).tolist():
                        if row not in raw.failures and (values is None or values[row] is None):
                            missing[row].append(name)
        for row, names in missing.items():
            shards.monitor.add("missing_fields", 0 if raw.pad[row] else len(names))
            place = describe_sample(origin_of(raw, row))
            for name in names:
                problem = f"{place}: it lacks the field {printable(name)!r}"
                if shards.settings.tolerant:
                    raw.failures.setdefault(row, DataError(problem))
                else:
                    shards.warn(
                        f"{shards.catalogs[catalogs[row]].name} lacks {name}",
                        f"{problem}, which is None in its batch. stats() counts these. End its value in fields with ? "
                        "if it may be absent, or set on_error: substitute",
                    )


def origin_of(raw: RawBatch, row: int) -> Sample:
    return {"__key__": raw.keys[row], "__url__": raw.urls[row], "__subset__": raw.names[row]}


def _by_name(raw: RawBatch) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for column, values in raw.columns.items():
        if column.of_row and has_marker(values, NULL):
            values = [None if value is NULL else value for value in values]
        if column.name in columns:  # some rows have it from another field
            values = [
                known if new is None else new for known, new in zip(columns[column.name], values)
            ]
        columns[column.name] = values
    return columns


def _placed(
    rows: PictureRows | None, row: int, field: FieldPicture, pixels: NDArray[Any]
) -> torch.Tensor:
    """Copy a picture into its batch. One of a list of files, or of a batch that is not collated, stands alone."""
    return (
        rows.put(field.column.name, row, pixels)
        if rows and not field.place
        else torch.from_numpy(pixels.copy())
    )


def _add_geometry(
    sample: Sample, first: Geometry | None, rows: PictureRows | None, row: int
) -> None:
    """Say what was done to a sample's first picture. A sample that has none gets zeros."""
    size, box, flipped = (
        (first.upright, first.box, first.flipped) if first else ((0, 0), (0, 0, 0, 0), False)
    )
    for name, numbers in (("__original_size__", size), ("__crop__", tuple(map(round, box)))):
        sample[name] = rows.put_numbers(name, row, numbers) if rows else np.array(numbers)
    sample["__flipped__"] = flipped


def describe_sample(sample: Sample) -> str:
    """How messages name a sample."""
    subset, key = printable(sample["__subset__"]), printable(sample["__key__"])
    return f"subset {subset!r}, shard {redact_url(sample['__url__'])}, sample {key!r}"
