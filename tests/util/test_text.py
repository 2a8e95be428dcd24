"""Text as people save it, and pages that servers send in place of a file."""

import json

import pytest

import shardmix
from tests.support.data import flat, tar_bytes, write_subset

pytestmark = pytest.mark.quick
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_labels_select_the_same_however_they_were_saved(tmp_path, encoding):
    members = [(f"{number}.txt", label.encode(encoding)) for number, label in enumerate(["käse\r\n", "brot\r\n"])]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    [batch] = shardmix.Mixer({"a": shardmix.Subset(tmp_path / "a.tar", where={"txt": "käse"})}, stop="once")
    assert batch["__key__"] == ["0"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, encoding):
    write_subset(tmp_path, "a", [4])
    (tmp_path / "sizes.json").write_bytes(json.dumps({"a-000.tar": 4}).encode(encoding))
    assert len(flat(shardmix.Mixer({"a": tmp_path / "sizes.json"}, stop="once"))) == 4


def test_labels_with_zero_bytes_are_not_taken_for_another_encoding(tmp_path):
    """They would be other labels then, and a saved state would no longer fit."""
    (tmp_path / "a.tar").write_bytes(tar_bytes([("0.txt", b"7\0"), ("1.txt", b"7")]))
    [batch] = shardmix.Mixer({"a": shardmix.Subset(tmp_path / "a.tar", where={"txt": "7"})}, stop="once")
    assert batch["__key__"] == ["1"]


def test_a_function_may_be_in_a_class_but_its_module_needs_an_importable_name(tmp_path, monkeypatch):
    for name in ("aug.py", "01-aug.py"):
        (tmp_path / name).write_text("class Aug:\n    def mark(sample):\n        return sample | {'marked': 1}\n")
    monkeypatch.syspath_prepend(tmp_path)
    subsets = {"a": write_subset(tmp_path, "a", [1])}
    [batch] = shardmix.Mixer(subsets, transform="aug:Aug.mark", stop="once")
    assert batch["marked"].tolist() == [1]
    with pytest.raises(shardmix.ConfigError, match=r"transform: cannot import '01-aug:Aug\.mark'"):
        shardmix.Mixer(subsets, transform="01-aug:Aug.mark")


def test_a_web_page_in_place_of_a_manifest_is_named_and_not_taken_for_absent(tmp_path):
    shards = write_subset(tmp_path, "a", [4])
    (tmp_path / "_info.json").write_text("<!DOCTYPE html><html>Please log in</html>")
    with pytest.raises(shardmix.ConfigError, match=r"_info\.json: line 1.*set split: all"):
        shardmix.Mixer({"a": shards})
