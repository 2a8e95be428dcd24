"""transformers is imported late, since the run on the lowest versions collects this file and cannot import it."""

import pytest
import torch

import shardmix
from tests.support.rows import write_rows
from tests.support.tokens import END, document, pieces_in, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def test_the_loss_of_a_packed_row_is_that_of_its_documents_alone(tmp_path):
    from examples.packed_gpt2 import tiny_gpt2
    from shardmix.huggingface import model_inputs

    torch.manual_seed(0)
    model, shards = tiny_gpt2(END + 1, 48).eval(), write_rows(tmp_path, "a", [12], "parquet", document)
    pieces_of_rows = []
    for row in shardmix.Mixer({"a": shards}, 1, stop="once", pack={"length": 48, "tokenizer": tokenizer()}):
        pieces = [torch.tensor([ids]) for _, ids in pieces_in(row) if len(ids) > 1]
        alone = torch.cat([model(ids).logits[0, :-1] for ids in pieces])
        expected = torch.nn.functional.cross_entropy(alone, torch.cat([ids[0, 1:] for ids in pieces]))
        packed = model(**model_inputs(row, model))
        assert packed.loss.item() == pytest.approx(expected.item(), abs=1e-5)
        assert torch.allclose(packed.logits[0, :-1][row["labels"][0, 1:] >= 0], alone, atol=1e-5)
        pieces_of_rows.append(len(pieces))
    assert max(pieces_of_rows) > 2


def test_the_example_learns_and_resumes(tmp_path):
    from transformers import PreTrainedTokenizerFast

    from examples.packed_gpt2 import train

    def counting(key, number):
        return {"text": " ".join(f"w{word}" for word in range(1, 3 + number % 40))}

    PreTrainedTokenizerFast(tokenizer_object=tokenizer(), eos_token="<|endoftext|>").save_pretrained(tmp_path / "words")
    web = write_rows(tmp_path, "web", [300], "parquet", counting)
    books = write_rows(tmp_path, "books", [100], "jsonl.zst", counting)
    for steps in (10, 20):
        state = train(web, books, tmp_path / "run", str(tmp_path / "words"), 32, steps).state
    losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
    assert len(losses) == 4 and losses[-1] < 0.8 * losses[0]
    assert sorted(path.name for path in (tmp_path / "run").glob("checkpoint-*")) == ["checkpoint-10", "checkpoint-20"]
