"""A bitmap agrees with a plain array of flags."""

import pickle

import numpy as np
import pytest

from shardmix.util.bitmap import Bitmap


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 1000])
@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
def test_members_are_found_by_number_and_by_rank(size, density):
    rng = np.random.default_rng(size)
    flags = rng.random(size) < density
    members = np.flatnonzero(flags)
    by_numbers, by_flags = Bitmap(size), Bitmap(size)
    by_numbers.add(rng.permutation(members.repeat(2)))
    for start in range(0, size, 13):
        by_flags.add_flagged(start, flags[start : start + 13])
    assert by_numbers.packed == by_flags.packed == np.packbits(flags, bitorder="little").tobytes()

    bitmap = Bitmap(size, bytes(by_flags.packed))
    assert np.array_equal(bitmap.contains(np.arange(size)), flags)
    assert np.array_equal(bitmap.flags(size // 3, size), flags[size // 3 :])
    ranked = pickle.loads(pickle.dumps(bitmap.ranked()))
    assert ranked.count == len(members)
    assert np.array_equal(ranked.at(np.arange(len(members))), members)
    assert np.array_equal(ranked.count_below(np.arange(size + 1)), np.append(0, flags.cumsum()))

    by_numbers.remove(by_flags)
    assert not by_numbers.flags(0, size).any()
