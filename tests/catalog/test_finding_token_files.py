"""Which files the addresses of token files lead to."""

import os

import pytest

import shardmix
from tests.support import token_files as files
from tests.support.data import index, tar_bytes
from tests.support.token_files import documents, masks_of

DOCS = documents(5)
UINT32 = {"format": "tokens", "dtype": "uint32"}


def shards_of(shards, **subset):
    mix = shardmix.Mixer({"a": {"shards": shards, **subset}}, batch_size=1, stop="once", shuffle=False, collate=list)
    return list(dict.fromkeys(os.path.basename(batch[0]["__url__"]) for batch in mix))


@pytest.fixture
def megatron(tmp_path):
    for number in (0, 1):
        files.write_megatron(tmp_path / f"web.v2_{number}", DOCS)
    files.write_npy(tmp_path / "web.v2_0_train_indexmap_doc_idx.npy", DOCS)  # Megatron's cache
    return ["web.v2_0.bin", "web.v2_1.bin"]


@pytest.mark.parametrize("settings", [{}, {"format": "megatron"}])
@pytest.mark.parametrize("pattern", ["", "*", "*.idx", "*.bin", "web.v2_?", "web.v2_{0,1}", "web.v2_{0,1}.{idx,bin}"])
def test_megatron_is_found_however_it_is_named(tmp_path, megatron, pattern, settings):
    assert shards_of(f"{tmp_path}/{pattern}", **settings) == megatron


def test_megatron_is_found_over_http(tmp_path, megatron, server):
    for pattern in ("web.v2_{0,1}", "web.v2_{0,1}.idx", "web.v2_{0,1}.bin", "web.v2_{0,1}.idx?download=true"):
        assert [name.partition("?")[0] for name in shards_of(f"{server.url}/{pattern}")] == megatron
    index(tmp_path)
    for pattern in ("", "*", "*.idx", "*.bin"):
        assert shards_of(f"{server.url}/{pattern}") == megatron


def test_token_files_are_found_in_a_bucket(tmp_path, megatron, bucket):
    files.write_subset(tmp_path / "olmo", "olmo", [DOCS], masks=masks_of(DOCS))
    bucket.publish()
    for pattern in ("", "web.v2_{0,1}", "*.idx"):
        assert shards_of(f"{bucket.url}/{pattern}", storage_options=bucket.options) == megatron
    found = shards_of(f"{bucket.url}/olmo/*.npy", storage_options=bucket.options, **UINT32)
    assert found == ["token_ids_part_0000.npy"]


@pytest.mark.parametrize(("lost", "words"), [(".idx", "its index web.v2_1.idx: "), (".bin", "web.v2_1.bin: ")])
def test_half_of_a_pair_is_an_error(tmp_path, megatron, lost, words):
    (tmp_path / f"web.v2_1{lost}").unlink()
    with pytest.raises(shardmix.DataError, match=f"{words}there is no such file"):
        shards_of(tmp_path)


def test_other_shards_beside_token_files_are_found_as_before(tmp_path, megatron):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("k.txt", b"a")]))
    assert shards_of(tmp_path) == shards_of(f"{tmp_path}/*") == ["a.tar"]
    assert shards_of(tmp_path, format="megatron") == megatron
    (tmp_path / "a.tar").rename(tmp_path / "a.bin")
    (tmp_path / "a.idx").write_text("v1.2 1\n")
    assert shards_of(tmp_path / "a.bin") == ["a.bin"]


@pytest.mark.parametrize("pattern", ["", "*", "*.npy", "{labels_mask,token_ids}_part_0000.npy"])
def test_masks_and_lists_are_never_shards(tmp_path, pattern):
    files.write_subset(tmp_path, "olmo", [DOCS], masks=masks_of(DOCS))
    assert shards_of(f"{tmp_path}/{pattern}", **UINT32) == ["token_ids_part_0000.npy"]


def test_datatroves_companions_are_never_shards(tmp_path):
    files.write_subset(tmp_path, "datatrove", [DOCS], masks=masks_of(DOCS))
    assert shards_of(sorted(tmp_path.iterdir()), dtype="uint16") == ["0000_shuffled.ds"]


def test_the_caches_of_a_shuffle_are_never_shards(tmp_path, megatron):
    files.write_npy(tmp_path / "1a2b-GPTDataset-train-shuffle_index.npy", DOCS)
    assert shards_of(tmp_path, format="tokens", dtype="uint16") == megatron
    files.write_npy(tmp_path / "span_mask_corpus.npy", DOCS)
    assert shards_of(f"{tmp_path}/*.npy", format="tokens") == ["span_mask_corpus.npy"]


@pytest.mark.parametrize("write", [files.write_bare, files.write_npy])
@pytest.mark.parametrize("name", ["loss_mask.npy", "tokens-mask.npy"])
def test_a_mask_that_would_be_ignored_is_refused(tmp_path, name, write):
    files.write_bare(tmp_path / "tokens.npy", DOCS, "uint32")
    write(tmp_path / name, masks_of(DOCS), bool)
    with pytest.raises(shardmix.ConfigError, match=f"{name} is named as a mask or labels are"):
        shards_of(tmp_path, **UINT32)


@pytest.mark.parametrize(
    ("lost", "words"), [("labels_mask_part_0001.npy", "mask"), ("token_ids_part_0001.csv.gz", "list of documents")]
)
def test_a_companion_that_only_some_files_have_is_missed(tmp_path, lost, words):
    files.write_subset(tmp_path, "olmo", [DOCS, DOCS], masks=masks_of(DOCS))
    (tmp_path / lost).unlink()
    with pytest.raises(shardmix.DataError, match=f"token_ids_part_0001.npy has no {words} beside it"):
        shards_of(tmp_path, **UINT32)


def test_validation_files_stay_out(tmp_path):
    for name in ("train.bin", "val.bin"):
        files.write_bare(tmp_path / name, DOCS)
    with pytest.raises(shardmix.ConfigError, match="split"):
        shards_of(tmp_path, dtype="uint16")
    assert shards_of(tmp_path, dtype="uint16", split="train") == ["train.bin"]


def test_flat_files_without_a_format_get_the_cure(tmp_path, server):
    files.write_llmc(tmp_path / "a.bin", DOCS)
    files.write_bare(tmp_path / "b.npy", DOCS)
    for shards in (tmp_path, tmp_path / "a.bin", tmp_path / "b.npy", f"{server.url}/b.npy"):
        with pytest.raises(shardmix.ShardmixError, match="et format: tokens"):
            shards_of(shards)
    with pytest.raises(shardmix.ConfigError, match=r"has files that end in \.bin.*\.npy"):
        shards_of(tmp_path, format="tokens")
    with pytest.raises(shardmix.ConfigError, match="leave out samples_per_shard"):
        shards_of(tmp_path / "a.bin", format="tokens", samples_per_shard=1)


def test_a_signed_address_has_no_companions(tmp_path, megatron, server):
    files.write_subset(tmp_path, "olmo", [DOCS], masks=masks_of(DOCS))
    files.write_bare(tmp_path / "bare.npy", DOCS, "uint32")
    server.query = "X-Amz-Signature=secret"
    for name, settings in (("web.v2_0.idx", {}), ("token_ids_part_0000.npy", UINT32)):
        with pytest.raises(shardmix.ShardmixError, match="its address is signed") as caught:
            shards_of(f"{server.url}/{name}?{server.query}", **settings)
        assert "secret" not in str(caught.value)
    assert len(shards_of(f"{server.url}/bare.npy?{server.query}", **UINT32)) == 1
    assert not any(request.path.endswith(".csv.gz") for request in server.requests)
