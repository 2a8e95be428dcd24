"""Gives each peer a virtual environment of its own.

It falls back on the development environment's packages, so every contender runs on the same torch and Pillow, and
nothing is ever installed there.
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple

from benchmarks.compare.contenders import Contender


class Failure(Exception):
    """A contender could not be installed, prepared or measured."""


class Python(NamedTuple):
    program: Path
    first_path: Path | None = None  # searched for modules before all else


def python_for(contender: Contender, folder: Path) -> Python:
    if not contender.install and not contender.install_alone:
        return Python(Path(sys.executable))
    home = folder / contender.name
    python, stamp, borrowed = home / "bin" / "python", home / "installed.txt", sysconfig.get_path("purelib")
    wanted = "\n".join([sys.version, borrowed, *contender.install, *contender.install_alone])
    if stamp.exists() and stamp.read_text() == wanted:
        return Python(python)
    print(f"Installing {contender.name}", file=sys.stderr)
    venv.create(home, clear=True, symlinks=True)
    Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}), "development.pth").write_text(f"{borrowed}\n")
    for options, packages in (((), contender.install), (("--no-deps",), contender.install_alone)):
        if packages:
            command = [str(python), "-m", "pip", "install", "--quiet", *options, *packages]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise Failure(f"pip could not install {' '.join(packages)}: {done.stderr.strip()[-500:]}")
    stamp.write_text(wanted)
    return Python(python)
