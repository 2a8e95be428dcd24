import gzip
import json
import tracemalloc

import psutil
import pytest

import shardmix
from tests.support.data import all_keys, everything, flat, index, write_subset

pytestmark = pytest.mark.quick


def test_commands_work_in_code_and_in_configs(tmp_path):
    pattern = write_subset(tmp_path, "a", [300, 20])
    (tmp_path / "a-001.tar").write_bytes(gzip.compress((tmp_path / "a-001.tar").read_bytes()))
    assert everything(f"pipe:cat {pattern}") == all_keys("a", 320)
    index(f"pipe:cat {pattern}", out=str(tmp_path / "index"))
    assert "cat" not in (tmp_path / "index/index.json").read_text()
    (tmp_path / "mix.yaml").write_text(
        f"limits: {{auto_index_bytes: 1}}\nsubsets:\n  a:\n    shards: pipe:cat {pattern}\n    index: index"
    )
    loader = shardmix.Loader(shardmix.Mixer.from_config(tmp_path / "mix.yaml", batch_size=8), num_workers=2)
    assert sorted(flat(loader)) == all_keys("a", 320)


@pytest.mark.parametrize(
    "command", ["echo oops >&2; exit 3", "cat {0}; echo oops >&2; exit 3", "head -c 5000 {0}; echo oops >&2; exit 3"]
)
def test_a_failing_command_is_an_error_even_under_substitute(tmp_path, command):
    write_subset(tmp_path, "a", [5])
    settings = {"on_error": "substitute", "network": {"retries": 1, "backoff": 0.01}}
    with pytest.raises(shardmix.StorageError, match="failed with status 3: oops; gave up after 2 tries"):
        everything("pipe:" + command.format(tmp_path / "a-000.tar"), settings, samples_per_shard=5)


def test_a_silent_command_times_out_and_is_ended():
    with pytest.raises(shardmix.StorageError, match="wrote nothing"):
        everything("pipe:sleep 987", {"network": {"timeout": 0.2, "retries": 1}})
    assert not [child for child in psutil.Process().children(True) if "987" in " ".join(child.cmdline())]


@pytest.mark.parametrize("layout", ["wids", "base", "open_clip", "timm", "chain", "file"])
def test_a_manifest_never_runs_a_command(tmp_path, layout):
    command = f"pipe:touch {tmp_path}/ran.tar"
    manifest = {
        "wids": {"shardlist": [{"url": command, "nsamples": 1}]},
        "base": {"base": command + " #", "shardlist": [{"url": "a.tar", "nsamples": 1}]},
        "open_clip": {command: 1},
        "timm": {"splits": {"train": {"filenames": [command], "shard_lengths": [1]}}},
        "file": {"shardlist": [{"url": f"file://{command}", "nsamples": 1}]},
        "chain": {"shardlist": [{"url": f"a.tar::{command}", "nsamples": 1}]},
    }[layout]
    (tmp_path / "list.json").write_text(json.dumps(manifest))
    with pytest.raises(shardmix.DataError, match="only in a config or in code"):
        everything(tmp_path / "list.json")
    assert not (tmp_path / "ran.tar").exists()


def test_samples_far_larger_than_expected_keep_to_the_buffer(tmp_path):
    shards = write_subset(tmp_path, "a", [60], lambda *_: {"bin": bytes(2**20)})
    mix = shardmix.Mixer({"a": shardmix.Subset(f"pipe:cat {shards}", samples_per_shard=60)}, 2, buffer_bytes="12MiB")
    tracemalloc.start()
    try:
        assert sum(len(batch["bin"]) for batch in mix) == 60
        assert tracemalloc.get_traced_memory()[1] < 30 * 2**20
    finally:
        tracemalloc.stop()
