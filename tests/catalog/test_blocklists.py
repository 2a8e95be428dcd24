"""A condition either does what it says, or is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import shardmix
from shardmix.catalog.selecting.where import key_lists
from tests.support.data import everything, flat, tar_bytes, warnings_of, write_config
from tests.support.rows import write_file

KEYS = [f"{number:03}" for number in range(95, 105)]


@pytest.fixture
def shard(tmp_path):
    def meta(key):
        return {"uid": f"u{key}", "lang": "de" if key == "100" else "en", "class_id": 1, "nsfw": key == "101"}

    (tmp_path / "a.tar").write_bytes(tar_bytes((f"{key}.json", json.dumps(meta(key)).encode()) for key in KEYS))
    return tmp_path / "a.tar"


def blocked(shard, path, condition):
    return sorted(set(KEYS) - set(everything(shard, where={path: condition})))


@pytest.mark.parametrize(
    "listed",
    [["096", "100"], {"096", "100"}, np.array([b"096", b"100"]), dict.fromkeys(["096", "100"]).keys(), ["096", 100]],
    ids=["list", "set", "bytes", "keys", "number"],
)
def test_a_blocklist_takes_any_collection_of_values(shard, listed):
    assert blocked(shard, "__key__", {"not_in": listed}) == ["096", "100"]


def test_ordinary_blocklists_need_no_setting_and_give_no_warning(shard):
    def select():
        assert blocked(shard, "__key__", {"not_in": ["096", *(f"gone{number}" for number in range(50))]}) == ["096"]
        assert blocked(shard, "__key__", {"not_in": torch.tensor([100, 7])}) == ["100"]
        assert blocked(shard, "__key__", {"not_in": []}) == []
        assert blocked(shard, "json.lang", {"not_in": ["fr"]}) == []
        assert blocked(shard, "json.lang", {"not_in": ["de", "DE"]}) == ["100"]
        assert blocked(shard, "json.class_id", {"not_in": [255]}) == []

    assert warnings_of(select) == []


@pytest.mark.parametrize(
    ("path", "condition", "message"),
    [
        ("__key__", {"not_in": {"in_file": "a.txt"}}, "not_in: give values, not a mapping.*not_in_file"),
        ("__key__", {"not_in": Path("a.txt")}, "not_in: give values, not a path.*not_in_file"),
        ("__key__", {"not_in": lambda key: True}, "not_in: give values, not a function"),
        ("__key__", {"not_in": [["096"]]}, "not_in: .* not a list"),
        ("__key__", {"not_in": None}, "give a value"),
        ("json.lang", ["en", None], "null and NaN match no sample.*missing: keep"),
        ("json.lang", {"not_in": "lists/bad.txt"}, "not_in: .* use not_in_file"),
        ("json.lang", "good.txt", "in: .* use in_file"),
        ("__key__", {"not_in": ["096.jpg", "100.jpg"]}, "not_in: none of its 2 values.*block nothing.*like '095'"),
        ("json.uid", {"not_in": ["096"]}, "not_in: none of its 1 values.*like 'u095'"),
        ("__key__", {"not_in": [96, 100, 101]}, "not_in: it lists '96', which the samples spell '096'"),
        ("__key__", {"not_in": ["./096", "100"]}, "spell '096'"),
        ("__key__", {"not_in": ["096\n", "100"]}, "spell '096'"),
        ("json.lang", ["en", "DE"], "in: it lists 'DE', which the samples spell 'de'"),
        ("json.lang", {"not_in": "fr, de"}, "spell 'de'"),
        ("json.nsfw", {"not_in": 1}, "spell 'true'"),
        ("json.lng", {"not_in": "de", "missing": "keep"}, "none of its 10 samples has a usable value for json.lng"),
    ],
)
def test_a_condition_that_cannot_mean_what_it_says_is_refused(shard, path, condition, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        everything(shard, where={path: condition})


@pytest.mark.parametrize("hashed", [False, True])
def test_a_blocklist_in_a_file(shard, tmp_path, monkeypatch, hashed):
    monkeypatch.setattr(key_lists, "SHORT_LIST", 1 if hashed else 100)
    (tmp_path / "bad.txt").write_text("u096\r\nu100\r\ngone\r\n")
    subset = {"shards": "a.tar", "where": {"json.uid": {"not_in_file": "bad.txt"}}}
    mix = shardmix.Mixer.from_config(write_config(tmp_path / "mix.json", subsets={"a": subset}, stop="once"))
    assert sorted(set(KEYS) - set(flat(mix))) == ["096", "100"]
    with pytest.raises(shardmix.ConfigError, match=r"not_in_file: none of its 3 values.*like '095'"):
        blocked(shard, "__key__", {"not_in_file": tmp_path / "bad.txt"})


@pytest.mark.parametrize("setting", ["not_in", "not_in_file"])
def test_one_blocklist_serves_subsets_that_have_none_of_its_samples(shard, tmp_path, setting):
    (tmp_path / "b.tar").write_bytes(tar_bytes([("other.json", b"{}")]))
    (tmp_path / "bad.txt").write_text("096\n")
    where = {"__key__": {setting: ["096"] if setting == "not_in" else tmp_path / "bad.txt"}}
    clean = shardmix.Subset(tmp_path / "b.tar", where=where)
    mix = shardmix.Mixer({"a": shardmix.Subset(shard, where=where), "b": clean}, stop="once")
    assert sorted(flat(mix)) == sorted({*KEYS, "other"} - {"096"})
    mix.set_weights({"a": 0})
    assert flat(mix) == ["other"]
    with pytest.raises(shardmix.ConfigError, match=r"subset 'b'.*block nothing"):
        shardmix.Mixer({"a": shardmix.Subset(shard, where={"__key__": {"not_in": "100"}}), "b": clean})


def test_all_shards_decide_whether_a_value_is_an_id_or_a_class(tmp_path):
    write_file(tmp_path / "a.parquet", [{"source_id": 1}])
    write_file(tmp_path / "b.parquet", [{"source_id": 2}] * 9)
    assert len(everything(tmp_path / "*.parquet", where={"source_id": {"not_in": [3]}})) == 10


def test_split_by_does_not_drop_the_samples_that_a_condition_keeps(tmp_path):
    shards = write_file(tmp_path / "a.parquet", [{"lang": lang} for lang in ("en", "de", None)])
    with pytest.raises(shardmix.ConfigError, match=r"split_by has no subset for them.*missing: drop"):
        everything(shards, split_by="lang", where={"lang": {"not_in": "de", "missing": "keep"}})


def test_a_blocklist_does_not_guess_about_samples_without_a_value(tmp_path):
    shards = write_file(tmp_path / "a.parquet", [{"url": url} for url in ("good", "bad", None)])
    with pytest.raises(shardmix.ConfigError, match=r"1 of 3 samples .* missing: keep or missing: drop to where\.url"):
        everything(shards, where={"url": {"not_in": "bad"}})
    assert everything(shards, where={"url": {"not_in": "bad", "missing": "keep"}}) == ["a.parquet:0", "a.parquet:2"]
    assert everything(shards, where={"url": {"not_in": "bad", "missing": "drop"}}) == ["a.parquet:0"]


@pytest.mark.parametrize("samples", [KEYS[:3], range(3)], ids=["keys", "indices"])
def test_update_indices_does_not_lift_a_blocklist(shard, samples):
    mix = shardmix.Mixer({"a": shardmix.Subset(shard, where={"__key__": {"not_in": ["096"]}})}, stop="once")
    mix.update_indices("a", samples)
    assert sorted(flat(mix)) == ["095", "097"]
