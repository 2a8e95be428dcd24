"""webdataset on the tars: shuffled shards and a buffer of 1,000 for each subset, under RandomMix."""

import io
import json
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import webdataset
from braceexpand import braceexpand
from torch.utils.data import DataLoader

from benchmarks import real_size
from benchmarks.compare.job import Job, RealJob
from benchmarks.compare.rows import BATCH_SIZE, SHUFFLE_BUFFER
from benchmarks.compare.samples import Batch, Sample, collate

_HTTP_BUFFER = 256 * 1024


def batches(job: Job) -> Iterator[Batch]:
    sources = [
        webdataset.WebDataset([str(shard) for shard in subset.shards], shardshuffle=100)
        .shuffle(SHUFFLE_BUFFER)
        .repeat()
        for subset in job.subsets
    ]
    mix = webdataset.RandomMix(sources, [subset.weight for subset in job.subsets])
    yield from DataLoader(mix, BATCH_SIZE, num_workers=job.row.workers, collate_fn=partial(collate, job.row))


def _open_http(url: str, mode: str, bufsize: int) -> BinaryIO:
    """Faster than fsspec, and than webdataset's own pipe from curl with any buffer, with TLS and without."""
    return io.BufferedReader(urllib.request.urlopen(url), _HTTP_BUFFER)


def _is_kept(sample: Sample) -> bool:
    return json.loads(sample["json"])["bucket"] in real_size.A_THIRD[real_size.VALUE]


def real_batches(job: RealJob, scratch: Path) -> Iterator[Batch]:
    webdataset.gopen_schemes.update(http=_open_http, https=_open_http)
    shards = list(braceexpand(job.row.folder.pattern(job.root)))[
        real_size.RANK :: real_size.WORLD_SIZE
    ]  # as split_by_node would
    source = webdataset.WebDataset(shards, shardshuffle=100, seed=job.seed).repeat()
    if job.row.selection == "where":
        source = source.select(_is_kept)
    yield from source.shuffle(SHUFFLE_BUFFER).batched(BATCH_SIZE, partial(collate, job.row))
