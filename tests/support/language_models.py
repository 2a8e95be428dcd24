"""Tiny models of transformers, token data for them, and a Trainer that saves and prints nothing."""

import torch
import transformers

import shardmix
from shardmix.huggingface import Trainer
from tests.support.rows import write_file
from tests.support.tokens import END, ids_of

SIZES = {
    "vocab_size": END + 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
DOCUMENTS = [[END - 1, *ids_of(number, 6)[:15]] for number in range(21)]


def language_model(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"initializer_range": 0.3} | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def write_documents(folder, **more_fields):
    """DOCUMENTS as Parquet. Each further field is a function of a document's ids."""
    rows = [{"input_ids": ids} | {name: make(ids) for name, make in more_fields.items()} for ids in DOCUMENTS]
    return write_file(folder / "documents.parquet", rows)


def mix_of(shards, batch_size=4, **settings):
    return shardmix.Mixer({"a": shards}, batch_size, **{"stop": "once", "shuffle": False} | settings)


def mean_loss_alone(model, documents=DOCUMENTS):
    """The mean over all tokens, with each document in a call of its own."""
    logits = [model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1] for ids in documents]
    targets = torch.tensor([token for ids in documents for token in ids[1:]])
    return torch.nn.functional.cross_entropy(torch.cat(logits), targets)


def trainer_of(model, folder, arguments=(), **options):
    """Its first step subtracts the gradient from the weights."""
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "max_steps": 1}
    plain_descent = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    settings = quiet | plain_descent | dict(arguments)
    return Trainer(model, transformers.TrainingArguments(str(folder / "run"), **settings), **options)


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def weights_after_a_step(model, loss):
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return weights_of(model) - torch.cat([gradient.flatten() for gradient in gradients])


def use_flash_attention(model, monkeypatch):
    """transformers' own code for flash attention runs, with two plain functions in place of the kernels."""

    def attend(query, key, value, **_):
        scores = torch.einsum("...qhd,...khd->...hqk", query, key) / query.shape[-1] ** 0.5
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return torch.einsum("...hqk,...khd->...qhd", scores.masked_fill(is_later, -torch.inf).softmax(-1), value)

    def attend_within_bounds(query, key, value, cu_seqlens_q, **_):
        assert cu_seqlens_q.dtype == torch.int32
        lengths = cu_seqlens_q.diff().tolist()
        return torch.cat(list(map(attend, query.split(lengths), key.split(lengths), value.split(lengths))))

    kernels = (attend, attend_within_bounds, None, None, None), (dict, dict)
    monkeypatch.setattr(transformers.modeling_flash_attention_utils, "lazy_import_flash_attention", lambda *_: kernels)
    model.config._attn_implementation = "flash_attention_2"
