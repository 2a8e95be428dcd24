"""One turn, crop and flip for all pictures of a sample."""

import io
import itertools

import numpy as np
import pytest
import torch
from PIL import Image

import shardmix
from tests.process.test_images import LEAST_PSNR, picture
from tests.support.pictures import as_stored, batch_of, decoded, mix_of, npy, pasted, saved, shard_of

KINDS = {"jpg": "rgb", "depth.png": "depth", "seg.png": "mask", "flow.npy": "depth"}
CROPS = ["center", "random", {"random_resized": {"scale": [0.4, 1]}}]


def marked(height, width, place, value, dtype):
    """Zeros, with a square around a place that is given in parts of the sides."""
    pixels = np.zeros((height, width), dtype)
    top, left = round(place[0] * height), round(place[1] * width)
    pixels[top - height // 24 : top + height // 24, left - width // 32 : left + width // 32] = value
    return pixels


def centre_of(weights):
    weights = np.asarray(weights, float).squeeze()
    return np.array([(np.indices(weights.shape)[axis] * weights).sum() / weights.sum() + 0.5 for axis in (0, 1)])


@pytest.mark.parametrize("flip", [0, 1])
@pytest.mark.parametrize("crop", CROPS, ids=["center", "random", "random_resized"])
@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("exact", [False, True])
def test_a_marked_pixel_lands_at_the_same_place_in_every_field(tmp_path, turn, crop, flip, exact):
    place = (5 / 12, 7 / 16)
    grey = marked(192, 256, place, 255, np.uint8)
    files = {  # only the photo says how it is turned, and the others are stored at other sizes
        "depth.png": saved(as_stored(marked(96, 128, place, 40000, np.uint16), turn)),
        "flow.npy": npy(as_stored(marked(384, 512, place, 1.5, np.float32), turn)),
        "jpg": saved(np.dstack([as_stored(grey, turn)] * 3), "JPEG", turn, quality=95),
        "seg.png": saved(as_stored(marked(192, 256, place, 7, np.uint8), turn)),
    }
    kinds = KINDS
    if turn in (2, 3, 4):  # no shape shows these
        kinds = {name: {kind: {"upright": False}} for name, kind in KINDS.items()}
    batch = batch_of(tmp_path, [files] * 6, decode=kinds, resize=(48, 48), crop=crop, flip=flip, exact_resize=exact)
    assert batch["__original_size__"].tolist() == [[192, 256]] * 6
    assert batch["__flipped__"].tolist() == [bool(flip)] * 6
    assert (batch["seg.png"].unique().tolist(), batch["depth.png"].unique().tolist()) == ([0, 7], [0, 40000])
    whole = 0
    for row, (top, left, height, width) in enumerate(batch["__crop__"].tolist()):
        if not (top <= 72 and left <= 104 and top + height >= 88 and left + width >= 120):
            continue  # the crop cuts through the mark
        whole += 1
        expected = np.array([(80 - top) * 48 / height, (112 - left) * 48 / width])
        expected[1] = 48 - expected[1] if flip else expected[1]
        photo = batch["jpg"][row, 0].numpy()
        assert centre_of(photo * (photo > 16)) == pytest.approx(expected, abs=0.2)
        for name in ("depth.png", "seg.png", "flow.npy"):
            assert centre_of(batch[name][row]) == pytest.approx(expected, abs=0.51), name
    assert whole >= 3


@pytest.mark.quick
@pytest.mark.parametrize("own_tag", [True, False])
def test_a_mask_that_was_saved_upright_or_with_its_own_turn_is_turned_once(own_tag):
    ids = np.arange(24, dtype=np.uint8).reshape(4, 6)
    mask = saved(as_stored(ids, 8), turn=8) if own_tag else saved(ids)
    files = {"seg.png": mask, "png": saved(as_stored(np.dstack([ids] * 3), 6), turn=6)}
    values = decoded(files, decode={"seg.png": "mask", "png": "rgb"})
    assert values["seg.png"].tolist() == values["png"][0].tolist() == ids.tolist()


@pytest.mark.parametrize("turn", [3, 6])
@pytest.mark.parametrize(
    ("photo", "mask", "tagged"),
    [("PNG", "TIFF", True), ("TIFF", "PNG", True), ("TIFF", "PNG", False), ("PNG", "TIFF", False)],
)
def test_a_tiff_lines_up_although_pillow_turns_it_itself(turn, photo, mask, tagged):
    ids = np.arange(24, dtype=np.uint8).reshape(4, 6)
    files = {
        "a": saved(as_stored(np.dstack([ids] * 3), turn), photo, turn),
        "b": saved(as_stored(ids, turn), mask, tagged and turn, compression="tiff_lzw"),
    }
    options = {"upright": False} if turn == 3 and not tagged else {}
    values = decoded(files, decode={"a": "rgb", "b": {"mask": options}})
    assert values["b"].tolist() == values["a"][0].tolist() == ids.tolist()


@pytest.mark.parametrize("settings", [{}, {"flip": 1}, {"crop": "random", "flip": 0.5}])
def test_a_photo_of_another_aspect_gets_a_crop_of_its_own(settings):
    stripes = np.dstack([np.tile(np.arange(32, dtype=np.uint8), (8, 1))] * 3)
    files = {"a.png": saved(np.zeros((8, 8, 3), np.uint8)), "b.png": saved(stripes)}
    values = decoded(files, decode={"a.png": "rgb", "b.png": "rgb"}, resize=8, **settings)
    steps = np.diff(values["b.png"][0, 0].astype(int))
    assert steps.tolist() == [-1 if values["geometry"].flipped else 1] * 7


@pytest.mark.parametrize("order", [1, -1])
def test_a_map_of_another_aspect_is_refused_unless_it_is_said_to_be_stretched(order):
    columns = np.tile(np.arange(16, dtype=np.uint8), (16, 1))
    files = {"jpg": saved(picture(16, 32), "JPEG"), "npy": npy(columns)}
    with pytest.raises(shardmix.ConfigError, match="another aspect") as refusal:
        decoded(files, decode=dict([("jpg", "rgb"), ("npy", "mask")][::order]), resize=8)
    assert decoded(files, decode=pasted(refusal), resize=8)["npy"][0].tolist() == list(range(4, 12))


@pytest.mark.parametrize(("turn", "shape"), [(2, (4, 6)), (3, (4, 6)), (6, (5, 5))])
@pytest.mark.parametrize("decode", [{"png": "rgb", "npy": "mask"}, {"png": "rgb", "npy": "depth"}])
def test_a_map_that_may_or_may_not_be_upright_is_refused_with_a_cure_for_each(tmp_path, turn, shape, decode):
    ids = np.arange(shape[0] * shape[1], dtype=np.uint8).reshape(shape)
    photo = saved(as_stored(np.dstack([ids] * 3), turn), turn=turn)
    with pytest.raises(shardmix.ConfigError, match="EXIF orientation") as refusal:
        mix_of(tmp_path, [{"png": photo, "npy": npy(ids)}], decode=decode)
    for mask, cure in [(ids, pasted(refusal)), (as_stored(ids, turn), pasted(refusal, "true", "false"))]:
        values = decoded({"png": photo, "npy": npy(mask)}, decode=cure)
        assert values["npy"].squeeze().tolist() == values["png"][0].tolist() == ids.tolist()


def test_photos_are_turned_upright_without_a_size_and_an_unrelated_one_is_left_alone():
    files = {"a.jpg": saved(picture(30, 40), "JPEG", 6), "b.jpg": saved(picture(20, 50), "JPEG")}
    values = decoded(files, decode=True)
    assert (values["a.jpg"].shape, values["b.jpg"].shape) == ((3, 40, 30), (3, 20, 50))


def test_the_crop_of_plain_resize_is_exactly_where_the_batch_says(tmp_path):
    ids = np.arange(7 * 12).reshape(7, 12)
    batch = batch_of(tmp_path, [{"npy": npy(ids)}] * 2, decode={"npy": "mask"}, resize=7)
    assert (batch["__crop__"].tolist(), batch["__original_size__"].tolist()) == ([[0, 2, 7, 7]] * 2, [[7, 12]] * 2)
    assert (batch["npy"][0].tolist(), batch["__flipped__"].tolist()) == (ids[:, 2:9].tolist(), [False] * 2)


@pytest.mark.parametrize("source", [(256, 256), (480, 640), (1203, 1601)])
@pytest.mark.parametrize(
    ("turn", "options"), [(1, {}), (6, {"progressive": True}), (3, {"subsampling": 0, "restart_marker_rows": 1})]
)
def test_random_crops_against_pillow(source, turn, options):
    data = saved(as_stored(np.asarray(picture(*source)), turn), "JPEG", turn, **options)
    upright = Image.fromarray(
        decoded({"jpg": data}, decode={"jpg": "rgb"}, exact_resize=True)["jpg"].transpose(1, 2, 0)
    )
    for key in range(12):
        values = decoded({"jpg": data}, key, resize=224, crop="random_resized")
        top, left, height, width = values["geometry"].box
        expected = upright.crop((left, top, left + width, top + height)).resize((224, 224), Image.Resampling.BILINEAR)
        error = values["jpg"].transpose(1, 2, 0) - np.asarray(expected, float)
        assert 10 * np.log10(255**2 / max(np.mean(error**2), 1e-9)) >= LEAST_PSNR
        assert np.abs(error[-1]).mean() < 12  # the decoder did not stop above the crop's last row


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_quick_jpeg_decoder_gives_pillows_pixels(mode):
    data = saved(picture(75, 101).convert(mode), "JPEG")
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).transpose(2, 0, 1)
    np.testing.assert_array_equal(decoded({"jpg": data}, decode=True)["jpg"], expected)


def test_a_cut_off_jpeg_is_damage_wherever_the_crop_lies():
    data = saved(picture(480, 640), "JPEG")
    for key in range(20):
        with pytest.raises(shardmix.DataError, match="truncated"):
            decoded({"jpg": data[:-2000]}, key, resize=32, crop="random_resized")


def test_random_resized_keeps_to_its_bounds_and_reaches_them():
    data, crop = saved(np.zeros((200, 300), np.uint8)), {"random_resized": {"scale": [0.1, 0.3], "ratio": [0.5, 2]}}
    found = [decoded({"png": data}, key, resize=64, crop=crop, flip=0.25)["geometry"] for key in range(600)]
    top, left, height, width = np.array([geometry.box for geometry in found]).T
    area, ratio = height * width / 60000, width / height
    assert (area.min(), area.max(), ratio.min(), ratio.max()) == pytest.approx((0.1, 0.3, 0.5, 2), rel=0.05)
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 200, 300)
    assert 0.2 < np.mean([geometry.flipped for geometry in found]) < 0.3


def test_a_picture_far_from_the_ratios_gives_the_most_that_they_allow():
    box = decoded({"png": saved(np.zeros((3, 900), np.uint8))}, resize=8, crop="random_resized")["geometry"].box
    assert box[2:] == (3, 4)


PHOTOS = [{"png": saved(picture(40, 60))}] * 8
RANDOM = {"resize": 16, "crop": "random_resized", "flip": 0.5, "batch_size": 2}


def geometry_of(batches):
    return [(batch["__crop__"].tolist(), batch["__flipped__"].tolist(), batch["png"].tolist()) for batch in batches]


def test_the_geometry_repeats_after_a_resume_on_other_workers_and_differs_between_epochs(tmp_path):
    loader = shardmix.Loader(mix_of(tmp_path, PHOTOS, **RANDOM))
    first = geometry_of(itertools.islice(loader, 1))
    state = loader.state_dict()
    rest, second_epoch = geometry_of(loader), geometry_of(loader)
    resumed = shardmix.Loader(mix_of(tmp_path, PHOTOS, **RANDOM), num_workers=2)
    resumed.load_state_dict(state)
    assert (geometry_of(resumed), geometry_of(resumed)) == (rest, second_epoch)
    crops = [tuple(crop) for batch in first + rest + second_epoch for crop in batch[0]]
    assert len(set(crops)) == len(crops) == 16


def test_repeats_are_cropped_differently(tmp_path):
    one, other, *_ = mix_of(tmp_path, PHOTOS, **RANDOM, repeats=2)
    assert one["__key__"] == other["__key__"]
    assert one["__crop__"].tolist() != other["__crop__"].tolist()


def test_an_evaluation_is_cropped_at_the_centre_and_never_flipped(tmp_path):
    batch = batch_of(tmp_path, PHOTOS, **RANDOM | {"flip": 1}, stop="once")
    assert (batch["__crop__"].tolist(), batch["__flipped__"].tolist()) == ([[0, 10, 40, 40]] * 2, [False] * 2)


def test_scales_cut_from_the_original(tmp_path):
    ids = np.arange(200 * 300, dtype=np.int32).reshape(200, 300)
    settings = {"decode": {"npy": "mask"}, "crop": "random_resized", "scales": {"base": 64, "min": 32, "max": 96}}
    batches = list(mix_of(tmp_path, [{"npy": npy(ids)}] * 4, **settings, stop={"steps": 12}))
    assert len({batch["__scale__"] for batch in batches}) > 1
    for batch in batches:
        top, left, height, width = batch["__crop__"][0].tolist()
        expected = Image.fromarray(ids[top : top + height, left : left + width]).resize(batch["__scale__"], 0)
        assert np.isin(
            batch["npy"][0].numpy() - np.asarray(expected), (0, 1, 300, 301, -1, -300, -301, 299, -299)
        ).all()


def test_random_crops_in_aspect_buckets_have_about_the_buckets_shape(tmp_path):
    path = shard_of(tmp_path, [{"png": saved(picture(*size))} for size in [(100, 200), (200, 100)] * 8])
    subset = shardmix.Subset(path, split_by="aspect", resize=64, crop="random_resized", aspect={"multiple": 8})
    batches = list(shardmix.Mixer({"d": subset}, 8, batching="per_subset"))
    assert {batch["png"].shape[2:] for batch in batches} == {(48, 88), (88, 48)}
    for batch in batches:
        stretch = batch["__crop__"][:, 3] / batch["__crop__"][:, 2] * batch["png"].shape[2] / batch["png"].shape[3]
        assert 0.72 < stretch.min() <= stretch.max() < 1.38


def test_a_flip_needs_no_size_and_the_keys_come_only_where_pictures_are_cut(tmp_path):
    plain, flipped = batch_of(tmp_path, PHOTOS, decode=True), batch_of(tmp_path, PHOTOS, flip=1)
    assert torch.equal(flipped["png"], plain["png"].flip(-1))
    assert flipped.keys() - plain.keys() == {"__original_size__", "__crop__", "__flipped__"}


def test_a_transform_sees_the_geometry_and_cannot_drop_it(tmp_path):
    batch = batch_of(tmp_path, PHOTOS, **RANDOM, transform=lambda sample: {"area": sample["__crop__"][2:].prod()})
    assert batch["area"].tolist() == batch["__crop__"][:, 2:].prod(1).tolist()


def test_a_substitute_has_its_own_geometry_and_stands_in_its_row(tmp_path):
    with pytest.warns(shardmix.ShardmixWarning):
        batch = batch_of(tmp_path, [*PHOTOS[:3], {"png": b"junk"}], flip=1, on_error="substitute")
    assert batch["__substituted__"].tolist() == [False, False, False, True]
    assert torch.equal(batch["png"][3], batch["png"][0])
    assert batch["__crop__"].tolist() == [[0, 0, 40, 60]] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"crop": "random"}, "needs a size from resize or scales"),
        ({"crop": "randm", "resize": 8}, "Did you mean 'random'"),
        ({"crop": {"random": {"scale": [0.5, 1]}}, "resize": 8}, "has no options"),
        ({"crop": {"random_resized": {"scale": [1, 0.5]}}, "resize": 8}, "lower bound comes first"),
        ({"crop": {"random_resized": {"scale": [0.5, 2]}}, "resize": 8}, "cannot be above 1"),
        ({"flip": True}, "chance of a flip"),
        ({"flip": 50}, "flip: should be less than or equal to 1"),
        ({"decode": {"png": "msk"}}, "decode.png: unknown kind 'msk'. Did you mean 'mask'"),
        ({"decode": {"png": {"rgb": {"backgrund": "red"}}}}, "Did you mean 'background'"),
        ({"decode": {"png": {"rgb": {"background": "rouge"}}}}, "decode.png.background: unknown color"),
        ({"decode": {"pgn": "rgb"}}, "decode names the field 'pgn'"),
        ({"decode": [{"png": "rgb"}]}, "write {FIELD: KIND}"),
    ],
)
def test_mistakes_are_refused_when_the_mix_is_built(tmp_path, settings, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        mix_of(tmp_path, PHOTOS, **settings)
