"""Joining samples: exact values, padding, and advice that fits."""

import numpy as np
import pytest
import torch

import shardmix
from tests.support.pictures import batch_of, npy, saved

pytestmark = pytest.mark.quick


def joined(*values):
    return shardmix.collate([{"x": value} for value in values])["x"]


@pytest.mark.parametrize(
    ("values", "is_tensor"),
    [
        ([1, 2.5], True),
        ([2**63 + 1, 2**63 + 2], True),
        ([2**63 + 12345, 6000000000000000001], False),
        ([2**53 + 1, 0.5], False),
        ([np.uint64(2**60 + 1), np.int8(-1)], False),
        ([10**30, 1], False),
    ],
)
def test_numbers_are_never_rounded(values, is_tensor):
    got = joined(*values)
    assert isinstance(got, torch.Tensor) == is_tensor
    assert (got.tolist() if is_tensor else got) == values


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (np.float32([1.5]), np.int64([2]), torch.float32),
        (np.float16([1.5]), np.int64([70001]), torch.float64),
        (np.uint8([200]), np.int8([-1]), torch.int16),
        (np.uint16([60000]), np.int32([-1]), torch.int64),
        (np.array([3], ">i4"), np.array([True]), torch.int32),
    ],
)
def test_arrays_of_two_types_get_one_that_holds_both(first, second, dtype):
    got = joined(first, second)
    assert (got.dtype, got.tolist()) == (dtype, [first.tolist(), second.tolist()])


def test_arrays_that_no_type_holds_are_refused():
    with pytest.raises(shardmix.DataError, match=r"'x' cannot be stacked.*float64, int64"):
        joined(np.array([0.5]), np.array([2**53 + 1]))


@pytest.mark.parametrize(
    ("make", "shapes", "cure"),
    [
        (torch.zeros, [(100,), (90,)], "pad: true"),
        (torch.zeros, [(100, 2), (90, 2)], "pad: true"),
        (torch.zeros, [(100, 2), (90, 1)], "mono"),
        (torch.zeros, [(8, 3, 4, 4), (6, 3, 4, 4)], "pad: true"),
        (torch.zeros, [(8, 3, 4, 4), (8, 3, 4, 5)], "resize"),
        (torch.zeros, [(3, 4, 4), (3, 5, 4)], "resize"),
        (torch.zeros, [(80, 100), (80, 90)], "pad: true"),
        (np.zeros, [(40, 40), (50, 50)], "kind depth or mask"),
    ],
)
def test_advice_fits_the_shapes(make, shapes, cure):
    with pytest.raises(shardmix.DataError, match=cure) as error:
        joined(*map(make, shapes))
    assert ("pad" in cure) != ("pad" not in str(error.value))


def ragged(*lengths):
    return [{"npy": npy(np.ones((n, 2), np.int16)), "png": saved(np.zeros((4, 4, 3), np.uint8))} for n in lengths]


@pytest.mark.parametrize("collate", [None, lambda samples: shardmix.collate(samples)])
def test_pad_adds_zeros_and_lengths_to_arrays_but_not_to_images(tmp_path, collate):
    batch = batch_of(tmp_path, ragged(1, 3, 0), decode=True, pad=True, flip=0, collate=collate)
    assert (batch["npy"][..., 0].tolist(), batch["npy"].dtype) == ([[1, 0, 0], [1, 1, 1], [0, 0, 0]], torch.int16)
    assert {name: batch[name].tolist() for name in batch if "_lengths" in name} == {"npy_lengths": [1, 3, 0]}


def test_lengths_are_there_when_they_happen_to_be_equal(tmp_path):
    assert batch_of(tmp_path, ragged(2, 2), decode=True, pad=True)["npy_lengths"].tolist() == [2, 2]


def test_masks_are_not_padded_with_a_class(tmp_path):
    with pytest.raises(shardmix.DataError, match="Set resize"):
        batch_of(tmp_path, ragged(3, 4), decode={"npy": "mask"}, pad=True)


def test_pad_overwrites_no_field(tmp_path):
    with pytest.raises(shardmix.ConfigError, match="npy_lengths"):
        batch_of(tmp_path, [ragged(1)[0] | {"npy_lengths": b"x"}], decode=True, pad=True)


@pytest.mark.parametrize(
    "change", [lambda image: image.add_(1), lambda image: image + 1, lambda image: image.transpose_(1, 2)]
)
def test_what_a_transform_does_to_a_picture_reaches_the_batch(tmp_path, change):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    batch = batch_of(tmp_path, [{"png": saved(pixels)}] * 2, decode=True, transform=lambda s: {"png": change(s["png"])})
    assert batch["png"].tolist() == [change(torch.tensor(pixels).permute(2, 0, 1)).tolist()] * 2
    assert batch["png"].is_contiguous()
