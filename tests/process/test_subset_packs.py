"""Subsets that differ in their pack: texts beside stored ids, other fields, other rules."""

import io
import json
import pickle

import numpy as np
import pytest

import shardmix
from shardmix.catalog.selecting.values import engine
from tests.support.data import shardmix_cli, write_config, write_subset
from tests.support.resume import global_epoch, loaders, plain
from tests.support.rows import write_rows
from tests.support.tokens import END, document, ids_of, pieces_in, tokenizer

LENGTH, COUNT = 48, 60
PACK = {"length": LENGTH, "tokenizer": tokenizer()}


def short(number):
    return ids_of(number)[:20]


def rows(folder, name, fields, kind="parquet", **subset):
    shards = write_rows(folder, name, [COUNT], kind, lambda key, n: {"id": key, **fields(short(n))})
    return {"shards": shards, "key": "id", **subset}


def words(ids):
    return " ".join(f"w{word}" for word in ids)


def npy(ids):
    file = io.BytesIO()
    np.save(file, np.array(ids))
    return file.getvalue()


def padded(ids):
    return {"input_ids": [*ids, 0, 0], "attention_mask": [1] * len(ids) + [0, 0]}


def all_kinds(folder):
    tar = write_subset(folder, "tar", [COUNT], lambda key, n: {"npy": npy(short(n))})
    return {
        "text": rows(folder, "text", lambda ids: {"text": words(ids), "input_ids": [1]}),
        "content": rows(folder, "content", lambda ids: {"content": words(ids)}, pack={"field": "content"}),
        "ids": rows(folder, "ids", padded),
        "lines": rows(folder, "lines", padded, "jsonl"),
        "named": rows(folder, "named", lambda ids: {"tokens": ids}, pack={"field": "tokens"}),
        "chosen": rows(folder, "chosen", lambda ids: {"text": "w1", "input_ids": ids}, pack={"field": "input_ids"}),
        "ended": rows(folder, "ended", lambda ids: {"input_ids": ids}, pack={"end_token": "<|endoftext|>"}),
        "tar": {"shards": tar, "fields": {"text": "npy"}},
    }


def assert_right(batches, names):
    expected = {
        f"{name}_{number:05}": short(number) + [END] * (name in ("text", "content", "ended"))
        for name in names
        for number in range(COUNT)
    }
    assert sorted(piece for batch in batches for piece in pieces_in(batch)) == sorted(expected.items())
    for batch in batches:
        assert set(np.asarray(batch["input_ids"])[np.asarray(batch["sequence_ids"]) < 0]) <= {END}


@pytest.mark.parametrize(("settings", "workers"), [({}, 0), ({"transform": dict}, 1)])
def test_texts_are_tokenized_and_stored_ids_never(settings, workers, tmp_path):
    subsets = all_kinds(tmp_path)
    if settings:  # a transform is given the decoded file
        subsets["tar"]["decode"] = True
    batches = global_epoch(loaders(subsets, 1, workers, batch_size=8, stop="once", pack=PACK, **settings))
    assert_right(batches, subsets)
    assert any(len(set(batch["__subset__"])) > 3 for batch in batches)


def test_a_pickled_mix_and_its_holdout_know_which_subsets_store_ids(tmp_path):
    subsets = {name: subset for name, subset in all_kinds(tmp_path).items() if name in ("text", "ids")}
    mix = shardmix.Mixer(subsets, 8, stop="once", pack=PACK, holdout=0.2)
    assert_right([*pickle.loads(pickle.dumps(mix)), *mix.holdout()], subsets)


def test_index_and_check_take_the_subsets_as_a_mix_does(tmp_path, monkeypatch):
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    subsets = all_kinds(tmp_path)
    for name, subset in subsets.items():
        subset["index"] = str(tmp_path / "index" / name)
    pack = {"length": LENGTH, "tokenizer": str(tmp_path / "tokenizer.json")}
    config = write_config(tmp_path / "mix.yaml", subsets=subsets, pack=pack, batch_size=8, stop="once")
    shardmix_cli("index", config)
    shardmix_cli("check", config, "--decode")
    monkeypatch.setenv("SHARDMIX_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(engine, "gather", None)  # so the counts must be in the index
    assert_right(list(shardmix.Mixer.from_config(config)), subsets)


def test_too_long_is_each_subsets_own_and_a_state_holds_it(tmp_path):
    def subsets(**packs):
        shards = {
            name: write_rows(tmp_path, name, [COUNT], "jsonl", lambda key, n: document(key, n, 40)) for name in "ab"
        }
        return {name: {"shards": shards[name], "key": "id", "pack": packs.get(name)} for name in "ab"}

    [loader] = loaders(subsets(a={"too_long": "truncate"}), 1, batch_size=4, stop="once", pack=LENGTH)
    state = json.loads(json.dumps(loader.state_dict()))
    batches = list(map(plain, loader))
    tokens = dict.fromkeys("ab", 0)
    for key, ids in (piece for batch in batches for piece in pieces_in(batch)):
        tokens[key[0]] += len(ids)
    lengths = [len(ids_of(number, 40)) for number in range(COUNT)]
    assert tokens == {"a": sum(min(length, LENGTH) for length in lengths), "b": sum(lengths)}

    same = loaders(
        subsets(a={"too_long": "truncate"}, b={"too_long": "split"}),
        1,
        0,
        state,
        batch_size=4,
        stop="once",
        pack=LENGTH,
    )
    assert global_epoch(same) == batches
    with pytest.raises(shardmix.StateError, match="subset 'a'"):
        loaders(subsets(), 1, 0, state, batch_size=4, stop="once", pack=LENGTH)


@pytest.mark.parametrize(
    ("of_mix", "of_subset", "message"),
    [
        (8, {"length": 16}, "all rows have one length"),
        (8, 16, "all rows have one length"),
        (None, {"field": "text"}, "subsets.b.pack needs a pack on the mix"),
        (8, {"by": "tokens"}, "rows of tokens and rows of whole samples cannot share a mix"),
        (PACK, {"by": "tokens"}, "subsets.b.pack: by packs whole samples, so it cannot go with tokenizer"),
        (8, {"feild": "text"}, "unknown key 'feild'"),
    ],
)
def test_packs_that_cannot_go_together(of_mix, of_subset, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        shardmix.Mixer({"a": "a.jsonl", "b": {"shards": "b.jsonl", "pack": of_subset}}, pack=of_mix)
