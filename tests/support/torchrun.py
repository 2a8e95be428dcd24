"""Starts real torchrun jobs, on gloo over loopback."""

import contextlib
import os
import socket
import subprocess
import sys

import psutil

from tests.support.data import ROOT

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def job_environment():
    return os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


def torchrun(nproc, *args, **options):
    """Runs a script and its arguments on `nproc` ranks. The options and the result are those of `run_job`."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={nproc}"]
    launcher += [f"--master-addr={LOOPBACK}", f"--local-addr={LOOPBACK}", f"--master-port={free_port()}"]
    return run_job(*launcher, *args, **options)


def run_job(*args, check=True, timeout=200, env=None, **subprocess_options):
    """Runs Python with arguments that start some ranks, and returns a CompletedProcess with the output as text.

    `env` adds to the environment. The script can import from `tests`. A job that hangs is killed with all its children.
    """
    command = [sys.executable, *map(str, args)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **subprocess_options}
    with subprocess.Popen(command, env=job_environment() | (env or {}), **options) as job:
        try:
            out, errors = job.communicate(timeout=timeout)
        except BaseException:
            kill_tree(job.pid)
            raise
    assert not check or job.returncode == 0, errors
    return subprocess.CompletedProcess(command, job.returncode, out, errors)


def kill_tree(pid):
    """Each rank leads its own process group, so a signal to the launcher's group would miss them."""
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(pid)
        for process in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
