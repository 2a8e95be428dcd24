"""Values that Parquet, JSON Lines and a tar's small fields hold in a form of their own."""

import json
import zlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardmix
from shardmix.catalog.selecting.values import value_files
from shardmix.formats.registry import FORMATS
from shardmix.util.nesting import MOST_LEVELS, parse_json, refuse_deep_nesting
from tests.support.data import everything, image_bytes, index, tar_bytes
from tests.support.rows import PACKERS, rows_in, write_file


def write_columns(path, options=(), **columns):
    pq.write_table(pa.table(columns), path, **dict(options))
    return path


def write_tar(path, files):
    path.write_bytes(tar_bytes(list(files.items())))
    return path


def test_tensors_keep_their_shape_and_type(tmp_path):
    stored = np.arange(72, dtype=np.float32).reshape(6, 3, 4)
    plain, turned = (pa.FixedShapeTensorArray.from_numpy_ndarray(x) for x in (stored, stored.transpose(0, 2, 1)))
    nested = pa.StructArray.from_arrays([plain], ["x"])
    write_columns(tmp_path / "a.parquet", {"row_group_size": 4}, n=range(6), plain=plain, turned=turned, nested=nested)
    fields = ["n", "plain", "turned", "nested"]
    [batch] = shardmix.Mixer({"a": tmp_path}, 6, stop="once", fields=fields)
    expected = torch.from_numpy(stored)[batch["n"]]
    assert batch["plain"].dtype == torch.float32
    assert torch.equal(batch["plain"], expected)
    assert torch.equal(batch["turned"], expected.transpose(1, 2))
    np.testing.assert_equal([value["x"] for value in batch["nested"]], list(expected.numpy()))


def test_files_whose_tensors_differ_in_shape_and_joined_tensors(tmp_path):
    for name, shape in (("a", (1, 2, 3)), ("b", (1, 3, 2))):
        column = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(6).reshape(shape))
        write_columns(tmp_path / f"{name}.parquet", x=column)
    rows = rows_in(tmp_path, join={"other": tmp_path})
    assert [(row["x"].shape, row["other.x"].shape) for row in rows] == [((2, 3), (2, 3)), ((3, 2), (3, 2))]


@pytest.mark.parametrize("imported", [False, True])
def test_arrays_of_datasets_keep_their_shape(imported, tmp_path):
    """A library that is not imported leaves its types as metadata. An unknown class name stands for that here."""
    if imported:
        import datasets  # noqa: F401

    def field(name, shape):
        extension = "datasets.features.features.Array2DExtensionType" + ("" if imported else "Unknown")
        metadata = {"ARROW:extension:name": extension, "ARROW:extension:metadata": json.dumps([shape, "int16"])}
        return pa.field(name, pa.list_(pa.list_(pa.int16())), metadata=metadata)

    rows = [{"fixed": [[1, 2], [3, 4]], "varying": [[1, 2]]}, {"fixed": None, "varying": [[1, 2], [3, 4]]}]
    schema = pa.schema([field("fixed", [2, 2]), field("varying", [None, 2])])
    pq.write_table(pa.Table.from_pylist(rows, schema), tmp_path / "a.parquet")
    first, second = rows_in(tmp_path)
    assert (first["fixed"].dtype, first["fixed"].tolist()) == (np.int16, rows[0]["fixed"])
    assert (first["varying"], second) == ([[1, 2]], rows[1])


def test_a_tensor_that_brings_its_own_shape_becomes_nested_lists(tmp_path):
    kind = pa.struct({"data": pa.list_(pa.int8()), "shape": pa.list_(pa.int32(), 2)})
    metadata = {
        "ARROW:extension:name": "arrow.variable_shape_tensor",
        "ARROW:extension:metadata": '{"permutation":[1,0]}',
    }
    rows = [{"x": {"data": [1, 2, 3], "shape": [1, 3]}}]
    pq.write_table(
        pa.Table.from_pylist(rows, pa.schema([pa.field("x", kind, metadata=metadata)])), tmp_path / "a.parquet"
    )
    assert rows_in(tmp_path) == [{"x": [[1], [2], [3]]}]


def test_decimals_are_selected_by_value_also_from_an_index(server, tmp_path):
    write_columns(tmp_path / "a.parquet", price=[Decimal("1.50"), Decimal("2.00"), Decimal("0.10")])
    index(tmp_path, value=["price"])
    for shards in (tmp_path, server.url):
        assert everything(shards, where={"price": [1.5, 2]}) == ["a.parquet:0", "a.parquet:1"]
        assert everything(shards, where={"price": "1.50"}) == ["a.parquet:0"]
        assert everything(shards, where={"price": {"max": 0.1}}) == ["a.parquet:2"]
        [batch] = shardmix.Mixer({"a": {"shards": shards, "split_by": "price"}}, 3, stop="once")
        assert sorted(batch["__subset__"]) == ["a/0.10", "a/1.50", "a/2.00"]


def test_values_inside_maps_and_json_texts(tmp_path):
    languages = ["de", "en"]
    maps = pa.array([[("lang", name)] for name in languages], pa.map_(pa.string(), pa.string()))
    texts = [json.dumps({"source": {"lang": name}}) for name in languages]
    outer = pa.StructArray.from_arrays([maps], ["tags"])
    parquet = write_columns(tmp_path / "a.parquet", tags=maps, outer=outer, meta=texts)
    for path in ("tags.lang", "outer.tags.lang", "meta.source.lang"):
        assert everything(parquet, where={path: "en"}) == ["a.parquet:1"]
    lines = write_file(tmp_path / "a.jsonl", [{"meta": text} for text in texts])
    assert everything(lines, where={"meta.source.lang": "en"}) == ["a.jsonl:1"]


@pytest.mark.parametrize("packing", PACKERS)
def test_values_inside_compressed_fields(packing, tmp_path):
    files = {f"{n}.json.{packing}": PACKERS[packing](b'{"n": %d}' % n) for n in range(3)}
    files |= {f"{n}.cls.{packing}": PACKERS[packing](b"%d" % n) for n in range(3)}
    path = write_tar(tmp_path / "a.tar", dict(sorted(files.items())))
    assert everything(path, where={f"json.{packing}.n": {"min": 1}, f"cls.{packing}": {"max": 1}}) == ["1"]


@pytest.mark.parametrize("on_error", ["raise", "substitute"])
def test_a_path_into_a_picture_is_refused_as_no_value(on_error, tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.png": image_bytes(4, 4)})
    for path in (tar, write_columns(tmp_path / "a.parquet", png=[image_bytes(4, 4)])):
        with pytest.raises(shardmix.ConfigError, match=r"png\.depth cannot be a value, since the field 'png' is"):
            everything(path, {"on_error": on_error}, where={"png.depth": {"min": 2}})


def test_a_struct_with_two_fields_of_one_name_is_refused(tmp_path):
    column = pa.StructArray.from_arrays([pa.array([1]), pa.array([2])], ["a", "a"])
    with pytest.raises(shardmix.DataError, match="its struct 'x' has two fields of one name"):
        everything(write_columns(tmp_path / "a.parquet", x=column))


def test_values_of_the_first_revision_are_gathered_again_only_if_they_may_be_wrong():
    def is_trusted(shard_format, path, found):
        data = zlib.compress(json.dumps({"version": 1, "path": path, "of": 7, "values": found}).encode())
        assert value_files.decode(value_files.encode(found, path, 7), path, 7, FORMATS[shard_format]) == found
        return value_files.decode(data, path, 7, FORMATS[shard_format]) == found

    assert not is_trusted("parquet", "price", ["1.50", None])
    assert not is_trusted("parquet", "tags.lang", [None, None])
    assert not is_trusted("tar", "json.gz.lang", [None, None])
    assert is_trusted("parquet", "meta.lang", ["de", None])
    assert is_trusted("parquet", "__key__=id", ["1", "2"])
    assert is_trusted("tar", "json.price", ["1.50"])
    assert is_trusted("tar", "json.lang", [None, None])


def nested(levels, core="1"):
    return "[" * levels + core + "]" * levels


@pytest.mark.parametrize("core", ["1", '"\\ud800"'], ids=["quick parser", "fallback"])
def test_both_parsers_have_one_limit_on_nesting(core):
    refuse_deep_nesting(parse_json(nested(MOST_LEVELS, core)))
    for levels in (MOST_LEVELS + 1, 100_000):
        with pytest.raises(shardmix.DataError, match="nested more than 200 levels"):
            parse_json(nested(levels, core))


def test_deep_nesting_is_damage_and_all_else_reaches_the_main_process(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f'{{"x": {nested(levels)}}}\n' for levels in (MOST_LEVELS - 1, 600)))
    with pytest.raises(shardmix.DataError, match="line 2 is nested more than 200 levels deep"):
        everything(path)
    mix = shardmix.Mixer({"a": path}, 2, stop="once", on_error="substitute")
    with pytest.warns(shardmix.ShardmixWarning, match="nested"):
        [batch] = shardmix.Loader(mix, num_workers=1)
    assert (batch["__key__"], int(batch["__pad__"].sum())) == (["a.jsonl:0"] * 2, 1)
    tar = write_tar(tmp_path / "a.tar", {"a.json": nested(600).encode()})
    with pytest.raises(shardmix.DataError, match="nested more than 200 levels deep"):
        everything(tar, where={"json.x": 1})


@pytest.mark.parametrize(
    "column",
    [
        pa.array([b"x" * 2**15] * 200),
        pa.array([["x" * 2**15] * 100] * 2),
        pa.array([[("k", "x" * 2**15)]] * 200, pa.map_(pa.string(), pa.string())),
        pa.array([[0] * 2**12] * 200),
        pa.array([b"x" * 2**15] * 200 + [np.random.default_rng(n).bytes(30) for n in range(2000)]),
    ],
    ids=["bytes", "lists of texts", "maps", "numbers", "plain pages after a dictionary"],
)
def test_row_group_bytes_refuses_repeated_values_before_unpacking_them(column, tmp_path, monkeypatch):
    options = {"dictionary_pagesize_limit": 2**10, "write_batch_size": 200, "write_page_checksum": True}
    path = write_columns(tmp_path / "a.parquet", options, x=column)
    assert len(everything(path, {"limits": {"row_group_bytes": "7MiB"}})) == len(column)
    monkeypatch.setattr("shardmix.formats.parquet.shard.ArrowTable", None)
    with pytest.raises(shardmix.DataError, match=r"row group 0 unpacks to at least \d+ bytes, above limits\.row_group"):
        everything(path, {"limits": {"row_group_bytes": "1MiB"}})


def test_row_group_bytes_holds_for_each_group_and_for_shared_prefixes(tmp_path):
    column, limits = [b"x" * 2**15] * 200, {"limits": {"row_group_bytes": "1MiB"}}
    assert len(everything(write_columns(tmp_path / "a.parquet", {"row_group_size": 20}, x=column), limits)) == 200
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    with pytest.raises(shardmix.DataError, match="row_group_bytes"):
        everything(write_columns(tmp_path / "b.parquet", options, x=column), limits)
