"""Boxes, points and intrinsics follow their picture."""

import io
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import shardmix
from shardmix.catalog.selecting.lengths.source import LengthSource
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizers
from shardmix.cli.preview import ContactSheet
from shardmix.config.settings import Settings
from shardmix.formats.registry import FORMATS
from tests.process.test_geometry import centre_of
from tests.support.data import cli_json
from tests.support.pictures import as_stored, batch_of, decoded, mix_of, npy, pasted, saved, shard_of

PHOTO = saved(np.zeros((40, 60, 3), np.uint8), "JPEG")
TURNED = saved(np.zeros((40, 60, 3), np.uint8), "JPEG", turn=6)  # upright, it is 60 high and 40 wide
CAMERA = [[50, 0, 30], [0, 55, 20], [0, 0, 1]]
GEOMETRIES = [
    {},
    {"resize": 48},
    {"resize": (40, 64), "crop": "none"},
    {"resize": 48, "crop": "random"},
    {"resize": 48, "crop": {"center": {"fraction": 0.875}}},
    {"resize": (56, 48), "crop": {"random_resized": {"scale": [0.7, 1]}}},
    {"resize": {"short": 50, "max": 60}},
    {"resize": {"short": 50}, "crop": {"random_resized": {"scale": [0.7, 1]}}},
]


def as_json(value):
    return json.dumps(value).encode()


def marked_sample(turn=1, image_format="JPEG"):
    """A photo with a mark, and the mark's box, point and place in the scene, all found from its stored pixels."""
    upright = np.zeros((96, 128), np.uint8)
    upright[36:44, 50:62] = 255
    stored = as_stored(upright, turn)
    rows, columns = np.nonzero(stored)
    y, x = centre_of(stored)
    camera = np.array([[90, 0, stored.shape[1] / 2], [0, 80, stored.shape[0] / 2], [0, 0, 1]])
    files = {
        "photo": saved(np.dstack([stored] * 3), image_format, turn, quality=95, compression="jpeg"),
        "box.npy": npy([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]),
        "point.json": as_json([[x, y, 2]]),
        "index.json": as_json([[x - 0.5, y - 0.5]]),
        "k.npy": npy(camera),
        "opencv.npy": npy(camera - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]),
    }
    return files, np.linalg.inv(camera) @ [3 * x, 3 * y, 3]


MARK_KINDS = {
    "photo": "rgb",
    "box.npy": "boxes",
    "point.json": "points",
    "index.json": {"points": {"origin": "center"}},
    "k.npy": "intrinsics",
    "opencv.npy": {"intrinsics": {"origin": "center"}},
}


def projected(camera, point):
    x, y, z = np.asarray(camera) @ point
    return np.array([x / z, y / z])


def assert_all_agree(values, in_scene):
    values = {name: np.asarray(value) for name, value in values.items() if name in MARK_KINDS}
    grey = values["photo"][0] * (values["photo"][0] > 16)
    mark = pytest.approx(centre_of(grey)[::-1], abs=0.2)
    rows, columns = np.nonzero(grey > 128)
    extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert values["box.npy"][0] == pytest.approx(extent, abs=0.75)
    assert values["box.npy"].reshape(2, 2).mean(0) == mark
    assert values["point.json"][0, :2] == mark and values["point.json"][0, 2] == 2
    assert values["index.json"][0] + 0.5 == mark
    assert projected(values["k.npy"], in_scene) == mark
    assert projected(values["opencv.npy"], in_scene) + 0.5 == mark
    assert {values[name].dtype for name in values.keys() - {"photo"}} == {np.dtype("float32")}


@pytest.mark.parametrize(("turn", "image_format"), [*itertools.product(range(1, 9), ["JPEG"]), (6, "TIFF")])
def test_a_marked_pixel_its_box_its_point_and_its_projection_agree_under_every_geometry(turn, image_format):
    files, in_scene = marked_sample(turn, image_format)
    for geometry, flip in itertools.product(GEOMETRIES, [0, 1]):
        assert_all_agree(decoded(files, key=turn, decode=MARK_KINDS, flip=flip, **geometry), in_scene)


@pytest.mark.parametrize("mode", ["scales", "buckets", "worker"])
def test_they_agree_in_batches_and_in_get(tmp_path, mode):
    files, in_scene = marked_sample(turn=8)
    path = shard_of(tmp_path, [files] * 8)
    subset, settings = {}, {"resize": 64}
    if mode == "scales":
        settings = {"scales": {"base": 64, "min": 64, "max": 128}}
    if mode == "buckets":
        subset = {"split_by": "aspect", "aspect": {"size_from": "photo", "multiple": 8}}
        settings["batching"] = "per_subset"
    subsets = {"d": shardmix.Subset(path, **subset)}
    mix = shardmix.Mixer(subsets, 4, decode=MARK_KINDS, crop="random", flip=0.5, stop={"steps": 2}, **settings)
    for batch in list(shardmix.Loader(mix, num_workers=int(mode == "worker"))):
        for row in range(len(batch["photo"])):
            assert_all_agree({name: batch[name][row] for name in MARK_KINDS}, in_scene)
    assert_all_agree(mix.get("d", "003"), in_scene)


def moved(value, kind, photo=PHOTO, **settings):
    values = decoded({"jpg": photo, "json": as_json(value)}, decode={"jpg": "rgb", "json": kind}, **settings)
    return values["json"].round(3).tolist()


@pytest.mark.quick
def test_boxes_keep_their_order_and_number_and_are_clipped_to_the_crop():
    boxes = [[52, 0, 60, 8], [0, 10, 20, 50], [20, 10, 30, 20]]  # the crop has the columns 10 to 50
    assert moved(boxes, "boxes", resize=20) == [[20, 0, 20, 4], [0, 5, 5, 20], [5, 5, 10, 10]]
    assert moved(boxes, "boxes", resize=20, flip=1) == [[0, 0, 0, 4], [15, 5, 20, 20], [10, 5, 15, 10]]


def test_a_flip_swaps_points_and_those_outside_the_crop_lose_their_visibility():
    joints = {"points": {"swap": [[1, 2]]}}
    people = [[[30, 10, 2], [20, 20, 1], [56, 30, 2]]]
    assert moved(people, joints, resize=20) == [[[10, 5, 2], [5, 10, 1], [23, 15, 0]]]
    assert moved(people, joints, resize=20, flip=1) == [[[10, 5, 2], [-3, 15, 0], [15, 10, 1]]]
    assert moved([[56, 30, 7.5]], {"points": {"visibility": False}}, resize=20) == [[23, 15, 7.5]]
    mirrored = saved(np.zeros((40, 60, 3), np.uint8), "JPEG", turn=2)
    assert moved(people, joints, mirrored) == [[[30, 10, 2], [4, 30, 2], [40, 20, 1]]]
    assert moved(people, joints, mirrored, flip=1) == people


def test_a_flipped_camera_projects_the_stored_scene_or_the_mirrored_one():
    camera = [[50, 0, 28], [0, 55, 20], [0, 0, 1]]
    delivered = {"intrinsics": {"frame": "delivered"}}
    assert moved(camera, "intrinsics", flip=1) == [[-50, 0, 32], [0, 55, 20], [0, 0, 1]]
    assert moved(camera, delivered, flip=1) == [[50, 0, 32], [0, 55, 20], [0, 0, 1]]
    assert moved(camera, delivered, TURNED) == [[55, 0, 20], [0, 50, 28], [0, 0, 1]]


def test_labels_go_by_the_photo_unless_they_name_a_map_of_another_resolution(tmp_path):
    half = np.diag([0.5, 0.5, 1]) @ CAMERA
    files = {"npy": npy(np.ones((20, 30))), "jpg": PHOTO, "k.npy": npy(CAMERA), "half.npy": npy(half)}
    decode = {"npy": "depth", "jpg": "rgb", "k.npy": "intrinsics", "half.npy": {"intrinsics": {"of": "npy"}}}
    batch = batch_of(tmp_path, [files] * 3, decode=decode, resize=16, crop="random_resized", flip=0.5)
    assert batch["k.npy"].shape == (3, 3, 3)
    torch.testing.assert_close(batch["k.npy"], batch["half.npy"])
    with pytest.raises(shardmix.ConfigError, match="far from the centre of 'jpg'"):
        mix_of(tmp_path, [files], decode=decode | {"half.npy": "intrinsics"}, resize=16)


def test_photos_of_two_sizes_need_the_option_of():
    files = {"A.jpg": PHOTO, "b.png": saved(np.zeros((20, 20, 3), np.uint8)), "npy": npy([2, 4, 6, 8])}
    with pytest.raises(shardmix.ConfigError, match="may belong to any of") as refusal:
        decoded(files, decode={"A.jpg": "rgb", "b.png": "rgb", "npy": "boxes"}, flip=1)
    assert decoded(files, decode=pasted(refusal), flip=1)["npy"].tolist() == [[54, 4, 58, 8]]


OBJECTS = [[[10, 10, 20, 30], [30, 0, 60, 40]], [], [[12, 2, 14, 4]]]
FLIPPED = [[[40, 10, 50, 30], [0, 0, 30, 40]], [], [[46, 2, 48, 4]]]


def stored_in(source, folder):
    """Return shards with OBJECTS, and the value of `fields` that picks them."""
    if source in ("column", "struct", "files"):
        columns = {
            "jpg": [PHOTO] * 3,
            "column": OBJECTS,
            "struct": [{"bbox": boxes, "area": [1] * len(boxes)} for boxes in OBJECTS],
            "files": [npy(boxes) for boxes in OBJECTS],
        }
        pq.write_table(pa.table(columns), folder / "d.parquet")
        return str(folder / "d.parquet"), "struct.bbox" if source == "struct" else source
    samples = []
    for boxes in OBJECTS:
        archive = io.BytesIO()
        np.savez(archive, boxes=boxes, other=[1])
        notes = {"Boxes": boxes, "objects": [{"bbox": box} for box in boxes]}
        files = {"npy": npy(boxes), "boxes.json": as_json(boxes), "json": as_json(notes), "npz": archive.getvalue()}
        samples.append({"jpg": PHOTO} | files)
    return shard_of(folder, samples), source


@pytest.mark.parametrize(
    "source", ["npy", "boxes.json", "json.Boxes", "json.objects.bbox", "npz.boxes", "column", "struct", "files"]
)
def test_boxes_come_from_files_keys_and_columns_as_a_list_or_padded(tmp_path, source):
    path, pick = stored_in(source, tmp_path)
    settings = {"fields": {"jpg": "jpg", "boxes": pick}, "decode": {"boxes": "boxes"}, "flip": 1, "shuffle": False}
    batch = next(iter(shardmix.Mixer({"d": path}, 3, stop="total", **settings)))
    assert [boxes.tolist() for boxes in batch["boxes"]] == FLIPPED
    assert batch["boxes"][1].shape == (0, 4)
    batch = next(iter(shardmix.Mixer({"d": path}, 3, stop="total", pad=True, **settings)))
    assert (batch["boxes"].shape, batch["boxes_lengths"].tolist()) == ((3, 2, 4), [2, 0, 1])
    assert batch["boxes"][2].tolist() == [FLIPPED[2][0], [0, 0, 0, 0]]


def test_the_classes_of_boxes_come_from_the_same_objects(tmp_path):
    objects = [[{"bbox": box, "class": box[0]} for box in boxes] for boxes in OBJECTS]
    samples = [{"jpg": PHOTO, "json": as_json({"objects": each})} for each in objects]
    fields = {"jpg": "jpg", "boxes": "json.objects.bbox", "labels": "json.objects.class"}
    batch = batch_of(tmp_path, samples, fields=fields, decode={"boxes": "boxes", "labels": "array"}, pad=True, flip=1)
    assert (batch["labels"].dtype, batch["labels"].tolist()) == (torch.int64, [[10, 30], [-100, -100], [12, -100]])
    assert batch["boxes"][0].tolist() == FLIPPED[0]


def test_an_npy_file_is_not_looked_for_in_the_field_that_it_is_named_after():
    given = {"fields": {"x": "jpg.npy?", "y": "json.y"}, "decode": {"x": "array", "y": "array"}}
    settings = Settings.model_validate({"subsets": {"s": "s.tar"}, **given})
    assert settings.for_samples_of("s").fields == {"x": "jpg.npy?", "y": "json.y;json"}


@pytest.mark.parametrize(
    ("kind", "pick", "key"),
    [("tar", "mel.npy", '__length__=["mel.npy"]'), ("parquet", "a.state", '__length__=["a.state"] exact')],
)
def test_the_length_of_an_array_has_the_key_that_released_indexes_use(kind, pick, key):
    given = {"fields": {"x": pick}, "decode": {"x": "array"}, "length": "x", "batching": "by_length", "batch_budget": 9}
    settings = Settings.model_validate({"subsets": {"s": f"s.{kind}"}, **given})
    assert LengthSource.of(settings, "s", Tokenizers(settings)).value(None, FORMATS[kind]).cache_key == key


def test_each_field_has_one_type_in_every_batch_and_only_what_varies_is_padded(tmp_path):
    notes = [{"joints": joints, "k": CAMERA} for joints in ([[[1, 2, 2], [3, 4, 1]]], [])]
    samples = [{"jpg": PHOTO, "json": as_json(each)} for each in notes]
    settings = {
        "fields": {"jpg": "jpg", "joints": "json.joints", "k": "json.k", "rare": "json.rare?", "json": "json"},
        "decode": {"joints": "points", "k": "intrinsics", "rare": "boxes", "json": "auto"},
        "resize": {"short": 40},
    }
    batch = batch_of(tmp_path, samples[:1] * 2, **settings)
    assert (type(batch["joints"]), batch["k"].shape, batch["rare"]) == (list, (2, 3, 3), [None, None])
    batch = batch_of(tmp_path, samples, pad=True, **settings)
    assert (batch["joints"].shape, batch["joints_lengths"].tolist(), batch["json"]) == ((2, 1, 2, 3), [1, 0], notes)
    assert [name for name in batch if name.endswith(("_lengths", "_sizes"))] == ["joints_lengths", "jpg_sizes"]


def test_a_list_of_files_goes_with_a_list_of_pictures(tmp_path):
    narrow = saved(np.zeros((40, 20, 3), np.uint8), "JPEG")
    pq.write_table(pa.table({"jpg": [[PHOTO, narrow]], "boxes": [[npy([2, 4, 6, 8])] * 2]}), tmp_path / "d.parquet")
    batch = next(iter(shardmix.Mixer({"d": str(tmp_path / "d.parquet")}, 1, decode={"boxes": "boxes"}, flip=1)))
    assert [boxes.tolist() for boxes in batch["boxes"][0]] == [[[54, 4, 58, 8]], [[14, 4, 18, 8]]]


@pytest.mark.parametrize(
    ("kind", "value", "photo", "message", "exchange", "expected"),
    [
        ("boxes", [[30, 10, 6, 20]], PHOTO, "ends before it starts", (), [[30, 10, 36, 30]]),
        ("boxes", [[0.5, 0.5, 0.1, 0.25]], PHOTO, "YOLO", ("xywh", "cxcywh"), [[27, 15, 33, 25]]),
        ("boxes", [[0.1, 0.5, 0.5, 1]], PHOTO, "fractions", (), [[6, 20, 30, 40]]),
        ("boxes", [[100, 10, 120, 20]], PHOTO, "mostly outside", (), [[60, 10, 60, 20]]),
        ("boxes", [[5, 45, 10, 55]], TURNED, "EXIF", (), [[5, 45, 10, 55]]),
        ("points", [[0.5, 0.25]], PHOTO, "fractions", (), [[30, 10]]),
        ("points", [[1, 2, 2, 3, 4, 1]], PHOTO, "COCO", (), [[[1, 2, 2], [3, 4, 1]]]),
        ("points", [[10, 20, 30]], PHOTO, "third column", (), [[10, 20, 30]]),
        ({"points": {"swap": [[0, 1], [2, 3]]}}, [[1, 2]] * 3, PHOTO, "has 3 points", (), [[1, 2]] * 3),
        (
            "intrinsics",
            [[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]],
            PHOTO,
            "fractions",
            (),
            [[60, 0, 30], [0, 40, 20], [0, 0, 1]],
        ),
        ("intrinsics", [9, 0, 20, 0, 9, 30, 0, 0, 1], TURNED, "EXIF", (), [[9, 0, 20], [0, 9, 30], [0, 0, 1]]),
        ({"boxes": {"of": "png"}}, [[1, 2, 3, 4]], PHOTO, "belongs to 'png'", (), [[1, 2, 3, 4]]),
    ],
)
def test_another_form_is_refused_when_the_mix_is_built_with_its_cure(
    tmp_path, kind, value, photo, message, exchange, expected
):
    samples = [{"jpg": photo, "json": as_json(value)}]
    with pytest.raises(shardmix.ConfigError, match=message) as refusal:
        mix_of(tmp_path, samples, decode={"jpg": "rgb", "json": kind}, on_error="substitute")
    batch = batch_of(tmp_path, samples, decode=pasted(refusal, *exchange))
    torch.testing.assert_close(batch["json"][0], torch.tensor(expected, dtype=torch.float32))


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("boxes", [[1, 2, 3, 4, 5]], r"array \[1, 5\]"),
        ("boxes", {"boxes": [], "labels": []}, "json.KEY"),
        ("boxes", [{"x": 1}], "not an array of numbers"),
        ("intrinsics", np.transpose(CAMERA).tolist(), "transposed"),
        ({"boxes": {"units": "fractions"}}, [[10, 10, 20, 20]], "no fraction"),
        ({"boxes": {"units": "fractions"}}, [[0, 0, 1, 1]], "no decoded picture"),
        ({"points": {"swap": [[1, 2], [2, 3]]}}, [], "only once"),
        ({"boxes": {"swap": [[1, 2]]}}, [], "no option 'swap'"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, kind, value, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        batch_of(tmp_path, [{"jpg": PHOTO, "json": as_json(value)}], decode={"json": kind})


def test_a_rare_odd_box_is_refused_or_substituted(tmp_path):
    samples = [{"jpg": PHOTO, "json": as_json([box])} for box in [[1, 2, 3, 4]] * 17 + [[9, 9, 3, 3]]]
    settings = {"decode": {"json": "boxes"}, "flip": 1}
    with pytest.raises(shardmix.ConfigError, match=r"'017'.*ends before it starts"):
        batch_of(tmp_path, samples, **settings)
    with pytest.warns(match="ends before it starts"):
        batch = batch_of(tmp_path, samples, on_error="substitute", **settings)
    assert [boxes.tolist() for boxes in batch["json"]] == [[[57, 2, 59, 4]]] * 18


def test_a_missing_key_is_named(tmp_path):
    samples = [{"jpg": PHOTO, "json": as_json({"bbox": []})}]
    with pytest.raises(shardmix.DataError, match="no key 'boxes', but bbox"):
        batch_of(tmp_path, samples, fields={"jpg": "jpg", "b": "json.boxes"}, decode={"b": "boxes"})
    with pytest.raises(shardmix.ConfigError, match="only through fields"):
        mix_of(tmp_path, samples, decode={"json.bbox": "boxes"})


def test_labels_in_a_join_follow_the_photo_and_pass_the_check(tmp_path):
    photos = shard_of(tmp_path, [{"jpg": PHOTO}] * 2)
    notes = shard_of(tmp_path, [{"json": as_json({"boxes": [[0, 0, 0.5, 0.25]]})}] * 2, "notes.tar")
    config = {
        "subsets": {"d": {"shards": photos, "join": {"notes": notes}}},
        "fields": {"jpg": "jpg", "boxes": "notes.json.boxes"},
        "decode": {"boxes": {"boxes": {"units": "fractions"}}},
        "flip": 1,
        "batch_size": 2,
    }
    (tmp_path / "mix.json").write_text(json.dumps(config))
    batch = next(iter(shardmix.Mixer.from_config(str(tmp_path / "mix.json"))))
    assert batch["boxes"][0].tolist() == [[30, 0, 60, 10]]
    assert cli_json("check", tmp_path / "mix.json", "--decode")["broken"] == 0


def left_edge(sample):
    return float(sample["json"][0, 0]) + 0 * sample["jpg"].shape[1]


def test_a_function_in_values_gets_labels_in_the_upright_picture(tmp_path):
    path = shard_of(tmp_path, [{"jpg": photo, "json": as_json([[1, 2, 3, 4]])} for photo in (PHOTO, TURNED)])
    subset = shardmix.Subset(path, values={"left": left_edge}, where={"left": {"min": 36}})
    assert next(iter(shardmix.Mixer({"d": subset}, 1, decode={"jpg": "rgb", "json": "boxes"})))["__key__"] == ["001"]


def test_the_preview_draws_boxes_points_and_flow(tmp_path):
    flow = np.zeros((128, 128, 2), np.float32)
    flow[..., 0] = 1
    files = {"png": saved(np.zeros((128, 128, 3), np.uint8)), "flow.npy": npy(flow)}
    files |= {"box.npy": npy([[10, 20, 50, 60]]), "point.npy": npy([[100, 90, 1], [60, 110, 0]])}
    decode = {"png": "rgb", "flow.npy": "flow", "box.npy": "boxes", "point.npy": "points"}
    mix = mix_of(tmp_path, [files], decode=decode, flip=1)
    sheet = ContactSheet(str(tmp_path / "sheet.png"))
    sheet.add(next(iter(mix)))
    sheet.save(mix.core.mixture.settings)
    tiles = np.asarray(Image.open(tmp_path / "sheet.png"))[42:170, 8:]
    rows, columns = np.nonzero((tiles[:, :128] == (0, 230, 118)).all(-1))
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == [78, 20, 118, 60]
    assert (tiles[90, 28].tolist(), tiles[110, 68].tolist()) == ([255, 23, 68], [0, 0, 0])
    red, green, blue = tiles[64, 192]
    assert red < 10 and min(green, blue) > 245  # flipped, it points left
