"""Which of the Trainer's processes share a batch, and so which share of a mix each reads."""

from typing import Any

import torch

from shardmix.errors import ConfigError
from shardmix.torch.mixer import Mixer
from shardmix.torch.ranks import Ranks


class Parallelism:
    """A Trainer's processes as data-parallel ranks. A tensor-, context- or pipeline-parallel group is one rank.

    In the meshes of Accelerate and transformers, the processes of a tensor- or context-parallel group are neighbours,
    and the stages of a pipeline are the outermost axis.
    """

    def __init__(self, trainer: Any) -> None:
        self._accelerator, self._device = trainer.accelerator, trainer.args.device
        self._processes, self._process = trainer.args.world_size, trainer.args.process_index
        config = getattr(trainer.accelerator, "parallelism_config", None)
        if getattr(config, "sp_size", 1) > 1:
            raise ConfigError(
                "DeepSpeed's sequence parallelism fetches batches ahead and passes them among the ranks, so a "
                "checkpoint would not have the mix's position. Set sp_size=1, or use tp_size or cp_size in its place"
            )
        sharding = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
        stages = getattr(sharding, "pp_size", None) or 1
        self.context_size: int = getattr(config, "cp_size", 1)
        self._neighbours: int = trainer.get_tp_size() * self.context_size
        self.data_size: int = max(1, self._processes // (self._neighbours * stages))

    def data_rank(self, process: int) -> int:
        """Return the data-parallel rank of a process."""
        return process // self._neighbours % self.data_size

    def is_first_of_group(self, process: int) -> bool:
        """Return whether a process is the one whose predictions stand for all that share its batches."""
        return process == self.data_rank(process) * self._neighbours

    def assign_share(self, mix: Mixer) -> None:
        """Give the mix this process's data-parallel rank, or refuse if it has been told another."""
        place = self.data_rank(self._process), self.data_size
        if mix.core.ranks.given:
            self._refuse_contradiction(mix.core.ranks.get(), place)
        elif self._processes == 1 < mix.core.ranks.world:
            raise ConfigError(
                f"this process is one of {mix.core.ranks.world}, but its Trainer runs alone, so each would train a model "
                "of its own on a share of the mix. Without a GPU, set use_cpu=True in the TrainingArguments. If each "
                "process is meant to work alone on the whole mix, pass world_size=1 to the Mixer"
            )
        elif mix.core.ranks.get() != place:
            mix.core.ranks = Ranks(*place)

    def _refuse_contradiction(self, given: tuple[int, int], place: tuple[int, int]) -> None:
        """The ranks compare notes, so that all refuse if one has to."""
        notes = self._accelerator.gather(
            torch.tensor([[*given, *place]], device=self._device)
        ).tolist()
        for process, (rank, world_size, data_rank, data_size) in enumerate(notes):
            if (rank, world_size) != (data_rank, data_size):
                raise ConfigError(
                    f"in process {process} the mix has rank={rank} and world_size={world_size}, but the Trainer has it "
                    f"as data-parallel rank {data_rank} of {data_size}. Leave rank and world_size out of the Mixer"
                )
