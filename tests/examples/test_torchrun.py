"""A real torchrun job is killed in mid-epoch, and goes on with other numbers of ranks and workers."""

import contextlib
import json
import math
import time

import psutil

import shardmix
from tests.support.data import ROOT, keys_of, write_config
from tests.support.torchrun import torchrun

JOB = ROOT / "tests/examples/killed_job.py"


def still_running(folder):
    """The job's ranks and workers that are alive. An orphan is a zombie until init collects it."""
    found = []
    for path in folder.glob("*.pid"):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process = psutil.Process(int(path.stem))
            if process.status() != psutil.STATUS_ZOMBIE and str(folder) in process.cmdline():
                found.append(process)
    return found


def survivors(folder):
    """Waits for the job's processes to end. Kills and returns those that do not."""
    for _ in range(300):
        if not still_running(folder):
            break
        time.sleep(0.1)
    left = still_running(folder)
    for process in left:
        process.kill()
    return left


def logged(folder):
    return [json.loads(line) for line in (folder / "batches.jsonl").read_text().splitlines()]


def test_a_killed_job_goes_on_with_another_world_size(subsets, tmp_path):
    config = write_config(tmp_path / "mix.json", subsets=subsets, batch_size=10, lanes=6, stop="total")
    try:
        killed = torchrun(2, JOB, config, tmp_path, 2, 2, 7, check=False)
        assert killed.returncode != 0
        assert "SIGKILL" in killed.stderr, killed.stderr
        assert len(list(tmp_path.glob("*.pid"))) == 2 + 2 * 2
        assert survivors(tmp_path) == []
        before = logged(tmp_path)
        torchrun(3, JOB, config, tmp_path, 2, 1)
    finally:
        left = survivors(tmp_path)
    assert left == []
    after = logged(tmp_path)[len(before) :]

    # Under stop: total each epoch takes up the stream where the last one left it, wherever a world size rounds that.
    alone = shardmix.Loader(shardmix.Mixer.from_config(config))
    whole = [keys for _ in range(3) for keys in keys_of(alone)]
    joined = before + after
    assert len(before) == 7 * 2 < len(alone)
    assert joined == whole[: len(joined)]
    assert len(after) == 3 * (math.ceil((len(alone) - len(before)) / 3) + math.ceil(len(alone) / 3))
    assert {key.split("_")[0] for keys in after for key in keys} == {"big", "one", "tiny"}
