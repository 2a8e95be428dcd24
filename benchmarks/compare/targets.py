"""The ratios that shardmix is held to at real size. Each comes from one run, so the machine's speed cancels out."""

from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

from benchmarks.compare import figures
from benchmarks.compare.contenders import BASELINE, CEILING, SUBJECT, WEBDATASET
from benchmarks.compare.figures import Cell

_SMALL_ROWS = ("small", "image", "small-workers", "image-workers", "decode")
_DOCUMENT_ROWS = {"parquet": ("Parquet", 0.7), "jsonl": ("JSON Lines", 0.4), "zstd": ("JSON Lines, zstd", 0.7)}
_ACCESSES = {"seek": "", "sequential": "-sequential"}  # with the ending of their rows' names
_HTTPS_ROWS = {"https-images": "images", "https-text": "text", "https-counts": "counts only"}


class Ratio(NamedTuple):
    title: str
    value: float
    target: float
    form: str  # of both numbers
    at_most: bool = False
    steady: bool = True  # false if a speed in it is only a lower bound

    @property
    def met(self) -> bool:
        return self.value <= self.target if self.at_most else self.value >= self.target


def ratios(results: dict[str, Any]) -> Iterator[Ratio]:
    """Those whose cells the run has."""
    cells = {
        (row["name"], name): cell
        for row in results["rows"]
        for name, cell in row["cells"].items()
        if figures.rates(cell)
    }
    for title, row, other, target, form in _speeds():
        if (ours := cells.get((row, SUBJECT))) and (theirs := cells.get(other)):
            steady = figures.is_steady(ours) and figures.is_steady(theirs)
            yield Ratio(title, _speed(ours) / _speed(theirs), target, form, steady=steady)
    for row in ("https-images", "https-text"):
        if ours := cells.get((row, SUBJECT)):
            title = f"Index bytes to shard bytes, {_HTTPS_ROWS[row]}"
            yield Ratio(title, figures.middle(ours, figures.index_share), 0.05, "{:.1%}", at_most=True)
    for row in results["rows"]:
        if row["name"].startswith("crop-") and (peer := figures.fastest_peer(row["cells"])):
            if lead := figures.ratio(row["cells"], peer):
                yield Ratio(f"{row['title']}, to the fastest peer", lead, 1.7, "{:.2f}x")
            if row["name"] != "crop-256" and (part := figures.ratio(row["cells"], CEILING)):
                yield Ratio(f"{row['title']}, in times the bare decode's time", 1 / part, 1.35, "{:.2f}x", at_most=True)
        if row["name"] in _DOCUMENT_ROWS and (lead := figures.ratio(row["cells"], figures.fastest_peer(row["cells"]))):
            yield Ratio(f"{row['title']}, to the fastest peer", lead, 1, "{:.2f}x")
    if ours := cells.get(("https-parquet", SUBJECT)):
        yield Ratio("Parquet over HTTPS, to the picked columns' bytes", _overhead(ours), 1.2, "{:.2f}x", at_most=True)
    for access, ending in _ACCESSES.items():
        if (split := cells.get((f"split-by{ending}", SUBJECT))) and (whole := cells.get((f"unsplit{ending}", SUBJECT))):
            title = f"Bytes of split_by into 9 to unsplit, {access}"
            yield Ratio(title, _overhead(split) / _overhead(whole), 1.5, "{:.2f}x", at_most=True)
    if (ours := cells.get(("https-images", SUBJECT))) and (theirs := cells.get(("https-images", WEBDATASET))):
        wait = figures.middle(ours, lambda run: run["first_batch"]) * _speed(theirs)
        yield Ratio("First batch of HTTPS images, in webdataset's samples", wait, 5000, "{:,.0f}", at_most=True)


def rows_with_baseline() -> list[str]:
    """The rows in which a target compares us with the baseline."""
    return [row for _, _, (row, contender), _, _ in _speeds() if contender == BASELINE]


def _speeds() -> Iterator[tuple[str, str, tuple[str, str], float, str]]:
    """A title, our row, the row and contender that it is divided by, the target and its form."""
    times, share = "{:.2f}x", "{:.0%}"
    for title, row, target in (
        ("HTTPS, indexed, images", "https-images", 3.5),
        ("HTTP, indexed, images", "http-images", 4),
        ("HTTP, indexed, text", "http-text", 6),
        ("HTTPS, counts only", "https-counts", 3),
        ("Local, counts only", "local-counts", 3),
    ):
        yield f"{title}, to webdataset", row, (row, WEBDATASET), target, times
    yield "S3 to our HTTPS", "s3-images", ("https-images", SUBJECT), 0.8, share
    for peer in ("litdata", "energon"):
        yield f"S3 to {peer}", "s3-images", ("s3-images", peer), 1, times
    for row, title in _HTTPS_ROWS.items():
        yield f"With 50 ms to without, {title}", f"{row}-50ms", (row, SUBJECT), 0.8, share
    yield "2,000 shards to 20, local", "local-images", ("local-20", SUBJECT), 0.8, share
    yield "2,000 shards to 20, HTTPS", "https-images", ("https-20", SUBJECT), 0.8, share
    for access, ending in _ACCESSES.items():
        yield f"split_by into 9 to unsplit, {access}", f"split-by{ending}", (f"unsplit{ending}", SUBJECT), 0.6, share
    for row, (title, target) in _DOCUMENT_ROWS.items():
        yield f"{title}, to the bare loop", row, (row, CEILING), target, share
        yield f"{title}, 200 files to 20", f"{row}-200", (row, SUBJECT), 0.8, share
    yield "A join to the same fields in the tar, local", "local-join", ("local-images", SUBJECT), 0.7, share
    yield "A join to the same fields in the tar, HTTPS", "https-join", ("https-images", SUBJECT), 0.7, share
    for row in _SMALL_ROWS:
        yield f"The local row {row}, to the baseline", row, (row, BASELINE), 1, times


def _speed(cell: Cell) -> float:
    return median(figures.rates(cell))


def _overhead(cell: Cell) -> float:
    """The bytes fetched for each one delivered."""
    return figures.middle(cell, lambda run: run["timed_bytes"] / run["delivered_bytes"])
