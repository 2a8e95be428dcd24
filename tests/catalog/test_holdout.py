"""No sample is both trained on and held out, and none changes its side."""

import itertools
import json
import os
import pickle
import shutil
from decimal import Decimal

import numpy as np
import pytest

import shardmix
from shardmix import ConfigError, Loader, Mixer
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.holdout import held_by_runs, held_by_value, shard_name
from shardmix.cli import plan, run
from shardmix.util.arrays import starts_of
from tests.support.data import all_keys, flat, index, write_config, write_linked, write_subset
from tests.support.rows import usual_row, write_file, write_rows
from tests.support.tokens import document

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


def keys_in(mix):
    """Return the keys that a mix under `stop: once` gives, of which none may come twice."""
    keys = [sample["__key__"] for sample in mix.samples() if not sample["__pad__"]]
    assert len(set(keys)) == len(keys)
    return set(keys)


def sides(subsets, **settings):
    mix = Mixer(subsets, 32, stop="once", **settings)
    trained, held = keys_in(mix), keys_in(mix.holdout())
    assert trained and held and not trained & held
    assert mix.plan()["held_out"] == len(held)
    return trained, held


def rows(folder, name, counts, kind="parquet", row=usual_row, **subset):
    return {"shards": write_rows(folder, name, counts, kind, row), "key": "id", **subset}


def numbers_of(runs):
    return runs.at(np.arange(runs.size))


def test_the_choice_is_the_recorded_one():
    """Users' runs rest on these. They must never be recorded again."""
    runs = held_by_runs(["00000", "wiki", "é"], starts_of([10_000, 100, 3_000_000]), 0.011)
    assert runs.firsts[:6].tolist() == [2226, 8437, 10045, 10084, 25458, 85867]
    assert runs.stops[:6].tolist() == [2265, 8476, 10046, 10085, 26482, 86891]
    assert (len(runs.firsts), runs.size, int(runs.firsts.sum())) == (36, 32846, 45485033)

    def held_among(form):
        return np.flatnonzero(held_by_value(list(map(form, range(100))), 0.1)).tolist()

    assert held_among(int) == [12, 14, 17, 21, 26, 36, 37, 42, 46, 70, 78, 80, 88, 92, 95]
    assert held_among("scene-é{}".format) == [3, 5, 9, 22, 28, 51, 63, 73]
    assert held_among(lambda n: n + 0.25) == [0, 6, 7, 10, 20, 25, 30, 40, 47, 50, 54, 63, 93, 94, 98]


def test_runs_are_short_fair_and_nested():
    counts = np.tile([0, 1, 7, 128, 300, 50_000], 200)
    names, starts = list(map(str, range(len(counts)))), starts_of(counts)
    small, large = (held_by_runs(names, starts, fraction) for fraction in (0.001, 0.05))
    assert large.contains(numbers_of(small)).all()
    assert np.diff(small.starts).max() == 196
    by_shard = np.diff(large.count_below(starts))
    # A shard is off by less than a run, and a little more where its runs differ in length.
    assert (np.abs(by_shard - 0.05 * counts) <= np.where(counts <= 256, 1, 4 + counts / 256)).all()
    assert small.size / counts.sum() == pytest.approx(0.001, rel=0.3)

    # No place in a shard is favoured, since data is often sorted.
    many = held_by_runs(list(map(str, range(4000))), starts_of([1000] * 4000), 0.01)
    assert np.bincount(numbers_of(many) % 1000 // 100) == pytest.approx(4000, rel=0.1)
    assert np.diff(held_by_runs(["a"], starts_of([10**9]), 0.001).starts).max() <= 1024


def test_a_value_has_one_side_however_it_is_stored():
    forms = [int, float, str, Decimal, "{:03}".format, "{}.0".format, lambda n: Decimal(f"{n}.00")]
    found = {tuple(held_by_value([form(n) for n in range(200)], 0.3).tolist()) for form in forms}
    assert len(found) == 1 and 40 < sum(found.pop()) < 80
    for fraction in np.arange(0.05, 1, 0.05):
        assert len(set(held_by_value([0.5, "0.50", Decimal("0.500")], fraction).tolist())) == 1
        assert len(set(held_by_value([True, "true"], fraction).tolist())) == 1


def test_a_shard_keeps_its_name_wherever_it_lies():
    addresses = [
        "/data/c4.001.jsonl",
        "s3://bucket/other/c4.001.json.gz",
        "s3://bucket/c4.001.parquet?versionId=3",
        "https://user:secret@host/c4%2E001.tar?X-Amz-Signature=a/b",
        "pipe:curl -s -H 'Token: secret' 'https://host/c4.001.tgz?sig=1' | cat",
        "zip://c4.001.tar::s3://bucket/all.zip",
        "simplecache::s3://bucket/c4.001.tar.zst",
    ]
    assert set(map(shard_name, addresses)) == {"c4.001"}


def test_neither_seed_nor_place_nor_format_nor_added_shards_change_a_side(tmp_path, server):
    write_subset(tmp_path / "first", "a", [300, 0, 41])
    trained, held = sides({"s": tmp_path / "first"}, holdout=0.1)
    assert sorted(trained | held) == all_keys("a", 341) and 30 <= len(held) <= 38

    shutil.copytree(tmp_path / "first", tmp_path / "moved")
    signed = [f"{server.url}/moved/a-00{shard}.tar?X-Amz-Signature=1" for shard in (2, 0)]
    piped = [f"pipe:cat {tmp_path}/moved/a-00{shard}.tar" for shard in (0, 2)]
    as_rows = [rows(tmp_path / kind, "a", [300, 0, 41], kind) for kind in ("parquet", "jsonl.zst")]
    for subset in (signed, piped, *as_rows):
        assert sides({"other": subset}, holdout="10%", seed=5) == (trained, held)

    write_subset(tmp_path / "moved", "_more", [50])
    more = [f"{tmp_path}/moved/_more-000.tar", f"{tmp_path}/moved/a-*.tar"]
    assert {key for key in sides({"s": more}, holdout=0.1)[1] if key[0] == "a"} == held


@pytest.mark.parametrize("holdout", [0.2, {"fraction": 0.2, "by": "score"}])
@pytest.mark.parametrize("batching", ["mixed", "per_subset"])
def test_it_divides_a_selection(tmp_path, holdout, batching):
    subset = rows(tmp_path, "a", [200, 100])
    _, all_held = sides({"s": subset}, holdout=holdout)
    selective = subset | {"where": {"score": {"min": 0.5}}, "split_by": "cls"}
    trained, held = sides({"s": selective}, holdout=holdout, batching=batching)
    assert sorted(trained | held) == all_keys("a", 300)[50:] and held == all_held - set(all_keys("a", 50))

    mix = Mixer({"s": selective}, 8, stop="once", holdout=holdout, batching=batching)
    by_class = [sum(int(key[2:]) % 3 == value for key in held) for value in range(3)]
    assert [row["held_out"] for row in mix.plan()["subsets"]] == by_class
    mix.update_indices("s", range(100))
    assert keys_in(mix) == trained & set(all_keys("a", 100)) and keys_in(mix.holdout()) == held
    with pytest.raises(ConfigError, match="all the listed samples of subset 's' are held out"):
        mix.update_indices("s", sorted(held))


@pytest.mark.parametrize(
    "settings",
    [{"pack": 16, "batch_size": 2}, {"batching": "by_length", "length": "tokens", "batch_budget": 400}],
    ids=["packed", "by length"],
)
def test_it_is_taken_before_rows_and_buckets(tmp_path, settings):
    subsets = {"s": rows(tmp_path, "a", [150, 60], row=document, fields=["input_ids"])}
    mix = Mixer(subsets, holdout=0.2, stop="once", **settings)
    found = [set(np.hstack([key for batch in side for key in batch["__key__"]])) for side in (mix, mix.holdout())]
    assert tuple(found) == sides(subsets, holdout=0.2)


def test_all_entries_of_an_expanded_sample_have_its_side(tmp_path):
    subset = rows(tmp_path, "a", [40, 30], row=lambda key, number: {"id": key, "count": 1 + number % 3})
    mix = Mixer({"s": subset | {"expand": "count"}}, 8, stop="once", holdout=0.2)
    for side, keys in zip((mix, mix.holdout()), sides({"s": subset}, holdout=0.2)):
        found = [(sample["__key__"], sample["__entry__"]) for sample in side.samples() if not sample["__pad__"]]
        assert sorted(found) == [(key, entry) for key in sorted(keys) for entry in range(1 + int(key[2:]) % 3)]


def test_equal_values_stay_on_one_side_across_subsets_and_joins(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared, "LARGE", 1)

    def with_scene(form):
        return lambda key, number: {"id": key, "scene": form(number % 40)}

    scenes = rows(tmp_path, "c", [90], row=with_scene(float))
    subsets = {
        "a": {"shards": write_subset(tmp_path, "a", [70, 50], lambda _, number: {"scene": b"%d" % (number % 40)})},
        "b": rows(tmp_path, "b", [100], "jsonl", with_scene("{:03}".format)),
        "c": rows(tmp_path / "c", "c", [30, 60], join={"meta": scenes}),
    }
    subsets["c"]["holdout"] = {"fraction": 0.25, "by": "meta.scene"}
    for _ in ("gathered", "from the cache"):
        trained, held = sides(subsets, holdout={"fraction": 0.25, "by": "scene"})
        assert len(trained | held) == 310 and {key[0] for key in held} == set("abc")
        assert not {int(key[2:]) % 40 for key in trained} & {int(key[2:]) % 40 for key in held}

    subsets["b"]["holdout"] = {"fraction": 0.5, "by": "scene"}
    with pytest.raises(ConfigError, match="'a' and 'b' hold out different fractions by scene"):
        Mixer(subsets, holdout={"fraction": 0.25, "by": "scene"})


def test_a_sample_without_the_value_has_no_side(tmp_path):
    subset = rows(tmp_path, "a", [100], row=lambda key, number: {"id": key, "scene": number if number > 4 else None})
    holdout = {"fraction": 0.3, "by": "scene"}
    with pytest.raises(ConfigError, match=r"5 of 100 samples .* set where: {scene: {missing: drop}}"):
        Mixer({"s": subset}, holdout=holdout)
    trained, held = sides({"s": subset | {"where": {"scene": {"missing": "drop"}}}}, holdout=holdout)
    assert sorted(trained | held) == all_keys("a", 100)[5:]
    assert sides({"s": subset}, holdout=holdout, on_error="substitute") == (trained, held)


def field_count_and_id(sample):
    return f"{len(sample)} {sample['id']}"


def test_the_held_out_mix_cannot_change_the_values_of_a_function(tmp_path):
    subsets = {"s": rows(tmp_path, "a", [60], values={"group": field_count_and_id})}
    holdout = {"fraction": 0.3, "by": "group"}
    trained, held = sides(subsets, holdout=holdout)
    assert len(trained) + len(held) == 60
    mix = Mixer(subsets, holdout=holdout)
    assert {sample["__key__"] for sample in mix.holdout(fields=["id"]).samples()} == set(held)
    rows(tmp_path, "a", [70])
    with pytest.raises(ConfigError, match="other samples would be held out than in the training mix"):
        mix.holdout()


def test_the_index_has_the_value(tmp_path, server):
    holdout = {"fraction": 0.5, "by": "txt"}
    index(write_config(tmp_path / "mix.json", subsets={"s": write_subset(tmp_path, "a", [20, 20])}, holdout=holdout))
    mix = Mixer({"s": f"{server.url}/_shardmix/index.json"}, holdout=holdout)
    assert mix.plan()["held_out"] and not [path for path, *_ in server.shard_log() if path.endswith("001.tar")]


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_a_substitute_is_from_the_same_side(tmp_path, access):
    shards = write_subset(tmp_path, "a", [200], lambda key, number: {"txt": b"\xff" if number % 4 == 1 else b"fine"})
    subsets = {"s": {"shards": shards, "access": access}}
    mix = Mixer(subsets, 16, holdout=0.4, decode=True, on_error="substitute")
    for side, allowed in zip((mix, mix.holdout(stop="total")), sides(subsets, holdout=0.4)):
        samples = list(side.samples())
        assert any(sample["__substituted__"] for sample in samples)
        assert {sample["__key__"] for sample in samples} <= allowed


def test_no_subset_trains_on_what_another_holds_out_of_the_same_shard(tmp_path):
    subset = rows(tmp_path / "data", "a", [100, 100])
    _, held = sides({"one": subset}, holdout=0.2)
    twice = Mixer({"one": subset, "two": subset}, 8, stop="once", holdout=0.2)
    assert not held & set(flat(twice)) and set(flat(twice.holdout())) == held

    os.symlink(tmp_path / "data", tmp_path / "link")
    linked = {"shards": tmp_path / "link/a-001.parquet", "key": "id"}
    leak = r"a-001.parquet: it would train on samples that subset '(one|two)' holds out of the same shard"
    for holdout in (0, 0.1, {"fraction": 0.2, "by": "id"}):
        with pytest.raises(ConfigError, match=leak):
            Mixer({"one": subset, "two": linked | {"holdout": holdout}}, holdout=0.2)

    later = Mixer({"one": subset | {"holdout": 0.2}, "two": linked | {"weight": 0}})
    for _ in range(2):
        with pytest.raises(ConfigError, match=leak):
            later.set_weights({"one": 0, "two": 1})

    # Other samples of the shard, and other shards of that name and count, are free.
    apart = {"one": subset | {"where": {"cls": 0}, "holdout": 0.2}, "two": linked | {"where": {"cls": 1}}}
    assert sides(apart)[1] == {key for key in held if int(key[2:]) % 3 == 0}
    namesake = write_file(tmp_path / "other/a-001.parquet", [usual_row(f"b{number}", 0) for number in range(100)])
    assert sides({"one": subset | {"holdout": 0.2}, "two": {"shards": namesake, "key": "id"}})[1] == held


def test_the_held_out_mix_drops_what_only_shapes_training(tmp_path):
    subsets = {
        "a": rows(tmp_path, "a", [90], weight="70%", split_by="cls", split_weights={0: "100%", 1: 0, 2: 0}),
        "b": rows(tmp_path, "b", [90], weight=0),
        "c": {"shards": write_subset(tmp_path, "c", [9]), "weight": "30%", "holdout": False},
        "absent": {"shards": "absent.tar", "weight": 0},
    }
    schedule = [{"step": 5, "weights": {"b": "30%", "c": 0}}]
    training = {"schedule": schedule, "repeats": 2, "drop_last": True, "stop": "never", "decode": ["txt"]}
    mix = Mixer(subsets, 8, holdout=0.2, rank=1, world_size=2, **training)
    _, expected = sides({"a": rows(tmp_path, "a", [90], where={"cls": 0}), "b": rows(tmp_path, "b", [90])}, holdout=0.2)

    held_out = mix.holdout(batch_size=5)
    assert held_out.core.ranks.get() == (1, 2) and len(held_out) == -(-len(expected) // 10)
    alone = mix.holdout(rank=0, world_size=1)
    assert keys_in(alone) == keys_in(pickle.loads(pickle.dumps(alone))) == expected
    with pytest.raises(ConfigError, match="subset 'c' has no holdout"):
        alone.set_weights({"c": 1})
    with pytest.raises(ConfigError, match="only held-out samples already"):
        alone.holdout()
    with pytest.raises(ConfigError, match="cannot replace holdout"):
        mix.holdout(holdout=0.5)
    with pytest.raises(ConfigError, match="no subset with a weight has a holdout"):
        Mixer({"c": subsets["c"]["shards"]}).holdout()


def test_a_run_goes_on_with_added_shards_but_not_with_another_holdout(tmp_path):
    write_subset(tmp_path, "a", [150, 150, 80])

    def loader(last, holdout=0.1):
        return Loader(Mixer({"s": f"{tmp_path}/a-{{000..00{last}}}.tar"}, 10, stop="total", holdout=holdout))

    first = loader(1)
    start = flat(itertools.islice(first, 7))
    adapted = loader(2)
    adapted.load_state_dict(first.state_dict(), adapt=True)
    trained, _ = sides({"s": tmp_path}, holdout=0.1)
    rest = flat(adapted) + flat(adapted)
    assert set(start + rest) == trained
    assert len(set((start + rest)[: len(trained) - 10])) == len(trained) - 10
    with pytest.raises(shardmix.StateError, match="its selection differs"):
        loader(1, 0.2).load_state_dict(first.state_dict(), adapt=True)


@pytest.mark.parametrize(
    ("holdout", "message"),
    [
        (1e-9, r"holdout 1e-09 takes none of its 20 samples. Raise the fraction to 0.05 or more, or set holdout: 0"),
        (1 - 1e-9, "leaves none of its 20 samples for training. Lower the fraction"),
        ({"fraction": 1e-9, "by": "cls"}, "by cls takes none of its 20 samples. .* a value that varies more"),
        ({"fraction": 0.5, "by": "clss"}, "none of its 20 samples has a usable value for clss.* has body, cls"),
        ({"fraction": 0.5, "by": "__key__"}, "keys that only number the rows"),
        (1000, "holdout.fraction: give a share of the samples from 0 to below 1"),
        (True, "give the share of the samples to hold out"),
        ({"by": "cls"}, "holdout.fraction: this setting is required"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cure(tmp_path, holdout, message):
    with pytest.raises(ConfigError, match=message):
        Mixer({"s": write_rows(tmp_path, "a", [20], "parquet")}, holdout=holdout)


def test_a_command_without_a_name_needs_by(tmp_path):
    write_subset(tmp_path, "a", [20])
    os.rename(tmp_path / "a-000.tar", tmp_path / "blob")
    subsets = {"s": {"shards": f"pipe:cat {tmp_path}/blob", "format": "tar"}}
    with pytest.raises(ConfigError, match="this command shows none"):
        Mixer(subsets, holdout=0.5)
    assert sum(map(len, sides(subsets, holdout={"fraction": 0.5, "by": "__key__"}))) == 20


def test_ten_billion_samples_take_no_memory_each(tmp_path):
    held = held_by_runs(list(map(str, range(10_000))), starts_of([10**6] * 10_000), 0.001)
    assert held.size == pytest.approx(10**7, rel=0.01) and len(held.firsts) < 10**4
    for number in range(3):
        write_file(tmp_path / f"{number}.parquet", [{"n": 0}] * 100_000, group=10_000)
    sizes = [len(pickle.dumps(Mixer({"s": tmp_path}, holdout=holdout).core.mixture)) for holdout in (0, 0.01)]
    assert sizes[1] - sizes[0] < 5000


def test_many_ranks_read_few_row_groups_of_many_subsets(tmp_path):
    original = write_file(tmp_path / "original.parquet", [{"n": n} for n in range(25_600)], group=100)
    subsets = {}
    for name in "abcdefgh":
        os.link(original, tmp_path / f"{name}.parquet")
        subsets[name] = tmp_path / f"{name}.parquet"
    mix = Mixer(subsets, 10, holdout=1 / 64)  # 4 whole row groups of each subset
    by_rank = [list(mix.holdout(rank=rank, world_size=16).samples()) for rank in range(16)]
    assert len({sample["__key__"] for samples in by_rank for sample in samples}) == 8 * 400
    for samples in by_rank:
        assert len({(sample["__subset__"], sample["n"] // 100) for sample in samples}) <= 3


def test_draws_by_rank_are_only_for_one_pass(tmp_path):
    subsets = {"a": rows(tmp_path, "a", [90])}
    assert len(Mixer(subsets, holdout=0.2).holdout(stop={"steps": 50})) == 50
    with pytest.raises(ConfigError, match="by_rank needs stop: once"):
        Mixer(subsets, draws="by_rank")


def test_a_scan_passes_a_shard_once_and_the_plan_knows(tmp_path, server):
    write_linked(tmp_path, "a", 48, 1024, lambda key, number: {"txt": b"x"})
    shards = {"shards": f"{server.url}/a-{{000..047}}.tar", "access": "sequential"}
    held_out = Mixer({"a": shards}, 16, holdout=1 / 512).holdout()
    overhead = held_out.plan()["read_overhead"]
    loader = Loader(held_out)
    samples = [pair for batch in loader for pair in zip(batch["__url__"], batch["__key__"])]
    passed = {url: int(key[2:]) + 1 for url, key in sorted(samples)}
    assert overhead == pytest.approx(sum(passed.values()) / len(samples), rel=0.05)
    assert len(passed) <= loader.stats()["requests"] <= len(passed) + 2


def test_the_commands_take_either_side(tmp_path, capsys):
    config = write_config(tmp_path / "mix.json", subsets={"s": write_subset(tmp_path, "a", [200])}, holdout=0.1)
    plan.command(config)
    text = capsys.readouterr().out
    assert text.split()[:4] == ["subset", "size", "held", "out"] and "20 stored samples are held out" in text
    plan.command(config, holdout=True, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["stop"], report["subsets"][0]["size"]) == ("once", 20)
    run.command(config, holdout=True, as_json=True)
    assert json.loads(capsys.readouterr().out)["samples"] == 20
