"""Batches by length, and the values of a split that share their reads."""

import io
import json
from collections import Counter

import numpy as np
import pytest
import soundfile

import shardmix
from tests.support.data import all_keys, flat, index, warnings_of, write_config, write_subset
from tests.support.resume import check_resume, global_epoch, loaders, steps
from tests.support.rows import write_file, write_rows

SECONDS = np.random.default_rng(0).lognormal(2, 0.6, 40_000).round(2)
BY_LENGTH = {"batching": "by_length", "length": "duration", "batch_budget": 150}


def clips(folder, name, counts, kind="jsonl"):
    return {
        "shards": write_rows(folder, name, counts, kind, lambda key, n: {"id": key, "duration": SECONDS[n]}),
        "key": "id",
    }


def real(batches):
    return [batch for batch in batches if not any(batch.get("__pad__", ()))]


@pytest.mark.parametrize(("kind", "window", "world"), [("jsonl", None, 1), ("jsonl.gz", 900, 3), ("parquet", 900, 2)])
def test_a_pass_gives_each_sample_once_within_the_budget(kind, window, world, tmp_path):
    subsets = {"a": clips(tmp_path, "a", [3000, 0, 2000], kind), "b": clips(tmp_path, "b", [7], kind)}
    ranks = loaders(subsets, world, stop="once", shuffle_window=window, **BY_LENGTH)
    first, second = real(global_epoch(ranks)), real(global_epoch(ranks))
    assert sorted(flat(first)) == sorted(flat(second)) == all_keys("a", 5000) + all_keys("b", 7)
    assert all(len(set(b["__subset__"])) == 1 and len(b["id"]) * max(b["duration"]) <= 150 for b in first)
    padding = 1 - sum(sum(b["duration"]) for b in first) / sum(len(b["id"]) * max(b["duration"]) for b in first)
    row = ranks[0].dataset.plan()["subsets"][0]
    assert padding < 0.1 and row["padding"] == pytest.approx(padding, abs=0.01)
    assert (row["size"], row["length"], len(row["buckets"])) == (5000, pytest.approx(SECONDS[:5000].sum()), 16)
    again = {frozenset(batch["id"]) for batch in first} & {frozenset(batch["id"]) for batch in second}
    assert len(again) < len(first) / 10


@pytest.mark.parametrize("count", [1200, 40_000], ids=["shuffled whole", "sliced"])
def test_ranks_get_the_same_bucket_also_after_a_reweight_and_in_later_passes(count, tmp_path):
    subsets = {"a": clips(tmp_path, "a", [count]), "b": clips(tmp_path, "b", [count])}
    ranks = loaders(subsets, 3, stop="never", buckets=[4, 7, 10, 15], **BY_LENGTH | {"batch_budget": count / 20 + 60})
    edges, same, seen = np.array([4, 7, 10, 15]), [], Counter()
    for step, (batches, _) in zip(range(200), steps(ranks)):
        same.append(len({(b["__subset__"][0], edges.searchsorted(max(b["duration"]))) for b in batches}) == 1)
        seen.update(flat(batches))
        for loader in ranks if step == 20 else ():
            loader.reweight({"a": 2})
    assert np.mean(same[:20]) >= 0.8 and np.mean(same[20:]) >= 0.85
    assert all(np.ptp([seen[key] for key in all_keys(name, count)]) <= 1 and seen[f"{name}_00000"] for name in "ab")


def test_batches_by_length_resume(tmp_path):
    subsets = {"a": clips(tmp_path, "a", [700, 500], "parquet"), "b": clips(tmp_path, "b", [90])}
    check_resume(subsets, shuffle_window=400, buckets=4, **BY_LENGTH | {"batch_budget": 400})
    two = loaders(subsets, 2, **BY_LENGTH)
    _, state = next(steps(two))
    rest = global_epoch(two)
    with pytest.warns(shardmix.ShardmixWarning, match="so these 3 get different subsets or buckets.*adapt=True"):
        three = loaders(subsets, 3, state=state, **BY_LENGTH)
    assert global_epoch(three)[: len(rest)] == rest
    for loader in three:
        loader.load_state_dict(state, adapt=True)
    assert all(len({batch["__subset__"][0] for batch in batches}) == 1 for batches, _ in steps(three))


def test_a_state_that_was_saved_after_a_reweight_goes_on_with_the_same_batches(tmp_path):
    subsets = {"a": clips(tmp_path, "a", [6000]), "b": clips(tmp_path, "b", [300])}
    ranks = loaders(subsets, 2, **BY_LENGTH)
    for step, (_, state) in zip(range(12), steps(ranks)):  # noqa: B007
        for loader in ranks if step == 6 else ():
            loader.reweight({"b": 3})
    assert global_epoch(loaders(subsets, 2, state=state, **BY_LENGTH)) == global_epoch(ranks)


@pytest.mark.quick
def test_samples_that_do_not_fit_and_buckets_that_are_empty(tmp_path):
    lengths = [0, 1, 1, 5, None, 30, 200]
    path = write_file(tmp_path / "a.jsonl", [{"duration": length} for length in lengths])
    with pytest.raises(shardmix.DataError, match=r"sample 'a.jsonl:6': its length is 200, above batch_budget \(150\)"):
        shardmix.Mixer({"a": path}, **BY_LENGTH)
    settings = BY_LENGTH | {"too_long": "drop", "buckets": [2, 3, 4, 20], "stop": "once"}
    with pytest.raises(shardmix.DataError, match=r"'a.jsonl:4': it has no usable value.*1 of 7.*no_length: drop"):
        shardmix.Mixer({"a": path}, **settings)
    settings["no_length"] = "drop"
    lacking, dropped = warnings_of(lambda: shardmix.Mixer({"a": path}, **settings))
    assert "1 of 7 samples have no usable value for duration" in lacking and "1 of 7 samples are left out" in dropped
    with pytest.warns(shardmix.ShardmixWarning):
        mix, capped = (shardmix.Mixer({"a": path}, size, **settings) for size in (None, 2))
    assert sorted(sorted(batch["duration"].tolist()) for batch in mix) == [[0, 1, 1], [5], [30]]
    assert (mix.plan()["subsets"][0]["dropped"], len(capped)) == (1, 4)


def test_lists_are_padded_and_the_plan_knows_what_drop_last_leaves(tmp_path):
    path = write_file(tmp_path / "a.jsonl", [{"ids": [7] * length} for length in (0, 2, 2, 1, 2)])
    settings = {"batching": "by_length", "length": "ids", "batch_budget": 8, "buckets": 1, "pad": True}
    mix = shardmix.Mixer({"a": path}, shuffle=False, drop_last=True, **settings)
    [batch], [row] = mix, mix.plan()["subsets"]
    assert (batch["ids"].tolist(), batch["ids_lengths"].tolist()) == ([[0, 0], [7, 7], [7, 7], [7, 0]], [0, 2, 2, 1])
    assert (row["coverage"], row["repeats"], row["length_per_epoch"]) == pytest.approx((0.8, 0.8, 0.8 * 7))


def test_lengths_come_from_headers_and_from_joins(tmp_path):
    def fields(key, number):
        sound, array = io.BytesIO(), io.BytesIO()
        soundfile.write(sound, np.zeros(800 * (1 + number % 2)), 8000, format="FLAC")
        np.save(array, np.zeros((3 + number % 2, 2)))
        return {"flac": sound.getvalue(), "npy": array.getvalue()}

    join = {
        "m": {
            "shards": write_rows(tmp_path, "a", [8], "parquet", lambda key, n: {"k": key, "ids": [0] * (5 + n % 2)}),
            "key": "k",
        }
    }
    own = {
        "shards": write_subset(tmp_path, "a", [8], fields),
        "join": join,
        "fields": {"sound": "wav;flac", "npy": "npy"},
    }
    for length, longest in [("sound", [0.1, 0.2]), ("npy", [3, 4]), ("m.ids", [5, 6])]:
        settings = {"batching": "by_length", "length": length, "batch_budget": 24, "decode": {"sound": "audio"}}
        index(write_config(tmp_path / "mix.json", subsets={"a": own}, **settings))
        mix = shardmix.Mixer({"a": own}, **settings)
        assert [bucket["longest"] for bucket in mix.plan()["subsets"][0]["buckets"]] == longest
        assert sorted(batch["sound"].shape for batch in mix) == [(4, 800), (4, 1600)]


def test_a_substitute_is_of_the_same_bucket(tmp_path):
    def refuse(sample):
        if sample["id"].endswith("7"):
            raise shardmix.BadSample("no")
        return sample

    with pytest.warns(shardmix.ShardmixWarning):
        batches = list(
            shardmix.Mixer({"a": clips(tmp_path, "a", [300])}, transform=refuse, on_error="substitute", **BY_LENGTH)
        )
    assert sum(int(batch["__substituted__"].sum()) for batch in batches) == 30
    assert all(len(batch["id"]) * batch["duration"].max() <= 150 for batch in batches)


def test_a_split_by_a_continuous_value_points_here(tmp_path):
    own = clips(tmp_path, "a", [200]) | {"split_by": "duration"}
    assert "set batching: by_length" in warnings_of(lambda: shardmix.Mixer({"a": own}, stop="once"))[0]
    with pytest.raises(shardmix.ConfigError, match="subset 'a' needs length"):
        shardmix.Mixer({"a": own["shards"]}, batching="by_length", batch_budget=5)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Nine buckets of unequal sizes."""
    folder, shapes = tmp_path_factory.mktemp("photos"), np.random.default_rng(0).normal(0, 0.35, 6000)

    def fields(key, number):
        size = {"height": 100, "width": round(100 * np.exp(shapes[number]))}
        return {"json": json.dumps(size).encode(), "bin": bytes(3000)}

    index(write_subset(folder, "a", [500] * 12, fields), value=["json.height", "json.width"])
    return folder


def aspect(root, **subset):
    return {
        "a": {
            "shards": f"{root}/a-{{000..011}}.tar",
            "split_by": "aspect",
            "aspect": {"size_from": ["json.height", "json.width"]},
            **subset,
        }
    }


PER_SUBSET = {"batching": "per_subset", "batch_size": 8, "shuffle_window": 1000}


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_buckets_share_their_reads(access, photos, server):
    server.root = photos
    mix = shardmix.Mixer(aspect(server.url, access=access), **PER_SUBSET)
    apart = shardmix.Mixer(aspect(photos, share_reads=False), **PER_SUBSET)
    server.forget()
    batches = list(mix)
    assert server.bytes_sent(".tar") < 1.5 * sum(path.stat().st_size for path in photos.glob("*.tar"))
    assert len(server.shard_log()) < 400
    assert sorted(flat(batches)) == all_keys("a", 6000) and len(batches) == len(apart)
    assert all(len(set(batch["__subset__"])) == 1 for batch in batches)
    sizes = {row["name"]: row["size"] for row in apart.plan()["subsets"]}
    assert Counter(name for batch in batches for name in batch["__subset__"]) == sizes
    assert {row["name"]: row["samples_per_epoch"] for row in mix.plan()["subsets"]} == sizes
    assert [value.name for value in mix.core.mixture.subsets[0].shown] == sorted(sizes)  # as on every other rank


@pytest.mark.parametrize("adapt", [False, True])
def test_a_state_keeps_its_order_wherever_the_shards_are(adapt, photos, server):
    server.root = photos
    for before, after in [(photos, server.url), (server.url, photos)]:
        [first], [second] = loaders(aspect(before), 1, **PER_SUBSET), loaders(aspect(after), 1, **PER_SUBSET)
        next(iter(first))
        state = first.state_dict()
        assert state["subsets"].keys() == second.state_dict()["subsets"].keys()
        second.load_state_dict(state, adapt=adapt)
        assert flat(b for _, b in zip(range(5), second)) == flat(b for _, b in zip(range(5), first))
        assert second.state_dict() == first.state_dict()


def test_buckets_with_weights_of_their_own_stay_apart(photos, server, tmp_path):
    server.root = photos
    subsets = aspect(server.url) | {"b": write_subset(tmp_path, "b", [500])}
    [loader] = loaders(subsets, 1, **PER_SUBSET)
    keys = flat(batch for _, batch in zip(range(20), loader))
    with pytest.raises(shardmix.ConfigError, match="share_reads: false"):
        loader.reweight({"a/1:1": 5})
    for weights in ({"a": 0}, {"a": 3}):
        loader.reweight(weights)
        [resumed] = loaders(subsets, 1, state=loader.state_dict(), **PER_SUBSET)
        found = flat(batch for _, batch in zip(range(10), loader))
        assert found == flat(batch for _, batch in zip(range(10), resumed))
        keys += found
    assert len(set(keys)) == len(keys)
    [apart] = loaders(aspect(server.url, share_reads=False), 1, **PER_SUBSET)
    apart.reweight({"a/1:1": "99.99%"})
    assert {batch["__subset__"][0] for _, batch in zip(range(5), apart)} == {"a/1:1"}
    mix = shardmix.Mixer(aspect(server.url), **PER_SUBSET)
    mix.set_weights({"a/1:1": "99.99%"})
    assert {batch["__subset__"][0] for _, batch in zip(range(5), mix)} == {"a/1:1"}
