"""Configs as people save and type them."""

import json

import pytest

import shardmix
from tests.support.data import keys_of, write_subset

pytestmark = pytest.mark.quick

CLEAN = """\
seed: 1000
batch_size: 4
stop: all_exhausted
shuffle: true
buffer_bytes: 64MiB
subsets:
  "no":
    shards: data/a
    weight: 25%
  "2024":
    shards: data/b/b-{000..001}.tar
    weight: 3
"""
SUBSETS = {"no": {"shards": "data/a", "weight": "25%"}, "2024": {"shards": "data/b", "weight": 3}}
JSON = json.dumps(
    {"$schema": "x", "seed": 1000, "batch_size": 4, "stop": "all_exhausted", "subsets": SUBSETS}, indent=1
)
TOML = """\
seed = 1000
batch_size = 4
stop = "all_exhausted"
subsets.no = {shards = "data/a", weight = "25%"}
subsets.2024 = {shards = "data/b", weight = 3}
"""


@pytest.fixture
def stream(tmp_path, monkeypatch):
    write_subset(tmp_path / "data/a", "a", [9])
    write_subset(tmp_path / "data/b", "b", [9, 11])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DATA", str(tmp_path / "data"))

    def read(text, name="mix.yaml", encoding="utf-8", **overrides):
        (tmp_path / name).write_bytes(text.encode(encoding))
        batches = list(shardmix.Mixer.from_config(tmp_path / name, **overrides))
        assert {name for batch in batches for name in batch["__subset__"]} == {"no", "2024"}
        return keys_of(batches)

    return read


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"), ("25%", "25 %"), ("25%", "'25%'"), ("all_exhausted", "All-Exhausted"), ("1000", "1e3"),
        ("1000", "1_000"), ("1000", "1000.0"), ("weight: 3", "weight: '3'"), ("batch_size: 4", 'batch_size: "4"'),
        ("data/a", "data/a/"), ('"no"', "no"), ('"2024"', "2024"), ("true", "Yes"), ("64MiB", "64 mb"),
        ("data/a", "~/data/a"), ("data/a", "${DATA}/a"), ("data/a", "./data/../data/a"), ("seed", "---\nlanes:\nseed"),
        ("25%", "25\u00a0%"),
    ],
)  # fmt: skip
def test_typed_variants_give_the_same_stream(stream, old, new):
    assert stream(CLEAN.replace(old, new)) == stream(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "text"), [("mix.yml", CLEAN), ("mix.JSON", JSON), ("mix.toml", TOML)], ids=["yaml", "json", "toml"]
)
def test_formats_and_encodings_give_the_same_stream(stream, name, text, encoding):
    assert stream(text.replace("\n", "\r\n"), name, encoding) == stream(CLEAN)


def test_overrides_replace_keys(stream):
    assert stream(CLEAN, seed=5) == stream(CLEAN.replace("1000", "5")) != stream(CLEAN)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mix.yaml", CLEAN + "seed: 2\n", "line 13: duplicate key 'seed'"),
        ("mix.yaml", CLEAN + "  no: data/a\n", "line 13: duplicate key 'no'"),
        ("mix.yaml", CLEAN.replace("weight: 3", "weight: 0,25"), r"subsets\.2024\.weight: '0,25' is ambiguous"),
        ("mix.yaml", "subsets:\n  a: {shards: data/a, weight: 0,25}", r"subsets\.a: unknown key '25'.*comma"),
        ("mix.yaml", CLEAN.replace("    weight: 3", "\tweight: 3"), "line 12: .*tab"),
        ("mix.yaml", CLEAN.replace("data/a", "${NOT_SET}/a"), r"subsets\.no\.shards: the variable NOT_SET is not set"),
        ("mix.yaml", CLEAN.replace("data/a", "*.tar"), "line 8: .*quotes"),
        ("mix.yaml", CLEAN + "fields: {sound: mp4?}", r"line 13: .*quotes around a value that holds a \?"),
        ("mix.yaml", CLEAN.replace("weight: 3", "wieght: 3"), ".*unknown key 'wieght'. Did you mean 'weight'"),
        ("mix.yaml", CLEAN + "x: !!python/object/apply:os.getcwd []", "line 13"),
        ("mix.yaml", CLEAN + "x: !hunter2", "line 13: YAML reads a value that starts with ! as a tag"),
        ("mix.yaml", CLEAN + "x: *hunter2", r"line 13: YAML reads a value that starts with \* as an alias"),
        ("mix.yaml", CLEAN + "x: \x07", "line 13: YAML does not allow control characters"),
        ("mix.yaml", "x: " + "[" * 5000, "its lists or mappings are nested too deeply"),
        ("mix.yaml", "", "a config is a mapping"),
        ("mix.yaml", "seed: 1", "subsets: this setting is required"),
        ("mix.json", JSON.replace('"seed": 1000', '"seed": 1, "seed": 2'), "duplicate key 'seed'"),
        ("mix.json", JSON.replace('"weight": 3', '"weight": 3,'), "line 1[34]"),
        ("mix.toml", TOML + "seed = 2\n", ".*line 6"),
    ],
    ids=range(19),
)  # fmt: skip
def test_ambiguous_configs_name_the_file_and_the_place(stream, name, text, message):
    with pytest.raises(shardmix.ConfigError, match=f"{name}: {message}"):
        stream(text, name)


def test_a_missing_config(tmp_path):
    with pytest.raises(shardmix.ConfigError, match=r"cannot read the config .*none\.yaml"):
        shardmix.Mixer.from_config(tmp_path / "none.yaml")
