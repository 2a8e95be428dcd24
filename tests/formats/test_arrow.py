"""Arrow streams and files, and the folders that Hugging Face's datasets saves."""

import gzip
import json
import os
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import shardmix
from shardmix.catalog.finding.split_names import examples_if_several_splits
from shardmix.formats.arrow.messages import _Table
from shardmix.formats.columnar.plain import plain_type, to_plain
from shardmix.util import suffixes
from tests.support.data import all_keys, cli_json, everything, image_bytes, index, write_subset
from tests.support.resume import check_resume
from tests.support.rows import rows_in, usual_row
from tests.support.tokens import ids_of, pieces_in

SUBSTITUTE = {"on_error": "substitute"}
KINDS = {
    "stream": (pa.ipc.new_stream, None),
    "lz4 stream": (pa.ipc.new_stream, "lz4"),
    "file": (pa.ipc.new_file, None),
    "zstd file": (pa.ipc.new_file, "zstd"),
}


def usual_rows(name, count):
    return [usual_row(key, number) for number, key in enumerate(all_keys(name, count))]


def write_arrow(path, table, kind="stream", batch_rows=16, **options):
    new_writer, compression = KINDS[kind]
    batches = table if isinstance(table, list) else table.to_batches(batch_rows)
    options = pa.ipc.IpcWriteOptions(compression=compression, **options)
    with new_writer(str(path), (table[0] if isinstance(table, list) else table).schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return str(path)


def usual_file(path, count=100, kind="stream"):
    return write_arrow(path, pa.Table.from_pylist(usual_rows("a", count)), kind)


def save(folder, rows, shards=1, features=None):
    import datasets  # which the lowest versions cannot import

    datasets.Dataset.from_list(rows, features).save_to_disk(folder, num_shards=shards)
    return str(folder)


def heavy_table(count):
    """A small column between others, of which one is large."""
    rng = np.random.default_rng(0)
    columns = {"nothing": pa.nulls(count), "blob": [rng.bytes(4000) for _ in range(count)]}
    columns["meta"] = [{"tags": ["x"] * (number % 3), "n": number} for number in range(count)]
    return pa.table(columns | {"id": all_keys("a", count), "more": [rng.bytes(1000) for _ in range(count)]})


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
def test_values_are_those_of_pyarrow(kind, tmp_path):
    count = 70
    table = pa.table(
        {
            "text": [f"é{number}" if number % 5 else None for number in range(count)],
            "ids": pa.array([[number] * (number % 4) for number in range(count)], pa.list_(pa.int32())),
            "nested": [{"a": number, "b": [str(number)]} for number in range(count)],
            "coded": pa.array(["x", "y"] * (count // 2)).dictionary_encode(),
            "view": pa.array([f"a text of some length {number}" for number in range(count)], pa.string_view()),
            "flag": [number % 3 == 0 for number in range(count)],
        }
    )
    batches = table.to_batches(16)
    path = write_arrow(tmp_path / "a.arrow", [batches[0].slice(0, 0), *batches, batches[0].slice(0, 0)], kind)
    assert rows_in(path) == table.to_pylist()
    assert rows_in(path, fields=["flag", "coded"]) == table.select(["flag", "coded"]).to_pylist()
    assert everything(path)[-1] == "a.arrow:69"


def test_feather_an_empty_file_and_a_name_that_does_not_tell(tmp_path):
    table = pa.Table.from_pylist(usual_rows("a", 50))
    pa.feather.write_feather(table, tmp_path / "0.feather", chunksize=7)
    write_arrow(tmp_path / "1.arrow", table.slice(0, 0))
    assert everything(tmp_path, key="id") == all_keys("a", 50)
    os.rename(tmp_path / "0.feather", tmp_path / "0.bin")
    assert everything(tmp_path / "0.bin", format="arrow", key="id") == all_keys("a", 50)


@pytest.mark.parametrize("deltas", [False, True], ids=["replaced", "deltas"])
def test_a_cursor_that_starts_late_has_the_dictionaries_in_force(deltas, tmp_path):
    def batch(number):
        words = [f"w{word}" for word in range(0 if deltas else number, number + 1)]
        changing = pa.DictionaryArray.from_arrays([len(words) - 1] * 300, words)
        fixed = pa.DictionaryArray.from_arrays([0] * 300, ["same"])
        return pa.record_batch({"a": changing, "b": fixed, "n": [number] * 300, "pad": [bytes(1000)] * 300})

    path = write_arrow(tmp_path / "a.arrow", list(map(batch, range(6))), emit_dictionary_deltas=deltas)
    rows = rows_in(path, fields=["a", "b", "n"], where={"n": {"min": 4}})
    assert rows == [{"a": f"w{n}", "b": "same", "n": n} for n in (4, 5) for _ in range(300)]


@pytest.mark.parametrize("kind", ["stream", "zstd file"])
def test_only_headers_are_fetched_to_count_and_only_picked_columns_to_read(kind, tmp_path, server, cache):
    size = os.path.getsize(write_arrow(tmp_path / "a.arrow", heavy_table(2000), kind, batch_rows=100))
    url = f"{server.url}/a.arrow"
    mix = shardmix.Mixer({"s": {"shards": url, "key": "id", "fields": ["meta"]}}, 50, stop="once", shuffle=False)
    assert len(mix) == 40 and server.bytes_sent(".arrow") < size / 100
    samples = list(mix.samples())
    assert [(sample["__key__"], sample["meta"]["n"]) for sample in samples] == list(
        zip(all_keys("a", 2000), range(2000))
    )
    assert server.bytes_sent(".arrow") < size / 30

    def requests_to_build(**subset):
        server.forget()
        shardmix.Mixer({"s": {"shards": url, "fields": ["meta"], **subset}}, 50)
        return sum(path.endswith(".arrow") for path, _, _ in server.log)

    assert requests_to_build() < 10  # there are 20 record batches, whose list is in the cache
    index(url, out=str(tmp_path / "index"))
    shutil.rmtree(cache)
    assert requests_to_build(index=str(tmp_path / "index")) < 10  # and now in the shared index
    assert rows_in(url, fields=["blob"])[-1]["blob"] == heavy_table(2000)["blob"][-1].as_py()


@pytest.mark.parametrize("remote", [False, True], ids=["local", "HTTP"])
def test_a_saved_dataset_is_selected_from_and_resumes(remote, tmp_path, server):
    folder = save(tmp_path / "saved", usual_rows("a", 2500), shards=2)
    subsets = {"s": {"shards": f"{server.url}/saved" if remote else folder, "key": "id", "where": {"cls": 1}}}
    subsets["tar"] = {"shards": write_subset(tmp_path, "tar", [90]), "fields": {"label": "cls"}}
    assert everything(**subsets["s"]) == all_keys("a", 2500)[1::3]
    check_resume(subsets, batch_size=45, stop="total")


def test_a_saved_dataset_is_packed(tmp_path, server):
    documents = [ids_of(number) for number in range(300)]
    save(tmp_path / "saved", [{"input_ids": ids} for ids in documents], shards=3)
    settings = {"batch_size": 2, "stop": "once", "pack": {"length": max(map(len, documents))}}
    mix = shardmix.Mixer({"s": f"{server.url}/saved/"}, **settings)
    assert sorted(ids for batch in mix for _, ids in pieces_in(batch)) == sorted(documents)


def test_the_state_gives_the_files_and_their_order(tmp_path, server):
    import datasets

    folder = save(tmp_path / "all/saved", usual_rows("a", 40), shards=2)
    datasets.load_from_disk(folder).map(lambda row: {"cls": 7}).shuffle()
    assert list((tmp_path / "all/saved").glob("cache-*.arrow"))
    state_file = tmp_path / "all/saved/state.json"
    state = json.loads(state_file.read_text())
    state_file.write_text(json.dumps(state | {"_data_files": state["_data_files"][::-1]}))
    expected = list(datasets.load_from_disk(folder)["id"])
    assert expected[0] == "a_00020"
    remote = f"{server.url}/all/saved"
    for shards in (folder, state_file, f"{folder}/*.arrow", tmp_path / "all", remote):
        assert everything(shards, key="id") == expected
    index(folder)
    assert everything(folder, key="id") == everything(remote, key="id") == expected

    os.remove(f"{folder}/data-00000-of-00002.arrow")
    with pytest.raises(shardmix.DataError, match="data-00000-of-00002"):
        everything(folder)
    state_file.write_text(json.dumps(state | {"_data_files": [{"filename": "../other.arrow"}]}))
    with pytest.raises(shardmix.DataError, match=r"state\.json.*not a name inside its folder"):
        everything(folder)


def test_a_dataset_dict_has_splits(tmp_path, server):
    import datasets

    splits = {name: datasets.Dataset.from_list(usual_rows(name, 5)) for name in ("test", "train", "extra")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for folder in (f"{tmp_path}/saved", f"{server.url}/saved"):
        assert everything(folder, key="id") == all_keys("train", 5)
        assert everything(folder, key="id", split="extra") == all_keys("extra", 5)
        assert everything(f"{folder}/test", key="id") == all_keys("test", 5)
        assert len(everything(folder, key="id", split="all")) == 15
        with pytest.raises(shardmix.ConfigError, match="has no split 'dev'"):
            everything(folder, split="dev")


def test_features_arrive_as_they_do_from_parquet(tmp_path):
    import datasets

    features = {
        "image": datasets.Image(),
        "audio": {"bytes": datasets.Value("binary"), "path": datasets.Value("string")},
    }
    features |= {"depth": datasets.Array2D((2, 3), "float32"), "label": datasets.ClassLabel(names=["a", "b"])}
    rows = [
        {
            "image": {"bytes": image_bytes(8 + n, 8), "path": None},
            "audio": {"bytes": b"RIFF%d" % n, "path": "a.wav"},
            "depth": np.full((2, 3), n),
            "label": n % 2,
        }
        for n in range(5)
    ]
    folder = save(tmp_path / "saved", rows, features=datasets.Features(features))
    datasets.load_from_disk(folder).to_parquet(tmp_path / "a.parquet")
    found = rows_in(folder)
    np.testing.assert_equal(found, rows_in(tmp_path / "a.parquet"))
    assert (found[3]["image"], found[3]["audio"]) == (image_bytes(11, 8), b"RIFF3")
    [batch] = shardmix.Mixer({"s": folder}, 5, stop="once", resize=4, fields=["image", "label"])
    assert batch["image"].shape == (5, 3, 4, 4)


@pytest.mark.parametrize("kind", ["stream", "file"])
def test_a_file_that_is_cut_anywhere_says_so(kind, tmp_path):
    data = Path(usual_file(tmp_path / "whole.arrow", 40, kind)).read_bytes()
    for size in [*range(0, len(data), 131), len(data) - 8, len(data) - 1]:
        (tmp_path / f"{size}.arrow").write_bytes(data[:size])
        with pytest.raises(shardmix.DataError, match=rf"{size}\.arrow.*cut off"):
            everything(tmp_path / f"{size}.arrow")


def test_a_cut_stream_can_be_used_up_to_the_cut(tmp_path):
    path = usual_file(tmp_path / "a.arrow", 40)
    os.truncate(path, os.path.getsize(path) - 8)
    assert len(everything(path, {"limits": {"require_end_marker": False}})) == 40
    os.truncate(path, os.path.getsize(path) - 8)
    with pytest.warns(shardmix.ShardmixWarning, match="Only its first 32 samples"):
        assert everything(path, SUBSTITUTE, key="id") == all_keys("a", 32)
    [finding] = cli_json("check", path, status=1)["findings"]
    assert finding["samples"] == 32 and "cut off" in finding["problems"][0]


@pytest.mark.parametrize("kind", KINDS)
def test_random_corruption_gives_values_or_a_data_error(kind, tmp_path):
    table = pa.table({"text": [str(n) * 9 for n in range(30)], "ids": [[n] * 3 for n in range(30)]})
    table = table.append_column("coded", table["text"].dictionary_encode())
    data = Path(write_arrow(tmp_path / "whole.arrow", table, kind)).read_bytes()
    rng = random.Random(0)
    for trial in range(int(os.environ.get("SHARDMIX_TEST_TRIALS", 40))):
        corrupt = bytearray(data)
        corrupt[rng.randrange(len(data))] ^= rng.choice([1, 0x10, 0x80, 0xFF])
        (tmp_path / f"{trial}.arrow").write_bytes(corrupt)
        try:
            assert len(rows_in(tmp_path / f"{trial}.arrow")) == 30
        except shardmix.DataError as error:
            assert f"{trial}.arrow" in str(error)


def test_huge_claims_are_refused(tmp_path):
    table = pa.table({"zeros": np.zeros(123_456, np.int64)})
    data = Path(write_arrow(tmp_path / "whole.arrow", table, "lz4 stream", 10**6)).read_bytes()
    claims = {
        "unpacks to at least 1125899906842624 bytes, above limits.row_group_bytes": 8 * 123_456,
        "they claim 1125899906842624 rows": 123_456,
    }
    for number, (message, true_value) in enumerate(claims.items()):
        path = tmp_path / f"{number}.arrow"
        path.write_bytes(data.replace(struct.pack("<q", true_value), struct.pack("<q", 2**50)))
        with pytest.raises(shardmix.DataError, match=message):
            everything(path)

    repeated = pa.table({"text": pa.DictionaryArray.from_arrays([0] * 200, ["x" * 2**15])})
    for number, table in enumerate([repeated, heavy_table(400)]):
        path = write_arrow(tmp_path / f"large{number}.arrow", table, batch_rows=400)
        with pytest.raises(shardmix.DataError, match=r"limits\.row_group_bytes"):
            everything(path, {"limits": {"row_group_bytes": "1MiB"}})
    assert len(everything(path, {"limits": {"row_group_bytes": "1MiB"}}, fields=["id"])) == 400


def test_what_is_not_one_plain_arrow_file_is_refused(tmp_path):
    data = Path(usual_file(tmp_path / "whole.arrow")).read_bytes()
    others = {"several streams": data * 2, "gzip data": gzip.compress(data), "version 1": b"FEA1" + bytes(99)}
    for number, (message, content) in enumerate(others.items()):
        (tmp_path / f"{number}.arrow").write_bytes(content)
        with pytest.raises(shardmix.DataError, match=message):
            everything(tmp_path / f"{number}.arrow")
    with pytest.raises(shardmix.ConfigError, match="cannot come from a command"):
        everything(f"pipe:cat {tmp_path}/whole.arrow", format="arrow")


def test_a_file_that_is_rewritten_after_indexing_is_noticed(tmp_path):
    def write(*batches):
        return write_arrow(tmp_path / "a.arrow", [pa.record_batch({"text": texts}) for texts in batches])

    path = write(["ab", "cd"], ["ef", "g"])
    index(path)
    assert len(everything(path)) == 4
    size = os.path.getsize(path)
    write(["abc", "de"], ["f", "g"])
    assert os.path.getsize(path) == size
    with pytest.raises(shardmix.DataError, match="changed since it was indexed"):
        everything(path)
    index(path)
    assert [row["text"] for row in rows_in(path)] == ["abc", "de", "f", "g"]


def with_dictionary_ids(data, new_ids):
    """Renumber the dictionaries of a stream or a file, in its schemas and in its messages."""
    result = bytearray(data)

    def renumber(table):
        if at := table.position(0):  # the id 0 is not stored
            struct.pack_into("<q", result, at, new_ids[table.number(0, "<q")])

    def renumber_schema(schema):
        vector = schema.position(1) + schema.number(1, "<I")
        for column in range(len(new_ids)):
            renumber(_Table(data, vector + 4 + 4 * column).table(4))

    at = 0
    if data.startswith(b"ARROW1"):
        at = data.index(b"\xff" * 4)
        renumber_schema(_Table(data, len(data) - 10 - int.from_bytes(data[-10:-6], "little")).table(1))
    while length := int.from_bytes(data[at + 4 : at + 8], "little"):
        message = _Table(data, at + 8)
        if change := {1: renumber_schema, 2: renumber}.get(message.number(1, "<B")):
            change(message.table(2))
        at += 8 + length + message.number(3, "<q")
    return result


@pytest.mark.parametrize("kind", ["stream", "zstd file"])
@pytest.mark.parametrize("ids", [(0, 2, 1), (0, 7, 8)])
def test_dictionaries_keep_the_ids_of_their_writer(kind, ids, tmp_path):
    words = {"z": ["z", "y"], "lang": ["de", "en"], "label": ["cat", "dog"]}
    table = pa.table({name: pa.array(values).dictionary_encode() for name, values in words.items()})
    path = Path(write_arrow(tmp_path / "a.arrow", table, kind))
    path.write_bytes(with_dictionary_ids(path.read_bytes(), ids))
    assert rows_in(path) == table.to_pylist()
    assert rows_in(path, fields=["label"]) == [{"label": "cat"}, {"label": "dog"}]


def encoded_columns():
    """Return columns of 12 rows with each encoding, inside and outside of each nested type."""
    texts = pa.array(["a", "longer than twelve bytes", None, "d"] * 6, pa.string_view())
    keys = pa.array([f"key {number}" for number in range(24)], pa.string_view())
    coded = pa.DictionaryArray.from_arrays(pa.array([3, 1, None, 2, 0, 1] * 4, pa.uint32()), texts[:4])
    runs = pa.RunEndEncodedArray.from_arrays([2, 7, 8, 24], texts[:4])
    mask = pa.array([number % 5 == 1 for number in range(12)])
    offsets = list(range(0, 25, 2))
    columns = {}
    for name, items in {"view": texts, "coded": coded, "runs": runs}.items():
        columns[name] = items[:12]
        columns[f"{name}_list"] = pa.ListArray.from_arrays(offsets, items, mask=mask)
        columns[f"{name}_pair"] = pa.FixedSizeListArray.from_arrays(items, 2, mask=mask)
        columns[f"{name}_map"] = pa.MapArray.from_arrays(offsets, keys, items)
        columns[f"{name}_struct"] = pa.StructArray.from_arrays([items[:12]], ["x"], mask=mask)
        columns[f"{name}_list_view"] = pa.ListViewArray.from_arrays(offsets[-2::-1], [2, 3] * 6, items, mask=mask)
    columns["runs_of_lists"] = pa.RunEndEncodedArray.from_arrays([5, 12], pa.array([[1], [2, 3]]))
    return columns


@pytest.mark.parametrize("kind", ["stream", "zstd file"])
def test_encodings_are_read_at_any_depth(kind, tmp_path):
    table = pa.table(encoded_columns())
    assert rows_in(write_arrow(tmp_path / "a.arrow", table, kind)) == table.to_pylist()


def test_a_slice_of_an_encoded_column_keeps_its_values():
    for name, column in encoded_columns().items():
        for piece in (column[3:10], column[11:], column[4:4]):
            plain = to_plain(piece, plain_type(column.type))
            plain.validate(full=True)
            assert plain.to_pylist() == piece.to_pylist(), name


def test_a_file_that_polars_wrote():
    long = "a text of more than twelve bytes"
    assert rows_in(Path(__file__).parent / "written_by/polars-2.2-zstd.arrow") == [
        {"cat": "a", "en": "x", "pair": ["a", long]},
        {"cat": long, "en": "y", "pair": [None, "b"]},
        {"cat": None, "en": "x", "pair": None},
    ]


def test_odd_extension_metadata_is_read_or_named(tmp_path):
    def write(name, extension, description=b""):
        metadata = {b"ARROW:extension:name": extension, b"ARROW:extension:metadata": description}
        schema = pa.schema([pa.field("a", pa.int64(), metadata=metadata), ("b", pa.int64())])
        return write_arrow(tmp_path / f"{name}.arrow", pa.table([[1], [2]], schema=schema))

    assert rows_in(write("unknown", b"x\xff"), fields={"a": "a"}) == [{"a": 1}]
    for number, description in enumerate([b"\xff", b"{}", b"[]", b"[1]", b'[["x"]]']):
        path = write(number, b"datasets.features.features.Array9D", description)
        assert rows_in(path, fields=["b"]) == [{"b": 2}]
        with pytest.raises(shardmix.DataError, match="'a' has a corrupt description"):
            rows_in(path, fields=["a"])


def test_loose_arrow_files_beside_another_format_are_left_out(tmp_path, server):
    pa.parquet.write_table(pa.table({"id": ["parquet"]}), tmp_path / "0.parquet")
    pa.feather.write_feather(pa.table({"id": ["arrow"]}), tmp_path / "meta.feather")
    assert everything(tmp_path, key="id") == everything(f"{tmp_path}/*", key="id") == ["parquet"]
    assert everything(tmp_path, key="id", format="arrow") == ["arrow"]
    index(f"{tmp_path}/*.parquet")
    index(f"{tmp_path}/*.feather")
    assert everything(f"{server.url}/", key="id") == ["parquet"]

    (tmp_path / "0.parquet").unlink()
    (tmp_path / "part-0.json").write_text('{"id": "json"}\n')
    assert everything(tmp_path, key="id") == ["json"]


def test_a_saved_dataset_beside_another_format_is_refused(tmp_path):
    folder = save(tmp_path / "saved", usual_rows("a", 3))
    pa.parquet.write_table(pa.table({"id": ["parquet"]}), f"{folder}/0.parquet")
    for shards in (folder, tmp_path, f"{folder}/*"):
        with pytest.raises(shardmix.ConfigError, match="several formats"):
            everything(shards)


@pytest.mark.parametrize("suffix", suffixes.ALL)
def test_no_suffix_hides_a_split(suffix):
    assert list(examples_if_several_splits([f"corpus{suffix}", f"dev{suffix}"])) == ["train", "dev"]


def test_a_missing_file_of_a_saved_dataset_is_refused_from_above(tmp_path):
    save(tmp_path / "all/intact", usual_rows("b", 2))
    folder = save(tmp_path / "all/wiki", usual_rows("a", 4), shards=2)
    os.remove(f"{folder}/data-00001-of-00002.arrow")
    for shards in (tmp_path / "all", f"{folder}/*", f"{tmp_path}/all/*/*.arrow", f"{tmp_path}/**/*.arrow"):
        with pytest.raises(shardmix.DataError, match=r"data-00001-of-00002\.arrow is missing"):
            everything(shards)
    assert everything(f"{folder}/data-00000*.arrow", key="id") == all_keys("a", 2)
    os.remove(f"{folder}/data-00000-of-00002.arrow")
    with pytest.raises(shardmix.DataError, match=r"data-00000-of-00002\.arrow is missing"):
        everything(tmp_path / "all")
