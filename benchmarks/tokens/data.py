"""Megatron files of uint16, whose documents have the lengths of benchmarks/lengths.py.

All files of a folder are hard links to one, and so share one copy in the page cache.
"""

import os
import struct
from pathlib import Path

import numpy as np

from benchmarks.measuring import DATA

MEAN, SIGMA = 665, 1.0  # of the lengths, and of their logarithm
VOCABULARY, END = 50_257, 50_256
DOCUMENTS, FILES = 100_000, 16  # the former in each file
LARGE_TOKENS, LARGE_FILES = 10**9, 10_000  # likewise
FOLDER = DATA / "tokens"
CORPUS, LARGE, CHUNKS = FOLDER / "corpus", FOLDER / "large", FOLDER / "litdata"
FIRST = CORPUS / "0000"  # without its ending, as Megatron names a file


def write() -> None:
    rng = np.random.default_rng(0)
    if not (CORPUS / f"{FILES - 1:04}.idx").exists():
        lengths = _lengths(rng, DOCUMENTS)
        ids = rng.integers(END, size=lengths.sum(), dtype=np.uint16)
        ids[lengths.cumsum() - 1] = END
        CORPUS.mkdir(parents=True, exist_ok=True)
        ids.tofile(CORPUS / "0000.bin")
        _write_index_and_links(CORPUS, lengths, FILES)
    if not (LARGE / f"{LARGE_FILES - 1:04}.idx").exists():
        lengths = _lengths(rng, int(1.1 * LARGE_TOKENS / MEAN))
        lengths = lengths[lengths.cumsum() < LARGE_TOKENS]
        LARGE.mkdir(parents=True, exist_ok=True)
        with open(LARGE / "0000.bin", "wb") as file:  # it is sparse, and all its ids are 0
            file.truncate(2 * LARGE_TOKENS)
        _write_index_and_links(LARGE, np.append(lengths, LARGE_TOKENS - lengths.sum()), LARGE_FILES)


def tokens_and_bounds() -> tuple[np.ndarray, np.ndarray]:
    """The corpus's first file, mapped, and where each document starts, followed by the end."""
    lengths = np.fromfile(f"{FIRST}.idx", "<i4", DOCUMENTS, offset=34)
    return np.asarray(np.memmap(f"{FIRST}.bin", np.uint16, "r")), np.append(0, lengths.cumsum())


def shards(folder: Path, files: int, url: str | None) -> str:
    """The pattern of a folder's first files, on the disk or on a server of `DATA`."""
    place = f"{url}/{folder.relative_to(DATA)}" if url else folder
    return f"{place}/{{0000..{files - 1:04}}}.idx"


def _lengths(rng: np.random.Generator, count: int) -> np.ndarray:
    return np.ceil(rng.lognormal(np.log(MEAN) - SIGMA**2 / 2, SIGMA, count)).astype(np.int64)


def _write_index_and_links(folder: Path, lengths: np.ndarray, files: int) -> None:
    count, uint16 = len(lengths), 8
    with open(folder / "0000.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, uint16, count, count + 1))
        file.writelines([lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(count + 1)])
    for number in range(1, files):
        for ending in ("bin", "idx"):
            (link := folder / f"{number:04}.{ending}").unlink(missing_ok=True)
            os.link(folder / f"0000.{ending}", link)
