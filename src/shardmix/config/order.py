"""The settings that decide the order of samples, which the samplers share with a mix."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from shardmix.config.model import Model
from shardmix.config.rules import Scales, Stop
from shardmix.config.values import (
    Count,
    Whole,
    Word,
)


class OrderSettings(Model):
    """Everything but the data and its weights that decides which samples a batch holds."""

    seed: Whole = 0
    """Decides every draw and shuffle. It must be the same on all ranks."""
    batch_size: Annotated[Count, Field(le=2**20)] = 1
    """The samples in a batch, on each rank. By default 1, and under by_length as many as fit."""
    batching: Annotated[Literal["mixed", "per_subset", "by_length"], Word] = "mixed"
    """What may share a batch: all subsets (mixed), one subset (per_subset), or samples of one
    subset that have similar lengths (by_length)."""
    given_stop: Stop | None = Field(None, alias="stop")
    """When an epoch ends: down, up_down, all_exhausted, once, total, never, or {"steps": N}. By
    default up_down for mixed batches, and total for others. {"tokens": "300B"} or {"samples": N}
    is the length of the whole run."""
    draws: Annotated[Literal["random", "even", "by_rank"], Word] = "random"
    """How subsets are drawn. even keeps each subset's count in every batch within 1 of its
    expectation. Under stop: once, by_rank gives each rank as few subsets as it can."""
    drop_last: bool = False
    """Drop short batches."""
    shuffle: bool = True
    """False keeps each subset in stored order."""
    sync_ranks: bool = False
    """Give all ranks the same subset in a step, where each batch is from one subset. By default
    only under by_length."""
    repeats: Count = 1
    """Emit each batch this many times in a row, to neighbouring ranks."""
    truncate_repeats: bool = False
    """Keep the epoch's length despite repeats, so that it has fewer distinct batches."""
    scales: Scales | None = None
    """Draw a resolution, and with it a batch size, for each step. For example
    {"base": 224, "min": 128, "max": 320}."""

    @property
    def stop(self) -> Stop:
        """The stop rule that was given, or else the default one."""
        return self.given_stop or Stop.model_validate("total" if self.per_subset else "up_down")

    @property
    def per_subset(self) -> bool:
        """Whether each batch is from one subset."""
        return self.batching != "mixed"

    @property
    def ranks_share_draws(self) -> bool:
        """Whether all ranks get the same subset in a step.

        Batches by length do so by default, since only then can the ranks get the same bucket.
        """
        if "sync_ranks" in self.model_fields_set:
            return self.sync_ranks
        return self.batching == "by_length"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        rule = self.stop.rule
        if self.sync_ranks and not self.per_subset:
            raise ValueError(
                "sync_ranks needs batching: per_subset, because a mixed batch has no one subset to "
                "share"
            )
        if self.repeats > 1 and rule == "once":
            raise ValueError(
                "repeats cannot go with stop: once, which gives each sample exactly once"
            )
        if self.draws == "by_rank" and rule != "once":
            raise ValueError(
                "draws: by_rank needs stop: once, since its ranks do not draw by the weights"
            )
        if self.truncate_repeats and rule == "all_exhausted":
            raise ValueError(
                "truncate_repeats cannot go with stop: all_exhausted, which must finish every "
                "subset"
            )
        if self.scales and self.per_subset:
            raise ValueError(
                f"scales cannot go with batching: {self.batching}, where a pass is a fixed number "
                "of batches"
            )
        return self
