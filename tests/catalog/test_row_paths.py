"""Partition folders as columns, and the keys and partners of rows that go by their file."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from shardmix.catalog.row_paths import FileNames, Partitions
from tests.support.data import everything, flat, index
from tests.support.rows import KINDS, rows_in, samples_of, write_file


def write_table(folder, kind, rows=2):
    for language in ("de", "en"):
        for year in (2023, 2024):
            texts = [{"text": f"{language} {year} {row}"} for row in range(rows)]
            write_file(folder / f"lang={language}/year={year}/part-0.{kind}", texts)
    return folder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("remote", [False, True], ids=["local", "indexed HTTP"])
def test_partition_folders_are_columns(kind, remote, server, tmp_path):
    shards = write_table(tmp_path / "table", kind)
    if remote:
        index(shards, value=["lang"])
        shards = f"{server.url}/table/lang={{de,en}}/year={{2023,2024}}/part-0.{kind}"
    samples = samples_of(shards)
    assert samples[-1] == {
        "__key__": f"lang=en/year=2024/part-0.{kind}:1",
        "text": "en 2024 1",
        "lang": "en",
        "year": 2024,
    }
    assert all(sample["text"].startswith(f"{sample['lang']} {sample['year']}") for sample in samples)
    assert rows_in(shards, fields={"y": "year"}, where={"lang": "en", "year": {"min": 2024}}) == [{"y": 2024}] * 2
    assert everything(shards, key="lang", where={"__key__": "de"}) == ["de"] * 4
    [batch] = shardmix.Mixer({"a": {"shards": shards, "split_by": "lang"}}, 8, stop="once")
    assert batch["__subset__"] == [f"a/{language}" for language in batch["lang"]]


def test_partitions_come_back_as_pyarrow_wrote_them(tmp_path):
    columns = {
        "n": [0, 1, 2],
        "name": ["a/b c=d%", None, "ü"],
        "code": ["007", "10", "10"],
        "good": [True, False, True],
    }
    pq.write_to_dataset(pa.table(columns), tmp_path, partition_cols=["name", "code", "good"])
    assert sorted(rows_in(tmp_path), key=lambda row: row["n"]) == pa.table(columns).to_pylist()


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_stored_value_wins_and_choices_keep_their_order(kind, tmp_path):
    write_file(tmp_path / f"lang=de/a.{kind}", [{"lang": "stored", "other": "x"}])
    write_file(tmp_path / f"lang=en/b.{kind}", [{"other": "y"}])
    assert [row["lang"] for row in rows_in(tmp_path)] == ["stored", "en"]
    assert everything(tmp_path, where={"lang": {"not_in": ["en", "de"]}}) == [f"a.{kind}:0"]
    found = rows_in(tmp_path, fields={"first": "lang;other", "second": "other;lang"})
    assert found == [{"first": "stored", "second": "x"}, {"first": "en", "second": "y"}]


def test_only_the_folders_of_the_table_count():
    def columns(*addresses):
        return Partitions.of(addresses).of_shard(0)

    assert columns("/runs/seed=1/table/a.parquet") == {}
    assert columns("/runs/seed=1/table/lang=de/a.parquet") == {"lang": "de"}
    assert columns("s3://b/lang=de/train/a.parquet", "s3://b/lang=en/train/a.parquet") == {"lang": "de"}
    assert columns("https://host/lang%3Da%252Fb/a.parquet?token=secret") == {"lang": "a/b"}
    assert columns("/t/rate=0.5/a.parquet", "/t/rate=1/a.parquet") == {"rate": 0.5}
    assert columns("/t/id=1/a.parquet", "/t/id=x/a.parquet") == {"id": "1"}


def test_keys_have_the_folders_that_tell_files_apart():
    def names(*addresses):
        found = FileNames.of(addresses)
        return [found.key_prefix(shard, url).removesuffix(":") for shard, url in enumerate(addresses)]

    assert names("/d/2023/0.pq", "/d/2024/1.pq") == ["0.pq", "1.pq"]
    assert names("/d/2023/0.pq", "/d/2024/0.pq", "/d/2024/1.pq") == ["2023/0.pq", "2024/0.pq", "2024/1.pq"]
    assert names("/d/0.pq", "/d/more/0.pq") == ["0.pq", "more/0.pq"]
    assert names("/d/y=1/m=1/0.pq", "/d/y=1/m=2/0.pq") == ["y=1/m=1/0.pq", "y=1/m=2/0.pq"]
    assert names("https://me:pw@a/0.pq?sig=1", "https://b/0.pq")[1] == "b/0.pq"
    assert "pw" not in names("https://me:pw@a/0.pq?sig=1", "https://b/0.pq")[0]
    assert names("https://a/get?id=1", "https://a/get?id=2") == ["get", "get#2"]
    assert names("pipe:cat a/0.jsonl", "pipe:cat b/0.jsonl") == ["0.jsonl", "0.jsonl#2"]


def test_keys_stay_when_data_moves_and_in_a_worker(tmp_path):
    keys = everything(write_table(tmp_path / "table", "parquet", 20))
    moved = shutil.move(tmp_path / "table", tmp_path / "elsewhere/renamed")
    assert everything(moved) == keys
    assert everything(moved, where={"__key__": keys[25:27]}) == keys[25:27]
    batches = list(shardmix.Loader(shardmix.Mixer({"a": str(moved)}, 16, stop="total"), num_workers=1))
    assert sorted(flat(batches)) == sorted(keys)
    assert all(key[5:7] == language for batch in batches for key, language in zip(batch["__key__"], batch["lang"]))


def test_a_join_goes_by_a_partition_and_brings_its_own(tmp_path):
    write_table(tmp_path / "table", "parquet", 1)
    for language, name in (("de", "German"), ("en", "English")):
        write_file(tmp_path / f"names/lang={language}/names.jsonl", [{"name": name}])
    join = {"n": {"shards": tmp_path / "names", "key": "lang"}}
    rows = rows_in(tmp_path / "table", key="lang", join=join, fields=["n.name", "n.lang"], where={"n.lang": "en"})
    assert rows == [{"n.name": "English", "n.lang": "en"}] * 2


@pytest.mark.parametrize(
    ("documents", "scores", "expected"),
    [
        (["2023/0", "2024/0"], ["2024/0"], [None, "2024/0"]),
        (["2024/0"], ["2023/0", "2024/0"], ["2024/0"]),
        (["2023/0", "2024/1"], ["2023/0", "2023/1"], ["2023/0", None]),
        (["2023/text/0", "2024/text/0"], ["2023/score/0", "2024/score/0"], ["2023/score/0", "2024/score/0"]),
        (["0", "more/0"], ["0", "more/0"], ["0", "more/0"]),
        (["a/0", "b/1"], ["0", "1"], ["0", "1"]),
    ],
)
def test_rows_without_keys_are_joined_only_within_files_that_correspond(documents, scores, expected, tmp_path):
    for name in documents:
        write_file(tmp_path / f"documents/{name}.parquet", [{"text": name}])
    join = {"shards": [write_file(tmp_path / f"scores/{name}.jsonl", [{"of": name}]) for name in scores]}
    shards = [tmp_path / f"documents/{name}.parquet" for name in documents]
    rows = rows_in(shards, join={"s": join | {"missing": "keep"}}, fields="s.of?")
    assert [row["s.of"] for row in rows] == expected


def test_rows_without_keys_are_refused_where_their_partners_are_unclear(tmp_path):
    shards = [write_file(tmp_path / f"documents/{year}/0.jsonl", [{"a": 1}] * 2) for year in (2023, 2024)]
    with pytest.raises(shardmix.ConfigError, match=r"do not tell which file .* Set key"):
        everything(shards, join={"s": write_file(tmp_path / "scores/0.jsonl", [{"b": 1}] * 2)})
    with pytest.raises(shardmix.ConfigError, match=r"it has 2 rows, but .* has 1, .* Set key"):
        everything(shards[0], join={"s": {"shards": write_file(tmp_path / "0.jsonl", [{"b": 1}]), "missing": "drop"}})


def test_the_null_of_duckdb_does_not_turn_numbers_into_texts():
    partitions = Partitions.of(["/t/year=2024/tag=a/0.parquet", "/t/year=NULL/tag=NULL/0.parquet"])
    assert [partitions.of_shard(shard) for shard in (0, 1)] == [
        {"year": 2024, "tag": "a"},
        {"year": None, "tag": "NULL"},
    ]
