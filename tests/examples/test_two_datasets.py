import gzip
import re
import shutil

import numpy as np

from tests.support.data import ROOT


def write_stand_in_for_fashion(folder):
    """IDX files of noise, whose brightness is the label."""
    rng = np.random.default_rng(0)
    for prefix in ("train", "t10k"):
        labels = rng.integers(0, 10, 150, np.uint8)
        images = rng.integers(0, 20, (150, 28, 28), np.uint8) + 25 * labels[:, None, None]
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))


def test_an_interrupted_run_ends_with_the_same_weights(run_ranks, tmp_path):
    write_stand_in_for_fashion(tmp_path)

    def train(folder, *more):
        options = ["--fashion", tmp_path, "--epochs=2", "--steps=8", "--save-every=3", *more]
        return run_ranks(2, ROOT / "examples/two_datasets.py", tmp_path / folder, *options).splitlines()

    whole = train("whole")
    assert re.fullmatch(r"Epoch 1: accuracy on digits [\d.]+%, fashion [\d.]+%", whole[1])
    assert whole[2].startswith("Checksum")
    shutil.copytree(tmp_path / "whole/shards", tmp_path / "interrupted/shards")
    assert train("interrupted", "--stop-at=5") == []
    assert train("interrupted") == ["Going on from step 3", *whole]
