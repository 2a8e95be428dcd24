"""`mix.get`: one sample by its key."""

import json

import numpy as np
import pytest
import torch

import shardmix
from tests.support.data import image_bytes, index, padded, tar_bytes, text_of, write_subset
from tests.support.rows import write_file, write_rows


@pytest.mark.parametrize("access", ["seek", "sequential"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_tars_sample_is_what_the_stream_has(tmp_path, server, access, is_remote):
    index(write_subset(tmp_path, "a", [9, 0, 9]))
    shards = f"{server.url if is_remote else tmp_path}/a-{{000..002}}.tar"
    mix = shardmix.Mixer({"a": shardmix.Subset(shards, access=access)}, 4, decode=True, stop="total")
    for sample in list(mix.samples())[:5]:
        assert mix.get("a", sample["__key__"]) == sample == mix.get("a", sample["__key__"], url=sample["__url__"])


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.zst"])
@pytest.mark.parametrize("key", [None, "id"])
def test_a_row_comes_with_its_join_even_if_it_is_left_out(tmp_path, kind, key):
    notes = write_rows(tmp_path / "notes", "a", [20, 20], kind, lambda key, number: {"id": key, "note": -number})
    subset = shardmix.Subset(
        write_rows(tmp_path, "a", [20, 20], kind),
        key=key,
        join={"more": {"shards": notes, "key": key}},
        where={"cls": 0},
        fields={"text": "body", "note": "more.note"},
    )
    mix = shardmix.Mixer({"other": write_subset(tmp_path, "b", [3]), "rows": subset})
    for number in (3, 25):
        sample = mix.get("rows", f"a_{number:05}" if key else f"a-{number // 20:03}.{kind}:{number % 20}")
        assert (sample["text"], sample["note"], sample["__subset__"]) == (f"body of a_{number:05}", -number, "rows")


def test_it_fetches_one_sample(tmp_path, server):
    index(write_subset(tmp_path, "a", [20] * 3, padded(20_000)))
    mix = shardmix.Mixer({"a": f"{server.url}/a-{{000..002}}.tar"})
    server.log.clear()
    assert mix.get("a", "a_00047")["txt"] == text_of("a_00047")
    assert sum(length for *_, length in server.shard_log()) < 30_000


def test_pictures_are_cut_at_the_centre_and_nothing_is_transformed(tmp_path):
    shards = write_subset(tmp_path, "a", [4], lambda key, number: {"jpg": image_bytes(40, 80, "JPEG")})
    mix = shardmix.Mixer({"a": shards}, resize=20, crop="random_resized", flip=1, transform=lambda sample: {})
    sample = mix.get("a", "a_00002")
    assert sample["jpg"].shape == (3, 20, 20) and sample["jpg"].dtype == torch.uint8
    assert (sample["__crop__"].tolist(), sample["__flipped__"]) == ([0, 20, 40, 40], False)
    scaled = shardmix.Mixer({"a": shards}, scales={"base": 64, "min": 32, "max": 96})
    assert scaled.get("a", "a_00002")["jpg"].shape == (3, 64, 64)


@pytest.mark.parametrize("share_reads", [True, False])
def test_a_picture_has_its_buckets_name_and_size(tmp_path, share_reads):
    shards = write_subset(tmp_path, "a", [6], lambda key, n: {"jpg": image_bytes(40, [40, 80][n % 2], "JPEG")})
    subset = shardmix.Subset(shards, split_by="aspect", resize=64, share_reads=share_reads)
    mix = shardmix.Mixer({"a": subset}, 2, batching="per_subset")
    for sample in mix.samples():
        for name in ("a", sample["__subset__"]):
            found = mix.get(name, sample["__key__"])
            assert found["__subset__"] == sample["__subset__"] and torch.equal(found["jpg"], sample["jpg"])


def test_a_packed_document_comes_whole(tmp_path):
    shard = write_file(tmp_path / "a.parquet", [{"input_ids": list(range(1, length))} for length in (4, 30)])
    sample = shardmix.Mixer({"a": shard}, pack=8).get("a", "a.parquet:1")
    assert sample == {"__key__": "a.parquet:1", "__url__": shard, "__subset__": "a", "input_ids": list(range(1, 30))}


def test_a_key_that_occurs_twice_is_never_guessed(tmp_path):
    for shard in range(2):
        (tmp_path / f"{shard}.tar").write_bytes(tar_bytes([("7.cls", b"%d" % shard)]))

    def mix_of(**subset):
        return shardmix.Mixer({"a": shardmix.Subset(tmp_path / "*.tar", **subset)}, decode=True)

    with pytest.raises(shardmix.ConfigError, match=r"2 samples with the key '7', in .*0.tar.*1.tar.*__url__"):
        mix_of().get("a", 7)
    assert mix_of().get("a", 7, url=str(tmp_path / "1.tar"))["cls"] == 1
    assert mix_of(where={"cls": 1}).get("a", np.int64(7))["cls"] == 1
    assert [mix_of(split_by="cls").get(f"a/{value}", "7")["cls"] for value in (0, 1)] == [0, 1]


def test_what_cannot_be_had_is_named(tmp_path):
    shards = write_subset(tmp_path, "a", [30], lambda key, n: {"json": json.dumps([n]).encode()[: 99 if n < 29 else 2]})
    mix = shardmix.Mixer({"a": shards}, decode=True, on_error="substitute")
    with pytest.raises(shardmix.ConfigError, match="subset 'a' has no sample with the key 'b'"):
        mix.get("a", "b")
    with pytest.raises(shardmix.ConfigError, match="'b' is not among the subsets"):
        mix.get("b", "a_00001")
    with pytest.raises(shardmix.ConfigError, match=r"has no shard other\.tar"):
        mix.get("a", "a_00001", url="other.tar")
    with pytest.raises(shardmix.DataError, match=r"sample 'a_00029'.*cannot decode"):
        mix.get("a", "a_00029")
