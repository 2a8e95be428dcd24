"""Calls that cannot act and states that no run has saved are refused, and advice stops no rank."""

import functools
import itertools
import warnings

import pytest
from torch.utils.data import DataLoader

import shardmix
from shardmix.report import advice
from tests.support.data import flat, warnings_of
from tests.support.rows import write_rows

CALLS = {
    "set_weights": lambda mix: mix.set_weights({"big": 1}),
    "update_indices": lambda mix: mix.update_indices("big", [0]),
    "update_scales": lambda mix: mix.update_scales(64, 64),
}
READERS = {
    "Loader": shardmix.Loader,
    "alone": lambda mix: mix,
    "DataLoader": lambda mix: DataLoader(mix, batch_size=None, num_workers=1),
}
NESTED = functools.reduce(lambda inner, _: [inner], range(5000), [])


@pytest.mark.parametrize(("call", "reader"), zip(CALLS, READERS))
def test_a_call_that_would_wait_for_an_endless_epoch_is_refused(subsets, call, reader):
    mix = shardmix.Mixer(subsets, 4, stop="never", scales={"base": 32, "min": 32, "max": 64})
    loader = READERS[reader](mix)
    batches = iter(loader)
    next(batches)
    with pytest.raises(shardmix.ConfigError, match=f"{call} acts when an epoch starts.*set_epoch"):
        CALLS[call](mix)
    mix.set_epoch(1)
    CALLS[call](mix)


@pytest.mark.parametrize("reader", ["Loader", "alone"])
def test_it_acts_at_the_start_of_an_endless_epoch(subsets, reader):
    mix = shardmix.Mixer({"big": subsets["big"]}, 4, stop="never")
    loader = READERS[reader](mix)
    for epoch in range(2):
        loader.set_epoch(epoch)
        mix.update_indices("big", [epoch])
        assert set(flat(itertools.islice(loader, 3))) == {f"big_{epoch:05}"}


@pytest.mark.parametrize(
    "edit",
    [
        {"clock": -1},
        {"next": 2**24},
        {"end": -1},
        {"end": 2**24},
        {"era": "[" * 100_000},
        {"era": '{"stages": [[9223372036854775808, 0]]}'},
        {"version": NESTED},
        {"settings": {"seed": NESTED}},
        {"settings": {"batch_size": 2**39}},
    ],
    ids=range(9),
)
def test_a_state_that_no_run_has_saved_is_refused(subsets, edit):
    loader = shardmix.Loader(shardmix.Mixer(subsets, 4, stop="once"))
    loader.skip(9)
    for adapt in (False, True):
        with pytest.raises(shardmix.StateError, match="the state is corrupt"):
            loader.load_state_dict(loader.state_dict() | edit, adapt=adapt)


@pytest.mark.parametrize("edit", [{"done": -1}, {"stride": None}, {"run": 5}])
def test_a_damaged_state_of_an_iterator_is_refused(subsets, edit):
    batches = iter(shardmix.Mixer(subsets, 4))
    with pytest.raises(shardmix.StateError):
        batches.load_state_dict(batches.state_dict() | edit)


def test_buckets_resume_on_more_ranks_after_a_reweight(tmp_path):
    subsets = {name: write_rows(tmp_path, name, [900], "parquet", lambda _, n: {"n": 1 + n % 30}) for name in "ab"}
    settings = {"batching": "by_length", "length": "n", "batch_budget": 60, "rank": 0}
    first, resumed = (shardmix.Loader(shardmix.Mixer(subsets, world_size=world, **settings)) for world in (2, 3))
    first.skip(3)
    first.reweight({"a": 3})
    first.skip(2)
    advised = " ".join(warnings_of(lambda: resumed.load_state_dict(first.state_dict())))
    assert "planned for groups of 2 ranks" in advised and "could not be estimated" not in advised
    assert next(iter(resumed))["__key__"] == next(iter(first))["__key__"]


def test_advice_never_stops_the_first_rank_alone(subsets, monkeypatch):
    def faulty(*_):
        yield 1 / 0

    monkeypatch.setattr(advice, "about_counts_only", faulty)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        assert len(shardmix.Mixer(subsets, 4, rank=0, world_size=2))
    assert "could not be estimated (ZeroDivisionError" in str(shown[0].message)
