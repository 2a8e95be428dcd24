"""Tells by a file's first bytes what it is, so that one of another format is not called damaged."""

import re

from shardmix.util.text import to_text

_FORMATS = {"tar": "a tar", "parquet": "Parquet", "jsonl": "JSON Lines"}
_CONVERT = "which shardmix does not read. Convert it to tar, Parquet or JSON Lines"

_BINARY = {
    rb".{257}ustar(\x00|  \x00)": "tar",
    rb"PAR1": "parquet",
    rb"PARE": "it is encrypted Parquet, which shardmix does not read",
    rb"PK\x03\x04": "it is a zip file, which shardmix does not read. Repack it with `tar --sort=name`",
    rb"ARROW1|FEA1|\xff{4}.{3}\x00": f"it is an Arrow or Feather file, {_CONVERT}",
    rb"\x89HDF\r\n": f"it is an HDF5 file, {_CONVERT}",
    rb"\x93NUMPY": f"it is a numpy array, {_CONVERT}",
    rb"SQLite format 3\x00": f"it is an SQLite database, {_CONVERT}",
    rb"Obj\x01": f"it is an Avro file, {_CONVERT}",
    rb"ORC[^ -~]": f"it is an ORC file, {_CONVERT}",
    rb".{16}\xde\xc0\xef\xbe": f"it is an LMDB database, {_CONVERT}",
    rb"[^\x00].{3}\x00{4}.{4}\x0a": f"it is a TFRecord file, {_CONVERT}",
    rb"\x80[\x02-\x05]": f"it is a pickle, {_CONVERT}",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "it is packed with 7z, rar or lz4. Unpack it, or use gzip or zstd",
}
_TEXT = {
    r"version https://git-lfs": "it is a Git LFS pointer, and not the data. Run `git lfs pull`",
    r"<(!doctype|html|head|\?xml|error)": (
        "it is an HTML or XML page, probably a server's error saved as the shard. Download it again"
    ),
    r'\[\s*(\{|\]\s*$)|\{[ \t]*[\r\n]+\s*"': (
        "it is one JSON document, and JSON Lines has an object on each line. Convert it with `jq -c '.[]'`"
    ),
    r"\{": "jsonl",
    r"[^{\r\n\x00]*[,;\t][^{\r\n\x00]*[\r\n]+(?![\s\S]*[\r\n]\{)[^{\r\n\x00]": f"it looks like CSV or TSV, {_CONVERT}",
}


def another_format(head: bytes, expected: str) -> str | None:
    """What is wrong with a file that starts with these bytes, if they are not of the `expected` format."""
    text = to_text(head[: len(head) & -4] or head, "replace").lstrip()
    found = next((kind for pattern, kind in _BINARY.items() if re.match(pattern, head, re.DOTALL)), None)
    found = found or next((kind for pattern, kind in _TEXT.items() if re.match(pattern, text, re.IGNORECASE)), None)
    if found is None or found == expected:
        return None
    if found not in _FORMATS:
        return found
    cure = f"it is {_FORMATS[found]}, not {_FORMATS[expected]}. Set format: {found}"
    return f"{cure}. If it is a server's error saved as the shard, download it again" if found == "jsonl" else cure
