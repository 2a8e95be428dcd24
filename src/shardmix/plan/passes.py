"""The passes that a change of a running mix finds unfinished, and carries over into the new draws.

A pass keeps its order through a change. Only its remaining places are dealt to the lanes anew, by their new draws.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from shardmix.plan import intervals
from shardmix.plan.randomness import key_of
from shardmix.plan.spec import PlanSpec, SubsetSpec, draws_in_pass, is_sliced
from shardmix.util.arrays import Ints, ranges, runs


@dataclass(frozen=True, eq=False)
class Part:
    """One shuffled order of some shards, and what is left of it. Shards that are added to a pass are a further part."""

    shards: Ints  # as runs: rows of a first shard and a number of shards
    key: int
    window: int
    block: int
    sequential: bool
    edges: Ints  # where the slices that it was first cut into start, and then its size. Empty if it was not sliced
    left: Ints  # a table of `intervals`
    clock: tuple[
        int, ...
    ] = ()  # for buckets that the ranks share: the `Spot.stride`, and the phase at each edge

    @classmethod
    def unsliced(cls, shards: Ints, key: int, used: int, size: int) -> "Part":
        """What is left of a perfect shuffle, or of no shuffle, after its first `used` places."""
        return cls(
            shards, key, 1, 1, False, np.empty(0, np.int64), np.array([[used, size - used, 0]])
        )

    @property
    def samples_left(self) -> int:
        return int(intervals.line_of(self.left)[-1])

    @property
    def shard_numbers(self) -> Ints:
        return ranges(self.shards[:, 0], self.shards[:, 1])


def runs_of(shards: Ints) -> Ints:
    """Some shard numbers as `Part.shards`."""
    first, lengths = runs(shards - np.arange(len(shards)))
    return np.column_stack([shards[first], lengths])


@dataclass(frozen=True, eq=False)
class Pass:
    """How far a subset has come: the number of its pass, and what is left of that. No parts mean that all is."""

    number: int = 0
    parts: tuple[Part, ...] = ()

    @property
    def samples_left(self) -> int:
        return sum(part.samples_left for part in self.parts)

    def fits(self, subset: SubsetSpec) -> bool:
        """Whether every part lies within the subset, and holds no place twice. A saved one may be damaged."""
        for part in self.parts:
            if not len(part.shards) or part.shards.sum(axis=1).max() > len(subset.counts):
                return False
            size = subset.counts[part.shard_numbers].sum()
            start, length, _ = part.left[np.argsort(part.left[:, 0])].T
            if (
                not length.all()
                or (start + length > np.append(start[1:], size)).any()
                or (part.edges > size).any()
            ):
                return False
        return self.samples_left <= subset.size

    def with_more_shards(
        self,
        subset: SubsetSpec,
        old_shards: Ints,
        sizes: tuple[int, int],
        sequential: bool,
        lanes: int,
    ) -> "Pass":
        """The pass of a subset that has grown. `old_shards` are the present numbers of the shards that it had.

        `sizes` are the subset's window and block. A pass that has just ended is opened again for the new samples.
        """
        parts = tuple(
            replace(part, shards=runs_of(old_shards[part.shard_numbers])) for part in self.parts
        )
        added = np.setdiff1d(np.arange(len(subset.counts)), old_shards)
        size, number = int(subset.counts[added].sum()), self.number if parts else self.number - 1
        if number < 0 or not size:
            return replace(self, parts=parts)
        key = key_of(parts[-1].key if parts else number, subset.name, subset.size)
        if not is_sliced(
            size, 1, sizes[0], sequential, lanes
        ):  # added rows go by their number alone
            return Pass(number, (*parts, Part.unsliced(runs_of(added), key, 0, size)))
        window = max(
            1, sizes[0] * size // (size + self.samples_left)
        )  # so that it lasts as long as the others
        block = max(1, min(sizes[1], window // 4, size // (200 * lanes)))
        edges = size * np.arange(lanes + 1) // lanes
        left = intervals.table(edges[:-1], np.diff(edges), np.arange(lanes))
        return Pass(
            number, (*parts, Part(runs_of(added), key, window, block, sequential, edges, left))
        )


@dataclass(frozen=True, eq=False)
class Change:
    """The latest change of a stream: the batch from which the present draws run, and each subset's pass just then.

    It holds all that earlier changes have left behind, so a resume replays none of them.
    """

    batch: int
    passes: Mapping[str, Pass]  # by subset. One that is not here is at the start of its first

    def progress(self, spec: PlanSpec) -> tuple[Ints, Ints, Ints]:
        """By subset: the draws that count as made, the number of the carried pass or else -1, and its samples left.

        The draws are counted back from the end of the pass, so that it ends on a multiple of `draws_per_pass`, as every
        pass does. Slices and stop rules thus need not know of the change.
        """
        passes = [self.passes.get(name, Pass()) for name in spec.names]
        number, left = np.array([(own.number, own.samples_left) for own in passes]).T
        draws_left = draws_in_pass(left, spec.samples_per_draw, spec.rules.drop_last)
        made = np.where(
            left > 0, (number + 1) * spec.draws_per_pass - draws_left, number * spec.draws_per_pass
        )
        return made, np.where(draws_left > 0, number, -1), left

    def apparent_sizes(self, spec: PlanSpec) -> Ints:
        """The sizes of subsets whose whole pass would end in the same short batch as the carried one does."""
        made, _, left = self.progress(spec)
        return made % spec.draws_per_pass * spec.samples_per_draw + left
