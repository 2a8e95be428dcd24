"""Settings under which a token file would read as junk, or lose its documents, are refused as the mix is built."""

import numpy as np
import pytest

import shardmix
from tests.support import token_files

IDS = np.random.default_rng(0).integers(0, 50_000, 2000)


def tokens_of(subset, fit="best"):
    mix = shardmix.Mixer({"a": subset}, batch_size=1, stop="once", pack={"length": 4096, "fit": fit})
    return [token for batch in mix for token in batch["input_ids"][batch["sequence_ids"] >= 0].tolist()]


@pytest.mark.parametrize("fit", ["best", "cut"])
@pytest.mark.parametrize(
    ("stored", "factor", "dtype"), [("uint32", 1, "uint16"), ("uint32", 5, "uint16"), ("int64", 1, "uint32")]
)
def test_a_dtype_of_half_the_width_is_refused(stored, factor, dtype, fit, tmp_path):
    (IDS * factor).astype(stored).tofile(path := tmp_path / "a.bin")
    with pytest.raises(shardmix.ConfigError, match=f"a.bin.* most likely {stored}"):
        tokens_of({"shards": str(path), "dtype": dtype}, fit)
    assert tokens_of({"shards": str(path), "dtype": stored}, fit) == (IDS * factor).tolist()


@pytest.mark.parametrize("ids", [[0] * 600, [7, 0] * 300, [9], (IDS % 4).tolist()])
def test_padding_and_small_vocabularies_are_not_taken_for_halves(ids, tmp_path):
    np.array(ids, "uint16").tofile(path := tmp_path / "a.bin")
    assert tokens_of({"shards": str(path), "dtype": "uint16"}) == ids


def test_dtype_alone_does_not_drop_the_documents_of_megatron(tmp_path):
    token_files.write_subset(tmp_path / "tokens", "megatron", [[[5, 6, 7], [8, 9]]])
    subset = {"shards": str(tmp_path / "tokens" / "*.bin"), "dtype": "uint16"}
    with pytest.raises(shardmix.ConfigError, match=r"is Megatron's.* leave out dtype"):
        tokens_of(subset)
    assert tokens_of(subset | {"format": "tokens"}) == [5, 6, 7, 8, 9]


def test_a_later_file_that_ends_within_a_token_is_refused_before_it_is_read(tmp_path):
    data = IDS.astype("uint32").tobytes()
    (tmp_path / "a.bin").write_bytes(data)
    (tmp_path / "b.bin").write_bytes(data[:-1])
    with pytest.raises(shardmix.DataError, match=r"b.bin.* cut off"):
        shardmix.Mixer({"a": {"shards": str(tmp_path), "dtype": "uint32"}}, pack={"length": 64, "fit": "cut"})
