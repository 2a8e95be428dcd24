"""How many bytes a row group's columns take once they are decoded.

A footer counts a value that repeats only once, so a few hundred bytes of Parquet can unpack to gigabytes.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 12, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 4}
_INDEX_BYTES = 4  # the most that a place in a dictionary takes
_HEADER_BYTES = 2**14  # of a few pages
_COUNTED_ROWS = 2**16  # at a time


def least_bytes(chunk: pq.ColumnChunkMetaData, fixed_length: int) -> int:
    """Return what the footer alone proves. That is all of it for numbers, but not for texts and bytes."""
    width = _WIDTHS.get(chunk.physical_type, fixed_length)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))


def most_bytes(chunk: pq.ColumnChunkMetaData, fixed_length: int) -> int:
    """Return the size if the chunk held one text that every row repeats."""
    is_text = chunk.physical_type == "BYTE_ARRAY"
    return int(chunk.num_values * chunk.total_uncompressed_size) if is_text else least_bytes(chunk, fixed_length)


def is_cheap_to_count(chunk: pq.ColumnChunkMetaData) -> bool:
    """Tell whether a chunk of texts or bytes has little more than a dictionary and places in it."""
    if chunk.physical_type != "BYTE_ARRAY" or not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return False
    dictionary_bytes = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
    return bool(chunk.total_compressed_size - dictionary_bytes <= _INDEX_BYTES * chunk.num_values + _HEADER_BYTES)


def counted_bytes(file: pq.ParquetFile, group: int, path: str, stop_above: int) -> int:
    """Add up the lengths of a column's values. `file` must read it as a dictionary, which repeats none in memory."""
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
        flat: pa.Array | Sequence[pa.Array] = column.values if pa.types.is_map(column.type) else column.flatten()
        column = flat if isinstance(flat, pa.Array) else flat[0]
    return column
