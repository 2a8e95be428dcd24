"""The short cuts that a change takes on thousands of lanes give what the long ways give."""

import numpy as np
import pytest

from shardmix.plan import draw_table, intervals


@pytest.mark.parametrize("lanes", [101, 700, 1024])
def test_counts_for_all_lanes_at_once_are_those_of_single_subsets(lanes):
    rng = np.random.default_rng(lanes)
    shares = rng.dirichlet(np.ones(30))
    table = draw_table.weighted_table(shares, [8], size=800, even=False, group_size=1, batches=None, key=1)
    assert table.rows == 101
    lane = np.arange(lanes * 2) % lanes  # so many questions that the table answers them in one pass
    subset, batch, within = np.arange(30), rng.integers(0, 10**6, 30), rng.integers(0, 8, 30)
    at_once = table.count(subset[:, None], batch[:, None], within[:, None], lane, lanes)
    assert at_once.tolist() == [table.count(*row, lane, lanes).tolist() for row in zip(subset, batch, within)]


@pytest.mark.parametrize("most_used", [3, 12, 30])
def test_what_is_left_is_the_same_whether_or_not_tails_are_moved_first(most_used):
    rng, lanes = np.random.default_rng(most_used), np.arange(8)
    for _ in range(50):
        lengths = rng.integers(10, 30, 8)
        left = intervals.table(30 * (lanes + 1) - lengths, lengths, lanes)
        wanted = rng.permutation(lengths) - rng.integers(0, 2, 8)
        used = np.minimum(wanted, rng.integers(0, most_used, 8))
        moved = intervals.redistribute(left, wanted)
        assert intervals.after(left, wanted, used).tolist() == intervals.after(moved, wanted, used).tolist()
        is_asked = lanes % 3 == 1
        assert intervals.redistribute(left, wanted, is_asked).tolist() == moved[is_asked[moved[:, 2]]].tolist()
