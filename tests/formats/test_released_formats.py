"""Files written by released versions. They are never written again: a new version adds its own beside them."""

import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

import shardmix
from tests.support.cut import rows_in
from tests.support.data import all_keys, everything, flat, keys_of, write_subset
from tests.support.rows import write_rows
from tests.support.token_files import write_megatron

HERE = Path(__file__).parent
STATES = [case for path in sorted(HERE.glob("states-v*.json")) for case in json.loads(path.read_text())]

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore:stop. down")]


def write_data(folder):
    write_subset(folder, "a", [1100, 0, 90, *[60] * 12])
    write_subset(folder, "b", [330])
    write_subset(folder, "c", [5])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    write_data(folder)
    return folder


def loader_for(case, folder):
    subsets = {name: {"shards": f"{folder}/{name}-*.tar", **own} for name, own in case["subsets"].items()}
    return shardmix.Loader(shardmix.Mixer(subsets, **case["settings"]))


def going_on(loader):
    """The first keys, and a hash of the rest of this epoch and all of the next."""
    batches = keys_of(itertools.chain(loader, loader))
    return [batches[0][:3], hashlib.sha256(json.dumps(batches).encode()).hexdigest()]


@pytest.mark.parametrize("case", STATES, ids=lambda case: case["name"])
def test_a_state_goes_on_with_the_same_batches(case, folder):
    loader = loader_for(case, folder)
    loader.load_state_dict(case["state"])
    assert going_on(loader) == case["expected"]


@pytest.mark.parametrize("index", sorted(HERE.glob("index-v*")), ids=lambda path: path.name)
def test_an_index_opens_whole(index, folder, tmp_path, cache):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    shutil.copytree(index, tmp_path / "_shardmix")
    assert everything(tmp_path / "_shardmix/index.json") == all_keys("a", 1910) + all_keys("b", 330) + all_keys("c", 5)
    assert everything(tmp_path / "a-*.tar", where={"cls": 1}) == all_keys("a", 1910)[1::3]
    assert os.listdir(cache) == []


def test_a_newer_index_is_refused(tmp_path):
    (tmp_path / "index.json").write_text(json.dumps({"format": "shardmix-index", "version": 99}))
    with pytest.raises(shardmix.ConfigError, match="version 99, which needs a newer shardmix"):
        everything(tmp_path / "index.json")


ROWS = HERE / "rows-v1"


def mix_of_rows(folder):
    """Parquet with a join and a selection, and JSON Lines of both accesses."""
    join = {"more": {"shards": f"{folder}/more-*.jsonl", "key": "id"}}
    subsets = {
        "a": {"shards": f"{folder}/a-*.parquet", "key": "id", "join": join, "where": {"more.n": {"min": 20}}},
        "b": f"{folder}/b-*.jsonl.gz",
        "c": f"{folder}/more-*.jsonl",
    }
    return {"subsets": subsets, "batch_size": 16, "stop": "total", "shuffle_window": 300}


def test_an_index_and_a_state_of_rows_go_on_with_the_same_batches(cache):
    loader, saved = shardmix.Loader(shardmix.Mixer(**mix_of_rows(ROWS))), json.loads((ROWS / "state.json").read_text())
    loader.load_state_dict(saved["state"])
    assert going_on(loader) == saved["expected"]
    assert os.listdir(cache) == []


USED = HERE / "used-v1"


def test_a_file_of_used_samples_leaves_them_out_and_its_states_go_on_with_the_same_batches():
    saved, settings = json.loads((USED / "expected.json").read_text()), mix_of_rows(ROWS)
    whole = flat(shardmix.Mixer(**settings | {"stop": "once"}))
    rest = flat(shardmix.Mixer(**settings | {"stop": "once"}, after=USED / "rows.used"))
    assert sorted(saved["used"] + rest) == sorted(whole)
    loader = shardmix.Loader(shardmix.Mixer(**settings, after=USED / "rows.used"))
    assert loader.progress() == saved["progress"]
    for case in saved["resumes"]:
        loader.load_state_dict(case["state"])
        assert going_on(loader) == case["expected"]


def cut_by_size(folder, length, **settings):
    """A mix of a token file whose ids are their own places."""
    docs = [list(range(start, start + 10)) for start in range(0, 3000, 10)]
    subsets = {"a": {"shards": str(write_megatron(folder / "corpus", docs)), "holdout": 0.1}}
    return shardmix.Mixer(subsets, 4, pack={"length": length, "fit": "cut"}, stop="once", **settings)


def tokens_in(batches):
    return [token for row in rows_in(batches) for _, ids in row for token in ids]


def test_a_file_of_used_tokens_leaves_them_out_and_its_history_is_traced(tmp_path):
    saved = json.loads((USED / "tokens.json").read_text())
    history = shutil.copy(USED / "tokens-history.jsonl", tmp_path)
    loader = shardmix.Loader(cut_by_size(tmp_path, 64, after=USED / "tokens.used"), history=history)
    assert {key: loader.steps_of("a", key) for key in saved["steps"]} == saved["steps"]
    assert sorted(saved["used"] + tokens_in(loader)) == sorted(tokens_in(cut_by_size(tmp_path, 64)))


def test_an_index_of_rows_of_version_2_gives_the_same_batches_and_spares_reading_them(tmp_path, server, cache):
    shutil.copytree(ROWS, tmp_path, ignore=shutil.ignore_patterns("_shardmix"), dirs_exist_ok=True)
    shutil.copytree(HERE / "rows-index-v2", tmp_path / "_shardmix")
    loader = shardmix.Loader(shardmix.Mixer(**mix_of_rows(server.url)))
    assert all("/_shardmix/" in path for path, *_ in server.log)
    saved = json.loads((ROWS / "state.json").read_text())
    loader.load_state_dict(saved["state"])
    assert going_on(loader) == saved["expected"]
    assert keys_of(shardmix.Mixer(**mix_of_rows(server.url))) == keys_of(shardmix.Mixer(**mix_of_rows(ROWS)))


def keys_in_rows(rows):
    return {"__key__": [sample["__key__"] for row in rows for sample in row]}


BY_LENGTH = {
    "buckets": {"batching": "by_length", "length": "n", "batch_budget": 900, "buckets": 4},
    "rows": {"pack": {"length": 700, "by": "n"}, "batch_size": 2, "collate": keys_in_rows},
    "split": {"batching": "per_subset", "batch_size": 4},
}


def loader_by_length(name, folder):
    shards = write_rows(folder, "a", [2500, 2000], "jsonl.gz", lambda key, n: {"n": 1 + n**2 % 293, "m": n**2 % 7})
    subsets = {"a": {"shards": shards, "split_by": "m" if name == "split" else None}}
    return shardmix.Loader(shardmix.Mixer(subsets, stop="total", shuffle_window=300, **BY_LENGTH[name]))


@pytest.mark.parametrize("name", BY_LENGTH)
def test_a_state_of_buckets_or_packed_rows_goes_on_with_the_same_batches(name, tmp_path):
    loader, saved = loader_by_length(name, tmp_path), json.loads((HERE / "by-length-v2.json").read_text())[name]
    loader.load_state_dict(saved["state"])
    assert going_on(loader) == saved["expected"]
