"""`reweight` and `skip` in a running loop: with workers, over HTTP, and across epochs."""

import itertools
import json
import threading
from collections import Counter

import pytest

import shardmix
from shardmix.read.buffer import ReadBuffer
from tests.support.data import flat, index, keys_of, padded, write_linked, write_subset

pytestmark = pytest.mark.filterwarnings("ignore:stop. down")

CHANGES = {
    2: lambda loader: loader.reweight({"one": 9}),
    3: lambda loader: loader.reweight({"big": 0}),
    8: lambda loader: loader.skip(5),
    11: lambda loader: (loader.reweight({"big": 2}), loader.skip(1), loader.reweight({"tiny": "30%"})),
    30: lambda loader: loader.reweight({"tiny": 0}),
}


def changed_run(loader, changes=CHANGES, steps=50):
    found = []
    for step, batch in zip(range(steps), loader):
        changes.get(step, lambda loader: None)(loader)
        found.append((keys_of([batch]), loader.state_dict()))
    return found


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"num_workers": 3}, {}),
        ({"num_workers": 2, "persistent_workers": True}, {"batching": "per_subset", "decode": True}),
        ({"num_workers": 1, "multiprocessing_context": "spawn"}, {"repeats": 2}),
    ],
    ids=["fork", "persistent", "spawn"],
)
def test_workers_give_the_batches_of_one_process(subsets, options, settings):
    mix = shardmix.Mixer(subsets, 4, lanes=6, stop="never", **settings)
    assert changed_run(shardmix.Loader(mix, **options)) == changed_run(shardmix.Loader(mix))


@pytest.mark.quick
def test_a_subset_pauses_from_the_next_step_and_goes_on_with_its_pass(subsets):
    loader = shardmix.Loader(shardmix.Mixer(subsets, 10, stop="never"))
    batches = iter(loader)
    before = flat(itertools.islice(batches, 20))
    loader.reweight({"big": 0})
    assert not [key for key in flat(itertools.islice(batches, 10)) if key.startswith("big")]
    loader.reweight({"big": "90%"})
    drawn = [key for key in before + flat(itertools.islice(batches, 40)) if key.startswith("big")]
    assert len(set(drawn[:300])) == 300


def test_a_subset_that_was_never_opened_joins_with_workers(subsets):
    mix = shardmix.Mixer(subsets | {"one": subsets["one"] | {"weight": 0}}, 4, lanes=2, stop="never")
    found = changed_run(shardmix.Loader(mix, num_workers=2), steps=8)
    assert found == changed_run(shardmix.Loader(mix), steps=8)
    assert ["one" in str(keys) for keys, _ in found[:4]] == [False, False, False, True]


@pytest.mark.parametrize(("access", "workers"), [("seek", 0), ("sequential", 2)])
def test_remote_shards_keep_what_was_read_ahead(access, workers, server, tmp_path):
    for name in "ab":
        write_linked(tmp_path, name, 60, 500, padded(2000))
    changes = {step: lambda loader, step=step: loader.reweight({"a": 1 + step % 3 / 20}) for step in range(5, 400, 50)}

    def run(root, changes):
        subsets = {name: {"shards": f"{root}/{name}-{{000..059}}.tar", "access": access} for name in "ab"}
        mix = shardmix.Mixer(subsets, 16, stop="never", lanes=2, shuffle_window=1000, buffer_bytes="16MiB")
        server.forget()
        batches = [keys for keys, _ in changed_run(shardmix.Loader(mix, num_workers=workers), changes, 400)]
        return batches, server.bytes_sent(".tar")

    (found, fetched), (_, unchanged) = run(server.url, changes), run(server.url, {})
    assert fetched < 1.6 * unchanged  # to drop the buffer at each change would cost over three times as much
    assert found == run(tmp_path, changes)[0]


def test_a_change_plans_no_window_that_is_in_the_buffer_already(server, tmp_path, monkeypatch):
    write_linked(tmp_path, "a", 40, 500, padded(4000))
    subsets = {"a": server.url + "/a-{000..019}.tar", "b": server.url + "/a-{020..039}.tar"}
    mix = shardmix.Mixer(subsets, 16, stop="never", shuffle_window=8000, buffer_bytes="64MiB")
    loader, wanted, want = shardmix.Loader(mix), [], ReadBuffer.want
    batches = iter(loader)
    for change in range(12):
        if change == 2:  # the first window has been fetched
            monkeypatch.setattr(ReadBuffer, "want", lambda buffer, ids: (wanted.append(len(ids)), want(buffer, ids))[1])
        assert len(flat(itertools.islice(batches, 10))) == 160
        loader.reweight({"a": 1 + change % 2 / 10, "b": 1})
    assert 1600 <= sum(wanted) < 10 * 8000 / 2


def test_all_plans_are_prefetched_in_one_thread(server, tmp_path, monkeypatch):
    """Each new thread would leave its own malloc arena behind."""
    index(write_subset(tmp_path, "a", [50, 50]))
    mix = shardmix.Mixer({"a": server.url + "/a-000.tar", "b": server.url + "/a-001.tar"}, 4, stop="never")
    threads, want = set(), ReadBuffer.want
    monkeypatch.setattr(ReadBuffer, "want", lambda *args: (threads.add(threading.current_thread()), want(*args))[1])
    changes = {step: lambda loader, step=step: loader.reweight({"a": step, "b": 1}) for step in (2, 4, 6)}
    assert len(changed_run(shardmix.Loader(mix, num_workers=0), changes, 9)) == 9
    assert len(threads) == 1


@pytest.mark.parametrize(
    "settings", [{}, {"batching": "per_subset", "repeats": 2, "lanes": 2}], ids=["mixed", "whole batches"]
)
def test_frequent_changes_fetch_new_windows_once_and_in_long_requests(server, tmp_path, monkeypatch, settings):
    write_linked(tmp_path, "a", 21, 500, padded(4000))
    shards = {"a": "a-{000..011}.tar", "b": "a-{012..019}.tar", "rare": "a-020.tar"}
    changes = {step: lambda loader, step=step: loader.reweight({"a": 9 + step % 3}) for step in range(3, 130, 12)}

    def run(root):
        subsets = {
            name: {"shards": f"{root}/{shards[name]}", "weight": weight} for name, weight in zip(shards, (9, 7, 1))
        }
        mix = shardmix.Mixer(subsets, 32, stop="never", shuffle_window=1500, buffer_bytes="48MiB", **settings)
        return [keys for keys, _ in changed_run(shardmix.Loader(mix), changes, 130)]

    requested, request = [], ReadBuffer.request
    monkeypatch.setattr(ReadBuffer, "request", lambda buffer, ids: (requested.extend(ids), request(buffer, ids)))
    found = run(server.url)
    assert len(requested) < 1.02 * len(set(requested))
    assert server.bytes_sent(".tar") / len(server.shard_log()) > 5 * 5000, "a request has many samples"
    assert found == run(tmp_path)


@pytest.mark.parametrize("stop", ["up_down", "down", "once", "total", {"steps": 7}], ids=str)
def test_skip_lands_where_reading_would_across_epochs(subsets, stop):
    mix = shardmix.Mixer({name: subsets[name] for name in ("big", "one")}, 10, stop=stop, rank=1, world_size=2)
    reading = shardmix.Loader(mix)
    length, whole = len(reading), [keys for _ in range(4) for keys in keys_of(reading)]
    for steps in (0, 1, length - 2, length - 1, length, 2 * length + 1):
        loader, found = shardmix.Loader(mix), []
        for epoch in range(4):
            loader.set_epoch(epoch)
            for batch in loader:
                found += keys_of([batch])
                loader.skip(steps if len(found) == 2 else 0)
        assert found == whole[:2] + whole[2 + steps :]


def test_skip_reads_nothing(server, tmp_path):
    index(write_subset(tmp_path, "a", [50, 50]))
    loader = shardmix.Loader(shardmix.Mixer({"a": f"{server.url}/a-{{000..001}}.tar"}, 10, stop="never"))
    server.forget()
    loader.skip(10**9)
    assert (server.requests, loader.state_dict()["next"], loader.stats()["batches"]) == ([], 10**9, 0)


def test_reweight_takes_the_place_of_a_schedule(subsets):
    schedule = [{"step": 5, "weights": {"one": 0}}, {"step": 20, "weights": {"one": 100}}]
    loader = shardmix.Loader(shardmix.Mixer(subsets, 10, stop="never", draws="even", schedule=schedule))
    loader.skip(10)
    loader.reweight({"tiny": "50%"})
    assert Counter(key[:3] for key in flat(itertools.islice(loader, 30))) == {"big": 150, "tin": 150}


def test_other_loaders_and_the_mix_keep_their_weights(subsets):
    mix = shardmix.Mixer(subsets, 10)
    expected, one, other = flat(mix), shardmix.Loader(mix), shardmix.Loader(mix)
    one.reweight({"big": 0})
    assert flat(other) == flat(mix) == expected != flat(one)


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"stop": "once"}, lambda loader: loader.reweight({"big": 2}), "cannot go with stop: once"),
        ({}, lambda loader: loader.reweight({"bigg": 2}), "'bigg', but no such subset. Did you mean 'big'"),
        ({}, lambda loader: loader.reweight({"big": -1}), "reweight.big"),
        ({}, lambda loader: loader.reweight({"big": "96%"}), "100%"),
        ({"stop": "down"}, lambda loader: loader.reweight({"tiny": "99%"}), "an epoch has no steps: subset 'tiny'"),
        ({}, lambda loader: loader.skip(-1), "skip"),
    ],
)
def test_a_refused_change_leaves_all_as_it_was(subsets, settings, change, message):
    mix = shardmix.Mixer(subsets, 2, rank=0, world_size=3, **settings)
    loader = shardmix.Loader(mix)
    batches = iter(loader)
    first, state = keys_of([next(batches)]), json.dumps(loader.state_dict())
    with pytest.raises(shardmix.ConfigError, match=message):
        change(loader)
    assert json.dumps(loader.state_dict()) == state
    assert first + keys_of(batches) == keys_of(mix)


def test_set_weights_points_to_reweight_where_no_epoch_ends(subsets):
    loader = shardmix.Loader(shardmix.Mixer(subsets, stop="never"))
    loader.skip(1)
    with pytest.raises(shardmix.ConfigError, match=r"loader\.reweight"):
        loader.dataset.set_weights({"big": 1})


def test_subsets_that_went_by_their_size_keep_their_proportions(subsets):
    sized = {"big": {"shards": subsets["big"]["shards"], "split_by": "cls"}, "one": subsets["one"]["shards"]}
    sized["tiny"] = subsets["tiny"]["shards"]
    loader, resumed = (
        shardmix.Loader(shardmix.Mixer(sized, 1, batching="per_subset", stop="never", draws="even")) for _ in range(2)
    )
    next(iter(loader))
    loader.reweight({"tiny": "50%"})
    resumed.load_state_dict(loader.state_dict())
    counts = Counter(batch["__subset__"][0] for batch in itertools.islice(resumed, 682))
    assert counts == pytest.approx({"tiny": 341, "one": 41, "big/0": 100, "big/1": 100, "big/2": 100}, abs=3)


@pytest.mark.quick
def test_no_weights_change_nothing_and_an_absurd_skip_is_refused(subsets):
    schedule = [{"step": 1, "ramp": 100, "weights": {"big": 1}}]
    loader = shardmix.Loader(shardmix.Mixer(subsets, 4, stop="never", schedule=schedule))
    loader.skip(3)
    before = loader.state_dict()
    loader.reweight({})
    with pytest.raises(shardmix.ConfigError, match="skip"):
        loader.skip(10**18)
    assert loader.state_dict() == before
    with pytest.raises(shardmix.StateError, match="no subsets"):
        loader.load_state_dict(before | {"subsets": {}}, adapt=True)
