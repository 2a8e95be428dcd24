"""What a batch holds: fields, decoding, transforms and collation."""

import gzip
import io
import pickle

import numpy as np
import pytest
import torch
import webdataset

import shardmix
from tests.support.data import image_bytes, tar_bytes, write_subset

pytestmark = pytest.mark.quick


def first(shards, batch_size=4, mix=(), **subset):
    return next(iter(shardmix.Mixer({"s": shardmix.Subset(shards, **subset)}, batch_size, shuffle=False, **dict(mix))))


def one_sample(tmp_path, **fields):
    (tmp_path / "a.tar").write_bytes(
        tar_bytes([(f"k.{name.replace('_', '.')}", data) for name, data in fields.items()])
    )
    return tmp_path / "a.tar"


def test_bytes_are_untouched_by_default(tmp_path):
    assert first(write_subset(tmp_path, "a", [1, 1]), 2) == {
        "__key__": ["a_00000", "a_00001"],
        "__url__": [str(tmp_path / "a-000.tar"), str(tmp_path / "a-001.tar")],
        "__subset__": ["s", "s"],
        "cls": [b"0", b"1"],
        "txt": [b"text of a_00000", b"text of a_00001"],
    }


def test_decoding_matches_webdataset(tmp_path):
    array = np.arange(6, dtype="f4").reshape(2, 3)
    sample = {"__key__": "k", "txt": "é", "cls": 7, "json": {"a": [1]}, "npy": array, "npz": {"x": array},
              "ten": [array], "mp": {"b": 2}, "note.txt.gz": "zipped", "raw.gz": b"z", "bin": b"\0",
              "png": image_bytes(3, 5), "jpg": image_bytes(9, 4, "JPEG")}  # fmt: skip
    with open(tmp_path / "a.tar", "wb") as file, webdataset.TarWriter(file) as writer:
        writer.write(sample)
    [expected] = webdataset.WebDataset(str(tmp_path / "a.tar"), shardshuffle=False).decode("torchrgb8")
    [found] = shardmix.Mixer({"s": tmp_path / "a.tar"}, decode=True).samples()
    for name in sample:
        assert type(found[name]) is type(expected[name]), name
        np.testing.assert_equal(*(v.numpy() if torch.is_tensor(v) else v for v in (found[name], expected[name])))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_nothing_is_unpickled_unless_named(tmp_path):
    trap = pickle.dumps(Trap())
    shard = one_sample(
        tmp_path,
        pkl=trap,
        pickle=trap,
        pyd=trap,
        pth=trap,
        pkl_gz=gzip.compress(trap),
        ok_pkl=pickle.dumps({1}),
        cls=b"4",
    )
    batch = first(shard, 1, decode=["*", "ok.pkl"])
    assert [batch[name] for name in ("pkl", "pickle", "pyd", "pth", "ok.pkl")] == [[trap]] * 4 + [[{1}]]
    assert gzip.decompress(batch["pkl.gz"][0]) == trap
    assert batch["cls"].tolist() == [4]
    file = io.BytesIO()
    np.save(file, np.array([Trap()], object))
    with pytest.raises(shardmix.DataError, match="cannot decode 'npy'"):
        first(one_sample(tmp_path, npy=file.getvalue()), decode=True)


@pytest.mark.parametrize("access", ["seek", "sequential"])
@pytest.mark.parametrize("decode", [False, ["label"]])
def test_fields_pick_rename_and_leave_gaps(tmp_path, access, decode):
    kinds = [{"jpg": b"j", "png": b"p", "cls": b"1", "x": b""}, {"png": b"P", "x": b""}, {"x": b""}]
    shards = write_subset(tmp_path, "a", [3], lambda _, number: kinds[number])
    batch = first(shards, 3, access=access, decode=decode, fields={"image": "JPG;png", "label": "cls", "mask": "seg?"})
    own = {name: values for name, values in batch.items() if name[:2] != "__"}
    assert own == {"image": [b"j", b"P", None], "label": [1 if decode else b"1", None, None], "mask": [None] * 3}
    assert first(shards, 3, access=access)["png"] == [b"p", b"P", None]


def test_a_misspelt_field_is_refused_up_front(subsets):
    with pytest.raises(
        shardmix.ConfigError, match=r"'one'.*fields\.text asks for 'text', but the samples have cls, txt"
    ):
        shardmix.Mixer({"one": subsets["one"]}, fields=["text"])


@pytest.fixture
def pictures(tmp_path):
    def write(name, height, width):
        return write_subset(tmp_path, name, [10], lambda _, n: {"png": image_bytes(height, width), "cls": b"%d" % n})

    return {"small": {"shards": write("small", 8, 8)}, "wide": {"shards": write("wide", 12, 20)}}


def test_unequal_shapes_name_the_subsets_and_the_cures(pictures):
    with pytest.raises(shardmix.DataError, match=r"'png'.*resize.*batching: per_subset") as caught:
        list(shardmix.Loader(shardmix.Mixer(pictures, 8, decode=True, draws="even"), num_workers=1))
    assert "[3, 8, 8] in subset 'small'" in str(caught.value)
    assert "[3, 12, 20] in subset 'wide'" in str(caught.value)


def test_resize_stacks_images_and_leaves_the_rest(pictures):
    batch = next(iter(shardmix.Mixer(pictures, 8, resize=[6, 4])))
    assert (batch["png"].shape, batch["png"].dtype, batch["png"].is_contiguous()) == ((8, 3, 6, 4), torch.uint8, True)
    assert batch["png"][0, :, 2, 2].tolist() == [200, 30, 90]
    assert isinstance(batch["cls"][0], bytes)


def test_each_subset_keeps_its_resolution_batch_size_and_transform(pictures):
    pictures["small"] |= {"batch_size": 3, "transform": lambda sample: sample | {"cls": -1.0}}
    pictures["wide"] |= {"resize": "6x10"}
    mix = shardmix.Mixer(pictures, 5, batching="per_subset", decode=True, stop="once")
    found = sorted((b["__subset__"][0], tuple(b["png"].shape), b["cls"].dtype) for b in mix)
    small, wide = ("small", (3, 3, 8, 8), torch.float64), ("wide", (5, 3, 6, 10), torch.int64)
    assert found == [("small", (1, 3, 8, 8), torch.float64), small, small, small, wide, wide]


def test_collate_replaces_collation(subsets):
    batch = first(
        subsets["one"]["shards"], 2, decode=True, mix={"collate": lambda samples: [s["txt"] for s in samples]}
    )
    assert batch == ["text of one_00000", "text of one_00001"]


@pytest.mark.parametrize(
    ("field", "data", "limits", "message"),
    [
        ("jpg", image_bytes(64, 64, "JPEG")[:-30], {}, "truncated"),
        ("png", b"%!PS-Adobe-3.0 EPSF-3.0", {}, "not an image"),
        ("json", b"{", {}, "JSONDecodeError"),
        ("png", image_bytes(20, 20), {"image_pixels": 399}, "limits.image_pixels"),
        ("txt_gz", gzip.compress(bytes(10**6)), {"decompressed_bytes": 10**5}, "limits.decompressed_bytes"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("resize", [None, 8])
def test_an_undecodable_sample_is_named(tmp_path, field, data, limits, message, resize):
    with pytest.raises(shardmix.DataError, match=rf"subset 's', shard .*a\.tar, sample 'k': cannot decode .*{message}"):
        first(one_sample(tmp_path, **{field: data}), decode=True, resize=resize, mix={"limits": limits})


@pytest.mark.parametrize(
    ("transform", "message"), [(lambda s: s["nope"], "raised KeyError"), (lambda s: None, "returned NoneType")]
)
def test_a_failing_transform_names_the_sample(subsets, transform, message):
    mix = shardmix.Mixer({"one": subsets["one"]}, shuffle=False, transform=transform, on_error="substitute")
    with pytest.raises(shardmix.ShardmixError, match=f"sample 'one_00000': the transform {message}"):
        list(shardmix.Loader(mix, num_workers=1))
