"""Computes the values that look into the loose files which a block's rows name."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.values.base import FieldBlock, SampleValue
from shardmix.errors import DataError
from shardmix.formats.tables import ParsedSamples
from shardmix.storage.loose_files import NamedFiles, in_parts, open_folders
from shardmix.storage.storage import Storage


def compute_from_files(
    values: Sequence[SampleValue], block: FieldBlock, storage: Storage
) -> dict[SampleValue, Values]:
    """Return some values that have `file_folders`. Each file is read once for all of them."""
    fields_of = {value: value.fields(block.fields, block.format) for value in values}
    fields = [field for field in block.fields if any(field in of for of in fields_of.values())]
    columns = [block.columns.values(field) for field in fields]
    rows = [dict(zip(fields, row)) for row in zip(*columns)] if fields else [{}] * len(block)
    addresses = {field: url for value in values for field, url in value.file_folders.items()}

    results: dict[SampleValue, list[Any]] = {value: [] for value in values}
    start = 0
    for part in in_parts(rows, open_folders(addresses, storage)):
        positions = slice(start, start + len(part))
        start += len(part)
        for value in values:
            if value.reads_files_itself:
                names = ParsedSamples(fields, rows[positions])
                part_block = FieldBlock(names, block.indexes[positions], block.format, block.limits)
                part_block.with_files = ParsedSamples(fields, part)
                results[value] += value.compute(part_block).to_list()
            else:
                results[value] += [_of_row(value, fields_of[value], row, block) for row in part]
            _note_sizes(value, part)
    return {value: Values(entries) for value, entries in results.items()}


def _note_sizes(value: SampleValue, rows: Sequence[Mapping[str, Any]]) -> None:
    """Tell a value the sizes of the files that were read for some rows."""
    assert value.file_sizes is not None
    for column in value.file_folders:
        cells = [row[column] for row in rows if type(row.get(column)) is NamedFiles]
        value.file_sizes.add((column, name, size) for cell in cells for name, size in cell.sizes())


def _of_row(
    value: SampleValue, fields: list[str], row: Mapping[str, Any], block: FieldBlock
) -> Any:
    """Compute a value for one row. Its neighbour may name a list of files where it names one."""
    sample = {}
    for field in fields:
        content = row[field].read() if type(row[field]) is NamedFiles else row[field]
        if isinstance(content, DataError):
            return content
        sample[field] = content
    return value.of_sample(sample, block.format, block.limits)
