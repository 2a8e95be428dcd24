"""Bounds and counts the bytes that a row group's columns take once they are decoded.

A footer counts a value that repeats only once, so a few hundred bytes of Parquet can unpack to
gigabytes.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_WIDTHS = {
    "BOOLEAN": 1,
    "INT32": 4,
    "INT64": 8,
    "INT96": 12,
    "FLOAT": 4,
    "DOUBLE": 8,
    "BYTE_ARRAY": 4,
}
_INDEX_BYTES = 4  # the most that an index into a dictionary takes
_HEADER_BYTES = 2**14  # of a few pages
_SMALL_DICTIONARY = 2**21  # bytes in the file. Writers stop adding to one at about half of this
_COUNTED_ROWS = 2**16  # at a time
_PAGE_HEADER_BYTES = 32
# In Thrift, \x15 starts the next number. The numbers are the page's type, its two sizes and any
# checksum. A struct follows, which begins with the number of entries.
_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_DICTIONARY_HEADER = re.compile(
    rb"\x15\x04\x15(?P<size>%b)(?:\x15%b){1,2}[\x3c\x4c]\x15(?P<entries>%b)"
    % (_VARINT, _VARINT, _VARINT)
)


def chunk_start(chunk: pq.ColumnChunkMetaData) -> int:
    """Return where a chunk's first page is. Some writers give a missing dictionary the offset 0."""
    return int(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))


def least_bytes(chunk: pq.ColumnChunkMetaData, fixed_length: int) -> int:
    """Return the size that the footer proves. It is exact for numbers, but not for texts."""
    width = _WIDTHS.get(chunk.physical_type, fixed_length)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))


def most_bytes(chunk: pq.ColumnChunkMetaData, fixed_length: int) -> int:
    """Return the size if the chunk held one text that every row repeats."""
    if chunk.physical_type == "BYTE_ARRAY":
        return int(chunk.num_values * chunk.total_uncompressed_size)
    return least_bytes(chunk, fixed_length)


def is_worth_counting(
    chunk: pq.ColumnChunkMetaData, limit: int, read: Callable[[int, int], bytes]
) -> bool:
    """Tell whether to count a chunk's repeated texts ahead, which decodes it once more.

    That is done if it costs little, or if entries of the dictionary's mean length would take the
    chunk over `limit`. `read` gives so many bytes of the file from an offset on.
    """
    has_dictionary = any("DICTIONARY" in encoding for encoding in chunk.encodings)
    if chunk.physical_type != "BYTE_ARRAY" or not has_dictionary or most_bytes(chunk, 0) <= limit:
        return False
    start = chunk_start(chunk)
    dictionary_bytes = chunk.data_page_offset - start
    data_bytes = chunk.total_compressed_size - dictionary_bytes
    has_only_indexes = data_bytes <= _INDEX_BYTES * chunk.num_values + _HEADER_BYTES
    if has_only_indexes and dictionary_bytes <= _SMALL_DICTIONARY:
        return True
    page_header = read(start, min(_PAGE_HEADER_BYTES, chunk.total_compressed_size))
    return bool(_mean_entry_bytes(page_header) * chunk.num_values > limit)


def _mean_entry_bytes(page_header: bytes) -> float:
    """Divide a dictionary page's size by its number of entries, which pyarrow does not tell."""
    found = _DICTIONARY_HEADER.match(page_header)
    if found is None:
        return 0.0
    return _positive_number(found["size"]) / max(1, _positive_number(found["entries"]))


def _positive_number(varint: bytes) -> int:
    """Decode a zigzag varint of Thrift's compact protocol that is not negative."""
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint)) >> 1


def counted_bytes(file: pq.ParquetFile, group: int, path: str, stop_above: int) -> int:
    """Add up the lengths of a column's values.

    `file` must read the column as a dictionary, which repeats no value in memory.
    """
    import pyarrow.compute as pc  # slow to import

    total = 0
    for batch in file.iter_batches(_COUNTED_ROWS, [group], [path], use_threads=False):
        values = _innermost(batch.column(0))
        if pa.types.is_dictionary(values.type):
            total += pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
        else:
            total += values.nbytes
        if total > stop_above:
            break
    return total


def _innermost(column: pa.Array) -> Any:
    while pa.types.is_nested(column.type):
        flat: pa.Array | Sequence[pa.Array] = (
            column.values if pa.types.is_map(column.type) else column.flatten()
        )
        column = flat if isinstance(flat, pa.Array) else flat[0]
    return column
