"""Launchers that say less about the ranks than torchrun does."""

import re

import pytest

import shardmix

pytestmark = pytest.mark.quick


def loader(subsets, **settings):
    return shardmix.Loader(shardmix.Mixer({"one": subsets["one"]}, 4, stop="once", **settings))


def test_a_lone_world_size_changes_no_length(subsets, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(loader(subsets)) == 11


def start_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")


@pytest.mark.parametrize("kind", ["mix", "sampler"])
def test_a_length_from_before_the_ranks_were_known_is_refused(subsets, monkeypatch, kind):
    def build():
        return loader(subsets) if kind == "mix" else shardmix.ShardedSampler(41, 4)

    measured, unmeasured = build(), build()
    len(measured)
    start_ranks(monkeypatch)
    with pytest.raises(shardmix.ConfigError, match="world size of 1, which is now 2"):
        next(iter(measured))
    assert len(list(unmeasured)) == len(unmeasured) == 6


def test_a_fixed_number_of_steps_may_be_taken_early(subsets, monkeypatch):
    mix = shardmix.Mixer({"one": subsets["one"]}, 4, stop={"steps": 3})
    data = shardmix.Loader(mix)
    assert len(mix) == len(data) == 3
    start_ranks(monkeypatch)
    assert len(list(data)) == 3


@pytest.mark.parametrize(
    ("variables", "cure"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2"}, "export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_STEP_NUM_TASKS"),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "1"}, "export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "export RANK=$OMPI_COMM_WORLD_RANK"),
        ({"PMI_SIZE": "2"}, "export RANK=$PMI_RANK"),
        ({"WORLD_SIZE": "2"}, "export RANK with"),
    ],
)
def test_several_tasks_that_would_each_read_everything_are_refused(subsets, monkeypatch, variables, cure):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    data = loader(subsets)
    for source in (data, data.dataset, shardmix.get_data_loader(range(8), 2)):
        with pytest.raises(shardmix.ConfigError, match=re.escape(cure)):
            next(iter(source))
    assert len(list(loader(subsets, rank=0, world_size=1))) == 11
    start_ranks(monkeypatch)  # as Lightning does, after the mix was built
    assert len(list(data)) == 6


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, {"SLURM_STEP_NUM_TASKS": "2", "RANK": "0", "WORLD_SIZE": "1"}],
    ids=["batch script", "said so"],
)
def test_a_task_that_is_meant_to_be_alone_reads_everything(subsets, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert len(list(loader(subsets))) == 11
