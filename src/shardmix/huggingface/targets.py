"""The labels that a batch's loss is taken of, and so what that loss is a mean over."""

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
        self._is_mean_over_samples = hasattr(
            config, "ctc_loss_reduction"
        )  # however long their transcripts are
        self._label_names: list[str] = trainer.label_names

    def of(self, inputs: Inputs, name: str = "labels") -> torch.Tensor | None:
        """Return the labels that the model compares with its predictions, or None if the batch has no such tensor."""
        labels = inputs.get("shift_labels", inputs.get(name))
        if not isinstance(labels, torch.Tensor):
            return None
        if not inputs.rows:
            return labels.flatten()[:0]
        if (
            "shift_labels" not in inputs
            and labels.ndim > 1
            and self._are_shifted(labels, inputs.get("input_ids"))
        ):
            return labels[..., 1:]
        return labels

    def count(self, inputs: Inputs) -> int:
        """Return the number of tokens or samples that a batch's loss is a mean over."""
        name = self._label_names[0] if len(self._label_names) == 1 else "labels"
        labels = self.of(inputs, name)
        if labels is None or self._is_mean_over_samples:
            return inputs.rows
        if not labels.is_signed():  # -100 would wrap around to a class
            return labels.numel()
        return int((labels != IGNORED_LABEL).sum())

    def _are_shifted(self, labels: torch.Tensor, ids: Any) -> bool:
        """transformers knows this of most of its models. In any other, labels that repeat the ids must be shifted."""
        if self._is_known_to_shift:
            return True
        if (
            self._is_encoder_decoder
            or not isinstance(ids, torch.Tensor)
            or ids.shape != labels.shape
        ):
            return False
        return bool(((labels == ids) | (labels == IGNORED_LABEL)).all())
