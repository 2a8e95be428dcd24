"""The ratios that shardmix is held to at real size. Each comes from one run, so the machine's speed cancels out."""

from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

from benchmarks.compare import figures
from benchmarks.compare.contenders import BASELINE, CEILING, SUBJECT, WEBDATASET
from benchmarks.compare.figures import Cell

_SMALL_ROWS = ("small", "image", "small-workers", "image-workers", "decode")
_DOCUMENT_ROWS = {"parquet": ("Parquet", 0.7), "jsonl": ("JSON Lines", 0.4), "zstd": ("JSON Lines, zstd", 0.7)}
_LEADS = {"crop-256": 1.7, "crop-640": 2, "crop-1600": 1.4, **dict.fromkeys(_DOCUMENT_ROWS, 1)}  # on the fastest peer
_ACCESSES = {"seek": "", "sequential": "-sequential"}  # with the ending of their rows' names
_HTTPS_ROWS = {"https-images": "images", "https-text": "text", "https-counts": "counts only"}
_FORMATS = {"tar": "text tars", "parquet": "Parquet"}  # of the rows with many subsets
_LIMITS = (  # a title, our row, a figure of its runs, the most that it may be, and its form
    ("Requests a sample, 300 subsets of text tars", "tar-300-subsets", figures.requests_per_sample, 0.1, "{:.3f}"),
    ("Requests a sample, 300 subsets of Parquet", "parquet-300-subsets", figures.requests_per_sample, 0.1, "{:.3f}"),
    ("Index bytes to shard bytes, images", "https-images", figures.index_share, 0.05, "{:.1%}"),
    ("Index bytes to shard bytes, text", "https-text", figures.index_share, 0.05, "{:.1%}"),
    ("Parquet over HTTPS, to the picked columns' bytes", "https-parquet", figures.overhead, 1.2, "{:.2f}x"),
)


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
    for title, row, figure, limit, form in _LIMITS:
        if ours := cells.get((row, SUBJECT)):
            yield Ratio(title, figures.middle(ours, figure), limit, form, at_most=True)
    for row, limit in (("https-images", 5000), ("https-counts", 3000)):
        if (ours := cells.get((row, SUBJECT))) and (theirs := cells.get((row, WEBDATASET))):
            title = f"First batch over HTTPS, {_HTTPS_ROWS[row]}, in webdataset's samples"
            wait = figures.middle(ours, lambda run: run["first_batch"]) * _speed(theirs)
            yield Ratio(title, wait, limit, "{:,.0f}", at_most=True)
    for row in results["rows"]:
        if row["name"] in _LEADS and (lead := figures.ratio(row["cells"], figures.fastest_peer(row["cells"]))):
            yield Ratio(f"{row['title']}, to the fastest peer", lead, _LEADS[row["name"]], "{:.2f}x")
        if row["name"] in ("crop-640", "crop-1600") and (part := figures.ratio(row["cells"], CEILING)):
            yield Ratio(f"{row['title']}, in times the bare decode's time", 1 / part, 1.35, "{:.2f}x", at_most=True)
    for access, ending in _ACCESSES.items():
        if (split := cells.get((f"split-by{ending}", SUBJECT))) and (whole := cells.get((f"unsplit{ending}", SUBJECT))):
            more = figures.middle(split, figures.overhead) / figures.middle(whole, figures.overhead)
            yield Ratio(f"Bytes of split_by into 9 to unsplit, {access}", more, 1.5, "{:.2f}x", at_most=True)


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
    yield "HTTPS to local, with 300 µs of Python for each sample", "https-busy", ("local-busy", SUBJECT), 0.85, share
    yield "S3 to our HTTPS", "s3-images", ("https-images", SUBJECT), 0.8, share
    for peer in ("litdata", "energon"):
        yield f"S3 to {peer}", "s3-images", ("s3-images", peer), 1, times
    for row, title in _HTTPS_ROWS.items():
        yield f"With 50 ms to without, {title}", f"{row}-50ms", (row, SUBJECT), 0.8, share
    yield "2,000 shards to 20, local", "local-images", ("local-20", SUBJECT), 0.8, share
    yield "20 shards to 2,000, HTTPS", "https-20", ("https-images", SUBJECT), 0.8, share
    for name, title in _FORMATS.items():
        yield f"300 subsets to 3, {title}", f"{name}-300-subsets", (f"{name}-3-subsets", SUBJECT), 0.5, share
    for access, ending in _ACCESSES.items():
        yield f"split_by into 9 to unsplit, {access}", f"split-by{ending}", (f"unsplit{ending}", SUBJECT), 0.6, share
    for row, (title, target) in _DOCUMENT_ROWS.items():
        yield f"{title}, to the bare loop", row, (row, CEILING), target, share
        yield f"{title}, 200 files to 20", f"{row}-200", (row, SUBJECT), 0.8, share
    yield "A join to the same fields in the tar, local", "local-join", ("local-images", SUBJECT), 0.75, share
    yield "A join to the same fields in the tar, HTTPS", "https-join", ("https-images", SUBJECT), 0.75, share
    for place, title in (("http", "HTTP"), ("local", "local")):
        yield (
            f"The baseline's index, to the baseline, {title}",
            f"{place}-old-index",
            (f"{place}-images", BASELINE),
            1,
            times,
        )
    for row in _SMALL_ROWS:
        yield f"The local row {row}, to the baseline", row, (row, BASELINE), 1, times


def _speed(cell: Cell) -> float:
    return median(figures.rates(cell))
