"""Packing and batches by length, on documents whose lengths are log-normal with a mean of 665 tokens.

It prints the fill and the padding, and then tokens per second beside the packers of
Zephon and Grain and beside the bare tokenizer. That is GPT-2's, from the Hugging Face Hub.
"""

import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import documents, markdown
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.environments import python_for
from benchmarks.measuring import DATA, FOLDER, speed_after_warm_up

MEAN, SIGMA = 665, 1.0  # of the lengths, and of their logarithm
SECONDS_MU, SECONDS_SIGMA = 2, 0.55  # of the logarithm of a clip's duration, which varies less
DOCUMENTS, TEXTS, FILES, VOCABULARY = 100_000, 4000, 4, 50_257
LENGTH, ROWS, TOKENIZER = 2048, 8, "openai-community/gpt2"
ROUNDS, WARM_UP_SECONDS, SECONDS = 3, 8, 15
IDS, TEXT = DATA / "lengths" / "ids", DATA / "lengths" / "text"


def write() -> None:
    rng = np.random.default_rng(0)
    for folder, count in ((IDS, DOCUMENTS), (TEXT, TEXTS)):
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(FILES):
            lengths = np.ceil(rng.lognormal(np.log(MEAN) - SIGMA**2 / 2, SIGMA, count // FILES)).astype(np.int32)
            if folder == IDS:
                ids = rng.integers(1, VOCABULARY, lengths.sum(), np.int32)
                columns = {"input_ids": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), ids)}
                columns["duration"] = np.random.default_rng(number).lognormal(SECONDS_MU, SECONDS_SIGMA, len(lengths))
            else:  # a made-up word is about three tokens
                columns = {"text": list(documents.texts(rng, lengths // 3 + 1))}
            if not (path := folder / f"{number}.parquet").exists():
                pq.write_table(pa.table(columns), path, row_group_size=1000, use_dictionary=False)


def _ours(folder: Path, workers: int = 0, **pack: Any) -> Iterator[int]:
    from shardmix import Loader, Mixer

    mix = Mixer({"documents": folder}, ROWS, stop="never", pack={"length": LENGTH, **pack})
    for batch in Loader(mix, num_workers=workers):
        yield np.count_nonzero(batch["sequence_ids"].numpy() >= 0)


def _grain() -> Iterator[int]:
    """From arrays in memory. Wrapping them is faster than its first fit with 8 to 512 rows, and than 2 workers."""
    import grain

    column = pq.read_table(IDS)["input_ids"].combine_chunks()
    stored = np.split(column.values.to_numpy(), column.offsets.to_numpy()[1:-1])
    source = grain.MapDataset.source([{"ids": ids} for ids in stored]).shuffle(0).repeat()
    rows = grain.experimental.ConcatThenSplitIterDataset(
        source.to_iter_dataset(grain.ReadOptions(0, 0)), length_struct={"ids": LENGTH}
    )
    for batch in rows.batch(ROWS):
        yield np.count_nonzero(batch["ids_segment_ids"])


def _zephon() -> Iterator[int]:
    """From a copy of the ids. Wrapping them inline is faster than first fit, threads, processes or 2 workers."""
    from zephon import Pipeline
    from zephon.build_index import build_index
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    if not (folder := IDS.with_name("zephon")).exists():
        folder.mkdir()
        for path in IDS.glob("*.parquet"):  # it would decode every column
            ids = pq.read_table(path, columns=["input_ids"])
            pq.write_table(ids, folder / path.name, row_group_size=1000, use_dictionary=False)
        build_index("parquet", folder)
    work = StaticMixtureWorkSource(
        [Dataset.from_path("documents", str(folder))],
        {"documents": 1},
        chunk_size=2**16,
        shuffle_block_size=1000,
        exhausted_policy="repeat",
        stop_after_passes=None,
    )
    rows = Pipeline(work).fetch(parallelism=1, max_batch=2**16)
    for batch in (
        rows.pack_flat(LENGTH, algorithm="wrap", tokens_field="input_ids").batch(ROWS).options(runner="inline")
    ):
        yield np.stack([record.payload["input_ids"] for record in batch.records]).size


def _bare_tokenizer() -> Iterator[int]:
    """From texts in memory, 1,000 at a time, on all cores."""
    from tokenizers import Tokenizer

    tokenizer, texts = Tokenizer.from_pretrained(TOKENIZER), pq.read_table(TEXT)["text"].to_pylist()
    for start in itertools.cycle(range(0, len(texts), 1000)):
        yield sum(len(encoding.ids) for encoding in tokenizer.encode_batch_fast(texts[start : start + 1000]))


# Each yields its batches' numbers of tokens, and runs in the environment of the contender that is named.
PACKERS: dict[str, tuple[str, Callable[[], Iterator[int]]]] = {
    "shardmix, stored ids": ("shardmix", lambda: _ours(IDS)),
    "Grain, stored ids": ("grain", _grain),
    "Zephon, stored ids": ("zephon", _zephon),
    "shardmix, text": ("shardmix", lambda: _ours(TEXT, tokenizer=TOKENIZER)),
    "shardmix, text, 2 workers": ("shardmix", lambda: _ours(TEXT, 2, tokenizer=TOKENIZER)),
    "The bare tokenizer": ("shardmix", _bare_tokenizer),
}


def fill_and_padding() -> list[list[str]]:
    from shardmix import Mixer

    def planned(**settings: Any) -> dict[str, Any]:
        return Mixer({"documents": IDS}, stop="once", **settings).plan()["subsets"][0]

    lines = [[f"Rows of {length:,}: fill", f"{planned(pack=length)['fill']:.2%}"] for length in (2048, 8192)]
    for length, budget, counts in (("duration", 3000, (1, 16)), ("input_ids", 2**17, (16, 32))):
        for buckets in counts:
            found = planned(batching="by_length", length=length, batch_budget=budget, buckets=buckets)
            lines.append([f"By {length}, buckets: {buckets}: padding", f"{found['padding']:.1%}"])
    return lines


def main() -> None:
    write()
    print(markdown.table(["", "Share"], fill_and_padding()), flush=True)
    speeds: dict[str, list[float]] = {name: [] for name in PACKERS}
    for _, (name, (contender, _)) in itertools.product(range(ROUNDS), PACKERS.items()):
        python = python_for(CONTENDERS[contender], FOLDER / "envs").program
        speeds[name].append(float(subprocess.check_output([python, "-m", __spec__.name, name]).split()[-1]))
    lines = [[name, f"{median(own):,.0f} ±{np.ptp(own) / 2 / median(own):.0%}"] for name, own in speeds.items()]
    print(markdown.table(["", "Tokens/s"], lines))


if __name__ == "__main__":  # one packer, which `main` runs in its own environment
    print(speed_after_warm_up(PACKERS[sys.argv[1]][1](), WARM_UP_SECONDS, SECONDS))
