"""Other projects' Parquet and JSON Lines test files, where a copy lies beside the checkout."""

import json

import pyarrow.parquet as pq
import pytest

from tests.support.data import ROOT
from tests.support.rows import rows_in

FOLDER = ROOT.parent / "shared" / "formats"
if not FOLDER.is_dir():
    pytest.skip("the public files are not here", allow_module_level=True)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.parquet")), ids=lambda path: path.name)
def test_parquet_reads_as_pyarrow_reads_it(path):
    table, rows = pq.ParquetFile(path).read(), rows_in(path)
    if path.name.startswith("nested_structs"):  # pyarrow itself cannot make a Python value of this
        assert rows[0].pop("ul_observation_date")["min"].astype("datetime64[Y]").astype(int) == 52951 - 1970
        table = table.drop_columns("ul_observation_date")
    assert repr(rows) == repr(table.to_pylist())  # NaN is not equal to itself


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.jsonl*")), ids=lambda path: path.name)
def test_json_lines_read_as_json_reads_them(path):
    plain = path.with_name(f"{path.name.partition('.')[0]}.jsonl")  # a compressed file has its plain copy beside it
    assert rows_in(path) == list(map(json.loads, plain.read_text().splitlines()))
