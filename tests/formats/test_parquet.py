import datetime
import io
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

import shardmix
from tests.support.data import all_keys, everything, flat, image_bytes, index
from tests.support.rows import rows_in, samples_of, usual_row, write_file, write_rows


def heavy(size):
    """Rows whose body has `size` bytes that do not compress, beside a column as large that nobody picks."""
    rng = np.random.default_rng(0)
    return lambda key, number: {"id": key, "data": rng.bytes(size), "other": rng.bytes(size)}


@pytest.mark.quick
def test_values_are_those_of_pyarrow(tmp_path):
    table = pa.table(
        {
            "Text": ["a", None, "c"],
            "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
            "big": pa.array([2**64 - 1, 0, 1], pa.uint64()),
            "ids": [[1, 2], [], None],
            "a.b": [{"c": 1.5}, {"c": None}, None],
            "day": [datetime.date(2020, 1, day) for day in (1, 2, 3)],
            "none": pa.nulls(3),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    assert rows_in(tmp_path / "a.parquet") == table.to_pylist()
    assert everything(tmp_path / "a.parquet") == ["a.parquet:0", "a.parquet:1", "a.parquet:2"]
    assert rows_in(tmp_path, fields={"t": "missing;Text?"}) == [{"t": "a"}, {"t": None}, {"t": "c"}]
    assert everything(tmp_path, key="day", where={"a.b.c": {"min": 1}, "day": "2020-01-01"}) == ["2020-01-01"]


def test_files_of_datasets_decode(tmp_path):
    import datasets

    sound = io.BytesIO()
    soundfile.write(sound, np.zeros(800), 8000, format="WAV")
    file = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    pictures = pa.array([{"bytes": image_bytes(30, 40, kind), "path": None} for kind in ("PNG", "JPEG")], file)
    sounds = pa.array([{"bytes": sound.getvalue(), "path": "a.wav"}] * 2, file)
    features = {"photograph": datasets.Image(), "speech": datasets.Audio(), "label": datasets.ClassLabel(2)}
    table = pa.table({"photograph": pictures, "speech": sounds, "label": [0, 1]})
    datasets.Dataset(table, datasets.DatasetInfo(features=datasets.Features(features))).to_parquet(
        tmp_path / "a.parquet"
    )

    assert rows_in(tmp_path)[0] == {"photograph": image_bytes(30, 40), "speech": sound.getvalue(), "label": 0}
    [batch] = shardmix.Mixer({"a": tmp_path}, 2, stop="once", resize=16, decode={"speech": {"audio": {"rate": 4000}}})
    assert (batch["photograph"].shape, batch["speech"].shape) == ((2, 3, 16, 16), (2, 400))
    assert batch["label"].dtype == torch.int64
    buckets = shardmix.Mixer({"a": {"shards": tmp_path, "split_by": "aspect"}}, 2, batching="per_subset", stop="once")
    assert next(iter(buckets))["__subset__"] == ["a/4:3"] * 2
    with pytest.raises(shardmix.DataError, match="'label': the kind rgb needs a file's bytes, and it holds a int"):
        rows_in(tmp_path, decode={"label": "rgb"})


@pytest.mark.parametrize("group", [20, 3000], ids=["small groups", "one group for many windows"])
def test_a_pass_fetches_the_picked_columns_about_once(group, server, tmp_path):
    write_rows(tmp_path, "a", [3000, 3000], "parquet", heavy(8000), group=group, write_statistics=False)
    subset = {"shards": f"{server.url}/a-{{000..001}}.parquet", "fields": ["data"], "key": "id"}
    mix = shardmix.Mixer({"a": subset}, 50, stop="once", shuffle_window=1000)
    server.forget()
    keys = flat(mix)
    assert sorted(keys) == all_keys("a", 6000)
    # Long groups cost the way to the lane's start once more.
    assert server.bytes_sent(".parquet") < 6000 * 8000 * (1.2 if group == 20 else 1.55)
    assert len({int(key[2:]) // 20 for key in keys[:200]}) > 40


def test_an_index_spares_the_footers(server, tmp_path):
    index(write_rows(tmp_path, "a", [20] * 30, "parquet"))
    assert len(shardmix.Mixer({"a": server.url}, 10, stop="once")) == 60
    assert not [request for request in server.requests if request.path.endswith(".parquet")]


def test_a_damaged_row_group_costs_only_its_samples(tmp_path):
    path = tmp_path / "a-000.parquet"
    write_rows(tmp_path, "a", [300], "parquet", heavy(3000), group=100, write_page_checksum=True)
    data, chunk = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(1).column(1)
    data[chunk.dictionary_page_offset + 5000] ^= 1
    path.write_bytes(data)
    with pytest.raises(shardmix.DataError, match=r"subset 's', shard .*a-000\.parquet: row group 1 is corrupt"):
        everything(path)
    with pytest.warns(shardmix.ShardmixWarning, match="row group 1"):
        batches = list(shardmix.Mixer({"s": path}, 100, stop="once", shuffle=False, on_error="substitute"))
    assert [int(batch["__pad__"].sum()) for batch in batches] == [0, 100, 0]


def test_text_that_is_not_utf8_costs_only_its_row(tmp_path):
    pq.write_table(pa.table({"text": pa.array([b"a", b"\xff"]).view(pa.string())}), tmp_path / "a.parquet")
    with pytest.raises(shardmix.DataError, match=r"a\.parquet: the column 'text' cannot be read"):
        everything(tmp_path)
    with pytest.warns(shardmix.ShardmixWarning):
        [batch] = shardmix.Mixer({"s": tmp_path}, 2, stop="once", shuffle=False, on_error="substitute")
    assert batch["__pad__"].tolist() == [False, True]


def test_faults_of_a_whole_file_are_named(tmp_path):
    path = tmp_path / "a-000.parquet"
    index(write_rows(tmp_path, "a", [40], "parquet"))
    with pytest.raises(shardmix.DataError, match=r"above limits\.row_group_bytes"):
        everything(path, {"limits": {"row_group_bytes": 100}})
    with pytest.raises(shardmix.ConfigError, match="cannot come from a command"):
        everything(f"pipe:cat {path}", format="parquet")
    path.write_bytes(path.read_bytes().replace(b"score", b"scorf"))
    with pytest.raises(shardmix.DataError, match="changed since it was indexed"):
        everything(path)
    (tmp_path / "cut.parquet").write_bytes(path.read_bytes()[:-20])
    with pytest.raises(shardmix.DataError, match=r"cut\.parquet: it is cut off"):
        everything(tmp_path / "cut.parquet")


def test_a_column_with_a_name_of_the_batch_gets_a_prefix(tmp_path):
    path = write_file(tmp_path / "a.parquet", [{"__key__": "k", "a": 1}])
    assert samples_of(path) == [{"__key__": "a.parquet:0", "stored__key__": "k", "a": 1}]
    assert samples_of(path, key="__key__") == [{"__key__": "k", "a": 1}]


JOB = """
import sys
import pyarrow.parquet as pq
import shardmix
pq.read_table(sys.argv[1], use_threads=True)  # which starts pyarrow's threads before the fork
mix = shardmix.Mixer({"a": sys.argv[1]}, 10, stop="never", shuffle_window=200)
print(len(next(iter(shardmix.Loader(mix, num_workers=2, multiprocessing_context="fork")))["id"]))
unfinished = iter(shardmix.Loader(mix))
print(len(next(unfinished)["id"]))
"""


def test_workers_fork_after_pyarrow_was_used_and_a_job_ends_while_decoding(tmp_path):
    path = write_file(tmp_path / "a.parquet", [usual_row(f"a_{number}", number) for number in range(50_000)], 100)
    done = subprocess.run([sys.executable, "-c", JOB, path], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout.split()) == (0, ["10", "10"]), done.stderr


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = write_file(tmp_path / "a.parquet", [{"a": 1}])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(shardmix.ConfigError, match=r"Install shardmix\[parquet\]"):
        everything(path)


def test_a_bound_holds_for_a_float32_that_was_written_as_it(tmp_path):
    pq.write_table(pa.table({"score": pa.array([0.28, 0.7, 0.1, 0.9], pa.float32())}), tmp_path / "a.parquet")
    assert everything(tmp_path, where={"score": {"min": 0.28, "max": 0.7}}) == ["a.parquet:0", "a.parquet:1"]
    assert everything(tmp_path, where={"score": {"min": 0.7, "not_in": 0.9}}) == ["a.parquet:1"]


def test_an_image_that_is_only_a_path_is_damaged(tmp_path):
    write_file(
        tmp_path / "a.parquet", [{"image": {"bytes": data, "path": "a.png"}} for data in (image_bytes(4, 4), None)]
    )
    with pytest.raises(shardmix.DataError, match="only the path of its file"):
        rows_in(tmp_path, resize=4)


def test_values_that_repeat_count_in_full_towards_the_buffer(tmp_path):
    write_file(tmp_path / "a.parquet", [{"prompt": "ab"[number % 2] * 20_000} for number in range(5000)], 5000)
    before = pa.total_allocated_bytes()
    batches = iter(shardmix.Mixer({"a": tmp_path}, 8, shuffle_window=100, buffer_bytes="16MiB"))
    next(batches)
    assert pa.total_allocated_bytes() - before < 2**24


@pytest.mark.parametrize("kind", [pa.list_(pa.int16()), pa.large_list(pa.uint32()), pa.list_(pa.int64())], ids=str)
def test_lists_of_integers_stay_with_their_rows(kind, tmp_path):
    lists = [list(range(number, number + number % 7)) for number in range(900)]
    table = pa.table({"n": range(900), "ids": pa.array(lists, kind)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=70)
    mix = shardmix.Mixer({"a": tmp_path / "a.parquet"}, 16, stop="total", shuffle_window=200)
    assert {sample["n"]: sample["ids"] for sample in mix.samples()} == dict(enumerate(lists))


def test_settling_the_kinds_fetches_only_the_first_pages(server, tmp_path):
    options = {"use_dictionary": False, "write_batch_size": 16, "data_page_size": 2**16}
    write_rows(tmp_path, "a", [500], "parquet", heavy(8000), group=500, **options)
    shardmix.Mixer({"a": {"shards": f"{server.url}/a-000.parquet", "fields": ["data"]}}, 8, decode=True)
    assert server.bytes_sent(".parquet") < 2**20
