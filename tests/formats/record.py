"""Records the cases that have no record yet, into a new file. It never changes a record that exists.

It records the order of new runs. Once that order is released, put the release first on the path, so that the records
come from code that users have:

    PYTHONPATH=RELEASE/src python -m tests.formats.record tests/formats/orders-v3-more.json
"""

import os
import sys
import tempfile
from pathlib import Path

import shardmix
from shardmix.plan.shuffle import ORDER_VERSION
from tests.formats import large, runs
from tests.formats.records import recorded, write_new


def unrecorded(kind, cases):
    known = recorded(kind, ORDER_VERSION)
    return [({"kind": kind, "name": name}, case) for name, case in cases.items() if name not in known]


def new_records(folder):
    manifests = large.write_manifests(folder / "manifests")
    for title, case in unrecorded("plan", large.PLANS_OF_ORDER_3):
        yield title | {"expected": case.outcome(manifests)}
    shards = runs.write_shards(folder / "shards")
    for title, case in unrecorded("run", runs.RUNS_OF_ORDER_3):
        states = case.save(shards)
        yield title | {"states": states, "expected": case.outcome(shards, states)}


def main(path):
    if os.path.lexists(path):
        sys.exit(f"{path} exists, and records are never written again. Name a new file")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHARDMIX_CACHE"] = f"{folder}/cache"
        records = list(new_records(Path(folder)))
    if not records:
        sys.exit("every case has a record")
    write_new(path, records)
    print(f"Recorded {len(records)} cases from {Path(shardmix.__file__).parent}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
