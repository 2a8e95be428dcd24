"""The measure of a shuffle: the distinct groups in a global batch, against a perfect shuffle.

The texts are numbered in stored order, and a group is a run of neighbours, as a language or a site
is in a sorted corpus. So a sample's number tells its group, and no text has to be read.
"""

from collections.abc import Iterable

import numpy as np

SHARDS = 400
SHARD_SAMPLES = 50_000
SAMPLES = SHARDS * SHARD_SAMPLES
BATCH_SIZE = 64
GROUPS = (100, 20_000)
RANKS = (1, 8, 256)


def percentages(global_batches: Iterable[np.ndarray]) -> dict[int, float]:
    """Return for each number of groups how many the batches hold, in % of a perfect shuffle's.

    Args:
        global_batches: The stored numbers of the samples that all ranks get in a step.
    """
    found = dict.fromkeys(GROUPS, 0)
    perfect = dict.fromkeys(GROUPS, 0.0)
    for samples in global_batches:
        for groups in GROUPS:
            found[groups] += len(np.unique(samples // (SAMPLES // groups)))
            perfect[groups] += expected_groups(len(samples), groups)
    return {groups: 100 * found[groups] / perfect[groups] for groups in GROUPS}


def expected_groups(drawn: int, groups: int) -> float:
    """Return how many groups so many samples belong to on average, if all are drawn at random."""
    left = SAMPLES - np.arange(drawn)
    chance_to_miss_a_group = np.prod(1 - SAMPLES / groups / left)
    return groups * (1 - float(chance_to_miss_a_group))


def spread(steps: int, count: int) -> list[int]:
    """Return `count` steps that are spread through an epoch, one at random from each equal part."""
    offsets = np.random.default_rng(0).random(count)
    return ((np.arange(count) + offsets) * steps / count).astype(int).tolist()
