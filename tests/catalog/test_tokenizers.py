"""The ids of a text: as AutoTokenizer gives them, with one start token and one end token."""

import json
import pickle
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import tokenizers
from huggingface_hub.utils import LocalEntryNotFoundError

import shardmix
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer
from shardmix.config.lengths import Pack

WORDS = ["?", "<s>", "</s>", "a", "b", "\n", "<", ">", "s"]


def backend(template="<s> $A"):
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\w+|[^ ]"), "removed", invert=True)
    made.add_special_tokens(["<s>", "</s>"])
    made.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return made


def ids_of(given, text, **pack):
    """As a worker that was spawned has them."""
    tokenizer = Tokenizer(Pack(length=8, tokenizer=given, **pack), raw=False)
    return pickle.loads(pickle.dumps(tokenizer)).ids([text])[0]


def by_function(text):
    return backend("$A").encode(text).ids


def folder_with(folder, **configs):
    backend().save(str(folder / "tokenizer.json"))
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_a_text_gets_only_the_start_and_end_tokens_that_it_lacks(template):
    for text in ("a b", "<s>a b", "a b</s>", "<s>a b</s>"):
        assert ids_of(backend(template), text) == [1, 3, 4, 2]
    assert ids_of(backend(template), "<s>a</s>\n") == [1, 3, 2, 5]
    assert ids_of(backend(template), "a</s>b\n") == [1, 3, 2, 4, 5, 2]
    assert ids_of(backend(template), "") == [1, 2]


def test_other_ways_to_start_and_end():
    assert ids_of(backend("</s> $A"), "a") == [2, 3, 2]
    assert ids_of(backend("$A </s> <s>"), "a") == [3, 2, 1]
    assert ids_of(by_function, "a</s>\n", end_token=2) == [3, 2, 5]


@pytest.mark.parametrize(
    "configs",
    [
        {"tokenizer_config": {"added_tokens_decoder": {"9": {"content": "<b>", "special": True}}, "eos_token": "</s>"}},
        {"tokenizer_config": {"split_special_tokens": True, "add_bos_token": False, "eos_token": "</s>"}},
        {"tokenizer_config": {"additional_special_tokens": ["<b>"], "pad_token": "<a>", "eos_token": "</s>"}},
        {"tokenizer_config": {}, "special_tokens_map": {"eos_token": "<a>"}, "added_tokens": {"<b>": 9}},
    ],
)
def test_the_config_files_count_with_and_without_transformers(configs, tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    config = configs["tokenizer_config"] | {"tokenizer_class": "PreTrainedTokenizerFast"}
    folder, text = folder_with(tmp_path, **configs | {"tokenizer_config": config}), "a <b> <a> <s> b"
    auto = AutoTokenizer.from_pretrained(folder)
    expected = [*auto(text)["input_ids"], auto.eos_token_id]
    assert ids_of(folder, text) == ids_of(f"{folder}/tokenizer.json", text) == ids_of(auto, text) == expected
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert ids_of(folder, text) == expected


def test_a_class_that_rebuilds_the_tokenizer_is_followed(tmp_path):
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3}))
    made.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer", "do_lower_case": true}')
    assert ids_of(str(tmp_path), "A a") == [1, 3, 3, 2]


@pytest.mark.parametrize("status", [404, 502, None])
def test_only_a_config_that_is_known_to_be_absent_is_done_without(status, tmp_path, monkeypatch):
    def download(repository, name):
        if name == "tokenizer.json":
            return f"{folder_with(tmp_path)}/{name}"
        cause = OSError("failed")
        cause.response = status and SimpleNamespace(status_code=status)
        raise LocalEntryNotFoundError("not cached") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    if status == 404:
        assert ids_of("org/model", "a") == [1, 3, 2]
        return
    with pytest.raises(shardmix.ConfigError, match=r"cannot read the tokenizer_config\.json of 'org/model'"):
        ids_of("org/model", "a")


def test_a_damaged_config_and_dropout_are_refused(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": ')
    with pytest.raises(shardmix.ConfigError, match=r"cannot read the tokenizer_config\.json"):
        ids_of(folder_with(tmp_path), "a")
    with pytest.raises(shardmix.ConfigError, match="BPE dropout"):
        ids_of(tokenizers.Tokenizer(tokenizers.models.BPE(dropout=0.1)), "a")


def test_offline_only_the_main_config_must_be_in_the_cache(tmp_path, monkeypatch):
    def from_cache(repository, name):
        if not (tmp_path / name).exists():
            raise LocalEntryNotFoundError("not cached")
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", from_cache)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    folder_with(tmp_path)
    with pytest.raises(shardmix.ConfigError, match=r"cannot read the tokenizer_config\.json"):
        ids_of("org/model", "a")
    folder_with(tmp_path, tokenizer_config={"eos_token": "</s>"})
    assert ids_of("org/model", "a") == [1, 3, 2]
