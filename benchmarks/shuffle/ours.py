"""shardmix's global batches at its default settings, from the plan and without reading them."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.shuffle.data import Corpus
from benchmarks.shuffle.score import BATCH_SIZE, SHARD_SAMPLES, SHARDS, spread
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import NewRun
from shardmix.plan import packing
from shardmix.plan.pools import Contents
from shardmix.read.shards import ShardTable
from shardmix.storage.base import Monitor

STEPS = {1: 200, 8: 40, 256: 3}  # how many are averaged, by the number of ranks
CHECKED_RANK, CHECKED_RANKS, CHECKED_STEPS = 5, 8, 3


class PlannedRun:
    """The first epoch over a corpus."""

    def __init__(self, corpus: Corpus, data: Path, seed: int) -> None:
        shards = f"{corpus.folder(data)}/{{00000..{SHARDS - 1:05d}}}.{corpus.ending}"
        self._subsets = {"texts": shards}
        self._keywords = {"batch_size": BATCH_SIZE, "seed": seed, **corpus.settings}
        settings = checked(Settings, {"subsets": self._subsets, **self._keywords})
        self._mixture = Mixture.open(settings)

    def global_batches(self, ranks: int) -> Iterator[np.ndarray]:
        """Yield the samples of all ranks, for steps that are spread through the epoch."""
        steps = NewRun(self._mixture).state(ranks).epoch_steps(ranks)
        chosen = spread(steps, STEPS[ranks])
        return self._samples(ranks, [range(step * ranks, (step + 1) * ranks) for step in chosen])

    def _samples(self, ranks: int, batch_numbers: list[range]) -> Iterator[np.ndarray]:
        """Yield the stored numbers of the samples in each range of global batches."""
        state = NewRun(self._mixture).state(ranks)
        plan = state.plan(range(state.epoch_steps(ranks) * ranks))
        expander = ShardTable(self._mixture, state.layout, Monitor()).open_expander()
        for numbers in batch_numbers:
            yield expander.expand(plan.batches(numbers)).sample

    def is_delivered_as_planned(self) -> bool:
        """Read the first batches of one rank, and tell whether they have the planned samples."""
        from shardmix import Mixer

        mix = Mixer(self._subsets, rank=CHECKED_RANK, world_size=CHECKED_RANKS, **self._keywords)
        delivered = [_stored_numbers(batch) for batch in itertools.islice(mix, CHECKED_STEPS)]
        numbers = range(CHECKED_RANK, CHECKED_STEPS * CHECKED_RANKS, CHECKED_RANKS)
        planned = self._samples(CHECKED_RANKS, [range(number, number + 1) for number in numbers])
        return delivered == [samples.tolist() for samples in planned]


def _stored_numbers(batch: dict[str, Any]) -> list[int]:
    """Return the numbers of a batch's samples. A key ends in the sample's number in its shard."""
    urls, keys = batch["__url__"], batch["__key__"]
    if isinstance(keys[0], list):  # packed rows have a list each
        urls, keys = itertools.chain(*urls), itertools.chain(*keys)
    shards = [int(Path(url).name.partition(".")[0]) for url in urls]
    rows = [int(re.findall(r"\d+", key)[-1]) for key in keys]
    return [shard * SHARD_SAMPLES + row for shard, row in zip(shards, rows, strict=True)]


@contextlib.contextmanager
def packing_only_one_shard() -> Iterator[None]:
    """Load and pack the lengths of one shard for all, which are links to it.

    This only saves time. Jumping through an epoch would load and pack each shard many times over.
    """
    pack_groups, of_samples = packing.pack_groups, Lengths.of_samples
    packed: dict[tuple[Any, ...], Contents] = {}

    def pack_once(groups: Iterable[np.ndarray], *rules: Any) -> Iterator[Contents]:
        for lengths in groups:
            key = (lengths.tobytes(), *rules)
            if key not in packed:
                [packed[key]] = pack_groups([lengths], *rules)
            yield packed[key]

    with (
        mock.patch.object(packing, "pack_groups", pack_once),
        mock.patch.object(Lengths, "of_samples", lambda lengths, shard, indexes: of_samples(lengths, 0, indexes)),
    ):
        yield
