"""Packed columns and JSON values."""

import numpy as np
import pytest

from shardmix.util.compact import pack_columns, pack_json, unpack_columns, unpack_json


def test_columns_of_any_range_come_back():
    rng = np.random.default_rng(0)
    columns = [np.empty(0, np.int64), np.full(5, -7), np.array([-(2**61), 0, 2**61])]
    columns += [rng.integers(-3, 2**bits, 100) for bits in (1, 8, 9, 31, 40)]
    found = unpack_columns(pack_columns(*columns), len(columns))
    assert [column.tolist() for column in found] == [column.tolist() for column in columns]


def test_values_that_lie_close_together_take_about_a_byte():
    assert len(pack_columns(np.random.default_rng(0).poisson(10**2, 10_000) + 10**9)) < 10_000


@pytest.mark.parametrize("damage", [lambda text: text[:-8], lambda text: "é" + text, lambda text: text[8:], str.upper])
def test_damage_is_a_value_error(damage):
    with pytest.raises(ValueError, match="packed value"):
        unpack_columns(damage(pack_columns(np.arange(300))), 1)
    with pytest.raises(ValueError, match="packed value"):
        unpack_json(damage(pack_json({"numbers": list(range(300))})))


def test_columns_that_are_not_there_are_a_value_error():
    with pytest.raises(ValueError, match="is missing"):
        unpack_columns(pack_columns(np.arange(3)), 2)
    with pytest.raises(ValueError, match="is incomplete"):
        unpack_columns(pack_json("no columns of numbers at all"), 1)
