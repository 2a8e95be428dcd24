"""Packed chats from Parquet, beside the bare template and tokenizer on the same chats in memory.

The tokenizer and its template are SmolLM2's, from the Hugging Face Hub. The template has no generation tags. The bare
loop renders each chat in Jinja's sandbox and gets its ids, with no mask. Counting is what a first build does.
"""

import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import markdown
from benchmarks.measuring import DATA, apart, speed_over

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, ROWS, ROUNDS, TARGET = 4096, 8, 3, 0.7
WORDS_IN_A_FILE, CHATS_AT_ONCE, WARM_UP_SECONDS = 100_000, 256, 1
# A kind of chat, with the most exchanges that it has and the mean words of an answer.
KINDS = {"usual": (4, 150), "short": (2, 25), "many turns": (30, 25)}


def write(kind: str) -> Path:
    """Chats of English words, which are those of Python's own help."""
    path = DATA / "chat" / f"{kind.replace(' ', '-')}.parquet"
    if not path.exists():
        rng = np.random.default_rng(0)
        words = " ".join(topics.values()).split()
        most_exchanges, mean = KINDS[kind]
        chats, total = [], 0
        while total < WORDS_IN_A_FILE:
            messages = []
            for role in ("user", "assistant") * int(rng.integers(1, most_exchanges + 1)):
                count = int(rng.integers(1, 2 * mean if role == "assistant" else mean // 2))
                start = int(rng.integers(len(words) - count))
                messages.append({"role": role, "content": " ".join(words[start : start + count])})
                total += count
            chats.append(messages)
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"messages": chats}), path, row_group_size=1000)
    return path


def _bare(tokenizer: Any, chats: list[Any]) -> Iterator[int]:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(tokenizer.chat_template)
    encode = tokenizer.backend_tokenizer.encode_batch_fast
    for start in itertools.cycle(range(0, len(chats), CHATS_AT_ONCE)):
        texts = [template.render(messages=messages) for messages in chats[start : start + CHATS_AT_ONCE]]
        yield sum(len(encoding.ids) for encoding in encode(texts, add_special_tokens=False))


def _by_transformers(tokenizer: Any, chats: list[Any]) -> Iterator[int]:
    for start in itertools.cycle(range(0, len(chats), CHATS_AT_ONCE)):
        yield sum(map(len, tokenizer.apply_chat_template(chats[start : start + CHATS_AT_ONCE])["input_ids"]))


def _streaming(mix: Any) -> Iterator[int]:
    for batch in mix:
        yield np.count_nonzero(batch["sequence_ids"].numpy() >= 0)


def _counting(mix: Any, tokens: int) -> Iterator[int]:
    from shardmix.storage.storage import Storage

    mixture = mix.core.mixture
    catalog, storage = mixture.catalogs[0], Storage({}, mixture.settings)
    while True:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SHARDMIX_CACHE"] = folder
            mixture.opener.lengths_of(catalog, storage).of_samples(0, np.arange(1))
        yield tokens


def _finish_ahead() -> None:
    """Wait until threads that work ahead are idle, so that the next contender has the cores alone."""
    while True:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def measure(kind: str, where: str, tokenizer: Any, seconds: float) -> list[str]:
    """One line of the table. The contenders take turns, and each has its median."""
    from shardmix import Mixer

    path = write(kind)
    chats = pq.read_table(path)["messages"].to_pylist()
    pack = {"length": LENGTH, "tokenizer": tokenizer, "chat": "messages"}
    mix = Mixer({"chats": str(path)}, ROWS, stop="never", pack=pack)
    tokens = mix.plan()["subsets"][0]["length"]
    contenders = [_bare(tokenizer, chats), _by_transformers(tokenizer, chats), _streaming(mix), _counting(mix, tokens)]
    speed_over(contenders[2], WARM_UP_SECONDS)  # in which its buffer fills
    _finish_ahead()
    speeds: list[list[float]] = [[] for _ in contenders]
    for _, (batches, found) in itertools.product(range(ROUNDS), zip(contenders, speeds)):
        started = time.perf_counter()
        speed = speed_over(batches, seconds)
        elapsed = time.perf_counter() - started
        _finish_ahead()
        found.append(speed * elapsed / (time.perf_counter() - started - 0.01))
    bare, by_transformers, streaming, counting = map(median, speeds)
    figures = [f"{speed:,.0f}" for speed in (bare, by_transformers, streaming)]
    shares = [f"{speed / bare:.0%}" for speed in (streaming, counting)]
    title = f"{kind}, {tokens / len(chats):,.0f} tokens, {where}"
    return [title, *figures, *shares, markdown.verdict(min(streaming, counting) >= TARGET * bare)]


def _on_one_core(kind: str, seconds: float) -> list[str]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return measure(kind, "one core", _TOKENIZERS[0], seconds)


_TOKENIZERS: list[Any] = []  # a forked process finds it here


def add_arguments(parser: Any) -> None:
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="of chats")
    parser.add_argument("--seconds", type=float, default=0.3, help="of each contender's turn")


def main(arguments: Any) -> None:
    from transformers import AutoTokenizer

    _TOKENIZERS.append(AutoTokenizer.from_pretrained(TOKENIZER))
    lines = [apart(_on_one_core, kind, arguments.seconds) for kind in arguments.kinds]
    lines += [measure(kind, "all cores", _TOKENIZERS[0], arguments.seconds) for kind in arguments.kinds]
    head = ["Chats", "Bare, tokens/s", "apply_chat_template", "shardmix", "To bare", "Counting, to bare", "70% met"]
    print(markdown.table(head, lines))
