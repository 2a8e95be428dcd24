"""The short cuts of the JPEG decoder and the fast resize, against the long way."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

import shardmix
from shardmix.process.geometry.picture import Box, Geometry, downscale_factor
from shardmix.process.geometry.resampling import resample_filtered
from shardmix.process.media import jpeg
from shardmix.util.images import open_image, orientation
from tests.support.pictures import decoded, saved

NOISE = np.random.default_rng(0).integers(0, 256, (97, 83, 3), np.uint8)
ENCODINGS = {
    "4:4:4": {"subsampling": 0},
    "4:2:2": {"subsampling": 1},
    "4:2:0": {"subsampling": 2},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
}


def geometry_of(box, size, bilinear=True):
    return Geometry(1, NOISE.shape[:2], Box(*box), size, flipped=False, bilinear=bilinear)


@pytest.mark.parametrize("encoding", [*ENCODINGS, "grey"])
@pytest.mark.parametrize("side", [48, 20, 10, 5])  # which are decoded at 1, 1/2, 1/4 and 1/8
def test_stopping_early_changes_no_pixel_of_the_crop(encoding, side):
    data = saved(NOISE[..., 0] if encoding == "grey" else NOISE, "JPEG", **ENCODINGS.get(encoding, {}))
    stopped_early = 0
    for top in range(58):
        geometry = geometry_of((top, 8, 40, 40), (side, side), bilinear=top % 3 > 0)
        factor = downscale_factor(geometry.box, geometry.size)
        image = Image.open(io.BytesIO(data))
        image.draft("RGB", (image.width // factor, image.height // factor))
        whole = np.asarray(image.convert("RGB"))
        pixels, downscale = jpeg.decode(data, jpeg.read_header(data), [geometry])
        stopped_early += len(pixels) < len(whole)
        np.testing.assert_array_equal(
            resample_filtered(pixels, geometry, False, downscale), resample_filtered(whole, geometry, False, factor)
        )
    assert stopped_early == 0 if encoding == "progressive" else stopped_early > 10


@pytest.mark.parametrize("bilinear", [True, False])
@pytest.mark.parametrize("size", [(16, 16), (40, 40), (41, 42), (64, 83)])
@pytest.mark.parametrize("channels", [3, 4])
def test_a_crop_is_resized_as_pillow_does_it_up_to_every_edge(size, bilinear, channels):
    """Sizes such as 41 and 83 equal the rows or columns that torch is given, which it would not resize."""
    pixels = np.dstack([NOISE // 2 + 64, NOISE[..., :1]])[..., :channels].copy()  # too dull to clip
    kernel = Image.Resampling.BILINEAR if bilinear else Image.Resampling.BICUBIC
    for top in (0, 9, 53, 54, 55, 56, 57):
        for left in (0, 1, 9, 39, 40, 41, 42, 43):
            from_corner = Image.fromarray(pixels[top:, left:, :3])
            expected = np.asarray(from_corner.resize(size[::-1], kernel, (0, 0, 40, 40)), int)
            result = resample_filtered(pixels, geometry_of((top, left, 40, 40), size, bilinear), exact=False)
            assert np.abs(result.transpose(1, 2, 0) - expected).max() <= 2


@pytest.mark.parametrize("encoding", ["4:2:0", "progressive", "restarts"])
def test_a_broken_table_among_the_pixels_is_an_error_wherever_the_crop_lies(encoding):
    data = saved(NOISE, "JPEG", **ENCODINGS[encoding])
    place = len(data) * 3 // 4
    broken = data[:place] + b"\xff\xc4\0\x30" + b"\x77" * 60 + data[place:]
    for top in range(0, 57, 8):
        assert jpeg.decode(broken, jpeg.read_header(broken), [geometry_of((top, 0, 40, 40), (32, 32))]) is None
    if encoding == "progressive":  # of which no pixel can be read
        for key in range(5):
            with pytest.raises(shardmix.DataError, match="cannot decode 'jpg'"):
                decoded({"jpg": broken}, key, decode={"jpg": "rgb"}, resize=32, crop="random_resized")


@pytest.mark.parametrize("damage", [b"\xff\xfe\xff\xff", b"\xff\xd9"], ids=["skips the rest", "ends the file"])
def test_pillow_decides_on_a_corrupt_later_scan_wherever_the_crop_lies(damage):
    data = saved(NOISE, "JPEG", progressive=True)
    place = data.index(b"\xff\xda", data.index(b"\xff\xda") + 2) + 40
    broken = data[:place] + damage + data[place:]
    for top in range(0, 57, 8):
        assert jpeg.decode(broken, jpeg.read_header(broken), [geometry_of((top, 0, 40, 40), (32, 32))]) is None


def test_a_file_with_a_scan_for_each_channel_has_several():
    data = saved(NOISE, "JPEG")
    place = data.index(b"\xff\xda") + 4
    assert jpeg.read_header(data).has_one_scan
    assert jpeg.read_header(saved(NOISE[..., 0], "JPEG")).has_one_scan
    assert not jpeg.read_header(data[:place] + b"\1" + data[place + 1 :]).has_one_scan


def test_a_warning_about_the_header_gives_no_unwritten_pixels():
    data = saved(NOISE, "JPEG")
    place = data.index(b"\xff\xda")
    with_junk = data[:place] + b"junk" + data[place:]
    settings = {"resize": 32, "crop": "random_resized"}
    np.testing.assert_array_equal(
        decoded({"jpg": with_junk}, **settings)["jpg"], decoded({"jpg": data}, **settings)["jpg"]
    )


def exif(order, *entries):
    """An EXIF segment's content. Each entry is a tag, a type, and a value that fits its four bytes."""
    table = b"".join(
        struct.pack(f"{order}HHI{'H2x' if kind == 3 else 'I'}", tag, kind, 1, value) for tag, kind, value in entries
    )
    start = b"II*\0" if order == "<" else b"MM\0*"
    return b"Exif\0\0" + start + struct.pack(f"{order}IH", 8, len(entries)) + table + bytes(4)


XMP = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="8"/>'
UNIT = (0x128, 3, 2)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("order", "<>")
def test_the_orientation_is_the_one_that_pillow_reads(order):
    plain = saved(NOISE, "JPEG")
    cases = [
        ([], None),
        ([XMP], None),
        ([exif(order, UNIT)], None),
        ([exif(order, UNIT), XMP], 8),
        ([exif(order, (0x112, 3, 1), UNIT), XMP], 1),
        ([XMP, exif(order, (0x112, 3, 6), UNIT)], 6),
        ([exif(order, (0x112, 4, 3))], 3),
        ([exif(order, (0x112, 3, 0))], None),
        ([exif(order, (0x112, 3, 6), UNIT)[:-10]], 6),
        ([b"Exif\0\0junk"], None),
    ]
    for contents, expected in cases:
        segments = [b"\xff\xe1" + (len(content) + 2).to_bytes(2) + content for content in contents]
        data = b"".join([plain[:2], *segments, plain[2:]])
        assert jpeg.read_orientation(data, jpeg.read_header(data)) == orientation(open_image(data)) == expected
