"""Values arrive as they were stored, or are refused."""

import gzip
import io
import json
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import shardmix
from tests.support.data import warnings_of
from tests.support.pictures import batch_of, decoded, mix_of, npy, pasted, png_chunk, raw_png, saved, shard_of

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("error::shardmix.ShardmixWarning")]

IDS = np.array([[0, 1, 2, 3], [3, 2, 1, 0]], np.uint8)
DEEP = np.array([[500, 1000, 8000, 60000], [1, 257, 65535, 0]], np.uint16)
PHOTO = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)


def with_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette([9, 9, 9, 200, 0, 0, 9, 9, 9, 0, 0, 200])
    return image


def deep_png(channels, colour_type):
    values = np.dstack([DEEP // (channel + 1) for channel in range(channels)])
    return raw_png([row.astype(">u2").tobytes() for row in values], 4, 16, colour_type), values


PHOTOMETRIC = b"\x06\x01\x03\0\x01\0\0\0\x01", b"\x06\x01\x03\0\x01\0\0\0\0"  # the tag with 1, and with 0
STORED = {
    "grey": (saved(IDS), IDS),
    "palette": (saved(with_palette(IDS)), IDS),
    "palette with transparency": (saved(with_palette(IDS), transparency=0), IDS),
    "1 bit": (saved(IDS > 1), IDS > 1),
    "2 bits": (raw_png([b"\x1b", b"\xe4"], 4, 2, 0), IDS),
    "4 bits": (raw_png([b"\x01\x23", b"\x32\x10"], 4, 4, 0), IDS),
    "16 bits": (saved(DEEP), DEEP),
    "16-bit TIFF": (saved(DEEP, "TIFF", compression="tiff_lzw"), DEEP),
    "big-endian TIFF": (saved(DEEP.astype(">u2"), "TIFF"), DEEP),
    "signed TIFF": (saved(DEEP.astype(np.int32) - 70000, "TIFF"), DEEP.astype(int) - 70000),
    "min-is-white TIFF": (saved(IDS, "TIFF").replace(*PHOTOMETRIC), IDS),
    "float TIFF": (saved(DEEP.astype(np.float32), "TIFF"), DEEP),
    "PGM up to 3": (b"P5 4 2 3\n" + IDS.tobytes(), IDS),
    "PGM up to 65000": (b"P5 4 2 65000\n" + (DEEP // 2).astype(">u2").tobytes(), DEEP // 2),
    "npy": (npy(DEEP.astype(">i8")), DEEP),
    "npy with one channel": (npy(np.asfortranarray(DEEP[..., None])), DEEP),
}


@pytest.mark.parametrize("name", STORED)
def test_masks_and_depth_have_the_stored_values(tmp_path, name):
    data, values = STORED[name]
    batch = batch_of(tmp_path, [{"a": data, "b.gz": gzip.compress(data)}], decode={"a": "mask", "b.gz": "depth"})
    assert (batch["a"].dtype, batch["b.gz"].dtype) == (torch.int64, torch.float32)
    assert (batch["a"].tolist(), batch["b.gz"].tolist()) == ([values.tolist()], [[values.tolist()]])
    larger = decoded({"a": data}, decode={"a": "mask"}, resize=(6, 12))["a"]
    assert larger.tolist() == values.repeat(3, 0).repeat(3, 1).tolist()


@pytest.mark.parametrize(("channels", "colour_type"), [(2, 4), (3, 2), (4, 6)])
def test_depth_keeps_16_bits_of_every_channel(channels, colour_type):
    data, values = deep_png(channels, colour_type)
    assert decoded({"png": data}, decode={"png": "depth"})["png"].tolist() == values.transpose(2, 0, 1).tolist()


def test_depth_that_was_saved_with_its_channels_first():
    assert decoded({"npy": npy(np.zeros((1, 64, 80)))}, decode={"npy": "depth"})["npy"].shape == (1, 64, 80)


def test_dark_16_bit_photos_are_scaled_like_bright_ones():
    assert decoded({"png": saved(np.full((4, 4), 200, np.uint16))}, decode={"png": "rgb"})["png"].max() == 0


def test_depth_keeps_holes():
    values = np.array([[np.nan, np.inf], [-1.5, 0]], np.float32)
    np.testing.assert_array_equal(decoded({"npy": npy(values)}, decode={"npy": "depth"})["npy"], values[None])


def test_a_mask_may_be_saved_as_grey_in_colour_channels():
    data = saved(Image.fromarray(IDS).convert("RGBA"))
    assert decoded({"png": data}, decode={"png": "mask"})["png"].tolist() == IDS.tolist()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(PHOTO), "3 channels that differ"),
        (npy(np.array([[0.5]])), "not whole numbers"),
        (npy(np.array([[2**63 + 1]], np.uint64)), "not whole numbers"),
        (npy(np.zeros(4)), r"not \[H, W\]"),
        (npy(np.array([[{}]])), "allow_pickle"),
    ],
)
def test_what_is_no_mask_is_refused(data, message):
    with pytest.raises(shardmix.DataError, match=message):
        decoded({"x": data}, decode={"x": "mask"})


@pytest.mark.parametrize(
    "files",
    [{"png": saved(PHOTO)}, {"png": saved(PHOTO[..., 0])}, {"png": saved(Image.fromarray(PHOTO).convert("RGBA"))}],
)
def test_ordinary_images_give_no_warning(tmp_path, files):
    assert batch_of(tmp_path, [files], resize=8)["png"].shape == (1, 3, 8, 8)


@pytest.mark.parametrize(
    "data", [saved(DEEP), saved(DEEP.astype(np.int32), "TIFF"), saved((DEEP >> 8) / np.float32(255), "TIFF"), npy(DEEP)]
)
def test_a_deep_photo_is_scaled_by_a_fixed_factor(data):
    assert decoded({"x": data}, decode={"x": "rgb"})["x"][0].tolist() == (DEEP >> 8).tolist()


@pytest.mark.parametrize(
    ("data", "kind", "cure"),
    [
        (saved(DEEP.astype(np.float32), "TIFF"), "rgb", "depth"),
        (saved(DEEP.astype(np.int32) * 4, "TIFF"), "rgb", "depth"),
        (npy(np.array([[2**24 + 1]])), "depth", "mask"),
        (saved(IDS, "TIFF", save_all=True, append_images=[Image.fromarray(IDS)]), "mask", None),
    ],
    ids=["floats", "32 bits", "large ids", "pages"],
)
def test_what_a_kind_cannot_hold_is_refused(data, kind, cure):
    with pytest.raises(shardmix.ConfigError) as refusal:
        decoded({"x": data}, decode={"x": kind})
    assert pasted(refusal) == {"x": cure or {kind: {"read": "module:function"}}}


BLENDED, DROPPED = [[255, 255, 255], [0, 100, 0], [127, 127, 127]], [[0, 0, 0], [0, 100, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("kind", "colours"),
    [
        ("auto", BLENDED),
        ("rgb", BLENDED),
        ({"rgb": {"background": "#FFFFFF"}}, BLENDED),
        ({"rgb": {"background": [0, 0, 200]}}, [[0, 0, 200], [0, 100, 0], [0, 0, 100]]),
        ({"rgb": {"background": "none"}}, DROPPED),
        ({"rgb": {"background": None}}, DROPPED),
    ],
)
def test_transparent_pixels_are_blended_over_the_background(tmp_path, kind, colours):
    pixels = np.array([[[0, 0, 0, 0], [0, 100, 0, 255], [0, 0, 0, 128]]], np.uint8)
    batch = batch_of(tmp_path, [{"png": saved(pixels)}], decode={"png": kind})
    assert batch["png"][0, :, 0].T.tolist() == colours


def with_segment(jpeg, marker, content):
    return jpeg[:2] + bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content + jpeg[2:]


JPEG, PNG = saved(PHOTO, "JPEG"), saved(PHOTO)
BAD_METADATA = {
    "EXIF": saved(PHOTO, "JPEG", exif=b"Exif\0\0junkjunkjunk", dpi=(72, 72)),
    "short EXIF": with_segment(JPEG, 0xE1, b"Exif\0\0II*\0\xff\xff"),
    "JFIF": with_segment(JPEG, 0xE0, b"JFIF"),
    "ICC": with_segment(JPEG, 0xE2, b"ICC_PROFILE\0"),
    "PNG EXIF": PNG[:33] + png_chunk(b"eXIf", b"junk") + PNG[33:],
    "PNG checksum": PNG[:33] + png_chunk(b"tEXt", b"a\0b")[:-1] + b"!" + PNG[33:],
    "PNG text behind the pixels": PNG[:-12] + png_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))) + PNG[-12:],
}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", BAD_METADATA)
def test_damaged_metadata_costs_no_picture(tmp_path, name):
    data, clean = BAD_METADATA[name], PNG if "PNG" in name else JPEG
    for settings in ({"decode": True}, {"resize": 16}, {"resize": 16, "exact_resize": True}):
        np.testing.assert_array_equal(
            decoded({"png": data}, **settings)["png"], decoded({"png": clean}, **settings)["png"]
        )
    subset = shardmix.Subset(shard_of(tmp_path, [{"png": data}]), split_by="aspect")
    assert next(iter(shardmix.Mixer({"d": subset}, batching="per_subset")))["__subset__"] == ["d/2:1"]


def test_a_jpeg_that_a_strict_decoder_refuses_is_read_as_pillow_reads_it():
    data = JPEG[:-2] + b"junk" * 8 + JPEG[-2:]
    np.testing.assert_array_equal(
        decoded({"jpg": data}, decode=True)["jpg"].transpose(1, 2, 0), Image.open(io.BytesIO(data))
    )


def test_text_with_a_byte_order_mark(tmp_path):
    batch = batch_of(tmp_path, [{"cls": b"\xef\xbb\xbf3\r\n", "txt": b"\xef\xbb\xbfcat"}], decode=True)
    assert (batch["txt"], batch["cls"].tolist()) == (["cat"], [3])


def test_kinds_bytes_and_functions(tmp_path):
    files = {"a.png": PNG, "b.png": PNG, "json": b"[1]", "txt": b"abc", "cls": b"1"}
    kinds = {"a.png": "bytes", "json": "json:loads", "txt": len}
    batch = batch_of(tmp_path, [files], decode=kinds, resize=8)
    assert [batch[name] for name in ("a.png", "json", "cls")] == [[PNG], [[1]], [b"1"]]
    assert (batch["txt"].tolist(), batch["b.png"].shape) == ([3], (1, 3, 8, 8))


def test_an_exception_in_a_function_is_damage(tmp_path):
    samples, settings = [{"x": b"1"}, {"x": b"{"}], {"decode": {"x": json.loads}}
    with pytest.raises(shardmix.DataError, match="sample '001': cannot decode 'x': JSONDecodeError"):
        batch_of(tmp_path, samples, **settings)
    with pytest.warns(shardmix.ShardmixWarning):
        assert batch_of(tmp_path, samples, **settings, on_error="substitute")["x"].tolist() == [1, 1]


@pytest.mark.parametrize("decode", [False, True])
def test_a_picked_field_that_a_sample_lacks(tmp_path, decode):
    samples = [{"cls": b"1", "txt": b"a"}, {"txt": b"b"}, {"cls": b"1"}, {"txt": b"d"}]
    settings = {"fields": {"label": "cls", "text": "txt?"}, "decode": decode}
    loader, batches = shardmix.Loader(mix_of(tmp_path, samples, **settings)), []
    [warning] = warnings_of(lambda: batches.extend(loader))
    assert "sample '001': it lacks the field 'label'" in warning
    assert ([label is None for label in batches[0]["label"]], loader.stats()["missing_fields"]) == ([0, 1, 0, 1], 2)
    with pytest.warns(shardmix.ShardmixWarning, match="lacks the field 'label'"):
        batch = batch_of(tmp_path, samples, **settings, on_error="substitute")
    assert (batch["__substituted__"].tolist(), None in list(batch["label"])) == ([0, 1, 0, 1], False)
