import argparse
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

import shardmix
from shardmix import MixedBatchSampler, ShardedSampler, StratifiedSubsetsBatchSampler
from tests.support.plans import assert_fair

LABELS = [907 if i % 10 == 0 else 12 for i in range(200)]
SAMPLERS = {
    "stratified": lambda **options: StratifiedSubsetsBatchSampler(8, LABELS, **options),
    "mixed": lambda **options: MixedBatchSampler([range(150), range(50)], 8, **options),
    "sharded": lambda **options: ShardedSampler(range(200), 8, **options),
}


@pytest.mark.parametrize(
    "form", [list, np.array, torch.tensor, lambda x: dict(enumerate(x)), lambda x: list(torch.tensor(x))]
)
def test_classes_are_balanced_and_fair(form):
    sampler = StratifiedSubsetsBatchSampler(8, form(LABELS), stop="all_exhausted", draws="even", seed=0)
    batches = list(sampler)
    assert len(batches) == 45
    assert sampler.probabilities == {12: 0.5, 907: 0.5}
    assert all(Counter(LABELS[i] for i in batch) == {12: 4, 907: 4} for batch in batches)
    assert_fair(
        [[(0, i // 10) if i % 10 == 0 else (1, i - i // 10 - 1) for i in batch] for batch in batches], [20, 180]
    )


def test_down_repeats_nothing_and_exposes_its_factors():
    names = ["a"] * 100 + ["b"] * 234 + ["unused"] * 5
    sampler = StratifiedSubsetsBatchSampler(10, names, {"a": 3, "b": 7, "unused": 0}, stop="down", seed=1)
    indices = [index for batch in sampler for index in batch]
    assert len(set(indices)) == len(indices)
    assert max(indices) < 334
    assert sum(i < 100 for i in indices) == 100 or sum(i >= 100 for i in indices) == 234
    assert sampler.constraining_factors == pytest.approx({"a": 0.468249395, "b": 0.436596939})
    assert (sampler.most_constraining, round(sampler.expected_epoch_size)) == ("a", 333)


@pytest.mark.parametrize(("drop_last", "length"), [(False, 3 + 4), (True, 2 + 3)])
def test_mixed_batches_come_from_one_dataset(drop_last, length):
    datasets = [[torch.zeros(2)] * 10, [torch.ones(3)] * 13]
    sampler = MixedBatchSampler(datasets, 4, drop_last, True, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(ConcatDataset(datasets), batch_sampler=sampler)
    batches = [batch for _ in range(200) for batch in loader]
    assert len(batches) == 200 * len(loader) == 200 * length
    assert np.mean([batch.shape[1] == 3 for batch in batches]) == pytest.approx((4 - drop_last) / length, abs=0.05)
    assert {len(batch) for batch in batches} == ({4} if drop_last else {4, 2, 1})


def test_mixed_follows_prob_and_stored_order():
    sampler = MixedBatchSampler([5, 4000, 7], [2, 4, 1], False, False, prob=[0.75, 0.25, 0], seed=0)
    small = [batch for batch in sampler if batch[0] < 5]
    assert len(small) / len(sampler) == pytest.approx(0.75, abs=0.05)
    assert small[:4] == [[0, 1], [2, 3], [4], [0, 1]]


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
def test_epochs_lengths_and_seeds(make):
    sampler = make(seed=5)
    epochs = [(len(sampler), len(sampler), list(sampler)) for _ in range(3)]
    assert all(before == again == len(batches) for before, again, batches in epochs)
    assert epochs[0][2] != epochs[1][2]
    sampler.set_epoch(1)
    loader = DataLoader(range(200), batch_sampler=sampler, num_workers=1)
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == [epochs[1][2], epochs[2][2]]

    def from_torch(seed):
        torch.manual_seed(seed)
        sampler, state = make(), torch.get_rng_state()
        batches = list(sampler)
        assert torch.equal(state, torch.get_rng_state())
        return batches

    assert from_torch(1) == from_torch(1) != from_torch(2)


@pytest.mark.parametrize("name", ["stratified", "mixed"])
def test_ranks_take_turns_even_when_torch_is_seeded_differently(name):
    whole, ranks = list(SAMPLERS[name](seed=0)), []
    for rank in range(3):
        torch.manual_seed(rank)
        ranks.append(list(SAMPLERS[name](rank=rank, world_size=3)))
    assert [batch for step in zip(*ranks, strict=True) for batch in step][: len(whole)] == whole


def test_settings_come_from_a_config_or_flags(tmp_path):
    (tmp_path / "sampler.yaml").write_text("batch_size: 8\nseed: 3\nsubsets_weighting: {907: 25 %}\nstop: Total")
    data = {"subset_name_by_sample_idx": LABELS}
    sampler = StratifiedSubsetsBatchSampler.from_config(tmp_path / "sampler.yaml", **data)
    assert list(sampler) == list(StratifiedSubsetsBatchSampler(8, LABELS, {907: "25%"}, seed=3, stop="total"))

    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size")
    StratifiedSubsetsBatchSampler.add_arguments(parser)
    ShardedSampler.add_arguments(parser, "val-")
    MixedBatchSampler.add_arguments(parser, "mixed-")
    flags = ["--sampler-config", str(tmp_path / "sampler.yaml"), "--sampler-stop", "{steps: 3}", "--no-sampler-shuffle"]
    args = parser.parse_args([*flags, "--val-evaluation", "--mixed-batch-size", "[1, 2]", "--mixed-prob", "[0, 1]"])
    expected = StratifiedSubsetsBatchSampler(8, LABELS, {907: "25%"}, seed=3, stop={"steps": 3}, shuffle=False)
    assert list(StratifiedSubsetsBatchSampler.from_args(args, **data)) == list(expected)
    assert list(ShardedSampler.from_args(args, "val-", dataset=3)) == [0, 1, 2]
    assert sorted(next(iter(MixedBatchSampler.from_args(args, "mixed-", src_dataset_ls=[1, 2])))) == [1, 2]
    assert "--sampler-subsets-weighting" in parser.format_help()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: StratifiedSubsetsBatchSampler(0, LABELS), "batch_size"),
        (lambda: StratifiedSubsetsBatchSampler(8, []), "name a subset for each sample"),
        (lambda: StratifiedSubsetsBatchSampler(8, [[1], [2]]), "one text or number"),
        (lambda: StratifiedSubsetsBatchSampler(8, LABELS, {13: 1}), "weight for '13'"),
        (lambda: StratifiedSubsetsBatchSampler(8, LABELS, stop="never"), "for streams"),
        (lambda: StratifiedSubsetsBatchSampler(8, LABELS, sede=1), "Did you mean 'seed'"),
        (lambda: StratifiedSubsetsBatchSampler.from_config({"batchsize": 1}), "Did you mean 'batch_size'"),
        (lambda: StratifiedSubsetsBatchSampler.from_config("a-000.tar"), "is a shard"),
        (lambda: MixedBatchSampler([5, 5], 2, prob=[1]), "prob has 1 entries for 2 datasets"),
        (lambda: MixedBatchSampler([5, 1], 2, True), "'dataset 1' has 1 samples"),
        (lambda: MixedBatchSampler([5, []], 2), "'dataset 1' has no samples"),
        (lambda: ShardedSampler(5, scales={"base": 32, "min": 32, "max": 64}), "need a batch_size"),
        (lambda: ShardedSampler(5, 8, drop_last=True), "no steps"),
        (
            lambda: ShardedSampler(9, node_sharding=True, ranks_per_node=3, rank=0, world_size=4),
            "divide the world size",
        ),
        (lambda: ShardedSampler(5).update_indices([5]), "from 0 to 4"),
    ],
)
def test_wrong_arguments_are_refused_when_built(build, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        build()
