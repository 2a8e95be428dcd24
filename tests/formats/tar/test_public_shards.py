"""Other projects' test files, where a copy lies beside the checkout."""

import json

import pytest
import webdataset

import shardmix
from shardmix.config.storage import StorageConfig
from shardmix.formats.tar.samples import TarShard
from shardmix.storage.storage import Storage
from tests.support.data import ROOT, cli_json, write_config

FOLDER = ROOT.parent / "shared" / "shards"
if not FOLDER.is_dir():
    pytest.skip("the public shards are not here", allow_module_level=True)
CASES = json.loads((FOLDER / "expected.json").read_text())

LIMITS = {"skip_links": True}  # as webdataset does


def contents(samples):
    return [{name: value for name, value in s.items() if name == "__key__" or name[:2] != "__"} for s in samples]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_reads_as_webdataset_does(case):
    path = str(FOLDER / case["file"])
    expected = contents(webdataset.WebDataset(path, shardshuffle=False, empty_check=False))
    assert len(expected) == case["samples"]
    if not expected:
        assert list(TarShard(Storage({}, StorageConfig()), path).samples()) == []
    for access in (None, "sequential") if expected else ():
        mix = shardmix.Mixer(
            {"s": shardmix.Subset(path, access=access)}, batch_size=7, stop="once", shuffle=False, limits=LIMITS
        )
        assert contents(mix.samples()) == expected


def test_run_streams_a_mix_of_them(tmp_path):
    counts = {case["file"]: case["samples"] for case in CASES if case["samples"]}
    subsets = {name: str(FOLDER / name) for name in counts}
    result = cli_json(
        "run",
        write_config(tmp_path / "mix.json", subsets=subsets, stop="once", batch_size=16, limits=LIMITS),
        "--workers",
        2,
    )
    assert {row["name"]: row["samples"] for row in result["subsets"]} == counts
