"""A refused state names the one cause, and nothing that only follows from it."""

import pytest

import shardmix
from tests.support.rows import write_rows

pytestmark = pytest.mark.quick

STAGE = {"step": 5, "ramp": 2, "weights": {"a": 2}}
SCALES = {"base": 32, "min": 32, "max": 64}
PACK = {"by": "n", "length": 64}
BY_LENGTH = {"batching": "by_length", "length": "n", "batch_budget": 60}


def row(key, number):
    return {"n": 1 + number % 30, "cls": number % 3}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("differences")
    return {name: write_rows(folder, name, [60, 60], "parquet", row) for name in "abc"}


def refusal(shards, saved, present, **how):
    """The message for a state of the settings `saved`. The key `a` has those of the first subset."""

    def loader(a=(), **settings):
        subsets = {name: {"shards": shards[name]} for name in shards}
        subsets["a"] |= dict(a)
        return shardmix.Loader(shardmix.Mixer(subsets, 4, **settings))

    with pytest.raises(shardmix.StateError) as error:
        loader(**present).load_state_dict(loader(**saved).state_dict(), **how)
    return str(error.value)


@pytest.mark.parametrize(
    ("saved", "present", "cause"),
    [
        ({}, {"shuffle_window": 9}, "shuffle_window was not set and is now 9"),
        ({}, BY_LENGTH, "batching was mixed and is now by_length"),
        ({}, {"stop": "once"}, "stop was up_down and is now once"),
        ({}, {"stop": {"up_down": {"margin": 0.1}}}, "the settings of stop: up_down differ from the checkpoint's"),
        ({"scales": SCALES}, {"scales": SCALES | {"max": 96}}, "scales differs from the checkpoint's"),
        ({"scales": SCALES}, {}, "scales was set, and now is not"),
        ({}, {"pack": PACK}, "pack.length was not set and is now 64"),
        ({"pack": PACK}, {"pack": PACK | {"length": 32}}, "pack.length was 64 and is now 32"),
        ({"pack": PACK}, {"pack": PACK, "too_long": "drop"}, "too_long was error and is now drop"),
        ({}, {"a": {"weight": 2}}, "subset 'a' has another weight: it had 33.3333% of the draws and now has 50%"),
        ({}, {"a": {"weight": 0}}, "the state has subsets that the mix lacks: a"),
        ({}, {"schedule": [STAGE]}, "the number of stages in the schedule was 0 and is now 1"),
        (
            {"schedule": [STAGE]},
            {"schedule": [STAGE | {"step": 6}]},
            "the step of stage 1 of the schedule was 5 and is now 6",
        ),
        (
            {"schedule": [STAGE]},
            {"schedule": [STAGE | {"ramp": 3}]},
            "the ramp of stage 1 of the schedule was 2 and is now 3",
        ),
        (
            {"schedule": [STAGE]},
            {"schedule": [STAGE | {"weights": {"a": 3}}]},
            "in stage 1 of the schedule, subset 'a' has another weight: it had 50% of the draws and now has 60%",
        ),
        (
            {"temperature": 1},
            {"temperature": 1, "a": {"where": {"cls": 1}}},
            "subset 'a' had 120 samples and now has 40, since its selection differs from the checkpoint's",
        ),
        ({"a": {"where": {"cls": 1}}}, {"a": {"where": {"cls": 2}}}, "subset 'a' has another selection of samples"),
    ],
)
def test_the_one_cause_is_named(shards, saved, present, cause):
    message = refusal(shards, saved, present)
    assert message.partition(": ")[2].partition(". To ")[0] == cause


def test_a_split_that_shares_its_reads_names_its_batch_size(shards):
    def split(batch_size):
        return {"batching": "per_subset", "a": {"split_by": "cls", "batch_size": batch_size}}

    for how in ({}, {"adapt": True}):
        assert "had the batch_size 5 and now has 6" in refusal(shards, split(5), split(6), **how)


def test_adapt_tells_another_selection_from_other_shards(shards):
    selection = refusal(shards, {}, {"a": {"where": {"cls": 1}}}, adapt=True)
    assert "its selection differs" in selection and "shards" not in selection
    fewer = refusal(shards, {}, {"a": {"shards": shards["a"].replace("{000..001}", "000")}}, adapt=True)
    assert "not all among its present shards" in fewer and "selection" not in fewer
