"""Worker processes: start methods, persistence, faults and leaks."""

import ctypes
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import shardmix
from shardmix.torch import handover
from tests.support.data import keys_of, write_subset
from tests.support.pictures import saved, shard_of


def epochs(mix, *numbers):
    return [mix.set_epoch(number) or keys_of(mix) for number in numbers]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("stock", [False, True])
def test_set_epoch_reaches_persistent_workers(subsets, method, stock):
    mix = shardmix.Mixer(subsets, 8, lanes=2, stop="all_exhausted")
    expected = epochs(mix, 3, 0, 7)
    options = {
        "num_workers": 2 if method == "fork" else 1,
        "persistent_workers": True,
        "multiprocessing_context": method,
    }
    loader = DataLoader(mix, batch_size=None, **options) if stock else shardmix.Loader(mix, **options)
    for epoch, batches in zip([3, 0, 7], expected):
        (mix if stock else loader).set_epoch(epoch)
        assert keys_of(itertools.islice(loader, 2)) == batches[:2]
        (mix if stock else loader).set_epoch(epoch)
        assert keys_of(loader) == batches


def test_workers_run_under_a_limit_on_address_space(subsets):
    code = f"""
import numpy as np
import psutil, resource, shardmix
loader = shardmix.Loader(shardmix.Mixer({subsets!r}, 4, stop="once"), num_workers=2)
limit = psutil.Process().memory_info().vms + 8 * 2**30 + 2**29  # room for eight whole slots, and for little else
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(len(list(loader)))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "86\n" and "shared memory" not in done.stderr, done.stderr


def test_set_epoch_does_not_reach_into_an_iteration_that_has_begun(subsets):
    mix = shardmix.Mixer(subsets, 8, lanes=2, stop="all_exhausted")
    expected = epochs(mix, 0, 1, 2, 3)
    loader = shardmix.Loader(mix, num_workers=2, persistent_workers=True)
    loader.set_epoch(0)
    for epoch in range(4):
        batches = iter(loader)
        loader.set_epoch(epoch + 1)
        assert keys_of(batches) == expected[epoch]


def test_new_weights_reach_the_persistent_workers_of_a_stock_loader(subsets):
    mix = shardmix.Mixer(subsets, 8, lanes=2, stop="total")
    loader = DataLoader(mix, batch_size=None, num_workers=2, persistent_workers=True)
    list(loader)
    mix.set_weights({"big": 0})
    mix.set_epoch(1)
    assert keys_of(loader) == keys_of(mix)
    assert not any("big" in batch["__subset__"] for batch in loader)
    with pytest.raises(shardmix.StateError, match=r"shardmix\.Loader"):
        mix.state_dict()


def test_ranks_come_from_torchruns_variables_when_they_are_needed(subsets, monkeypatch):
    mix = shardmix.Mixer(subsets, 8, lanes=1, stop="total")
    whole = keys_of(mix)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert keys_of(mix)[: len(whole) // 2] == whole[1::2]
    assert keys_of(shardmix.Mixer(subsets, 8, lanes=1, stop="total", rank=0, world_size=1)) == whole


def resources():
    gc.collect()
    threads = [thread.name for thread in threading.enumerate() if thread.name != "QueueFeederThread"]
    maps = sum("memfd:shardmix" in line for line in Path("/proc/self/maps").read_text().splitlines())
    return len(multiprocessing.active_children()), len(threads), psutil.Process().num_fds(), maps


def settles_at(expected):
    """A queue's feeder thread closes its pipe a moment after the queue is closed."""
    for _ in range(100):
        if all(now <= before for now, before in zip(resources(), expected)):
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize("access", ["seek", "sequential"])
@pytest.mark.parametrize("workers", [0, 2])
def test_breaking_out_leaks_nothing(subsets, workers, access):
    mix = shardmix.Mixer({"big": subsets["big"] | {"access": access}}, 4, stop="never")
    loader, before = shardmix.Loader(mix, num_workers=workers), resources()
    for source in (loader, loader, mix):
        for _ in source:
            break
        assert len(multiprocessing.active_children()) <= before[0]
    assert settles_at(before), (before, resources())


def test_epochs_leave_no_memory_for_the_garbage_collector(tmp_path):
    loader = shardmix.Loader(shardmix.Mixer({"a": write_subset(tmp_path, "a", [2000])}, 100))
    gc.disable()
    tracemalloc.start()
    try:
        held = [sum(1 for _ in loader) and tracemalloc.get_traced_memory()[0] for _ in range(6)]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert (held[5] - held[1]) / 4 < 30_000  # one epoch's offsets take 250 KB


class FailsOnce:
    def __init__(self, flag, key, kill):
        self.flag, self.key, self.kill = flag, key, kill

    def __call__(self, sample):
        if sample["__key__"] == self.key and not self.flag.exists():
            self.flag.touch()
            if self.kill:
                time.sleep(0.5)  # until the main process is waiting for this batch
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("this once")
        return sample


@pytest.mark.parametrize(
    ("workers", "persistent", "kill"), [(0, False, False), (2, True, False), (2, False, True), (2, True, True)]
)
def test_iterating_again_goes_on_after_a_fault(subsets, tmp_path, workers, persistent, kill):
    big, settings = {"big": subsets["big"]}, {"batch_size": 10, "lanes": 2, "stop": "down"}
    expected = keys_of(shardmix.Mixer(big, **settings))
    mix = shardmix.Mixer(big, transform=FailsOnce(tmp_path / "flag", expected[11][3], kill), **settings)
    loader, found = shardmix.Loader(mix, num_workers=workers, persistent_workers=persistent), []
    with pytest.raises(RuntimeError if kill else shardmix.ShardmixError):
        found.extend(loader)
    assert 0 < len(found) <= 11
    assert keys_of([*found, *loader]) == expected


def test_a_caller_that_catches_an_error_of_a_stock_loader_loses_nothing(subsets, tmp_path):
    mix = shardmix.Mixer(
        {"one": subsets["one"]}, 4, stop="once", transform=FailsOnce(tmp_path / "flag", "one_00007", False)
    )
    batches, found = iter(DataLoader(mix, batch_size=None, num_workers=2)), []
    with pytest.raises(shardmix.ShardmixError, match="this once"):
        found.extend(batches)
    assert len({key for batch in [*found, *batches] for key in batch["__key__"]}) == 41


def with_tensors(sample):
    number = int(sample["__key__"][-5:])
    return sample | {"x": torch.full((300,), number), "half": torch.tensor(number % 8, dtype=torch.bfloat16)}


@pytest.mark.parametrize("trouble", [None, "small slots", "only in libc", "no shared memory"])
def test_kept_batches_are_never_overwritten(subsets, monkeypatch, recwarn, trouble):
    mix = shardmix.Mixer(subsets, 8, stop={"steps": 60}, transform=with_tensors)
    if trouble == "small slots":
        monkeypatch.setattr(handover, "SLOT", 4096)
    elif trouble:
        monkeypatch.delattr(os, "memfd_create")
    if trouble == "no shared memory":
        monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: object())
    batches = list(shardmix.Loader(mix, num_workers=2))
    for batch, keys in zip(batches, keys_of(batches), strict=True):
        assert batch["x"][:, -1].tolist() == [int(key[-5:]) for key in keys]
        assert batch["half"].tolist() == [int(key[-5:]) % 8 for key in keys]
        assert not batch["x"].is_shared() and not batch["half"].is_shared()
        batch["x"] += 1
    assert any("shared memory" in str(w.message) for w in recwarn) == (trouble == "no shared memory")


class WithEarlierPicture:
    """A transform that keeps pictures across batches, as one for mixup does."""

    def __init__(self):
        self.kept = []

    def __call__(self, sample):
        self.kept.append(sample["png"])
        return sample | {"earlier": self.kept[0]}


@pytest.mark.parametrize(
    ("slot", "batch_size", "transform"),
    [(None, 4, None), (None, 4, WithEarlierPicture), (4096, 4, None), (4096, 5, None)],
    ids=["in place", "kept by a transform", "no room for the pickle", "no room for the pictures"],
)
def test_pictures_that_are_decoded_into_a_slot_arrive_whole(tmp_path, monkeypatch, slot, batch_size, transform):
    if slot:
        monkeypatch.setattr(handover, "SLOT", slot)
    colours = np.random.default_rng(0).integers(0, 256, (120, 21, 16, 3), np.uint8)
    shard = shard_of(tmp_path, [{"png": saved(each)} for each in colours])  # four take 4,032 bytes
    mix = shardmix.Mixer({"d": shard}, batch_size, decode={"png": "rgb"}, transform=transform and transform())
    batches = list(shardmix.Loader(mix, num_workers=1))
    assert len(batches) == 120 // batch_size
    for batch in batches:
        expected = colours[list(map(int, batch["__key__"]))]
        np.testing.assert_array_equal(batch["png"].permute(0, 2, 3, 1), expected)
        if transform:
            assert torch.equal(batch["earlier"][0], batches[0]["png"][0])


@pytest.mark.quick
def test_odd_tensors_survive_the_hand_over(subsets):
    def odd(_):
        grid = torch.arange(12.0).view(3, 4)
        return [grid[:1, 1], grid.T, grid[2, 2], grid[:0], torch.ones(1).expand(2), grid > 3, grid.to_sparse()]

    found = next(iter(shardmix.Loader(shardmix.Mixer(subsets, collate=odd), num_workers=1)))
    torch.testing.assert_close(found, odd(None))


@pytest.mark.quick
def test_a_mix_and_a_loader_can_be_pickled(subsets):
    loader = shardmix.Loader(shardmix.Mixer(subsets, 8, stop="total"), num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert keys_of(pickle.loads(pickle.dumps(loader))) == keys_of(loader)


def bytes_mapped_from_dev_shm():
    """Without the semaphores of the queues, which glibc keeps there."""
    maps = psutil.Process().memory_maps()
    return sum(own.size for own in maps if own.path.startswith("/dev/shm") and "/sem." not in own.path)


def test_batches_do_not_go_through_dev_shm(subsets):
    mix = shardmix.Mixer(subsets, 8, stop="never", transform=with_tensors)
    gc.collect()
    before, batches = bytes_mapped_from_dev_shm(), iter(shardmix.Loader(mix, num_workers=1))
    kept = list(itertools.islice(batches, 5))
    assert bytes_mapped_from_dev_shm() == before
    kept += itertools.islice(DataLoader(mix, batch_size=None, num_workers=1), 5)
    assert bytes_mapped_from_dev_shm() > before  # so the look does find torch's own way


def with_writable_arrays(samples):
    """Runs in the worker, and says which of its catalog's arrays are its own."""
    catalog = get_worker_info().dataset._mixture.catalogs[0]
    return [array.flags.writeable for array in (catalog.rows, catalog.url_starts, catalog.starts)]


@pytest.mark.parametrize(("method", "own"), [("fork", True), ("spawn", False)])
def test_spawned_workers_map_the_catalog_instead_of_copying_it(subsets, method, own):
    mix = shardmix.Mixer(subsets, collate=with_writable_arrays)
    assert next(iter(shardmix.Loader(mix, num_workers=1, multiprocessing_context=method))) == [own] * 3


@pytest.mark.quick
@pytest.mark.parametrize("batches", [None, 2], ids=["after an epoch", "after break"])
def test_a_dropped_loader_ends_its_persistent_workers_at_once(subsets, batches):
    before = set(multiprocessing.active_children())
    loader = shardmix.Loader(shardmix.Mixer(subsets, 8), num_workers=2, persistent_workers=True)
    list(itertools.islice(loader, batches))
    workers = set(multiprocessing.active_children()) - before
    gc.disable()
    try:
        del loader
        assert [worker.is_alive() for worker in workers] == [False, False]
    finally:
        gc.enable()


@pytest.mark.quick
def test_stats_count_what_was_delivered(subsets):
    loader = shardmix.Loader(shardmix.Mixer(subsets, 8, stop="once", rank=0, world_size=1), num_workers=2)
    batches = list(itertools.islice(loader, 3))
    assert (loader.stats()["batches"], loader.stats()["samples"]) == (3, 24)
    batches += loader
    stats = loader.stats()
    assert [stats[f"samples/{name}"] for name in subsets] == [300, 41, 3]
    assert all(type(value) in (int, float) for value in stats.values())
