"""Run by test_trainer_ranks.py. Each of two ranks checks its results against the documents taken one by one.

The ranks are forked, since imports take most of the time and torchrun would repeat them in each.
"""

import gc
import os
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

import shardmix
from shardmix.huggingface import model_inputs
from tests.support.language_models import (
    DOCUMENTS,
    language_model,
    mean_loss_alone,
    mix_of,
    trainer_of,
    weights_after_a_step,
    weights_of,
)

folder, shards = Path(sys.argv[1]), sys.argv[2]
EXPECTED_LOSS = pytest.approx(mean_loss_alone(language_model()).item(), rel=1e-5)


def logged_loss(trainer):
    trainer.args.logging_steps = 1
    trainer.train()
    return trainer.state.log_history[0]["loss"]


def padding_is_not_among_the_loss_tokens():
    """21 documents make three batches of 7 or a few packed rows, so a rank has a batch that is all padding."""
    for mix in (mix_of(shards, 7, pad=True), mix_of(shards, 8, pack=24)):
        model = language_model()
        expected = weights_after_a_step(model, mean_loss_alone(model))
        trainer = trainer_of(model, folder, {"gradient_accumulation_steps": 2}, train_dataset=mix)
        assert trainer.evaluate(mix)["eval_loss"] == EXPECTED_LOSS
        assert logged_loss(trainer) == EXPECTED_LOSS
        assert torch.allclose(weights_of(model), expected, atol=1e-5)
        assert trainer.steps_of("a", f"documents.parquet:{len(DOCUMENTS) - 1}") == [1]


def each_subset_has_its_loss():
    """The one document of "b" is on one rank only, and a batch of padding repeats real rows."""
    model = language_model()
    keys = {"a": range(1, len(DOCUMENTS)), "b": [0]}
    subsets = {
        name: {"shards": shards, "where": {"__key__": [f"documents.parquet:{number}" for number in numbers]}}
        for name, numbers in keys.items()
    }
    for settings in ({"pad": True}, {"pack": 24}):
        options = {} if "pack" in settings else {"compute_metrics": lambda _: {}}  # which keeps the batches mixed
        metrics = trainer_of(model, folder, **options).evaluate(shardmix.Mixer(subsets, 5, stop="once", **settings))
        assert metrics["eval_loss"] == EXPECTED_LOSS
        for name, documents in (("a", DOCUMENTS[1:]), ("b", DOCUMENTS[:1])):
            assert metrics[f"eval_{name}_loss"] == pytest.approx(mean_loss_alone(model, documents).item(), rel=1e-5)


def padding_does_not_dilute_the_losses_of_batches():
    model = language_model()
    model.accepts_loss_kwargs = False
    batches = [batch for rank in (0, 1) for batch in mix_of(shards, 7, rank=rank, world_size=2)]
    losses = [mean_loss_alone(model, batch["input_ids"]) for batch in batches if not batch["__pad__"].any()]
    assert (len(losses), len(batches)) == (3, 4)
    expected = weights_after_a_step(model, sum(losses) / 3)
    mix = mix_of(shards, 7, pad=True)
    trainer_of(model, folder, {"gradient_accumulation_steps": 2}, train_dataset=mix).train()
    assert torch.allclose(weights_of(model), expected, atol=1e-5)


def a_sharded_model_is_probed():
    model = language_model()
    for module in (*model.model.layers, model):
        fully_shard(module)
    [batch] = mix_of(shards, 16, pack=24, world_size=1)
    loss = model(**model_inputs(batch, model)).loss
    loss.backward()
    assert loss.item() == EXPECTED_LOSS


def a_tensor_parallel_group_is_one_rank():
    accelerate.ParallelismConfig._validate_accelerator = lambda *_: None  # it asks for GPUs
    sharding = DistributedConfig(tp_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=sharding)
    mix = mix_of(shards, 2, pack=24)
    rows = sum(int((~batch["__pad__"]).sum()) for batch in mix_of(shards, 2, pack=24, world_size=1))
    trainer = trainer_of(model, folder, {"gradient_accumulation_steps": rows}, train_dataset=mix)
    predicted = trainer.predict(mix)
    assert predicted.metrics["test_loss"] == EXPECTED_LOSS and len(predicted.label_ids) == rows
    assert logged_loss(trainer) == EXPECTED_LOSS
    with pytest.raises(shardmix.ConfigError, match="Leave rank and world_size out"):
        trainer.evaluate(mix_of(shards, pack=24, rank=dist.get_rank(), world_size=2))


def a_wrong_rank_is_refused_on_all():
    with pytest.raises(shardmix.ConfigError, match="in process 1 the mix has rank=0"):
        trainer_of(language_model(), folder).evaluate(mix_of(shards, pack=24, rank=0, world_size=2))


def run_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    padding_is_not_among_the_loss_tokens()
    each_subset_has_its_loss()
    padding_does_not_dilute_the_losses_of_batches()
    a_wrong_rank_is_refused_on_all()
    a_sharded_model_is_probed()
    a_tensor_parallel_group_is_one_rank()
    dist.barrier()
    dist.destroy_process_group()


gc.freeze()  # the Trainer collects garbage in each run
torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
