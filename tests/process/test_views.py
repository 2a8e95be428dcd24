"""The setting `views`: several crops of each picture from one decoding, with their labels."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simplejpeg
import torch
from PIL import Image

import shardmix
from shardmix import ConfigError, Loader, Subset
from shardmix.cli.preview import _Card
from shardmix.cli.run import command
from shardmix.process.geometry.picture import Box, Geometry
from shardmix.process.media import jpeg
from tests.support.data import write_config
from tests.support.pictures import as_stored, batch_of, decoded, mix_of, npy, pasted, saved, shard_of, video_file

HEIGHT, WIDTH = 120, 160
VIEWS = {
    "global": {"count": 2, "resize": 48, "crop": {"random_resized": {"scale": [0.4, 1]}}, "flip": 0.5},
    "local": {"count": 3, "resize": [16, 24], "crop": {"random_resized": {"scale": [0.05, 0.4]}}},
}
SHAPES = {"global": (2, 48, 48), "local": (3, 16, 24)}
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH]
RAMP = np.stack([ROWS, COLUMNS, ROWS * 0], -1).astype(np.uint8)  # each pixel's colour is its place
PHOTO = {"png": saved(RAMP)}


def places(batch, view):
    """Yield each crop's index, and the row and column under each of its pixels, by what the batch reports."""
    count, height, width = SHAPES[view]
    for index in itertools.product(range(len(batch["__key__"])), range(count)):
        top, left, down, across = batch[f"__crop__.{view}"][index].tolist()
        rows = top + (np.arange(height) + 0.5) * down / height
        columns = left + (np.arange(width) + 0.5) * across / width
        yield (
            index,
            *np.meshgrid(rows, columns[::-1] if batch[f"__flipped__.{view}"][index] else columns, indexing="ij"),
        )


def assert_shows(pixels, rows, columns, error=1.6):
    assert np.abs(pixels[..., 0, :, :].numpy() + 0.5 - rows).mean() < error
    assert np.abs(pixels[..., 1, :, :].numpy() + 0.5 - columns).mean() < error


@pytest.mark.parametrize(
    ("kind", "turn", "exact"), [("JPEG", 1, False), ("JPEG", 6, False), ("PNG", 7, False), ("JPEG", 1, True)]
)
def test_photo_and_maps_show_what_each_view_reports(tmp_path, kind, turn, exact):
    sample = {
        "jpg": saved(as_stored(RAMP, turn), kind, turn, quality=98),
        "seg.png": saved((ROWS * WIDTH + COLUMNS).astype(np.uint16)),
        "depth.npy": npy(COLUMNS[::2, ::2].astype(np.float32)),
        "flow.npy": npy(np.ones((HEIGHT, WIDTH, 2), np.float32)),
        "cls": b"3",
    }
    maps = {"seg.png": "mask", "depth.npy": "depth", "flow.npy": "flow"}
    decode = {name: {kind: {"upright": True}} for name, kind in maps.items()}
    batch = batch_of(tmp_path, [sample] * 4, decode=decode, views=VIEWS, exact_resize=exact)
    viewed = {f"{name}.{view}" for name in ("jpg", *maps, "__crop__", "__flipped__") for view in VIEWS}
    assert set(batch) == {"__key__", "__url__", "__subset__", "__original_size__", "cls", *viewed}
    assert batch["__original_size__"].tolist() == [[HEIGHT, WIDTH]] * 4
    assert set(batch["__flipped__.global"].flatten().tolist()) == {False, True} and not batch["__flipped__.local"].any()
    for view, (count, height, width) in SHAPES.items():
        assert batch[f"jpg.{view}"].shape == (4, count, 3, height, width) and batch[f"jpg.{view}"].is_contiguous()
        crops = batch[f"__crop__.{view}"].flatten(0, 1)
        assert len(crops.unique(dim=0)) == len(crops)
        low, high = VIEWS[view]["crop"]["random_resized"]["scale"]
        assert all(0.9 * low < area < 1.1 * high for area in crops[:, 2] * crops[:, 3] / (HEIGHT * WIDTH))
        for index, rows, columns in places(batch, view):
            assert_shows(batch[f"jpg.{view}"][index], rows, columns)
            assert (batch[f"seg.png.{view}"][index].numpy() == rows.astype(int) * WIDTH + columns.astype(int)).all()
            assert np.abs(batch[f"depth.npy.{view}"][index][0].numpy() + 1 - columns).max() <= 1.01
            step = [1 / (columns[0, 1] - columns[0, 0]), 1 / (rows[1, 0] - rows[0, 0])]
            assert batch[f"flow.npy.{view}"][index][:, 0, 0].tolist() == pytest.approx(step)


@pytest.mark.parametrize("pad", [False, True])
def test_boxes_points_and_cameras_follow_each_view(tmp_path, pad):
    camera = np.array([[100, 0, 80], [0, 100, 60], [0, 0, 1]], np.float32)
    points = np.array([[70, 50], [90, 66]], np.float32)
    labelled = PHOTO | {"box.npy": npy(points.reshape(1, 4)), "dots.npy": npy(points), "k.npy": npy(camera)}
    without_objects = labelled | {"box.npy": npy(np.zeros((0, 4))), "dots.npy": npy(np.zeros((0, 2)))}
    without_photo = {name: data for name, data in labelled.items() if name != "png"}
    decode = {"box.npy": "boxes", "dots.npy": "points", "k.npy": "intrinsics"}
    batch = batch_of(tmp_path, [labelled] * 3 + [without_objects, without_photo], decode=decode, views=VIEWS, pad=pad)
    assert not set(decode) & set(batch)
    for view, (count, height, width) in SHAPES.items():
        boxes, dots, cameras = (batch[f"{name}.{view}"] for name in decode)
        assert cameras.shape == (5, count, 3, 3) and boxes[3].shape == (count, int(pad), 4)
        assert dots[4].tolist() == [points.tolist()] * count
        if pad:
            assert dots.shape == (5, count, 2, 2) and batch[f"dots.npy.{view}_lengths"].tolist() == [2, 2, 2, 0, 2]
        for row, crop in itertools.product(range(3), range(count)):
            top, left, down, across = batch[f"__crop__.{view}"][row, crop].tolist()
            moved = (points - [left, top]) * [width / across, height / down]
            if batch[f"__flipped__.{view}"][row, crop]:
                moved[:, 0] = width - moved[:, 0]
            assert np.allclose(dots[row][crop], moved, atol=1e-3)
            assert np.allclose(boxes[row][crop], np.sort(moved.clip(0, [width, height]), 0).reshape(1, 4), atol=1e-3)
            assert np.allclose(cameras[row, crop, :2, :2].abs().diag(), [100 * width / across, 100 * height / down])


@pytest.mark.parametrize(("small_part", "decoded_width"), [(0.5, 160), (0.03, 320), (0.008, 640)])
def test_one_decoding_at_the_scale_that_loses_no_view_any_detail(monkeypatch, small_part, decoded_width):
    widths = []
    decode_jpeg = simplejpeg.decode_jpeg

    def counted(*arguments, **options):
        widths.append(options["buffer"].shape[1])
        return decode_jpeg(*arguments, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", counted)
    small = {"count": 4, "resize": 40, "crop": {"random_resized": {"scale": [small_part] * 2, "ratio": [1, 1]}}}
    data = saved(Image.fromarray(RAMP).resize((640, 480)), "JPEG")
    sample = decoded({"jpg": data}, decode={"jpg": "rgb"}, views={"large": {"count": 2, "resize": 100}, "small": small})
    assert widths == [decoded_width] and sample["jpg.small"].shape == (4, 3, 40, 40)


def test_decoding_stops_only_below_the_lowest_view():
    data = saved(RAMP, "JPEG")
    crops = [Geometry(1, (HEIGHT, WIDTH), Box(top, 0, 20, 20), (20, 20), False, True) for top in (0, 60, 10)]
    pixels, _ = jpeg.decode(data, jpeg.read_header(data), crops)
    assert 80 < len(pixels) < HEIGHT


def test_views_repeat_after_a_resume_and_differ_between_epochs(tmp_path):
    def crops(batches):
        return [(batch["__crop__.local"].tolist(), batch["png.global"].tolist()) for batch in batches]

    mix = mix_of(tmp_path, [PHOTO] * 6, batch_size=2, lanes=1, views=VIEWS)
    loader = Loader(mix)
    first = crops(itertools.islice(loader, 1))
    state = json.loads(json.dumps(loader.state_dict()))
    rest, second_epoch = crops(loader), crops(loader)
    resumed = Loader(mix, num_workers=1)
    resumed.load_state_dict(state)
    assert crops(resumed) == rest
    assert all(one[0] != other[0] and one[1] != other[1] for one, other in zip(first + rest, second_epoch, strict=True))
    more = mix_of(tmp_path, [PHOTO] * 6, batch_size=2, lanes=1, views={"extra": VIEWS["local"], **VIEWS})
    assert crops(more) == first + rest
    batch = next(iter(more))
    assert not torch.equal(batch["__crop__.extra"], batch["__crop__.local"])


def test_evaluation_and_get_take_the_centre_and_values_get_the_whole_picture(tmp_path):
    subset = Subset(
        shard_of(tmp_path, [PHOTO] * 3), values={"width": lambda s: s["png"].shape[-1]}, where={"width": WIDTH}
    )
    mix = shardmix.Mixer({"d": subset}, 2, stop="once", views=VIEWS)
    batch = next(iter(mix))
    assert batch["__crop__.global"].tolist() == [[[0, 20, 120, 120]] * 2] * 2 and not batch["__flipped__.global"].any()
    assert torch.equal(mix.get("d", "001")["png.local"], batch["png.local"][0])


def test_a_view_takes_what_it_leaves_out_from_its_subset_or_the_batch(tmp_path):
    views = {"a": {"count": 2}, "b": {"resize": 8, "crop": "center", "flip": 0}}
    batch = batch_of(tmp_path, [PHOTO], views=views, resize=12, crop="none", flip=1)
    assert (batch["png.a"].shape, batch["png.b"].shape) == ((1, 2, 3, 12, 12), (1, 1, 3, 8, 8))
    assert batch["__flipped__.a"].all() and not batch["__flipped__.b"].any()
    assert [batch[f"__crop__.{view}"][0, 0, 3] for view in "ab"] == [160, 120]

    for batch in mix_of(tmp_path, [PHOTO] * 12, batch_size=2, views=views, scales={"base": 64, "min": 32, "max": 96}):
        assert batch["png.a"].shape[-2:] == batch["__scale__"] and batch["png.b"].shape[-2:] == (8, 8)
    subset = Subset(shard_of(tmp_path, [PHOTO]), split_by="aspect", aspect={"multiple": 8}, resize=56, views=views)
    batch = next(iter(shardmix.Mixer({"d": subset}, batching="per_subset")))
    assert (batch["png.a"].shape[-2:], batch["png.b"].shape[-2:]) == ((48, 64), (8, 8))


def test_videos_are_padded_along_time_and_normalized(tmp_path):
    samples = [{"mp4": video_file([RAMP] * frames)} for frames in (2, 4)]
    mix = mix_of(tmp_path, samples, decode={"mp4": "video"}, views=VIEWS, pad=True)
    batch, floats = next(iter(mix)), next(iter(Loader(mix, normalize={"mean": 1, "std": 1})))
    for view, (count, height, width) in SHAPES.items():
        clips = batch[f"mp4.{view}"]
        assert clips.shape == (2, count, 4, 3, height, width) and batch[f"mp4.{view}_lengths"].tolist() == [2, 4]
        for index, rows, columns in places(batch, view):
            assert_shows(clips[index][:2], rows, columns, error=3)
        expected = clips / 255 - 1
        expected[0, :, 2:] = 0
        torch.testing.assert_close(floats[f"mp4.{view}"], expected)


def test_views_that_keep_their_shape_are_padded(tmp_path):
    samples = [{"png": saved(pixels), "seg.npy": npy(pixels[..., 2])} for pixels in (RAMP, RAMP.swapaxes(0, 1))]
    views = {"pair": {"count": 3, "resize": {"short": 30}, "flip": 0.5}}
    mix = mix_of(tmp_path, samples, decode={"seg.npy": "mask"}, views=views, pad={"seg.npy": 255})
    batch = next(iter(Loader(mix, normalize="imagenet")))
    assert batch["png.pair_sizes"].tolist() == [[30, 40], [40, 30]] and "png.pair_lengths" not in batch
    is_padding = torch.zeros(2, 3, 40, 40, dtype=torch.bool)
    is_padding[0, :, 30:] = is_padding[1, :, :, 30:] = True
    assert torch.equal(batch["seg.npy.pair"], is_padding * 255)
    assert torch.equal(batch["png.pair"][:, :, 2] == 0, is_padding)


def test_lists_nulls_and_absent_fields(tmp_path):
    file = PHOTO["png"]
    pq.write_table(pa.table({"all": [[file, None, file], []], "one": [file, None]}), tmp_path / "a.parquet")
    fields = {"all": "all", "one": "one?", "mask": "seg?", "note": "note?"}
    mix = shardmix.Mixer(
        {"a": tmp_path / "a.parquet"}, 1, shuffle=False, fields=fields, decode={"mask": "mask"}, views=VIEWS
    )
    full, empty = itertools.islice(mix, 2)
    assert set(full) == set(empty) and not {"all", "one", "mask"} & set(full)
    assert [each is None or each.shape for each in full["all.local"][0]] == [(3, 3, 16, 24), True, (3, 3, 16, 24)]
    assert torch.equal(full["all.global"][0][2], full["one.global"][0])
    assert (empty["all.local"], empty["one.local"], empty["mask.local"], empty["note"]) == (
        [[]],
        [None],
        [None],
        [None],
    )
    assert empty["__crop__.local"].tolist() == [[[0] * 4] * 3]


@pytest.mark.filterwarnings("ignore:.*Reading on")
def test_substitutes_transforms_and_a_subset_of_text(tmp_path):
    photos = shard_of(tmp_path, [PHOTO] * 5 + [{"png": PHOTO["png"][:-200]}])
    subset = Subset(photos, views=VIEWS, transform=lambda sample: {"pixels": sample["png.local"]})
    batch = next(iter(shardmix.Mixer({"d": subset}, 6, on_error="substitute")))
    assert batch["__substituted__"].sum() == 1
    for index, rows, columns in places(batch, "local"):
        assert_shows(batch["pixels"][index], rows, columns)

    subsets = {
        "d": Subset(shard_of(tmp_path, [PHOTO], "p.tar"), views=VIEWS),
        "t": shard_of(tmp_path, [{"txt": b"a"}], "t.tar"),
    }
    batch = next(iter(shardmix.Mixer(subsets, 2, stop="once")))
    assert batch["__crop__.local"].any(2).all(1).tolist() == [name == "d" for name in batch["__subset__"]]
    apart = {batch["__subset__"][0]: batch for batch in shardmix.Mixer(subsets, batching="per_subset")}
    assert "__crop__.local" in apart["d"] and "__crop__.local" not in apart["t"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"views": {"count": 2, "resize": 8}}, "give each view a name"),
        ({"views": {"a.b": {}}}, "only letters"),
        ({"views": {"a": {"count": 0}}}, "views.a.count"),
        ({"views": {"a": {"size": 8}}}, "unknown key 'size'"),
        ({"views": {"a": {"crop": "random"}}}, "view 'a' of subset 'd' has crop: random, which needs a size"),
        ({"views": {"a": {"count": 2, "crop": "random_resized", "resize": {"short": 8}}}}, "cannot be stacked"),
        ({"views": VIEWS, "resize": 8}, "resize would do nothing"),
        ({"views": VIEWS, "scales": {"base": 32, "min": 32, "max": 64}}, "scales would size none"),
        ({"views": {"txt": {}}, "fields": {"png": "png", "png.txt": "txt"}}, "ends in the name of a view"),
        ({"views": VIEWS, "decode": {"npy": "depth"}}, "another aspect ratio"),
    ],
)
def test_refusals_when_the_mix_is_built(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        mix_of(tmp_path, [PHOTO | {"txt": b"a", "npy": npy(np.zeros((20, 90)))}], **settings)


def test_a_refusal_while_decoding_names_the_field_and_not_its_view():
    with pytest.raises(ConfigError) as refusal:
        decoded({"npy": npy(np.full((HEIGHT, WIDTH), 7.5))}, decode={"npy": "rgb"}, views=VIEWS)
    assert pasted(refusal) == {"npy": "depth"} and "global" not in str(refusal.value)


@pytest.mark.parametrize("other", [{"resize": 8}, {"views": {**VIEWS, "local": {"count": 1}}}])
def test_subsets_that_share_batches_need_the_same_views(tmp_path, other):
    shard = shard_of(tmp_path, [PHOTO])
    subsets = {"a": Subset(shard, views=VIEWS), "b": Subset(shard, **other)}
    with pytest.raises(ConfigError, match="'a' and 'b' share batches"):
        shardmix.Mixer(subsets, 2)
    assert len(list(shardmix.Mixer(subsets, batching="per_subset"))) == 2


def test_the_preview_draws_every_crop(tmp_path):
    views = {"a": {"count": 2, "resize": 32, "crop": "none"}, "b": {"count": 3, "resize": 32}}
    shard = shard_of(tmp_path, [{"png": saved(np.full((40, 60, 3), (255, 0, 255), np.uint8))}])
    config = write_config(tmp_path / "mix.yaml", subsets={"d": shard}, views=views)
    command(config, steps=1, preview=str(tmp_path / "sheet.png"))
    is_crop = (np.asarray(Image.open(tmp_path / "sheet.png")) == (255, 0, 255)).all(-1)
    corners = is_crop[1:, 1:] & ~is_crop[:-1, 1:] & ~is_crop[1:, :-1]
    assert corners.sum() == 5
    mix = shardmix.Mixer.from_config(config)
    card = _Card(next(iter(mix)), 0, mix.core.mixture.settings)
    assert card.tile_labels()[0].startswith("32x32 ")  # the size of a crop, and not of its tile

    shard = shard_of(tmp_path, [PHOTO | {"npy": npy(np.array([[60, 40, 100, 80]]))}], "boxes.tar")
    config = write_config(tmp_path / "boxes.yaml", subsets={"d": shard}, decode={"npy": "boxes"}, views=views)
    command(config, steps=1, preview=str(tmp_path / "sheet.png"))
    green = np.asarray(Image.open(tmp_path / "sheet.png"))[..., 1]
    cells = [
        (42 + 64 * (crop // 2), 8 + 128 * tile + 64 * (crop % 2))
        for tile, count in enumerate((2, 3))
        for crop in range(count)
    ]
    assert all(green[top + 4 : top + 58, left + 4 : left + 58].max() > 200 for top, left in cells)
