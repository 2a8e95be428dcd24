"""When `adapt` changes how many samples a step holds, a schedule and the end of the run move together."""

import itertools
import json

import pytest

import shardmix
from tests.support.data import write_subset

ANNEAL = [{"step": 20, "weights": {"web": 0, "math": 1}}]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anneal")
    subsets = {"web": {"shards": write_subset(folder, "web", [100]), "weight": 1}}
    subsets["math"] = {"shards": write_subset(folder, "math", [20]), "weight": 0}

    def start(world, batch_size=1, after=None, adapt=True, **settings):
        settings = {"stop": {"steps": 30}, "schedule": ANNEAL, "draws": "even", **settings}
        loader = shardmix.Loader(shardmix.Mixer(subsets, batch_size, rank=0, world_size=world, **settings))
        if after:
            loader.load_state_dict(json.loads(json.dumps(after.state_dict())), adapt=adapt)
        return loader

    return start


def steps(loader, count=None):
    """The first letter of each step's subset."""
    return "".join(batch["__subset__"][0][0] for batch in itertools.islice(loader, count))


@pytest.mark.parametrize("stop", [{"steps": 30}, "total"], ids=["steps", "total"])
@pytest.mark.parametrize(("world", "batch_size", "stretch"), [(2, 1, 2), (8, 1, 0.5), (4, 2, 0.5), (2, 2, 1)])
def test_an_anneal_keeps_its_part_of_the_run(job, stop, world, batch_size, stretch):
    first = job(4, stop=stop)
    first.skip(10)
    assert steps(job(world, batch_size, first, stop=stop)) == "w" * int(10 * stretch) + "m" * int(10 * stretch)


def test_a_moved_schedule_survives_resumes_and_further_changes(job):
    first = job(4)
    first.skip(10)
    second = job(2, after=first)
    second.skip(4)
    for adapt in (False, True):
        assert steps(job(2, after=second, adapt=adapt)) == "w" * 16 + "m" * 20
    assert steps(job(4, after=second)) == "w" * 8 + "m" * 10
    second.reweight({"math": 0.0001})  # the anneal has not begun, so web keeps its weight
    assert steps(second, 30) == "w" * 30


def test_a_damaged_place_of_a_moved_stage_is_refused(job):
    first = job(4)
    first.skip(10)
    state = job(2, after=first).state_dict()
    era = json.loads(state["era"])
    era["edits"]["moved_stages"][0][2] = 10**30
    with pytest.raises(shardmix.StateError, match="the state is corrupt"):
        job(2).load_state_dict(state | {"era": json.dumps(era)}, adapt=True)


def test_later_epochs_of_a_number_of_steps_keep_their_stages(job):
    first = job(4, stop={"steps": 8})
    first.skip(4)
    second = job(2, after=first, stop={"steps": 8})
    assert [steps(second) for _ in range(3)] == ["w" * 8, "w" * 8, "wwwwmmmm"]


def test_an_endless_run_goes_on_at_the_same_step(job):
    first = job(4, stop="never")
    first.skip(10)
    assert steps(job(2, after=first, stop="never"), 12) == "w" * 10 + "mm"


def test_a_ramp_goes_on_from_the_share_that_it_has_reached(job):
    ramp = {"schedule": [{"step": 2, "ramp": 16, "weights": {"web": 0, "math": 1}}], "batch_size": 64}
    first = job(8, **ramp)
    first.skip(10)
    second = job(1, after=first, **ramp)
    shares = [batch["__subset__"].count("math") / 64 for batch in job(1, after=second, adapt=False, **ramp)]
    assert len(shares) == 160 and shares[0] == pytest.approx(0.53, abs=0.02)
    assert shares[63] < 1 and set(shares[64:]) == {1}


def test_a_stage_that_the_user_has_moved_counts_the_steps_that_are_taken(job):
    first = job(4)
    first.skip(10)
    assert steps(job(2, after=first, schedule=[ANNEAL[0] | {"step": 45}])) == "w" * 35 + "m" * 5
    with pytest.raises(shardmix.StateError, match=r"schedule: the stages at the steps 20 and 25 would overlap"):
        job(2, after=first, schedule=[*ANNEAL, {"step": 25, "weights": {"web": 1}}])
