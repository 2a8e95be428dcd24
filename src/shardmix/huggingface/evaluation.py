"""Gathers the results of an evaluation from all ranks, so that each sample counts once.

A rank's batch may be short, may be all padding, or may be the same as that of the other processes
in its tensor-parallel group.

A model gives one loss for a batch. That of a mixed batch is divided among its subsets if it is the
cross-entropy of the logits, as most are. Otherwise a subset has a loss only in batches of its own.
"""

import copy
import math
from collections import defaultdict
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply
from torch.nn.functional import cross_entropy

from shardmix.config.lengths import IGNORED_LABEL
from shardmix.huggingface.batches import Inputs
from shardmix.huggingface.parallelism import Parallelism
from shardmix.mixture.mixture import Mixture
from shardmix.torch.core import MixerCore
from shardmix.torch.mixer import Mixer

_LOSS_TOLERANCE = 1e-5  # between the model's loss and the same one that is added up by rows


def with_a_subset_to_a_batch(mix: Mixer) -> Mixer:
    """Return a mix of the same samples under ``batching: per_subset``. No shard is opened again."""
    mixture = mix.core.mixture
    changes: dict[str, Any] = {"batching": "per_subset", "drop_last": False}
    if scales := mixture.settings.scales:  # an evaluation has only their base size
        changes |= {"scales": None, "resize": scales.base}
    opener = copy.copy(mixture.opener)
    opener.settings = mixture.settings.model_copy(update=changes)
    regrouped = copy.copy(mix)
    regrouped.core = MixerCore(Mixture(opener, mixture.overrides), mix.core.ranks)
    return regrouped


class Evaluation:
    """The running totals of one call of the Trainer's evaluation loop."""

    def __init__(self, accelerator: Any, parallelism: Parallelism) -> None:
        self._accelerator = accelerator
        self._is_first_of_group = parallelism.is_first_of_group(accelerator.process_index)
        # By subset, or None for mixed batches: the sum of the weighted losses, and of the weights.
        self._sums: dict[str | None, tuple[float, int]] = defaultdict(lambda: (0.0, 0))
        self._real_rows = 0  # of the current batch
        self._next_gather_is_loss = False  # the loop gathers a batch's loss before all else

    def add(
        self, batch: Inputs, loss: torch.Tensor | None, weight: int, logits: Any, labels: Any
    ) -> None:
        """Count a batch.

        Args:
            batch: The batch.
            loss: The model's loss, which is a mean over `weight` tokens or samples.
            weight: Their number.
            logits: The model's other outputs, or None if they are not kept.
            labels: Those that count in the loss, or None.
        """
        self._real_rows = batch.real_rows
        self._next_gather_is_loss = loss is not None
        if loss is None or not weight:
            return
        parts: list[tuple[str | None, float, int]] = [(batch.subset, float(loss) * weight, weight)]
        if batch.subset is None and batch.row_subsets:
            rows = _cross_entropy_by_row(logits, labels)
            if len(rows) == len(batch.row_subsets) and _add_up_to(rows, float(loss), weight):
                parts = [(subset, *row) for subset, row in zip(batch.row_subsets, rows) if row[1]]
        for subset, summed_loss, count in parts:
            loss_sum, weight_sum = self._sums[subset]
            self._sums[subset] = loss_sum + summed_loss, weight_sum + count

    def mean_losses(self) -> tuple[float, dict[str, float]]:
        """Return the weighted mean loss over the batches of all ranks, and that of each subset.

        Each batch counts once for each process of its group. All groups have the same size, so that
        cancels out. If the loss of any mixed batch could not be divided, no subset has one.
        """
        gathered = gather_object(list(self._sums.items()))
        overall = _weighted_mean([sums for _, sums in gathered])
        by_subset = defaultdict(list)
        for subset, sums in gathered:
            by_subset[subset].append(sums)
        if None in by_subset:
            return overall, {}
        return overall, {name: _weighted_mean(by_subset[name]) for name in sorted(by_subset)}

    def gather(self, values: Any) -> Any:
        """Gather the real rows of all ranks. This replaces the Trainer's `gather_function`."""
        if self._next_gather_is_loss:
            self._next_gather_is_loss = False
            values = values[:1].repeat(self._real_rows)  # the batch's loss, once for each real row
        return recursively_apply(self._gather_tensor, values)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-gather tensors of unequal lengths: pad them to the longest, gather, and trim them."""
        tensor = torch.atleast_1d(tensor)
        length = len(tensor) if self._real_rows and self._is_first_of_group else 0
        lengths = self._accelerator.gather(torch.tensor([length], device=tensor.device)).tolist()
        longest = max(1, *lengths)
        padding = tensor.new_zeros((longest - length, *tensor.shape[1:]))
        gathered = self._accelerator.gather(torch.cat([tensor[:length], padding]))
        parts = gathered.split(longest)
        return torch.cat([part[:real_length] for part, real_length in zip(parts, lengths)])


def _cross_entropy_by_row(logits: Any, labels: Any) -> list[tuple[float, int]]:
    """Return each row's summed loss and its number of labels, or nothing if they do not fit."""
    if isinstance(logits, tuple) and logits:
        logits = logits[0]
    if not (isinstance(logits, torch.Tensor) and isinstance(labels, torch.Tensor)):
        return []
    if logits.ndim == 3 and labels.shape == (len(logits), logits.shape[1] - 1):
        logits = logits[:, :-1]  # a row's last token predicts nothing
    if labels.dtype != torch.int64 or not labels.ndim or logits.shape[:-1] != labels.shape:
        return []
    labels = labels.to(logits.device)
    counts = labels != IGNORED_LABEL
    if ((labels < 0) | (labels >= logits.shape[-1]))[counts].any():
        return []
    return [  # one row at a time, since logits are large
        (float(cross_entropy(scores[kept].float(), row[kept], reduction="sum")), int(kept.sum()))
        for scores, row, kept in zip(logits, labels, counts)
    ]


def _add_up_to(rows: list[tuple[float, int]], loss: float, weight: int) -> bool:
    """Tell whether the rows' sums give the model's loss, over the same number of labels."""
    has_all_labels = sum(count for _, count in rows) == weight
    return has_all_labels and math.isclose(_weighted_mean(rows), loss, rel_tol=_LOSS_TOLERANCE)


def _weighted_mean(sums: list[tuple[float, int]]) -> float:
    total_weight = sum(weight for _, weight in sums)
    return math.fsum(loss for loss, _ in sums) / total_weight if total_weight else math.nan
