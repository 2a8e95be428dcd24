"""Gets shardmix as it was at a git revision, so that it can be measured in the same run as the working tree."""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.compare.environments import Failure
from benchmarks.measuring import FOLDER, ROOT


def commit_of(revision: str) -> str:
    command = ["git", "rev-parse", "--verify", "--quiet", "--short", "--end-of-options", f"{revision}^{{commit}}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"{revision!r} is not a revision of this repository")
    return done.stdout.strip()


def source_of(commit: str) -> Path:
    """The folder to put on ``PYTHONPATH``. The dependencies are those of the development environment."""
    source = FOLDER / "baselines" / commit
    if not source.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True)
        if archive.returncode:
            raise Failure(f"git cannot archive src at {commit}: {archive.stderr.decode().strip()}")
        with tempfile.TemporaryDirectory(dir=source.parent) as draft:
            subprocess.run(["tar", "-x", "-C", draft], input=archive.stdout, check=True)
            Path(draft, "src").replace(source)
    return source
