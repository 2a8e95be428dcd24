"""What `plan` says of the mixing, against the batches that are then delivered."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from tests.support.data import padded, write_linked

SHARDS, COUNT = 100, 200


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixing")
    write_linked(folder, "a", SHARDS, COUNT, padded(10))
    table = pa.table({"row": np.arange(40_000), "text": [f"{row:0600}" for row in range(40_000)]})
    pq.write_table(table, folder / "rows.parquet", row_group_size=500)
    return folder


def tars(folder, **subset):
    return {"shards": f"{folder}/a-{{000..{SHARDS - 1:03}}}.tar", **subset}


def mixing_warnings(plan):
    return [warning for warning in plan["warnings"] if "global batch" in warning]


@pytest.mark.parametrize("world", [1, 3])
def test_the_places_of_parquet_are_the_row_groups_that_are_delivered(folder, world):
    def groups_by_step(rank):
        batches = itertools.islice(mixer(rank), 20)
        return [set(np.asarray(batch["row"]) // 500) for batch in batches]

    def mixer(rank):
        return shardmix.Mixer({"t": f"{folder}/rows.parquet"}, 64, shuffle_window=4000, rank=rank, world_size=world)

    plan = mixer(0).plan()
    by_rank = [groups_by_step(rank) for rank in range(world)]
    in_a_step = np.mean([len(set().union(*step)) for step in zip(*by_rank)])
    assert plan["batch_samples"] == 64 * world
    assert plan["batch_places"] == pytest.approx(in_a_step, rel=0.2)
    assert plan["window_places"] == pytest.approx(len(set().union(*by_rank[0])), abs=1)
    [warning] = mixing_warnings(plan)
    assert "'t'" in warning and "smaller row groups" in warning


def test_a_warning_names_only_the_poorly_mixed_subset_and_its_cure_works(folder):
    def plan_with(access):
        subsets = {"indexed": tars(folder), "scanned": tars(folder, access=access)}
        return shardmix.Mixer(subsets, 128, shuffle_window=1000).plan()

    plan = plan_with("sequential")
    indexed, scanned = (subset["window_places"] for subset in plan["subsets"])
    assert indexed >= 100 and 8 <= scanned <= 12
    [warning] = mixing_warnings(plan)
    assert f"'scanned' from as few as {scanned} places" in warning and "access: seek" in warning
    assert "'indexed'" not in warning
    assert f"come from about {plan['batch_places']} places" in repr(plan)

    cured = plan_with("seek")
    assert not mixing_warnings(cured)
    assert cured["batch_places"] > 1.5 * plan["batch_places"]


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_data_that_fits_into_a_window_has_a_place_for_each_sample(folder, access):
    plan = shardmix.Mixer({"a": tars(folder, access=access)}, 64).plan(world_size=2)
    assert (plan["batch_samples"], plan["batch_places"]) == (128, 128)
    assert not mixing_warnings(plan)


def test_copies_of_a_batch_count_once_and_an_unshuffled_mix_has_no_figures(folder):
    assert shardmix.Mixer({"a": tars(folder)}, 64, repeats=2).plan(world_size=4)["batch_samples"] == 128
    plan = shardmix.Mixer({"a": tars(folder)}, 64, shuffle=False).plan()
    assert plan["batch_places"] is plan["subsets"][0]["window_places"] is None
    assert "Mixing" not in repr(plan)


def test_an_epoch_that_is_shorter_than_a_window_gets_a_cure_that_works(tmp_path):
    pq.write_table(pa.table({"text": [f"{n:01000}" for n in range(5000)]}), tmp_path / "a.parquet", row_group_size=1000)
    pq.write_table(pa.table({"text": ["b"] * 200}), tmp_path / "b.parquet")
    subsets = {name: {"shards": tmp_path / f"{name}.parquet", "weight": 1} for name in "ab"}
    [warning] = mixing_warnings(shardmix.Mixer(subsets, 64, stop="down").plan())
    assert "choose a stop rule" in warning and "shuffle_window" not in warning
    assert not mixing_warnings(shardmix.Mixer(subsets, 64, stop="all_exhausted").plan())


def test_the_rest_of_a_small_subset_is_shuffled_whole_after_an_earlier_run(folder, tmp_path):
    subsets = {"a": f"{folder}/a-000.tar"}
    earlier = shardmix.Loader(shardmix.Mixer(subsets, 16))
    earlier.skip(5)
    earlier.save_used(tmp_path / "used")
    plan = shardmix.Mixer(subsets, 16, after=tmp_path / "used").plan(world_size=3)
    assert plan["window_places"] == COUNT - 5 * 16
    assert not mixing_warnings(plan)
