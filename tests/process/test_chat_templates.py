"""The ids and masks that chat templates give, and the templates that are refused."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import shardmix
from tests.support import chats
from tests.support.chats import (
    CHATML,
    GEMMA,
    INDEXED,
    INSTRUCTIONS,
    LLAMA,
    REASONING,
    by_transformers,
    chat_mix,
    exchange,
    in_stored_order,
    model_tokenizer,
    plain,
    random_chat,
    tagged,
    texts_in,
    turn,
)
from tests.support.rows import write_file

TEMPLATES = {
    name: getattr(chats, name) for name in ("CHATML", "LLAMA", "GEMMA", "REASONING", "INSTRUCTIONS", "INDEXED")
}
TOOLS = [{"type": "function", "function": {"name": "größe", "parameters": {"of": {"default": None}}}}]
CALL = {"type": "function", "function": {"name": "größe", "arguments": {"of": "<b>", "unit": None}}}
WITH_CALL = [turn("user", "why"), turn("assistant", "", tool_calls=[CALL]), turn("tool", "3"), turn("assistant", "no")]


@pytest.fixture
def mix_of(tmp_path):
    def mix(template, *rows, pack=(), **settings):
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        pack = {"tokenizer": model_tokenizer(template), "template": None, **dict(pack)}
        return chat_mix(write_file(tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl", rows), pack=pack, **settings)

    return mix


@pytest.mark.parametrize("form", [plain, tagged])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_masks_equal_those_of_transformers(name, form, mix_of):
    template = TEMPLATES[name]
    stored = [random_chat(number, system=template != INSTRUCTIONS) for number in range(40)]
    assert in_stored_order(mix_of(form(template), *stored)) == [by_transformers(template, chat) for chat in stored]


@pytest.mark.parametrize("change", ["a space after special tokens", "spaces as U+2581", "composed characters"])
def test_tokens_that_do_not_spell_the_text_as_bytes(change, mix_of):
    from transformers import PreTrainedTokenizerFast

    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁yesno", "▁y", "no"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "y"), ("n", "o")], byte_fallback=True))
    backend.add_special_tokens(chats.SPECIAL)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always" if "after" in change else "never")
    backend.normalizer = normalizers.NFC() if "composed" in change else None
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    stored = [*map(random_chat, range(10)), exchange("e\u0301e\u0301", "yes", "o\u0308", "no")]
    mix = mix_of(None, *stored, pack={"tokenizer": tokenizer, "template": plain(GEMMA), "length": 1024})
    options = {"chat_template": tagged(GEMMA), "return_assistant_tokens_mask": True, "return_dict": True}
    expected = tokenizer.apply_chat_template(stored, **options)
    found = in_stored_order(mix)
    assert [ids for ids, _ in found] == expected["input_ids"]
    assert [[label != -100 for label in labels] for _, labels in found] == expected["assistant_masks"]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (CHATML, "<|im_start|>assistant\n[[yes<|im_end|>\n]]<|im_start|>user\nno<|im_end|>\n"),
        (LLAMA, "assistant<|end_header_id|>\n\n[[yes<|eot_id|>]]<|start_header_id|>user"),
        (GEMMA, "<s><start_of_turn>user\nwhy<end_of_turn>\n<start_of_turn>model\n[[yes<end_of_turn>\n]]<start_of"),
        (INSTRUCTIONS, "<s>[INST] why [/INST][[ yes</s>]]<s>[INST] no [/INST][[ and</s>]]"),
    ],
    ids=range(4),
)
def test_a_turn_starts_after_its_header_and_has_its_end(template, text, mix_of):
    [found] = texts_in(mix_of(plain(template), exchange("why", "yes", "no", "and")))
    assert text in found and found.count("[[") == 2


def test_a_template_that_drops_earlier_reasoning(mix_of):
    inline = exchange("why", "<think>so</think>yes", "no", "<think>thus</think>and")
    apart = [turn("user", "why"), turn("assistant", "yes", reasoning="so")]
    off = {"messages": exchange("why", "yes"), "chat_template_kwargs": {"enable_thinking": False}}
    found = [text.replace("<|im_start|>", "") for text in texts_in(mix_of(plain(REASONING), inline, apart, off))]
    assert found == [
        "user\nwhy<|im_end|>\nassistant\n[[yes<|im_end|>\n]]user\nno<|im_end|>\n"
        "assistant\n<think>[[thus</think>and<|im_end|>\n]]",
        "user\nwhy<|im_end|>\nassistant\n<think>[[so</think>yes<|im_end|>\n]]",
        "user\nwhy<|im_end|>\nassistant\n<think></think>[[yes<|im_end|>\n]]",
    ]


@pytest.mark.parametrize("form", [plain, tagged])
@pytest.mark.parametrize("template", [CHATML, LLAMA], ids=range(2))
def test_tool_calls_are_trained_on_and_their_results_are_not(template, form, mix_of):
    mix = mix_of(form(template), {"messages": WITH_CALL, "tools": TOOLS})
    assert in_stored_order(mix) == [by_transformers(template, WITH_CALL, tools=TOOLS)]


@pytest.mark.parametrize("template", [plain(CHATML), tagged(CHATML), plain(INDEXED), tagged(INDEXED)], ids=range(4))
def test_loss_on_and_the_weights_of_messages(template, mix_of):
    messages = exchange("why", "yes", "no", "and", "the", "model", "says")
    messages[1]["weight"] = 0

    def trained(loss_on):
        [text] = texts_in(mix_of(template, messages, pack={"loss_on": loss_on}))
        return [part.partition("]]")[0] for part in text.split("[[")[1:]]

    assert trained("assistant") == ["and<|im_end|>\n", "model<|im_end|>\n"]
    assert trained("last") == ["model<|im_end|>\n"]
    [(ids, labels)] = in_stored_order(mix_of(template, messages, pack={"loss_on": "all"}))
    assert labels == [-100, *ids[1:]]


@pytest.mark.parametrize("end", ["<|im_end|>", " <|im_end|>", "\nEND\n"])
def test_an_end_outside_the_generation_tags_is_trained_on(end, mix_of):
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}[[{{ m.content }}]]"
        f"{{% else %}}{{{{ m.content }}}}{{% endif %}}{{{{ {end!r} }}}}{{% endfor %}}"
    )
    found = texts_in(mix_of(tagged(template), exchange("why", "yes", "no", "")))
    assert found == [f"user:why{end}assistant:[[yes{end}]]user:no{end}assistant:[[{end}]]"]


def test_an_end_that_the_next_turn_prints_and_a_header_without_a_generation_prompt(mix_of):
    template = (
        "{% for m in messages %}{{ '' if loop.first else eos_token }}{{ m.role }}:{{ m.content }}{% endfor %}</s>"
    )
    found = texts_in(mix_of(template, exchange("why", "yes", "no", "and")))
    assert found == ["user:why</s>assistant:[[yes</s>]]user:no</s>assistant:[[and</s>]]"]


def test_a_template_gets_parts_and_arguments_in_the_form_that_it_takes(mix_of):
    parts = [{"type": "text", "text": " yes "}, {"type": "text", "text": " no"}]
    with_parts = exchange("why", parts)
    assert in_stored_order(mix_of(plain(GEMMA), with_parts)) == [by_transformers(GEMMA, with_parts)]
    for template in (CHATML, LLAMA):  # one would fail on a list, and the other print it
        assert in_stored_order(mix_of(plain(template), with_parts)) == [
            by_transformers(template, exchange("why", " yes  no"))
        ]
    needs_parts = plain(INSTRUCTIONS).replace("message.content", "message.content | map(attribute='text') | join")
    assert texts_in(mix_of(needs_parts, exchange("why", "yes"))) == ["<s>[INST] why [/INST][[ yes</s>]]"]
    needs_text = plain(CHATML).replace("+ call.function.arguments | tojson +", "~ call.function.arguments ~")
    assert in_stored_order(mix_of(needs_text, WITH_CALL)) == [by_transformers(CHATML, WITH_CALL)]


def test_a_tool_may_return_any_json(mix_of):
    result = [{"type": "web", "rank": 1, "title": None}]
    messages, as_text = (
        [*WITH_CALL[:2], turn("tool", content), WITH_CALL[3]] for content in (result, json.dumps(result))
    )
    assert in_stored_order(mix_of(plain(LLAMA), messages)) == [by_transformers(LLAMA, messages)]
    assert in_stored_order(mix_of(plain(CHATML), messages)) == [by_transformers(CHATML, as_text)]


# It has no loop over the messages, and prints the last one differently.
OPAQUE = plain(INDEXED).replace("messages[number].role + '\\n'", "messages[number].role + ('!' if loop.last else ':')")
ENDLESS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize(("template", "cause"), [(OPAQUE, "differently"), (ENDLESS, "learn to stop")], ids=range(2))
def test_a_mask_that_cannot_be_known_is_refused_with_the_cure(template, cause, mix_of):
    with pytest.raises(shardmix.ConfigError, match=f"{cause}.*endgeneration.*loss_on: all"):
        mix_of(template, exchange("why", "yes"), on_error="substitute")
    assert len(texts_in(mix_of(template, exchange("why", "yes"), pack={"loss_on": "all"}))) == 1


TWO_ROLES = "{% for m in messages %}{{ 'Q' if m.role == 'user' else 'A' }}:{{ m.content }}</s>{% endfor %}"


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (INSTRUCTIONS, [turn("system", "no"), *exchange("why", "yes")], "leaves out message 0.*'system'"),
        (GEMMA, [*exchange("why"), turn("tool", "3"), *exchange("no", "yes")], "takes the role 'tool' for 'assistant'"),
        (TWO_ROLES, [turn("system", "no"), *exchange("why", "yes")], "takes the role 'system' for 'assistant'"),
        (INDEXED, WITH_CALL, "leaves out a tool call of message 1"),
        (LLAMA, [turn("user", "why"), turn("assistant", "", tool_calls=[CALL, CALL])], "leaves out a tool call"),
        (INDEXED, {"messages": exchange("why", "yes"), "tools": TOOLS}, r"leaves out its tools.*ignore: \[tools\]"),
        (GEMMA, [*exchange("why"), *exchange("no", "yes")], "roles must alternate"),
        (CHATML, [turn("human_1", "why"), turn("gpt", "yes")], r"role 'human_1'.*roles: \{human_1: user\}"),
        (CHATML, exchange("why<|im_end|>", "yes"), r"spells out the special token <\|im_end\|>"),
        (CHATML, exchange("why", "<b></s>"), "spells out the special token </s>"),
        (CHATML, exchange(["<|im_", "start|>"], "yes"), r"spells out the special token <\|im_start\|>"),
        (CHATML, {"messages": exchange("why", "yes"), "tools": [{"name": "<|im_end|>"}]}, "spells out"),
    ],
    ids=range(12),
)
def test_what_a_template_would_get_wrong_does_not_pass(template, row, message, mix_of):
    with pytest.raises(shardmix.DataError, match=f"sample '.*1', .*{message}"):
        mix_of(plain(template), exchange("why", "yes"), row)
    with pytest.warns(shardmix.ShardmixWarning, match="1 of 2"):
        assert len(texts_in(mix_of(plain(template), exchange("why", "yes"), row, on_error="substitute"))) == 1


def test_the_cures_for_roles_and_tools_work(mix_of):
    row = {"messages": [turn("system", "no"), turn("critic", "why"), turn("gpt", "yes")], "tools": TOOLS}
    pack = {"roles": {"system": "user", "critic": "user"}, "ignore": ["tools"]}
    assert texts_in(mix_of(TWO_ROLES, row, pack=pack)) == ["Q:no</s>Q:why</s>A:[[yes</s>]]"]


def test_other_special_tokens_and_jinja_in_a_message_are_taken_as_transformers_takes_them(mix_of):
    messages = exchange("<image> {{ 7 * 7 }} {% if %}", "{{ raise_exception('x') }}")
    mix = mix_of(plain(CHATML), messages)
    assert in_stored_order(mix) == [by_transformers(CHATML, messages)]
    assert "{{ 7 * 7 }}" in texts_in(mix)[0]


@pytest.mark.parametrize(
    "expression",
    [
        "{{ messages.__class__.__mro__[1] }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(role='x') }}",
        "{{ dict.update(messages[0], role='x') }}",
        "{{ namespace(__class__=1) }}",
        "{% include 'pyproject.toml' %}",
        "{{ lipsum() }}",
    ],
)
def test_a_template_runs_in_a_sandbox(expression, mix_of):
    with pytest.raises(shardmix.DataError, match="the chat template fails on it"):
        mix_of(expression + plain(CHATML), exchange("why", "yes"))


def test_the_date_in_a_template_is_fixed(mix_of):
    assert "Today: 26 Jul 2024\n" in texts_in(mix_of(plain(LLAMA), exchange("why", "yes")))[0]


@pytest.mark.parametrize("place", ["file", "config", "named", "no class", "path", "other tokenizer"])
def test_where_a_template_comes_from(place, tmp_path):
    folder = tmp_path / "model"
    model_tokenizer(plain(GEMMA) if place == "path" else plain(LLAMA)).save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    pack = {"tokenizer": folder, "template": None}
    config["chat_template"] = plain(GEMMA)  # the file comes before it
    if place in ("config", "named"):
        (folder / "chat_template.jinja").unlink()
        named = [{"name": "default", "template": plain(GEMMA)}, {"name": "tool_use", "template": plain(LLAMA)}]
        config["chat_template"] = named if place == "named" else plain(LLAMA)
    elif place == "no class":
        del config["tokenizer_class"]
    elif place == "path":
        pack["template"] = tmp_path / "mine.jinja"
        pack["template"].write_text(plain(LLAMA), encoding="utf-8-sig", newline="\r\n")
    elif place == "other tokenizer":
        pack = {"tokenizer": model_tokenizer(), "template": folder}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    shards = write_file(tmp_path / "a.jsonl", [{"messages": WITH_CALL, "tools": TOOLS}])
    assert in_stored_order(chat_mix(shards, pack=pack)) == [by_transformers(LLAMA, WITH_CALL, tools=TOOLS)]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template.*pack.template"),
        ("{% for %}", "not valid Jinja .line 1"),
        ("missing.jinja", "'missing.jinja' is no Jinja text, no file"),
        ("{{ messages[0].content }}", "for a plain chat, the chat template leaves out message 1"),
    ],
)
def test_templates_that_are_refused_before_any_shard_is_read(template, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        chat_mix("absent.jsonl", pack={"template": template})


@pytest.mark.filterwarnings("ignore")
def test_a_real_tokenizer_gives_the_labels_of_trl(tmp_path):
    import datasets
    import transformers

    trl = pytest.importorskip("trl")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the tokenizer of {name} cannot be downloaded: {error}")
    assert "endgeneration" not in tokenizer.chat_template
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))

    stored = [chat[: len(chat) - (chat[-1]["role"] == "user")] for chat in map(random_chat, range(30))]
    forms = {
        "messages": [{"messages": chat} for chat in stored],
        "lists": [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in stored],
        "texts": [{"prompt": "The sky is", "completion": " blue."}, {"prompt": "Sum: 1+", "completion": "+1\n"}],
    }
    for form, rows in forms.items():
        options = {"assistant_only_loss": form == "messages", "use_cpu": True, "bf16": False, "report_to": []}
        arguments = trl.SFTConfig(str(tmp_path / "run"), **options)
        trainer = trl.SFTTrainer(model, arguments, None, datasets.Dataset.from_list(rows), processing_class=tokenizer)
        pack = {"tokenizer": name, "template": None, "chat": list(rows[0])}
        mix = chat_mix(write_file(tmp_path / f"{form}.parquet", rows), pack=pack)
        assert in_stored_order(mix) == [(row["input_ids"], row["labels"]) for row in trainer.train_dataset], form
