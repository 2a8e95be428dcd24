"""A changed run saves its list of changes or its packed intervals, and goes on alike from both."""

import json
from dataclasses import replace

import numpy as np
import pytest

import shardmix
from shardmix.mixture import replaying
from shardmix.util.compact import pack_json, unpack_json
from tests.formats.large import Job, seek, sequential

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")

# On 256 lanes the first three are sliced, and the lanes soon take over each other's tails of `rare`.
SHARDS = {
    "web": [4000] * 6,
    "art": [900] * 14,
    "more art": [900] * 17,
    "rare": [2100] * 4,
    "few": [70],
    "huge": [10**7],
}
SUBSETS = {"web": seek("web", 6), "art": sequential("art", 2), "rare": seek("rare", 1), "few": seek("few", 1)}
JOB = Job(SUBSETS, {"batch_size": 8, "stop": "never"}, world=64)
SCHEDULE = [{"step": 60, "weights": {"art": 9}}]


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifests")
    for name, counts in SHARDS.items():
        shards = [{"url": f"{at}.tar", "nsamples": count, "filesize": 9000 * count} for at, count in enumerate(counts)]
        (folder / name).mkdir()
        (folder / name / "shardindex.json").write_text(json.dumps({"shardlist": shards}))
    return folder


@pytest.fixture
def eager_to_replay(monkeypatch):
    """With so few subsets, a list of changes would not save enough to be worth its replay."""
    monkeypatch.setattr(replaying, "BYTES_FOR_A_MILLISECOND", 1e-3)


def era_of(state):
    return json.loads(state["era"])


def resumed(job, folder, state, **options):
    loader = job.loader(folder)
    loader.load_state_dict(json.loads(json.dumps(state)), **options)
    return loader


def change(loader, times=2):
    for number in range(times):
        loader.skip(37)
        loader.reweight({"web": 3 + number, "few": number % 2})
    return loader


def test_a_reweight_of_300_subsets_on_8192_lanes_leaves_under_100_kb(manifests):
    job = Job({f"{number:03}": seek("huge") for number in range(300)}, {"batch_size": 64, "stop": "never"}, 1024, 8)
    loader = job.loader(manifests)
    fresh = loader.state_dict()
    loader.skip(200)
    loader.reweight(dict(zip(job.subsets, np.random.default_rng(0).uniform(1, 2, 300).tolist())))
    state = loader.state_dict()
    assert state["lanes"] == 8192
    assert len(json.dumps(state)) < 100_000
    assert list(state) == list(fresh)


@pytest.mark.parametrize(
    "settings",
    [
        {"stop": {"steps": 30}},
        {"stop": "up_down", "schedule": SCHEDULE, "repeats": 2},
        {"batching": "per_subset", "sync_ranks": True, "drop_last": True},
    ],
    ids=["epochs", "schedule", "synced"],
)
def test_a_list_of_changes_resumes_as_the_run_goes_on(manifests, eager_to_replay, settings):
    job = replace(JOB, settings=JOB.settings | settings)
    loader = change(job.loader(manifests))
    state = loader.state_dict()
    assert era_of(state).keys() & {"history", "passes"} == {"history"}
    twin = resumed(job, manifests, state)
    assert twin.state_dict() == state
    fewer_ranks = replace(job, world=16)
    assert fewer_ranks.rest_of_epoch(resumed(fewer_ranks, manifests, state)) == fewer_ranks.rest_of_epoch(loader)
    assert change(twin, 1).state_dict() == change(loader, 1).state_dict()


@pytest.mark.parametrize(
    ("subsets", "keeps_list"),
    [
        ({name: SUBSETS[name] for name in ("web", "rare")} | {"new": seek("art", 1)}, True),
        (SUBSETS | {"art": sequential("art", 2) | {"shards": "more art"}}, False),
    ],
    ids=["other subsets", "more shards"],
)
def test_adapt_goes_on_alike_from_both_forms(manifests, eager_to_replay, monkeypatch, subsets, keeps_list):
    other = Job(subsets, JOB.settings | {"batch_size": 5}, world=48)

    def adapted():
        loader = resumed(other, manifests, change(JOB.loader(manifests)).state_dict(), adapt=True)
        loader.skip(3)
        state = loader.state_dict()
        return "history" in era_of(state), other.rest_of_epoch(resumed(other, manifests, state))

    from_list = adapted()
    monkeypatch.setattr(replaying, "LONGEST_REPLAY_MS", 0)
    has_list, expected = adapted()
    assert not has_list
    assert from_list == (keeps_list, expected)


def test_many_changes_end_in_packed_intervals_that_need_no_replay(manifests):
    job = Job({f"{number}": seek("huge") for number in range(4)}, JOB.settings, world=512)
    loader, states = job.loader(manifests), []
    for number in range(14):
        loader.skip(50)
        loader.reweight({"0": 1 + number % 3})
        states.append(loader.state_dict())
    assert ["history" in era_of(state) for state in (states[0], states[-1])] == [True, False]
    assert max(len(json.dumps(state)) for state in states) < 3 * 4 * 2048
    assert job.rest_of_epoch(resumed(job, manifests, states[-1])) == job.rest_of_epoch(loader)


def test_intervals_are_the_start_of_a_list_once_there_are_more_lanes(manifests, eager_to_replay):
    small = replace(JOB, world=1, workers=1)
    loader = change(resumed(JOB, manifests, change(small.loader(manifests), 3).state_dict(), adapt=True))
    state = loader.state_dict()
    assert era_of(state).keys() >= {"history", "passes"}
    assert JOB.rest_of_epoch(resumed(JOB, manifests, state)) == JOB.rest_of_epoch(loader)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda plans: plans.clear(), "is incomplete"),
        (lambda plans: plans.pop(0), "0 passes for 4 subsets"),
        (lambda plans: plans.pop(), "does not lead to the pass that subset 'art' had"),
        (lambda plans: plans[0].__setitem__(4, 0), "no run can have had"),  # lanes
        (lambda plans: plans[0][7].__setitem__(0, 9), "no run can have had"),  # successors
        (lambda plans: plans[1][12].__setitem__(0, 0.9), "no run can have had"),  # shares
        (lambda plans: plans[1][14].append([9, 1.0, 0.0]), "no run can have had"),  # caps
        (lambda plans: plans[1].__delitem__(slice(13, None)), "history"),
    ],
)
def test_a_damaged_list_is_refused(manifests, eager_to_replay, damage, reason):
    state = change(JOB.loader(manifests)).state_dict()
    era = era_of(state)
    damage(plans := unpack_json(era["history"]["plans"]))
    era["history"]["plans"] = pack_json(plans)
    with pytest.raises(shardmix.StateError, match=f"the state is corrupt: .*{reason}"):
        resumed(JOB, manifests, state | {"era": json.dumps(era)})
