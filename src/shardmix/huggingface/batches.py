"""The iterable that the Trainer gets in place of a DataLoader, and the batches that it yields."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from shardmix.huggingface.collation import Collation
from shardmix.mixture.run_history.numbering import Numbering
from shardmix.torch.loader import SampleListLoader, epoch_after_epoch
from shardmix.torch.mixer import Mixer


class Inputs(dict[str, Any]):
    """One batch of a mix: a dict of model inputs, with attributes for the Trainer."""

    real_rows = 0  # as in `Collated`
    needs_isolation = False  # as in `Collated`
    subset: str | None = None  # as in `Collated`
    row_subsets: list[str] | None = None  # as in `Collated`
    sequence_ids: torch.Tensor | None = None  # as in `Collated`
    loader: SampleListLoader  # the one that delivered the batch, whose state a checkpoint saves


class MixDataLoader:
    """Yields a mix's batches as `Inputs`.

    Accelerate never prepares it, since the mix has already divided itself among the ranks. All of
    the Trainer's epochs have one length, but a mix's epochs may differ. So each iteration has that
    length, and continues the stream where the last one stopped.

    Attributes:
        by_subset: For an evaluation of mixed batches, the same samples with a subset to a batch.
        trainer: The Trainer whose updates the steps are numbered by, if it trains on them.
        batches_done: Those that the Trainer's epoch has had before a resume.
        run_steps: Under a stop in tokens or samples, the Trainer's batches so far and all that are
            left. That is its one epoch, whatever the ranks or the rows were before.
    """

    by_subset: "MixDataLoader | None" = None
    trainer: Any = None
    batches_done = 0
    run_steps: int | None = None

    def __init__(self, mix: Mixer, collation: Collation, **loader_options: Any) -> None:
        self.mix = mix
        self.loader = SampleListLoader(mix, collate_fn=collation, **loader_options)

    def __len__(self) -> int:
        return len(self.mix) if self.run_steps is None else self.run_steps

    def __iter__(self) -> Iterator[Inputs]:
        steps = None if self.mix.core.mixture.spec.stop.endless else len(self)
        if self.trainer:
            self._number_by_updates(steps)
        for collated in itertools.islice(epoch_after_epoch(self.loader), steps):
            inputs = Inputs(collated.fields)
            for name in collated.extents:
                del inputs[name]
            inputs.real_rows = collated.real_rows
            inputs.needs_isolation = collated.needs_isolation
            inputs.subset = collated.subset
            inputs.row_subsets = collated.row_subsets
            inputs.sequence_ids = collated.sequence_ids
            inputs.loader = self.loader
            yield inputs

    def _number_by_updates(self, epoch_steps: int | None) -> None:
        """Give each step the `global_step` that the Trainer logs after its update."""
        update_steps = self.trainer.args.gradient_accumulation_steps
        before_epoch = self.trainer.state.global_step - self.batches_done // update_steps
        numbering = Numbering(
            step=-self.batches_done,
            number=before_epoch + 1,
            update_steps=update_steps,
            epoch_steps=epoch_steps or update_steps,
            first=1,
        )
        self.loader.number_steps(numbering)
        self.batches_done = 0
