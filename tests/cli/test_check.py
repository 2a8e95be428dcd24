import re

from tests.formats.tar.test_tar import BROKEN, ODD
from tests.support.data import cli_json, image_bytes, index, shardmix_cli, tar_bytes, write_config, write_subset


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
