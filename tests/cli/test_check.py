import re

import numpy as np

from tests.formats.tar.test_tar import BROKEN, ODD
from tests.support.data import cli_json, image_bytes, index, shardmix_cli, tar_bytes, write_config, write_subset
from tests.support.pictures import saved, shard_of


def test_every_broken_shard_is_found_in_one_run(tmp_path):
    for name, (data, _) in BROKEN.items():
        (tmp_path / f"{name}.tar").write_bytes(data)
    result = cli_json("check", tmp_path, tmp_path / "missing.tar", status=1)
    problems = {finding["shard"]: finding["problems"] for finding in result["findings"]}
    assert result["broken"] == len(BROKEN) + 1
    for name, (_, message) in BROKEN.items():
        assert re.search(message, problems[f"{tmp_path}/{name}.tar"][0])
    assert "\x1b" not in shardmix_cli("check", tmp_path, status=1).stdout


def test_odd_shards_are_noted_and_pass(tmp_path):
    for name, (members, _) in ODD.items():
        (tmp_path / f"{name}.tar").write_bytes(tar_bytes(members))
    (tmp_path / "none.tar").write_bytes(tar_bytes([]))
    (tmp_path / "gaps.tar").write_bytes(tar_bytes([("a.x", b""), ("a.y", b""), ("b.x", b"")]))
    text = shardmix_cli("check", tmp_path).stdout
    for note in (
        "macOS or extensionless files, skipped (5)",
        "hard links (2)",
        "without samples",
        "field 'y' (1)",
        "Broken or missing: 0",
    ):
        assert note in text


def test_it_compares_with_indexes_and_sidecars(tmp_path):
    index(write_subset(tmp_path / "i", "a", [3, 3]))
    write_subset(tmp_path, "b", [3])
    (tmp_path / "b-000.tar").replace(tmp_path / "i/a-001.tar")
    write_subset(tmp_path / "s", "a", [3])
    (tmp_path / "s/sizes.json").write_text('{"a-000.tar": 4}')
    config = write_config(tmp_path / "mix.json", subsets={"i": "i", "s": "s", "none": "x*.tar"})
    result = cli_json("check", config, status=1)
    assert "matches nothing" in result["problems"][0]
    [changed], [miscounted] = (finding["problems"] for finding in result["findings"])
    assert "has changed" in changed and "holds 3 samples" in miscounted


def test_decode_tries_every_sample(tmp_path):
    members = [("a.png", image_bytes(4, 4)), ("b.png", b"no"), ("c.json", b"{"), ("d.pkl", b"left alone")]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    assert cli_json("check", tmp_path)["broken"] == 0
    [finding] = cli_json("check", tmp_path, "--decode", status=1)["findings"]
    assert [problem[:10] for problem in finding["problems"]] == ["sample 'b'", "sample 'c'"]


def test_decode_goes_by_the_config(tmp_path):
    ids = np.arange(12, dtype=np.uint16).reshape(3, 4) * 5000
    good = {"depth.png": saved(ids), "seg.png": saved(ids), "json": b"{", "thumb.png": b"unpicked"}
    colours = saved(np.arange(36, dtype=np.uint8).reshape(3, 4, 3))
    shards = shard_of(tmp_path, [good, good | {"seg.png": colours}, {"seg.png": saved(ids)}])
    fields, kinds = {"depth": "depth.png", "mask": "seg.png", "meta": "json?"}, {"depth": "auto", "mask": "mask"}
    config = write_config(tmp_path / "mix.json", subsets={"d": shards}, fields=fields, decode=kinds)
    [finding] = cli_json("check", config, "--decode", status=1)["findings"]
    [problem] = finding["problems"]
    assert problem.startswith("sample '001': cannot decode 'seg.png': it has 3 channels")
    assert finding["notes"]["samples without the picked field 'depth'"] == 1


def test_decode_goes_by_the_settled_kinds_and_reports_what_a_mix_would_refuse(tmp_path):
    photo, depth = image_bytes(8, 8, "JPEG"), saved(np.full((8, 8), 1234, np.uint16))
    first = shard_of(tmp_path, [{"jpg": photo, "depth.png": depth}] * 4, "a.tar")
    later = shard_of(tmp_path, [{"jpg": photo, "depth.png": depth}, {"jpg": photo, "depth.png": photo}], "b.tar")
    config = write_config(tmp_path / "mix.json", subsets={"d": [first, later]}, resize=4)
    [finding] = cli_json("check", config, "--decode", status=1)["findings"]
    [problem] = finding["problems"]
    assert problem.startswith("sample '001': the field 'depth.png' is a photo of 8 bits")
    masks = shard_of(tmp_path, [{"jpg": photo, "seg.png": saved(np.eye(8, dtype=np.uint8))}], "c.tar")
    config = write_config(tmp_path / "mix.json", subsets={"d": masks}, resize=4)
    [problem] = cli_json("check", config, "--decode", status=1)["problems"]
    assert problem.endswith("decode: {seg.png: mask}")
    assert cli_json("check", masks, "--decode")["broken"] == 0
