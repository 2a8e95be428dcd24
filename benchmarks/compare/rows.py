"""The workloads, one for each row of the table."""

from dataclasses import dataclass, replace
from typing import Literal

from benchmarks import documents
from benchmarks.compare.contenders import CEILING, CONTENDERS, OURS, SUBJECT, WEBDATASET
from benchmarks.real_size import FOLDERS, Folder

Data = Literal["small", "small_gzip", "images", "thumbnails", "large_images"]  # the functions of benchmarks.data

BATCH_SIZE = 64
SIDE = 224
SHUFFLE_BUFFER = 1000  # the samples that webdataset and Energon shuffle together
ZEPHON_CHUNK = 2**15  # samples that Zephon plans and fetches together
DOWNLOAD_CACHE = 512 * 2**20  # the bytes that litdata may keep: as much as our buffer, and more is no faster
WORK = 300e-6  # seconds for each sample, as a transform in Python takes

_DECODERS = ("dali", "spdl")  # which only the rows that decode have
_LOADERS = tuple(name for name in CONTENDERS if name not in (CEILING, "zephon", *_DECODERS))
_PAIR = (*OURS, WEBDATASET)


@dataclass(frozen=True)
class Row:
    """Three small local subsets, mixed."""

    name: str
    title: str
    data: Data
    workers: int = 0
    decode: Literal["full", "draft"] | None = None  # how the peers call Pillow
    augment: bool = False  # a random resized crop and a flip, in place of the centre
    sequential: bool = False  # shardmix reads whole shards through a shuffle window
    cold: bool = False
    index: bool = False
    contenders: tuple[str, ...] = (*_LOADERS, CEILING)
    default: bool = True

    old_index = False

    @property
    def fields(self) -> tuple[str, ...]:
        return ("txt", "json") if self.data.startswith("small") else ("jpg", "cls")


@dataclass(frozen=True)
class RealRow:
    """One folder of real size, read as bytes by one process of many ranks."""

    name: str
    title: str
    folder: Folder
    source: Literal["local", "https", "http", "s3"] = "https"
    delayed: bool = False
    per_subset: bool = False
    selection: Literal["split_by", "where"] | None = None
    sequential: bool = False
    subsets: int = 1  # among which the shards are divided
    work: float = 0  # seconds of Python that the consumer spends on each sample
    old_index: bool = False  # the working tree reads an index that the baseline wrote
    contenders: tuple[str, ...] = _PAIR
    default: bool = True

    workers = 0
    decode = None
    cold = False
    index = False

    @property
    def fields(self) -> tuple[str, ...]:
        return self.folder.kind.fields

    @property
    def for_peers(self) -> tuple[object, ...]:
        """All that matters to a peer. It reads none of our index, and one shard is like the next."""
        return self.folder.kind.name, self.source, self.delayed, self.selection, self.work


@dataclass(frozen=True)
class DocumentRow:
    """Three subsets of Parquet or JSON Lines, mixed by one process."""

    name: str
    title: str
    ending: str
    contenders: tuple[str, ...]
    files: int = documents.FILES
    source: Literal["local", "https"] = "local"
    default: bool = True

    fields = documents.FIELDS
    delayed = False
    work = 0
    old_index = False
    workers = 0
    decode = None
    cold = False
    index = False


AnyRow = Row | RealRow | DocumentRow


def _delayed(row: RealRow) -> RealRow:
    return replace(row, name=f"{row.name}-50ms", title=f"{row.title}, 50 ms", delayed=True)


def _augmenting(name: str, size: str, data: Data) -> Row:
    contenders = *OURS, WEBDATASET, "litdata", "grain", *_DECODERS, CEILING
    return Row(name, f"Random crop and flip, {size}", data, 2, "draft", augment=True, contenders=contenders)


def _with_old_index(row: RealRow, name: str) -> RealRow:
    return replace(row, name=name, title=f"{row.title}, the baseline's index", old_index=True, contenders=(SUBJECT,))


_HTTPS = (
    RealRow("https-images", "HTTPS, indexed, images", FOLDERS["images"]),
    RealRow("https-text", "HTTPS, indexed, text", FOLDERS["text"]),
    RealRow("https-counts", "HTTPS, counts only", FOLDERS["images-counts"]),
)
_HTTP = RealRow("http-images", "HTTP, indexed, images", FOLDERS["images"], "http")
_LOCAL = RealRow("local-images", "Local, indexed, images", FOLDERS["images"], "local")
_UNSPLIT = RealRow("unsplit", "HTTPS, 100 shards, per_subset", FOLDERS["images-values"], per_subset=True)
_SPLIT = replace(_UNSPLIT, name="split-by", title="HTTPS, split_by into 9", selection="split_by", contenders=OURS)
_REAL = (
    *_HTTPS,
    RealRow("https-busy", "HTTPS, images, 300 µs of Python each", FOLDERS["images"], work=WORK),
    RealRow("https-20", "HTTPS, indexed, 20 shards", FOLDERS["images-20"]),
    RealRow("s3-images", "S3 over TLS, images", FOLDERS["images"], "s3", contenders=(*OURS, "litdata", "energon")),
    _HTTP,
    RealRow("http-text", "HTTP, indexed, text", FOLDERS["text"], "http"),
    _LOCAL,
    replace(_LOCAL, name="local-busy", title="Local, images, 300 µs of Python each", work=WORK, contenders=OURS),
    RealRow("local-counts", "Local, counts only", FOLDERS["images-counts"], "local"),
    RealRow("local-20", "Local, indexed, 20 shards", FOLDERS["images-20"], "local"),
    _with_old_index(_HTTP, "http-old-index"),
    _with_old_index(_LOCAL, "local-old-index"),
    *(
        RealRow(f"{name}-{count}-subsets", f"HTTPS, {count} subsets of {title}", folder, subsets=count, contenders=OURS)
        for name, title, folder in (
            ("tar", "text tars", FOLDERS["text-3000"]),
            ("parquet", "Parquet", FOLDERS["parquet-3000"]),
        )
        for count in (3, 300)
    ),
    *map(_delayed, _HTTPS),
    _UNSPLIT,
    _SPLIT,
    *(
        replace(row, name=f"{row.name}-sequential", title=f"{row.title}, sequential", sequential=True, contenders=OURS)
        for row in (_UNSPLIT, _SPLIT)
    ),
    replace(_UNSPLIT, name="where", title="HTTPS, where keeps a third", selection="where"),
    RealRow("https-join", "HTTPS, captions joined from Parquet", FOLDERS["images-joined"], contenders=OURS),
    RealRow("local-join", "Local, captions joined from Parquet", FOLDERS["images-joined"], "local", contenders=OURS),
)
_DOCUMENTS = tuple(
    row
    for name, title, ending, peers in (
        ("parquet", "Parquet", "parquet", ("litdata", "datasets", "zephon")),
        ("jsonl", "JSON Lines", "jsonl", ("datasets", "zephon")),
        ("zstd", "JSON Lines, zstd", "jsonl.zst", ("datasets", "zephon")),
    )
    for row in (
        DocumentRow(name, title, ending, (*OURS, *peers, CEILING)),
        DocumentRow(f"{name}-200", f"{title}, 200 files", ending, OURS, 10 * documents.FILES),
        DocumentRow(f"https-{name}", f"HTTPS, {title}", ending, OURS, source="https"),
    )
)
_SMALL = (
    Row("small", "Small, one process", "small"),
    Row("image", "Images as bytes, one process", "images"),
    Row("small-workers", "Small, 2 workers", "small", 2),
    Row("image-workers", "Images as bytes, 2 workers", "images", 2),
    Row("decode", "Decode and resize, 2 workers", "images", 2, "draft", contenders=(*_LOADERS, *_DECODERS)),
    _augmenting("crop-256", "256x256", "thumbnails"),
    _augmenting("crop-640", "640x480", "images"),
    _augmenting("crop-1600", "1600x1200", "large_images"),
    Row("decode-full", "Decode, peers without draft()", "images", 2, "full", contenders=_LOADERS, default=False),
    Row("sequential", "Small, sequential access", "small", sequential=True, contenders=_PAIR, default=False),
    Row("gzip", "Small, gzip shards", "small_gzip", sequential=True, contenders=_PAIR, default=False),
    Row("small-cold", "Small, cold page cache", "small", cold=True, default=False),
    Row("image-cold", "Images, cold page cache", "images", cold=True, default=False),
    Row("index", "Building the index, 2 workers", "small", 2, index=True, contenders=(*OURS, "energon"), default=False),
)
ROWS: dict[str, AnyRow] = {row.name: row for row in (*_REAL, *_SMALL, *_DOCUMENTS)}
HEADLINE = (  # the rows behind the main targets
    *("https-images", "https-text", "https-counts", "https-busy", "https-20", "https-join", "s3-images"),
    *("http-images", "http-text", "local-images", "local-busy", "local-join", "local-old-index"),
    *("tar-3-subsets", "tar-300-subsets", "parquet-3-subsets", "parquet-300-subsets"),
    *("crop-256", "crop-640", "crop-1600"),
)


def entrants(row: AnyRow, peers: list[str] | None, baseline: bool) -> list[str]:
    """Who is measured in a row. Unless peers are named, the small rows leave out those that are not the default."""
    if peers is None:
        peers = [name for name in row.contenders if not isinstance(row, Row) or row.index or CONTENDERS[name].default]
    ours = OURS if baseline else OURS[:1]
    return [name for name in row.contenders if name in ours or (name in peers and name not in OURS)]
