"""The setting `values`: the user's functions, which are run once on each sample."""

import io
import itertools
import json
import multiprocessing
import os
import pickle
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import shardmix
from shardmix.catalog.selecting import prepared
from tests.support.data import (
    all_keys,
    everything,
    flat,
    image_bytes,
    index,
    shardmix_cli,
    usual_fields,
    write_config,
    write_subset,
)
from tests.support.rows import write_file, write_rows

FILTERS = """
import os

LEAST = {least}

def is_large(sample):
    with open(os.environ["CALLS"], "a") as file:
        file.write(f"{{os.getpid()}} {{sample['__key__']}}\\n")
    return int(sample["cls"]) >= LEAST
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Returns the process and the key of each call since it was last asked, without the immediate repeats
    that check a function for chance."""
    file = tmp_path / "calls.txt"
    monkeypatch.setenv("CALLS", str(file))

    def since_last_time():
        lines = file.read_text().splitlines() if file.exists() else []
        file.unlink(missing_ok=True)
        by_process = sorted((tuple(line.split()) for line in lines), key=lambda call: call[0])
        return [call for call, _ in itertools.groupby(by_process)]

    return since_last_time


def is_large(least):
    """A new function, as each start of a script makes one."""
    names = {"__name__": "filters"}
    exec(FILTERS.format(least=least), names)
    return names["is_large"]


def large_keys(count, least):
    return [key for number, key in enumerate(all_keys("a", count)) if number % 3 >= least]


def by_function(shards, function, mix=(), **subset):
    return everything(shards, mix, values={"v": function}, where={"v": True}, **subset)


@pytest.mark.parametrize("kind", ["tar", "parquet", "jsonl.zst"])
def test_a_function_runs_once_in_other_processes_and_again_when_it_is_edited(kind, tmp_path, calls, monkeypatch):
    monkeypatch.setattr(prepared, "LARGE", 1)  # so that the selection is cached too
    counts = [20, 0, 15] if kind == "parquet" else [20, 15]
    shards = write_subset(tmp_path, "a", counts) if kind == "tar" else write_rows(tmp_path, "a", counts, kind)
    key = None if kind == "tar" else "id"
    assert by_function(shards, is_large(1), key=key) == large_keys(35, 1)
    processes, keys = zip(*calls())
    assert sorted(keys) == all_keys("a", 35) and str(os.getpid()) not in processes
    for _ in range(2):
        assert by_function(shards, is_large(1), key=key) == large_keys(35, 1) and not calls()
    assert by_function(shards, is_large(2), key=key) == large_keys(35, 2) and len(calls()) == 35


def test_a_subset_that_joins_later_is_cached_under_what_its_function_reads_then(tmp_path, calls):
    shards = write_subset(tmp_path, "a", [12])
    function = is_large(1)
    paused = shardmix.Subset(shards, weight=0, values={"v": function}, where={"v": True})
    mix = shardmix.Mixer({"all": shards, "large": paused}, 4)
    function.__globals__["LEAST"] = 2
    mix.set_weights({"large": 1})
    assert len(calls()) == 12
    assert by_function(shards, is_large(1)) == large_keys(12, 1)


def test_a_function_of_chance_is_refused_and_one_that_rounds_otherwise_is_not(tmp_path):
    shards = write_subset(tmp_path, "a", [12])
    chance = random.Random(0)
    with pytest.raises(shardmix.ConfigError, match=r"'a_0000\d'.*values.v: the function returned \w+ and then \w+"):
        by_function(shards, lambda sample: chance.random() < 0.5)
    nearly_one = {"v": lambda sample: 1 + 1e-7 * chance.random()}
    assert everything(shards, values=nearly_one, where={"v": {"min": 1}}) == all_keys("a", 12)


def test_pythons_hash_is_refused_unless_it_has_a_seed(tmp_path, monkeypatch):
    def is_odd(text):
        return hash(text) % 2 == 1

    shards = write_subset(tmp_path, "a", [40])
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with pytest.raises(shardmix.ConfigError, match=r"is_odd calls hash\(\).*crc32"):
        by_function(shards, lambda sample: is_odd(sample["__key__"]))
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    assert by_function(shards, lambda sample: is_odd(sample["__key__"])) == list(filter(is_odd, all_keys("a", 40)))


def test_the_ranks_of_a_machine_share_the_work(tmp_path, calls):
    def build():
        assert by_function(shards, is_large(1)) == large_keys(40, 1)

    shards = write_subset(tmp_path, "a", [5] * 8)
    ranks = [multiprocessing.get_context("fork").Process(target=build) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert sorted(key for _, key in calls()) == all_keys("a", 40)


def test_only_the_edited_function_runs_again_and_none_sees_what_another_changed(tmp_path, calls):
    def spoil(sample):
        sample["tags"].clear()
        sample["cls"] = 9
        return 1

    shards = write_rows(tmp_path, "a", [9], "jsonl", lambda key, number: {"id": key, "cls": number % 3, "tags": [1]})
    values = {"spoil": spoil, "large": is_large(1), "tags": lambda sample: len(sample["tags"])}
    assert everything(shards, key="id", values=values, where={"large": True, "tags": 1}) == large_keys(9, 1)
    assert len(calls()) == 9
    values["tags"] = lambda sample: 2 * len(sample["tags"])
    assert everything(shards, key="id", values=values, where={"large": True, "tags": 2}) == large_keys(9, 1)
    assert not calls()


def test_other_decoding_gathers_again_and_another_crop_does_not(tmp_path, calls):
    shards = write_subset(tmp_path, "a", [6])
    by_function(shards, is_large(1), resize=8)
    assert len(calls()) == 6
    by_function(shards, is_large(1), resize=16, crop="random", flip=0.5, transform=dict)
    assert not calls()
    assert by_function(shards, is_large(1), resize=8, decode={"cls": lambda data: int(data) - 1}) == large_keys(6, 2)
    assert by_function(shards, is_large(1), resize=8, decode={"cls": lambda data: int(data) - 0}) == large_keys(6, 1)


def test_a_state_depends_only_on_the_results(tmp_path):
    def loader(function):
        subset = shardmix.Subset(shards, values={"v": function}, where={"v": {"min": 1}}, decode=True)
        return shardmix.Loader(shardmix.Mixer({"a": subset}, 4, stop="total"))

    shards = write_subset(tmp_path, "a", [30, 30])
    first = loader(lambda sample: sample["cls"])
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    resumed = loader(lambda sample: np.float32(1.5) * sample["cls"])
    resumed.load_state_dict(state)
    assert flat(resumed) == flat(batches)
    with pytest.raises(shardmix.StateError):
        loader(lambda sample: 2 - sample["cls"]).load_state_dict(state)


@pytest.mark.parametrize(
    ("subset", "settings"),
    [
        ({"length": "v"}, {"batching": "by_length", "batch_budget": 12}),
        ({}, {"batch_size": 2, "pack": {"length": 8, "by": "v"}}),
        ({"expand": "v"}, {"batch_size": 4}),
        ({"holdout": {"fraction": 0.6, "by": "v"}}, {"batch_size": 4}),
        ({"split_by": "v"}, {"batch_size": 4}),
    ],
    ids=["length", "pack.by", "expand", "holdout.by", "split_by"],
)
def test_every_use_follows_an_edit_and_its_state_the_results(tmp_path, monkeypatch, subset, settings):
    def loader(function):
        source = shardmix.Subset(shards, values={"v": function}, **subset)
        return shardmix.Loader(shardmix.Mixer({"a": source}, stop="total", collate=list, **settings))

    monkeypatch.setattr(prepared, "LARGE", 1)  # so that all that is made of the values is cached too
    shards = write_rows(tmp_path, "a", [24, 24], "jsonl", lambda key, number: {"n": number})
    first = loader(lambda row: 1 + row["n"] % 6)
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    resumed = loader(lambda row: row["n"] % 6 + 1.0)
    resumed.load_state_dict(state)
    assert list(resumed) == list(batches)
    with pytest.raises(shardmix.StateError):  # each result is as frequent as before
        loader(lambda row: 1 + (row["n"] + 1) % 6).load_state_dict(state)


def test_values_split_and_give_lengths(tmp_path):
    shards = write_rows(tmp_path, "a", [25, 25], "parquet")
    values = {"parity": lambda row: ["even", "odd"][row["cls"] % 2], "score": lambda row: torch.tensor(1 + row["cls"])}
    subset = shardmix.Subset(shards, values=values, split_by="parity", length="score")  # which hides the column
    mix = shardmix.Mixer({"a": subset}, stop="once", batching="by_length", batch_budget=12, buckets=[1, 2, 3])
    seen = [(batch["__subset__"][0], *set(batch["cls"].tolist()), len(batch["cls"])) for batch in mix]
    assert {("a/even", 0, 12), ("a/odd", 1, 6), ("a/even", 2, 4)} <= set(seen)
    assert sum(count for *_, count in seen) == 50


def test_a_function_of_packed_text_sees_all_columns(tmp_path):
    shards = write_rows(tmp_path, "a", [9], "jsonl", lambda key, number: {"input_ids": [number] * 2, "n": number})
    subset = shardmix.Subset(shards, values={"v": lambda row: row["n"] % 4}, where={"v": 3})
    [batch] = shardmix.Mixer({"a": subset}, stop="once", pack=4)
    assert sorted(batch["input_ids"][0].tolist()) == [3, 3, 7, 7]


def test_a_function_sees_the_whole_upright_picture_under_its_name_in_the_batch(tmp_path):
    def fields(key, number):
        pixels = np.zeros((4, 6 + number, 3), np.uint8)
        pixels[:, 0] = 255  # which is on top once it is upright
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", exif=exif)
        return usual_fields(key, number) | {"png": file.getvalue()}

    def height(sample):
        image = sample["image"]
        assert set(sample) == {"__key__", "image", "label", "absent"} and sample["absent"] is None
        assert image.dtype == torch.uint8 and image[:, 0].all() and not image[:, 1:].any()
        return image.shape[1]

    picks = {"image": "jpg;png", "label": "cls", "absent": "npy?"}
    geometry = {"resize": 2, "crop": "random", "flip": 1, "transform": lambda sample: {}}
    shards = write_subset(tmp_path, "a", [4], fields)
    assert everything(shards, fields=picks, values={"h": height}, where={"h": [7, 9]}, **geometry) == [
        "a_00001",
        "a_00003",
    ]


def test_keys_and_partition_folders_are_those_of_a_batch_also_after_a_move(tmp_path):
    def label(row):
        return f"{row['lang']} {row['__key__']}"

    def labels():
        subset = shardmix.Subset(tmp_path / "t", values={"label": label}, split_by="label")
        return {
            sample["__subset__"]: f"s/{label(sample)}"
            for sample in shardmix.Mixer({"s": subset}, stop="once").samples()
        }

    for lang in ("de", "en"):
        write_file(tmp_path / f"t/lang={lang}/0.parquet", [{"n": 0}, {"n": 1}], group=1)
    assert labels() == {name: name for name in labels()} and "s/en lang=en/0.parquet:1" in labels()
    (tmp_path / "t/lang=de").rename(tmp_path / "t/lang=fr")
    assert labels() == {name: name for name in labels()} and "s/fr lang=fr/0.parquet:0" in labels()


@pytest.mark.parametrize("on_error", ["raise", "substitute"])
@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (
            lambda sample: 1 / (sample["__key__"] != "a_00004"),
            r"raised ZeroDivisionError.*test_value_functions.py, line",
        ),
        (lambda sample: sample["__key__"] != "a_00004" or sample["text"], "KeyError: 'text'.*has cls, txt, __key__"),
        (lambda sample: sample["__key__"] != "a_00004" or sys.exit(0), "raised SystemExit"),
        (lambda sample: sample["__key__"] != "a_00004" or None, "returned None, and must return a number"),
        (lambda sample: sample["__key__"] != "a_00004" or np.ones(2), r"returned a ndarray of the shape \[2\]"),
    ],
)
def test_a_mistake_in_a_function_names_the_sample_and_is_never_tolerated(function, problem, on_error, tmp_path):
    shards = write_subset(tmp_path, "a", [3, 3])
    with pytest.raises(shardmix.ShardmixError, match=rf"subset 's', shard .*a-001.tar: sample 'a_00004', .*{problem}"):
        by_function(shards, function, {"on_error": on_error})


def test_a_process_that_dies_is_reported(tmp_path):
    with pytest.raises(shardmix.ShardmixError, match="functions in values has died"):
        by_function(write_subset(tmp_path, "a", [1]), lambda sample: os._exit(1))


def test_a_corrupt_picture_matters_only_to_a_function_that_looks_at_it(tmp_path):
    def fields(key, number):
        return {"cls": b"1", "png": b"junk" if number == 1 else image_bytes(2, 2)}

    def mix(function, **settings):
        subset = shardmix.Subset(shards, values={"v": function}, where={"v": True}, decode=True)
        return shardmix.Mixer({"a": subset}, stop="once", **settings)

    shards = write_subset(tmp_path, "a", [3], fields)
    assert len(mix(lambda sample: sample["cls"] == 1)) == 3
    with pytest.raises(shardmix.DataError, match=r"sample 'a_00001', subsets.a.values.v: cannot decode 'png'"):
        mix(lambda sample: sample["png"].max() > 0)
    with pytest.warns(shardmix.ShardmixWarning, match="1 of 3 samples have no usable value for v"):
        assert len(mix(lambda sample: sample["png"].max() > 0, on_error="substitute")) == 2


def test_a_kind_that_would_have_to_be_inferred_is_asked_for(tmp_path):
    Image.fromarray(np.full((2, 2), 1000, np.uint16)).save(file := io.BytesIO(), "PNG")
    shards = write_subset(tmp_path, "a", [2], lambda key, number: {"png": file.getvalue()})
    with pytest.raises(shardmix.ConfigError, match=r"no kinds are inferred.*png: depth\}"):
        by_function(shards, lambda sample: sample["png"].max() == 1000, decode=True)
    assert len(by_function(shards, lambda sample: sample["png"].max() == 1000, decode={"png": "depth"})) == 2


def test_a_field_that_a_join_may_give_does_not_pass_for_an_absent_one(tmp_path):
    shards = write_subset(tmp_path, "a", [2])
    join = {"meta": {"shards": write_rows(tmp_path, "a", [2], "parquet"), "key": "id"}}
    with pytest.raises(shardmix.ShardmixError, match="KeyError: 'text'"):
        by_function(shards, lambda sample: sample["text"] is not None, join=join, fields={"text": "meta.body;txt"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"values": {"a.b": len}}, "must be a name with no dot"),
        ({"values": {"aspect": len}, "split_by": "aspect"}, "Give values.aspect another name"),
        ({"values": {"id": len}, "key": "id"}, "it must be stored"),
        ({"values": {"v": "json.score"}}, "does not name a function"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        shardmix.Subset("a.tar", **settings)


def test_ranks_index_the_values_and_then_no_machine_runs_the_function(tmp_path, calls, server, monkeypatch):
    (tmp_path / "indexed_filters.py").write_text(FILTERS.format(least=1))
    monkeypatch.syspath_prepend(tmp_path)
    write_subset(tmp_path / "tars", "a", [5, 5, 5])
    write_rows(tmp_path / "rows/part=1", "a", [4, 4], "parquet")
    selection = {"values": {"v": "indexed_filters:is_large"}, "where": {"v": True}}
    shards = {"tars": "tars/a-{000..002}.tar", "rows": "rows/part=1/a-{000..001}.parquet"}
    subsets = {name: {"shards": str(tmp_path / path), **selection} for name, path in shards.items()}
    config = write_config(tmp_path / "mix.json", subsets=subsets)
    shardmix_cli("index", config, "--workers", 2, cwd=tmp_path, env=os.environ | {"RANK": "0", "WORLD_SIZE": "2"})
    of_first_rank = len(calls())
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "1")
        patch.setenv("WORLD_SIZE", "2")
        index(config)
    assert (of_first_rank, len(calls())) == (14, 9)

    shutil.rmtree(os.environ["SHARDMIX_CACHE"], ignore_errors=True)
    assert everything(f"{server.url}/{shards['tars']}", **selection) == large_keys(15, 1)
    assert everything(tmp_path / "tars", {"on_error": "substitute"}, **selection) == large_keys(15, 1)
    assert len(everything(f"{server.url}/{shards['rows']}", **selection)) == 5 and not calls()


@pytest.mark.parametrize("path", ["cls", "v"])
def test_indexing_a_relabelled_shard_drops_the_values_that_it_does_not_gather(path, tmp_path, monkeypatch):
    (tmp_path / "relabel_filters.py").write_text("def label(sample): return int(sample['cls'])")
    monkeypatch.syspath_prepend(tmp_path)
    folder = tmp_path / "data [1]"
    selection = {"values": {"v": "relabel_filters:label"}, "where": {path: 1}}
    write_subset(folder, "a", [6], lambda key, number: {"cls": b"1"})
    shard = str(folder / "a-000.tar")
    index(write_config(tmp_path / "mix.json", subsets={"a": {"shards": shard, **selection}}))
    write_subset(folder, "a", [6], lambda key, number: {"cls": b"%d" % (number % 2)})
    os.utime(shard, (1, 1))
    index(shard)
    assert everything(shard, **selection) == all_keys("a", 6)[1::2]


def test_a_relabelled_shard_in_a_bucket_loses_its_values_too(bucket, tmp_path):
    for labels, values in [(b"111111", ["cls"]), (b"010101", [])]:
        write_subset(tmp_path, "a", [6], lambda key, number, labels=labels: {"cls": labels[number : number + 1]})
        bucket.publish()
        index(f"{bucket.url}/a-000.tar", options=bucket.options, value=values)
    selected = everything(f"{bucket.url}/a-000.tar", where={"cls": 1}, storage_options=bucket.options)
    assert selected == all_keys("a", 6)[1::2]


def test_a_function_that_fails_leaves_the_index_as_it_was(tmp_path):
    shards = write_subset(tmp_path, "a", [2, 2])
    index(shards)
    listing = Path(tmp_path, "_shardmix/index.json").read_bytes()
    config = write_config(tmp_path / "mix.json", subsets={"web": {"shards": shards, "values": {"v": "builtins:abs"}}})
    with pytest.raises(
        shardmix.ShardmixError, match=r"a-000.tar: sample 'a_00000', subsets.web.values.v: the function"
    ):
        index(config)
    assert Path(tmp_path, "_shardmix/index.json").read_bytes() == listing


def is_red(sample):
    return sample["png"][0, 0, 0] > 100


def test_corrupt_pictures_are_indexed_as_having_no_value_if_on_error_says_so(tmp_path):
    shards = write_subset(tmp_path, "a", [3], lambda key, number: {"png": image_bytes(2, 2) if number else b"junk"})
    subset = {"shards": shards, "values": {"v": f"{__name__}:is_red"}, "where": {"v": True}, "decode": True}
    config = write_config(tmp_path / "mix.json", subsets={"a": subset}, stop="once", on_error="substitute")
    index(config)
    with pytest.warns(shardmix.ShardmixWarning, match="1 of 3 samples have no usable value for v"):
        assert len(shardmix.Mixer.from_config(config)) == 2
    with pytest.raises(shardmix.DataError, match="sample 'a_00000'"):
        shardmix.Mixer.from_config(config, on_error="raise")


def patches_and_words(sample):
    _, height, width = sample["png"].shape
    return height * width // 4 + len(sample["txt"].split())


@pytest.mark.parametrize("workers", [0, 1])
def test_pictures_of_different_sizes_are_packed_with_their_captions(workers, tmp_path):
    def fields(key, number):
        png = image_bytes(2 + 2 * (number % 3), 4, colour=(number, 0, 0))
        return {"png": png, "txt": b"word " * (1 + number % 4), "json": json.dumps(number).encode()}

    subset = shardmix.Subset(write_subset(tmp_path, "a", [20, 20], fields), values={"tokens": patches_and_words})
    mix = shardmix.Mixer({"a": subset}, 2, stop="once", decode=True, pack={"length": 24, "by": "tokens"})
    mix = pickle.loads(pickle.dumps(mix))  # as for a spawned worker
    seen = []
    are_lists = set()
    for batch in shardmix.Loader(mix, num_workers=workers):
        for pictures, texts, numbers, padding in zip(batch["png"], batch["txt"], batch["json"], batch["__pad__"]):
            assert sum(patches_and_words({"png": png, "txt": txt}) for png, txt in zip(pictures, texts)) <= 24
            assert [int(picture[0, 0, 0]) for picture in pictures] == numbers.tolist()
            are_lists.add(isinstance(pictures, list))
            seen += numbers[~padding].tolist()
    assert sorted(seen) == list(range(40)) and True in are_lists
