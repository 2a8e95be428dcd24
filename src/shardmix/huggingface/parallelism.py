"""Maps the Trainer's processes to data-parallel ranks, which decide the share that each reads."""

from typing import Any

import torch

from shardmix.errors import ConfigError
from shardmix.torch.mixer import Mixer
from shardmix.torch.ranks import Ranks


class Parallelism:
    """The data-parallel ranks of a Trainer's processes.

    The processes of a tensor-, context- or pipeline-parallel group get the same batches, so they
    count as one rank. In the device meshes of Accelerate and transformers, those of a tensor- or
    context-parallel group have consecutive numbers, and pipeline stages are the outermost axis.

    Attributes:
        context_size: The number of processes that each row is divided among.
        data_size: The number of data-parallel ranks.
    """

    def __init__(self, trainer: Any) -> None:
        self._accelerator = trainer.accelerator
        self._device = trainer.args.device
        self._num_processes = trainer.args.world_size
        self._process = trainer.args.process_index
        config = getattr(trainer.accelerator, "parallelism_config", None)
        if getattr(config, "sp_size", 1) > 1:
            raise ConfigError(
                "DeepSpeed's sequence parallelism fetches batches ahead and passes them among the "
                "ranks, so a checkpoint would not have the mix's position. Set sp_size=1, or use "
                "tp_size or cp_size in its place"
            )
        model_config = getattr(trainer.model, "config", None)
        distributed_config = getattr(model_config, "distributed_config", None)
        pipeline_stages = getattr(distributed_config, "pp_size", None) or 1
        self.context_size: int = getattr(config, "cp_size", 1)
        self._group_size: int = trainer.get_tp_size() * self.context_size  # within one stage
        self.data_size: int = max(1, self._num_processes // (self._group_size * pipeline_stages))

    def data_rank(self, process: int) -> int:
        """Return the data-parallel rank of a process."""
        return process // self._group_size % self.data_size

    def is_first_of_group(self, process: int) -> bool:
        """Return whether a process's predictions stand for all processes that share its batches."""
        return process == self.data_rank(process) * self._group_size

    def assign_share(self, mix: Mixer) -> None:
        """Give the mix this process's data-parallel rank. Refuse a mix that was given another."""
        ranks = mix.core.ranks
        rank_and_size = self.data_rank(self._process), self.data_size
        if ranks.given:
            self._refuse_contradiction(ranks.get(), rank_and_size)
        elif self._num_processes == 1 and ranks.world > 1:
            raise ConfigError(
                f"this process is one of {ranks.world}, but its Trainer runs alone, so each would "
                "train a model of its own on a share of the mix. Without a GPU, set use_cpu=True "
                "in the TrainingArguments. If each process is meant to work alone on the whole "
                "mix, pass world_size=1 to the Mixer"
            )
        elif ranks.get() != rank_and_size:
            mix.core.ranks = Ranks(*rank_and_size)

    def _refuse_contradiction(self, given: tuple[int, int], expected: tuple[int, int]) -> None:
        """Raise in all processes if the mix's rank and world size are wrong in any of them."""
        row = torch.tensor([[*given, *expected]], device=self._device)
        rows = self._accelerator.gather(row).tolist()
        for process, (rank, world_size, data_rank, data_size) in enumerate(rows):
            if (rank, world_size) != (data_rank, data_size):
                raise ConfigError(
                    f"in process {process} the mix has rank={rank} and world_size={world_size}, "
                    f"but the Trainer has it as data-parallel rank {data_rank} of {data_size}. "
                    "Leave rank and world_size out of the Mixer"
                )
