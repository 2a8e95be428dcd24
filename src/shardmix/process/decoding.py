"""The first step: turns the bytes of a batch into decoded samples."""

import functools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from shardmix.config.decoding import LABEL_KINDS, PHOTO_KINDS, Resize
from shardmix.config.views import View, name_in_view
from shardmix.errors import DataError, ShardmixError
from shardmix.process.clips import CLIP
from shardmix.process.collate import PictureRows, Sample
from shardmix.process.geometry.chooser import FieldPicture
from shardmix.process.geometry.picture import Geometry
from shardmix.process.labels import FieldLabels
from shardmix.process.sample_decoder import PreparedSample, SampleDecoder
from shardmix.read.fields import Column
from shardmix.read.raw_batch import NULL, RawBatch, has_marker
from shardmix.read.shards import ShardTable
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

# A sample whose pictures are not yet decoded, with its row and its subset's decoder.
_WaitingSample: TypeAlias = tuple[int, SampleDecoder, PreparedSample]


class BatchDecoder:
    """Decodes each sample of a batch by its subset's settings, and reports missing fields.

    Args:
        shards: The stream's shards.
        evaluation: True to crop at the centre and never flip.

    Attributes:
        photos: The names of the fields that were decoded as `rgb` or `video`. The caller clears it.
    """

    def __init__(self, shards: ShardTable, evaluation: bool) -> None:
        mixture = shards.mixture
        self._shards = shards
        self._is_evaluation = evaluation
        self._catalog_of_subset = shards.catalog_of.tolist()
        names = {subset.catalog.name for subset in mixture.subsets}
        self._reports_geometry = any(map(mixture.settings.has_geometry, names))
        self._reports_clips = any(map(mixture.settings.has_clips, names))
        # Subsets that share batches have the same views, unless they have no pictures.
        self._views = [mixture.settings.views_of(catalog.name) for catalog in shards.catalogs]
        if not mixture.settings.per_subset:
            self._views = [max(self._views, key=len)] * len(self._views)
        self._picks_fields = any(picker.choices for picker in shards.pickers)
        self._decoders: dict[int, SampleDecoder] = {}  # by catalog
        self.photos: set[str] = set()

    def samples(self, raw: RawBatch, key: int, rows: PictureRows | None = None) -> list[Sample]:
        """Return a sample for each row, and add those that cannot be decoded to `raw.failures`.

        Args:
            raw: The batch as it was read.
            key: Seeds the batch's random crops and flips.
            rows: Where to write the pictures. With None, each gets separate memory.
        """
        samples = []
        geometries: list[Geometry | None] = [None] * len(raw.keys)
        crops: list[Mapping[str, list[Geometry]]] = [{}] * len(raw.keys)
        # Decoding pixels evicts the interpreter from the processor's caches, which makes the Python
        # around it twice as slow. So headers are read and crops are chosen for all samples first.
        waiting: deque[_WaitingSample] = deque()
        for row, (subset, number) in enumerate(zip(raw.subset.tolist(), raw.sample.tolist())):
            catalog = self._catalog_of_subset[subset]
            sample = origin_of(raw, row)
            if self._picks_fields:  # such a field stays None if the sample lacks it
                sample |= dict.fromkeys(self._shards.pickers[catalog].choices)
            if self._reports_clips:  # it stays so if the sample has no sound or video
                sample[CLIP] = np.zeros(2)
            samples.append(sample)
            if row in raw.failures:
                continue
            if raw.scale:
                size: Resize | None = raw.scale.size
            else:  # the setting `resize`, or the size of the sample's aspect bucket
                size = self._shards.subsets[subset].shown_as(number).resize
            try:
                decoder = self._decoders.get(catalog) or self._new_decoder(catalog)
                entry = raw.entries[row] if raw.entries else 0
                prepared = decoder.prepare(_stored_fields(raw, row), size, key << 32 | row, entry)
            except ShardmixError as error:
                _add_failure(raw, row, error)
                continue
            geometries[row] = prepared.geometries[0] if prepared.geometries else None
            crops[row] = prepared.crops
            self.photos.update(
                field.column.name for field in prepared.pictures if field.kind.name in PHOTO_KINDS
            )
            waiting.append((row, decoder, prepared))
            if not _is_cheap_to_hold(prepared):
                _decode_waiting(waiting, raw, samples, rows)
        _decode_waiting(waiting, raw, samples, rows)
        if self._reports_geometry:
            views = self._views[self._catalog_of_subset[raw.subset[0]]]
            _report_geometries(samples, geometries, crops, views, rows)
        return samples

    def _new_decoder(self, catalog: int) -> SampleDecoder:
        mixture = self._shards.mixture
        name = self._shards.catalogs[catalog].name
        self._decoders[catalog] = SampleDecoder(
            mixture.settings,
            name,
            inferred_kinds=mixture.opener.inferred_kinds.get(name, {}),
            evaluation=self._is_evaluation,
        )
        return self._decoders[catalog]

    def undecoded(self, raw: RawBatch) -> dict[str, list[Any]]:
        """Return the values of a batch that stays bytes, by field, with no dict for each sample."""
        columns = {"__key__": raw.keys, "__url__": raw.urls, "__subset__": raw.names}
        if raw.entries is not None:
            columns["__entry__"] = raw.entries
        columns |= _columns_by_name(raw)
        if self._picks_fields:
            for subset in set(raw.subset.tolist()):
                for name in self._shards.pickers[self._catalog_of_subset[subset]].choices:
                    if name not in columns:
                        columns[name] = [None] * len(raw.keys)
        return columns

    def find_missing_fields(self, raw: RawBatch) -> None:
        """Count and report the fields that `fields` picks without a ``?`` and a sample lacks.

        Under ``on_error: substitute`` such a sample is added to `raw.failures`. Otherwise there is
        one warning for each subset and field.
        """
        if raw.joined or not self._picks_fields:
            return
        shards = self._shards
        for row, names in self._missing_fields_by_row(raw).items():
            shards.monitor.add("missing_fields", 0 if raw.pad[row] else len(names))
            catalog = shards.catalogs[self._catalog_of_subset[raw.subset[row]]]
            origin = describe_sample(origin_of(raw, row))
            for name in names:
                problem = f"{origin}: it lacks the field {printable(name)!r}"
                if shards.settings.tolerant:
                    raw.failures.setdefault(row, DataError(problem))
                else:
                    shards.warn(
                        f"{catalog.name} lacks {name}",
                        f"{problem}, which is None in its batch. stats() counts these. End its "
                        "value in fields with ? if it may be absent, or set on_error: substitute",
                    )

    def _missing_fields_by_row(self, raw: RawBatch) -> dict[int, list[str]]:
        """Return the required fields that each row lacks, for the rows that have not failed."""
        columns = _columns_by_name(raw)
        catalogs = self._shards.catalog_of[raw.subset]
        missing = defaultdict(list)
        for catalog in set(catalogs.tolist()):
            for name in self._shards.pickers[catalog].required:
                values = columns.get(name)
                if values is not None and not has_marker(values, None):
                    continue
                for row in np.flatnonzero(catalogs == catalog).tolist():
                    if row not in raw.failures and (values is None or values[row] is None):
                        missing[row].append(name)
        return missing


def origin_of(raw: RawBatch, row: int) -> Sample:
    """Return a new sample with only the fields that say where it comes from."""
    sample = {"__key__": raw.keys[row], "__url__": raw.urls[row], "__subset__": raw.names[row]}
    if raw.entries is not None:
        sample["__entry__"] = raw.entries[row]
    return sample


def describe_sample(sample: Sample) -> str:
    """Name a sample's subset, shard and key for a message."""
    subset = printable(sample["__subset__"])
    key = printable(sample["__key__"])
    return f"subset {subset!r}, shard {redact_url(sample['__url__'])}, sample {key!r}"


def _columns_by_name(raw: RawBatch) -> dict[str, list[Any]]:
    """Return the values of each field by its name in the batch, with None for a table's nulls."""
    columns: dict[str, list[Any]] = {}
    for column, values in raw.columns.items():
        if column.of_row and has_marker(values, NULL):
            values = [None if value is NULL else value for value in values]
        if column.name in columns:  # other rows have it from another field, as with ``jpg;png``
            earlier = columns[column.name]
            values = [old if new is None else new for old, new in zip(earlier, values)]
        columns[column.name] = values
    return columns


def _stored_fields(raw: RawBatch, row: int) -> dict[Column, Any]:
    """Return the fields that a sample has, as its shard stores them."""
    columns = raw.columns.items()
    return {column: values[row] for column, values in columns if values[row] is not None}


def _add_failure(raw: RawBatch, row: int, error: ShardmixError) -> None:
    raw.failures[row] = type(error)(f"{describe_sample(origin_of(raw, row))}: {error}")


def _is_cheap_to_hold(sample: PreparedSample) -> bool:
    """Tell whether a sample's pictures are all JPEGs. An open array or video takes memory."""
    return all(field.picture.is_jpeg or field.kind.name in LABEL_KINDS for field in sample.pictures)


def _decode_waiting(
    waiting: deque[_WaitingSample], raw: RawBatch, samples: list[Sample], rows: PictureRows | None
) -> None:
    """Decode the pictures of all waiting samples, and add each one's values to `samples`."""
    while waiting:
        row, decoder, prepared = waiting.popleft()  # so that its full-size pixels are freed
        try:
            decoder.decode_pictures(prepared, functools.partial(_store_picture, rows, row))
        except ShardmixError as error:
            _add_failure(raw, row, error)
        else:
            for name in prepared.replaced:
                samples[row].pop(name, None)
            samples[row] |= prepared.values


def _store_picture(
    rows: PictureRows | None, row: int, field: FieldPicture | FieldLabels, pixels: NDArray[Any]
) -> torch.Tensor:
    """Copy a picture into its row of the batch. Labels and lists get separate memory."""
    if rows and field.kind.name in LABEL_KINDS:
        rows.label_kinds[field.column.name] = field.kind.name
    elif rows and not field.list_index:
        return rows.put(field.column.name, row, pixels)
    return torch.from_numpy(pixels.copy())


def _report_geometries(
    samples: list[Sample],
    geometries: list[Geometry | None],
    crops: list[Mapping[str, list[Geometry]]],
    views: Mapping[str, View],
    rows: PictureRows | None,
) -> None:
    """Add the fields that say what was done to each sample's first picture, or else zeros.

    Args:
        samples: The samples of a batch.
        geometries: That picture's geometry in each sample.
        crops: Its geometries in each sample, by view.
        views: The batch's views.
        rows: Gets the arrays, so that they need no stacking.
    """
    sizes = np.array([each.upright_size if each else (0, 0) for each in geometries], np.int64)
    arrays = {"__original_size__": sizes}
    for name, view in views.items():
        of_view = [each for sample in crops for each in sample.get(name, [None] * view.count)]
        flips = np.array([each.flipped if each else False for each in of_view])
        arrays[name_in_view("__crop__", name)] = _boxes_of(of_view).reshape(-1, view.count, 4)
        arrays[name_in_view("__flipped__", name)] = flips.reshape(-1, view.count)
    if not views:
        arrays["__crop__"] = _boxes_of(geometries)
    for name, numbers in arrays.items():
        for sample, row in zip(samples, rows.adopt(name, numbers) if rows else numbers):
            sample[name] = row
    if not views:
        for sample, geometry in zip(samples, geometries):
            sample["__flipped__"] = geometry.flipped if geometry else False


def _boxes_of(geometries: Sequence[Geometry | None]) -> NDArray[np.int64]:
    boxes = np.array([tuple(each.box) if each else (0, 0, 0, 0) for each in geometries])
    return np.rint(boxes).astype(np.int64)
