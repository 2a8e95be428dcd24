"""The pieces of token files that have no list of documents: where they end, and which keys they have."""

import numpy as np
import pytest

import shardmix
from shardmix.formats.tokens.documents import STRETCH_TOKENS
from tests.support.cut import rows_in

END = 0
IDS = np.arange(1, 6 * STRETCH_TOKENS + 1)  # Each id but the end token is its place, plus one.
IDS[130::131] = END

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


def mix_of(folder, pack, **settings):
    IDS.astype("uint32").tofile(folder / "a.bin")
    subsets = {"a": {"shards": str(folder / "a.bin"), "dtype": "uint32"}}
    return shardmix.Mixer(subsets, batch_size=4, stop="once", pack=pack, **settings)


def pieces_of(mix):
    return [piece for row in rows_in(mix) for piece in row]


@pytest.mark.parametrize("holdout", [0, 0.3])
@pytest.mark.parametrize("known", [{}, {"end_token": END}])
@pytest.mark.parametrize(("fit", "length"), [("best", 1000), ("cut", 1000), ("cut", 1024), ("cut", 40_000)])
def test_a_piece_has_the_key_of_the_sample_in_which_it_begins(fit, length, known, holdout, tmp_path):
    mix = mix_of(tmp_path, {"length": length, "fit": fit} | known, holdout=holdout)
    trained = pieces_of(mix)
    held = pieces_of(mix.holdout()) if holdout else []
    assert sorted(token for _, ids in trained + held for token in ids) == sorted(IDS.tolist())
    assert not {key for key, _ in trained} & {key for key, _ in held}
    placed = [(key, ids[0] - 1) for key, ids in trained + held if ids[0] != END]
    assert [key for key, _ in placed] == [f"a.bin:{place // STRETCH_TOKENS}" for _, place in placed]
    assert any(END in ids[:-1] for _, ids in trained) == (not known)


def test_pieces_that_are_padded_to_a_multiple_keep_their_planned_room(tmp_path):
    batches = list(mix_of(tmp_path, {"length": 1000, "multiple": 8, "end_token": END}))
    tokens = [batch["input_ids"][(batch["sequence_ids"] >= 0) & ~batch["__pad__"][:, None]] for batch in batches]
    assert sorted(np.concatenate(tokens).tolist()) == sorted(IDS.tolist())
    assert all((shardmix.flatten(batch)["cu_seqlens"] % 8 == 0).all() for batch in batches)
