"""The package as users get it, outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.data import ROOT


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed(tmp_path, source):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, project)
        [target] = tmp_path.glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=project)
        target = f"git+file://{project}"

    # A new environment that borrows the dependencies. Their folder's .pth files, one being the checkout, stay unread.
    venv.create(tmp_path / "env")
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "env/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", target)
    shutil.rmtree(project)

    home = Path(run(python, "-c", "import shardmix; print(shardmix.__path__[0])", cwd=tmp_path).strip())
    assert home.parent == packages
    assert (home / "py.typed").exists()
    results = json.loads(run(tmp_path / "env/bin/shardmix", "demo", "--json", cwd=tmp_path))
    assert [len(results[mode]["shapes"]) for mode in ("mixed", "per_subset")] == [1, 3]
    for row in results["mixed"]["subsets"] + results["per_subset"]["subsets"]:
        assert row["delivered_share"] == pytest.approx(row["asked_share"], abs=0.05)
