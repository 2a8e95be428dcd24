"""A stalled server keeps no process alive. It would stall for ever here, and no timeout runs out."""

import collections
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import shardmix
from tests.support.data import index, padded, write_config, write_subset

ENDS_WITHIN = 20
BUILD = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits an ignored SIGINT
import shardmix
mix = shardmix.Mixer.from_config(sys.argv[1])
"""
FIRST_BATCH = """
batches = iter(shardmix.Loader(mix, num_workers=int(sys.argv[2])))
print(next(batches)["__key__"][0], flush=True)
"""


@contextlib.contextmanager
def stalled_job(server, code, *arguments):
    """A Python process, from the moment that the server holds one of its requests."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as job:
        try:
            server.wait_until_held()
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def config_of(folder, subsets):
    return write_config(folder / "mix.json", subsets=subsets, batch_size=4, shuffle=False, network={"timeout": 3600})


def test_ctrl_c_ends_a_build(server, tmp_path):
    """One subset for each client, and for each stage at which a build can wait."""
    write_subset(tmp_path / "small", "a", [5, 5])
    server.holds = lambda request: request.path.startswith(("/d/", "/aiohttp/", "/s3/")) or request.is_for_shard
    subsets = {
        "looking for an index": server.url + "/d/a-{000..009}.tar",
        "sizing up shards": server.url + "/small/a-{000..001}.tar",
        "aiohttp": {"shards": server.url + "/aiohttp/a.tar", "storage_options": {"cookies": {}}},
        "s3": {"shards": "s3://s3/a.tar", "storage_options": {"endpoint_url": server.url}},
    }
    with stalled_job(server, BUILD, config_of(tmp_path, subsets)) as job:
        for folder in ("/d/", "/small/", "/aiohttp/", "/s3/"):
            server.wait_until_held(folder)
        os.killpg(job.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in job.communicate(timeout=ENDS_WITHIN)[1]


@pytest.fixture
def config(server, tmp_path):
    """A mix that is read by ranges and from the start, whose second shards never come."""
    index(write_subset(tmp_path, "a", [300, 20], padded(20_000)))
    server.holds = lambda request: request.path == "/a-001.tar"
    shards = server.url + "/a-{000..001}.tar"
    return config_of(tmp_path, {access: {"shards": shards, "access": access} for access in ("seek", "sequential")})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_script_that_ends_in_mid_epoch_exits_quietly_and_leaves_no_worker(server, config, workers):
    with stalled_job(server, BUILD + FIRST_BATCH + "sys.stdin.read()", config, workers) as job:
        assert job.stdout.readline() == "a_00000\n"
        children = psutil.Process(job.pid).children()
        assert len(children) >= workers
        _, errors = job.communicate(timeout=ENDS_WITHIN)
        assert job.returncode == 0
        assert "Traceback" not in errors
        assert not psutil.wait_procs(children, ENDS_WITHIN)[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_ends_a_loop_that_waits_for_a_batch(server, config, workers):
    with stalled_job(server, BUILD + FIRST_BATCH + "list(batches)", config, workers) as job:
        assert job.stdout.readline() == "a_00000\n"
        os.killpg(job.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in job.communicate(timeout=ENDS_WITHIN)[1]  # workers hold this pipe too


def test_an_iterator_may_be_collected_by_a_helper_that_holds_a_lock(server, tmp_path, monkeypatch):
    """The collector runs wherever memory is taken, and so also while a helper starts another."""
    index(write_subset(tmp_path, "g", [200] * 4))
    mix = shardmix.Mixer({"g": f"{server.url}/g-{{000..003}}.tar"}, 4, stop="never", shuffle_window=16)
    start, dropped, closed = threading.Thread.start, [], threading.Event()

    def start_and_collect(thread):
        if dropped and threading.current_thread().name.startswith("shardmix"):
            dropped.clear()
            closed.set()
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_and_collect)
    batches, server.latency = iter(mix), 0.1
    next(batches)
    dropped.append(batches)
    del batches
    assert closed.wait(60)


def test_an_iterator_that_outlives_the_modules_is_dropped_quietly(tmp_path):
    """Modules that are still held are emptied at the very end, the last one imported first."""
    config = write_config(tmp_path / "mix.json", subsets={"a": write_subset(tmp_path, "a", [20])})
    code = (
        BUILD
        + """
sys.held = list(sys.modules.values())
holder = sys.modules["shardmix.read.raw_batch"]
holder.batches = iter(mix)
next(holder.batches)
"""
    )
    done = subprocess.run([sys.executable, "-c", code, config], capture_output=True, text=True, check=True)
    assert not done.stderr


def interrupting_at(event_number, file_name):
    """A profile function that does as Ctrl-C at one of the calls and returns of a file, or of its locks."""
    events = itertools.count()

    def profile(frame, event, _):
        while frame.f_code.co_filename == threading.__file__:
            frame = frame.f_back
        is_counted = event in ("call", "c_return") and frame.f_code.co_filename.endswith(file_name)
        if is_counted and next(events) == event_number:
            raise KeyboardInterrupt

    return profile


@pytest.mark.timeout(60)
def test_ctrl_c_between_two_chunks_leaves_no_lock_that_closing_needs(server, tmp_path):
    index(write_subset(tmp_path, "a", [200]))
    mix = shardmix.Mixer({"a": f"{server.url}/a-000.tar"}, 4, stop="never", shuffle_window=16)
    for event_number in range(10):
        batches = iter(shardmix.Loader(mix))
        next(batches)
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(interrupting_at(event_number, "prefetch.py"))
            collections.deque(batches, maxlen=0)
        assert next(batches, None) is None
