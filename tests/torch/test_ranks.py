"""Launchers that say less about the ranks than torchrun does."""

import pytest

import shardmix
from tests.support.data import warnings_of

pytestmark = pytest.mark.quick


def loader(subsets, **settings):
    return shardmix.Loader(shardmix.Mixer({"one": subsets["one"]}, 4, stop="once", **settings))


def test_a_lone_world_size_changes_no_length(subsets, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(loader(subsets)) == 11


def test_a_length_that_was_taken_for_another_world_size(subsets, monkeypatch):
    data = loader(subsets)
    len(data)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    [warning] = warnings_of(lambda: [list(data), list(data)])
    assert "world size of 1, which is now 2" in warning


@pytest.mark.parametrize(
    ("variables", "warned"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, True),
        ({"PMI_SIZE": "2"}, True),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, False),
        ({"SLURM_STEP_NUM_TASKS": "2", "RANK": "0", "WORLD_SIZE": "2"}, False),
    ],
)
def test_several_tasks_that_each_see_one_rank(subsets, monkeypatch, variables, warned):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    data = loader(subsets)
    assert [next(iter(variables)) in text for text in warnings_of(lambda: [list(data), list(data)])] == [True] * warned
    assert not warnings_of(lambda: list(loader(subsets, rank=0, world_size=1)))
