"""Each contender's loop. It yields its batches' numbers of tokens, and reads from a server if it is given a URL.

command.py runs this module once for each figure, in the contender's own environment.
"""

import itertools
import json
import os
import sys
import tempfile
import types
from collections.abc import Iterator

import numpy as np

from benchmarks.measuring import DATA, speed_after_warm_up
from benchmarks.tokens import data

LENGTH_VARIABLE = "SHARDMIX_BENCH_LENGTH"  # by which command.py passes on --length
LENGTH, ROWS = int(os.environ.get(LENGTH_VARIABLE, 2048)), 8
TOKENS = LENGTH * ROWS
_COUNTED = np.arange(TOKENS)


def ours(url: str | None, fit: str, holdout: str | None = None, workers: int = 0) -> Iterator[float]:
    from shardmix import Loader, Mixer

    shards = data.shards(data.CORPUS, data.FILES, url)
    mix = Mixer({"corpus": shards}, ROWS, stop="never", pack={"length": LENGTH, "fit": fit}, holdout=holdout)
    batches = iter(Loader(mix, num_workers=workers))
    # Counting a batch's padding would take a tenth of its time, so the first batches stand for all.
    tokens = np.mean([(batch["sequence_ids"].numpy() >= 0).sum() for batch in itertools.islice(batches, 200)]).item()
    for _ in batches:
        yield tokens


def bare_loop(url: None) -> Iterator[float]:
    """Cuts rows in a random order from a mapped file, with all bounds in memory, and fills the same four tensors."""
    import torch

    tokens, bounds = data.tokens_and_bounds()
    stored_rows = tokens[: len(tokens) // TOKENS * TOKENS].reshape(-1, LENGTH)
    piece_bounds = np.union1d(bounds, np.arange(len(stored_rows) + 1) * LENGTH)
    piece_lengths = np.diff(piece_bounds)
    first_pieces = piece_bounds.searchsorted(np.arange(len(stored_rows) + 1) * LENGTH).tolist()
    order = np.random.default_rng(0).permutation(len(stored_rows)).reshape(-1, ROWS)
    for rows in itertools.cycle(order):
        by_row = [piece_lengths[first_pieces[row] : first_pieces[row + 1]] for row in rows.tolist()]
        lengths = np.concatenate(by_row)
        numbers = np.concatenate([_COUNTED[: len(row)] for row in by_row])
        arrays = _four_arrays(stored_rows[rows].ravel(), lengths.cumsum() - lengths, lengths, numbers)
        batch = [torch.from_numpy(array) for array in arrays]
        yield batch[0].numel()


def _four_arrays(stored: np.ndarray, starts: np.ndarray, lengths: np.ndarray, numbers: np.ndarray) -> list[np.ndarray]:
    """A batch's ids, positions, sequences and labels, given its pieces and their numbers in their rows."""
    ids = stored.astype(np.int64)
    labels = ids.copy()
    labels[starts] = -100
    positions = starts.repeat(lengths)
    np.subtract(_COUNTED, positions, out=positions)
    return [array.reshape(ROWS, LENGTH) for array in (ids, positions, numbers.repeat(lengths), labels)]


def megatron(url: str | None, workers: int = 0) -> Iterator[float]:
    """`GPTDataset` on one file, with no blend, no attention mask, and positions that ignore the documents.

    Its documents are shuffled singly, so on S3 each is a request. Its default would fetch 256 MiB for each.
    """
    import torch
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.object_storage_utils import ObjectStorageConfig
    from megatron.core.datasets.utils import Split

    tokenizer = types.SimpleNamespace(vocab_size=data.VOCABULARY, eod=data.END, pad=-1, unique_identifiers={})
    with tempfile.TemporaryDirectory() as scratch:
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=LENGTH,
            blend=([str(data.FIRST)], None),
            split="1,0,0",
            path_to_cache=scratch,
            tokenizer=tokenizer,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
        if url:
            os.environ["AWS_ENDPOINT_URL"] = url
            storage = ObjectStorageConfig(scratch, bin_chunk_nbytes=1)
            stored = IndexedDataset(f"s3://{data.FIRST.relative_to(DATA)}", mmap=False, object_storage_config=storage)
        else:
            stored = IndexedDataset(str(data.FIRST))
        documents = np.arange(data.DOCUMENTS, dtype=np.int32)
        rows = GPTDataset(stored, str(data.FIRST), documents, None, Split.train, config)
        loader = torch.utils.data.DataLoader(
            rows, ROWS, num_workers=workers, drop_last=True, persistent_workers=workers > 0
        )
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            yield batch["tokens"].numel()


def litdata(url: str | None, marks: bool, workers: int = 0) -> Iterator[float]:
    """`TokensLoader` on its own chunks of 64 MB. It gives only the ids, and does not know the documents.

    With `marks`, a `collate_fn` finds those by their end tokens, and fills the same four tensors as shardmix.
    """
    import torch
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming.item_loader import TokensLoader

    def collate(rows: list[np.ndarray]) -> list[torch.Tensor]:
        ids = np.concatenate(rows)
        if not marks:
            return [torch.from_numpy(ids.astype(np.int64).reshape(ROWS, LENGTH))]
        is_last = ids == data.END
        is_last[LENGTH - 1 :: LENGTH] = True
        stops = np.flatnonzero(is_last) + 1
        starts = np.concatenate([[0], stops[:-1]])
        numbers = _COUNTED[: len(starts)] - starts.searchsorted(starts - starts % LENGTH)
        return [torch.from_numpy(array) for array in _four_arrays(ids, starts, stops - starts, numbers)]

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # its thread is still downloading
        options = {"cache_dir": scratch, "storage_options": {"endpoint_url": url}} if url else {}
        place = f"s3://{data.CHUNKS.relative_to(DATA)}" if url else str(data.CHUNKS)
        rows = StreamingDataset(place, item_loader=TokensLoader(LENGTH), shuffle=True, drop_last=True, **options)
        loader = StreamingDataLoader(rows, batch_size=ROWS, num_workers=workers, collate_fn=collate)
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            yield batch[0].numel()


def write_litdata_chunks() -> None:
    """Converts the first file, and links its chunks once for each file of the corpus."""
    from litdata.streaming import Cache
    from litdata.streaming.item_loader import TokensLoader

    with tempfile.TemporaryDirectory(dir=data.FOLDER) as scratch:
        cache = Cache(scratch, chunk_bytes="64MB", item_loader=TokensLoader())
        tokens, _ = data.tokens_and_bounds()
        for number, part in enumerate(np.array_split(tokens, 1000)):
            cache[number] = part
        cache.done()
        cache.merge()
        with open(f"{scratch}/index.json") as file:
            index = json.load(file)
        data.CHUNKS.mkdir(exist_ok=True)
        chunks = []
        for copy, (number, chunk) in itertools.product(range(data.FILES), enumerate(index["chunks"])):
            chunks.append(chunk | {"filename": f"chunk-{copy}-{number}.bin"})
            (link := data.CHUNKS / chunks[-1]["filename"]).unlink(missing_ok=True)
            os.link(f"{scratch}/{chunk['filename']}", link)
    (data.CHUNKS / "index.json").write_text(json.dumps(index | {"chunks": chunks}))


def grain(url: None) -> Iterator[float]:
    """From arrays in memory. Wrapping them is faster than its first fit with 8 to 512 rows, and than 2 workers."""
    import grain

    tokens, bounds = data.tokens_and_bounds()
    documents = np.split(tokens.astype(np.int32), bounds[1:-1])
    source = grain.MapDataset.source([{"ids": ids} for ids in documents]).shuffle(0).repeat()
    rows = grain.experimental.ConcatThenSplitIterDataset(
        source.to_iter_dataset(grain.ReadOptions(0, 0)), length_struct={"ids": LENGTH}
    )
    for batch in rows.batch(ROWS):
        yield batch["ids"].size


def _run(function: str, seconds: float | None = None, **keywords: object) -> None:
    batches = globals()[function](**keywords)
    if seconds:
        print(speed_after_warm_up(batches, seconds, seconds), flush=True)
        batches.close()


if __name__ == "__main__":
    _run(**json.loads(sys.argv[1]))
