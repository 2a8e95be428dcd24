"""Randomness that is a function of its position, so that any part of a shuffle can be computed alone.

numpy's Generator may change its streams between releases, which would break saved states. Only our own hashes and
RandomState, whose streams numpy has frozen, are used.
"""

import hashlib

import numpy as np

from shardmix.util.arrays import Hashes, Ints, IntsLike, quotient


def key_of(*parts: int | str) -> int:
    """A 64-bit key from a seed and the names of what it is for."""
    text = "\0".join(map(str, parts)).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def frozen_rng(key: int) -> np.random.RandomState:
    return np.random.RandomState(np.random.PCG64(key))


def derive(keys: Hashes, number: IntsLike) -> Hashes:
    """The `number`-th child of each key: one step of SplitMix64."""
    z = keys + (np.atleast_1d(number) + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z ^= z >> np.uint64(30)
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> np.uint64(27)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


def uniform(keys: Hashes, size: IntsLike) -> Ints:
    """An integer in [0, size) for each key."""
    return ((keys >> np.uint64(12)).astype(np.int64) * 2.0**-52 * size).astype(np.int64)


def permute(index: Ints, size: Ints, keys: Hashes) -> Ints:
    """Where `index` lands in the permutation of range(size) that its key selects. Sizes are below 4 * 10**9.

    `size` and `keys` have an entry for each index, or one for all, which is faster.

    A Feistel network permutes the smallest near-square grid that holds `size`. The few results that land outside
    the range go through it again, which keeps the map one to one.
    """
    high = np.ceil(np.sqrt(size)).astype(np.int64)
    low = quotient(size + high - 1, high)
    result = _feistel(index, high, low, keys)
    outside = np.flatnonzero(result >= size)
    while len(outside):
        own = outside if len(size) > 1 else slice(None)
        result[outside] = _feistel(result[outside], high[own], low[own], keys[own])
        outside = outside[result[outside] >= size[own]]
    return result


def _feistel(index: Ints, high: Ints, low: Ints, keys: Hashes) -> Ints:
    sizes, narrow = [high.astype(np.uint32), low.astype(np.uint32)], index.astype(np.uint32)
    row = narrow // sizes[1]
    halves = [row, narrow - row * sizes[1]]
    salts = [keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)]
    for turn in range(6):
        side = turn & 1
        salts[side] *= np.uint32(0x9E3779B1)
        noise = halves[1 - side] + salts[side]
        noise *= np.uint32(0x85EBCA6B)
        noise ^= noise >> np.uint32(15)
        noise *= np.uint32(0xC2B2AE35)
        noise >>= np.uint32(16)
        noise *= sizes[side]
        noise >>= np.uint32(16)
        noise += halves[side]
        np.minimum(
            noise, noise - sizes[side], out=halves[side]
        )  # modulo, since a negative difference wraps around
    return (halves[0] * sizes[1] + halves[1]).astype(np.int64)
