"""The file name suffixes of each shard format.

They are here, below `formats/`, because `urls.py` needs them to tell a shard's name from a secret
in a command, and a list of shards from an fsspec chain.
"""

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

# The loose files that `format: folder` takes for samples. They are not the decoders' lists, since
# another ending here would change the samples of a folder under a saved state.
PICTURES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".jp2", ".tga", ".qoi", ".heic", ".heif", ".jxl"),
    *(".exr", ".hdr"),
)
SOUNDS = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".au"),
    *(".sph", ".wma"),
)
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv")
MEDIA = PICTURES + SOUNDS + VIDEOS
