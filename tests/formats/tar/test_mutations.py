"""Seeded damage to tars, indexes and sidecars gives the right samples or a ShardmixError, and nothing else."""

import gzip
import io
import random
import tarfile
from collections import Counter

import pytest

import shardmix
from shardmix.config.storage import StorageConfig
from shardmix.formats.tar.samples import TarShard
from shardmix.storage.storage import Storage
from tests.catalog.test_sidecars import COUNTS, sidecars, write
from tests.support.data import all_keys, everything, index, members_of, tar_bytes, write_subset


def mutated(data, rng, places=None):
    at = rng.choice(places) if places else rng.randrange(len(data))
    kind = rng.choice(["flip", "flip", "overwrite", "cut", "insert", "delete"])
    change, gone = {
        "flip": (bytes([data[at] ^ 1 << rng.randrange(8)]), 1),
        "overwrite": (rng.randbytes(4), 4),
        "cut": (b"", len(data)),
        "insert": (rng.randbytes(rng.randint(1, 9)), 0),
        "delete": (b"", rng.randint(1, 9)),
    }[kind]
    return data[:at] + change + data[at + gone :]


def outcomes(path, rounds, read, expected, places=None):
    original, rng, seen = path.read_bytes(), random.Random(0), Counter()
    for _ in range(rounds):
        path.write_bytes(mutated(original, rng, places))
        try:
            found = read()
        except shardmix.ShardmixError:
            seen["refused"] += 1
        else:
            assert expected is None or found == expected
            seen["read"] += 1
    return seen


def read_shard(path):
    samples = TarShard(Storage({}, StorageConfig()), str(path)).samples()
    return [(key, {name: member.data for name, member in files.items()}) for key, files in samples]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, "gzip"])
def test_tar_headers(tmp_path, format):
    """Tar has no checksum for contents, so a plain tar is corrupt in its headers only."""
    data = tar_bytes(members_of("a", range(5)), tarfile.PAX_FORMAT if format == "gzip" else format)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        headers = [at for member in archive for at in range(member.offset, member.offset_data - 4)]
    path = tmp_path / "a.tar"
    path.write_bytes(gzip.compress(data) if format == "gzip" else data)
    seen = outcomes(path, 1500, lambda: read_shard(path), read_shard(path), None if format == "gzip" else headers)
    assert seen["refused"] > 500


def test_headers_with_mended_checksums_and_extended_records(tmp_path):
    """What such a file means is unknown, so this asks only that it ends, with samples or our error."""
    sparse = tarfile.TarInfo("s.bin")
    sparse.pax_headers = {"GNU.sparse.size": "9", "GNU.sparse.map": "2,0", "size": "0"}
    original, rng, refused = tar_bytes([("é" * 80 + ".txt", b"1"), sparse, ("z.txt", b"2")]), random.Random(0), 0
    for _ in range(3000):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            block = rng.randrange(8) * 512
            data[block + rng.choice([rng.randrange(90), rng.randrange(124, 136), 156, 482])] = rng.choice(
                b"\0\x80\xff-019xLSKg=,\n"
            )
            if data[block + 257 : block + 262] == b"ustar":
                data[block + 148 : block + 156] = b" " * 8
                data[block + 148 : block + 156] = b"%06o\0 " % sum(data[block : block + 512])
        (tmp_path / "a.tar").write_bytes(data)
        try:
            assert len(read_shard(tmp_path / "a.tar")) < 8
        except shardmix.ShardmixError:
            refused += 1
    assert 0 < refused < 3000


@pytest.mark.parametrize("file", ["index.json", "shards/*.offsets"])
def test_our_index(tmp_path, file):
    shards = write_subset(tmp_path, "a", [12])
    index(shards)
    [path] = (tmp_path / "_shardmix").glob(file)
    assert outcomes(path, 150, lambda: everything(shards), all_keys("a", 12))["refused"] > 100


@pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")
@pytest.mark.parametrize("kind", ["open_clip", "wids", "timm", "energon offsets", "dali"])
def test_a_damaged_sidecar_is_passed_over_or_refused_and_changes_no_sample(tmp_path, kind):
    shards = write_subset(tmp_path / "d", "a", list(COUNTS.values()))
    files = sidecars(kind, tmp_path)
    write(tmp_path, files)
    subset = shardmix.Subset(shards, split="all")  # or else a damaged file that may hold splits is always refused

    def read():
        """DALI's index is the only source of its keys, so go by the contents."""
        samples = shardmix.Mixer({"a": subset}, 16, stop="once", shuffle=False).samples()
        return [sorted(value for name, value in sample.items() if name[:2] != "__") for sample in samples]

    assert outcomes(tmp_path / list(files)[-1], 80, read, read())["read"] > 30
