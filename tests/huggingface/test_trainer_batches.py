"""What the Trainer gives a model, and what it averages losses over, in one process."""

# ruff: noqa: E402

import gc

import numpy as np
import pytest
import torch

transformers = pytest.importorskip("transformers", exc_type=ImportError)  # the lowest versions do not suffice for it

import shardmix
from shardmix.huggingface.parallelism import Parallelism
from tests.support.language_models import (
    DOCUMENTS,
    SIZES,
    language_model,
    mean_loss_alone,
    mix_of,
    trainer_of,
    use_flash_attention,
    weights_after_a_step,
    weights_of,
    write_documents,
)
from tests.support.rows import write_file
from tests.support.tokens import END, tokenizer


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """The Trainer collects garbage in each run, which would go through all that the imports have made."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def shards(tmp_path):
    return write_documents(tmp_path, labels=list)


@pytest.fixture
def words():
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(), pad_token="w0")


def first_batch(model, mix, folder, **options):
    return next(iter(trainer_of(model, folder, train_dataset=mix, **options).get_train_dataloader()))


def join_rows(rows):
    """A collate for pack with by."""
    length = max(sum(len(sample["input_ids"]) for sample in row) for row in rows)

    def joined(part, fill):
        lists = [[value for sample in row for value in part(sample["input_ids"])] for row in rows]
        return torch.tensor([values + [fill] * (length - len(values)) for values in lists])

    return {
        "input_ids": joined(list, 0),
        "labels": joined(lambda ids: [-100, *ids[1:]], -100),
        "position_ids": joined(lambda ids: range(len(ids)), 1),
        "attention_mask": joined(lambda ids: [1] * len(ids), 0),
    }


BATCHING = {
    "packed": {"pack": 24},
    "packed in multiples": {"pack": {"length": 24, "multiple": 4}},
    "padded": {"pad": True},
    "whole samples": {"pack": {"length": 24, "by": "input_ids"}, "collate": join_rows},
}


@pytest.mark.parametrize("batching", BATCHING)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mpt"])
def test_the_evaluation_loss_is_the_mean_over_all_tokens(tmp_path, shards, kind, batching):
    model = language_model(kind)
    for batch_size in (1, 5):
        metrics = trainer_of(model, tmp_path).evaluate(mix_of(shards, batch_size, **BATCHING[batching]))
        assert metrics["eval_loss"] == pytest.approx(mean_loss_alone(model).item(), rel=1e-5)


@pytest.mark.parametrize("batching", BATCHING)
def test_an_update_has_the_gradient_of_the_documents_alone(tmp_path, shards, batching):
    model, mix = language_model(), mix_of(shards, **BATCHING[batching])
    expected = weights_after_a_step(model, mean_loss_alone(model))
    trainer_of(model, tmp_path, {"gradient_accumulation_steps": len(mix)}, train_dataset=mix).train()
    assert torch.allclose(weights_of(model), expected, atol=1e-5)


def test_an_encoder_does_not_see_the_padding_of_a_multiple(tmp_path, shards):
    model = language_model("megatron-bert")
    metrics = trainer_of(model, tmp_path).evaluate(mix_of(shards, pack={"length": 24, "multiple": 4}))
    assert metrics["eval_loss"] == pytest.approx(mean_loss_alone(model).item(), rel=1e-5)


def test_batches_without_a_label_do_no_harm(tmp_path):
    shards = write_documents(tmp_path, labels=lambda ids: ids if ids == DOCUMENTS[9] else [-100] * len(ids))
    model = language_model()
    before = weights_of(model)
    trainer = trainer_of(model, tmp_path, train_dataset=mix_of(shards, pad=True))
    assert trainer.train().training_loss == 0 and torch.equal(weights_of(model), before)
    loss = trainer.evaluate(mix_of(shards, pad=True))["eval_loss"]
    assert loss == pytest.approx(mean_loss_alone(model, DOCUMENTS[9:10]).item(), rel=1e-5)


def test_predictions_of_a_flat_row_come_back_in_rows(tmp_path, shards, monkeypatch):
    model, mix = language_model(), mix_of(shards, 3, pack=24)
    expected = trainer_of(model, tmp_path).predict(mix)
    use_flash_attention(model, monkeypatch)
    predicted = trainer_of(model, tmp_path).predict(mix)
    assert np.array_equal(predicted.label_ids, expected.label_ids)
    assert np.allclose(predicted.predictions, expected.predictions, atol=1e-4)
    assert predicted.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


@pytest.mark.parametrize("packed", ["train_dataset", "eval_dataset"])
def test_a_model_that_mixes_documents_is_refused_before_the_first_step(tmp_path, shards, packed):
    model = language_model("bloom")
    before = weights_of(model)
    datasets = {"train_dataset": mix_of(shards, pad=True), packed: mix_of(shards, pack=24)}
    with pytest.raises(shardmix.ConfigError, match=r"pack: \{isolate: false\}"):
        trainer_of(model, tmp_path, **datasets).train()
    assert torch.equal(weights_of(model), before)
    datasets[packed] = mix_of(shards, pack={"length": 24, "isolate": False})
    assert trainer_of(model, tmp_path, **datasets).train().global_step == 1


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_classifier_does_not_see_the_padding(tmp_path, kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, pad_token_id=END, initializer_range=0.3)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    shards = write_documents(tmp_path, label=lambda ids: len(ids) % 2)
    predicted = trainer_of(model, tmp_path).predict(mix_of(shards, pad=True))
    alone = torch.cat([model(torch.tensor([ids])).logits for ids in DOCUMENTS]).detach()
    assert np.allclose(predicted.predictions, alone, atol=1e-4)
    expected = torch.nn.functional.cross_entropy(alone, torch.tensor([len(ids) % 2 for ids in DOCUMENTS]))
    assert predicted.metrics["test_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_labels_that_a_collate_copies_from_padded_ids_are_masked(tmp_path):
    def with_labels(samples):
        batch = shardmix.collate(samples)
        return batch | {"labels": batch["input_ids"].clone()}

    def as_array(sample):
        return {"input_ids": np.array(sample["input_ids"])}

    mix = mix_of(write_documents(tmp_path), pad=True, transform=as_array, collate=with_labels)
    batch = first_batch(language_model(), mix, tmp_path)
    assert batch["attention_mask"].sum(1).tolist() == [len(ids) for ids in DOCUMENTS[:4]]
    assert torch.equal(batch["labels"] == -100, batch["attention_mask"] == 0)


def test_columns_get_the_types_of_the_default_collator(tmp_path, shards):
    rows = [{"input_ids": [1, 2, number], "label": number / 4} for number in range(4)]
    batch = first_batch(language_model(), mix_of(write_file(tmp_path / "even.parquet", rows)), tmp_path)
    torch.testing.assert_close(dict(batch), transformers.default_data_collator(rows))
    with pytest.raises(shardmix.DataError, match=r"'input_ids' differs in length.*pad: true"):
        first_batch(language_model(), mix_of(shards), tmp_path)


def test_a_data_collator_gets_packed_rows_and_cannot_join_their_documents(tmp_path, shards, words):
    model, mix = language_model(), mix_of(shards, pack={"length": 24, "end_token": END})
    for_single_documents = transformers.DataCollatorForLanguageModeling(words, mlm=False)

    def collator(rows):
        batch = for_single_documents([{"input_ids": row["input_ids"]} for row in rows])
        batch["labels"][batch["labels"] == END] = -100
        return batch

    loss = trainer_of(model, tmp_path, data_collator=collator).evaluate(mix)["eval_loss"]
    assert loss == pytest.approx(mean_loss_alone(model).item(), rel=1e-5)
    with pytest.raises(shardmix.ConfigError, match="data_collator has moved the tokens or changed the position_ids"):
        trainer_of(model, tmp_path, data_collator=transformers.DataCollatorWithFlattening()).evaluate(mix)


def test_the_prompts_of_tokenized_chats_get_no_loss(tmp_path, words):
    def trained_tokens(shards, settings, **options):
        batch = first_batch(model, mix_of(shards, len(DOCUMENTS), **settings), tmp_path, **options)
        return sorted(batch["labels"][batch["labels"] != -100].tolist())

    def without_prompt(ids):
        return [int(place > 1) for place in range(len(ids))]

    model, answers = language_model(), sorted(token for ids in DOCUMENTS for token in ids[2:])
    words.pad_token = words.convert_ids_to_tokens(END)
    copies_ids = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    shards = write_documents(tmp_path, completion_mask=without_prompt)
    assert trained_tokens(shards, {"pad": True}) == answers
    assert trained_tokens(shards, {"pack": 24}, data_collator=copies_ids) == answers
    with pytest.raises(shardmix.ConfigError, match="completion_mask, which the data_collator does not get"):
        trained_tokens(shards, {}, data_collator=copies_ids)

    shards = write_documents(tmp_path, labels=list, assistant_masks=without_prompt)
    assert trained_tokens(shards, {"pad": True}) == answers
    assert trained_tokens(shards, {}, data_collator=transformers.DataCollatorForSeq2Seq(words)) == answers

    with pytest.raises(shardmix.DataError, match=r"loss_mask beside it has 1 entries.*leave loss_mask out"):
        trained_tokens(write_documents(tmp_path, loss_mask=lambda ids: [1]), {"pad": True})


@pytest.mark.parametrize(
    "settings", [{"pad": True}, {"collate": shardmix.collate}, {"pack": {"length": 24, "by": "n"}}]
)
def test_a_data_collator_that_cannot_be_honoured_is_refused(tmp_path, settings):
    mix = mix_of(write_documents(tmp_path, n=len), **settings)
    with pytest.raises(shardmix.ConfigError, match="data_collator"):
        first_batch(language_model(), mix, tmp_path, data_collator=shardmix.collate)


@pytest.mark.parametrize("settings", [{}, {"pad": True}, {"pack": 24}])
def test_a_processing_class_needs_no_setting(tmp_path, words, settings):
    mix = mix_of(write_documents(tmp_path), **settings)
    batch = first_batch(language_model(), mix, tmp_path, processing_class=words)
    assert len(batch["input_ids"]) == 4 and ("attention_mask" in batch) == ("pack" not in settings)


@pytest.mark.parametrize("stop", ["total", "never", {"steps": 2}])
def test_an_evaluation_that_is_not_of_each_sample_once_is_refused_before_training(tmp_path, shards, stop):
    held_out = {"first": mix_of(shards, pad=True), "second": mix_of(shards, pad=True, stop=stop)}
    trainer = trainer_of(language_model(), tmp_path, train_dataset=mix_of(shards, pad=True), eval_dataset=held_out)
    for action in (trainer.train, trainer.evaluate):
        with pytest.raises(shardmix.ConfigError, match='stop="once"'):
            action()
    assert trainer.state.global_step == 0


def test_a_trainer_that_runs_alone_on_one_of_several_ranks_is_refused(tmp_path, shards, monkeypatch):
    with pytest.raises(shardmix.ConfigError, match="world_size=2, but the Trainer has it as data-parallel rank 0 of 1"):
        first_batch(language_model(), mix_of(shards, pack=24, rank=0, world_size=2), tmp_path)
    trainer = trainer_of(language_model(), tmp_path, train_dataset=mix_of(shards, pack=24))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(shardmix.ConfigError, match=r"runs alone.*use_cpu=True"):
        trainer.train()


def test_groups_that_share_a_batch_are_one_rank(tmp_path, shards, monkeypatch):
    """No job on the CPU can have context parallelism, so this Trainer is only told that it has."""
    import accelerate

    trainer = trainer_of(language_model(), tmp_path, train_dataset=mix_of(shards, pack=24))
    config = accelerate.ParallelismConfig(dp_shard_size=2, cp_size=2, tp_size=2)
    monkeypatch.setattr(type(trainer.accelerator), "parallelism_config", config)
    monkeypatch.setattr(type(trainer.args), "world_size", 8)
    parallelism = Parallelism(trainer)
    assert [parallelism.data_rank(process) for process in range(8)] == [0, 0, 0, 0, 1, 1, 1, 1]
    assert list(filter(parallelism.is_first_of_group, range(8))) == [0, 4]
    with pytest.raises(shardmix.ConfigError, match=r"context parallelism.*isolate: false"):
        trainer.get_train_dataloader()
