"""How the names of each format's shards end."""

PACKED = (".gz", ".zst", ".zstd", ".xz", ".bz2")

TAR = (".tar", *(f".tar{packed}" for packed in PACKED), ".tgz", ".tzst", ".txz", ".tbz", ".tbz2")
PARQUET = (".parquet", ".parq", ".pq")
ARROW = (".arrow", ".arrows", ".feather")
# A plain .json is not among them, since so many other files end that way.
JSONL = (
    ".jsonl",
    ".ndjson",
    *(f"{plain}{packed}" for plain in (".jsonl", ".ndjson", ".json") for packed in PACKED),
)
ALL = TAR + PARQUET + ARROW + JSONL
