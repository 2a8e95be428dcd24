"""Delta, Iceberg and Hudi tables, whose folders keep files that are no longer data."""

import json
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from tests.catalog.test_folders import found, place, write  # noqa: F401
from tests.support.data import index

FILES = "day=1/old.parquet day=1/new.parquet day=2/a%b.parquet day=2/uncommitted.parquet"
PRESENT = "day=1/new.parquet day=2/a%b.parquet"
FIRST = [{"add": {"path": "day=1/old.parquet"}}, {"add": {"path": "day=2/a%25b.parquet"}}]
SECOND = [{"add": {"path": "day=1/new.parquet"}}, {"remove": {"path": "day=1/old.parquet"}}]


def log(*commits, first=0):
    return {
        f"_delta_log/{version:020}.json": "\n".join(map(json.dumps, actions))
        for version, actions in enumerate(commits, first)
    }


def test_a_delta_table_gives_its_present_files(place):  # noqa: F811
    place(f"{FILES} _change_data/c.parquet")
    root = place(log(FIRST, SECOND))
    assert found(root) == found(root, "/**/*.parquet") == found(root, "/day=*/*") == PRESENT
    assert found(root, "/day=1") == found(root, "/day=1/*.parquet") == "day=1/new.parquet"
    assert found(root, "/day=1/old.parquet") == "day=1/old.parquet"
    with pytest.raises(shardmix.ConfigError, match="none of these files is part of the present version"):
        found(root, "/day=1/old*")


def test_a_delta_log_starts_at_its_checkpoint(tmp_path):
    write(tmp_path, FILES)
    write(tmp_path, log(SECOND, first=11))
    with pytest.raises(shardmix.ConfigError, match="log has gaps"):
        found(str(tmp_path))
    pq.write_table(pa.Table.from_pylist(FIRST), tmp_path / f"_delta_log/{10:020}.checkpoint.parquet")
    assert found(str(tmp_path)) == PRESENT
    (tmp_path / "day=1/new.parquet").unlink()
    with pytest.raises(shardmix.ConfigError, match=r"new\.parquet is part of a Delta table, but is not there"):
        found(str(tmp_path))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (log([{"add": {"path": "data/d=1/a.parquet", "deletionVector": {"cardinality": 1}}}]), "deletion vectors"),
        (log([{"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}]), "column mapping"),
        (log([{"protocol": {"readerFeatures": ["future"]}}]), "the feature future"),
        (log([{"add": {"path": "s3://other/a.parquet"}}]), "outside its folder"),
        ({"metadata/00001-ab.metadata.json": "{}"}, "an Iceberg table"),
        ({".hoodie/hoodie.properties": "hoodie.table.name=t"}, "a Hudi table"),
    ],
)
def test_other_tables_are_refused_with_a_cure(place, files, cause):  # noqa: F811
    root = place({"data/d=1/a.parquet": None, "files.txt": "data/d=1/a.parquet"} | files)
    for address in ("", "/**/*.parquet", "/data/d=1"):
        with pytest.raises(shardmix.ConfigError, match=rf"{cause}.*shards: files\.txt"):
            found(root, address)
    assert found(root, "/files.txt") == "data/d=1/a.parquet"


def test_a_table_behind_http_is_noticed(tmp_path, server):
    write(tmp_path, FILES)
    index(tmp_path / "day=1")
    write(tmp_path, log(FIRST, SECOND))
    with pytest.raises(shardmix.ConfigError, match="Delta table"):
        found(server.url, "/day=1")


@pytest.mark.parametrize("ending", ["snappy.parquet", "json"])
def test_a_spark_stream_gives_its_committed_files(place, ending):  # noqa: F811
    first, second, failed = (f"day={day}/part-00000-{uuid.uuid4()}.c000.{ending}" for day in (1, 2, 3))

    def batch(name, path):
        return {f"_spark_metadata/{name}": "v1\n" + json.dumps({"path": f"file:///old/{path}", "action": "add"})}

    root = place(f"{first} {second} {failed}")
    assert found(root) == f"{first} {second} {failed}"
    place(batch("10", second))
    with pytest.raises(shardmix.ConfigError, match=r"lacks batch [0-9]"):
        found(root)
    place(batch("9.compact", first))
    assert found(root) == found(root, f"/*/*.{ending}") == f"{first} {second}"
    with pytest.raises(shardmix.ConfigError, match="lacks 1 of these 1 files"):
        found(root, "/day=3")
    assert found(root, f"/{failed}", format="json" if ending == "json" else None) == failed


def test_a_log_is_read_while_the_search_for_tables_has_every_request(place):  # noqa: F811
    place(FILES)
    root = place(log(FIRST, SECOND))
    mix = shardmix.Mixer({"a": shardmix.Subset(root)}, network={"concurrency": 1})
    assert sorted(sample["text"] for sample in mix.samples()) == PRESENT.split()
