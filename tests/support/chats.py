"""Chat templates in the manner of some well-known ones, a tokenizer for them, and chats.

In each template, [[ and ]] stand around an assistant's turn. `plain` removes them, and `tagged` makes generation tags
of them, so that transformers can say which tokens they enclose.
"""

import functools
import itertools

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import shardmix

CHATML = """
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
  {%- if loop.first and message.role != 'system' %}{{ '<|im_start|>system\\nBe kind.<|im_end|>\\n' }}{% endif %}
  {{- '<|im_start|>' + message.role + '\\n' }}
  {%- if message.role == 'assistant' %}[[
    {{- message.content }}
    {%- for call in message.tool_calls %}
      {{- '<call>' + call.function.name + call.function.arguments | tojson + '</call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}]]
  {%- else %}{{ message.content + '<|im_end|>\\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

LLAMA = """
{%- macro header(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\\n\\n' }}{% endmacro %}
{{- bos_token + header('system') + 'Today: ' + strftime_now('%d %b %Y') + '\\n' }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=2) }}{% endfor %}
{%- if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% set messages = messages[1:] %}{% endif %}
{{- '<|eot_id|>' }}
{%- for message in messages %}
  {%- if 'tool_calls' in message %}
    {{- header('assistant') }}[[{{ message.tool_calls[0].function | tojson }}<|eom_id|>]]
  {%- elif message.role == 'assistant' %}{{ header('assistant') }}[[{{ message.content | trim }}<|eot_id|>]]
  {%- elif message.role == 'tool' %}{{ header('ipython') + message.content | tojson }}<|eot_id|>
  {%- else %}{{ header(message.role) + message.content | trim }}<|eot_id|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""

GEMMA = """
{%- macro said(content) %}
  {%- if content is string %}{{ content | trim }}{% else %}{% for part in content %}{{ part.text | trim }}{% endfor %}
  {%- endif %}
{%- endmacro %}
{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- for message in messages[1 if has_system else 0:] %}
  {%- if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}
  {%- if message.role == 'user' %}
    {{- '<start_of_turn>user\\n' + (messages[0].content + '\\n\\n' if has_system and loop.first else '') }}
    {{- said(message.content) + '<end_of_turn>\\n' }}
  {%- else %}{{ '<start_of_turn>model\\n' }}[[{{ said(message.content) + '<end_of_turn>\\n' }}]]{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""

# Only the answer to the last question keeps its reasoning, whose opening tag is in the generation prompt.
REASONING = """
{%- set seen = namespace(question=0) %}
{%- for message in messages %}{% if message.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\\n' }}
  {%- set before, _, answer = message.content.rpartition('</think>') %}
  {%- if message.role != 'assistant' %}{{ message.content + '<|im_end|>\\n' }}
  {%- elif loop.index0 < seen.question %}[[{{ answer + '<|im_end|>\\n' }}]]
  {%- elif enable_thinking is false %}{{ '<think></think>' }}[[{{ answer + '<|im_end|>\\n' }}]]
  {%- else %}{{ '<think>' }}[[
    {{- message.reasoning_content or before.removeprefix('<think>') }}{{ '</think>' + answer + '<|im_end|>\\n' }}]]
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n<think>' + ('</think>' if enable_thinking is false else '') }}
{%- endif %}"""

# The header is the end of the question, and is no special token.
INSTRUCTIONS = """
{%- for message in messages %}
  {%- if message.role == 'user' %}{{ bos_token + '[INST] ' + message.content + ' [/INST]' }}
  {%- elif message.role == 'assistant' %}[[{{ ' ' + message.content + eos_token }}]]{% endif %}
{%- endfor %}"""

# No loop takes the messages themselves.
INDEXED = """
{%- for number in range(messages | length) %}
  {{- '<|im_start|>' + messages[number].role + '\\n' }}
  {%- if messages[number].role == 'assistant' %}[[{{ messages[number].content + '<|im_end|>\\n' }}]]
  {%- else %}{{ messages[number].content + '<|im_end|>\\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["<|eom_id|>", "<start_of_turn>", "<end_of_turn>", "<image>"]
WORDS = ["the", "assistant", "user", "system", "model", "says", "yes", "no", "and", "why"]
WORDS += ["größe", "🙂", "[/INST]", "{{7*7}}", "{%x%}"]


def plain(template):
    return template.replace("[[", "").replace("]]", "")


def tagged(template):
    return template.replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")


@functools.cache
def tokenizer():
    """Byte pairs, among them two line breaks, so that tokens merge where a header meets a message."""
    found = Tokenizer(models.BPE())
    found.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    found.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    found.train_from_iterator([*WORDS[:10], *(f" {word}" for word in WORDS[:10]), "\n\n"], trainer)
    found.add_tokens(["<think>", "</think>"])
    return found


def model_tokenizer(template=None):
    from transformers import PreTrainedTokenizerFast

    names = {"bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer(), chat_template=template, **names)


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def exchange(*texts):
    return [turn(role, text) for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def random_chat(number, system=True):
    """Messages that may be empty, or have space and line breaks at their ends."""
    rng = np.random.default_rng(number)

    def text():
        return rng.choice(["", "\n", " "]) + " ".join(rng.choice(WORDS, rng.integers(5))) + rng.choice(["", "\n"])

    messages = exchange(*(str(text()) for _ in range(rng.integers(2, 8))))
    return [turn("system", "no why")] * (system and number % 2) + messages


def chat_mix(shards, template=CHATML, subset=(), pack=(), **settings):
    """A mix that gives each chat once."""
    pack = {"length": 512, "tokenizer": tokenizer(), "chat": "messages", "template": plain(template), **dict(pack)}
    settings = {"batch_size": 4, "stop": "once", **settings}
    return shardmix.Mixer({"sft": {"shards": shards, **dict(subset)}}, pack=pack, **settings)


def documents_in(batches):
    """The ids and the labels of each piece, by its key."""
    found = {}
    for batch in batches:
        for row, keys in enumerate(batch["__key__"]):
            if "__pad__" in batch and batch["__pad__"][row]:
                continue
            ids, labels, pieces = (np.asarray(batch[name][row]) for name in ("input_ids", "labels", "sequence_ids"))
            for piece, key in enumerate(keys):
                assert key not in found
                found[key] = ids[pieces == piece].tolist(), labels[pieces == piece].tolist()
    return found


def in_stored_order(batches):
    found = documents_in(batches)
    return [found[key] for key in sorted(found, key=lambda key: (len(key), key))]


def marked(ids, labels):
    """A document's text, with [[ and ]] around what is trained on."""
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
    text = ""
    for is_trained, run in itertools.groupby(zip(ids, labels), lambda pair: pair[1] != -100):
        part = tokenizer().decode([token for token, _ in run], skip_special_tokens=False)
        text += f"[[{part}]]" if is_trained else part
    return text


def texts_in(batches):
    return [marked(*document) for document in in_stored_order(batches)]


def by_transformers(template, messages, **options):
    """The ids of `apply_chat_template`, and the labels that its mask gives."""
    found = _with_template(template).apply_chat_template(
        messages, return_dict=True, return_assistant_tokens_mask=True, **options
    )
    ids = found["input_ids"]
    return ids, [token if is_trained else -100 for token, is_trained in zip(ids, found["assistant_masks"])]


@functools.cache
def _with_template(template):
    return model_tokenizer(tagged(template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")))
