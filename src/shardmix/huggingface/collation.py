"""Turns a batch's samples into a model's inputs, in the workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from shardmix.catalog.selecting.tokens.stored import with_stored_labels
from shardmix.config.lengths import ATTENTION_MASK, IGNORED_LABEL
from shardmix.errors import ConfigError, DataError
from shardmix.huggingface.layouts import is_per_token
from shardmix.mixture.mixture import Mixture
from shardmix.process.collate import Sample, collate
from shardmix.process.decoding import describe_sample
from shardmix.process.padding import pad

Collator = Callable[[list[Any]], Any]

_TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", "token_type_ids", "decoder_input_ids")
_MASKED_FIELDS = (
    "input_ids",
    "inputs_embeds",
    "input_values",
    "input_features",
)  # attention_mask is for the first
_LEAVE_OUT = "leave {name} out of the mix's fields"
_STILLS = {"pixel_values": 3}  # its first axis has channels, which are no length


@dataclass(frozen=True)
class Recipient:
    """What the workers know of the model and the Trainer."""

    wanted: set[str] | None  # the fields that the model gets, or None for all
    takes_attention_mask: bool
    loss_masks: tuple[
        str, ...
    ]  # those that go into the labels, since the model predicts tokens and does not name them
    label_names: list[str]
    pad_token_id: int | None
    data_collator: Collator | None  # the user's
    default_collator: (
        Collator | None
    )  # the one that transformers has made to pad for a `processing_class`


class Collated(NamedTuple):
    """One batch, as it travels from a worker to the Trainer."""

    fields: dict[str, Any]
    rows: int  # that are real. With none, the batch only keeps the ranks in step
    needs_isolation: bool  # whether its rows hold several documents, which must not see each other


def refuse_second_collator(mixture: Mixture, data_collator: Collator | None) -> None:
    """Refuse a mix whose batches the Trainer could make only by ignoring a setting or the `data_collator`."""
    settings = mixture.settings
    if settings.pack and settings.pack.by and not settings.collate:
        raise ConfigError(
            "pack with by gives a list of samples for each row, which no data_collator expects. Give the mix a collate "
            "that makes the model's inputs from them"
        )
    if data_collator and settings.collate:
        raise ConfigError(
            "the Trainer has a data_collator and the mix has a collate. Leave out one of them"
        )
    if data_collator and settings.pad and not settings.pack:
        raise ConfigError(
            "the Trainer's data_collator would take what the mix's pad adds for real tokens. Set pad: false on the mix "
            "and let the data_collator pad, or leave out the data_collator"
        )


class Collation:
    """The `collate_fn` of the Trainer's loaders. It drops the samples that `__pad__` marks, unless all are marked."""

    def __init__(self, mixture: Mixture, recipient: Recipient) -> None:
        refuse_second_collator(mixture, recipient.data_collator)
        settings = mixture.settings
        self._recipient, self._pack, self._collate = recipient, settings.pack, settings.collate
        self._pads, self._fills = bool(settings.pad), settings.fills
        if not self._collate:  # which expects what it gets without the Trainer
            self._fills = _fills_for(recipient) | self._fills
        self._length_fields = {
            shown.name: subset.sample_settings.length
            for subset in mixture.subsets
            for shown in subset.shown
        }

    def __call__(self, samples: list[Any]) -> Collated:
        real = [sample for sample in samples if not _is_padding(sample)]
        samples = real or samples
        if not self._pack:
            return Collated(self._from_samples(samples), len(real), needs_isolation=False)
        if self._pack.by:
            batch = self._from_lists_of_samples(samples)
            needs_isolation = self._pack.isolate and _may_join_texts(batch, sum(map(len, samples)))
        else:
            batch = self._from_token_rows(samples)
            needs_isolation = self._pack.isolate
        fields = self._picked(batch, also=("input_ids", "position_ids") if needs_isolation else ())
        return Collated(fields, len(real), needs_isolation)

    def _from_samples(self, samples: list[Sample]) -> dict[str, Any]:
        collator = self._recipient.data_collator or self._recipient.default_collator
        if collator and not (self._pads or self._collate):
            return self._by_collator(collator, samples)
        if self._collate:
            if self._pads:
                pad(
                    samples,
                    self._fills,
                    _STILLS,
                    self._length_fields.get(samples[0].get("__subset__", "")),
                )
            batch = _as_dict(self._collate(samples), "collate")
        else:
            batch = self._by_default(samples)
        if self._pads:
            self._mask_padding(batch)
        return self._picked(batch)

    def _by_collator(self, collator: Collator, samples: list[Sample]) -> dict[str, Any]:
        """A collator gets only the model's arguments, so one that makes the labels cannot heed a loss mask."""
        if self._recipient.wanted is None:
            return _as_dict(
                collator([self._picked(sample) for sample in samples]), "the data_collator"
            )
        for sample in samples:
            masks = self._loss_masks_in(sample)
            if masks and sample.get("labels") is None:
                raise ConfigError(
                    f"the samples have {masks[0]}, which the data_collator does not get, so the tokens that it masks "
                    "would be trained on. Leave out the data_collator and set pad: true on the mix. For a "
                    "data_collator that reads the mask, set remove_unused_columns=False"
                )
        picked = [self._picked(self._with_masked_labels(sample)) for sample in samples]
        return _as_dict(collator(picked), "the data_collator")

    def _loss_masks_in(self, sample: Sample) -> list[str]:
        return [name for name in self._recipient.loss_masks if sample.get(name) is not None]

    def _with_masked_labels(self, sample: Sample) -> Sample:
        """Put a sample's loss masks into its labels, or into a copy of its ids, as `pack` does."""
        masks = self._loss_masks_in(sample)
        if not masks or sample.get("input_ids") is None:
            return sample
        beside = {
            name: sample[name]
            for name in ("labels", ATTENTION_MASK, *masks)
            if sample.get(name) is not None
        }
        document = with_stored_labels(
            sample["input_ids"], beside, keeps_padding=True, cure=_LEAVE_OUT
        )
        if isinstance(document, DataError):
            raise DataError(f"{describe_sample(sample)}, input_ids: {document}")
        return sample | {"labels": document.labels.tolist()}

    def _by_default(self, samples: list[Sample]) -> dict[str, Any]:
        """Collate with the names and types that transformers' default collator gives, and pad if the mix does."""
        picked = [
            _with_labels(self._picked(self._with_masked_labels(sample))) for sample in samples
        ]
        for name in dict.fromkeys(name for sample in picked for name in sample):
            arrays = _as_arrays(name, [sample.get(name) for sample in picked])
            if arrays is None:
                continue
            if self._pads or len({array.shape for array in arrays}) == 1:
                for sample, array in zip(picked, arrays):
                    sample[name] = array
            elif name in _TOKEN_FIELDS:
                raise DataError(
                    f"the field {name!r} differs in length within a batch of subset {samples[0].get('__subset__')!r}. "
                    "Set pad: true on the mix, or give the Trainer a data_collator that pads"
                )
        if self._pads:
            pad(picked, self._fills, _STILLS)
        return collate(picked)

    def _mask_padding(self, batch: dict[str, Any]) -> None:
        """Keep the model from attending to what `pad` has added, and from learning labels that were copied from it."""
        name = next((name for name in _MASKED_FIELDS if name in batch), None)
        lengths = batch.get(f"{name}_lengths")
        if name is None or not isinstance(lengths, torch.Tensor):
            return
        is_real = torch.arange(int(lengths.max())) < lengths[:, None]
        if not is_per_token(
            batch[name], is_real.shape
        ):  # a collate has arranged the field in its own way
            return
        if (
            name != "input_ids" and is_real.all()
        ):  # the first axis may be no length, as in a spectrogram
            return
        if self._recipient.takes_attention_mask:
            batch.setdefault("attention_mask", is_real.long())
        labels = batch.get("labels")
        if (
            isinstance(labels, torch.Tensor)
            and labels.shape == is_real.shape
            and torch.equal(labels, batch[name])
        ):
            batch["labels"] = labels.masked_fill(~is_real, IGNORED_LABEL)

    def _from_lists_of_samples(self, rows: list[list[Sample]]) -> dict[str, Any]:
        assert self._collate
        if self._pads:
            for samples in rows:
                pad(samples, self._fills, _STILLS)
        return _as_dict(self._collate(rows), "collate")

    def _from_token_rows(self, rows: list[Sample]) -> dict[str, Any]:
        packed = collate(rows)
        if self._collate:
            return self._with_bounds(_as_dict(self._collate(rows), "collate"), packed, "collate")
        if collator := self._recipient.data_collator:
            picked = [
                self._picked(row, also=("input_ids", "position_ids", "sequence_ids"))
                for row in rows
            ]
            return self._with_bounds(
                _as_dict(collator(picked), "the data_collator"), packed, "the data_collator"
            )
        return packed

    def _with_bounds(
        self, batch: dict[str, Any], packed: dict[str, Any], maker: str
    ) -> dict[str, Any]:
        """Return what a user's function has made of packed rows, with the bounds of their documents still in force.

        Collators for single documents drop the positions, and copy all ids to the labels. The model would then learn
        the prompts that the stored labels hide, the step from one document to the next, and the padding.
        """
        assert self._pack
        ids = batch.get("input_ids")
        keeps_places = (
            isinstance(ids, torch.Tensor)
            and ids.ndim == 2
            and ids.numel() == packed["input_ids"].numel()
        )
        if keeps_places:
            assert ids is not None
            positions = packed["position_ids"].view(ids.shape)
            labels = batch.get("labels")
            if isinstance(labels, torch.Tensor) and labels.shape == ids.shape:
                is_padding = packed["sequence_ids"].view(ids.shape) < 0
                is_hidden = packed["labels"].view(ids.shape) == IGNORED_LABEL
                is_copied = labels == ids  # labels that were shifted already are right
                batch["labels"] = labels.masked_fill(
                    is_padding | (is_hidden & is_copied), IGNORED_LABEL
                )
            if self._pack.isolate:
                given = batch.setdefault("position_ids", positions)
                keeps_places = isinstance(given, torch.Tensor) and torch.equal(given, positions)
        if self._pack.isolate and not keeps_places:
            raise ConfigError(
                f"{maker} has moved the tokens or changed the position_ids of packed rows, so their documents cannot "
                "be kept apart. Keep input_ids and position_ids in their places. To give the model its batches as they "
                "are, add isolate to the mix's pack: pack: {isolate: false}"
            )
        return batch

    def _picked(self, fields: Mapping[str, Any], also: tuple[str, ...] = ()) -> dict[str, Any]:
        wanted = self._recipient.wanted
        if wanted is None:
            return {name: value for name, value in fields.items() if not name.startswith("__")}
        return {name: value for name, value in fields.items() if name in wanted or name in also}


def _fills_for(recipient: Recipient) -> dict[str, float]:
    fills: dict[str, float] = dict.fromkeys(recipient.label_names, IGNORED_LABEL)
    if recipient.pad_token_id is not None:  # a classifier finds the end of a text by it
        fills["input_ids"] = recipient.pad_token_id
    return fills


def _may_join_texts(batch: dict[str, Any], samples: int) -> bool:
    """Return whether a collate puts several samples' tokens in a row. With positions, all ranks' batches count so."""
    ids = batch.get("input_ids")
    return isinstance(ids, torch.Tensor) and ("position_ids" in batch or len(ids) < samples)


def _is_padding(sample: Sample | list[Sample]) -> bool:
    if isinstance(sample, list):
        return all(map(_is_padding, sample))
    return bool(sample.get("__pad__"))


def _as_dict(batch: Any, maker: str) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise ConfigError(
            f"the Trainer needs batches that are dicts, and {maker} gives a {type(batch).__name__}"
        )
    return dict(batch)


def _with_labels(sample: Sample) -> Sample:
    """Rename `label` or `label_ids` to `labels`, unless the sample has that field."""
    for name in ("label", "label_ids"):
        if name in sample and "labels" not in sample:
            sample["labels"] = sample.pop(name)
    return sample


def _as_arrays(name: str, values: list[Any]) -> list[Any] | None:
    """Return a field's values as arrays of the types that models take, or None if they should stay as they are.

    Lists of numbers become int64 or float32, and so do single labels and token ids that are stored in fewer bits.
    """
    if name in _TOKEN_FIELDS and all(
        isinstance(value, np.ndarray) and value.dtype.kind in "iu" for value in values
    ):
        return [value.astype(np.int64, copy=False) for value in values]
    types = (list, tuple, int, float) if name == "labels" else (list, tuple)
    if not all(type(value) in types for value in values):
        return None
    try:
        arrays = [np.array(value) for value in values]
    except ValueError:  # its lists differ in length within one sample
        return None
    kinds = {array.dtype.kind for array in arrays if array.size}
    holds_numbers = kinds <= set("bif") if kinds else name in _TOKEN_FIELDS
    if not holds_numbers or len({array.shape[1:] for array in arrays}) > 1:
        return None
    dtype = np.float32 if "f" in kinds else np.bool_ if kinds == {"b"} else np.int64
    return [array.astype(dtype, copy=False) for array in arrays]
