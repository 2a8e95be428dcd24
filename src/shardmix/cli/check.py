"""The command ``shardmix check``."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from shardmix.cli.options import Dtype, Format, Json, Processes, StorageOptions, Targets, print_json

if TYPE_CHECKING:
    from shardmix.report.check import Finding

EXAMPLE = "shardmix check 'data/train-*.tar' --decode"

Decode = Annotated[
    bool, typer.Option("--decode", help="Also decode or tokenize each sample as the config does.")
]


def command(
    targets: Targets,
    decode: Decode = False,
    workers: Processes = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
    shard_format: Format = None,
    dtype: Dtype = None,
) -> None:
    """Find corrupt or odd shards before a long run does.

    Every shard is read, and compared with its index or sidecar. The exit status is 1 if any is
    broken. One sample of each subset of chats is printed, with its trained tokens marked.
    """
    from shardmix.cli.check_jobs import check_jobs
    from shardmix.cli.targets import settings_of
    from shardmix.cli.trained_tokens import marked_samples_in_shards
    from shardmix.report.check import check_shard, join_problem
    from shardmix.util import urls
    from shardmix.util.processes import in_processes

    settings = settings_of(targets, storage_options, shard_format, dtype)
    jobs, problems = check_jobs(settings, decode)
    marked = marked_samples_in_shards(jobs, decode)
    is_remote = not urls.all_local(job.url for job in jobs)
    findings = list(in_processes(check_shard, jobs, workers, "Checking", is_remote))
    totals = _totals(findings)

    # Trying the joins needs all their shards to be intact.
    if not problems and not totals["broken"]:
        for subset in dict.fromkeys(job.subset for job in jobs if job.join):
            if problem := join_problem(settings, subset):
                problems.append(problem)

    noteworthy = [finding for finding in findings if finding.problems or finding.notes]
    if as_json:
        listed = [dataclasses.asdict(finding) for finding in noteworthy]
        shown = {"marked_samples": [sample._asdict() for sample in marked]} if marked else {}
        print_json({**totals, "problems": problems, "findings": listed, **shown})
    else:
        for sample in marked:
            print(sample, end="\n\n")
        _print_text(problems, noteworthy, totals)
    if problems or totals["broken"]:
        raise typer.Exit(1)


def _totals(findings: "list[Finding]") -> dict[str, int]:
    return {
        "shards": len(findings),
        "samples": sum(finding.samples for finding in findings),
        "broken": sum(1 for finding in findings if finding.problems),
        "odd": sum(1 for finding in findings if finding.notes and not finding.problems),
    }


def _print_text(problems: list[str], findings: "list[Finding]", totals: dict[str, int]) -> None:
    for problem in problems:
        print(f"BROKEN {problem}")
    for finding in findings:
        for problem in finding.problems:
            print(f"BROKEN {finding.shard}: {problem}")
        for note, count in finding.notes.items():
            print(f"odd    {finding.shard}: {note} ({count:,})")
    print(
        f"Shards: {totals['shards']:,}. Samples: {totals['samples']:,}. "
        f"Broken or missing: {totals['broken']:,}. Odd but whole: {totals['odd']:,}."
    )
