"""The configs in configs/, on data of the layout that they describe."""

import itertools
import json
import shutil
from collections import Counter

import jsonschema
import pytest
import yaml

import shardmix
from shardmix.config.schema import schema
from tests.support.data import ROOT, flat, image_bytes, index, write_subset
from tests.support.rows import write_rows
from tests.support.token_files import documents, write_megatron, write_olmo
from tests.support.tokens import document, tokenizer

CONFIGS = ROOT / "configs"


@pytest.fixture
def load(tmp_path):
    def web(_, number):
        meta = json.dumps({"score": number % 10 / 10}).encode()
        return {"jpg": image_bytes(20, 30, "JPEG"), "txt": b"web", "cls": b"%d" % min(number % 7, 2), "json": meta}

    def art(_, number):
        return {"png": image_bytes(20, 20 + 20 * (number % 2)), "txt": b"art", "cls": b"0"}

    write_subset(tmp_path / "data/web", "web", [40] * 4, web)
    write_subset(tmp_path / "data/art", "art", [40], art)
    return lambda name, **overrides: shardmix.Mixer.from_config(shutil.copy(CONFIGS / name, tmp_path), **overrides)


def test_two_sets(load):
    batches = list(load("two-sets.yaml"))
    assert {tuple(batch["image"].shape) for batch in batches} == {(64, 3, 224, 224)}
    assert all(batch["caption"] == batch["__subset__"] for batch in batches)


def test_s3_schedule(load, bucket, tmp_path, monkeypatch):
    bucket.publish()
    monkeypatch.setenv("BUCKET", bucket.url.removeprefix("s3://") + "/data")
    monkeypatch.setenv("S3_ENDPOINT", bucket.options["endpoint_url"])
    index(CONFIGS / "s3-schedule.yaml")
    loader = shardmix.Loader(load("s3-schedule.yaml"))
    for epoch, share in [(0, 0.1), (30, 0.5)]:
        loader.set_epoch(epoch)
        counts = Counter(name for batch in itertools.islice(loader, 40) for name in batch["__subset__"])
        assert counts["art"] / counts.total() == pytest.approx(share, abs=0.04)


def test_mixed_resolutions(load):
    shapes = {tuple(batch["image"].shape) for batch in load("mixed-resolutions.yaml", stop="all_exhausted")}
    assert shapes == {(32, 3, 128, 128), (8, 3, 256, 256), (8, 3, 192, 352)}


def test_class_balance(load):
    assert {tuple(batch["cls"].bincount().tolist()) for batch in load("class-balance.yaml")} == {(20, 20, 20)}


def test_evaluation(load):
    keys = flat(load("evaluation.yaml"))
    assert len(keys) == len(set(keys)) == 200


def test_pretraining(load, tmp_path, monkeypatch):
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setenv("TOKENIZER", str(tmp_path / "tokenizer.json"))
    write_megatron(tmp_path / "data/web/web", documents(900))
    write_olmo(tmp_path / "data/code/part-0.npy", documents(900))
    for name, kind in [("books", "parquet"), ("math", "jsonl.zst")]:
        (tmp_path / "data" / name).mkdir()
        write_rows(tmp_path / "data" / name, name, [900], kind, document)
    mix = load("pretraining.yaml", rank=0, world_size=256)
    run = mix.plan()["run"]
    assert len(mix) == 71_526 and sum(given["tokens"] for given in run.values()) == 71_526 * 256 * 4 * 4096
    assert (run["books"]["passes"], run["math"]["passes"]) == (4, 4)
    assert next(iter(mix))["input_ids"].shape == (4, 4096)


def test_the_schema_is_current_takes_the_examples_and_refuses_mistakes():
    shipped = json.loads((CONFIGS / "schema.json").read_text())
    assert shipped == schema(), "run: python -m shardmix.config.schema > configs/schema.json"
    validator = jsonschema.Draft202012Validator(shipped)
    validator.check_schema(shipped)
    for path in CONFIGS.glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    for mistake in ({"batchsize": 1}, {"stop": "often"}, {"subsets": {"a": {"weight": 1}}}, {"draws": "evenly"}):
        assert not validator.is_valid({"subsets": {"a": "a.tar"}} | mistake)
