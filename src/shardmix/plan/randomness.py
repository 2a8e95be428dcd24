"""Counter-based randomness, so that any part of a shuffle can be computed alone.

numpy's Generator may change its streams between releases, which would break saved states. So the
plan uses only its own hashes and RandomState, whose streams numpy has frozen.
"""

import hashlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmix.util.arrays import Hashes, Ints, IntsLike, quotient

Permutation: TypeAlias = Callable[[Ints, Ints, Hashes], Ints]  # `permute` or `unpermute`
_Words: TypeAlias = NDArray[np.uint32]
_Network: TypeAlias = Callable[[list[_Words], list[_Words], list[_Words]], None]

_ROUNDS = 6
_KEY_FACTOR = np.uint32(0x9E3779B1)


def key_of(*parts: int | str) -> int:
    """Return a 64-bit key, hashed from a seed and the names of what the key is for."""
    text = "\0".join(map(str, parts)).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def frozen_rng(key: int) -> np.random.RandomState:
    """Return a generator whose stream is the same in every release of numpy."""
    return np.random.RandomState(np.random.PCG64(key))


def derive(keys: Hashes, number: IntsLike) -> Hashes:
    """Return the `number`-th child of each key, by one step of SplitMix64."""
    z = keys + (np.atleast_1d(number) + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z ^= z >> np.uint64(30)
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> np.uint64(27)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


def uniform(keys: Hashes, size: IntsLike) -> Ints:
    """Return a uniform integer in [0, size) for each key."""
    return ((keys >> np.uint64(12)).astype(np.int64) * 2.0**-52 * size).astype(np.int64)


def permutation(key: int, number: int, size: int) -> Ints:
    """Return the whole of the `number`-th permutation of ``range(size)`` that a key gives."""
    return np.argsort(derive(derive(np.array([key], np.uint64), number), np.arange(size)))


def permute(index: Ints, size: Ints, keys: Hashes) -> Ints:
    """Return where each index lands in a random permutation of ``range(size)``.

    This is a Feistel permutation with cycle walking. The network permutes the smallest near-square
    grid that holds `size`. The few results that land outside the range go through it again, which
    keeps the map one to one.

    Args:
        index: The indices.
        size: The size of each index's permutation, below 4 * 10**9.
        keys: The key that selects each index's permutation. `size` and `keys` may both have a
            single entry for all indices, which is faster.
    """
    return _walk_cycles(_forward, index, size, keys)


def unpermute(place: Ints, size: Ints, keys: Hashes) -> Ints:
    """Return the index that `permute` sends to each place."""
    return _walk_cycles(_backward, place, size, keys)


def _walk_cycles(network: _Network, index: Ints, size: Ints, keys: Hashes) -> Ints:
    rows = np.ceil(np.sqrt(size)).astype(np.int64)
    columns = quotient(size + rows - 1, rows)
    result = _feistel(network, index, rows, columns, keys)
    outside = np.flatnonzero(result >= size)
    while len(outside):
        grid = outside if len(size) > 1 else slice(None)
        result[outside] = _feistel(network, result[outside], rows[grid], columns[grid], keys[grid])
        outside = outside[result[outside] >= size[grid]]
    return result


def _feistel(network: _Network, index: Ints, rows: Ints, columns: Ints, keys: Hashes) -> Ints:
    """Permute the cells of a grid by a six-round Feistel network, in 32 bits for speed.

    The two halves are a cell's row and column. Each round adds a hash of one to the other.
    """
    sizes = [rows.astype(np.uint32), columns.astype(np.uint32)]
    cell = index.astype(np.uint32)
    row = cell // sizes[1]
    halves = [row, cell - row * sizes[1]]
    round_keys = [keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)]
    network(halves, sizes, round_keys)
    return (halves[0] * sizes[1] + halves[1]).astype(np.int64)


def _forward(halves: list[_Words], sizes: list[_Words], round_keys: list[_Words]) -> None:
    """Run the rounds on the halves, in place."""
    for round_number in range(_ROUNDS):
        side = round_number & 1
        round_keys[side] *= _KEY_FACTOR
        value = _round_hash(halves[1 - side], round_keys[side], sizes[side])
        value += halves[side]
        # This is the sum modulo the size, since a negative difference wraps around.
        np.minimum(value, value - sizes[side], out=halves[side])


def _backward(halves: list[_Words], sizes: list[_Words], round_keys: list[_Words]) -> None:
    """Undo the rounds, from the last to the first."""
    for round_number in reversed(range(_ROUNDS)):
        side = round_number & 1
        factor = np.uint32(pow(int(_KEY_FACTOR), round_number // 2 + 1, 2**32))
        value = _round_hash(halves[1 - side], round_keys[side] * factor, sizes[side])
        halves[side] = (halves[side] + sizes[side] - value) % sizes[side]


def _round_hash(half: _Words, key: _Words, size: _Words) -> _Words:
    """Return a hash of one half that is below `size`, which is that of the other half."""
    value = half + key
    value *= np.uint32(0x85EBCA6B)
    value ^= value >> np.uint32(15)
    value *= np.uint32(0xC2B2AE35)
    # Scale the hash's upper 16 bits to the size.
    value >>= np.uint32(16)
    value *= size
    value >>= np.uint32(16)
    return value
