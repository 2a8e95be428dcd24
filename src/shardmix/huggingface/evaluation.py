"""Gathers the results of an evaluation from all ranks, so that each sample counts once.

A rank's batch may be short, may be all padding, or may be the same as that of the other processes
in its tensor-parallel group.
"""

import math
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from shardmix.huggingface.parallelism import Parallelism


class Evaluation:
    """The running totals of one call of the Trainer's evaluation loop."""

    def __init__(self, accelerator: Any, parallelism: Parallelism) -> None:
        self._accelerator = accelerator
        self._is_first_of_group = parallelism.is_first_of_group(accelerator.process_index)
        self._weighted_loss_sum = 0.0
        self._total_weight = 0
        self._real_rows = 0  # of the current batch
        self._next_gather_is_loss = False  # the loop gathers a batch's loss before all else

    def add(self, real_rows: int, loss: torch.Tensor | None, weight: int) -> None:
        """Count a batch, whose `loss` is a mean over `weight` tokens or samples."""
        self._real_rows = real_rows
        self._next_gather_is_loss = loss is not None
        if loss is not None and weight:
            self._weighted_loss_sum += float(loss) * weight
            self._total_weight += weight

    def mean_loss(self) -> float:
        """Return the weighted mean loss over the batches of all ranks.

        Each batch counts once for each process of its group. All groups have the same size, so that
        cancels out.
        """
        loss_sums, weights = zip(*gather_object([(self._weighted_loss_sum, self._total_weight)]))
        total_weight = sum(weights)
        return math.fsum(loss_sums) / total_weight if total_weight else math.nan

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
