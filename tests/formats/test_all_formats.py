"""What holds for every format alike."""

import io
import json
import pickle
import zipfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

import shardmix
from tests.support.data import all_keys, cli_json, everything, flat, index, tar_bytes, write_config, write_subset
from tests.support.resume import check_resume, global_epoch, loaders
from tests.support.rows import KINDS, lines_of, samples_of, usual_row, write_file, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:stop. down")


def all_formats(folder, root=None):
    subsets = {kind[:7]: {"shards": write_rows(folder, kind[:7], [130, 0, 50], kind), "key": "id"} for kind in KINDS}
    subsets["tar"] = {"shards": write_subset(folder, "tar", [90]), "fields": {"label": "cls"}}
    index(folder / "*.tar")
    for own in subsets.values():
        own["shards"] = own["shards"].replace(str(folder), root or str(folder))
    return subsets


@pytest.mark.parametrize("remote", [False, True], ids=["local", "HTTP with faults"])
def test_a_mix_of_all_formats_resumes(remote, server, tmp_path):
    subsets = all_formats(tmp_path, server.url if remote else None)
    server.fault_rate, server.faults = 0.03, ("reset", "503", "cut")
    first, _ = check_resume(subsets, batch_size=45, stop="total", network={"backoff": 0.001})
    assert len({name for batch in first for name in batch["__subset__"]}) == 4
    assert bool(server.injected) == remote


@pytest.mark.quick
@pytest.mark.parametrize("stop", ["once", "down", "up_down", "all_exhausted"])
def test_every_stop_rule_gives_equal_steps_and_no_repeat_within_a_pass(stop, tmp_path):
    batches = global_epoch(loaders(all_formats(tmp_path), 3, batch_size=8, stop=stop, batching="per_subset"))
    real = [key for b in batches for key, pad in zip(b["__key__"], b.get("__pad__", [False] * 8)) if not pad]
    counts = Counter(real)
    assert len(counts) == 3 * 180 + 90 or stop in ("down", "up_down")
    assert max(counts.values()) == 1 or stop in ("up_down", "all_exhausted")


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_mix_repeats_nothing_and_gives_fresh_objects(kind, tmp_path):
    def spoil(sample):
        sample["tags"].append("seen")
        return sample

    def row(key, number):
        return usual_row(key, number) | {"tags": []}

    subsets = {"a": {"shards": write_rows(tmp_path, "a", [700], kind, row), "key": "id", "transform": spoil}}
    subsets["b"] = {"shards": write_rows(tmp_path, "b", [700], kind), "key": "id"}
    loader, batches = shardmix.Loader(shardmix.Mixer(subsets, 10, stop="never"), num_workers=1), []
    for step, batch in zip(range(60), loader):
        batches.append(batch)
        if step % 10 == 9:
            loader.reweight({"a": 1 + step % 3})
    assert len(set(flat(batches))) == 600
    assert {tuple(tags) for batch in batches for tags in batch.get("tags", ()) if tags is not None} == {("seen",)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("indexed", [False, True])
def test_selections(kind, indexed, server, tmp_path):
    def row(key, number):
        return usual_row(key, number) | {"meta": {"Lang": ["en", "de", None][number % 3]}}

    where = {"meta.Lang": "de", "score": {"below": 0.9}}
    subset = {"shards": write_rows(tmp_path, "a", [50, 0, 70], kind, row), "key": "id", "where": where}
    if indexed:
        index(write_config(tmp_path / "mix.json", subsets={"a": subset}))
        subset["shards"] = server.url
    with pytest.warns(shardmix.ShardmixWarning, match="40 of 120 samples have no usable value for meta.Lang"):
        assert everything(**subset) == all_keys("a", 90)[1::3]
    assert everything(**subset | {"where": {"__key__": ["a_00007"]}}) == ["a_00007"]
    assert everything(subset["shards"], where={"__key__": f"a-002.{kind}:3"}) == [f"a-002.{kind}:3"]
    plan = shardmix.Mixer({"a": {"shards": subset["shards"], "split_by": "cls"}}, 4).plan()
    assert {own["name"]: own["size"] for own in plan["subsets"]} == {"a/0": 40, "a/1": 40, "a/2": 40}


@pytest.mark.parametrize("kind", KINDS)
def test_keys_and_fields_that_are_not_there(kind, tmp_path):
    path = write_file(tmp_path / f"a.{kind}", [{"id": 7, "Text": "a"}, {"id": None, "Text": "b"}])
    with pytest.raises(shardmix.ConfigError, match="key is 'uid', but the rows have Text, id"):
        everything(path, key="uid")
    with pytest.raises(shardmix.ConfigError, match="asks for 'text', but the samples have Text, id"):
        everything(path, fields="text")
    with pytest.raises(shardmix.DataError, match=f"sample 'a.{kind}:1' has no key in 'id'"):
        everything(path, key="id")
    assert samples_of(path, key="id", fields="Text", where={"Text": "a"}) == [{"__key__": "7", "Text": "a"}]


def test_the_commands(tmp_path):
    subsets = all_formats(tmp_path)
    config = write_config(tmp_path / "mix.json", subsets=subsets, batch_size=30, stop="once")
    assert cli_json("index", config)["samples"] == 630
    traced = cli_json("plan", config, "--step", 2)
    assert [row["key"] for row in traced["samples"]] == list(shardmix.Mixer.from_config(config))[2]["__key__"]
    assert sum(row["samples"] for row in cli_json("run", config)["subsets"]) == 630
    (tmp_path / "bad.json").write_bytes(lines_of([{"a": 1}]) + b"{\n")
    [finding] = cli_json("check", tmp_path / "bad.json", "--format", "jsonl", status=1)["findings"]
    assert finding["problems"][0].startswith("sample 'bad.json:1': line 2 is not JSON")
    assert cli_json("check", config)["broken"] == 0


def test_a_subset_has_one_format_and_a_key_must_be_stored(tmp_path):
    write_rows(tmp_path, "p", [3], "parquet")
    write_subset(tmp_path / "below", "t", [4])
    with pytest.raises(shardmix.ConfigError, match="several formats"):
        everything([tmp_path / "p-000.parquet", tmp_path / "below/t-000.tar"])
    with pytest.raises(shardmix.ConfigError, match="key is 'id', but the samples have cls, txt"):
        everything(tmp_path / "below", key="id")


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.txt", "a")


OTHERS = {
    "Set format: arrow": written(lambda file: pa.feather.write_feather(pa.table({"a": [1]}), file)),
    "a numpy array": written(lambda file: np.save(file, np.arange(200))),
    "a zip file": written(zipped),
    "a pickle": pickle.dumps([1]),
    "CSV": b"id,text\n1,a\n",
    "one JSON document": json.dumps({"a": [1]}, indent=2).encode(),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.quick
@pytest.mark.parametrize("ending", ["bin", "parquet", "jsonl"])
def test_a_file_of_another_format_is_named_as_that(ending, tmp_path):
    ours = {"Set format: tar": tar_bytes([("a.txt", b"a")]), "Set format: jsonl": lines_of([{"a": 1}])}
    ours["Set format: parquet"] = written(lambda file: pa.parquet.write_table(pa.table({"a": [1]}), file))
    del ours[f"Set format: {ending.replace('bin', 'tar')}"]
    for number, (name, data) in enumerate((OTHERS | ours).items()):
        (tmp_path / f"{number}.{ending}").write_bytes(data)
        with pytest.raises(shardmix.DataError, match=name) as caught:
            everything(tmp_path / f"{number}.{ending}")
        assert "corrupt" not in str(caught.value)
