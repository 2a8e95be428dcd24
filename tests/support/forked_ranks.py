"""Runs a script on several ranks with torchrun's variables, but forks them from a process that has imported torch.

Importing torch takes longer than most jobs do, in the launcher and again in each rank. A test of how a job is started
or killed needs the real thing, which is in torchrun.py.
"""

import json
import subprocess
import sys

import pytest

from tests.support.data import ROOT
from tests.support.torchrun import LOOPBACK, free_port, job_environment, kill_tree


class Launcher:
    def __init__(self, folders):
        self._folders = folders
        self._server = None

    def run(self, ranks, script, *args, env=None):
        """Returns what the ranks have printed. They must all succeed. `env` adds to their environment."""
        folder = self._folders.mktemp("ranks")
        variables = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port()), **(env or {})}
        job = {
            "ranks": ranks,
            "argv": list(map(str, [script, *args])),
            "env": job_environment() | variables,
            "folder": str(folder),
        }
        if self._server is None:
            command = [sys.executable, ROOT / "tests/support/fork_server.py"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._server = subprocess.Popen(command, env=job_environment(), text=True, **pipes)
        try:
            print(json.dumps(job), file=self._server.stdin, flush=True)
            statuses = json.loads(self._server.stdout.readline())
        except BaseException:  # such as the test's timeout
            self.close()
            raise
        assert statuses == [0] * ranks, (folder / "stderr").read_text()
        return (folder / "stdout").read_text()

    def close(self):
        if self._server is not None:
            kill_tree(self._server.pid)
            self._server.communicate()
            self._server = None


@pytest.fixture(scope="session")
def run_ranks(tmp_path_factory):
    launcher = Launcher(tmp_path_factory)
    yield launcher.run
    launcher.close()
