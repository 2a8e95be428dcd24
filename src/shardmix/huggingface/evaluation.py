"""Gathers an evaluation from ranks whose batches may be short, padding, or the same as their neighbours'."""

import math
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from shardmix.huggingface.parallelism import Parallelism


class Evaluation:
    """The totals of one run of the Trainer's evaluation loop."""

    def __init__(self, accelerator: Any, parallelism: Parallelism) -> None:
        self._accelerator = accelerator
        self._is_first_of_group = parallelism.is_first_of_group(accelerator.process_index)
        self._weighted_losses, self._weight = 0.0, 0
        self._rows = 0  # of the batch in hand
        self._loss_is_next = False  # among the things that the loop gathers

    def add(self, rows: int, loss: torch.Tensor | None, weight: int) -> None:
        """Count a batch with so many real `rows`, whose `loss` is a mean over `weight` tokens or samples."""
        self._rows, self._loss_is_next = rows, loss is not None
        if loss is not None and weight:
            self._weighted_losses += float(loss) * weight
            self._weight += weight

    def mean_loss(self) -> float:
        """Return the mean over all ranks' batches. Every group has equally many processes, so all of them count."""
        sums, weights = zip(*gather_object([(self._weighted_losses, self._weight)]))
        return math.fsum(sums) / sum(weights) if sum(weights) else math.nan

    def gather(self, values: Any) -> Any:
        """Stand in for the Trainer's `gather_function`. The batch's loss is given once for each real row."""
        if self._loss_is_next:
            values, self._loss_is_next = values[:1].repeat(self._rows), False
        return recursively_apply(self._gather_tensor, values)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        count = len(tensor) if self._rows and self._is_first_of_group else 0
        counts = self._accelerator.gather(torch.tensor([count], device=tensor.device)).tolist()
        most = max(1, *counts)
        filled = torch.cat([tensor[:count], tensor.new_zeros((most - count, *tensor.shape[1:]))])
        parts = self._accelerator.gather(filled).split(most)
        return torch.cat([part[:real] for part, real in zip(parts, counts)])
