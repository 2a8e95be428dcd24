"""Transforms that refuse a sample, and their random generators in threads."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardmix
from tests.support.data import warnings_of
from tests.support.pictures import batch_of, mix_of

SAMPLES = [{"cls": b"%d" % number} for number in range(8)]


def even_only(sample):
    if sample["cls"] % 2:
        raise shardmix.BadSample("it is odd")
    return {"half": sample["cls"] // 2}


@pytest.mark.quick
def test_a_bad_sample_is_a_data_error_that_names_it(tmp_path):
    with pytest.raises(shardmix.DataError, match=r"subset 'd', shard .*d.tar, sample '001'.*it is odd"):
        batch_of(tmp_path, SAMPLES, decode=True, transform=even_only)


@pytest.mark.parametrize(("stop", "flag"), [("total", "__substituted__"), ("once", "__pad__")])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_sample_is_substituted_by_one_that_the_transform_takes(tmp_path, stop, flag, workers):
    mix = mix_of(tmp_path, SAMPLES, decode=True, transform=even_only, on_error="substitute", stop=stop)
    loader = shardmix.Loader(mix, num_workers=workers)
    with pytest.warns(shardmix.ShardmixWarning, match="it is odd"):
        [batch] = loader
    assert batch[flag].tolist() == [False, True] * 4
    assert [2 * half for half in batch["half"].tolist()] == list(map(int, batch["__key__"]))
    assert loader.stats()["substitutions"] == 4


def test_a_prefetch_thread_rewinds_no_draws_of_the_training_thread(tmp_path):
    inside, drawn = threading.Event(), threading.Event()

    def waiting(sample):
        inside.set()
        drawn.wait(60)
        return sample

    loader, draws = shardmix.Loader(mix_of(tmp_path, SAMPLES, transform=waiting)), []

    def train():
        with ThreadPoolExecutor(1) as pool:
            prefetched = pool.submit(list, loader)
            inside.wait(60)
            draws.append(random.random())
            drawn.set()
            prefetched.result()
        draws.append(random.random())

    random.seed(5)
    [warning] = warnings_of(train)
    expected = random.Random(5)
    assert draws == [expected.random(), expected.random()]
    assert "num_workers" in warning
