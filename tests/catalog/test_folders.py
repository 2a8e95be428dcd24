"""Which files of a folder, a glob or an index are shards: splits, formats, and what other programs leave behind."""

import json
import re
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from shardmix.catalog.finding import split_names
from shardmix.catalog.finding.finder import Finder, ManifestCache
from shardmix.config.storage import StorageConfig
from shardmix.storage.storage import Storage
from tests.support.data import everything, index, tar_bytes

ROW = '{"text": "a"}\n'


def write(folder, names):
    """Write a file of one sample under each name. `names` is a text of them, or a dict with their contents."""
    for name, text in (dict.fromkeys(names.split()) if isinstance(names, str) else names).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".tar"):
            path.write_bytes(tar_bytes([(f"{name.replace('.', '')}.txt", f"text of {name.replace('.', '')}".encode())]))
        elif name.endswith(".parquet"):
            pq.write_table(pa.table({"text": [name]}), path)
        else:
            path.write_text(ROW if text is None else text)


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path):
    """A function that writes files, and returns their folder's address on a disk or in a bucket."""
    folder, bucket = tmp_path / "train and test", f"/{uuid.uuid4().hex}"

    def put(names):
        write(folder, names)
        if request.param == "disk":
            return str(folder)
        for path in folder.rglob("*"):
            if path.is_file():
                fsspec.filesystem("memory").pipe(f"{bucket}/test/{path.relative_to(folder)}", path.read_bytes())
        return f"memory:/{bucket}/test"

    return put


def found(root, address="", **settings):
    """The paths of the shards below `root`, as one text."""
    shards = [root + ending for ending in address] if isinstance(address, list) else root + address
    finder = Finder(shardmix.Subset(shards, **settings).settings, Storage({}, StorageConfig()), ManifestCache())
    return " ".join(url.removeprefix(f"{root}/") for url in finder.shards().urls)


def offered_shards(refusal):
    """The values for `shards` that an error offers."""
    return [json.loads(text) for text in re.findall(r'shards: ("[^"]*"|\[.*?"\])', str(refusal.value))]


@pytest.mark.parametrize(
    ("train", "held_out", "split"),
    [
        ("train/0.tar", "test/0.tar", "test"),
        ("data/train-00000-of-00001.parquet", "data/validation-00000-of-00001-ab12.parquet", "val"),
        ("split=train/part-0.parquet", "split=test/part-0.parquet", "test"),
        ("en/c4-train.00000.jsonl", "en/c4-validation.00000.jsonl", "validation"),
        ("train/00.jsonl", "val.jsonl", "validation"),
        ("laion-000.tar", "laion-val-000.tar", "val"),
        ("train/train-00000-of-00001.parquet", "test/train-00000-of-00001.parquet", "test"),
    ],
)
def test_splits_under_one_address_are_refused_and_can_be_chosen(place, train, held_out, split):
    root = place(f"{train} {held_out}")
    for address in ("", "/**/*"):
        with pytest.raises(shardmix.ConfigError, match=r"Set split: train or split: \w+, or split: all"):
            found(root, address)
        assert (found(root, address, split="train"), found(root, address, split=split)) == (train, held_out)
        assert found(root, address, split="all") == " ".join(sorted([train, held_out]))


@pytest.mark.parametrize(
    ("paths", "splits"),
    [
        ("train2017/0.tar val2017/0.tar", "train validation"),
        ("train-clean-100/0.tar dev-clean/0.tar", "train dev"),
        ("TrainSet/0.tar testset/0.tar", "train test"),
        ("train_sft-0.parquet test_sft-0.parquet", "train test"),
        ("test_data_train-0.tar test_data_val-0.tar", "train validation"),
        ("mnli_train.jsonl mnli_dev_matched.jsonl", "train dev"),
        ("train.jsonl eval_gsm8k.jsonl", "train eval"),
        ("test/0.tar val/0.tar", "test validation"),
        ("train/0.tar latest/0.tar", ""),
        ("train/0.tar dev-tools/0.tar", ""),
        ("web-tools/0.tar dev-tools/0.tar", ""),
        ("pretrain-0.tar contest-0.tar interval-0.tar", ""),
        ("cars/0.tar test-tubes/0.tar", ""),
        ("eng_Latn/train/0.parquet dev_Latn/train/0.parquet val_Latn/train/0.parquet", ""),
        ("web/train-0.tar test_corpus/train-0.tar", ""),
        ("test-0.tar test-1.tar", ""),
    ],
)
def test_which_names_tell_of_several_splits(paths, splits):
    assert list(split_names.examples_if_several_splits(paths.split())) == splits.split()


def test_what_the_user_wrote_is_no_alarm_and_split_still_applies(place):
    root = place("train/0.tar test/0.tar extra/0.tar")
    assert found(root, "/test") == found(root, "/test/*.tar", split="test") == "test/0.tar"
    assert found(root, "/{train,test}/0.tar") == found(root, "/{train,test}") == "train/0.tar test/0.tar"
    for address in ("", "/{train,test}/0.tar", "/{train,test}"):
        assert found(root, address, split="train") == "train/0.tar"
    assert found(root, split="extra") == "extra/0.tar"
    with pytest.raises(shardmix.ConfigError, match=r"no shard's name has the split 'val'\. Choose from: test, train"):
        found(root, split="val")
    with pytest.raises(shardmix.ConfigError, match="no shard's name has the split 'test'"):
        found(root, "/train", split="test")
    with pytest.raises(shardmix.ConfigError, match="Remove split"):
        found(root, "/extra", split="train")


def test_shards_of_no_split_are_not_dropped_in_silence(place):
    root = place("a/train/0.tar a/test/0.tar b/0.tar")
    with pytest.raises(shardmix.ConfigError, match=r"b/0\.tar tells no split"):
        found(root, split="train")
    assert found(root, ["/a", "/b"], split="train") == "a/train/0.tar b/0.tar"


def test_another_dataset_beside_the_splits_of_one_is_not_dropped_in_silence(place):
    root = place("math_train.jsonl math_test.jsonl math_extra.jsonl")
    assert found(root, split="train") == "math_train.jsonl"
    place("alpaca.jsonl")
    with pytest.raises(shardmix.ConfigError, match=r"alpaca\.jsonl tells no split"):
        found(root, split="train")
    assert found(root, ["/*_train.jsonl", "/alpaca.jsonl"]) == "math_train.jsonl alpaca.jsonl"


def test_indexes_and_lists_have_splits_too(tmp_path, server):
    write(tmp_path, {"d/train-0.tar": None, "d/test-0.tar": None, "list.txt": "d/train-0.tar\nd/test-0.tar"})
    index(tmp_path / "d")
    for address in ("/d", "/d/*.tar", "/d/_shardmix/index.json", "/list.txt"):
        with pytest.raises(shardmix.ConfigError, match="split: train"):
            everything(server.url + address)
        assert everything(server.url + address, split="test") == ["d/test-0tar"]


@pytest.mark.parametrize(
    ("first", "second"), [("a.parquet", "b.jsonl"), ("below/a.tar", "b.parquet"), ("a.parquet", "part-0.json")]
)
def test_two_formats_are_refused_until_one_is_chosen(place, first, second):
    root = place(f"{first} {second}")
    formats = [name.rpartition(".")[2] for name in (first, second)]
    with pytest.raises(shardmix.ConfigError, match=r"Set format: \w+ or format: \w+"):
        found(root)
    assert [found(root, format=name) for name in formats] == [first, second]


def test_two_formats_in_an_index(tmp_path, server):
    write(tmp_path, "0.tar 0.parquet")
    index(tmp_path / "*.tar")
    index(tmp_path / "*.parquet")
    assert (found(server.url), found(server.url, format="parquet")) == ("0.tar", "0.parquet")
    write(tmp_path, "other.parquet")
    index(tmp_path / "*.parquet")
    with pytest.raises(shardmix.ConfigError, match="several formats"):
        found(server.url)


def test_metadata_beside_shards_needs_no_setting(place):
    root = place("i/0.tar i/0.parquet i/0_stats.json i/labels.json j/a.jsonl j/dataset_info.json j/README.md")
    assert found(root, "/i") == found(root, "/i/*") == "i/0.tar"
    assert found(root, "/j") == "j/a.jsonl"


def test_json_beside_json_lines(place):
    root = place({"a.jsonl": ROW, "b.json": ROW})
    for settings in ({}, {"format": "jsonl"}):
        with pytest.raises(shardmix.ConfigError, match=r"also \.json files") as refusal:
            found(root, **settings)
    assert everything(*offered_shards(refusal)) == ["a.jsonl:0", "b.json:0"]


def test_a_folder_of_json_is_read_if_spark_wrote_it_or_format_says_so(place):
    root = place("spark/part-0-c000.json spark/_SUCCESS spark/.part-0-c000.json.crc other/a.json other/state.json")
    assert found(root, "/spark") == "spark/part-0-c000.json"
    with pytest.raises(shardmix.ConfigError, match="set format: jsonl"):
        found(root, "/other")
    assert found(root, "/other", format="jsonl") == "other/a.json"
    place({"other/wiki_index.json": ROW * 2})
    assert found(root, "/other", format="jsonl") == "other/a.json other/wiki_index.json"


def test_shards_in_a_folder_and_below_it(place):
    with pytest.raises(shardmix.ConfigError, match="both in it and below it") as refusal:
        found(place("a.tar more/b.tar"))
    assert list(map(everything, offered_shards(refusal))) == [["atar"], ["atar", "more/btar"]]


def test_leftovers_are_no_data_unless_they_are_named(place):
    leftovers = ["_temporary/0/day=1/p.parquet", ".spark-staging-7/day=1/p.parquet", "day=1/_temporary/p.parquet"]
    root = place(" ".join(["day=1/p.parquet", "day=1/.p.parquet.crc", "_SUCCESS", *leftovers]))
    assert found(root) == found(root, "/**/*.parquet") == found(root, "/*/*") == "day=1/p.parquet"
    assert found(root, ["/_temporary", "/.spark*/**/*.parquet", "/*/_temporary/*"]) == " ".join(leftovers)


def test_other_names_with_an_underscore(place):
    root = place("t/_noise_/0.tar t/dog/0.tar p/_old/0.parquet p/new/0.parquet k/_k=1/0.parquet k/k=2/0.parquet")
    assert found(root, "/t") == "t/_noise_/0.tar t/dog/0.tar"
    assert found(root, "/k") == "k/_k=1/0.parquet k/k=2/0.parquet"
    with pytest.raises(shardmix.ConfigError, match=r"_old/0\.parquet, and Spark") as refusal:
        found(root, "/p")
    assert len(everything(*offered_shards(refusal))) == 2


@pytest.mark.parametrize("shard", ["out.parquet/part-0.parquet", "out.json/part-0.json", "out.tar/0.tar"])
def test_a_folder_may_be_named_like_a_file(place, shard):
    root, folder = place(shard), shard.partition("/")[0]
    assert found(root, f"/{folder}") == found(root, f"/{folder}/") == found(root, f"/{shard}", format="json") == shard


def test_a_glob_takes_the_parts_of_folders_that_are_named_like_files(place):
    root = place("a.parquet b.parquet/day=1/0.parquet b.parquet/_temporary/1.parquet b.parquet/_SUCCESS c.parquet")
    place("other/0.parquet out.json/part-0.json out.json/_SUCCESS")
    assert found(root, "/*.parquet") == "a.parquet b.parquet/day=1/0.parquet c.parquet"
    assert found(root, "/**/*.parquet") == "a.parquet b.parquet/day=1/0.parquet c.parquet other/0.parquet"
    assert found(root, "/*.json") == "out.json/part-0.json"
    assert found(root, "/*") == "a.parquet c.parquet"
