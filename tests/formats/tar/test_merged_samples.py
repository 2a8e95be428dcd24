"""A key ends at the first dot of a name, so dots may merge samples. Samples with real parts must still be read."""

import gzip
import json

import pytest

import shardmix
from shardmix.cli.check import command as check_command
from shardmix.formats.merging import FieldCensus
from tests.catalog.test_sidecars import energon_offsets
from tests.support.data import everything, index, tar_bytes

PLAIN = " ".join(f"p{number}.jpg" for number in range(40))
DATED = "photo.2021.05.01.jpg photo.2021.05.02.jpg"
REFUSAL = r"1\.tar.*photo\.2021\.05\.01\.jpg.*first dot.*multipart_fields: true"


def each(keys, fields):
    return " ".join(f"{key}.{field}" for key in keys for field in fields)


def frames(count):
    return [f"{number}.jpg" for number in range(count)]


def write(path, names, pack=bytes):
    path.write_bytes(pack(tar_bytes([(name, b"x") for name in names.split()])))


@pytest.mark.parametrize(
    ("names", "is_merged"),
    [
        ("img.001.jpg img.002.jpg", True),
        (each("ab", ["1.jpg", "1.txt", "2.jpg", "2.txt"]), True),
        ("0.jpg St.Louis.jpg St.Paul.jpg", True),
        (each(["cat", "dog"], frames(30)), True),
        (f"{PLAIN} {DATED}", True),
        (each("ab", ["05.01.jpg", "05.02.jpg"]), True),
        (f"{PLAIN} a.1.jpg a.2.jpg b.1.jpg b.2.jpg", True),
        (f"{PLAIN} a.jpg a.1.jpg a.2.jpg", True),
        (f"{PLAIN} a.1.jpg a.2.png", True),
        ("a.jpg a.txt b.jpg b.txt b.v2.jpg b.v2.txt", True),
        ("a.rf.3fa.jpg a.rf.9c1.jpg b.rf.77e.jpg b.rf.d02.jpg", True),
        ("17.033.jpg 17.420.jpg 17.911.jpg 18.033.jpg 18.506.jpg 18.777.jpg", True),
        (each("ab", ["cam0.jpg", "cam0.json", "cam1.jpg", "cam1.json"]), False),
        (each("ab", ["left.jpg", "right.jpg"]), False),
        (each("ab", ["left.jpg", "right.jpg"]) + " c.left.jpg c.right.jpg c.x.jpg c.y.jpg", False),
        (each("ab", frames(2)), False),
        (each("ab", ["0.0.jpg", "0.1.jpg", "1.0.jpg", "1.1.jpg"]), False),
        (each("abcdefgh", frames(32)), False),
        (each("ab", frames(2)) + " " + each("c", frames(9)), False),
        (each("a", ["json", *frames(100)]), False),
        ("a.jpg a.json b.0.jpg b.1.jpg b.json", False),
        ("a.jpg a.depth.png a.seg.png", False),
        ("a.depth.png a.seg.png", False),
        (f"{PLAIN} a.jpg a.mask.jpg a.thumb.jpg", False),
        (f"{PLAIN} a.nii.gz a.seg.nii.gz", False),
        (f"{PLAIN} alone.2021.05.jpg", False),
    ],
)
def test_which_names_look_merged(names, is_merged):
    samples, census = {}, FieldCensus()
    for name in names.split():
        key, _, field = name.partition(".")
        samples.setdefault(key, []).append(field)
    for key, fields in samples.items():
        census.add(key, fields)
    assert bool(census.merged()) == is_merged


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("fields", [None, {"image": "jpg"}])
def test_a_late_merge_is_refused_when_the_mix_is_built(tmp_path, pack, fields):
    write(tmp_path / "0.tar", PLAIN, pack)
    write(tmp_path / "1.tar", f"{PLAIN} {DATED}", pack)
    for rank in range(2):
        with pytest.raises(shardmix.ConfigError, match=REFUSAL):
            shardmix.Mixer({"s": shardmix.Subset(tmp_path, fields=fields)}, rank=rank, world_size=2)
    assert len(everything(tmp_path, multipart_fields=True)) == 81


@pytest.mark.parametrize("way", ["sequential", "seek", "energon"])
def test_shards_with_only_counts_are_refused_as_they_are_read(tmp_path, server, way):
    write(tmp_path / "0.tar", f"{PLAIN} z.jpg")
    write(tmp_path / "1.tar", f"{PLAIN} {DATED}")
    if way == "energon":
        for path in list(tmp_path.glob("*.tar")):
            path.with_suffix(".tar.idx").write_bytes(energon_offsets(path))
    settings = {"samples_per_shard": 41, "access": way.replace("energon", "seek")}
    with pytest.raises(shardmix.ConfigError, match=REFUSAL):
        everything(server.url + "/{0,1}.tar", {"on_error": "substitute"}, **settings)


def test_index_and_check_refuse_and_so_does_a_mix_on_an_index_that_has_the_shard(tmp_path, capsys):
    write(tmp_path / "0.tar", PLAIN)
    write(tmp_path / "1.tar", f"{PLAIN} {DATED}")
    with pytest.raises(shardmix.ShardmixError, match=REFUSAL):
        index(tmp_path)
    capsys.readouterr()
    with pytest.raises(Exception, match=r"^1?$"):  # the exit status
        check_command([str(tmp_path)], workers=1, as_json=True)
    assert json.loads(capsys.readouterr().out)["broken"] == 1
    (tmp_path / "mix.yaml").write_text("subsets: {s: {shards: ., multipart_fields: true}}")
    index(tmp_path / "mix.yaml")
    with pytest.raises(shardmix.ConfigError, match=REFUSAL):
        shardmix.Mixer({"s": tmp_path})


@pytest.mark.parametrize("settings", [{}, {"access": "sequential"}])
def test_a_last_shard_of_one_clip_is_judged_by_the_first(tmp_path, settings):
    write(tmp_path / "0.tar", each("abc", frames(3)))
    write(tmp_path / "1.tar", each("d", frames(3)))
    assert everything(tmp_path, **settings) == list("abcd")
    index(tmp_path)
    assert everything(tmp_path, **settings) == list("abcd")


def test_parts_that_fields_picks_are_meant(tmp_path):
    write(tmp_path / "0.tar", each("ab", ["1.jpg", "1.json", "2.jpg", "2.json"]))
    assert everything(tmp_path, fields={"first": "1.jpg"}) == ["a", "b"]
