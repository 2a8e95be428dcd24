"""Gathers the results of an evaluation from all ranks, so that each sample counts once.

A rank's batch may be short, may be all padding, or may be the same as that of the other processes
in its tensor-parallel group.

A model gives one loss for a batch. So a subset has a loss only where no batch mixes it with others.
"""

import copy
import math
from collections import defaultdict
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from shardmix.huggingface.batches import Inputs
from shardmix.huggingface.parallelism import Parallelism
from shardmix.mixture.mixture import Mixture
from shardmix.torch.core import MixerCore
from shardmix.torch.mixer import Mixer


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
        self._sums: dict[str | None, tuple[float, int]] = {}
        self._real_rows = 0  # of the current batch
        self._next_gather_is_loss = False  # the loop gathers a batch's loss before all else

    def add(self, batch: Inputs, loss: torch.Tensor | None, weight: int) -> None:
        """Count a batch, whose `loss` is a mean over `weight` tokens or samples."""
        self._real_rows = batch.real_rows
        self._next_gather_is_loss = loss is not None
        if loss is not None and weight:
            loss_sum, weight_sum = self._sums.get(batch.subset, (0.0, 0))
            self._sums[batch.subset] = loss_sum + float(loss) * weight, weight_sum + weight

    def mean_losses(self) -> tuple[float, dict[str, float]]:
        """Return the weighted mean loss over the batches of all ranks, and that of each subset.

        Each batch counts once for each process of its group. All groups have the same size, so that
        cancels out. If any batch was mixed, no subset has a loss.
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


def _weighted_mean(sums: list[tuple[float, int]]) -> float:
    total_weight = sum(weight for _, weight in sums)
    return math.fsum(loss for loss, _ in sums) / total_weight if total_weight else math.nan
