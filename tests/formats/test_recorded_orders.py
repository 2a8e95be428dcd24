"""Orders that released versions gave, which saved states count on. A failure here means that the code has to change.

The records are never written again. Another order needs a new state version, with its own records beside these.
"""

import pytest

from tests.formats import internals, large, record, runs, small
from tests.formats.records import recorded, write_new

PLANS, STATES, STREAMS, RUNS, SAMPLERS = (recorded(kind, 2) for kind in ("plan", "state", "stream", "run", "sampler"))
PLANS_3, RUNS_3 = recorded("plan", 3), recorded("run", 3)

# Each constant that decides an order, with a plan that shows it.
DECIDING = {
    "SMALL_TABLE": "the smallest table",
    "LARGE_TABLE": "blocks by window",
    "STAIR_TABLE": "schedule, a long stair",
    "STAIRS": "schedule, fresh passes",
    "EVEN_SPAN": "per subset, even, drop_last",
    "SMALL_SUBSET": "subsets that are just sliced",
    "SMALL_SLICE": "subsets that are just sliced",
    "GROUP_SHARDS": "no sizes",
    "STRANDS": "sequential, all strands",
    "WINDOW_BYTES": "no sizes",
    "LARGEST_WINDOW": "the largest window",
    "USUAL_SAMPLE_BYTES": "no sizes",
    "USUAL_PACKING": "the size of a compressed shard",
    "_ROUNDS": "no sizes",
    "_ROTATION": "no sizes",
    "_SHARDS": "no sizes",
    "_BLOCKS": "no sizes",
    "_WINDOWS": "no sizes",
}
# Each of the others, with a plan that uses it and values that must give the same order.
HARMLESS = {
    "LONG_RUN": ("small subsets alone", [1, 2**30]),
    "_CELLS": ("a table by size", [1, 2**30]),
    "FEW_SUBSETS": ("a table by size", [0, 2**30]),
    "NEVER": ("per subset, once, synced", [2**45]),
    "SMALLEST_SHARE": ("the smallest table", [1e-9]),
}
# Constants that only size caches, choose the quicker of two ways to the same rows, or say which order new runs get.
NO_PART_OF_AN_ORDER = (
    *("_CACHED_ENTRIES", "_ENTRIES_OF_OVERHEAD", "_CACHED_CHAINS", "_POOLED_ITEMS"),
    *("_PLACEMENT_IN_PYTHON", "_STEP_IN_NUMPY", "_ROW_IN_NUMPY"),
    "ORDER_VERSION",
)
# The constants of Parquet, joins and order 3. Other values would give saved states other batches.
FIXED = {
    "MOST_CELLS": 2**16,
    "MIN_WINDOWS_TO_START_SMALL": 4,
    "LARGEST_SPLIT_WINDOW": 2**14,
    "GROUP_WINDOWS": 1024,
    "SCANNED_GROUP_WINDOWS": 64,
    "BLOCKS_FOR_EACH_FOOTER": 12,
    "BLOCKS_OF_ALL_LANES": 2048,
    "BLOCKS_OF_ALL_FULL_WINDOWS": 2**14,
    "FEWEST_BLOCKS_OF_A_LANE": 32,
    "MOST_BLOCKS_OF_A_LANE": 200,
    "RARE_BLOCKS_OF_ALL_LANES": 32,
    "MIN_BLOCK_SHARDS": 4,
    "MAX_JOINED_BLOCKS": 16,
    "_ENTRY_BYTES": 128,
    "_SIMILAR_COUNTS": 4,
    "_REGULAR_SHARE": 0.9,
    "UNCAPPED": 2**44,
    "FEW_CAPS": 16,
    "CAP_STAIR_GROWTH": 0.25,
    "CAP_STAIR_TABLE": 2**17,
    "CAP_STAIR_PICKS_OF_A_SUBSET": 16,
}

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


@pytest.fixture(autouse=True)
def order_2(monkeypatch):
    internals.start_runs_in_order(monkeypatch, 2)


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    return small.write_tars(tmp_path_factory.mktemp("tars"))


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return runs.write_shards(tmp_path_factory.mktemp("shards"))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_over_thousands_of_shards_and_lanes_delivers_the_same_batches(name, shards, monkeypatch):
    internals.learn_once_of_linked_shards(monkeypatch)
    assert runs.RUNS[name].outcome(shards, RUNS[name]["states"]) == RUNS[name]["expected"]


@pytest.mark.parametrize("name", RUNS_3)
def test_a_run_of_order_3_delivers_the_same_batches(name, shards, monkeypatch):
    internals.start_runs_in_order(monkeypatch, 3)
    internals.learn_once_of_linked_shards(monkeypatch)
    assert runs.RUNS_OF_ORDER_3[name].outcome(shards, RUNS_3[name]["states"]) == RUNS_3[name]["expected"]


@pytest.mark.parametrize("name", PLANS_3)
def test_a_large_mix_has_the_same_plan_in_order_3(name, manifests, monkeypatch):
    internals.start_runs_in_order(monkeypatch, 3)
    assert large.PLANS_OF_ORDER_3[name].outcome(manifests) == PLANS_3[name]["expected"]


@pytest.mark.parametrize("name", PLANS)
def test_a_large_mix_has_the_same_plan(name, manifests):
    assert large.PLANS[name].outcome(manifests) == PLANS[name]["expected"]


@pytest.mark.parametrize("name", STATES)
def test_a_large_state_goes_on_with_the_same_plan(name, manifests):
    assert large.RESUMES[name].outcome(manifests, STATES[name]["state"]) == STATES[name]["expected"]


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_delivers_the_same_batches(name, tars, tmp_path):
    assert small.STREAMS[name].outcome(tars, tmp_path, STREAMS[name]["state"]) == STREAMS[name]["expected"]


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.quick
def test_a_sampler_gives_the_same_indices(name):
    assert small.sampled(small.SAMPLERS[name]()) == SAMPLERS[name]["expected"]


@pytest.mark.parametrize("direction", ["lower", "higher"])
@pytest.mark.parametrize("constant", DECIDING)
def test_a_change_of_a_deciding_constant_is_noticed(constant, direction, manifests, monkeypatch):
    value, name = internals.constants()[constant], DECIDING[constant]
    change = max(1, value // 4)
    internals.set_constant(monkeypatch, constant, value - change if direction == "lower" else value + change)
    assert large.PLANS[name].outcome(manifests) != PLANS[name]["expected"]


@pytest.mark.parametrize("constant", HARMLESS)
def test_the_other_constants_leave_the_order_alone(constant, manifests, monkeypatch):
    name, values = HARMLESS[constant]
    for value in values:
        internals.set_constant(monkeypatch, constant, value)
        assert large.PLANS[name].outcome(manifests) == PLANS[name]["expected"]


def test_each_constant_is_listed_and_the_fixed_ones_have_their_values():
    constants = internals.constants()
    assert sorted(constants) == sorted([*DECIDING, *HARMLESS, *NO_PART_OF_AN_ORDER, *FIXED])
    assert {name: constants[name] for name in FIXED} == FIXED


def test_each_case_has_a_record():
    assert PLANS.keys() == large.PLANS.keys()
    assert STATES.keys() == large.RESUMES.keys()
    assert STREAMS.keys() == small.STREAMS.keys()
    assert RUNS.keys() == runs.RUNS.keys()
    assert PLANS_3.keys() == large.PLANS_OF_ORDER_3.keys()
    assert RUNS_3.keys() == runs.RUNS_OF_ORDER_3.keys()
    assert SAMPLERS.keys() == small.SAMPLERS.keys()


def test_records_are_never_overwritten(tmp_path):
    path = tmp_path / "orders-v1.json"
    path.write_text("[]")
    with pytest.raises(SystemExit, match="never written again"):
        record.main(path)
    with pytest.raises(FileExistsError):
        write_new(path, [{}])
    assert path.read_text() == "[]"
