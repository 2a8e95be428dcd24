"""Tells by a file's first bytes what it is, so that one of another format is not called corrupt.

Bare token ids may begin with any few bytes. So a pattern here is long enough not to match them by
chance, and the patterns of text are tried only on text.
"""

import codecs
import re

from shardmix.util.text import encoding_of

_FORMATS = {
    "tar": "a tar",
    "parquet": "Parquet",
    "jsonl": "JSON Lines",
    "arrow": "Arrow",
    "tokens": "a token file",
}
_CONVERT = "which shardmix does not read. Convert it to tar, Parquet or JSON Lines"
_PACK = (
    "and no shard. Give its folder with format: folder, or pack such files with `tar --sort=name`"
)
_CRC32C_POLYNOMIAL = 0x82F63B78
_TFRECORD_MASK = 0xA282EAD8
_TAR_BLOCK = 512
_TAR_CHECKSUM = slice(148, 156)

ONE_JSON_ARRAY = "it is a JSON array. If its entries are objects, one a sample, set format: jsonl"
ONE_JSON_OBJECT = (
    "it is one JSON document, an object, and JSON Lines has an object on each line. Convert it "
    "with `jq -c '.KEY[]' FILE > FILE.jsonl`, where KEY holds the samples"
)

_ZIP = rb"PK\x03\x04"
_PICKLE = rb"\x80[\x04\x05]\x95.{4}\x00{4}|\x80[\x02\x03]([\]}]q\x00|c[\w.]+\n|\x8a\x0al\xfc)"
_PICTURE = rb"\xff\xd8\xff[\xdb\xe0-\xef]|\x89PNG\r\n|GIF8[79]a|RIFF.{4}WEBP"
_MEDIA = rb"RIFF.{4}(WAVE|AVI )|fLaC|OggS|ID3[\x02-\x04]\x00|.{4}ftyp|\x1a\x45\xdf\xa3"

# Each pattern has the name of one of our formats, or the message for a file of another kind.
_BINARY = {
    rb".{257}ustar(\x00|  \x00)": "tar",
    rb"PAR1": "parquet",
    rb"PARE": "it is encrypted Parquet, which shardmix does not read",
    _ZIP + rb".{26}[^\x00]{0,200}?data\.pkl": f"it is a file of torch.save, {_CONVERT}",
    _ZIP + rb".{26}[^\x00/]{0,200}?\.npy": f"it is a zip file of numpy arrays (.npz), {_CONVERT}",
    _ZIP: "it is a zip file, which shardmix does not read. Repack it with `tar --sort=name`",
    rb"ARROW1|\xff{4}.{3}\x00[\x04-\x40]\x00{3}": "arrow",
    rb"FEA1": "it is a Feather file of version 1. Save it again as version 2, which is Arrow",
    rb"\x89HDF\r\n": f"it is an HDF5 file, {_CONVERT}",
    rb"\x93NUMPY": "it is a numpy array. If it holds token ids, set format: tokens",
    rb"\x88\xd8\x34\x01\x01\x00{3}|\xa1\xd9\x34\x01\x07\x00{3}": "tokens",  # of llm.c
    rb'.{4}\x00{4}\{\s*"': f"it is a safetensors file, {_CONVERT}",
    rb"(MMIDIDX|TNTIDX)\x00\x00": (
        "it is the index of a Megatron or fairseq token file. Set format: megatron"
    ),
    rb"SQLite format 3\x00": f"it is an SQLite database, {_CONVERT}",
    rb"Obj\x01": f"it is an Avro file, {_CONVERT}",
    rb"ORC[^ -~]": f"it is an ORC file, {_CONVERT}",
    rb".{16}\xde\xc0\xef\xbe": f"it is an LMDB database, {_CONVERT}",
    rb"\x0a\x23\xd7\xce": f"it is an MXNet RecordIO file, {_CONVERT}",
    rb"WARC/1\.": f"it is a WARC file, {_CONVERT}",
    _PICKLE: f"it is a pickle, {_CONVERT}",
    _PICTURE: f"it is one picture, {_PACK}",
    _MEDIA: f"it is one media file, {_PACK}",
    rb"%PDF-": f"it is one PDF document, {_PACK}",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18|\xff\x06\x00\x00sNaPpY": (
        "it is packed with 7z, rar, lz4 or snappy. Unpack it, or use gzip or zstd"
    ),
}

# A line of short names of columns, with no line of JSON after it.
_CSV = (
    r'("[^"\r\n]*"|[\w./#-]*( [\w./#-]+){0,2}?)([,;\t]("[^"\r\n]*"|[\w./#-]+( [\w./#-]+){0,2}?))+'
    r"[\r\n]+(?![\s\S]*[\r\n]\{)[^{\r\n]"
)
_FAILED_DOWNLOADS = {
    r"version https://git-lfs": "it is a Git LFS pointer, and not the data. Run `git lfs pull`",
    r"<(!doctype html|html|head)|(<\?xml[^>]*>\s*)?<error": (
        "it is an HTML or XML page, probably a server's error saved as the shard. Download it again"
    ),
}
_TEXT = {
    **_FAILED_DOWNLOADS,
    r"<\?xml|<!doctype|<\w+ xmlns": f"it is an XML document, {_CONVERT}",
    r"(?![^\n]*\]\s*\n\s*\[)\[\s*(\{|\]\s*$)": ONE_JSON_ARRAY,  # and not an array on each line
    r'\{[ \t]*[\r\n]+\s*"': ONE_JSON_OBJECT,
    r"\{": "jsonl",
    _CSV: f"it looks like CSV or TSV, {_CONVERT}",
}
_ANY_BINARY = re.compile(b"|".join(_BINARY), re.DOTALL)
# These hold for too many runs of ids, among the thousands of files of a corpus.
_TOO_SHORT_TO_TELL = re.compile(rb'ORC|.{4}\x00{4}\{\s*"', re.DOTALL)
_ANY_TEXT = re.compile(rb"[\t\n\r -~]{32}")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_START_OF_A_TAR = re.compile(
    rb"[^\x00-\x1f]{1,100}\x00*[0-7 ]{0,7}\Z|.{100}[0-7 ]{6,7}\x00|.{124}[0-7]{11}", re.DOTALL
)


def another_format(head: bytes, expected: str) -> str | None:
    """Say what a file with these first bytes is.

    Return None if it may be of the `expected` format, whether intact or corrupt.
    """
    text = _as_text(head)
    found = _binary_kind(head)
    if found is None and text is not None:
        found = _text_kind(text)
    if found == expected:
        return None
    if found is None:
        return _unknown_kind(head, text, expected)
    if found not in _FORMATS:
        return found
    message = f"it is {_FORMATS[found]}, not {_FORMATS[expected]}. Set format: {found}"
    if found == "jsonl":
        message += ". If it is a server's error saved as the shard, download it again"
    return message


def is_json_array(head: bytes) -> bool:
    """Tell whether a file with these first bytes is one JSON array, of objects or of nothing."""
    text = _as_text(head)
    return text is not None and _text_kind(text) == ONE_JSON_ARRAY


def other_than_tokens(head: bytes, are_bytes: bool) -> str | None:
    """Say what a file with these first bytes is, or return None if it may hold bare ids.

    Args:
        are_bytes: Whether each id is one byte. Such ids may spell any text.
    """
    is_known = _ANY_BINARY.match(head) and not _TOO_SHORT_TO_TELL.match(head)
    if is_known or (not are_bytes and _ANY_TEXT.match(head) and _as_text(head)):
        return another_format(head, "tokens")
    return None


def is_tar_header(block: bytes) -> bool:
    """Tell whether a block has a tar header's checksum. Some old writers summed signed bytes."""
    if len(block) != _TAR_BLOCK:
        return False
    try:
        stored = tar_number(block[_TAR_CHECKSUM])
    except ValueError:
        return False
    unsigned = sum(block) - sum(block[_TAR_CHECKSUM]) + 256  # the field counts as eight spaces
    return stored == unsigned or stored == unsigned - 256 * sum(byte > 127 for byte in block)


def tar_number(text: bytes) -> int:
    """Parse a number of a tar header: octal, or base 256 where the top bit is set."""
    if text[:1] == b"\x80":
        return int.from_bytes(text[1:], "big")
    digits = text.partition(b"\0")[0].strip() or b"0"
    if not digits.isdigit():
        raise ValueError("not a number")
    return int(digits, 8)


def _as_text(head: bytes) -> str | None:
    """Return the text without leading white space, or None for binary data. Its end may be cut."""
    encoding = encoding_of(head, may_be_binary=True)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeError:
        return None
    return None if _CONTROL.search(text) else text.lstrip()


def _text_kind(text: str) -> str | None:
    for pattern, kind in _TEXT.items():
        if re.match(pattern, text, re.IGNORECASE):
            return kind
    return None


def _binary_kind(head: bytes) -> str | None:
    for pattern, kind in _BINARY.items():
        if re.match(pattern, head, re.DOTALL):
            return kind
    if head[4:8] == bytes(4) and head[8:12] == _tfrecord_checksum(head[:8]):
        return f"it is a TFRecord file, {_CONVERT}"
    return None


def _tfrecord_checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C that follows a record's length."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (_CRC32C_POLYNOMIAL if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return (((crc >> 15 | crc << 17) + _TFRECORD_MASK) % 2**32).to_bytes(4, "little")


def _unknown_kind(head: bytes, text: str | None, expected: str) -> str | None:
    """Describe a file without a known signature, unless it resembles the expected format."""
    if not head.strip(b"\0"):  # as in a download that has only reserved its space
        return None
    resembles_json = re.search(rb'\{\s*"|"[:}]', head.replace(b"\0", b""))
    if expected == "jsonl" and (text is not None or resembles_json):
        return None  # its lines are judged one by one
    if expected == "tar" and _START_OF_A_TAR.match(head):
        return None
    if text is not None:
        return (
            f"it is text, and not {_FORMATS[expected]}. Convert it to JSON Lines, with an object "
            "on each line"
        )
    return (
        f"it is not {_FORMATS[expected]}, and its first bytes do not tell what it is. If it holds "
        "bare token ids, set format: tokens and dtype. Convert other data to tar, Parquet or "
        "JSON Lines"
    )
