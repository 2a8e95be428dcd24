"""format: folder"""

import itertools
import os
import shutil
from pathlib import Path

import pytest

import shardmix
from shardmix import ConfigError, Mixer, Subset
from shardmix.catalog.finding.file_folders import row_files, walking
from shardmix.cli import check
from tests.support.data import image_bytes, index, write_config
from tests.support.resume import global_epoch, loaders
from tests.support.rows import samples_of
from tests.support.stores import s3_store

PETS = {"cat/1.jpg": 0, "cat/2.JPEG": 0, "cat/old/3.png": 0, "cat-like/4.Jpg": 1, "dog/5 ü#%20.jpg": 2}
STRAYS = [
    *(".DS_Store", "README.md", "labels.csv", "cat/Thumbs.db", "cat/._1.jpg", "cat/1.txt", "dog/desktop.ini"),
    *(".ipynb_checkpoints/1.jpg", "__MACOSX/cat/1.jpg", "dog/@eaDir/5.jpg/small.jpg", "dog/.cache/6.jpg"),
]
RECORDED = Path(__file__).parents[1] / "formats/listing-v1"


def write(folder, names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(name))
    return folder


def numbered(classes, each):
    return [f"c{label:02}/{number:03}.jpg" for label in range(classes) for number in range(each)]


def labels(folder, mix=(), **subset):
    """Each sample's key and label, in stored order."""
    samples = samples_of(folder, mix, format="folder", **subset)
    assert all(sample["file"] == os.fsencode(sample["__key__"]) for sample in samples)
    return {sample["__key__"]: sample.get("label") for sample in samples}


def files_asked_for(server):
    return len({path for path, *_ in server.log if path.endswith(".jpg")})


def forbid_listing(monkeypatch):
    monkeypatch.setattr(walking, "walk", lambda *_: pytest.fail("the folder was listed"))


@pytest.mark.quick
def test_files_are_samples_and_first_folders_are_labels(tmp_path):
    folder = write(tmp_path / "pets [2020]", [*PETS, *STRAYS])
    assert list(labels(folder).items()) == list(PETS.items())
    batch = next(iter(Mixer({"pets": Subset(folder, format="folder")}, 5)))
    assert {name for name in batch if not name.startswith("__")} == {"file", "label"}
    assert batch["__url__"] == [str(folder)] * 5


def test_pictures_are_decoded_and_selected_by_their_size(tmp_path):
    for name, height in {"a/1.JPG": 20, "a/2.png": 30, "b/3.png": 40}.items():
        write(tmp_path, [name]).joinpath(name).write_bytes(image_bytes(height, 24))
    subset = Subset(tmp_path, format="folder", where={"file.height": {"min": 25}}, fields={"x": "file", "y": "label"})
    mix = Mixer({"s": subset}, 2, resize=8, shuffle=False)
    [batch] = shardmix.Loader(mix, num_workers=1)
    assert (batch["x"].shape, batch["y"].tolist()) == ((2, 3, 8, 8), [0, 1])
    assert batch["x"][:, :, 0, 0].tolist() == [[200, 30, 90]] * 2
    assert mix.get("s", "b/3.png")["y"] == 1


@pytest.mark.parametrize("shards", ["", "/**/*", "/*/*.wav"])
def test_a_folder_without_format_is_refused_with_the_cure(shards, tmp_path):
    write(tmp_path, ["yes/1.wav", "no/2.wav"])
    with pytest.raises(ConfigError, match="set format: folder"):
        Mixer({"s": f"{tmp_path}{shards}"}, 2)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["1.wav", "2.FLAC", "notes.txt"], {"1.wav": None, "2.FLAC": None}),
        (["a/1.npy", "b/2.npy", "README", "b/Thumbs.db"], {"a/1.npy": 0, "b/2.npy": 1}),
        (["bus/1.jpg", "car/2.jpg", "train/3.jpg"], {"bus/1.jpg": 0, "car/2.jpg": 1, "train/3.jpg": 2}),
        (["a/Thumbs.db", "b/1.jpg"], {"b/1.jpg": 1}),
        (["train/a/1.jpg", "train/b/2.jpg"], {"train/a/1.jpg": 0, "train/b/2.jpg": 1}),
        (["a/\udcff.jpg", 'a/"?:.jpg'], {"a/\udcff.jpg": 0, 'a/"?:.jpg': 0}),
    ],
)
def test_folders_as_people_have_them(names, expected, tmp_path):
    assert labels(write(tmp_path, names)) == expected


@pytest.mark.parametrize(("stray", "words"), [("preview.jpg", "in no class's folder"), ("cat/a.mp4", "1 videos")])
def test_a_few_strays_that_may_be_data_are_named(stray, words, tmp_path):
    write(tmp_path, [*PETS, stray])
    with pytest.warns(shardmix.ShardmixWarning, match=words):
        assert labels(tmp_path) == PETS


@pytest.mark.parametrize(
    ("names", "pattern", "expected"),
    [
        (["a/1.jpg", "a/1.WAV", "b/2.jpg", "b/2.wav"], "/**/*.wav", {"a/1.WAV": 0, "b/2.wav": 1}),
        (["1.jpg", "2.jpg", "small/1.jpg"], "/*", {"1.jpg": None, "2.jpg": None}),
        (["1.jpg", "small/1.jpg"], "/*/**/*", {"small/1.jpg": 0}),
        (["a/logo.png", *(f"a/{n}.npy" for n in range(11))], "/**/*.npy", {f"a/{n}.npy": 0 for n in range(11)}),
    ],
)
def test_a_doubtful_folder_is_refused_with_a_pattern_that_works(names, pattern, expected, tmp_path):
    write(tmp_path, names)
    with pytest.raises(ConfigError) as refusal:
        labels(tmp_path)
    assert f'"{tmp_path}{pattern}"' in str(refusal.value)
    assert labels(f"{tmp_path}{pattern}") == expected


def test_a_pattern_keeps_the_labels_of_the_whole_folder(tmp_path):
    assert list(labels(f"{write(tmp_path, PETS)}/{{cat-like,dog}}").values()) == [1, 2]


def test_splits_are_never_classes_and_agree_on_labels(tmp_path):
    write(tmp_path, ["train/a/1.jpg", "train/c/2.jpg", "val/c/3.jpg", "val/b/4.jpg", "test/5.jpg", "meta/x.json"])
    with pytest.raises(ConfigError, match=r"several splits.*split: train"):
        labels(tmp_path)
    assert labels(tmp_path, split="train") == {"train/a/1.jpg": 0, "train/c/2.jpg": 1}
    assert labels(tmp_path, split="validation") == {"val/b/4.jpg": 2, "val/c/3.jpg": 1}
    assert labels(tmp_path, split="test") == {"test/5.jpg": None}
    assert list(labels(f"{tmp_path}/{{train,val}}", split="all").values()) == [0, 1, 2, 1]
    for folder in (tmp_path, tmp_path / "train"):
        with pytest.raises(ConfigError, match="'dev'"):
            labels(folder, split="dev")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"shards": ["a", "b"]}, "takes one folder"),
        ({"shards": "pipe:cat a"}, "no command"),
        ({"key": "label"}, "Remove key"),
        ({"files": {"file": "a"}}, "Remove files"),
        ({"shards": "absent"}, "needs a folder"),
        ({}, "has no files"),
    ],
)
def test_what_cannot_work_is_refused(settings, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        Mixer({"s": {"shards": tmp_path, "format": "folder"} | settings}, 2)


@pytest.mark.parametrize("link", ["cat/9.jpg", "cat/more", "bird"])
def test_a_link_that_leaves_the_folder_is_an_error(link, tmp_path):
    folder, outside = write(tmp_path / "pets", PETS), write(tmp_path / "pets-private", ["1.jpg"])
    (folder / link).symlink_to(outside / "1.jpg" if link.endswith("jpg") else outside)
    with pytest.raises(ConfigError, match=f"{link.rpartition('/')[2]} is a link that leads outside"):
        labels(folder)


def test_links_within_the_folder_are_followed_but_not_in_circles(tmp_path):
    folder = write(tmp_path / "real", ["a/1.jpg"])
    (folder / "b").symlink_to("a")
    (folder / "a/up").symlink_to("..")
    (tmp_path / "link").symlink_to(folder)
    samples = samples_of(tmp_path / "link", format="folder")
    assert [tuple(map(sample.get, ["__key__", "file", "label"])) for sample in samples] == [
        ("a/1.jpg", b"a/1.jpg", 0),
        ("b/1.jpg", b"a/1.jpg", 1),
    ]


def test_a_machine_lists_a_folder_again_only_when_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(row_files, "_CLOCK_TICK", 0)
    assert labels(write(tmp_path, PETS)) == PETS
    with monkeypatch.context() as patch:
        forbid_listing(patch)
        assert labels(tmp_path) == PETS
    assert labels(write(tmp_path, ["cat/old/7.jpg"])) == PETS | {"cat/old/7.jpg": 0}


@pytest.mark.filterwarnings("ignore:cannot write to the cache")
def test_a_folder_is_read_where_the_cache_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmix.storage.base._warned", set())  # other tests expect that warning
    monkeypatch.setenv("SHARDMIX_CACHE", str(write(tmp_path, ["file"]) / "file/cache"))
    assert labels(write(tmp_path / "pets", PETS)) == PETS


def test_a_state_outlasts_new_files_only_with_an_index(tmp_path, monkeypatch):
    monkeypatch.setattr(row_files, "_SHARD_ROWS", 25)
    folder = write(tmp_path / "photos", numbered(6, 10))
    subsets = {"s": Subset(folder, format="folder")}
    [loader] = loaders(subsets, 1, batch_size=5, lanes=2)
    batches = iter(loader)
    next(batches), next(batches)
    state = loader.state_dict()
    index(folder, shard_format="folder")
    write(folder, ["b/0.jpg", "c03/000a.jpg"])
    rest = [batch["__key__"] for batch in batches]  # a running job goes on with its own listing

    monkeypatch.setenv("SHARDMIX_CACHE", str(tmp_path / "of another machine"))
    with monkeypatch.context() as patch, pytest.warns(shardmix.ShardmixWarning, match="changed since it was indexed"):
        forbid_listing(patch)
        resumed = global_epoch(loaders(subsets, 2, state=state, batch_size=5, lanes=2))
    assert [batch["__key__"] for batch in resumed] == rest

    index(folder, shard_format="folder")
    with pytest.raises(shardmix.StateError, match=r"had 60 samples and now has 62.*folder has other files"):
        loaders(subsets, 1, state=state, batch_size=5, lanes=2)
    with pytest.raises(shardmix.StateError, match="rename the subset"):
        loaders(subsets, 1, batch_size=5, lanes=2)[0].load_state_dict(state, adapt=True)
    [renamed] = loaders({"more": subsets["s"]}, 1, batch_size=5, lanes=2)
    renamed.load_state_dict(state, adapt=True)
    assert next(iter(renamed))["__subset__"] == ["more"] * 5


def test_a_file_that_has_gone_is_left_to_on_error(tmp_path):
    subsets = {"s": Subset(write(tmp_path, PETS), format="folder")}
    strict, tolerant = (Mixer(subsets, 5, on_error=choice) for choice in ("raise", "substitute"))
    (tmp_path / "cat/2.JPEG").unlink()
    with pytest.raises(shardmix.DataError, match=r"cat/2\.JPEG.*no such file"):
        list(strict)
    with pytest.warns(shardmix.ShardmixWarning):
        [batch] = tolerant
    assert batch["file"] == [key.encode() for key in batch["__key__"]]
    assert sum(batch["__substituted__"]) == 1


def test_neighbours_are_not_shuffled_together(tmp_path):
    mix = Mixer({"s": Subset(write(tmp_path, numbered(40, 25)), format="folder")}, 40, lanes=1, shuffle_window=1000)
    assert mix.core.mixture.layout(1, 1).sizes["s"].block == 1


def test_selections_read_no_file_and_a_holdout_outlasts_new_files(server, tmp_path):
    folder = write(tmp_path / "photos", numbered(10, 30))
    with pytest.raises(ConfigError, match=r"HTTP cannot list.*shardmix index"):
        labels(f"{server.url}/photos")
    index(folder, shard_format="folder")
    server.forget()
    subset = Subset(f"{server.url}/photos", format="folder", where={"label": [2, 7]}, split_by="label", holdout=0.2)
    mix = Mixer({"s": subset}, 1, stop="once")
    assert 40 < len(mix) < 56
    assert files_asked_for(server) <= 16  # the first samples

    def held():
        mix = Mixer({"s": Subset(folder, format="folder")}, 1, holdout=0.2)
        return {sample["__key__"] for sample in mix.holdout().samples()}

    before = held()
    assert len({key[:3] for key in before}) == 10
    shutil.rmtree(folder / "_shardmix")
    write(folder, ["c00/0.jpg"])
    assert held() - {"c00/0.jpg"} == before


def test_a_bucket_gives_the_samples_of_its_local_copy(moto, tmp_path, monkeypatch):
    monkeypatch.setattr(walking, "_PARALLEL_LISTINGS", 3)
    bucket = s3_store(moto, write(tmp_path, [*PETS, *STRAYS, "e[1]/a/8.jpg"]))
    bucket.publish()
    expected = list(labels(tmp_path).items())
    assert list(labels(bucket.url, storage_options=bucket.options).items()) == expected

    monkeypatch.setattr(row_files, "_MOST_FILES_LISTED_AT_EACH_START", 3)
    with pytest.raises(ConfigError, match=r"too many to list at each start.*shardmix index"):
        labels(bucket.url, storage_options=bucket.options)
    index(bucket.url, options=bucket.options, shard_format="folder")
    forbid_listing(monkeypatch)
    assert list(labels(bucket.url, storage_options=bucket.options).items()) == expected


def test_an_index_elsewhere_has_the_values_and_serves_a_copy(server, tmp_path, monkeypatch):
    folder = write(tmp_path / "photos", numbered(2, 20))
    for number, name in enumerate(numbered(2, 20)):
        (folder / name).write_bytes(image_bytes(1 + number, 4))
    subset = {"format": "folder", "where": {"file.height": {"min": 39}}, "index": str(tmp_path / "index")}
    config = write_config(tmp_path / "mix.json", subsets={"s": subset | {"shards": str(folder)}})
    index(config)
    check.command([config], decode=True, workers=1)
    assert not (folder / "_shardmix").exists()

    monkeypatch.setenv("SHARDMIX_CACHE", str(tmp_path / "of/another/machine"))
    mix = Mixer({"s": subset | {"shards": f"{server.url}/photos"}}, 2, shuffle=False)
    assert next(iter(mix))["__key__"] == ["c01/018.jpg", "c01/019.jpg"]
    assert files_asked_for(server) < 20


def test_plan_gives_a_request_for_each_file(server, tmp_path):
    index(write(tmp_path, numbered(4, 50)), shard_format="folder")
    plan = Mixer({"s": Subset(server.url, format="folder")}, 10).plan()
    assert (plan["requests"], plan["file_bytes"], plan["index_bytes_fetched"]) == (200, 200 * len("c00/000.jpg"), 0)


def test_the_listing_of_version_1_opens_and_a_corrupt_or_newer_one_is_refused(tmp_path):
    write(tmp_path, [*PETS, *STRAYS])
    listing = write(tmp_path, ["_shardmix/files/listing"]) / "_shardmix/files/listing"
    recorded = (RECORDED / "listing").read_bytes()
    listing.write_bytes(recorded)
    write(tmp_path, ["dog/new.jpg"])
    with pytest.warns(shardmix.ShardmixWarning, match="dog/ has changed"):
        assert labels(tmp_path) == PETS

    listing.write_bytes(recorded.replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(ConfigError, match="newer shardmix"):
        labels(tmp_path)
    listing.write_bytes(recorded[:-9])
    with pytest.raises(shardmix.DataError, match="listing: it is corrupt"):
        labels(tmp_path, split="all")


def test_a_folder_that_would_train_on_the_holdout_of_another_is_refused(tmp_path):
    for top, kind, number in itertools.product("ab", "xy", range(20)):
        (tmp_path / top / kind).mkdir(parents=True, exist_ok=True)
        (tmp_path / top / kind / f"{number}.jpg").write_bytes(b"x")

    def mix(path, **second):
        first = {"shards": f"{tmp_path}/a", "format": "folder", "holdout": 0.3}
        return Mixer({"first": first, "second": {"shards": f"{tmp_path}/{path}", "format": "folder", **second}})

    for path, second in [("a/x", {"holdout": 0.3}), ("a/{x,z}/*", {}), ("a", {"holdout": 0.1}), ("", {})]:
        with pytest.raises(ConfigError, match=r"'second'.* would train on files that .*'first'.* such as \S*\d.jpg"):
            mix(path, **second)

    assert len(list(mix("b", holdout=0.1).holdout().samples())) > 0
    overlapping = mix("a", holdout=0.3, where={"label": 0})
    held = {sample["__key__"] for sample in overlapping.holdout().samples()}
    assert held and held.isdisjoint(sample["__key__"] for sample in overlapping.samples())
