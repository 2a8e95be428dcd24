"""Stops and schedules in tokens or samples. The amounts are counted here from the batches that arrive."""

import itertools
import json
import os

import pytest

import shardmix
from shardmix.cli.plan import command as plan_command
from shardmix.config.model import checked
from shardmix.config.rules import Stage, Stop
from shardmix.mixture import replaying
from shardmix.samplers.mixing import StratifiedSubsetsBatchSampler
from tests.support.data import write_config
from tests.support.rows import write_rows
from tests.support.token_files import write_bare
from tests.support.tokens import document

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")

TO_MATH = {"weights": {"web": 0, "math": 1}}
RUN = {"pack": 16, "stop": {"tokens": "2k"}, "schedule": [{"tokens": "1.2k", **TO_MATH}]}
OF_SAMPLES = {"pack": None, "schedule": ()}


@pytest.fixture(scope="module")
def subsets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("amounts")
    return {
        "web": {"shards": write_rows(folder, "web", [150, 151], "parquet", document), "weight": 1},
        "math": {"shards": write_rows(folder, "math", [23], "parquet", document), "weight": 0},
    }


@pytest.fixture
def job(subsets):
    def start(world=1, batch_size=2, resume=None, adapt=False, rank=0, history=None, of=(), **settings):
        chosen = {name: subset | dict(of).get(name, {}) for name, subset in subsets.items()}
        mix = shardmix.Mixer(chosen, batch_size, rank=rank, world_size=world, **RUN | settings)
        loader = shardmix.Loader(mix, history=history)
        if resume:
            loader.load_state_dict(json.loads(json.dumps(resume.state_dict())), adapt=adapt)
        return loader

    return start


def steps(loader, count=None):
    """The first letter of each step's subset."""
    return "".join(batch["__subset__"][0][0] for batch in itertools.islice(loader, count))


def totals(loader, unit="tokens"):
    return {name: given[unit] for name, given in loader.progress().items()}


@pytest.mark.parametrize(
    ("written", "amount"),
    [("300B", 3 * 10**11), ("1.5T", 15 * 10**11), ("3e11", 3 * 10**11), (3e11, 3 * 10**11), ("2k", 2000),
     ("4.1 M", 4_100_000), ("8.2b", 8_200_000_000), ("1_000k", 10**6), (".5K", 500), (17, 17)],
)  # fmt: skip
def test_amounts_are_powers_of_ten(written, amount):
    assert checked(Stop, {"tokens": written}).amount == checked(Stop, {"samples": written}).amount == amount
    stage = checked(Stage, {"tokens": written, "ramp": written, "weights": {}})
    assert (stage.start, stage.ramp) == (amount, amount)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": {"tokens": "3G"}}, "The letters are k, M, B and T"),
        ({"stop": {"tokens": "1,5T"}}, "ambiguous"),
        ({"stop": {"tokens": "1.0005k"}}, "stop.tokens: should be a valid integer"),
        ({"stop": {"tokens": 0}}, "greater than or equal to 1"),
        ({"stop": {"tokens": "2000T"}}, "less than or equal"),
        ({"stop": "tokens"}, "say how many tokens"),
        ({"pack": None}, "stop can go by tokens only with pack.*Set pack"),
        ({"stop": {"samples": 5}}, "Write it in tokens, of which a row has 16"),
        ({"pack": None, "batching": "by_length", "length": "tokens", "batch_budget": 999}, "by_length.*in steps"),
        ({"schedule": [TO_MATH]}, "one of step, tokens and samples"),
        ({"schedule": [{"step": 1, "tokens": 1, **TO_MATH}]}, "one of step, tokens and samples"),
        ({"schedule": [{"step": 1, **TO_MATH}, {"tokens": 99, **TO_MATH}]}, "Write all in one unit"),
        ({"schedule": [{"tokens": 9, "ramp": "1k", **TO_MATH}, {"tokens": "1k", **TO_MATH}]}, "at 1,000 tokens must"),
        ({"schedule": [{"tokens": 99, "ramp": 20, **TO_MATH}]}, "counts tokens too"),
        ({"batching": "per_subset"}, "batches of one size. Set drop_last"),
        ({"batching": "per_subset", "drop_last": True, "of": {"web": {"batch_size": 3}}}, "the same batch_size"),
        (
            {"pack": None, "stop": "never", "schedule": [{"samples": 9, **TO_MATH}]}
            | {"scales": {"base": 64, "min": 32, "max": 96}},
            "Use resize in place of scales",
        ),
        (
            {**OF_SAMPLES, "stop": {"samples": 9}}
            | {"scales": {"base": 64, "min": 32, "max": 96, "updates": [{"epoch": 1, "min": 64}]}},
            "scales.updates go by epochs",
        ),
        ({"schedule": (), "stop": {"tokens": "1M"}, "of": {"web": {"max_passes": 1}}}, r"has 3,\d{3} tokens, short of"),
    ],
)
def test_what_cannot_be_planned_exactly_is_refused(job, settings, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        job(**settings)


def test_samplers_and_shared_reads_refuse_amounts(tmp_path):
    with pytest.raises(shardmix.ConfigError, match="stop: samples is for streams"):
        StratifiedSubsetsBatchSampler(2, [0, 1] * 9, stop={"samples": 8})
    shards = write_rows(tmp_path, "a", [400], "parquet", lambda key, number: {"id": key, "side": number % 2})
    split = {"a": {"shards": shards, "split_by": "side"}}
    settings = {"batching": "per_subset", "drop_last": True}
    with pytest.raises(shardmix.ConfigError, match="share_reads: false"):
        shardmix.Mixer(split, 4, schedule=[{"samples": 40, "weights": {}}], **settings)
    assert len(list(shardmix.Mixer(split, 4, stop={"samples": 40}, **settings).samples())) == 40


def test_the_run_ends_with_the_step_that_reaches_the_amount(job):
    ranks = [job(3, rank=rank) for rank in range(3)]
    assert [len(loader) for loader in ranks] == [21] * 3  # of 96 tokens
    found = list(zip(*ranks, strict=True))
    assert sum(batch["input_ids"].numel() for step in found for batch in step) == 2016
    assert "".join(step[2]["__subset__"][0][0] for step in found) == "w" * 13 + "m" * 8
    assert totals(ranks[0]) == {"web": 13 * 96, "math": 8 * 96}
    in_steps = job(3, stop={"steps": 21}, schedule=[{"step": 13, **TO_MATH}])
    assert [batch["__key__"] for batch in in_steps] == [step[0]["__key__"] for step in found]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repeats": 3},
        {"batching": "per_subset", "of": {"math": {"batch_size": 5, "weight": 2}}},
        {"batching": "per_subset", "sync_ranks": True, "repeats": 2, "of": {"math": {"batch_size": 9, "weight": 1}}},
        {"batching": "per_subset", "drop_last": True, "of": {"math": {"batch_size": 9, "weight": 1, "max_passes": 2}}},
        {"scales": {"base": 64, "min": 32, "max": 96}},
    ],
)
def test_a_stop_counts_batches_of_any_size_through_changes(job, settings):
    settings = {**OF_SAMPLES, "stop": {"samples": 333}, "fields": ["id"], **settings}

    def sizes(ranks, count=None):
        return [sum(len(batch["id"]) for batch in step) for step in itertools.islice(zip(*ranks, strict=True), count)]

    first = [job(2, 4, rank=rank, **settings) for rank in range(2)]
    planned = first[0].dataset.plan()
    whole = sizes([job(2, 4, rank=rank, **settings) for rank in range(2)])
    assert sum(whole[:-1]) < 333 <= sum(whole) == sum(given["samples"] for given in planned["run"].values())
    assert len(whole) == len(first[0]) == planned["steps_per_rank"]

    found = sizes(first, 4)
    for loader in first:
        loader.reweight({"math": 3})
    found += sizes(first, 3)
    found += sizes([job(3, 3, first[0], adapt=True, rank=rank, **settings) for rank in range(3)])
    assert sum(found[:-1]) < 333 <= sum(found)


@pytest.mark.parametrize(
    ("stop", "world", "batch_size"),
    [(RUN["stop"], 1, 1), (RUN["stop"], 5, 4), ("total", 4, 1), ("up_down", 2, 3), ({"steps": 7}, 2, 3)],
    ids=str,
)
def test_a_stage_keeps_its_place_under_adapt(job, stop, world, batch_size):
    first = job(2, stop=stop)
    first.skip(10)
    second = job(world, batch_size, first, adapt=True, stop=stop)
    second.skip(1)
    third = job(world, batch_size, second, stop=stop)
    step = world * batch_size * 16
    on_web = -(-(1200 - 640) // step) - 1
    found = steps(itertools.chain.from_iterable(itertools.repeat(third, 20)), on_web + 2)
    assert found == "w" * on_web + "mm"


@pytest.mark.parametrize("world", [1, 3])
def test_a_plain_resume_on_other_ranks_has_the_same_batches_and_end(job, world):
    whole = [batch["__key__"] for step in zip(job(2), job(2, rank=1)) for batch in step]
    first = job(2)
    first.skip(10)
    ranks = [job(world, resume=first, rank=rank) for rank in range(world)]
    rest = [batch["__key__"] for step in zip(*ranks, strict=True) for batch in step]
    assert rest[:43] == whole[20:63] and len(rest) == -(-43 // world) * world
    assert list(job(2, resume=ranks[0])) == []


def test_a_stage_counts_short_batches_and_lost_steps_of_earlier_epochs(job):
    loader = job(2, 4, **OF_SAMPLES | {"stop": "down", "schedule": [{"samples": 1000, "weights": {"math": 0.01}}]})
    assert sum(len(list(loader)) for _ in range(3)) == 3 * 38  # the last step of each has 5 samples
    assert totals(loader, "samples") == {"web": 903, "math": 0}
    assert loader.dataset.plan()["schedule"][1]["samples"] == 1000
    state = loader._current()
    assert state.step_at(1000) - state.step == 13  # and not the 11 that whole steps would give


def test_a_ramp_goes_on_from_the_share_that_it_has_reached(job):
    ramp = {"pack": None, "stop": {"samples": 20_480}, "draws": "even", "fields": ["id"]}
    ramp["schedule"] = [{"samples": 1024, "ramp": 8192, **TO_MATH}]
    first = job(8, 64, **ramp)
    first.skip(10)
    shares = [batch["__subset__"].count("math") / 128 for batch in job(1, 128, first, adapt=True, **ramp)]
    assert len(shares) == 120 and shares[:4] == pytest.approx([17 / 32] * 4, abs=0.01)
    assert shares[31] < 1 and set(shares[32:]) == {1}


def test_a_schedule_in_steps_moves_with_a_stop_in_tokens_and_may_be_rewritten(job):
    in_steps = {"schedule": [{"step": 20, **TO_MATH}]}
    first = job(2, **in_steps)
    first.skip(10)
    second = job(1, resume=first, adapt=True, lanes=1, **in_steps)
    with pytest.raises(shardmix.StateError, match="the unit of the schedule was step and is now tokens"):
        job(1, resume=second)
    assert steps(job(1, resume=second, adapt=True)) == "w" * 18 + "m" * 25
    assert steps(second) == "w" * 20 + "m" * 23


def test_reweight_takes_the_place_of_the_stages_ahead_and_keeps_the_end(job):
    early, late = job(2), job(2)
    early.skip(18)
    late.skip(19)
    for loader in (early, late):
        loader.reweight({"math": 1e-4})
    assert (steps(job(2, resume=early)), steps(job(2, resume=late))) == ("w" * 14, "m" * 13)


@pytest.mark.parametrize("unit", ["tokens", "samples"])
def test_a_list_of_changes_and_a_history_replay_the_stages(job, tmp_path, monkeypatch, unit):
    monkeypatch.setattr(replaying, "_bytes_of_passes", lambda passes: 10**9 * bool(list(passes)))
    row = 16 if unit == "tokens" else 1
    settings = {"stop": {unit: 130 * row}, "schedule": [{unit: 30 * row, "ramp": 40 * row, **TO_MATH}]}
    settings |= {"pack": 16 if unit == "tokens" else None, "history": tmp_path / "history.jsonl"}
    loader, batches = None, []
    for batch_size in (2, 3, 4):
        loader = job(1, batch_size, loader, adapt=True, **settings)
        batches += itertools.islice(loader, 8)
    assert "history" in json.loads(loader.state_dict()["era"])
    resumed = job(1, 4, loader, **settings)
    rest = list(resumed)
    assert [batch["__key__"] for batch in rest] == [batch["__key__"] for batch in loader] and len(rest) == 15
    had = [str(batch["__key__"]) for batch in batches + rest]
    for key in ("math-000.parquet:3", "math-000.parquet:12"):
        expected = [step for step, keys in enumerate(had) if f"'{key}'" in keys]
        assert resumed.steps_of("math", key) == expected != []


def test_tokens_count_on_through_after_with_longer_rows(job, tmp_path):
    first = job(2)
    first.skip(10)
    first.save_used(tmp_path / "first.used")
    longer = job(1, pack=40, after=tmp_path / "first.used")
    assert len(longer) == 17 and longer.dataset.plan()["schedule"][1]["step"] == 17
    assert steps(longer, 3) == "www"
    longer = job(1, 1, longer, adapt=True, pack=40, after=tmp_path / "first.used")
    assert steps(longer) == "w" * 8 + "m" * 20 and totals(longer) == {"web": 1200, "math": 800}

    longer.save_used(tmp_path / "second.used")
    with pytest.raises(shardmix.ConfigError, match=r"has had 2,000 tokens, so stop: \{tokens: 2_000\} is reached"):
        job(after=tmp_path / "second.used")
    assert len(job(after=tmp_path / "second.used", stop={"steps": 100})) == 100


def test_a_run_that_has_ended_gives_nothing_until_its_stop_is_raised(job):
    loader = job(4)
    lengths = [len(loader) for epoch in range(1, 4) for _ in (loader.set_epoch(epoch), loader)[1]]
    assert lengths == [16] * 16 and (loader.epoch, len(loader)) == (1, 16)
    for resumed in (job(3, resume=loader), job(3, 5, loader, adapt=True), job(1, 1, loader, True, stop={"tokens": 9})):
        assert (list(resumed), resumed.epoch, sum(totals(resumed).values())) == ([], 1, 2048)
    with pytest.raises(shardmix.StateError, match=r"stop was tokens 2000 and is now tokens 3000.*adapt=True"):
        job(4, resume=loader, stop={"tokens": "3k"})
    longer = job(4, resume=loader, adapt=True, stop={"tokens": "3k"})
    assert (longer.epoch, len(longer), steps(longer)) == (0, 24, "m" * 8)
    loader.set_epoch(0)
    assert steps(loader) == "w" * 10 + "m" * 6


def test_no_loop_or_call_waits_for_a_second_epoch(job, monkeypatch):
    loader = job(4)
    for epoch in range(2):  # a loop that cuts its epochs short goes on where it was
        loader.set_epoch(epoch)
        assert steps(loader, 6) == ["wwwwww", "wwwwmm"][epoch]
    mix = loader.dataset
    with pytest.raises(shardmix.ConfigError, match=r"the only one\. To change weights from the next step"):
        mix.set_weights({"math": 1})
    loader.skip(1000)
    assert sum(totals(loader).values()) == 2048
    monkeypatch.setattr("shardmix.torch.loader._MOST_EMPTY_ITERATIONS", 5)
    with pytest.raises(shardmix.ConfigError, match="iterated again and again"):
        list(itertools.chain.from_iterable(itertools.repeat(loader)))

    assert len(list(shardmix.get_data_loader(mix, num_iters=100))) == 16
    with pytest.raises(shardmix.ConfigError, match="nothing comes after epoch 0"):
        shardmix.get_data_loader(mix, num_epochs=2)
    mix.set_epoch(1)
    with pytest.raises(shardmix.ConfigError, match="nothing comes after epoch 0"):
        list(mix)


def test_the_holdout_gives_each_sample_once(job):
    loader = job(holdout=0.2)
    plan = loader.dataset.holdout().plan()
    assert plan["stop"] == "once" and [row["repeats"] for row in plan["subsets"]] == [1, 1]


def test_the_plan_shows_the_whole_run_through_its_schedule_and_caps(subsets, tmp_path, capsys):
    chosen = subsets | {"math": subsets["math"] | {"max_passes": 1.5}}
    config = RUN | {"batch_size": 2, "schedule": [{"tokens": 600, "ramp": 320, "weights": {"math": 2}}]}
    path = write_config(tmp_path / "run.yaml", subsets=chosen, **config)
    loader = shardmix.Loader(shardmix.Mixer.from_config(path))
    plan = loader.dataset.plan()
    rows = [name for batch in itertools.islice(loader, 30) for name in batch["__subset__"]]
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    rows += [name for batch in loader for name in batch["__subset__"]]
    for row in plan["subsets"]:
        given = plan["run"][row["name"]]
        count = rows.count(row["name"])
        assert (given["tokens"], given["passes"]) == (16 * count, pytest.approx(count / row["size"]))
    assert plan["run"] == loader.progress() and 1.4 < plan["run"]["math"]["passes"] <= 1.5
    assert [(stage["tokens"], stage["step"]) for stage in plan["schedule"][::17]] == [(0, 0), (920, 29)]

    plan_command(str(path), state=str(tmp_path / "state.json"))
    table = capsys.readouterr().out.partition("in the whole run")[2].split()
    assert table[3:5] == ["math", f"{16 * rows.count('math')}"] and table[11:14] == ["all", "subsets", "2,016"]
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    for options in ({"state": str(tmp_path / "state.json")}, {"step": 63}, {"step": 500}):
        with pytest.raises(shardmix.ConfigError, match="the run has no more steps"):
            plan_command(str(path), **options)


def test_a_run_of_30_trillion_tokens_ends_in_its_place(tmp_path):
    os.truncate(write_bare(tmp_path / "0.bin", [[7] * 2**14]), 2**41)  # a sparse file of 2**40 tokens
    for number in range(1, 24):
        os.link(tmp_path / "0.bin", tmp_path / f"{number}.bin")
    subsets = {
        "web": {"shards": f"{tmp_path}/{{1..23}}.bin", "dtype": "uint16", "weight": 99},
        "math": {"shards": f"{tmp_path}/0.bin", "dtype": "uint16", "weight": 1, "max_passes": 2},
    }
    settings = {"pack": {"length": 2048, "fit": "cut"}, "stop": {"tokens": "30T"}, "rank": 0}
    settings["schedule"] = [{"tokens": "27T", "weights": {"web": 0.1}}]
    first = shardmix.Loader(shardmix.Mixer(subsets, 8, world_size=256, **settings))
    planned = first.dataset.plan()["run"]
    assert (len(first), planned["math"]["passes"]) == (7_152_558, 2)
    assert planned["web"]["tokens"] == 7_152_558 * 2**22 - 2**41
    first.skip(6_000_000)

    second = shardmix.Loader(shardmix.Mixer(subsets, 16, world_size=64, **settings))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())), adapt=True)
    second.skip(-(-(27 * 10**12 - 6_000_000 * 2**22) // 2**21) - 1)
    before, after = (batch["__subset__"].count("math") for batch in itertools.islice(second, 2))
    assert before < 3 < 11 < after
    second.skip(10**9)
    assert 0 <= sum(totals(second).values()) - 30 * 10**12 < 2**21 and totals(second)["math"] == 2**41
