"""Lists, statistics and archives as other tools really write them."""

import bz2
import json
import lzma
import subprocess
import tarfile

import pytest

import shardmix
from shardmix.formats.compression import zstd
from tests.support.data import all_keys, everything, members_of, tar_bytes, warnings_of, write_subset

SUBSTITUTE = {"on_error": "substitute"}


def entries(*numbers):
    return [{"url": f"a-00{number}.tar", "nsamples": 2} for number in numbers]


def test_wids_datasets_inside_the_manifest_and_beside_it(tmp_path):
    write_subset(tmp_path / "d", "a", [2, 2, 2])
    (tmp_path / "d/more.json").write_text(json.dumps({"wids_version": 1, "shardlist": entries(2)}))
    datasets = [{"base": "d", "shardlist": entries(0, 1)}, {"source_url": "d/more.json"}]
    (tmp_path / "all.json").write_text(json.dumps({"wids_version": 1, "datasets": datasets}))
    assert everything(tmp_path / "all.json") == all_keys("a", 6)


@pytest.mark.parametrize(
    ("part", "message"), [({"source_url": "all.json"}, "include each other"), ({"choose": 1}, "choose")]
)
def test_wids_datasets_that_cannot_be_read(tmp_path, part, message):
    (tmp_path / "all.json").write_text(json.dumps({"wids_version": 1, "datasets": [part]}))
    with pytest.raises(shardmix.DataError, match=message):
        everything(tmp_path / "all.json")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.json", '["a-000.tar", "./a-{001..002}.tar"]'),
        ("list.json", json.dumps(entries(0, 1, 2))),
        ("list.txt", "\ufeff# shards\r\na-000.tar \r\n\r\na-001.tar\r\na-002.tar"),
    ],
)
def test_plain_lists(tmp_path, name, text):
    write_subset(tmp_path, "a", [2, 2, 2])
    (tmp_path / name).write_text(text)
    assert everything(tmp_path / name) == all_keys("a", 6)


def test_a_list_runs_no_command(tmp_path):
    (tmp_path / "list.txt").write_text("pipe:cat a.tar")
    with pytest.raises(shardmix.DataError, match="Commands and chains work only in a config"):
        everything(tmp_path / "list.txt")


@pytest.mark.parametrize("keys", [["000_00", "000_01", "001_00"], ["000", "001"]])
def test_video2dataset_counts_videos(tmp_path, keys):
    (tmp_path / "0.tar").write_bytes(tar_bytes([(f"{key}.mp4", b"x") for key in keys]))
    (tmp_path / "0_stats.json").write_text(json.dumps({"count": 2, "successes": 2, "failed_to_subsample": 0}))
    assert everything(tmp_path / "0.tar") == keys


def test_dali_v1_1_has_no_names(tmp_path, server):
    name = "a" * 120  # which needs a header of its own
    write_subset(tmp_path, name, [3])
    with tarfile.open(tmp_path / f"{name}-000.tar") as tar:
        files = [f"{file.name.partition('.')[2]} {file.offset_data} {file.size}" for file in tar]
    (tmp_path / f"{name}-000.idx").write_text("\n".join(["v1.1 3", *map(" ".join, zip(files[::2], files[1::2]))]))
    shards = f"{server.url}/{name}-000.tar"
    assert shardmix.Mixer({"a": shards}).plan()["subsets"][0]["access"] == "seek"
    assert everything(shards) == all_keys(name, 3)


@pytest.mark.parametrize("name", ["x/y/sizes.json", "x/y/a-000_stats.json", "x/y/a-000.idx"])
@pytest.mark.parametrize("text", ['{"name": "unrelated"}', "<html>Sign in</html>"])
def test_counts_that_we_found_and_cannot_use_are_a_warning(tmp_path, name, text):
    shards, keys = write_subset(tmp_path / "x/y", "a", [3]), []
    (tmp_path / name).write_text(text)
    [warning] = warnings_of(lambda: keys.extend(everything(shards)))
    assert (keys, name in warning) == (all_keys("a", 3), True)


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("_info.json", "<html>Sign in</html>", r"_info\.json: line 1"),
        ("info.json", '{"splits": {"train": {"filenames": ["a-0', r"info\.json: line 1"),
        (".nv-meta/.info.json", '{"shard_cou', r"\.info\.json: line 1"),
        (".nv-meta/.info.json", '{"shard_counts": {"x/a-000.tar": 3}}', r"no split\.yaml"),
    ],
)
def test_splits_that_cannot_be_read_are_refused(tmp_path, server, name, text, problem):
    write_subset(tmp_path / "x", "a", [3])
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    for shards in (tmp_path, tmp_path / "x/*.tar", f"{server.url}/x/a-000.tar"):
        for split in (None, "train"):
            with pytest.raises(shardmix.ConfigError, match=f"{problem}.*split: all"):
                everything(shards, split=split)
        assert everything(shards, split="all") == all_keys("a", 3)


def test_a_whole_file_without_splits_hides_none(tmp_path):
    shards = write_subset(tmp_path, "a", [3])
    (tmp_path / "_info.json").write_text('{"name": "unrelated"}')
    with pytest.warns(shardmix.ShardmixWarning, match="may take longer"):
        assert everything(shards) == all_keys("a", 3)


def test_a_page_for_every_missing_file_hides_no_splits(tmp_path, server):
    write_subset(tmp_path, "a", [3])
    for name in ("_info.json", "_info.json.absent"):
        (tmp_path / name).write_text("<html>Not found</html>")
    with pytest.warns(shardmix.ShardmixWarning, match="may take longer"):
        assert everything(f"{server.url}/a-000.tar") == all_keys("a", 3)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("split_parts: [", "line"),
        ("exclude: []", "invalid Energon split file: `split_parts` is missing"),
        ("split_parts: {train: a-000.tar}", "invalid Energon split file: the split `train` must be a list"),
        ("split_parts: {}\nexclude: a-000.tar", "invalid Energon split file: `exclude` must be a list"),
    ],
)
def test_a_damaged_split_file_lets_no_validation_data_in(tmp_path, text, problem):
    shards = write_subset(tmp_path, "a", [2])
    (tmp_path / ".nv-meta").mkdir()
    (tmp_path / ".nv-meta/.info.json").write_text('{"shard_counts": {"a-000.tar": 2}}')
    (tmp_path / ".nv-meta/split.yaml").write_text(text)
    with pytest.raises(shardmix.DataError, match=rf"split\.yaml: {problem}"):
        everything(shards)


HALVES = [tar_bytes(members_of("a", numbers)) for numbers in (range(3), range(3, 6))]
COMPRESSORS = pytest.mark.parametrize(
    "compress", [lzma.compress, bz2.compress, zstd.compress], ids=["xz", "bz2", "zstd"]
)


@COMPRESSORS
def test_zeros_between_and_after_compressed_streams(tmp_path, compress):
    (tmp_path / "a.tar").write_bytes((compress(HALVES[0]) + bytes(8) + compress(HALVES[1])).ljust(10240, b"\0"))
    assert everything(tmp_path / "a.tar") == all_keys("a", 6)


@COMPRESSORS
def test_a_damaged_second_stream_is_not_taken_for_the_end(tmp_path, compress):
    (tmp_path / "a.tar").write_bytes(compress(HALVES[0]) + b"?" + compress(HALVES[1])[1:])
    with pytest.raises(shardmix.DataError, match="corrupt"):
        everything(tmp_path / "a.tar")


def test_zstd_with_the_longest_window(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    (tmp_path / "a.tar.zst").write_bytes(compressor.compress(HALVES[0]) + compressor.flush())
    assert everything(tmp_path / "a.tar.zst") == all_keys("a", 3)


@pytest.mark.parametrize("factor", [1, 20, 64, 126, 2048])
def test_blocking_factors(tmp_path, factor):
    (tmp_path / "k.cls").write_bytes(b"1")
    subprocess.run(["tar", "-b", str(factor), "-cf", "a.tar", "k.cls"], cwd=tmp_path, check=True)
    assert everything(tmp_path / "a.tar") == ["k"]


@pytest.mark.parametrize("access", ["seek", "sequential"])
@pytest.mark.parametrize("zeros", [0, 512])
def test_a_missing_end_marker_is_accepted_by_the_setting_that_the_error_names(tmp_path, access, zeros):
    whole = tar_bytes([("a.bin", b"x"), ("b.bin", b"x" * 2**19)]).rstrip(b"\0")
    (tmp_path / "a.tar").write_bytes(whole + bytes(zeros))
    (tmp_path / "cut.tar").write_bytes(whole[:-512])
    lenient = {"limits": {"require_end_marker": False}}
    with pytest.raises(shardmix.DataError, match="require_end_marker: false"):
        everything(tmp_path / "a.tar", access=access)
    assert everything(tmp_path / "a.tar", lenient, access=access) == ["a", "b"]
    with pytest.raises(shardmix.DataError, match="cut off"):
        everything(tmp_path / "cut.tar", lenient, access=access)


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_a_repeated_sample_costs_only_itself(tmp_path, access):
    (tmp_path / "a.tar").write_bytes(tar_bytes([member for n in (0, 1, 1, 2, 3) for member in members_of("a", [n])]))
    with pytest.warns(shardmix.ShardmixWarning, match="'a_00001' has the field 'cls' twice"):
        assert everything(tmp_path / "a.tar", SUBSTITUTE, access=access) == all_keys("a", 4)
    with pytest.raises(shardmix.DataError, match="twice"):
        everything(tmp_path / "a.tar", access=access)
