"""`model_inputs` gives each packed document the logits that it has alone, or refuses the model."""

# ruff: noqa: E402

import random

import pytest
import torch

transformers = pytest.importorskip("transformers", exc_type=ImportError)  # the lowest versions do not suffice for it

import shardmix
from shardmix.huggingface import model_inputs
from tests.support.language_models import SIZES, language_model, mix_of, use_flash_attention, write_documents

REFUSAL = r"batching: by_length.*pack: \{isolate: false\}"
CONVOLUTION = {"layer_types": ["conv", "full_attention"]}


@pytest.fixture
def batch(tmp_path):
    return next(iter(mix_of(write_documents(tmp_path), 3, pack=24)))


def assert_documents_are_apart(model, batch):
    keywords = model_inputs(batch, model)
    logits = model(**keywords)["logits"].view(*batch["input_ids"].shape, -1)
    for ids, numbers, row in zip(batch["input_ids"], batch["sequence_ids"], logits):
        assert numbers.max() > 0
        for number in range(numbers.max() + 1):
            alone = model(input_ids=ids[None, numbers == number])["logits"][0]
            assert torch.allclose(row[numbers == number], alone, atol=1e-4)
    return keywords


def llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    config = transformers.LlavaConfig(text_config=transformers.LlamaConfig(**SIZES), vision_config=vision)
    return transformers.LlavaForConditionalGeneration(config).eval()


class RunningSum(torch.nn.Module):
    """A recurrent model, which starts afresh where `seq_idx` changes, as the kernels of Mamba do."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(SIZES["vocab_size"], 8), torch.nn.Linear(8, 8)

    def forward(self, input_ids, seq_idx=None):
        numbers = torch.zeros_like(input_ids) if seq_idx is None else seq_idx
        is_seen = (numbers[:, :, None] == numbers[:, None]).tril()
        return {"logits": self.head(is_seen.float() @ self.embedding(input_ids))}


class RunningSumBySequenceIds(RunningSum):
    def forward(self, input_ids, sequence_ids=None):
        return super().forward(input_ids, sequence_ids)


class RunningSumWithPositionsOfTheRow(RunningSum):
    def forward(self, input_ids, seq_idx=None):
        return {"logits": super().forward(input_ids, seq_idx)["logits"] + torch.arange(input_ids.shape[1])[:, None]}


MODELS = {
    "by positions": language_model,
    "with a sliding window": lambda: language_model("mistral", sliding_window=3),
    "with a nested cache": llava,
    "by a causal mask": lambda: language_model("mpt"),
    "by a bidirectional mask": lambda: language_model("megatron-bert"),
    "by seq_idx": RunningSum,
    "by sequence_ids": RunningSumBySequenceIds,
}


@pytest.mark.parametrize("name", MODELS)
def test_documents_are_kept_apart(batch, name):
    assert assert_documents_are_apart(MODELS[name](), batch)["input_ids"].shape == (3, 24)


@pytest.mark.parametrize("name", MODELS)
def test_the_padding_of_a_multiple_is_never_seen(tmp_path, name):
    batch = next(iter(mix_of(write_documents(tmp_path), 3, pack={"length": 32, "multiple": 4})))
    keywords = assert_documents_are_apart(MODELS[name](), batch)
    if "position_ids" in keywords:  # only an encoder needs the padding apart
        assert torch.equal(keywords["position_ids"], batch["position_ids"]) == ("bidirectional" not in name)


def test_flash_attention_gets_segments_that_are_multiples(tmp_path, monkeypatch):
    batch = next(iter(mix_of(write_documents(tmp_path), 3, pack={"length": 32, "multiple": 4})))
    model = language_model()
    use_flash_attention(model, monkeypatch)
    assert not (assert_documents_are_apart(model, batch)["cu_seq_lens_q"] % 4).any()


def test_flash_attention_gets_one_flat_row_also_after_another_attention(batch, monkeypatch):
    model = language_model()
    model_inputs(batch, model)
    use_flash_attention(model, monkeypatch)
    keywords = assert_documents_are_apart(model, batch)
    assert keywords["labels"].tolist() == [batch["labels"].flatten().tolist()]
    assert type(keywords["max_length_q"]) is int


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_leak_is_found_that_does_not_reach_the_logits_yet(batch, dtype):
    model = language_model("lfm2", **CONVOLUTION, initializer_range=0.02).to(dtype)
    torch.nn.init.zeros_(model.model.layers[0].conv.out_proj.weight)
    with pytest.raises(shardmix.ConfigError, match=f"Lfm2ForCausalLM.*change with the document before.*{REFUSAL}"):
        model_inputs(batch, model)


def test_documents_that_are_apart_but_have_other_positions_are_refused(batch):
    with pytest.raises(shardmix.ConfigError, match=REFUSAL):
        model_inputs(batch, RunningSumWithPositionsOfTheRow())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_that_changes_the_choice_of_experts_is_no_leak(batch, dtype):
    def rounded_at_random(module, args, output):
        return (output.float() * (1 + torch.finfo(dtype).eps / 4 * torch.randn(output.shape))).to(dtype)

    experts = {"num_local_experts": 16, "num_experts_per_tok": 1, "num_hidden_layers": 8}
    model = language_model("mixtral", **experts).to(dtype)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(rounded_at_random)
    assert model_inputs(batch, model).keys() == {"input_ids", "position_ids", "labels", "use_cache"}


def test_the_probe_runs_once_and_leaves_no_trace(batch):
    model = language_model(attention_dropout=0.5).train()
    model.model.norm.eval()
    model.activation_checkpointing_enable()
    modes = [module.training for module in model.modules()]
    outer_calls, inner_calls = [], []
    model.register_forward_hook(lambda *_: outer_calls.append(1))
    model.lm_head.register_forward_hook(lambda *_: inner_calls.append(1))
    of_torch, of_python = torch.get_rng_state(), random.getstate()

    with torch.autocast("cpu", torch.bfloat16):
        keywords = model_inputs(batch, model)
        assert torch.equal(torch.get_rng_state(), of_torch) and random.getstate() == of_python
        assert [module.training for module in model.modules()] == modes
        assert not any(module._forward_pre_hooks for module in model.modules())
        assert all(weight.grad is None for weight in model.parameters())
        model_inputs(batch, torch.nn.DataParallel(torch.compile(model, backend="eager")))
        assert (len(outer_calls), len(inner_calls)) == (0, 3)  # alone, packed, and with another last token
        model(**keywords).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_rows_of_padding_get_no_labels(batch):
    batch["__pad__"] = torch.tensor([False, False, True])
    labels = model_inputs(batch, language_model())["labels"]
    assert torch.equal(labels[:2], batch["labels"][:2]) and set(labels[2].tolist()) == {-100}


def test_a_mask_of_the_padding_is_replaced_and_any_other_is_refused(batch):
    model = language_model()
    assert_documents_are_apart(model, batch | {"attention_mask": batch["sequence_ids"] >= 0})
    with pytest.raises(shardmix.ConfigError, match="attention_mask of a packed batch"):
        model_inputs(batch | {"attention_mask": batch["sequence_ids"] > 0}, model)
    with pytest.raises(shardmix.ConfigError, match="needs the tensors input_ids and position_ids"):
        model_inputs({"input_ids": batch["input_ids"]}, model)
