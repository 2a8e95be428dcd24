"""States and indexes go by the lengths that are packed. raw-lengths.json was written by shardmix 0.1.0."""

import hashlib
import json
import zlib
from pathlib import Path

import pytest

import shardmix
from shardmix.catalog.selecting.values import engine
from tests.support.counted import ROWS, settings_for
from tests.support.data import index, write_config
from tests.support.rows import write_file

RELEASED = json.loads((Path(__file__).parent / "raw-lengths.json").read_text())


def loader(**settings):
    return shardmix.Loader(shardmix.Mixer(**settings))


def digest_of(batches):
    rows = [(batch["__key__"], batch["input_ids"].tolist()) for batch in batches]
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]


def documents_in(batches):
    return sorted(
        (key, ids[sequences == number].tolist())
        for batch in batches
        for keys, ids, sequences in zip(batch["__key__"], batch["input_ids"], batch["sequence_ids"])
        for number, key in enumerate(keys)
    )


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize(("shards", "expected"), [(2, "rest"), (3, "adapted")])
def test_a_released_state_goes_on_or_names_the_setting_that_lets_it(name, shards, expected, tmp_path):
    def going_on(**more):
        resumed = loader(**settings_for(name, tmp_path, shards), **more)
        resumed.load_state_dict(RELEASED[name]["state"], adapt=shards > 2)
        return digest_of(resumed)

    assert going_on(raw_lengths=True) == RELEASED[name][expected]
    if name == "plain":
        assert going_on() == RELEASED[name][expected]
        return
    with pytest.raises(shardmix.StateError, match="set raw_lengths: true") as refusal:
        going_on()
    assert "_temporary" not in str(refusal.value)


@pytest.mark.parametrize("name", ROWS)
def test_raw_counts_in_an_index_are_used_unless_the_first_documents_differ(name, tmp_path, monkeypatch):
    settings = settings_for(name, tmp_path) | {"stop": "once"}
    expected = documents_in(loader(**settings))
    index(write_config(tmp_path / "mix.json", **settings, raw_lengths=True))
    kept = {json.loads(zlib.decompress(file.read_bytes()))["path"] for file in tmp_path.rglob("*.values")}
    assert RELEASED[name]["value"] in kept

    gathered, gather = [], engine.gather
    monkeypatch.setenv("SHARDMIX_CACHE", str(tmp_path / "other cache"))
    monkeypatch.setattr(engine, "gather", lambda *arguments: gathered.append(1) or gather(*arguments))
    assert documents_in(loader(**settings)) == expected
    assert bool(gathered) == (name in ("chats", "padded"))


def test_a_function_is_judged_by_what_it_gives(tmp_path):
    def by_table(text):
        return [token for word in text.split() for token in table.get(word, [1])]

    def with_other_source(text):
        return by_table(text)

    def packing(function):
        return loader(subsets={"a": path}, stop="once", pack={"length": 64, "tokenizer": function})

    table, path = {}, write_file(tmp_path / "a.jsonl", [{"text": "rare word"}] * 3)
    state = packing(by_table).state_dict()
    packing(with_other_source).load_state_dict(state)

    table["rare"] = [2, 3]  # which neither the source nor a fixed text shows
    assert [ids for _, ids in documents_in(packing(by_table))] == [[2, 3, 1]] * 3
    with pytest.raises(shardmix.StateError, match=r"'a' has other token counts.*the tokenizer differs"):
        packing(by_table).load_state_dict(state)


def test_a_constant_of_a_function_sets_its_counts_apart(tmp_path):
    def doubling(word):
        return lambda text: [1] * (2 if text == word else 1)

    path = write_file(tmp_path / "a.jsonl", [{"text": "usual"}] * 50 + [{"text": "late"}])
    for word, tokens in [("absent", 51), ("late", 52)]:
        mix = shardmix.Mixer({"a": path}, pack={"length": 64, "tokenizer": doubling(word)})
        assert mix.plan()["subsets"][0]["length"] == tokens
