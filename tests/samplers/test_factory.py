import itertools

import pytest
import torch
from torch.utils import data

import shardmix
from shardmix import get_data_loader, get_sampler_by_name
from tests.support.data import keys_of


class Labelled(data.Dataset):
    targets = [907 if i % 10 == 0 else 12 for i in range(50)]

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return index


def indices(loader):
    batches = [batch.tolist() for batch in loader]
    assert len(batches) == len(loader)
    return [index for batch in batches for index in batch]


def test_plain_shuffled_and_with_replacement():
    assert indices(get_data_loader(Labelled(), 8)) == list(range(50))
    assert indices(get_data_loader(Labelled(), 8, drop_last=True)) == list(range(48))
    shuffled = indices(get_data_loader(Labelled(), 8, shuffle=True, num_epochs=2, seed=0))
    assert sorted(shuffled[:50]) == sorted(shuffled[50:]) == list(range(50)) != shuffled[:50] != shuffled[50:]
    drawn = indices(get_data_loader(Labelled(), 8, replacement=True, seed=0))
    assert len(set(drawn)) < len(drawn) == 50


@pytest.mark.parametrize("replacement", [False, True])
def test_class_balance(replacement):
    drawn = indices(
        get_data_loader(Labelled(), 10, class_balanced=True, replacement=replacement, num_iters=300, seed=0)
    )
    rare = [index for index in drawn if index % 10 == 0]
    assert len(drawn) == 3000
    assert len(rare) == pytest.approx(1500, abs=120)
    assert all(len(set(rare[i : i + 5])) == 5 for i in range(0, 1000, 5)) != replacement


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        ("sequential", {}), (data.RandomSampler, {}), ("SubsetRandomSampler", {}), ("sharded", {"repeats": 2}),
        ("weighted_random", {"weights": [1] * 50}), ("distributed", {"num_replicas": 1, "rank": 0}),
        ("stratified_subsets_batch", {"stop": "all_exhausted"}),
    ],
)  # fmt: skip
def test_samplers_by_name_or_class(sampler, options):
    drawn = indices(get_data_loader(Labelled(), 5, sampler=sampler, sampler_options=options, num_iters=33, seed=1))
    assert (len(drawn), set(drawn)) == (165, set(range(50)))


def test_a_concatenated_dataset_gives_the_mixed_sampler_its_parts():
    loader = get_data_loader(data.ConcatDataset([[0] * 8, [1] * 8]), 4, sampler="mixed_batch", num_epochs=9)
    assert {tuple(batch.tolist()) for batch in loader} == {(0,) * 4, (1,) * 4}


def test_a_mixer_gets_a_loader(subsets):
    mix = shardmix.Mixer(subsets, 8)
    plain = get_data_loader(mix, 8)
    expected = keys_of(itertools.chain(*[plain] * 4))
    assert type(plain) is shardmix.Loader
    assert keys_of(get_data_loader(mix, num_epochs=2)) == expected[: 2 * len(mix)]
    sized = get_data_loader(mix, num_iters=len(mix) + 3)
    assert keys_of(sized) + keys_of(sized) == expected[: 2 * len(sized)]
    with pytest.raises(shardmix.ConfigError, match="batch_size, class_balanced"):
        get_data_loader(mix, 4, class_balanced=True)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Labelled(), {"num_epochs": 1, "num_iters": 1}, "not both"),
        (Labelled(), {"sampler": "nope"}, "RandomSampler.*MixedBatchSampler"),
        (Labelled(), {"sampler": "weighted_random"}, "weights.*sampler_options"),
        (Labelled(), {"sampler": "sequential", "replacement": True}, "cannot draw with replacement"),
        (Labelled(), {"sampler": "random", "class_balanced": True}, "cannot go with a sampler"),
        (torch.arange(5), {"class_balanced": True}, r"dataset\.targets"),
        ([], {}, "not empty"),
    ],
)
def test_mistakes_are_refused(dataset, options, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        get_data_loader(dataset, 2, **options)


def test_names():
    assert get_sampler_by_name("DistributedSampler") is data.DistributedSampler
    assert get_sampler_by_name("mixed-batch") is shardmix.MixedBatchSampler
