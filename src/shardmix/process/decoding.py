"""The first step: from a batch's bytes to its decoded samples."""

import functools
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from shardmix.errors import DataError, ShardmixError
from shardmix.process.collate import PictureRows, Sample
from shardmix.process.geometry import Geometry
from shardmix.process.sample_decoder import SampleDecoder, describe_field
from shardmix.read.fields import Column
from shardmix.read.reader import NULL, RawBatch
from shardmix.read.shards import ShardTable
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

GEOMETRY_FIELDS = ("__original_size__", "__crop__", "__flipped__")


class Decoding:
    """Decodes each sample by the settings of its subset, and reports the picked fields that samples lack."""

    def __init__(self, shards: ShardTable) -> None:
        mixture = shards.mixture
        self._shards, self._catalog_of = shards, shards.catalog_of.tolist()
        self._reports_geometry = any(subset.sample_settings.sets_geometry for subset in mixture.subsets)
        self._picks_fields = any(picker.choices for picker in shards.pickers)
        self._decoders: dict[int, SampleDecoder] = {}  # by catalog
        self._seen: dict[str, dict[str, Any]] = {}

    def samples(self, raw: RawBatch, key: int, rows: PictureRows | None = None) -> list[Sample]:
        """A sample for each row. Those that cannot be decoded are added to the batch's failures.

        `key` seeds the batch's crops and flips. Pictures are written into `rows`, if there are any.
        """
        samples = []
        for row, subset in enumerate(raw.subset.tolist()):
            catalog = self._catalog_of[subset]
            sample = origin_of(raw, row)
            sample |= dict.fromkeys(self._shards.pickers[catalog].choices)  # these are None where it lacks them
            samples.append(sample)
            if row in raw.failures:
                continue
            stored = {column: values[row] for column, values in raw.columns.items() if values[row] is not None}
            size = raw.scale.size if raw.scale else self._shards.subsets[subset].shown_as(raw.sample[row]).resize
            try:
                values, geometries = self._decoder(catalog).decode(stored, size, key << 32 | row)
            except ShardmixError as error:
                raw.failures[row] = type(error)(f"{describe_sample(sample)}: {error}")
                continue
            for name in geometries:
                pixels = values[name]
                values[name] = rows.put(name, row, pixels) if rows else torch.from_numpy(pixels.copy())
            sample |= values
            if self._reports_geometry:
                sample |= _geometry_fields(next(iter(geometries.values()), None))
        return samples

    def _decoder(self, catalog: int) -> SampleDecoder:
        if catalog not in self._decoders:
            mixture, name = self._shards.mixture, self._shards.catalogs[catalog].name
            warn = functools.partial(self._warn_of_loss, name)
            self._decoders[catalog] = SampleDecoder(
                mixture.settings, name, mixture.spec.stop.each_once, warn, self._seen
            )
        return self._decoders[catalog]

    def _warn_of_loss(self, subset: str, column: Column, loss: str) -> None:
        message = f"subset {printable(subset)!r}, {describe_field(column)}: {loss}"
        self._shards.warn(message, f"{message}. A kind is set by decode: {{{printable(column.name)}: KIND}}")

    def undecoded(self, raw: RawBatch) -> dict[str, list[Any]]:
        """The same values by field, for a batch that stays bytes. No dict is made for each sample then."""
        columns = {"__key__": raw.keys, "__url__": raw.urls, "__subset__": raw.names} | _by_name(raw)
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
                if values is None or None in values:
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
        if column.of_row and NULL in values:
            values = [None if value is NULL else value for value in values]
        if column.name in columns:  # some rows have it from another field
            values = [known if new is None else new for known, new in zip(columns[column.name], values)]
        columns[column.name] = values
    return columns


def _geometry_fields(first: Geometry | None) -> Sample:
    """What the batch says of a sample's first picture. Zeros for a sample that has none."""
    size, box, flipped = (first.upright, first.box, first.flipped) if first else ((0, 0), (0, 0, 0, 0), False)
    arrays = np.array(size), np.array([round(side) for side in box])
    return dict(zip(GEOMETRY_FIELDS, (*arrays, flipped)))


def describe_sample(sample: Sample) -> str:
    """How messages name a sample."""
    subset, key = printable(sample["__subset__"]), printable(sample["__key__"])
    return f"subset {subset!r}, shard {redact_url(sample['__url__'])}, sample {key!r}"
