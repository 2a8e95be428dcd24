import itertools

import pytest
import torch

import shardmix
from tests.support.rows import write_rows
from tests.support.tokens import document, pieces_in


@pytest.fixture
def batch(tmp_path):
    shards = write_rows(tmp_path, "a", [40], "jsonl", document)
    [batch] = shardmix.Mixer({"a": shards}, 64, stop="once", pack=48)
    assert (batch["sequence_ids"] < 0).any()
    return batch


def test_the_segments_are_the_pieces_and_the_padding(batch):
    flat = shardmix.flatten(batch)
    bounds = flat["cu_seqlens"].tolist()
    assert flat["cu_seqlens"].dtype == torch.int32 and type(flat["max_seqlen"]) is int
    assert (bounds[0], bounds[-1]) == (0, batch["input_ids"].numel())
    assert flat["max_seqlen"] == flat["cu_seqlens"].diff().max()
    assert flat["labels"].tolist() == [batch["labels"].flatten().tolist()] and flat["__key__"] == batch["__key__"]

    pieces = []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        assert flat["position_ids"][0, start:stop].tolist() == list(range(stop - start))
        assert set(flat["sequence_ids"][0, start:stop].tolist()) in ({number}, {-1})
        if flat["sequence_ids"][0, start] >= 0:
            pieces.append(flat["input_ids"][0, start:stop].tolist())
    assert pieces == [ids for _, ids in pieces_in(batch)]


def test_shifted_labels_stay_inside_their_piece(batch):
    batch["labels"] = batch["input_ids"].clone()  # so that no -100 hides a label that crosses over
    flat = shardmix.flatten(batch, shift_labels=True)
    bounds = flat["cu_seqlens"].tolist()
    for start, stop in itertools.pairwise(bounds):
        assert flat["labels"][0, start:stop].tolist() == [*flat["input_ids"][0, start + 1 : stop].tolist(), -100]
    assert torch.equal(batch["labels"], batch["input_ids"])


def test_a_batch_that_is_not_packed_is_refused():
    with pytest.raises(shardmix.ConfigError, match="flatten needs a batch of packed tokens"):
        shardmix.flatten({"input_ids": torch.ones(2, 3)})
