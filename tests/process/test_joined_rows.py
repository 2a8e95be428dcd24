"""Chunks of token files skip the steps for single samples, and must give the same batches."""

import itertools

import pytest

import shardmix
from shardmix.read import delivery
from tests.support.resume import plain
from tests.support.token_files import documents, flat, masks_of, write_bare, write_megatron, write_olmo
from tests.support.tokens import END, tokenizer

FLAT = {"format": "tokens", "dtype": "uint32"}


def megatron(folder, docs):
    return {"shards": str(write_megatron(folder / "a", [*docs[:5], [], *docs[5:]]))}


def masked(folder, docs):
    return {"shards": str(write_olmo(folder / "token_ids_part_0.npy", docs, masks=masks_of(docs))), **FLAT}


def bare(folder, docs):
    docs = [flat(docs, "uint32")] * 100  # for several samples to hold out
    return {"shards": str(write_bare(folder / "a.bin", docs, "uint32")), **FLAT}


@pytest.mark.parametrize(
    "fit, settings",
    [
        ({"fit": "cut"}, {"stop": "once"}),
        ({"fit": "cut"}, {"stop": "total", "on_error": "substitute", "holdout": "20%"}),
        ({"fit": "best"}, {"stop": "once"}),
        ({"multiple": 4}, {"stop": "total"}),
    ],
)
@pytest.mark.parametrize(
    "write, pack",
    [
        (megatron, {"tokenizer": tokenizer()}),
        (masked, {}),
        (masked, {"ignore": ["labels"]}),
        (bare, {}),
        (bare, {"end_token": END}),
    ],
)
def test_both_ways_give_the_same_batches(tmp_path, monkeypatch, write, pack, fit, settings):
    subsets = {"a": write(tmp_path / "a", documents(90)), "b": write(tmp_path / "b", documents(50, first=90))}

    def batches():
        mix = shardmix.Mixer(subsets, 4, pack={"length": 24, **fit, **pack}, **settings)
        return [(plain(batch), batch["__url__"]) for batch in itertools.islice(shardmix.Loader(mix), 40)]

    chunks, joined_rows = [], delivery.joined_rows
    monkeypatch.setattr(delivery, "joined_rows", lambda *given: chunks.append(1) or joined_rows(*given))
    found = batches()
    assert chunks
    monkeypatch.setattr(delivery, "can_join", lambda *_: False)
    assert found == batches()
