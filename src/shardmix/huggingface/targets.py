"""Finds the labels that a batch's loss is computed on, to count what that loss is a mean over."""

from typing import Any

import torch

from shardmix.config.lengths import IGNORED_LABEL
from shardmix.huggingface.batches import Inputs
from shardmix.huggingface.models import base_model


class Targets:
    """Finds the labels that count in the batches of one Trainer."""

    def __init__(self, trainer: Any) -> None:
        config = getattr(base_model(trainer.model), "config", None)
        self._is_known_to_shift = getattr(trainer, "_loss_shifts_labels", False)
        self._is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
        # A CTC loss is a mean over samples, however long their transcripts are.
        self._loss_is_per_sample = hasattr(config, "ctc_loss_reduction")
        self._label_names: list[str] = trainer.label_names

    def labels_in_loss(self, inputs: Inputs, name: str = "labels") -> torch.Tensor | None:
        """Return the labels that the model compares with its predictions, or None without any.

        The result is empty for a batch that is all padding.
        """
        labels = inputs.get("shift_labels", inputs.get(name))
        if not isinstance(labels, torch.Tensor):
            return None
        if not inputs.real_rows:
            return labels.flatten()[:0]
        if "shift_labels" in inputs or labels.ndim < 2:
            return labels
        if self._model_shifts(labels, inputs.get("input_ids")):
            return labels[..., 1:]  # nothing predicts a row's first token
        return labels

    def count(self, inputs: Inputs) -> int:
        """Return the number of tokens or samples that a batch's loss is a mean over."""
        name = self._label_names[0] if len(self._label_names) == 1 else "labels"
        labels = self.labels_in_loss(inputs, name)
        if labels is None or self._loss_is_per_sample:
            return inputs.real_rows
        if not labels.is_signed():  # compared with these, -100 would wrap around to a real class
            return labels.numel()
        return int((labels != IGNORED_LABEL).sum())

    def _model_shifts(self, labels: torch.Tensor, input_ids: Any) -> bool:
        """Return whether the model shifts the labels by one, to predict each next token.

        transformers knows this of most of its models. Any other must shift labels that are a copy
        of its input ids.
        """
        if self._is_known_to_shift:
            return True
        if self._is_encoder_decoder:
            return False
        if not isinstance(input_ids, torch.Tensor) or input_ids.shape != labels.shape:
            return False
        return bool(((labels == input_ids) | (labels == IGNORED_LABEL)).all())
