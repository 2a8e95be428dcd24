"""The arrays of a packed batch, against a loop over single tokens."""

import numpy as np
import pytest
import torch

from shardmix.process.row_arrays import fill_rows

LENGTH = 24


def token_by_token(rows, paddings, multiples):
    """`rows` has each piece as its ids and its labels."""
    table = []
    for pieces, padding, multiple in zip(rows, paddings, multiples):
        row = []
        for number, (ids, labels) in enumerate(pieces):
            row += [(token, at, number, label if at else -100) for at, (token, label) in enumerate(zip(ids, labels))]
            row += [(padding, len(ids) + at, -1, -100) for at in range(-len(ids) % multiple)]
        table.append(row + [(padding, at, -1, -100) for at in range(LENGTH - len(row))])
    return dict(zip(["input_ids", "position_ids", "sequence_ids", "labels"], np.moveaxis(table, 2, 0).tolist()))


def random_lengths(rng, multiple, is_full):
    room = LENGTH if is_full else rng.integers(LENGTH // multiple + 1) * multiple
    while room:
        padded = rng.integers(1, room // multiple + 1) * multiple
        room -= padded
        yield padded if is_full else padded - rng.integers(multiple)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.uint64, np.int64])
@pytest.mark.parametrize("is_full", [False, True])
def test_the_arrays_are_those_of_a_plain_loop(dtype, is_full):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        count, has_labels, is_by_row = rng.integers(1, 5), seed % 2, seed % 3
        multiples = rng.choice([1, 1, 4, 24], count if is_by_row else 1).repeat(1 if is_by_row else count)
        paddings = rng.integers(9, size=count if is_by_row else 1).repeat(1 if is_by_row else count)
        lengths = [list(random_lengths(rng, multiple, is_full)) for multiple in multiples]
        flat_lengths = np.array([length for row in lengths for length in row], np.int64)
        ids = rng.integers(2**16, size=flat_lengths.sum())
        labels = rng.choice([-100, 7], len(ids)) if has_labels else ids
        pieces = zip(*(np.split(values, flat_lengths.cumsum()) for values in (ids, labels)))
        rows = [[next(pieces) for _ in row] for row in lengths]

        given = ids.astype(dtype)
        found = fill_rows(
            given,
            flat_lengths,
            np.cumsum([0, *map(len, lengths)]),
            LENGTH,
            paddings if is_by_row else int(paddings[0]),
            labels if has_labels else None,
            multiples if is_by_row else int(multiples[0]),
        )
        assert {name: values.tolist() for name, values in found.items()} == token_by_token(rows, paddings, multiples)
        assert all(values.dtype == torch.int64 and values.is_contiguous() for values in found.values())
        for values in found.values():  # each has memory of its own
            assert (values != -7).all()
            values.fill_(-7)
        assert np.array_equal(given, ids) and -7 not in labels
