"""Counts and offsets that other tools left beside the shards."""

import itertools
import json
import tarfile

import numpy as np
import pytest

import shardmix
from tests.support.data import all_keys, everything, flat, index, write_subset

pytestmark = pytest.mark.quick

COUNTS = {"a-000.tar": 30, "a-001.tar": 12}
NO_INDEXING = {"limits": {"auto_index_bytes": 1}}


def samples_in(path):
    with tarfile.open(path) as archive:
        return [list(own) for _, own in itertools.groupby(archive, lambda member: member.name.split(".")[0])]


def energon_offsets(path):
    samples = samples_in(path)
    end = samples[-1][-1].offset_data + 512
    return np.array([own[0].offset for own in samples] + [end], "<u8").tobytes()


def dali_offsets(path):
    lines = [" ".join(f"{m.name[-3:]} {m.offset_data} {m.size} {m.name}" for m in own) for own in samples_in(path)]
    return "\n".join([f"v1.2 {len(lines)}", *lines, ""]).encode()


def sidecars(kind, root, counts=COUNTS):
    """The files of one tool, for shards in root/d."""
    paths = {f"d/{name}": count for name, count in counts.items()}
    split = {"filenames": list(paths), "shard_lengths": list(paths.values())}
    parts = {".nv-meta/split.yaml": {"split_parts": {"train": list(paths)}}}
    return {
        "img2dataset": lambda: {p[:-4] + "_stats.json": {"count": n + 7, "successes": n} for p, n in paths.items()},
        "open_clip": lambda: {"d/sizes.json": {name: str(count) for name, count in counts.items()}},
        "timm": lambda: {"_info.json": {"splits": {"train": split}}},
        "wids": lambda: {"d/shardindex.json": {"shardlist": [{"url": n, "nsamples": c} for n, c in counts.items()]}},
        "energon": lambda: {".nv-meta/.info.yaml": {"shard_counts": paths}} | parts,
        "energon offsets": lambda: {".nv-meta/.info.json": {"shard_counts": paths}} | parts
        | {f"{path}.idx": energon_offsets(root / path) for path in paths},
        "dali": lambda: {path[:-4] + ".idx": dali_offsets(root / path) for path in paths},
    }[kind]()  # fmt: skip


def write(root, files, encoding="utf-8"):
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode(encoding))


@pytest.fixture(autouse=True)
def shards(tmp_path):
    return write_subset(tmp_path / "d", "a", list(COUNTS.values())).removeprefix(str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["img2dataset", "open_clip", "timm", "wids", "energon", "energon offsets", "dali"])
def test_no_preparation_is_needed(server, tmp_path, shards, kind, encoding):
    write(tmp_path, sidecars(kind, tmp_path), encoding)
    mix = shardmix.Mixer({"a": server.url + shards}, 8, stop="once", **NO_INDEXING)
    assert all(length <= 512 and path.endswith("000.tar") for path, _, length in server.shard_log())
    assert mix.plan()["subsets"][0]["access"] == ("seek" if kind in ("energon offsets", "dali") else "sequential")
    assert sorted(flat(mix)) == everything(f"{tmp_path}{shards}") == all_keys("a", 42)
    assert everything(server.url + shards, access="seek", fields=["txt"]) == all_keys("a", 42)


def test_a_manifest_is_trusted_without_touching_its_shards(server, tmp_path):
    listed = [{"url": f"a-{number:03}.tar", "nsamples": 30} for number in range(1000)]
    write(tmp_path, {"lists/any name.json": {"base": "../d", "shardlist": listed}})
    mix = shardmix.Mixer({"a": server.url + "/lists/any name.json"}, 30, shuffle=False)
    assert len(mix) == 1000
    assert len(server.log) < 5
    assert next(iter(mix))["__key__"] == all_keys("a", 30)


@pytest.mark.parametrize("access", ["seek", "sequential"])
@pytest.mark.parametrize("claimed", [10, 14])
def test_a_wrong_count_is_an_error_or_is_counted(tmp_path, shards, claimed, access):
    write(tmp_path, sidecars("open_clip", tmp_path, COUNTS | {"a-001.tar": claimed}))
    with pytest.raises(shardmix.DataError, match=rf"a-001\.tar: it holds 12 samples, but .*sizes\.json says {claimed}"):
        everything(f"{tmp_path}{shards}", access=access)
    subset = shardmix.Subset(f"{tmp_path}{shards}", access=access)
    loader = shardmix.Loader(shardmix.Mixer({"a": subset}, 4, stop="once", on_error="substitute"), num_workers=2)
    with pytest.warns(shardmix.ShardmixWarning, match="it holds 12 samples"):
        real = [key for batch in loader for key, pad in zip(batch["__key__"], batch["__pad__"]) if not pad]
    assert sorted(real) == all_keys("a", 30 + min(12, claimed))
    assert (loader.stats()["substitutions"], loader.stats()["damaged_shards"]) == (max(0, claimed - 12), 1)


def test_energons_splits_and_excludes_keep_data_out(server, tmp_path, shards):
    write_subset(tmp_path / "d", "v", [5, 5])
    split = "split_parts:\n  train: ['d/a-{000..001}.tar']\n  val: [d/v-000.tar, d/v-001.tar]\n  test: []\n"
    split += "exclude: [d/v-001.tar, d/a-001.tar/a_00033]\n"
    counts = COUNTS | {"v-000.tar": 5, "v-001.tar": 5}
    write(tmp_path, sidecars("energon offsets", tmp_path, counts) | {".nv-meta/split.yaml": split.encode()})
    train = [key for key in all_keys("a", 42) if key != "a_00033"]
    index(tmp_path / "d/*.tar")
    for whole in (tmp_path, tmp_path / "d/*.tar", tmp_path / ".nv-meta/.info.json", server.url + "/d/*.tar"):
        assert everything(whole) == train
    by_text = shardmix.Mixer({"a": shardmix.Subset(tmp_path, key="txt")}, 64, stop="once", shuffle=False)
    assert [batch["__key__"] for batch in by_text] == [[f"text of {key}" for key in train]]
    one_by_one = server.url + "/d/{a,v}-{000..001}.tar?download=true"
    with pytest.raises(shardmix.ConfigError, match=r"v-000\.tar is among the shards, but .* split: train"):
        everything(one_by_one)
    assert everything(one_by_one, split="train") == train
    assert everything(f"{tmp_path}{shards}") == everything(tmp_path, split="train") == train
    assert everything(tmp_path, split="val") == everything(tmp_path / "d/v-*") == all_keys("v", 5)
    with pytest.raises(shardmix.ConfigError, match=r"no split 'valid'.*'val'"):
        everything(tmp_path, split="valid")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d/sizes.json", b'{"a-000.tar": 30, "a-000.tar": 3}', r"duplicate key 'a-000\.tar'"),
        ("d/sizes.json", b'{"a-000.tar": "1,000"}', r"a-000\.tar: '1,000' is ambiguous"),
        ("d/sizes.json", b'{"a-000.tar": -1}', "not a count"),
        ("d/sizes.json", b'{"a-000.tar": 30,\n', "line 2"),
        ("d/a-000_stats.json", b'{"count": 3}', "'successes' is missing"),
        ("d/a-000.idx", b"v1.2 2\ncls 512 1 a.cls\n", "promises 2 samples"),
        ("d/a-000.tar.idx", b"12345", "cut off"),
        ("d/shardindex.json", b'{"shardlist": [3]}', "invalid wids manifest: each shard must be a mapping"),
        ("d/shardindex.json", b'{"shardlist": 3}', "invalid wids manifest: `shardlist` must be a list"),
        ("d/shardindex.json", b'{"shardlist": [{"url": "a-000.tar"}]}', "a shard has no `nsamples`"),
        ("d/shardindex.json", b'{"shardlist": [{"url": 1, "nsamples": 1}]}', "name of each shard must be a string"),
    ],
)
def test_a_bad_sidecar_is_named(tmp_path, shards, name, content, message):
    write(tmp_path, {name: content})
    with pytest.warns(shardmix.ShardmixWarning, match=f"{name}: .*{message}"):
        assert everything(f"{tmp_path}{shards}") == all_keys("a", 42)
    if name.endswith(("sizes.json", "shardindex.json")):
        with pytest.raises(shardmix.DataError, match=f"{name}: .*{message}"):
            everything(tmp_path / name)


def test_another_tools_info_file_is_left_alone(tmp_path, shards):
    write(tmp_path, {"info.json": {"splits": {"train": 0.9}}, "d/info.json": b"not even JSON"})
    assert everything(f"{tmp_path}{shards}") == all_keys("a", 42)


def test_sidecars_that_cover_too_little_lose_no_sample_in_silence(tmp_path, shards):
    first, second = (tmp_path / "d" / name for name in COUNTS)
    write(tmp_path, {"d/sizes.json": COUNTS | {"a-001.tar": 0}})
    with pytest.raises(shardmix.DataError, match=r"a-001\.tar: it holds samples, but its count is 0"):
        everything(f"{tmp_path}{shards}")
    write(tmp_path, {"d/sizes.json": COUNTS, "d/a-000.tar.idx": energon_offsets(first)})
    first.write_bytes(first.read_bytes() + second.read_bytes())
    with pytest.raises(shardmix.DataError, match="holds 42 samples, but its sidecar says 30"):
        everything(first)


def test_an_http_manifest_may_name_paths_from_the_servers_root(server, tmp_path):
    write(tmp_path, {"list.json": {"shardlist": [{"url": "/d/a-000.tar", "nsamples": 30}]}})
    assert everything(server.url + "/list.json") == all_keys("a", 30)
