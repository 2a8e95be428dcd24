"""`crop: none`, the evaluation crop, a `resize` that keeps the shape, and padded pictures."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

import shardmix
from tests.process.test_images import picture
from tests.support.pictures import batch_of, decoded, mix_of, npy, saved, shard_of

EVALUATION = {"resize": 224, "crop": {"center": {"fraction": 0.875}}}
SHORT = {"resize": {"short": 20, "max": 40}}


def psnr(pixels, image):
    error = np.asarray(pixels, float).transpose(1, 2, 0) - np.asarray(image)
    return 10 * np.log10(255**2 / max(np.mean(error**2), 1e-9))


def resized_and_cropped(data):
    """What torchvision's Resize(256) and CenterCrop(224) do with Pillow."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    width, height = (256 * side // min(image.size) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    return image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))


@pytest.mark.parametrize(
    ("size", "turn"), [((375, 500), 1), ((500, 333), 6), ((512, 683), 3), ((1203, 1601), 8), ((90, 131), 1)]
)
def test_the_evaluation_crop_is_pillows(size, turn):
    data = saved(picture(*size), "JPEG", turn, quality=90)
    expected = resized_and_cropped(data)
    assert psnr(decoded({"jpg": data}, **EVALUATION)["jpg"], expected) >= 35
    assert psnr(decoded({"jpg": data}, exact_resize=True, **EVALUATION)["jpg"], expected) >= 55


@pytest.mark.parametrize("size", [(512, 683), (1030, 1400)])
def test_the_evaluation_crop_is_pillows_in_fine_detail_too(size):
    detail = np.random.default_rng(0).integers(0, 256, (size[0] // 4, size[1] // 4), np.uint8)
    data = saved(Image.fromarray(detail).resize(size[::-1]).convert("RGB"), "JPEG", quality=90)
    assert psnr(decoded({"jpg": data}, **EVALUATION)["jpg"], resized_and_cropped(data)) >= 35


@pytest.mark.parametrize("stop", ["total", "once"])
def test_crop_none_stretches_the_whole_picture_and_its_maps(tmp_path, stop):
    photo = picture(48, 128)
    files = {"png": saved(photo), "npy": npy(np.tile(np.arange(64), (24, 1)))}
    batch = batch_of(tmp_path, [files], decode={"png": "rgb", "npy": "mask"}, resize=32, crop="none", stop=stop)
    assert batch["__crop__"].tolist() == [[0, 0, 48, 128]]
    assert psnr(batch["png"][0], photo.resize((32, 32), Image.Resampling.BICUBIC)) >= 45
    assert batch["npy"][0, 0].tolist() == list(range(1, 64, 2))


def photos(*sizes):
    return [{"png": saved(np.full((*size, 3), 9, np.uint8)), "npy": npy(np.ones(size, int))} for size in sizes]


def test_short_keeps_the_shape_and_pad_brings_pictures_to_one_size(tmp_path):
    settings = SHORT | {"decode": {"png": "rgb", "npy": "mask"}}
    samples = photos((40, 60), (15, 10), (10, 80))
    sizes = [[20, 30], [30, 20], [5, 40]]
    batch = batch_of(tmp_path, samples, pad={"npy": 255}, **settings)
    assert batch["png_sizes"].tolist() == batch["npy_sizes"].tolist() == sizes
    assert (batch["png"].shape, batch["npy"].shape) == ((3, 3, 30, 40), (3, 30, 40))
    for row, (height, width) in enumerate(sizes):
        is_real = np.zeros((30, 40), bool)
        is_real[:height, :width] = True
        assert (batch["png"][row].numpy() == np.where(is_real, 9, 0)).all()
        assert (batch["npy"][row].numpy() == np.where(is_real, 1, 255)).all()
    assert mix_of(tmp_path, samples, **settings).get("d", "001")["png"].shape == (3, 30, 20)
    with pytest.raises(shardmix.DataError, match="set pad: true"):
        batch_of(tmp_path, samples, **settings)


def test_a_video_is_padded_in_time_and_in_size(tmp_path):
    samples = [{"npy": npy(np.ones(shape, np.uint8))} for shape in [(2, 10, 20, 3), (5, 20, 10, 3)]]
    batch = batch_of(tmp_path, samples, decode={"npy": "video"}, pad=True, **SHORT)
    assert batch["npy"].shape == (2, 5, 3, 40, 40)
    assert (batch["npy_lengths"].tolist(), batch["npy_sizes"].tolist()) == ([2, 5], [[20, 40], [40, 20]])


def test_a_batch_of_only_a_substitute_has_the_same_fields(tmp_path):
    samples = [{"png": b"junk"}] + [{"png": saved(picture(40, 60))}] * 4
    with pytest.warns(match="png"):
        batch = batch_of(tmp_path, samples, batch_size=1, pad=True, on_error="substitute", **SHORT)
    assert (batch["__substituted__"].tolist(), batch["png_sizes"].tolist()) == ([True], [[20, 30]])
    assert "png_lengths" not in batch


def test_short_goes_with_random_crops_and_aspect_buckets_in_workers(tmp_path):
    path = shard_of(tmp_path, photos(*[(40, 60), (60, 40)] * 4))
    subset = shardmix.Subset(path, split_by="aspect", fields=["png"], crop="random_resized", resize={"short": 20})
    mix = shardmix.Mixer({"d": subset}, 4, batching="per_subset", pad=True, stop="total")
    batches = list(shardmix.Loader(mix, num_workers=1))
    assert len(batches) == 2
    for batch in batches:
        for size, crop in zip(batch["png_sizes"].tolist(), batch["__crop__"][:, 2:].tolist()):
            assert size == [round(side * (20 / min(crop))) for side in crop]


def test_the_trainer_pads_pictures_and_masks_the_padding(tmp_path):
    pytest.importorskip("transformers", exc_type=ImportError)  # the lowest versions do not suffice for it
    from shardmix.huggingface.collation import Collation, ModelInfo

    mix = mix_of(tmp_path, photos((40, 60), (15, 10)), fields={"pixel_values": "png"}, pad=True, **SHORT)
    model = ModelInfo({"pixel_values", "pixel_mask"}, False, (), [], None, None, None)
    fields = Collation(mix.core.mixture, model)([mix.get("d", "000"), mix.get("d", "001")])[0]
    assert fields["pixel_values"].shape == (2, 3, 30, 30)
    assert fields["pixel_mask"].tolist() == (fields["pixel_values"][:, 0] == 9).long().tolist()


def channels_last(sample):
    return sample | {"png": sample["png"].permute(1, 2, 0)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resize": {"shrt": 8}}, "resize: unknown key 'shrt'. Did you mean 'short'"),
        ({"resize": {"short": 0}}, "resize.short: should be greater"),
        ({"resize": {"short": 8, "max": 4}}, "cannot be below 8"),
        (SHORT | {"crop": "random"}, "Give resize a size"),
        (EVALUATION | SHORT, "Give resize a size"),
        ({"crop": EVALUATION["crop"]}, "needs a size"),
        ({"resize": 8, "crop": {"center": {"fraction": 256}}}, "less than or equal to 1"),
        (SHORT | {"pad": True, "transform": channels_last}, "channels first"),
        ({"resize": {"short": 100}, "limits": {"image_pixels": 5000}}, "Set resize.max"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, message):
    with pytest.raises(shardmix.ShardmixError, match=message):
        batch_of(tmp_path, photos((40, 60)), fields=["png"], **settings)
