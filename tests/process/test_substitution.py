import pytest

import shardmix
from tests.support.data import all_keys, flat, index, usual_fields, write_subset
from tests.support.resume import check_resume, global_epoch, loaders

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")]


def every_tenth_undecodable(key, number):
    return usual_fields(key, number) | ({"cls": b"?"} if number % 10 == 0 else {})


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_undecodable_samples_are_replaced_from_their_subset_and_resume_exactly(subsets, tmp_path, access):
    bad = {"shards": write_subset(tmp_path, "bad", [30, 30], every_tenth_undecodable), "access": access}
    settings = {"batch_size": 10, "decode": ["cls"], "on_error": "substitute", "stop": "total"}
    epoch, _ = check_resume({"bad": bad, "one": subsets["one"]["shards"]}, **settings)
    rows = [row for batch in epoch for row in zip(batch["__key__"], batch["__subset__"], batch["__substituted__"])]
    assert {(key[:3], subset) for key, subset, flagged in rows if flagged} == {("bad", "bad")}
    assert not [key for key, subset, _ in rows if subset == "bad" and key.endswith("0")]


@pytest.mark.parametrize("access", ["seek", "sequential"])
@pytest.mark.parametrize("damage", ["deleted", "cut"])
def test_a_lost_shard_keeps_steps_equal_and_is_counted(tmp_path, access, damage):
    subset = {"shards": write_subset(tmp_path, "a", [40, 20, 40]), "access": access}
    index(subset["shards"])
    path = tmp_path / "a-001.tar"
    path.unlink() if damage == "deleted" else path.write_bytes(path.read_bytes()[:9000])
    ranks = loaders({"a": subset}, 3, 1, batch_size=4, stop="once", on_error="substitute")
    epoch = global_epoch(ranks)
    real = sorted(key for batch in epoch for key, pad in zip(batch["__key__"], batch["__pad__"]) if not pad)
    assert real == all_keys("a", 100)[:40] + all_keys("a", 100)[60:]
    assert sum(loader.stats()["substitutions"] for loader in ranks) >= 20


def test_a_shard_that_is_damaged_at_first_use_gives_the_samples_before_the_damage(tmp_path):
    shards = write_subset(tmp_path, "a", [10, 10])
    (tmp_path / "a-001.tar").write_bytes((tmp_path / "a-001.tar").read_bytes()[: 4096 * 3 + 3000])
    for access in ("seek", "sequential"):
        with pytest.warns(shardmix.ShardmixWarning, match=r"a-001\.tar: it is cut off.*first 3 samples"):
            mix = shardmix.Mixer({"a": {"shards": shards, "access": access}}, stop="once", on_error="substitute")
        loader = shardmix.Loader(mix)
        assert (sorted(flat(loader)), loader.stats()["damaged_shards"]) == (all_keys("a", 13), 1)
    with pytest.raises(shardmix.DataError, match="cut off"):
        shardmix.Mixer({"a": shards})


@pytest.mark.parametrize("workers", [0, 3])
def test_past_the_limit_it_raises(tmp_path, workers):
    shards = write_subset(tmp_path, "a", [100], every_tenth_undecodable)

    def epoch(limit):
        mix = shardmix.Mixer({"a": shards}, 5, decode=True, on_error="substitute", max_substitutions=limit)
        return sum(int(batch["__substituted__"].sum()) for batch in shardmix.Loader(mix, num_workers=workers))

    assert epoch(10) == 10
    with pytest.raises(shardmix.DataError, match=r"above max_substitutions \(9\)"):
        epoch(9)


def test_a_subset_with_nothing_whole_is_an_error(tmp_path):
    shards = write_subset(tmp_path, "a", [3], lambda *_: {"cls": b"?"})
    with pytest.raises(shardmix.DataError, match="No substitute"):
        list(shardmix.Mixer({"a": shards}, decode=True, on_error="substitute"))
