"""A stored id outside a known vocabulary is an error in whichever batch it comes."""

import pytest

import shardmix
from tests.support.rows import write_file
from tests.support.token_files import documents, write_megatron
from tests.support.tokens import END, tokenizer

PACK = {"length": 2048, "tokenizer": tokenizer()}


def write_parquet(path, docs):
    return write_file(path.with_suffix(".parquet"), [{"input_ids": ids} for ids in docs])


@pytest.mark.parametrize("on_error", ["raise", "substitute"])
@pytest.mark.parametrize("write, bad_id", [(write_megatron, END + 1), (write_parquet, END + 1), (write_parquet, -1)])
def test_the_error_names_the_file_and_the_sample(tmp_path, write, bad_id, on_error):
    docs = [[1, 2, 3, END] * 50 for _ in range(900)]
    docs[850][0] = bad_id
    subsets = {"good": str(write(tmp_path / "good", documents(50))), "a": str(write(tmp_path / "late", docs))}
    mix = shardmix.Mixer(subsets, 16, pack=PACK, stop="once", on_error=on_error)
    with pytest.raises(
        shardmix.DataError, match=rf"subset 'a'.*late.*:850.*the id {bad_id}, .*only the ids 0 to {END}"
    ):
        list(mix)


def test_a_subset_without_a_tokenizer_may_have_larger_ids(tmp_path):
    subsets = {
        "known": {"shards": str(write_megatron(tmp_path / "known", documents(20))), "pack": {"tokenizer": tokenizer()}},
        "free": str(write_megatron(tmp_path / "free", [[1, 5000, 2]] * 50)),
    }
    [batch] = shardmix.Mixer(subsets, 16, pack=64, stop="once")
    assert set(batch["__subset__"]) == {"known", "free"} and batch["input_ids"].max() == 5000
