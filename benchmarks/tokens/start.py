"""The first batch and the memory of `fit: cut` on 10 trillion tokens in 10,000 files, against one such file."""

import itertools
import time

from benchmarks import markdown, nginx
from benchmarks.measuring import MIB, memory_growth
from benchmarks.real_size import RANK, WORLD_SIZE
from benchmarks.remote.process import fresh
from benchmarks.tokens import data
from benchmarks.tokens.loaders import LENGTH, ROWS

STEPS = 2000  # over which memory is watched
BUFFER_BYTES = 256 * MIB


def table(server: nginx.Server) -> str:
    lines = []
    for place, url in (("Local", None), ("HTTPS", server.url)):
        one, many = (fresh(_start, files, url) for files in (1, data.LARGE_FILES))
        first_batches = [f"{one[0]:.2f} s", f"{many[0]:.2f} s", f"{many[0] / one[0]:.1f}x"]
        lines.append([place, *first_batches, f"{one[1] / MIB:,.0f}", f"{many[1] / MIB:,.0f}"])
    title = f"Rank {RANK} of {WORLD_SIZE}, buffer_bytes {BUFFER_BYTES // MIB} MiB"
    head = ["First batch, 1 file", f"{data.LARGE_FILES:,} files", "Ratio", "MiB, 1 file", f"{data.LARGE_FILES:,} files"]
    return markdown.table([title, *head], lines)


def _start(files: int, url: str | None) -> tuple[float, int]:
    """The seconds from building the mix to its first batch, with no index and an empty cache. Then the bytes."""
    from shardmix import Loader, Mixer

    settings = {"stop": "never", "rank": RANK, "world_size": WORLD_SIZE, "buffer_bytes": BUFFER_BYTES}
    with memory_growth() as growth:
        started = time.perf_counter()
        shards = data.shards(data.LARGE, files, url)
        batches = iter(Loader(Mixer({"corpus": shards}, ROWS, pack={"length": LENGTH, "fit": "cut"}, **settings)))
        next(batches)
        seconds = time.perf_counter() - started
        for _ in itertools.islice(batches, STEPS):
            pass
        return seconds, growth()
