"""Documents whose lengths are exact or raw in each of the ways in which those can differ."""

import tokenizers

from tests.support.rows import write_rows

PLAIN, CHAT = "{words}", "<s> {words} </s>"


def _text(form, odd=None):
    def row(key, number):
        return {"id": key, "text": (odd if odd and number == 57 else form).format(words="a " * (1 + number * 7 % 11))}

    return row


def _padded(key, number):
    ids = [3] * (1 + number * 7 % 11)
    return {"id": key, "input_ids": [*ids, 9, 9], "attention_mask": [1] * len(ids) + [0, 0]}


ROWS = {"plain": _text(PLAIN), "chats": _text(CHAT), "one chat": _text(PLAIN, CHAT), "padded": _padded}


def settings_for(name, folder, shards=2):
    """Write three shards and a tokenizer, and return the settings of a mix of the first `shards`."""
    if not (folder / "tokenizer.json").exists():
        write_rows(folder, "a", [40, 40, 40], "jsonl", ROWS[name])
        made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "a": 3}, "?"))
        made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        made.add_special_tokens(["<s>", "</s>"])
        made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        made.save(str(folder / "tokenizer.json"))
    pack = {"length": 32} | ({} if name == "padded" else {"tokenizer": str(folder / "tokenizer.json")})
    subset = {"shards": f"{folder}/a-{{000..00{shards - 1}}}.jsonl", "key": "id"}
    return {"subsets": {"a": subset}, "batch_size": 2, "stop": "total", "pack": pack}
