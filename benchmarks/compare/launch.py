"""Runs one job in a fresh process, and watches its memory."""

import json
import os
import pickle
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks import nginx
from benchmarks.compare import usage
from benchmarks.compare.environments import Failure, Python
from benchmarks.compare.job import AnyJob, Job
from benchmarks.measuring import ROOT

MEMORY_INTERVAL = 0.5  # reading PSS walks page tables, on the cores that are being measured
EXIT_SECONDS = 5  # for a process with workers, to remove their shared memory
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "OTEL_SDK_DISABLED": "true",
}


def launch(python: Python, action: str, job: AnyJob, timeout: float) -> dict[str, Any]:
    job.home.mkdir(parents=True, exist_ok=True)
    log = job.home.with_name(f"{job.home.name}.{action}.{job.row.name}.log")
    with tempfile.TemporaryDirectory(dir=job.home.parent) as name, log.open("wb") as output:
        result = Path(name, "result.json")
        Path(name, "job.pickle").write_bytes(pickle.dumps(job))
        process = subprocess.Popen(
            [python.program, "-m", "benchmarks.compare.child", action, name],
            cwd=ROOT,
            env=_environment(python, job, Path(name)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        peak, deadline = 0, time.monotonic() + timeout
        try:
            while not result.exists() and not _ended(process, MEMORY_INTERVAL):
                if time.monotonic() > deadline:
                    raise Failure(f"no result after {timeout:.0f} s (see {log})")
                peak = max(peak, usage.memory_bytes(process.pid))
            _ended(process, EXIT_SECONDS if job.row.workers else 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a worker left behind would slow the next contender
            process.wait()
        if not result.exists():
            lines = log.read_text(errors="replace").strip().splitlines() or [f"exit status {process.returncode}"]
            raise Failure(f"{lines[-1][:300]} (see {log})")
        found = json.loads(result.read_text())
    return {**found, "memory": max(peak, found.get("memory", 0))}


def _environment(python: Python, job: AnyJob, scratch: Path) -> dict[str, str]:
    """At real size, caches are in the scratch folder, so that no run profits from the one before."""
    real = not isinstance(job, Job)
    cache = str((scratch if real else job.home) / "cache")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {**OFFLINE, **nginx.CLIENT_ENVIRONMENT, "SHARDMIX_CACHE": cache, "HF_HOME": cache}
    if real and job.url:
        environment["AWS_ENDPOINT_URL"] = job.url
    if python.first_path:
        environment["PYTHONPATH"] = str(python.first_path)
    return environment


def _ended(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None
