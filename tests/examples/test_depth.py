import re
import subprocess
import sys

from tests.support.data import ROOT


def test_the_depth_example_learns_on_both_datasets(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", ROOT / "examples/depth.py", tmp_path]
    done = subprocess.run([*command, "--samples=40", "--epochs=1", "--steps=40"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = (list(map(float, re.findall(r"depth error ([\d.]+)", line))) for line in done.stdout.splitlines())
    assert len(before) == len(after) == 2
    assert sum(after) < 0.7 * sum(before)
