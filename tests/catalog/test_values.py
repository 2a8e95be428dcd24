"""The one engine behind all per-sample values, and the files that keep them."""

import json
import zlib

import pytest

import shardmix
from shardmix.catalog.selecting.values import SAMPLE_KEY, FieldValue, Unusable, engine, value_at, value_files
from shardmix.config.storage import StorageConfig
from shardmix.formats.registry import FORMATS
from shardmix.storage.storage import Storage
from tests.support.data import image_bytes, tar_bytes
from tests.support.rows import write_file

pytestmark = pytest.mark.quick


class WordCount(FieldValue):
    def __init__(self):
        super().__init__("words", ["txt", "text"])

    def from_contents(self, contents):
        return [len(text.split()) or shardmix.BadSample("it is empty") for text in contents]


def write(folder, kind, samples):
    path = folder / f"a.{kind}"
    if kind != "tar":
        write_file(path, samples)
        return path
    files = [(f"k{n}.{field}", data) for n, sample in enumerate(samples) for field, data in sample.items()]
    path.write_bytes(tar_bytes([(name, data.encode() if isinstance(data, str) else data) for name, data in files]))
    return path


def gathered(path, *values, **config):
    storage = Storage({}, StorageConfig(**config))
    return list(engine.gather(storage, FORMATS[path.suffix[1:]], str(path), values).values())


@pytest.mark.parametrize("kind", ["tar", "jsonl", "parquet"])
def test_a_new_kind_of_value_gets_reading_and_on_error_from_the_engine(kind, tmp_path):
    path = write(tmp_path, kind, [{"txt": text, "lang": "en"} for text in ("a b", " ", "c")])
    key = "k1" if kind == "tar" else f"a.{kind}:1"
    with pytest.raises(shardmix.DataError, match=f"sample '{key}', txt;text: it is empty.*on_error: substitute"):
        gathered(path, WordCount())
    assert gathered(path, WordCount(), value_at("lang"), on_error="substitute") == [[2, None, 1], ["en"] * 3]


@pytest.mark.parametrize("kind", ["tar", "jsonl"])
def test_samples_with_different_fields_keep_their_order(kind, tmp_path):
    samples = [{"text": "a"}, {"lang": "de"}, {"txt": "a b", "text": "a"}, {"lang": "en", "text": "a b c"}] * 2
    words, languages = gathered(write(tmp_path, kind, samples), WordCount(), value_at("lang"))
    assert words == [1, None, 2, 3] * 2
    assert languages == [None, "de", None, "en"] * 2


def test_each_sample_has_its_own_first_picture(tmp_path):
    wide, tall = image_bytes(2, 4), image_bytes(4, 2)
    path = write(tmp_path, "tar", [{"a.png": wide, "b.png": tall}, {"b.png": tall, "a.png": wide}, {"cls": "1"}])
    assert gathered(path, value_at("__size__"), SAMPLE_KEY) == [[[2, 4], [4, 2], None], ["k0", "k1", "k2"]]


def test_a_binary_field_is_refused_only_if_no_sample_has_the_value(tmp_path):
    path = write(tmp_path, "tar", [{"meta": b"\xff"}, {"meta.lang": "de"}])
    assert gathered(path, value_at("meta.lang")) == [[None, "de"]]
    with pytest.raises(shardmix.ConfigError, match="'meta' is neither text nor JSON"):
        gathered(path, value_at("meta.score"))


def test_unusable_lengths_are_stored_as_released_versions_stored_them():
    key = '__length__=["wav"] exact or its fault'
    values = [3, None, Unusable(), Unusable("it is cut off")]
    data = value_files.encode(values, key, 7)
    assert json.loads(zlib.decompress(data))["values"] == [3, None, -1, "damaged: it is cut off"]
    assert value_files.decode(data, key, 7) == values
    labels = [-1, "damaged: roof"]
    assert value_files.decode(value_files.encode(labels, "label", 7), "label", 7) == labels
