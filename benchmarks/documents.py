"""Text as it is published for language models: Parquet like FineWeb's, and JSON Lines, plain and like DCLM's.

All files of a kind are hard links to one, and so share one copy in the page cache.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import linked_index
from benchmarks.data import WEIGHTS

ROWS, GROUP_ROWS, TEXT_BYTES = 25_000, 1000, 2700  # of a file, of a row group, and of a text on average
FIELDS = ("text", "id")
FILES = 20


def write(data: Path, ending: str, files: int = FILES, source: Path | None = None) -> dict[str, list[Path]]:
    """Each subset's files, which have a folder of their own and a shared index. For `source`, see `linked_index`."""
    subsets = {}
    for name, weight in WEIGHTS.items():
        folder = data / "documents" / (source.name if source else "") / f"{ending}-{files}" / name
        subsets[name] = [folder / f"{number:05d}.{ending}" for number in range(round(files * weight))]
        folder.mkdir(parents=True, exist_ok=True)
        for path in subsets[name]:
            if not path.exists():
                os.link(original(data, ending), path)
        linked_index.write(folder, source)
    return subsets


def original(data: Path, ending: str) -> Path:
    path = data / "documents" / f"original.{ending}"
    if path.exists():
        return path
    import pyarrow as pa
    import pyarrow.parquet as pq

    draft, rows = path.with_name(f".draft.{os.getpid()}"), list(_rows())
    if ending == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), draft, row_group_size=GROUP_ROWS)
    else:
        with pa.output_stream(str(draft), compression="zstd" if ending.endswith("zst") else None) as file:
            file.write("".join(f"{json.dumps(row)}\n" for row in rows).encode())
    draft.replace(path)
    return path


def stored_bytes(data: Path, ending: str) -> float:
    """What the picked fields of a row take in its file. A line is read whole."""
    path = original(data, ending)
    if ending != "parquet":
        return path.stat().st_size / ROWS
    import pyarrow.parquet as pq

    groups = pq.read_metadata(path).to_dict()["row_groups"]
    columns = (column for group in groups for column in group["columns"] if column["path_in_schema"] in FIELDS)
    return sum(column["total_compressed_size"] for column in columns) / ROWS


def texts(rng: np.random.Generator, lengths: np.ndarray) -> Iterator[str]:
    """Texts of so many words, which are made up and come at Zipf frequencies. So they compress about as prose does."""
    words = np.array([bytes(rng.integers(97, 123, n, np.uint8)).decode() for n in rng.integers(2, 10, 20_000)], object)
    odds = 1 / np.arange(1, len(words) + 1)
    chosen = np.split(rng.choice(words, lengths.sum(), p=odds / odds.sum()), lengths.cumsum()[:-1])
    return (" ".join(own) for own in chosen)


def _rows() -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    for text in texts(rng, rng.integers(200, 1000, ROWS)):
        url = f"https://example.com/{rng.bytes(20).hex()}"
        text = text[: max(950, len(text) * TEXT_BYTES // 3900)]
        yield {"text": text, "id": f"<urn:uuid:{rng.bytes(16).hex()}>", "url": url, "score": round(rng.random(), 4)}
