"""The values in files' headers, and a tar's key from a stored value."""

import json

import numpy as np
import pytest
from PIL import Image

import shardmix
from shardmix.cli.check_jobs import check_jobs
from shardmix.config.files import load
from shardmix.report.check import check_shard
from tests.support.data import everything, image_bytes, index, write_config, write_subset
from tests.support.media import encoded, sound_file, tone, video_of
from tests.support.rows import samples_of, write_file, write_rows


def turned_jpeg(height, width):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image_bytes(width, height, "JPEG", exif=exif)


def values_at(shards, path):
    mix = shardmix.Mixer({"s": shardmix.Subset(shards, split_by=path)}, stop="once")
    by_key = {sample["__key__"]: float(sample["__subset__"].removeprefix("s/")) for sample in mix.samples()}
    return [by_key[key] for key in sorted(by_key)]


def in_each_format(folder, files):
    yield write_subset(folder, "a", [len(files)], lambda key, number: {"file": files[number]})
    yield write_file(folder / "a.parquet", [{"file": file} for file in files])
    yield write_file(folder / "b.parquet", [{"file": {"bytes": file, "path": "x"}} for file in files])


def test_sides_are_upright(tmp_path):
    frames = [np.zeros((32, 48, 3), np.uint8)] * 2
    files = [image_bytes(3, 5), turned_jpeg(16, 8), video_of(frames), video_of(frames, rotation=90)]
    for shards in in_each_format(tmp_path, files):
        assert values_at(shards, "file.height") == [3, 16, 32, 48]
        assert values_at(shards, "file.width") == [5, 8, 48, 32]


def test_seconds_of_sounds_and_videos(tmp_path):
    frames = [np.zeros((16, 16, 3), np.uint8)] * 7
    files = [sound_file(np.zeros(4000), 8000), sound_file(tone(0.25, 8000), 8000, "FLAC")]
    files += [encoded(tone(1, 16000), 16000, "mp3", "libmp3lame")]
    files += [video_of(frames, container) for container in ("mp4", "matroska", "avi")]
    for shards in in_each_format(tmp_path, files):
        assert values_at(shards, "file.seconds") == pytest.approx([0.5, 0.25, 1, 0.7, 0.7, 0.7], abs=0.001)
        subset = shardmix.Subset(shards, length="file.seconds")
        mix = shardmix.Mixer({"a": subset}, stop="once", batching="by_length", batch_budget=9)
        assert mix.plan()["subsets"][0]["length"] == pytest.approx(3.85, abs=0.01)


def test_the_same_paths_still_look_inside_json_and_structs(tmp_path):
    tar = write_subset(tmp_path, "a", [1], lambda key, number: {"json": b'{"height": 7}', "meta": b'{"height": 8}'})
    assert values_at(tar, "json.height") + values_at(tar, "meta.height") == [7, 8]
    table = write_file(tmp_path / "a.parquet", [{"image": {"height": 9}, "meta": b'{"height": 10}'}])
    assert values_at(table, "image.height") + values_at(table, "meta.height") == [9, 10]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_list_at_such_a_path_is_still_a_length_and_a_count(tmp_path, kind):
    shards = write_rows(tmp_path, "a", [3], kind, lambda key, number: {"words": {"seconds": [0.5] * (1 + number)}})
    settings = {"stop": "once", "shuffle": False, "collate": list}
    [[row]] = shardmix.Mixer({"a": shards}, 1, pack={"length": 6, "by": "words.seconds"}, **settings)
    assert sorted(len(sample["words"]["seconds"]) for sample in row) == [1, 2, 3]
    [entries] = shardmix.Mixer({"a": shardmix.Subset(shards, expand="words.seconds")}, 6, **settings)
    assert [entry["__entry__"] for entry in entries] == [0, 0, 1, 0, 1, 2]


def test_a_path_may_have_a_choice_for_each_kind_of_file(tmp_path):
    pictures = [{"png": image_bytes(3, 2)}, {"jpg": image_bytes(4, 2, "JPEG")}]
    shards = write_subset(tmp_path, "a", [2], lambda key, number: pictures[number])
    assert values_at(shards, "jpg.height;png.height") == [3, 4]
    [batch] = shardmix.Mixer({"a": shards}, stop="once", pack={"length": 7, "by": "jpg.height;png.height"})
    assert len(batch["__key__"][0]) == 2


def test_a_corrupt_header_is_named(tmp_path):
    shards = write_subset(tmp_path, "a", [2], lambda key, number: {"png": b"junk" if number else image_bytes(2, 2)})
    with pytest.raises(shardmix.DataError, match=r"sample 'a_00001', png.width: it is corrupt"):
        everything(shards, where={"png.width": 2})


def with_id(key, number):
    return {"cls": b"%d" % number, "meta.json": json.dumps({"Id": {"n": 100 + number}}).encode()}


@pytest.mark.parametrize("fields", [None, ["cls"], ["cls", "meta.json"]])
@pytest.mark.parametrize("reading", ["local", "remote", "sequential"])
def test_a_stored_value_is_a_tars_key_in_batches_selections_and_joins(reading, fields, tmp_path, server):
    shards = write_subset(tmp_path, "a", [5, 4], with_id)
    partners = write_file(tmp_path / "b.parquet", [{"id": 100 + number, "n": number} for number in range(8, -1, -1)])
    settings = {
        "key": "meta.json.Id.n",
        "access": "sequential" if reading == "sequential" else "seek",
        "fields": fields and [*fields, "b.n"],
        "where": {"__key__": {"not_in": [103]}},
        "join": {"b": {"shards": partners, "key": "id"}},
    }
    if reading == "remote":
        index(write_config(tmp_path / "mix.json", subsets={"a": {"shards": shards, **settings}}))
        shards = shards.replace(str(tmp_path), server.url)
    samples = samples_of(shards, **settings)
    found = [(sample["__key__"], int(sample["cls"]), sample["b.n"]) for sample in samples]
    assert found == [(str(100 + number), number, number) for number in range(9) if number != 3]
    assert ("meta.json" in samples[0]) == (fields != ["cls"])


def test_a_sample_of_a_tar_that_lacks_its_key_is_corrupt(tmp_path):
    shards = write_subset(tmp_path, "a", [3], lambda key, number: {"json": b"{}" if number == 2 else b'{"id": 1}'})
    with pytest.raises(shardmix.DataError, match=r"sample 'a_00002' has no key in 'json\.id'"):
        everything(shards, key="json.id")
    config = write_config(tmp_path / "mix.json", subsets={"a": {"shards": shards, "key": "json.id"}})
    [job], _ = check_jobs(load(config), decode=True)
    assert check_shard(job).problems == ["sample 'a_00002': it has no key in 'json.id'"]
    with pytest.raises(shardmix.ConfigError, match="key is 'id', but the samples have json"):
        everything(shards, key="id")
