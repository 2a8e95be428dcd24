import itertools

import pytest
import torch
from torch.utils import data

import shardmix
from shardmix import get_data_loader, get_sampler_by_name
from tests.support.data import keys_of

pytestmark = pytest.mark.quick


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
        ("weighted_random", {"weights": [1] * 50, "replacement": False}),
        ("distributed", {"num_replicas": 1, "rank": 0}),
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


def test_weighted_random_keeps_its_own_default_of_replacement():
    options = {"weights": [0] * 49 + [1]}
    assert indices(get_data_loader(Labelled(), 10, sampler="weighted_random", sampler_options=options)) == [49] * 50


def test_draws_with_replacement_follow_set_epoch():
    first, second = (get_data_loader(Labelled(), 10, replacement=True, seed=3) for _ in range(2))
    second.sampler.set_epoch(1)
    assert indices(first) != indices(first) == indices(second)


def test_num_epochs_counts_each_epoch_by_its_own_scales():
    scales = {"base": 64, "min": 32, "max": 64, "updates": [{"epoch": 1, "min": 64, "max": 128}]}
    loader = get_data_loader(range(300), 8, sampler="sharded", sampler_options={"scales": scales}, num_epochs=3)
    length, batches = len(loader), list(loader.batch_sampler)
    assert (len(batches), sum(map(len, batches))) == (length, 900)


def test_set_epoch_replays_nothing_in_a_sized_loader(subsets):
    loader, plain = (get_data_loader(shardmix.Mixer(subsets, 8), num_epochs=epochs) for epochs in (2, 4))
    assert [keys for epoch in range(2) for keys in loader.set_epoch(epoch) or keys_of(loader)] == keys_of(plain)


@pytest.mark.parametrize(
    ("name", "items", "expected"),
    [("Buckets", [[0, 1, 2], [3]], [[0, 1, 2], [3]]), ("BatchOrder", [3, 2, 1], [[3, 2], [1]])],
)
def test_a_batch_sampler_is_told_by_what_it_yields(name, items, expected):
    sampler = type(name, (), {"__init__": lambda self: None, "__iter__": lambda self: iter(items)})
    assert [batch.tolist() for batch in shardmix.get_data_loader(list(range(4)), 2, sampler=sampler)] == expected


def test_num_iters_goes_on_with_its_count_after_a_resume(subsets):
    first, second = (shardmix.get_data_loader(shardmix.Mixer(subsets, 4), num_iters=7) for _ in range(2))
    batches = iter(first)
    for _ in range(3):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert [batch["__key__"] for batch in second] == [batch["__key__"] for batch in batches]
    assert len(list(second)) == 7
