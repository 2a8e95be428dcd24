import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

import shardmix
from tests.support.data import all_keys, cli_json, everything, index, shardmix_cli, write_config, write_subset
from tests.support.torchrun import torchrun


def test_it_writes_beside_the_shards_and_is_incremental(tmp_path, cache):
    write_subset(tmp_path, "a", [3, 4, 5])
    first = cli_json("index", tmp_path / "a-{000..001}.tar")
    assert (first["indexed"], first["samples"], first["written"]) == (2, 7, [f"{tmp_path}/_shardmix/index.json"])
    assert cli_json("index", tmp_path / "a-002.tar")["indexed"] == 1
    assert everything(tmp_path / "_shardmix/index.json") == all_keys("a", 12)
    write_subset(tmp_path / ".new", "a", [3, 4, 9])
    shutil.copy(tmp_path / ".new/a-002.tar", tmp_path)
    with pytest.raises(shardmix.DataError, match="changed since it was indexed"):
        everything(tmp_path)
    again = cli_json("index", write_config(tmp_path / "mix.json", subsets={"a": "a-*.tar"}))
    assert (again["indexed"], again["unchanged"]) == (1, 2)
    assert everything(tmp_path) == all_keys("a", 16)
    assert os.listdir(cache) == []


def test_out_serves_data_that_moved_and_equal_names_in_other_folders(tmp_path, cache):
    write_subset(tmp_path / "here/x", "a", [3])
    write_subset(tmp_path / "here/y", "a", [5])
    index(tmp_path / "here", out=str(tmp_path / "index"))
    assert not list((tmp_path / "here").rglob("_shardmix"))
    assert everything(tmp_path / "index/index.json") == all_keys("a", 3) + all_keys("a", 5)
    (tmp_path / "here").rename(tmp_path / "there")
    assert everything(tmp_path / "there/y", index=tmp_path / "index") == all_keys("a", 5)
    assert os.listdir(cache) == []


def test_broken_shards_are_all_named_and_the_rest_is_indexed(tmp_path):
    write_subset(tmp_path, "a", [3, 4, 5])
    for name in ("a-000.tar", "a-002.tar"):
        (tmp_path / name).write_text("<html>")
    errors = shardmix_cli("index", tmp_path, status=1).stderr
    assert "a-000.tar" in errors and "a-002.tar" in errors
    assert len(everything(tmp_path / "_shardmix/index.json")) == 4


def test_it_survives_being_killed(tmp_path):
    shards = write_subset(tmp_path, "a", [5] * 5)
    os.rename(tmp_path / "a-004.tar", tmp_path / "last")
    os.mkfifo(tmp_path / "_stuck")
    stuck = [str(tmp_path / "a-{000..003}.tar"), f"pipe:cat {tmp_path}/_stuck"]  # the run cannot finish
    process = psutil.Popen(
        [sys.executable, "-m", "shardmix", "index", *stuck, "--out", tmp_path / "index", "--workers=2"]
    )
    while len(list(tmp_path.glob("index/shards/*.offsets"))) < 4:
        assert process.poll() is None
        time.sleep(0.05)
    helpers = process.children()
    process.kill()
    process.wait()
    subprocess.run(["timeout", "1", "sh", "-c", f": > {tmp_path}/_stuck"])
    assert not [p for p in psutil.wait_procs(helpers, 5)[1] if p.status() != psutil.STATUS_ZOMBIE]
    os.rename(tmp_path / "last", tmp_path / "a-004.tar")
    result = cli_json("index", shards, "--out", tmp_path / "index")
    assert (result["indexed"], result["unchanged"]) == (1, 4)
    assert everything(shards, index=tmp_path / "index") == all_keys("a", 25)


def test_ranks_divide_the_shards(tmp_path):
    write_subset(tmp_path, "a", [2] * 5)
    ranks = [cli_json("index", tmp_path, env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"}) for rank in (1, 0)]
    assert [(result["indexed"], len(result["written"])) for result in ranks] == [(2, 0), (3, 1)]
    shutil.rmtree(tmp_path / "_shardmix")
    torchrun(2, "-m", "shardmix", "index", tmp_path)
    assert json.loads((tmp_path / "_shardmix/index.json").read_text())["shards"]["samples"] == [2] * 5
