"""A draw table answers as a replay of its picks would, whichever index it has chosen."""

import numpy as np
import pytest

from shardmix.plan.draw_table import DrawTable

ROWS, BATCHES = 6, 20


@pytest.mark.parametrize("lanes", [1, 4, 5])
@pytest.mark.parametrize("subsets, widths", [(3, [4, 7]), (9, [1, 3])], ids=["few subsets", "narrow rows"])
def test_counts_and_places_are_those_of_a_replay(subsets, widths, lanes):
    rng = np.random.default_rng(0)
    rows = [rng.integers(subsets, size=rng.choice(widths), dtype=np.uint8) for _ in range(ROWS)]
    table = DrawTable(np.concatenate(rows), np.array(list(map(len, rows))), subsets)
    in_lane = np.zeros((subsets, lanes), int)
    all_subsets, all_lanes = np.arange(subsets)[:, None], np.arange(lanes)
    for batch in range(BATCHES):
        for within, pick in enumerate(rows[batch % ROWS].tolist()):
            assert (table.count(all_subsets, batch, within, all_lanes, lanes) == in_lane).all()
            assert table.count(pick, batch, within, batch % lanes, lanes) == in_lane[pick, batch % lanes]
            assert table.when(np.array([pick]), in_lane[[pick]].sum(axis=1)) == (batch, within)
            in_lane[pick, batch % lanes] += 1
