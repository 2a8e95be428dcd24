"""Counter-based randomness, so that any part of a shuffle can be computed alone.

numpy's Generator may change its streams between releases, which would break saved states. So the
plan uses only its own hashes and RandomState, whose streams numpy has frozen.
"""

import hashlib

import numpy as np

from shardmix.util.arrays import Hashes, Ints, IntsLike, quotient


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
    rows = np.ceil(np.sqrt(size)).astype(np.int64)
    columns = quotient(size + rows - 1, rows)
    result = _feistel(index, rows, columns, keys)
    outside = np.flatnonzero(result >= size)
    while len(outside):
        grid = outside if len(size) > 1 else slice(None)
        result[outside] = _feistel(result[outside], rows[grid], columns[grid], keys[grid])
        outside = outside[result[outside] >= size[grid]]
    return result


def _feistel(index: Ints, rows: Ints, columns: Ints, keys: Hashes) -> Ints:
    """Permute the cells of a grid by a six-round Feistel network, in 32 bits for speed.

    The two halves are a cell's row and column. Each round adds a hash of one to the other.
    """
    sizes = [rows.astype(np.uint32), columns.astype(np.uint32)]
    cell = index.astype(np.uint32)
    row = cell // sizes[1]
    halves = [row, cell - row * sizes[1]]
    round_keys = [keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)]
    for round_number in range(6):
        side = round_number & 1
        round_keys[side] *= np.uint32(0x9E3779B1)
        value = halves[1 - side] + round_keys[side]
        value *= np.uint32(0x85EBCA6B)
        value ^= value >> np.uint32(15)
        value *= np.uint32(0xC2B2AE35)
        # Scale the hash's upper 16 bits to the size of this half.
        value >>= np.uint32(16)
        value *= sizes[side]
        value >>= np.uint32(16)
        value += halves[side]
        # This is the sum modulo the size, since a negative difference wraps around.
        np.minimum(value, value - sizes[side], out=halves[side])
    return (halves[0] * sizes[1] + halves[1]).astype(np.int64)
