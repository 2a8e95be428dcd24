"""Collates a batch's samples into a model's inputs for the Trainer. This runs in the workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from shardmix.catalog.selecting.tokens.stored import with_stored_labels
from shardmix.config.lengths import ATTENTION_MASK, IGNORED_LABEL
from shardmix.errors import ConfigError, DataError
from shardmix.huggingface.isolation import ISOLATE_FALSE
from shardmix.mixture.items.base import Entry
from shardmix.mixture.mixture import Mixture
from shardmix.process.collate import Sample, collate
from shardmix.process.decoding import describe_sample
from shardmix.process.flattening import is_per_token
from shardmix.process.padding import pad, pad_pictures

Collator = Callable[[list[Any]], Any]

_TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", "token_type_ids", "decoder_input_ids")
# A model's main input is the first of these that a batch has. The attention_mask belongs to it.
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "input_values", "input_features")
# With this many axes the field is an image. Its first axis is the channels, and is not padded.
_IMAGE_NDIMS = {"pixel_values": 3}
_PIXEL_FIELDS = ("pixel_values", "pixel_values_videos")
_HOW_TO_DROP_FIELD = "leave {name} out of the mix's fields"
# What messages call the user's functions.
_COLLATE = "collate"
_DATA_COLLATOR = "the data_collator"


@dataclass(frozen=True)
class ModelInfo:
    """What the workers need to know about the model and the Trainer.

    Attributes:
        wanted_fields: The fields that the model gets, or None for all.
        takes_attention_mask: Whether the model's `forward` names an `attention_mask`.
        loss_masks: The mask fields that must be merged into the labels, because the model predicts
            tokens and does not take these masks itself.
        label_names: The Trainer's `label_names`.
        pad_token_id: The model's padding token, if it has one.
        data_collator: The collator that the user gave the Trainer.
        default_collator: The padding collator that transformers made for a `processing_class`.
        normalizes: Whether the Trainer's loader makes the photos floats after collation.
        needs_float_pixels: Whether bytes in `pixel_values` are a mistake.
    """

    wanted_fields: set[str] | None
    takes_attention_mask: bool
    loss_masks: tuple[str, ...]
    label_names: list[str]
    pad_token_id: int | None
    data_collator: Collator | None
    default_collator: Collator | None
    normalizes: bool = False
    needs_float_pixels: bool = False


class Collated(NamedTuple):
    """One batch, as it travels from a worker to the Trainer."""

    fields: dict[str, Any]
    real_rows: int  # 0 if the batch is all padding, and only keeps the ranks in step
    needs_isolation: bool  # whether its rows hold several documents, which must not see each other
    subset: str | None  # the one that all its rows are from, if there is one
    row_subsets: list[str] | None  # that of each row, unless a user's function may have moved them
    sequence_ids: torch.Tensor | None = None  # of packed tokens that need isolation
    extents: tuple[str, ...] = ()  # the fields that are there for `normalize` and not for the model


def isolates_documents(mixture: Mixture) -> bool:
    """Return whether a mix's rows have several documents, which the model must keep apart."""
    return any(subset.items.isolates for subset in mixture.subsets)


class Collation:
    """The `collate_fn` of the Trainer's loaders.

    It drops the rows that ``__pad__`` marks, unless that would leave none. The rest are collated by
    the mix's `collate`, by the Trainer's `data_collator`, or else as transformers' default does.
    """

    def __init__(self, mixture: Mixture, model: ModelInfo) -> None:
        _refuse_conflicting_collators(mixture, model.data_collator)
        settings = mixture.settings
        self._model = model
        self._entry = mixture.entry
        self._isolates = isolates_documents(mixture)
        self._mix_collate = settings.collate
        collator = model.data_collator
        is_stock = collator is None or type(collator).__module__.startswith("transformers.")
        self._keeps_rows = is_stock and not settings.collate
        self._mix_pads = bool(settings.pad)
        self._pads_pictures = settings.pads_pictures
        self._fills = settings.fills
        self._view_names = settings.view_names
        if not settings.collate:  # a collate expects the padding that it gets without the Trainer
            self._fills = _default_fills(model) | settings.fills
        self._length_fields = {
            shown.name: subset.sample_settings.length
            for subset in mixture.subsets
            for shown in subset.shown
        }

    def __call__(self, rows: list[Any]) -> Collated:
        real_rows = [row for row in rows if not _is_padding(row)]
        rows = real_rows or rows
        names = list(map(_subset_of, rows))
        subset = names[0] if len(set(names)) == 1 else None
        row_subsets = names if self._keeps_rows else None
        if self._entry is Entry.SAMPLE:
            fields, extents = self._collate_samples(rows)
            self._refuse_byte_pixels(fields)
            return Collated(fields, len(real_rows), False, subset, row_subsets, extents=extents)
        sequence_ids = None
        if self._entry is Entry.ROW_OF_SAMPLES:
            batch = self._collate_sample_lists(rows)
            num_samples = sum(len(samples) for samples in rows)
            needs_isolation = self._isolates and _may_hold_packed_text(batch, num_samples)
        else:
            batch = self._collate_token_rows(rows)
            needs_isolation = self._isolates
            if needs_isolation:
                sequence_ids = torch.stack([row["sequence_ids"] for row in rows])
                sequence_ids = sequence_ids.view(batch["input_ids"].shape)
        needed = ("input_ids", "position_ids") if needs_isolation else ()
        extents = self._extents_in(batch)
        fields = self._model_fields(batch, also=needed + extents)
        self._refuse_byte_pixels(fields)
        return Collated(
            fields, len(real_rows), needs_isolation, subset, row_subsets, sequence_ids, extents
        )

    def _extents_in(self, batch: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the fields that tell `normalize` what is padding, and that the model lacks."""
        if not self._model.normalizes:
            return ()
        for_model = self._model_fields(batch)
        names = [f"{name}_{ending}" for name in for_model for ending in ("lengths", "sizes")]
        return tuple(name for name in names if name in batch and name not in for_model)

    def _refuse_byte_pixels(self, fields: Mapping[str, Any]) -> None:
        """Refuse values up to 255, which many models would convert and train on without a word."""
        if not self._model.needs_float_pixels:
            return
        for name in _PIXEL_FIELDS:
            if getattr(fields.get(name), "dtype", None) is torch.uint8:
                raise ConfigError(
                    f"the model would get {name} as bytes from 0 to 255, and expects normalized "
                    'floats. Give the Trainer normalize="imagenet", or normalize={"mean": ..., '
                    '"std": ...} with the numbers of the model\'s image processor. If the model '
                    "does take bytes, pass normalize=False"
                )

    def _model_fields(
        self, fields: Mapping[str, Any], also: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """Return those fields of a sample or a batch that the model gets, and those in `also`."""
        wanted = self._model.wanted_fields
        if wanted is None:
            return {name: value for name, value in fields.items() if not name.startswith("__")}
        return {name: value for name, value in fields.items() if name in wanted or name in also}

    # One sample in each row

    def _collate_samples(self, samples: list[Sample]) -> tuple[dict[str, Any], tuple[str, ...]]:
        """Return the `fields` and the `extents` of `Collated`."""
        collator = self._model.data_collator or self._model.default_collator
        if self._mix_collate:
            if self._mix_pads:
                subset = samples[0].get("__subset__", "")
                self._pad(samples, self._length_fields.get(subset))
            batch = _as_dict(self._mix_collate(samples), _COLLATE)
        elif collator and not self._mix_pads:
            return _as_dict(collator(self._collator_inputs(samples)), _DATA_COLLATOR), ()
        else:
            batch = self._default_collate(samples)
        if self._mix_pads:
            self._mask_padding(batch)
            self._mask_padded_pixels(batch)
        extents = self._extents_in(batch)
        return self._model_fields(batch, also=extents), extents

    def _collator_inputs(self, samples: list[Sample]) -> list[Sample]:
        """Return the samples as a `data_collator` gets them.

        It usually gets only the model's arguments, and so no loss mask. The masks are merged into
        the labels instead, which is not possible if the collator makes the labels itself.
        """
        if self._model.wanted_fields is None:
            return [self._model_fields(sample) for sample in samples]
        for sample in samples:
            masks = self._loss_masks_in(sample)
            if masks and sample.get("labels") is None:
                raise ConfigError(
                    f"the samples have {masks[0]}, which the data_collator does not get, so the "
                    "tokens that it masks would be trained on. Leave out the data_collator and set "
                    "pad: true on the mix. For a data_collator that reads the mask, set "
                    "remove_unused_columns=False"
                )
        return [self._model_fields(self._with_masked_labels(sample)) for sample in samples]

    def _loss_masks_in(self, sample: Sample) -> list[str]:
        return [name for name in self._model.loss_masks if sample.get(name) is not None]

    def _with_masked_labels(self, sample: Sample) -> Sample:
        """Merge a sample's loss masks into its labels, or a copy of its ids, as `pack` does."""
        masks = self._loss_masks_in(sample)
        if not masks or sample.get("input_ids") is None:
            return sample
        names = ("labels", ATTENTION_MASK, *masks)
        labels_and_masks = {name: sample[name] for name in names if sample.get(name) is not None}
        document = with_stored_labels(
            sample["input_ids"], labels_and_masks, keeps_padding=True, cure=_HOW_TO_DROP_FIELD
        )
        if isinstance(document, DataError):
            raise DataError(f"{describe_sample(sample)}, input_ids: {document}")
        return sample | {"labels": document.labels.tolist()}

    def _default_collate(self, samples: list[Sample]) -> dict[str, Any]:
        """Collate like transformers' default collator, and also pad if the mix has `pad`."""
        subset = samples[0].get("__subset__")
        rows = [self._model_fields(self._with_masked_labels(sample)) for sample in samples]
        for row in rows:
            _rename_label(row)
        for name in dict.fromkeys(name for row in rows for name in row):
            arrays = _as_arrays(name, [row.get(name) for row in rows])
            if arrays is None:
                continue
            have_one_shape = len({array.shape for array in arrays}) == 1
            if have_one_shape or self._mix_pads:
                for row, array in zip(rows, arrays):
                    row[name] = array
            elif name in _TOKEN_FIELDS:
                raise DataError(
                    f"the field {name!r} differs in length within a batch of subset {subset!r}. "
                    "Set pad: true on the mix, or give the Trainer a data_collator that pads"
                )
        if self._mix_pads:
            self._pad(rows)
        return collate(rows)

    def _pad(self, samples: list[Sample], length_field: str | None = None) -> None:
        pad(samples, self._fills, _IMAGE_NDIMS, length_field, views=self._view_names)
        if self._pads_pictures:
            pad_pictures(samples, self._fills, _IMAGE_NDIMS)

    def _mask_padding(self, batch: dict[str, Any]) -> None:
        """Mask what `pad` has added, in the attention and in labels that copy the input."""
        name = next((name for name in _MAIN_INPUTS if name in batch), None)
        lengths = batch.get(f"{name}_lengths")
        if name is None or not isinstance(lengths, torch.Tensor):
            return
        is_real = torch.arange(int(lengths.max())) < lengths[:, None]
        if not is_per_token(batch[name], is_real.shape):
            return  # the mix's collate has arranged the field in its own way
        if name != "input_ids" and is_real.all():
            return  # nothing was padded, and the first axis may not be time, as in a spectrogram
        if self._model.takes_attention_mask:
            batch.setdefault("attention_mask", is_real.long())
        labels = batch.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.shape != is_real.shape:
            return
        if torch.equal(labels, batch[name]):
            batch["labels"] = labels.masked_fill(~is_real, IGNORED_LABEL)

    def _mask_padded_pixels(self, batch: dict[str, Any]) -> None:
        """Give a model that takes a ``pixel_mask``, as detectors do, one that hides the padding."""
        sizes = batch.get("pixel_values_sizes")
        if not isinstance(sizes, torch.Tensor) or "pixel_mask" not in (
            self._model.wanted_fields or ()
        ):
            return
        heights, widths = sizes.T[..., None]
        is_real_row = torch.arange(int(heights.max())) < heights
        is_real_column = torch.arange(int(widths.max())) < widths
        batch.setdefault("pixel_mask", (is_real_row[:, :, None] & is_real_column[:, None]).long())

    # Packed rows

    def _collate_sample_lists(self, rows: list[list[Sample]]) -> dict[str, Any]:
        """Collate the rows of ``pack: {by: ...}``, each of which is a list of samples."""
        assert self._mix_collate
        if self._mix_pads:
            for samples in rows:
                self._pad(samples)
        return _as_dict(self._mix_collate(rows), _COLLATE)

    def _collate_token_rows(self, rows: list[Sample]) -> dict[str, Any]:
        """Collate rows of packed tokens, and repair what a function of the user's makes of them.

        Collators for single documents drop the positions, and copy all ids to the labels. The model
        would then learn the prompts that the stored labels hide, the step from one document to the
        next, and the padding.
        """
        packed = collate(rows)
        if self._mix_collate:
            function_name = _COLLATE
            batch = _as_dict(self._mix_collate(rows), function_name)
        elif self._model.data_collator:
            function_name = _DATA_COLLATOR
            needed = ("input_ids", "position_ids", "sequence_ids")
            inputs = [self._model_fields(row, also=needed) for row in rows]
            batch = _as_dict(self._model.data_collator(inputs), function_name)
        else:
            return packed

        tokens_are_in_place = _has_same_token_count(batch, packed)
        if tokens_are_in_place:
            _restore_ignored_labels(batch, packed)
        if self._isolates and not (tokens_are_in_place and _restore_positions(batch, packed)):
            raise ConfigError(
                f"{function_name} has moved the tokens or changed the position_ids of packed rows, "
                "so their documents cannot be kept apart. Keep input_ids and position_ids in their "
                f"places. To give the model its batches as they are, {ISOLATE_FALSE}"
            )
        return batch


def _refuse_conflicting_collators(mixture: Mixture, data_collator: Collator | None) -> None:
    """Refuse a mix that could be collated only by ignoring a setting or the `data_collator`."""
    settings = mixture.settings
    if mixture.entry is Entry.ROW_OF_SAMPLES and not settings.collate:
        raise ConfigError(
            "pack with by gives a list of samples for each row, which no data_collator expects. "
            "Give the mix a collate that makes the model's inputs from them"
        )
    if data_collator and settings.collate:
        raise ConfigError(
            "the Trainer has a data_collator and the mix has a collate. Leave out one of them"
        )
    if data_collator and settings.pad and mixture.entry is Entry.SAMPLE:
        raise ConfigError(
            "the Trainer's data_collator would mistake the mix's padding for real tokens. Set "
            "pad: false on the mix and let the data_collator pad, or leave out the data_collator"
        )


def _default_fills(model: ModelInfo) -> dict[str, float]:
    """Return the values that the model expects its labels and its input ids to be padded with."""
    fills: dict[str, float] = dict.fromkeys(model.label_names, IGNORED_LABEL)
    if model.pad_token_id is not None:  # a classifier finds the end of a text by this token
        fills["input_ids"] = model.pad_token_id
    return fills


def _has_same_token_count(batch: dict[str, Any], packed: dict[str, Any]) -> bool:
    """Return whether a collator's `batch` has the tokens of `packed`, in rows of any length."""
    input_ids = batch.get("input_ids")
    if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2:
        return False
    return input_ids.numel() == packed["input_ids"].numel()


def _restore_ignored_labels(batch: dict[str, Any], packed: dict[str, Any]) -> None:
    """Set a collator's labels to -100 on padding, and where it copied ids that `packed` ignores."""
    input_ids = batch["input_ids"]
    labels = batch.get("labels")
    if not isinstance(labels, torch.Tensor) or labels.shape != input_ids.shape:
        return
    is_padding = packed["sequence_ids"].view(input_ids.shape) < 0
    was_ignored = packed["labels"].view(input_ids.shape) == IGNORED_LABEL
    is_copied = labels == input_ids  # labels that the collator has shifted are right already
    batch["labels"] = labels.masked_fill(is_padding | (was_ignored & is_copied), IGNORED_LABEL)


def _restore_positions(batch: dict[str, Any], packed: dict[str, Any]) -> bool:
    """Put back positions that a collator has dropped. Return False if it has changed them."""
    expected = packed["position_ids"].view(batch["input_ids"].shape)
    positions = batch.setdefault("position_ids", expected)
    return isinstance(positions, torch.Tensor) and torch.equal(positions, expected)


def _may_hold_packed_text(batch: dict[str, Any], num_samples: int) -> bool:
    """Return whether the mix's collate may have put the tokens of several samples into one row.

    A batch with `position_ids` always counts, so that all ranks come to the same answer.
    """
    input_ids = batch.get("input_ids")
    if not isinstance(input_ids, torch.Tensor):
        return False
    return "position_ids" in batch or len(input_ids) < num_samples


def _is_padding(row: Sample | list[Sample]) -> bool:
    if isinstance(row, list):
        return all(_is_padding(sample) for sample in row)
    return bool(row.get("__pad__"))


def _subset_of(row: Any) -> str:
    """Return the subset of a sample, or of a packed row, which has only one."""
    sample = row[0] if isinstance(row, list) else row
    return sample["__subset__"]


def _as_dict(batch: Any, function_name: str) -> dict[str, Any]:
    """Return the batch that a function of the user's has made as a plain dict, or refuse it."""
    if not isinstance(batch, Mapping):
        raise ConfigError(
            "the Trainer needs batches that are dicts, "
            f"but {function_name} returned a {type(batch).__name__}"
        )
    return dict(batch)


def _rename_label(sample: Sample) -> None:
    """Rename `label` or `label_ids` to `labels`, unless the sample has that field."""
    for name in ("label", "label_ids"):
        if name in sample and "labels" not in sample:
            sample["labels"] = sample.pop(name)


def _as_arrays(name: str, values: list[Any]) -> list[Any] | None:
    """Return a field's values as arrays of the dtype that models take, or None to keep them.

    Lists of numbers become int64 or float32, and so do single labels. Token ids that are stored in
    fewer bits become int64.
    """
    if name in _TOKEN_FIELDS and all(_is_integer_array(value) for value in values):
        return [value.astype(np.int64, copy=False) for value in values]
    convertible = (list, tuple, int, float) if name == "labels" else (list, tuple)
    if not all(type(value) in convertible for value in values):
        return None
    try:
        arrays = [np.array(value) for value in values]
    except ValueError:  # the nested lists of one sample differ in length
        return None
    dtype = _model_dtype(name, arrays)
    differ_beyond_length = len({array.shape[1:] for array in arrays}) > 1
    if dtype is None or differ_beyond_length:
        return None
    return [array.astype(dtype, copy=False) for array in arrays]


def _is_integer_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu"


def _model_dtype(name: str, arrays: list[Any]) -> type | None:
    """Return the one dtype for a field's arrays, or None if they do not hold numbers."""
    kinds = {array.dtype.kind for array in arrays if array.size}
    if not kinds:  # all are empty, so only the field's name tells
        return np.int64 if name in _TOKEN_FIELDS else None
    if not kinds <= {"b", "i", "f"}:
        return None
    if "f" in kinds:
        return np.float32
    return np.bool_ if kinds == {"b"} else np.int64
