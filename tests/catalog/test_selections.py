import json
import os
from collections import Counter

import pytest
from PIL import Image

import shardmix
from shardmix.catalog.selecting.values import engine
from tests.support.data import all_keys, everything, flat, image_bytes, index, text_of, write_config, write_subset
from tests.support.plans import assert_fair
from tests.support.resume import check_resume, loaders
from tests.support.rows import write_file

LANGS = ["en", "en", "en", "no", "de", None]


def described(key, number):
    meta = {"lang": LANGS[number % 6], "score": number / 100, "ok": number % 2 == 0, "a": {"b": number % 4}}
    return {"cls": b"907" if number % 10 == 0 else b"12", "json": json.dumps(meta).encode(), "txt": text_of(key)}


@pytest.fixture
def shards(tmp_path):
    return write_subset(tmp_path, "a", [50, 0, 70], described)


def numbers(keys):
    return [int(key[-5:]) for key in keys]


@pytest.mark.filterwarnings("ignore:.*no usable value")
@pytest.mark.parametrize("access", ["seek", "sequential"])
@pytest.mark.parametrize(
    ("where", "keeps"),
    [
        ({"cls": 907}, lambda n: n % 10 == 0),
        ({"cls": "12"}, lambda n: n % 10 != 0),
        ({"json.lang": ["no", "de"]}, lambda n: n % 6 in (3, 4)),
        ({"json.lang": {"not_in": "en", "missing": "drop"}}, lambda n: n % 6 in (3, 4)),
        ({"json.lang": {"not_in": ["en", "fr"], "missing": "keep"}}, lambda n: n % 6 > 2),
        ({"json.score": {"min": 0.45, "below": 0.6}}, lambda n: 45 <= n < 60),
        ({"json.score": {"above": 0.45, "max": 0.6}, "json.ok": True}, lambda n: 45 < n <= 60 and n % 2 == 0),
        ({"json.a.b": 3}, lambda n: n % 4 == 3),
        ({"__key__": ["a_00119", "a_00003"]}, lambda n: n in (3, 119)),
    ],
    ids=range(9),
)
def test_where(shards, where, keeps, access):
    assert numbers(everything(shards, where=where, access=access)) == list(filter(keeps, range(120)))


def test_a_lacking_value_is_counted_and_reported(shards):
    with pytest.warns(shardmix.ShardmixWarning, match=r"20 of 120 samples have no usable value for json\.lang"):
        shardmix.Mixer({"a": shardmix.Subset(shards, where={"json.lang": "en"})})
    with pytest.raises(shardmix.ConfigError, match=r"20 of 120 .* set where: \{json.lang: \{missing: drop\}\}"):
        shardmix.Mixer({"a": shardmix.Subset(shards, split_by="json.lang")})
    subset = shardmix.Subset(shards, split_by="json.lang", where={"json.lang": {"missing": "drop"}})
    plan = shardmix.Mixer({"a": subset}).plan()
    assert plan["lacking_values"] == {"a": {"json.lang": 20}}
    assert {row["name"]: row["size"] for row in plan["subsets"]} == {"a/de": 20, "a/en": 60, "a/no": 20}


@pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")
@pytest.mark.parametrize(
    ("subset", "message"),
    [
        (
            {"where": {"json.lng": "en"}},
            r"none of its 120 samples is selected by json\.lng\. The first sample has .*json",
        ),
        ({"where": {"cls": "__import__('os').abort()"}}, "none of its 120 samples"),
        ({"where": "cls > 3"}, "where"),
        ({"where": {"cls": {"minimum": 3}}}, "unknown key 'minimum'"),
        ({"split_by": "cls", "split_weights": {13: 1}}, "weight for 'a/13'.*Did you mean 'a/12'"),
        ({"split_weights": {12: 1}}, "needs split_by"),
        ({"split_by": "aspect"}, "needs batching: per_subset"),
    ],
)
def test_mistakes_are_refused(shards, subset, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        shardmix.Mixer({"a": {"shards": shards, **subset}})


def test_classes_are_balanced_within_their_subsets_share(shards, subsets):
    def counts(**split):
        parts = {"a": {"shards": shards, "weight": "75%", "split_by": "cls", **split}, "one": subsets["one"]}
        batches = list(shardmix.Mixer(parts, 16, draws="even", stop={"steps": 50}, fields=["cls", "txt"]))
        assert all(s in ("one", f"a/{c.decode()}") for b in batches for s, c in zip(b["__subset__"], b["cls"]))
        rare = [[(0, n // 10)] for n in numbers(key for key in flat(batches) if key[0] == "a") if n % 10 == 0]
        assert_fair(rare, [12])
        return Counter(name for batch in batches for name in batch["__subset__"])

    assert counts() == {"a/12": 300, "a/907": 300, "one": 200}
    assert counts(split_weights={907: "25%"}) == {"a/12": 450, "a/907": 150, "one": 200}
    assert counts(where={"cls": 12}) == {"a/12": 600, "one": 200}


@pytest.mark.parametrize("batching", ["mixed", "per_subset"])
def test_selections_resume(shards, batching):
    where = {"json.score": {"min": 0.1}, "json.lang": {"missing": "drop"}}
    subset = {"shards": shards, "split_by": "json.lang", "where": where}
    check_resume({"a": subset}, batch_size=7, batching=batching, stop="total")


def test_update_indices_applies_from_the_next_epoch(shards):
    [loader] = loaders({"a": {"shards": shards, "where": {"__key__": all_keys("a", 8)}}}, 1, 2, batch_size=2)
    mix, batches = loader.dataset, iter(loader)
    start = [next(batches)]
    mix.update_indices("a", all_keys("a", 120)[100:])
    assert (len(loader), sorted(flat([*start, *batches]))) == (4, all_keys("a", 8))
    assert (len(loader), sorted(numbers(flat(loader)))) == (10, list(range(100, 120)))

    mix.update_indices("a", range(40, 60))
    first = flat([next(iter(loader))])
    [resumed] = loaders({"a": shards}, 1, batch_size=2)
    with pytest.raises(shardmix.StateError, match="had 20 samples"):
        resumed.load_state_dict(loader.state_dict())
    resumed.dataset.update_indices("a", range(40, 60))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(numbers(first + flat(resumed))) == list(range(40, 60))
    for wrong in ([], [120], ["a_00001", 2], 5, "a_00001"):
        with pytest.raises(shardmix.ConfigError, match="update_indices"):
            mix.update_indices("a", wrong)
    with pytest.warns(shardmix.ShardmixWarning, match="lacks 1 of the listed keys: typo"):
        mix.update_indices("a", ["a_00001", "typo"])


@pytest.mark.parametrize("shared", [False, True])
def test_values_are_gathered_once(shards, tmp_path, monkeypatch, cache, shared):
    subset = {"where": {"cls": 907}, "split_by": "json.ok"}
    if shared:
        index(write_config(tmp_path / "mix.json", subsets={"a": {"shards": shards, **subset}}))
    else:
        everything(shards, **subset)
    monkeypatch.delattr(engine, "gather")
    assert len(everything(shards, where={"cls": 12, "json.ok": False})) == 60
    assert bool(os.listdir(cache)) != shared


@pytest.mark.parametrize("size_from", [None, ["json.height", "json.width"]])
def test_aspect_buckets_have_equal_areas_and_need_no_decoding(tmp_path, monkeypatch, size_from):
    sizes = [(40, 40), (30, 62), (31, 60), (80, 41), (60, 30)]
    exif = Image.Exif()
    exif[0x0112] = 6  # the last is stored lying on its side

    def fields(_, number):
        height, width = sizes[number % 5]
        turned = image_bytes(width, height, "JPEG", exif=exif)
        picture = turned if number % 5 == 4 else image_bytes(height, width, "JPEG")
        return {"jpg": picture, "json": json.dumps({"height": height, "width": width}).encode()}

    aspect = {"ratios": ["1:2", 1, "2:1"], "multiple": 8, "size_from": size_from}
    subset = {"shards": write_subset(tmp_path, "a", [30], fields), "split_by": "aspect", "aspect": aspect, "resize": 32}
    with monkeypatch.context() as patch:
        patch.delattr("PIL.ImageFile.ImageFile.load")
        mix = shardmix.Mixer({"a": subset}, 3, batching="per_subset")
    assert {row["name"]: row["asked_share"] for row in mix.plan()["subsets"]} == {
        "a/1:1": 0.2,
        "a/1:2": 0.4,
        "a/2:1": 0.4,
    }
    [epoch, _] = check_resume({"a": subset | {"fields": ["jpg"]}}, batch_size=3, batching="per_subset", stop="once")
    shapes = {(b["__subset__"][0], len(b["jpg"][0][0]), len(b["jpg"][0][0][0])) for b in epoch}
    assert shapes == {("a/1:1", 32, 32), ("a/1:2", 48, 24), ("a/2:1", 24, 48)}


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_the_aspect_bucket_is_that_of_the_first_picture(tmp_path, kind):
    pictures = {"face.jpg": image_bytes(16, 16, "JPEG"), "jpg": image_bytes(16, 32, "JPEG")}
    shards = write_subset(tmp_path, "a", [2], lambda *_: pictures)
    if kind == "parquet":
        shards = write_file(tmp_path / "a.parquet", [pictures] * 2)

    def buckets(**settings):
        subset = shardmix.Subset(shards, split_by="aspect", **settings)
        return next(iter(shardmix.Mixer({"a": subset}, batching="per_subset")))["__subset__"]

    assert buckets() == buckets(fields={"image": "png;jpg", "face": "face.jpg"}) == ["a/2:1"]
    assert buckets(decode={"face.jpg": "depth"}) == ["a/2:1"]
    assert buckets(fields=["face.jpg", "jpg"]) == buckets(aspect={"size_from": "face.jpg"}) == ["a/1:1"]


def test_a_state_with_the_buckets_of_another_picture_is_refused_with_size_from(tmp_path):
    pictures = {"face.jpg": image_bytes(16, 16, "JPEG"), "jpg": image_bytes(16, 32, "JPEG")}
    shards = write_subset(tmp_path, "a", [2], lambda *_: pictures)

    def loader(**settings):
        subset = shardmix.Subset(shards, split_by="aspect", **settings)
        return shardmix.Loader(shardmix.Mixer({"a": subset}, batching="per_subset"))

    with pytest.raises(shardmix.StateError, match=r"subset 'a' went by another picture.*size_from: FIELD"):
        loader().load_state_dict(loader(aspect={"size_from": "face.jpg"}).state_dict())


def test_a_sample_without_a_picture_is_not_left_out_of_the_buckets_unasked(tmp_path):
    shards = write_subset(tmp_path, "a", [3], lambda _, n: {"png": image_bytes(8, 8)} if n else {"cls": b"1"})
    with pytest.raises(shardmix.ConfigError, match=r"1 of 3 samples .* set aspect: \{missing: drop\}"):
        shardmix.Mixer({"a": shardmix.Subset(shards, split_by="aspect")}, batching="per_subset")
    subset = shardmix.Subset(shards, split_by="aspect", aspect={"missing": "drop"})
    assert len(shardmix.Mixer({"a": subset}, batching="per_subset")) == 2


def test_labels_may_be_text_and_a_list_may_empty_a_weighted_one(tmp_path):
    shards = write_subset(tmp_path, "a", [9], lambda _, number: {"cls": [b"cat\n", b"dog", b"007"][number % 3]})
    mix = shardmix.Mixer({"a": shardmix.Subset(shards, split_by="cls", split_weights={"cat": 2})})
    assert {row["name"]: row["asked_share"] for row in mix.plan()["subsets"]} == {
        "a/7": 0.25,
        "a/cat": 0.5,
        "a/dog": 0.25,
    }
    mix.update_indices("a", [1, 2])
    assert [row["name"] for row in mix.plan()["subsets"]] == ["a/7", "a/dog"]
