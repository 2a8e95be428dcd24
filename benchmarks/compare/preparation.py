"""Makes what a measurement needs: the data, the contender's environment, and its own copy or index."""

import hashlib
import os
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks import data, documents
from benchmarks.compare import baseline
from benchmarks.compare.contenders import BASELINE, CONTENDERS, SUBJECT
from benchmarks.compare.environments import Failure, Python, python_for
from benchmarks.compare.job import AnyJob, DocumentJob, Job, RealJob, Subset
from benchmarks.compare.launch import launch
from benchmarks.compare.rows import AnyRow, DocumentRow, RealRow
from benchmarks.compare.settings import Settings
from benchmarks.measuring import DATA, FOLDER
from benchmarks.nginx import Server


@dataclass
class Preparation:
    """Does each piece of work once in a run, and not at all if an earlier run has left it."""

    settings: Settings
    server: Server | None
    _subsets: dict[str, list[Subset]] = field(default_factory=dict)
    _pythons: dict[Path, Python | Failure] = field(default_factory=dict)

    def job(self, row: AnyRow, contender: str) -> AnyJob:
        settings = self.settings
        source = baseline.source_of(settings.baseline) if contender == BASELINE or row.old_index else None
        if isinstance(row, DocumentRow):
            written = documents.write(DATA, row.ending, row.files, source)
            subsets = [Subset(name, data.WEIGHTS[name], shards) for name, shards in written.items()]
            return DocumentJob(contender, row, subsets, DATA, self._url(row), settings.seconds)
        if isinstance(row, RealRow):
            if source:
                row = replace(row, folder=row.folder.indexed_by(source))
            row.folder.write(DATA)
            return RealJob(contender, row, DATA, self._url(row), settings.seconds)
        if row.data not in self._subsets:
            print(f"Making the data: {row.data}", file=sys.stderr)
            patterns = getattr(data, row.data)(DATA, settings.scale)
            self._subsets[row.data] = [Subset(n, data.WEIGHTS[n], data.shards(p)) for n, p in patterns.items()]
        samples = data.count(data.SAMPLES[row.data], settings.scale)
        home = FOLDER / "prepared" / f"{row.data}-x{settings.scale:g}" / contender
        return Job(contender, row, self._subsets[row.data], samples, home, settings.seconds)

    def _url(self, row: RealRow | DocumentRow) -> str | None:
        if row.source == "local":
            return None
        if row.source == "http":
            return self.server.plain_url
        return self.server.delayed_url if row.delayed else self.server.url

    def python(self, job: AnyJob) -> Python | Failure:
        """What to run a job with, once all is ready for it."""
        if job.home not in self._pythons:
            try:
                python = python_for(CONTENDERS[job.contender], FOLDER / "envs")
                if job.contender == BASELINE:
                    python = python._replace(first_path=baseline.source_of(self.settings.baseline))
                self._write_own_files(job, python)
                self._pythons[job.home] = python
            except Failure as failure:
                self._pythons[job.home] = failure
        return self._pythons[job.home]

    def _write_own_files(self, job: AnyJob, python: Python) -> None:
        contender = CONTENDERS[job.contender]
        if isinstance(job, DocumentJob):
            return  # all read the files as they are
        if contender.prepares is None or (isinstance(job, RealJob) and contender.prepares == "index"):
            return  # data of real size comes with its index
        stamp = job.home / "prepared.txt"
        code = hashlib.sha256((Path(__file__).with_name("loaders") / f"{contender.module}.py").read_bytes())
        wanted = repr([contender, python.first_path, code.hexdigest(), *(s.stat().st_mtime_ns for s in _shards(job))])
        # shardmix's index is always written anew, since it must match the code in the working tree.
        if job.contender == SUBJECT or not stamp.exists() or stamp.read_text() != wanted:
            print(f"Preparing {job.home.parent.name} for {job.contender}", file=sys.stderr)
            shutil.rmtree(job.home, ignore_errors=True)
            launch(python, "prepare", job, timeout=900 * max(self.settings.scale, 1))
            stamp.write_text(wanted)
            os.sync()  # or writeback would run during the first measurements


def files(job: AnyJob) -> list[Path]:
    """What a job reads, with each file once however many links it has."""
    own = [path for path in job.home.rglob("*") if path.is_file()]
    found = (
        own if CONTENDERS[job.contender].prepares == "copy" and not isinstance(job, DocumentJob) else own + _shards(job)
    )
    return list({path.stat().st_ino: path for path in found}.values())


def _shards(job: AnyJob) -> list[Path]:
    return [job.original] if isinstance(job, RealJob) else [shard for each in job.subsets for shard in each.shards]
