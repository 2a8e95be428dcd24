"""Local shards that change while they are read, and copies that differ between ranks."""

import itertools
import os
import shutil

import pytest

import shardmix
from tests.support.data import all_keys, flat, index, keys_of, members_of, padded, tar_bytes, write_subset

COUNT = 1500
FIELDS = padded(2000)
both_accesses = pytest.mark.parametrize("access", ["seek", "sequential"])


@pytest.fixture
def path(tmp_path):
    write_subset(tmp_path, "a", [COUNT], FIELDS)
    os.utime(tmp_path / "a-000.tar", (1, 1))
    return tmp_path / "a-000.tar"


def mixer(path, access, **settings):
    """Its buffer is a small part of the shard, so most is still to be read after the first batches."""
    subset = shardmix.Subset(path, access=access)
    return shardmix.Mixer({"a": subset}, 10, stop="down", shuffle_window=100, buffer_bytes="1MiB", **settings)


def overwrite(path, data):
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()


def assert_fails_before_any_wrong_sample(batches):
    delivered = []
    with pytest.raises(shardmix.DataError, match=r"subset 'a', shard .*a-000\.tar"):
        for batch in batches:
            delivered += flat([batch])  # checks each text against its key
    assert set(delivered) <= set(all_keys("a", COUNT))


@both_accesses
@pytest.mark.parametrize("count", [COUNT, COUNT + 50, COUNT // 3], ids=["same size", "longer", "shorter"])
def test_overwriting_a_shard_in_mid_epoch_is_an_error_and_gives_no_wrong_bytes(path, access, count):
    other = tar_bytes(members_of("b", range(count), FIELDS))
    batches = iter(mixer(path, access))
    flat(itertools.islice(batches, 5))
    overwrite(path, other)
    assert_fails_before_any_wrong_sample(batches)


@both_accesses
def test_overwriting_is_noticed_though_the_size_and_date_are_kept(path, access):
    other = tar_bytes(members_of("b", range(COUNT), FIELDS))
    batches = iter(mixer(path, access))
    flat(itertools.islice(batches, 5))
    overwrite(path, other)
    os.utime(path, (1, 1))  # as `rsync --inplace --times` may
    assert_fails_before_any_wrong_sample(batches)


def test_overwriting_between_the_build_and_the_first_batch_is_noticed(path):
    mix = mixer(path, "seek")
    overwrite(path, tar_bytes(members_of("b", range(COUNT), FIELDS)))
    assert_fails_before_any_wrong_sample(mix)


@both_accesses
@pytest.mark.parametrize("indexed", [False, True], ids=["first use", "shared index"])
def test_touching_a_shard_after_every_batch_changes_nothing(path, access, indexed):
    if indexed:
        index(path)
    expected, found = keys_of(mixer(path, access)), []
    for step, batch in enumerate(mixer(path, access)):
        found += keys_of([batch])
        os.utime(path, (step + 2, step + 2))
    assert found == expected
    assert sorted(itertools.chain(*found)) == all_keys("a", COUNT)


class TestCutCopyOnOneRank:
    @pytest.fixture(autouse=True)
    def whole(self, tmp_path, monkeypatch):
        monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
        self.folders = [tmp_path / "whole", tmp_path / "cut"]
        write_subset(self.folders[0], "a", [60] * 3)

    def copy_and_cut(self):
        shutil.copytree(*self.folders)
        os.truncate(self.folders[1] / "a-001.tar", 50_000)

    def mixer(self, rank, on_error="substitute", **subset):
        subsets = {"a": shardmix.Subset(self.folders[rank] / "a-{000..002}.tar", **subset)}
        return shardmix.Mixer(subsets, 5, stop="down", rank=rank, world_size=2, on_error=on_error)

    @pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")
    @pytest.mark.parametrize("on_error", ["raise", "substitute"])
    @pytest.mark.parametrize("use", [len, list, lambda mix: list(shardmix.Loader(mix))], ids=["len", "iter", "loader"])
    def test_without_shared_counts_that_rank_refuses_to_start(self, on_error, use):
        self.copy_and_cut()
        assert len(self.mixer(0, on_error)) == 18
        with pytest.raises(shardmix.DataError, match=r"a-001\.tar.*cut off"):
            use(self.mixer(1, on_error))

    @pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")
    def test_a_selection_that_could_not_see_all_values_refuses_too(self):
        index(self.folders[0])
        self.copy_and_cut()
        assert len(self.mixer(0, where={"cls": 0})) == 6
        with pytest.raises(shardmix.DataError, match=r"a-001\.tar.*other steps"):
            len(self.mixer(1, where={"cls": 0}))

    @both_accesses
    @pytest.mark.parametrize("counts", ["index", "samples_per_shard"])
    def test_with_shared_counts_both_ranks_take_the_same_steps(self, access, counts):
        if counts == "index":
            index(self.folders[0])
        self.copy_and_cut()
        subset = {"access": access, "samples_per_shard": None if counts == "index" else 60}
        with pytest.warns(shardmix.ShardmixWarning, match=r"a-001\.tar"):
            whole, cut = (list(self.mixer(rank, **subset)) for rank in range(2))
        assert len(keys_of(whole)) == len(keys_of(cut)) == 18
        assert any(batch["__substituted__"].any() for batch in cut)

    def test_ranks_of_one_machine_see_the_same_cut_and_go_on(self, monkeypatch):
        self.copy_and_cut()
        self.folders[0] = self.folders[1]
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
        with pytest.warns(shardmix.ShardmixWarning, match=r"a-001\.tar.*Only its first"):
            first, second = (len(keys_of(self.mixer(rank))) for rank in range(2))
        assert 12 <= first == second < 18
