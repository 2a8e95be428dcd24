"""The fast resize, against Pillow's."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from tests.support.pictures import decoded

pytestmark = pytest.mark.quick

LEAST_PSNR = 30  # dB, as docs/performance.md states


def resize(data, size, exact):
    return decoded({"png": data}, decode={"png": "rgb"}, resize=size, exact_resize=exact)["png"]


def picture(height, width):
    """Smooth colours with hard edges and some noise on top."""
    rng = np.random.default_rng(0)
    image = Image.fromarray(rng.integers(0, 256, (9, 12, 3), np.uint8)).resize(
        (width, height), Image.Resampling.BICUBIC
    )
    for x, y, colour in zip(rng.integers(0, width, 12), rng.integers(0, height, 12), rng.integers(0, 256, (12, 3))):
        ImageDraw.Draw(image).ellipse((x, y, x + width // 6, y + height // 8), tuple(colour.tolist()))
    return Image.fromarray((np.asarray(image) + rng.normal(0, 5, (height, width, 3))).clip(0, 255).astype(np.uint8))


def check(image, size, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    upright = ImageOps.exif_transpose(Image.open(file)).convert("RGBA")
    upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    scale = min(upright.height / size[0], upright.width / size[1])
    height, width = (max(1, round(side * scale)) for side in size)
    top, left = (upright.height - height) // 2, (upright.width - width) // 2
    centre = upright.resize(size[::-1], Image.Resampling.BICUBIC, (left, top, left + width, top + height))
    expected = np.asarray(centre).transpose(2, 0, 1)
    np.testing.assert_array_equal(resize(file.getvalue(), size, exact=True), expected)
    error = resize(file.getvalue(), size, exact=False) - expected.astype(float)
    assert 10 * np.log10(255**2 / max(np.mean(error**2), 1e-9)) >= LEAST_PSNR


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(224, 224), (96, 160)])
@pytest.mark.parametrize(
    "source", [(480, 640), (375, 500), (1203, 901), (449, 451), (224, 225), (33, 47), (900, 230), (1, 1)]
)
def test_sizes(source, size, kind):
    check(picture(*source), size, kind)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("LA", "PNG"), ("P", "GIF"), ("1", "PNG"), ("RGBA", "WEBP")],
)
def test_modes(mode, kind):
    image = picture(480, 640).convert(mode)
    if "A" in mode:
        image.putalpha(picture(640, 480).convert("L").resize(image.size))
    check(image, (128, 128), kind)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_exif_orientation(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    check(picture(300, 400), (64, 96), kind, exif=exif)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_fine_stripes_turn_grey_instead_of_aliasing(kind):
    file = io.BytesIO()
    Image.fromarray(np.tile(np.uint8([0, 255]), (700, 350))).save(file, kind, quality=95)
    assert abs(resize(file.getvalue(), (100, 100), exact=False) - 127.5).max() < 12


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    file = io.BytesIO()
    Image.fromarray(np.full((8, 8), 0x8000, np.uint16)).save(file, "PNG")
    assert np.unique(resize(file.getvalue(), (4, 4), exact=False)).tolist() == [128]
