"""Writes the data of a made-up world, in the forms that a language model's data comes in.

Each of its animals has a colour, a home and a food. Stories mention those, facts state them, and chats ask for them.
"""

import json
import random
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

ANIMALS = "fox owl bear frog hare wolf swan mole deer crab seal goat lynx wren newt toad".split()  # noqa: SIM905
COLOURS = ["red", "grey", "brown", "green", "white"]
HOMES = ["wood", "hill", "lake", "cave", "field", "marsh", "town"]
FOODS = ["nuts", "fish", "grass"]
END_OF_TEXT, START_OF_TURN, END_OF_TURN = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHARDS = 4


def traits_of(animal: str) -> tuple[str, str, str]:
    number = ANIMALS.index(animal)
    return COLOURS[number % len(COLOURS)], HOMES[number % len(HOMES)], FOODS[number % len(FOODS)]


def story(rng: random.Random, sentences: int) -> str:
    """Two animals take turns to do something. Only a model that remembers who they are can predict the names."""
    pair = rng.sample(ANIMALS, 2)
    told = []
    for number in range(sentences):
        animal, other = pair[number % 2], pair[1 - number % 2]
        colour, home, food = traits_of(animal)
        deed = rng.choice([f"met the {other}", f"went home to the {home}", f"gave the {other} some {food}"])
        told.append(f"the {colour} {animal} {deed} .")
    return " ".join(told)


def questions_about(animal: str) -> dict[str, str]:
    """Each question with its answer, which is also a fact."""
    colour, home, food = traits_of(animal)
    return {
        f"what colour is the {animal} ?": f"the {animal} is {colour} .",
        f"where does the {animal} live ?": f"the {animal} lives in the {home} .",
        f"what does the {animal} eat ?": f"the {animal} eats {food} .",
    }


ANSWERS = {question: answer for animal in ANIMALS for question, answer in questions_about(animal).items()}


def chat(rng: random.Random) -> list[dict[str, str]]:
    messages = []
    for question in rng.sample(list(ANSWERS), rng.randint(1, 2)):
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": ANSWERS[question]}]
    return messages


def word_tokenizer() -> PreTrainedTokenizerFast:
    """A tokenizer with an id for each word, and a chat template."""
    text = " ".join([story(random.Random(0), 100), *ANSWERS, *ANSWERS.values(), "user assistant"])
    words = ["<unk>", *sorted(set(text.split()))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([END_OF_TEXT, START_OF_TURN, END_OF_TURN])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT, chat_template=CHAT_TEMPLATE)


def write_megatron(prefix: Path, documents: list[list[int]]) -> None:
    """Write the .bin and .idx that Megatron's preprocessing would."""
    lengths = np.array([len(ids) for ids in documents], "<i4")
    offsets = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    first_sequences = np.arange(len(documents) + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(first_sequences))  # 8 is uint16
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + first_sequences.tobytes())
    np.concatenate(documents).astype("<u2").tofile(prefix.with_suffix(".bin"))


def write_lines(path: Path, rows: list[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data(folder: Path, tokens: int) -> None:
    """Write a tokenizer, and about as much data as a pretraining run of so many tokens takes."""
    rng = random.Random(0)
    tokenizer = word_tokenizer()
    for name in ("stories", "books", "facts", "chats"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    in_shard = tokens // SHARDS
    for shard in range(SHARDS):
        stories = [f"{story(rng, rng.randint(2, 6))} {END_OF_TEXT}" for _ in range(in_shard // 30)]
        write_megatron(folder / f"stories/{shard}", tokenizer(stories)["input_ids"])
        books = [story(rng, rng.randint(2, rng.choice([8, 28]))) for _ in range(in_shard // 80)]
        pq.write_table(pa.table({"text": books}), folder / f"books/{shard}.parquet")
        facts = [" ".join(rng.sample(list(ANSWERS.values()), 3)) for _ in range(in_shard // 300)]
        write_lines(folder / f"facts/{shard}.jsonl", [{"text": text} for text in facts])
        write_lines(folder / f"chats/{shard}.jsonl", [{"messages": chat(rng)} for _ in range(in_shard // 100)])
    tokenizer.save_pretrained(folder / "tokenizer")  # comes last, so that it shows that all is there
