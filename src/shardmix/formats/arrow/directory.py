"""Lists the messages of an Arrow shard once, and keeps the list in the shard's index.

Listing them takes a request for each, one after the other if the shard is a stream.
"""

import contextlib
import functools
import json
import zlib
from dataclasses import dataclass, replace

import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.arrow import messages
from shardmix.formats.arrow.messages import Header, Message
from shardmix.formats.base import INDEX_SUFFIX, ReadRange, ShardFormat, Summary
from shardmix.formats.columnar.ranges import COPY_AGAIN, RangedFile
from shardmix.formats.columnar.shard import MAX_ROWS, pyarrow_errors
from shardmix.formats.offsets import Offsets, encode_index
from shardmix.storage import local
from shardmix.storage.base import NotFound, changed
from shardmix.storage.storage import Storage

_LENGTH_BYTES = 8  # at the start of a compressed buffer


@dataclass(frozen=True)
class Directory:
    """An Arrow shard's messages, beginning with the schema, and the sizes of its columns."""

    summary: Summary
    messages: list[Message]
    stored_bytes: list[int]  # of each column in the whole file
    decompressed_bytes: list[int]  # the same, going by the largest record batch

    def page(self) -> bytes:
        """Return the directory as the one page of an index."""
        lists = [self.messages, self.stored_bytes, self.decompressed_bytes]
        return zlib.compress(json.dumps(lists).encode())


def open_directory(
    shard_format: ShardFormat, storage: Storage, url: str, known: Summary, file: RangedFile
) -> Directory:
    """Return a shard's directory from the user's cache, else the shared index, else the shard."""
    cache_path = shard_format.cache_path(storage, url, INDEX_SUFFIX)
    cached = _load(functools.partial(local.read_range, cache_path), storage, file)
    read_shared = functools.partial(storage.read_range, known.index_url, cached=False)
    if int(known.mark, 16):  # then the fingerprint tells whether a directory is the shard's
        if cached and cached.summary.mark == known.mark:
            return cached
        shared = _load(read_shared, storage, file) if known.index_url else None
        if shared and shared.summary.mark == known.mark:
            return shared

    stamp = known.stamp or (file.stat or storage.stat(url)).stamp
    if cached and cached.summary.stamp == stamp:
        return cached
    directory = _load(read_shared, storage, file) if known.index_url else None
    if directory is None or directory.summary.stamp != stamp:
        directory = _list_messages(storage, file)
    summary = replace(directory.summary, stamp=stamp)
    with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
        local.write_atomically(cache_path, encode_index(summary, [directory.page()]))
    return directory


def _load(read: ReadRange, storage: Storage, file: RangedFile) -> Directory | None:
    """Return the directory in an index, unless that is missing, corrupt or of another size."""
    with contextlib.suppress(ShardmixError, ValueError, TypeError, zlib.error):
        index = Offsets(functools.cache(read), 1, storage.limits)
        if index.summary.size == file.size and (page := index.pages()):
            text = zlib.decompressobj().decompress(page, storage.limits.decompressed_bytes)
            listed, stored, decompressed = json.loads(text)
            return Directory(index.summary, [Message(*row) for row in listed], stored, decompressed)
    return None


def _list_messages(storage: Storage, file: RangedFile) -> Directory:
    """Go through all headers. Corruption after the schema ends the list, as the summary says."""
    headers = messages.scan(file, storage.limits)
    first = next(headers, None)
    if first is None:
        raise DataError(f"it is cut off or is not Arrow: it has no schema. {COPY_AGAIN}")
    schema = parse_schema(read_schema_message(file, first.message))
    listed = [first.message]
    stored = [0] * len(schema)
    largest = None
    corruption = None
    try:
        for header in headers:
            listed.append(header.message)
            if header.message.rows:
                sizes = [end - start for start, end in header.buffers]
                stored = [a + b for a, b in zip(stored, _by_column(schema, sizes))]
                largest = max(largest or header, header, key=lambda batch: batch.message.rows)
    except NotFound:
        raise
    except DataError as error:
        corruption = str(error)

    rows = sum(message.rows for message in listed)
    if rows >= MAX_ROWS:
        raise DataError(f"its headers are corrupt: they claim {rows} rows. {COPY_AGAIN}")
    decompressed = stored
    if largest and largest.is_compressed:
        ratios = _compression_ratios(file, schema, largest)
        limit = storage.limits.row_group_bytes * len(listed)  # reading refuses more than that
        decompressed = [min(limit, int(size * ratio)) for size, ratio in zip(stored, ratios)]
    fingerprint = xxh3_64_hexdigest(repr([message.checksum for message in listed]).encode())
    length = sum(decompressed)
    summary = Summary(rows, file.size, length=length, mark=fingerprint, damage=corruption)
    return Directory(summary, listed, stored, decompressed)


def read_schema_message(file: RangedFile, message: Message) -> bytes:
    """Read a stream's first message, or make one from a file's footer."""
    data = file.read(message.start, message.end)
    if xxh3_64_intdigest(data) != message.checksum:
        raise changed("another schema")
    return data if message.start == 0 else messages.schema_message_of(data)


def parse_schema(schema_message: bytes) -> pa.Schema:
    """Return the schema in a stream's first message."""
    with pyarrow_errors("its schema"):
        return pa.ipc.read_schema(pa.py_buffer(schema_message))


def buffers_of_columns(schema: pa.Schema, count: int) -> list[slice] | None:
    """Return which of a record batch's `count` buffers each column has, if the schema tells."""
    slices = []
    start = 0
    for data_type in schema.types:
        stop = start + _count_buffers(data_type)
        slices.append(slice(start, stop))
        start = stop
    return slices if start == count else None


def _count_buffers(data_type: pa.DataType) -> int:
    """Count a type's buffers. Views and old unions may have more, and then no total adds up."""
    data_type = getattr(data_type, "storage_type", data_type)
    if pa.types.is_dictionary(data_type):
        return 2
    children = sum(_count_buffers(data_type.field(n).type) for n in range(data_type.num_fields))
    without_validity = (pa.types.is_null, pa.types.is_union, pa.types.is_run_end_encoded)
    return data_type.num_buffers - any(test(data_type) for test in without_validity) + children


def _by_column(schema: pa.Schema, sizes: list[int]) -> list[int]:
    """Add up the sizes of each column's buffers, or share them evenly if those are not known."""
    columns = buffers_of_columns(schema, len(sizes))
    if columns is None:
        return [sum(sizes) // len(schema) for _ in schema]
    return [sum(sizes[buffers]) for buffers in columns]


def _compression_ratios(file: RangedFile, schema: pa.Schema, header: Header) -> list[float]:
    """Return how many times each column of a record batch grows as it is decompressed."""
    stored = [end - start for start, end in header.buffers]
    filled = [start for start, end in header.buffers if end - start >= _LENGTH_BYTES]
    heads = file.fetch([(start, start + _LENGTH_BYTES) for start in filled])
    claimed = [decompressed_size(heads.get(start), end - start) for start, end in header.buffers]
    totals = zip(_by_column(schema, claimed), _by_column(schema, stored))
    return [after / max(1, before) for after, before in totals]


def decompressed_size(buffer: memoryview | None, stored_size: int) -> int:
    """Return the length that a compressed buffer claims. A claim of -1 says it is stored plain."""
    if buffer is None or stored_size < _LENGTH_BYTES:
        return 0
    claimed = int.from_bytes(buffer[:_LENGTH_BYTES], "little", signed=True)
    return stored_size if claimed < 0 else claimed
